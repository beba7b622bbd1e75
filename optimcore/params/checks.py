"""Check parameters and gradients, and say what is wrong with them."""

import functools
import numbers
import sys
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_cupy_array

from optimcore.arrays import cuda, memory, tensors
from optimcore.arrays.memory import Place
from optimcore.arrays.namespace import Array, dtype_name, holds_reals, is_array, is_complex
from optimcore.params.parameters import Parameters
from optimcore.params.sparse_formats import is_sparse


class Spec(NamedTuple):
    """What the state and the kernels are made for."""

    shape: tuple[int, ...]
    dtype: Any
    place: Place


def spec_of(array: Array) -> Spec:
    """Describe an array."""
    if type(array) is np.ndarray:
        return _host_spec(array.shape, array.dtype)
    return Spec(tuple(array.shape), memory.native_dtype(array), memory.place_of(array))


@functools.lru_cache(maxsize=1024)
def _host_spec(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Spec:
    return Spec(shape, dtype if dtype.isnative else dtype.newbyteorder("="), memory.HOST)


def specs_of(arrays: list[Array]) -> list[Spec | None]:
    """Describe parameters, of which some may have no data yet."""
    return [None if array is None else spec_of(array) for array in arrays]


def is_floating(array: Array) -> bool:
    """Whether `array` has a real or complex floating dtype."""
    return dtype_name(array.dtype).startswith(("float", "bfloat", "complex"))


def plain(array: Array, what: str) -> Array:
    """Strip a subclass, whose operators may mean something else, and any autograd history."""
    if isinstance(array, np.ndarray | np.generic):
        if type(array) is not np.ndarray and hasattr(array, "mask"):
            raise TypeError(f"{what} is a masked array, whose mask would be lost; call .filled()")
        return np.asarray(array)
    if is_sparse(array):
        raise TypeError(f"{what} is sparse, and must be dense; convert it first")
    return array.detach() if hasattr(array, "detach") else array


def checked_parameters(parameters: Parameters, data: list[Any] | None = None) -> list[Array]:
    """Return the parameters' arrays, with `None` for an object that has no data yet."""
    are_objects = parameters.objects is not None
    arrays = [
        None if value is None and are_objects else _parameter(name, value, are_objects)
        for name, value in zip(parameters.names, data or parameters.data(), strict=True)
    ]
    if overlap := next(memory.overlaps(arrays), None):
        first, second = (parameters.names[position] for position in overlap)
        raise ValueError(
            f"parameters {first!r} and {second!r} overlap in memory, and must be distinct; copy "
            "one of them, or for tied weights list one optimcore.Param twice"
        )
    refuse_capture(arrays)
    return arrays


def refuse_capture(arrays: list[Array]) -> None:
    """Raise if work on these arrays would be recorded in a CUDA graph, and not done."""
    if "cupy" in sys.modules:
        for device in {x.device.id: x.device for x in arrays if is_cupy_array(x)}.values():
            cuda.refuse_capture(device)


def _parameter(name: str, value: Any, can_rebind: bool) -> Array:
    is_usual = type(value) is np.ndarray and value.dtype.kind == "f"
    if is_usual and value.flags.writeable and 0 not in value.strides:
        return value
    what = f"parameter {name!r}"
    if can_rebind and isinstance(value, int | float | complex | np.generic):
        value = np.array(float(value) if type(value) is int else value)
        value.flags.writeable = False
    if not is_array(value):
        raise TypeError(
            f"{what} must hold an array, not a {type(value).__name__}; if it is a framework's "
            "own, say how to read it with optimcore.register_parameter_type"
        )
    if tensors.is_tensor(value) and not tensors.has_memory(value):
        raise TypeError(
            f"{what} is a {type(value).__name__} on {value.device} with no memory of its own, as "
            "meta, fake and distributed tensors are; pass ordinary tensors"
        )
    array = plain(value, what)
    if not is_floating(array):
        raise TypeError(
            f"{what} has dtype {dtype_name(array.dtype)}, and must be floating; convert it with "
            "astype, or leave it out"
        )
    if not memory.is_writable(value):
        if not can_rebind:
            raise TypeError(
                f"{what} is read-only or immutable, and cannot change in place; pass a writable "
                "copy, or wrap it in optimcore.Param"
            )
    elif memory.is_broadcast(array):
        raise ValueError(f"{what} is broadcast, so its elements overlap; pass a copy")
    return array


def checked_gradient(name: str, value: Any, parameter: Spec | None) -> Array:
    """Return a gradient as an array beside its parameter, in whatever dtype it has."""
    if value is None or (type(value) is np.ndarray and spec_of(value) == parameter):
        return value
    what = f"the gradient of {name!r}"
    if parameter is None:
        raise ValueError(f"{what} was given, but that parameter's data is None")
    if isinstance(value, numbers.Complex | np.generic):
        value = parameter.place.copy(np.asarray(value).item(), _dtype_for(value, parameter))
    if not is_array(value):
        raise TypeError(
            f"{what} must be an array of shape {parameter.shape}, not a {type(value).__name__}; "
            "grads must have the structure of params"
        )
    gradient = plain(value, what)
    if (place := memory.place_of(gradient)) != parameter.place:
        raise TypeError(
            f"{what} is a {place} array, but the parameter is a {parameter.place} array; move the "
            "gradient there"
        )
    if tuple(gradient.shape) != parameter.shape:
        raise ValueError(
            f"{what} has shape {tuple(gradient.shape)}, but the parameter has shape "
            f"{parameter.shape}; reshape it, or sum it over the axes that were broadcast"
        )
    found, expected = dtype_name(gradient.dtype), dtype_name(parameter.dtype)
    if not (holds_reals(gradient) or (is_complex(gradient) and "complex" in expected)):
        raise TypeError(
            f"{what} has dtype {found}, which does not convert to the parameter's {expected}; pass "
            "real numbers"
        )
    return gradient


def _dtype_for(number: Any, parameter: Spec) -> Any:
    """Keep a complex number complex, to be refused like an array; and lose no digits to 16 bits."""
    name = dtype_name(parameter.dtype)
    if np.iscomplexobj(number) and "complex" not in name:
        return None
    return parameter.place.xp.float32 if name.endswith("float16") else parameter.dtype
