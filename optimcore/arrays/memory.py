"""Where arrays live, and how they are made, copied, moved and overwritten in any library."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import array_api_compat
import numpy as np

from optimcore.arrays import arena
from optimcore.arrays.namespace import Array, device_of, dtype_name, is_array, library_of
from optimcore.arrays.namespace import numpy_dtype as numpy_dtype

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
            return self.xp.asarray(value, dtype=dtype, device=self.device, copy=True, order="C")
        if self.library == "torch" and isinstance(value, np.ndarray):
            return _numpy_to_torch(self.xp, value).to(device=self.device, dtype=dtype)
        return self.xp.asarray(value, dtype=dtype, device=self.device, copy=True)


HOST = Place("numpy")


def place_of(array: Array) -> Place:
    """Return where `array` lives."""
    xp = library_of(array)
    if xp is np:
        return HOST
    library = xp.__name__.removeprefix("array_api_compat.").partition(".")[0]
    device = device_of(array)
    return Place(library, str(device), device, xp)


def to_numpy(array: Array) -> np.ndarray[Any, Any]:
    """Return `array` on the host, sharing its memory where that can be done."""
    if array_api_compat.is_cupy_array(array):
        array = array.get()
    elif array_api_compat.is_torch_array(array):
        array = array.detach().cpu().resolve_conj()
        if dtype_name(array.dtype) == "bfloat16":
            return np.asarray(array.view(library_of(array).int16)).view(numpy_dtype("bfloat16"))
        array = array.numpy()
    elif (xp := library_of(array)) and array_api_compat.is_array_api_strict_namespace(xp):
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


def extent(array: Array) -> tuple[int, int] | None:
    """Return the first address of `array` and the one past its last, if it has any."""
    addresses = _addresses(array)
    if addresses is None or 0 in array.shape:
        return None
    start, strides = addresses
    low, high = start, start + array.itemsize
    for length, stride in zip(array.shape, strides, strict=True):
        if stride < 0:
            low += stride * (length - 1)
        else:
            high += stride * (length - 1)
    return low, high


def overlaps(arrays: list[Array]) -> Iterator[tuple[int, int]]:
    """Yield the positions of each two arrays that share memory."""
    spans = sorted((*span, i) for i, array in enumerate(arrays) if (span := extent(array)))
    reaching: list[tuple[int, int]] = []
    for low, high, index in spans:
        reaching = [(end, other) for end, other in reaching if end > low]
        for _, other in reaching:
            if _share_memory(arrays[other], arrays[index]):
                yield min(other, index), max(other, index)
        reaching.append((high, index))


def _share_memory(first: Array, second: Array) -> bool:
    # Spans that cross prove nothing: two columns of a matrix interleave without touching.
    return place_of(first) == place_of(second) and np.shares_memory(
        _address_view(first), _address_view(second)
    )


def _address_view(array: Array) -> np.ndarray[Any, Any]:
    """Return a NumPy array at the same addresses, for overlap tests only: it must never be read."""
    start, strides = _addresses(array) or (0, ())
    interface = {"data": (start, True), "shape": tuple(array.shape), "strides": strides}
    interface |= {"typestr": f"|V{array.itemsize}", "version": 3}  # type: ignore[dict-item]
    return np.asarray(SimpleNamespace(__array_interface__=interface))
