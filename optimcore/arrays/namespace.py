"""The array namespace that rules compute with, and what counts as a number or an array."""

import functools
import importlib
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import array_api_compat
import numpy as np

from optimcore.arrays import cuda, mlx_compat, pytrees

Array: TypeAlias = Any
"""An array of any array-API library."""

Scalar: TypeAlias = Any
"""A Python number, or what stands for one: a 0-d array, or a tracer of ours or of JAX's."""

PYTHON_NUMBERS = (bool, int, float)


class Symbolic:
    """A value that is being traced. Rules know the tracer by this class alone."""

    __slots__ = ()

    @property
    def is_number(self) -> bool:
        """Whether the eager rule would hold a Python number here, rather than an array."""
        raise NotImplementedError

    def trace_cond(self, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        """Record `cond` with this value as the predicate."""
        raise NotImplementedError

    def trace(self, name: str, *args: Any) -> Any:
        """Record a function of ours that no array library has, such as `flat_index`."""
        raise NotImplementedError

    def trace_check(self) -> None:
        """Record `check` with this value as the condition."""
        raise NotImplementedError

    def trace_call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Record `call`; this value is among `args`."""
        raise NotImplementedError


def is_number(value: Any) -> bool:
    """Whether `value` is a Python number, traced or not, and so takes the dtype of an array."""
    return type(value) in PYTHON_NUMBERS or (isinstance(value, Symbolic) and value.is_number)


def is_known_zero(value: Any) -> bool:
    """Whether `value` is a plain 0, so that work can be skipped without a guard on a tracer."""
    return type(value) in PYTHON_NUMBERS and bool(value == 0)


_libraries: dict[type, Any] = {np.ndarray: np, bool: None, int: None, float: None}


def library_of(value: Any) -> Any:
    """Return the array-API module of `value`, or `None` if it is no array."""
    kind = type(value)
    if kind not in _libraries:
        if isinstance(value, Symbolic):
            return value.__array_namespace__()  # type: ignore[attr-defined]
        if isinstance(value, np.ndarray | np.generic):
            # NumPy follows the standard by itself, and its compat module is slow to import.
            _libraries[kind] = np
        elif not isinstance(value, type) and array_api_compat.is_array_api_obj(value):
            xp = array_api_compat.array_namespace(value)
            _libraries[kind] = mlx_compat.Library(xp) if xp.__name__ == "mlx.core" else xp
        else:
            _libraries[kind] = None
    return _libraries[kind]


def required_library(array: Array) -> Any:
    """As `library_of`, for a value that must be an array."""
    if (xp := library_of(array)) is None:
        kind = type(array)
        if reason := getattr(kind, "_why_no_array", None):
            raise TypeError(reason)
        raise TypeError(
            f"expected an array, not a {kind.__module__.partition('.')[0]}.{kind.__name__}; arrays "
            "must be of NumPy, CuPy, PyTorch, JAX, MLX or another array-API library, so convert "
            "it to one, and a container must be a dict, list or tuple, or registered with JAX"
        )
    return xp


def _refuse_unknown_array(value: Any) -> None:
    """Raise for an array of an unknown library, unless NumPy can read it."""
    kind = type(value)
    if hasattr(kind, "shape") and hasattr(kind, "__mul__") and not hasattr(kind, "__array__"):
        required_library(value)


def is_array(value: Any) -> bool:
    """Whether `value` is an array of some array-API library. NumPy's scalars count."""
    return type(value) is np.ndarray or (library_of(value) is not None and not is_number(value))


def device_of(array: Array) -> Any:
    """Return what to pass as `device` for a new array beside `array`."""
    xp = library_of(array)
    # JAX moves an array that has no device to where it is used, and a sharding fits only one shape.
    if xp is np or isinstance(xp, mlx_compat.Library) or array_api_compat.is_jax_array(array):
        return None
    return array_api_compat.device(array)


def _dtype_name(dtype: Any) -> str:
    # Names cover what `isdtype` does not: it raises on bfloat16.
    if isinstance(dtype, np.dtype | type):
        return str(np.dtype(dtype).name)
    return str(dtype).rpartition(".")[2]


dtype_name: Callable[[Any], str] = functools.lru_cache(maxsize=None, typed=True)(_dtype_name)
"""Return the name of any library's dtype, such as `float32`."""


def is_complex(array: Array) -> bool:
    """Whether `array` has a complex dtype."""
    return not is_number(array) and dtype_name(array.dtype).startswith("complex")


def holds_reals(array: Array) -> bool:
    """Whether `array` has a boolean, integer or real floating dtype."""
    return dtype_name(array.dtype).startswith(("bool", "int", "uint", "float", "bfloat"))


def is_16_bit(array: Array) -> bool:
    """Whether `array` is float16 or bfloat16."""
    try:
        return not is_number(array) and dtype_name(array.dtype) in ("float16", "bfloat16")
    except AttributeError:  # Most rules meet a leaf that is no array here.
        required_library(array)
        raise


def astype(value: Array, dtype: Any) -> Array:
    """Return `value` in `dtype`, uncopied if it can be. A number, or a `None` dtype, passes."""
    if dtype is None or is_number(value) or value.dtype == dtype:
        return value
    return required_library(value).astype(value, dtype)


def at_least_float32(value: Array) -> Array:
    """Widen a 16-bit array, whose squares and small sums would be lost."""
    return astype(value, required_library(value).float32) if is_16_bit(value) else value


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return NumPy's dtype of this name."""
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # Importing it registers the name with NumPy.
    return np.dtype(name)


def dtype_beside(array: Array, dtype: Any) -> Any:
    """Return `dtype`, a name or any library's dtype, as the library of `array` spells it."""
    xp, name = required_library(array), dtype_name(dtype)
    if xp is np or isinstance(array, Symbolic) or array_api_compat.is_cupy_array(array):
        return numpy_dtype(name)
    if not hasattr(xp, name):
        raise TypeError(f"the library of {type(array).__name__} arrays has no dtype {name}")
    return getattr(xp, name)


def widest_float(array: Array) -> Any:
    """Return float64, or float32 where the library or the device of `array` has nothing wider."""
    xp = required_library(array)
    if xp is np or isinstance(array, Symbolic):
        return xp.float64
    if array_api_compat.is_jax_namespace(xp):
        return xp.result_type(xp.float64)  # float32, unless its 64-bit mode is on.
    floats = xp.__array_namespace_info__().dtypes(device=device_of(array), kind="real floating")
    return floats.get("float64", xp.float32)


def flat_index(like: Array, dtype: Any = "int32") -> Array:
    """Return each element's position in C order, in an array of the shape and device of `like`.

    In a fused step it takes no memory. `dtype` is int64, or int32, which wraps round past 2**31.
    """
    if dtype_name(dtype) not in ("int32", "int64"):
        raise ValueError(f"dtype must be int32 or int64, not {dtype_name(dtype)}")
    if not is_array(like):
        raise TypeError(f"like must be an array, not {type(like).__name__}")
    if isinstance(like, Symbolic):
        return like.trace("flat_index", dtype_name(dtype))
    xp, size, dtype = library_of(like), math.prod(like.shape), dtype_beside(like, dtype)
    wide = dtype if size <= 2**31 else xp.int64
    return xp.reshape(
        astype(xp.arange(size, dtype=wide, device=device_of(like)), dtype), like.shape
    )


def _keeping_nan(choose: Callable[[float, float], float]) -> Callable[[float, float], float]:
    def chosen(x: float, y: float) -> float:
        result = choose(x, y) if x == x and y == y else math.nan
        return result if type(x) is type(y) else float(result)

    return chosen


# A schedule runs at every step, and these cost a tenth of what NumPy takes for one number.
_QUICK_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "cos", "sin", "isfinite")},
    "abs": operator.abs,
    "maximum": _keeping_nan(max),
    "minimum": _keeping_nan(min),
}

