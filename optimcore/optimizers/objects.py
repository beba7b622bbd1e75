"""Read, compare and write what a rule holds outside its state: closures, attributes, containers."""

import collections
import contextlib
import functools
import gc
import itertools
import operator
import pickle
import random
import site
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterator
from typing import Any

from optimcore.arrays.namespace import array_namespace, is_array

ABSENT: Any = object()
"""Stands for a part that an object does not have."""

_ATOMS = frozenset({bool, int, float, complex, str, bytes, types.NoneType})
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), "<frozen")
_FIELDS: dict[type, tuple[str, ...]] = {
    types.CellType: ("cell_contents",),
    types.MethodType: ("__self__", "__func__"),
    types.FunctionType: ("__defaults__", "__kwdefaults__", "__dict__"),
    functools.partial: ("func", "args", "keywords"),
    types.SimpleNamespace: ("__dict__",),
}


def _is_ours(module: Any) -> bool:
    return str(module).startswith("optimcore.")


def is_users(value: Any) -> bool:
    """Whether a function or a class is neither ours nor an installed library's."""
    module = value.__module__
    if _is_ours(module) or module in sys.builtin_module_names:
        return False
    return not (getattr(sys.modules.get(module), "__file__", None) or "").startswith(_LIBRARIES)


@functools.lru_cache(maxsize=256)
def _fields_of(kind: type) -> tuple[str, ...] | None:
    for base, fields in _FIELDS.items():
        if issubclass(kind, base):
            return fields
    is_rule = hasattr(kind, "init") or str(kind.__module__).startswith("optimcore.schedules")
    if issubclass(kind, random.Random) or not (is_rule or is_users(kind)):
        return None
    members = [x for base in kind.__mro__ for x in vars(base).items()]
    slots = [name for name, x in members if isinstance(x, types.MemberDescriptorType)]
    return "__dict__", "__class__", *slots


def parts(value: Any) -> dict[Any, Any] | None:
    """Return what `value` holds, by key or name, or `None` if it is not looked into."""
    kind: Any = type(value)
    if kind in _ATOMS:
        return None
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    if isinstance(value, type):
        own = vars(value).items() if is_users(value) else ()
        return {k: x for k, x in own if k[:1] != "_" or kind_of(x) in _ATOMS or callable(x)}
    if (fields := _fields_of(kind)) is None or is_array(value):
        return None
    found = {}
    for name in fields:
        with contextlib.suppress(AttributeError, ValueError):  # An empty slot or cell.
            found[name] = getattr(value, name)
    if kind is types.FunctionType:
        found.update(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
    return found


def kind_of(value: Any) -> Any:
    """Return what two objects share if their parts correspond. A factory may define classes."""
    kind = type(value)
    if kind is types.FunctionType:
        return value.__code__
    if isinstance(value, type):
        return type, value.__module__, value.__qualname__
    return kind.__qualname__ if "<locals>" in kind.__qualname__ else kind


def can_put(holder: Any) -> bool:
    """Whether `put` can change `holder`."""
    return not isinstance(holder, tuple | types.MethodType | functools.partial)


def put(holder: Any, key: Any, value: Any) -> None:
    """Set one of the `parts`, or remove it if `value` is `ABSENT`."""
    is_container = isinstance(holder, dict | list | collections.deque)
    if value is ABSENT:
        (operator.delitem if is_container else delattr)(holder, key)
    elif is_container:
        holder[key] = value
    else:
        (setattr if isinstance(holder, type) else object.__setattr__)(holder, key, value)


def alike(a: Any, b: Any, seen: dict[tuple[int, int], Any] | None = None) -> bool:
    """Whether two objects are known to hold equal values throughout."""
    if a is b:
        return True
    if kind_of(a) != kind_of(b):
        return False
    if type(a) in _ATOMS:
        return bool(a == b or (a != a and b != b))
    if is_array(a):
        fit = a.shape == b.shape and a.dtype == b.dtype
        return fit and bool(array_namespace(a).all((a == b) | ((a != a) & (b != b))))
    seen = {} if seen is None else seen
    if (id(a), id(b)) in seen:
        return True
    seen[id(a), id(b)] = a, b  # Held, so that no other object takes their addresses.
    if (ours := parts(a)) is None:
        return alike(_contents(a), _contents(b), seen)
    theirs = parts(b) or {}
    return ours.keys() == theirs.keys() and all(alike(ours[k], theirs[k], seen) for k in ours)


def _contents(value: Any) -> Any:
    """Return something to compare in place of a library's object."""
    if isinstance(value, types.ModuleType):
        return id(value)
    if isinstance(value, types.GeneratorType):
        return (frame := value.gi_frame) and [frame.f_lasti, dict(frame.f_locals)]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That of `itertools`.
            return pickle.dumps(value)
    except Exception:
        counts = isinstance(value, itertools.count)  # From Python 3.14, it cannot be pickled.
        return repr(value) if counts else gc.get_referents(value)


def reachable(root: Any) -> Iterator[tuple[Any, dict[Any, Any] | None]]:
    """Yield each object that `root` holds or names as a global, once, with its parts."""
    seen, stack = {}, [root]
    while stack:
        value = stack.pop()
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value, (found := parts(value))
        stack += (found or {}).values()
        if type(value) is types.FunctionType and is_users(value):
            stack += map(value.__globals__.get, global_names(value.__code__))


def functions_in(root: Any) -> list[types.FunctionType]:
    """Return the functions that `root` reaches."""
    return [value for value, _ in reachable(root) if type(value) is types.FunctionType]


def global_names(code: types.CodeType) -> set[str]:
    """Return the names that may be globals of a function, or of those defined in it."""
    inner = (global_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)
