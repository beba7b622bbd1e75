"""Where arrays live, and how they are made, copied, moved and overwritten in any library."""

from dataclasses import dataclass, field
from typing import Any

import array_api_compat
import numpy as np

from optimcore.namespace import Array, device_of, dtype_name, library_of


@dataclass(frozen=True)
class Place:
    """An array library and one of its devices."""

    library: str
    device_name: str = ""
    device: Any = field(default=None, compare=False)
    xp: Any = field(default=np, compare=False)

    def __str__(self) -> str:
        return f"{self.library} on {self.device_name}" if self.device_name else self.library

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Return a new array of zeros here."""
        return self.xp.zeros(shape, dtype=dtype, device=self.device)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Return a new, unfilled array here."""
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
    return np.asarray(array)


def _numpy_to_torch(torch: Any, array: np.ndarray[Any, Any]) -> Array:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return NumPy's dtype of this name."""
    if name == "bfloat16":
        import ml_dtypes

        name = ml_dtypes.bfloat16.__name__  # The import has taught NumPy the name.
    return np.dtype(name)


def native_dtype(array: Array) -> Any:
    """Return the dtype of `array`, in this machine's byte order."""
    dtype = array.dtype
    return dtype if getattr(dtype, "isnative", True) else dtype.newbyteorder("=")


def is_writable(array: Array) -> bool:
    """Whether `array` can be changed in place."""
    return not isinstance(array, np.generic) and bool(array_api_compat.is_writeable_array(array))


def is_broadcast(array: Array) -> bool:
    """Whether several elements of `array` are one and the same in memory."""
    strides = array.stride() if hasattr(array, "stride") else getattr(array, "strides", ())
    repeats = (
        length > 1 and not stride for length, stride in zip(array.shape, strides, strict=False)
    )
    return 0 in strides and 0 not in array.shape and any(repeats)


def extent(array: Array) -> tuple[int, int] | None:
    """Return the first address of `array` and the one past its last, if its library tells."""
    if isinstance(array, np.ndarray):
        start, strides = array.__array_interface__["data"][0], array.strides
    elif array_api_compat.is_cupy_array(array):
        start, strides = array.data.ptr, array.strides
    elif array_api_compat.is_torch_array(array):
        start, strides = array.data_ptr(), tuple(s * array.itemsize for s in array.stride())
    else:
        return None
    if 0 in array.shape:
        return None
    low, high = start, start + array.itemsize
    for length, stride in zip(array.shape, strides, strict=True):
        if stride < 0:
            low += stride * (length - 1)
        else:
            high += stride * (length - 1)
    return low, high


def find_overlap(arrays: list[Array]) -> tuple[int, int] | None:
    """Return the positions of two arrays that share memory, if there are any."""
    spans = sorted((*span, i) for i, array in enumerate(arrays) if (span := extent(array)))
    reaching: list[tuple[int, int]] = []
    for low, high, index in spans:
        reaching = [(end, other) for end, other in reaching if end > low]
        for _, other in reaching:
            if _share_memory(arrays[other], arrays[index]):
                return min(other, index), max(other, index)
        reaching.append((high, index))
    return None


def _share_memory(first: Array, second: Array) -> bool:
    # Spans that cross prove nothing: two columns of a matrix interleave without touching.
    place = place_of(first)
    if place != place_of(second):
        return False
    if place.library == "torch":
        return first.device.type != "cpu" or np.shares_memory(to_numpy(first), to_numpy(second))
    return bool(place.xp.shares_memory(first, second))
