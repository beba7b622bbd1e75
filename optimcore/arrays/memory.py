"""Where arrays live, and how they are made, copied, moved and overwritten in any library."""

import contextlib
import contextvars
import functools
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import array_api_compat
import numpy as np

from optimcore.arrays import arena, cuda, mlx_compat
from optimcore.arrays.namespace import (
    Array,
    device_of,
    dtype_name,
    is_array,
    library_of,
    required_library,
)
from optimcore.arrays.namespace import numpy_dtype as numpy_dtype
from optimcore.arrays.overlap import Layout, overlapping

_Function = TypeVar("_Function", bound=Callable[..., Any])

_broadcast_zeros = contextvars.ContextVar[dict[int, Array] | None]("broadcast_zeros", default=None)


@contextlib.contextmanager
def broadcasting_zeros() -> Iterator[dict[int, Array]]:
    """Have `Place.zeros` broadcast one element, for arrays that will not be kept whole.

    The block is given those arrays, by their ids.
    """
    made: dict[int, Array] = {}
    token = _broadcast_zeros.set(made)
    try:
        yield made
    finally:
        _broadcast_zeros.reset(token)


def is_broadcast_zeros(value: Any) -> bool:
    """Whether `value` is among the zeros of the present `broadcasting_zeros` block."""
    return id(value) in (_broadcast_zeros.get() or ())


def collector_paused(function: _Function) -> _Function:
    """For work that makes many objects and no cycles, which would be walked again and again."""

    # A signal could leave a context manager unfinished, and so the collector off for good.
    @functools.wraps(function)
    def paused(*args: Any, **kwargs: Any) -> Any:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return cast(_Function, paused)


@dataclass(frozen=True)
class Place:
    """An array library and one of its devices."""

    library: str
    device_name: str = ""
    device: Any = field(default=None, compare=False)
    xp: Any = field(default=np, compare=False)

    def __str__(self) -> str:
        return f"{self.library} on {self.device_name}" if self.device_name else self.library

    def activated(self) -> Any:
        """Return a context in which the library works on this device, as CuPy must be told to."""
        return self.device if self.library == "cupy" else contextlib.nullcontext()

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Return a new array of zeros here."""
        if shape and (made := _broadcast_zeros.get()) is not None:
            array = self.xp.broadcast_to(self.zeros((), dtype), shape)
            return made.setdefault(id(array), array)
        if self.library == "numpy" and (blocks := arena.current.get()):
            return blocks.zeros(shape, dtype)
        with self.activated():
            return self.xp.zeros(shape, dtype=dtype, device=self.device)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Return a new, unfilled array here."""
        with self.activated():
            return self.xp.empty(shape, dtype=dtype, device=self.device)

    def copy(self, value: Any, dtype: Any = None) -> Array:
        """Return a new, contiguous array here, from a number or an array of any place."""
        if library_of(value) is not None and place_of(value).library != self.library:
            value = to_numpy(value)
        if self.library in ("numpy", "cupy"):
            asarray = np.asarray if self.library == "numpy" else cuda.asarray
            return asarray(value, dtype=dtype, device=self.device, copy=True, order="C")
        if self.library == "torch" and isinstance(value, np.ndarray):
            return _numpy_to_torch(self.xp, value).to(device=self.device, dtype=dtype)
        return self.xp.asarray(value, dtype=dtype, device=self.device, copy=True)


HOST = Place("numpy")


def place_of(array: Array) -> Place:
    """Return where `array` lives."""
    xp = required_library(array)
    if xp is np:
        return HOST
    library = xp.__name__.removeprefix("array_api_compat.").partition(".")[0]
    if library == "jax":
        device = array_api_compat.device(array)
        return Place(library, str(device), device if device and array.committed else None, xp)
    device = device_of(array)
    return Place(library, "" if device is None else str(device), device, xp)


