"""What a rule may use as it is: immutable values, and functions that are known to be pure."""

import builtins
import enum
import inspect
import sys
import types
from typing import Any

import numpy as np
import optree

from optimcore.arrays.namespace import Symbolic
from optimcore.arrays.tensors import is_tensor

_OURS = """arrays compat contrib losses optimizers.classes projections schedules second_order
transforms tree tree_utils utilities"""
_PURE = {f"optimcore.{name}" for name in _OURS.split()} | {
    *("array_api_compat", "cupy", "ml_dtypes", "numpy", "optree"),
    *("cmath", "collections", "functools", "itertools", "math", "numbers", "operator", "typing"),
    *("_functools", "_operator", "copy"),
}
_IMPURE = {"numpy.ctypeslib", "numpy.matlib", "numpy.random", "numpy.testing", "numpy.lib.format"}
_IMPURE |= {"cupy.cuda", "cupy.random", "cupy.testing", "optimcore.arrays.threads"}
_IMPURE_NAMES = (
    *("datetime64", "fromfile", "fromregex", "genfromtxt", "load", "memmap", "save"),
    *("getbufsize", "geterr", "get_printoptions", "info", "printoptions", "set", "show_"),
    *("is_", "may_share_memory", "register", "shares_memory", "unregister"),
)
"""How the functions of other libraries begin that use files, settings, clocks or identities."""

_BUILTINS = """abs all any bool bytes callable chr complex dict divmod enumerate filter float
frozenset getattr hasattr int iter len list map max min next object ord pow
range repr reversed round set slice sorted str sum tuple zip"""
_PURE_BUILTINS = {id(getattr(builtins, name)) for name in _BUILTINS.split()}

_IMMUTABLE = {bool, int, float, complex, str, bytes, range, slice, frozenset, types.NoneType}
_IMMUTABLE |= {types.CodeType, types.EllipsisType, types.GenericAlias, types.UnionType}
_IMMUTABLE |= {inspect.Signature}


def is_immutable(value: Any) -> bool:
    """Whether nothing can change `value`, or be reached through it."""
    kind = type(value)
    if kind in _IMMUTABLE or kind.__module__ == "typing":
        return True
    if is_dtype(value) and kind is not type:
        return True
    if (jax := sys.modules.get("jax")) and issubclass(kind, jax.Array):
        return True
    return issubclass(kind, np.number | np.bool_) or kind.__module__ == "ml_dtypes"


def is_dtype(value: Any) -> bool:
    """Whether `value` is a dtype of NumPy's or PyTorch's, or a scalar type that stands for one."""
    kind = type(value)
    if issubclass(kind, np.dtype) or kind is getattr(sys.modules.get("torch"), "dtype", None):
        return True
    return kind is type and issubclass(value, np.generic)


def tells_tensors_from_arrays(value: Any) -> bool:
    """Whether `value` is a part of NumPy or PyTorch that treats the two libraries' arrays apart."""
    kind = type(value)
    if is_tensor(value) or issubclass(kind, np.number | np.bool_):
        return False
    if kind is types.ModuleType:
        home = value.__name__
    else:
        is_code = issubclass(kind, type) or kind in (types.FunctionType, types.BuiltinFunctionType)
        home = (value if is_code else kind).__module__
    return str(home).partition(".")[0] in ("array_api_compat", "ml_dtypes", "numpy", "torch")


def is_pure_module(name: str) -> bool:
    """Whether a module's functions are pure, apart from a few that go by their names."""
    parts = name.split(".")
    packages = {".".join(parts[: end + 1]) for end in range(len(parts))}
    return name == "optimcore" or not (_PURE.isdisjoint(packages) or _IMPURE & packages)


def is_ours(kind: type) -> bool:
    """Whether a class is one of optimcore's that rules are made of."""
    module = str(kind.__module__)  # Cython's types have a descriptor there.
    is_pure = module.startswith("optimcore.") and is_pure_module(module)
    return is_pure or kind is inspect.BoundArguments  # `inject_hyperparams` keeps its call in one.


def is_pure(value: Any) -> bool:
    """Whether `value` is a function or class that a trace may run unseen."""
    kind = type(value)
    if kind.__name__ == "ufunc":  # `frompyfunc` makes one of a user's function.
        return "vectorized" not in value.__name__
    if not (issubclass(kind, type) or inspect.isroutine(value)) or issubclass(kind, Symbolic):
        return False
    owner = value.__self__ if kind is types.BuiltinFunctionType else None
    if not isinstance(owner, types.ModuleType | types.NoneType):
        return False  # A bound method, such as `rng.normal` or `history.append`.
    # `functools.wraps` copies `__module__`, but not the globals.
    is_python = kind is types.FunctionType
    module = value.__globals__.get("__name__") if is_python else getattr(value, "__module__", None)
    if module == "builtins":
        is_error = issubclass(kind, type) and issubclass(value, BaseException)
        return is_error or id(value) in _PURE_BUILTINS
    if not isinstance(module, str) or not is_pure_module(module):
        return False
    name = getattr(value, "__name__", "")
    return module.startswith("optimcore") or not name.startswith(_IMPURE_NAMES)


def is_record(kind: type) -> bool:
    """Whether a class must stay itself in a trace, since states or comparisons go by it."""
    return bool(optree.is_namedtuple_class(kind)) or issubclass(kind, enum.Enum)


def own_members(kind: type) -> dict[str, Any]:
    """Return the methods and class variables that a user gave to a record."""
    members = {}
    for base in reversed(kind.__mro__):
        if base.__module__ in ("builtins", "enum") or is_pure_module(base.__module__):
            continue
        for name, member in vars(base).items():
            function = getattr(member, "__func__", member)
            if isinstance(function, types.FunctionType):
                is_own = function.__globals__.get("__name__") == base.__module__
                is_own = is_own and name not in ("__repr__", "__str__", "__annotate_func__")
            else:
                is_field = name in getattr(kind, "_fields", ()) or hasattr(kind, "__members__")
                is_own = isinstance(member, property) or not (name.startswith("_") or is_field)
            if is_own:
                members[name] = member
    return members