ELEMENTWISE = frozenset(
    """abs acos acosh add asin asinh atan atan2 atanh ceil clip conj copysign cos cosh divide equal
    exp expm1 floor floor_divide greater greater_equal hypot isfinite isinf isnan less less_equal
    log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum minimum
    multiply negative not_equal positive pow real reciprocal remainder round sign signbit sin sinh
    sqrt square subtract tan tanh trunc where""".split()  # noqa: SIM905
)
_NUMBER_OPERAND_IS_OPTIONAL = {"maximum", "minimum", "logical_and", "logical_or", "logical_xor"}


def on_numbers(name: str, *args: Any, **kwargs: Any) -> Any:
    """Apply an elementwise function to Python numbers, with IEEE results rather than errors."""
    try:
        return _QUICK_ON_NUMBERS[name](*args)
    except (KeyError, ValueError, OverflowError):
        with np.errstate(all="ignore"):
            return np.asarray(getattr(np, name)(*args, **kwargs)).item()


def _elementwise(name: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        array = None
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(arg, Symbolic):
                return getattr(library_of(arg), name)(*args, **kwargs)
            if array is None and library_of(arg) is not None:
                array = arg
        if array is None:
            return on_numbers(name, *args, **kwargs)
        xp = library_of(array)
        # Not every library takes a Python number in these places.
        if name == "where" and type(args[0]) is bool:
            args = (Namespace(xp).asarray(args[0], device=device_of(array)), *args[1:])
        elif name in _NUMBER_OPERAND_IS_OPTIONAL and array_api_compat.is_torch_array(array):
            like = {"dtype": array.dtype, "device": array.device}
            args = tuple(arg if library_of(arg) is xp else xp.asarray(arg, **like) for arg in args)
        return getattr(xp, name)(*args, **kwargs)

    function.__name__ = name
    return function


class Namespace:
    """An array library whose elementwise functions also take and return Python numbers.

    `np.sqrt(2.0)` is a float64 scalar, which would promote a float32 array; here it is a float.
    """

    def __init__(self, library: Any) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "__array_namespace_info__":
            raise AttributeError(name)
        if name == "asarray" and self._library is sys.modules.get("array_api_compat.cupy"):
            return cuda.asarray
        return getattr(self._library, name)

    def __repr__(self) -> str:
        return f"<optimcore namespace over {self._library!r}>"


for _name in ELEMENTWISE:
    setattr(Namespace, _name, staticmethod(_elementwise(_name)))

_NUMPY = Namespace(np)


def array_namespace(*trees: Any) -> Any:
    """Return the array-API namespace for some arrays, numbers, or trees of them.

    Its elementwise functions (`sqrt`, `exp`, `maximum`, `where` and so on) return Python numbers
    when given only Python numbers, so that scalar arithmetic never promotes a float32 array.
    """
    for tree in trees:
        if type(tree) in PYTHON_NUMBERS:
            continue
        for leaf in (tree,) if library_of(tree) is not None else pytrees.iterate(tree):
            library = library_of(leaf)
            if library is not None:
                return _NUMPY if library is np else Namespace(library)
            if type(leaf) not in PYTHON_NUMBERS:
                _refuse_unknown_array(leaf)
    return _NUMPY