def zeros_beside(array: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return zeros where `array` lives. JAX's are sharded like it if they end in its shape."""
    if type(array) is np.ndarray or not array_api_compat.is_jax_array(array):
        return place_of(array).zeros(shape, dtype)
    xp = library_of(array)
    if shape == array.shape and _broadcast_zeros.get() is not None:
        return place_of(array).zeros(shape, dtype)
    if shape[len(shape) - array.ndim :] != array.shape:
        return xp.zeros(shape, dtype)
    return xp.broadcast_to(xp.zeros_like(array, dtype), shape)


def to_numpy(array: Array) -> np.ndarray[Any, Any]:
    """Return `array` on the host, sharing its memory where that can be done."""
    if array_api_compat.is_cupy_array(array):
        array = cuda.readable(array)
    elif array_api_compat.is_torch_array(array):
        array = array.detach().cpu().resolve_conj()
        if dtype_name(array.dtype) == "bfloat16":
            return np.asarray(array.view(library_of(array).int16)).view(numpy_dtype("bfloat16"))
        array = array.numpy()
    elif isinstance(xp := library_of(array), mlx_compat.Library) and array.dtype == xp.bfloat16:
        return np.asarray(array.view(xp.int16)).view(numpy_dtype("bfloat16"))
    elif xp and array_api_compat.is_array_api_strict_namespace(xp):
        array = array.to_device(xp.__array_namespace_info__().default_device())
    return np.asarray(array)


def _numpy_to_torch(torch: Any, array: np.ndarray[Any, Any]) -> Array:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def native_dtype(array: Array) -> Any:
    """Return the dtype of `array`, in this machine's byte order."""
    dtype = array.dtype
    return dtype if getattr(dtype, "isnative", True) else dtype.newbyteorder("=")


def is_writable(array: Array) -> bool:
    """Whether `array` can be changed in place."""
    if type(array) is np.ndarray:
        return array.flags.writeable
    if not is_array(array) or isinstance(array, np.generic):
        return False
    return bool(array_api_compat.is_writeable_array(array))


def read_only(value: Any) -> Any:
    """Stop a rule that is not pure before it changes anything, where the library lets us."""
    if type(value) is not np.ndarray:
        return value
    view = value.astype(native_dtype(value), copy=False).view()
    view.flags.writeable = False
    return view


def _addresses(array: Array) -> tuple[int, tuple[int, ...]] | None:
    """Return the address of the first element and the strides in bytes, if the library tells."""
    if isinstance(array, np.ndarray):
        return array.__array_interface__["data"][0], array.strides
    if array_api_compat.is_cupy_array(array):
        return array.data.ptr, array.strides
    if array_api_compat.is_torch_array(array):
        return array.data_ptr(), tuple(stride * array.itemsize for stride in array.stride())
    return None


def is_broadcast(array: Array) -> bool:
    """Whether several elements of `array` are one and the same in memory."""
    strides = array.strides if type(array) is np.ndarray else (_addresses(array) or (0, ()))[1]
    pairs = zip(array.shape, strides, strict=False)
    return (
        0 in strides and 0 not in array.shape and any(n > 1 and not stride for n, stride in pairs)
    )


def _layout(array: Array) -> Layout | None:
    addresses = _addresses(array)
    if addresses is None or 0 in array.shape:
        return None
    return Layout(addresses[0], tuple(array.shape), addresses[1], array.itemsize)


def extent(array: Array) -> tuple[int, int] | None:
    """Return the first address of `array` and the one past its last, if it has any."""
    layout = _layout(array)
    return layout.extent() if layout else None


def overlaps(arrays: list[Array]) -> Iterator[tuple[int, int]]:
    """Yield the positions of each two arrays that share memory."""
    present = [array for array in arrays if array is not None]
    are_owners = all(type(x) is np.ndarray and x.flags.owndata for x in present)
    if are_owners and len(set(map(id, present))) == len(present):
        return
    layouts = {i: layout for i, array in enumerate(arrays) if (layout := _layout(array))}
    for first, second in overlapping(layouts):
        if place_of(arrays[first]) == place_of(arrays[second]):
            yield first, second
