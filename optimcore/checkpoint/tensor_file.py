"""A safetensors file, written and read one tensor at a time.

The safetensors library only checks the header. Its writer (0.8) does not flush to disk, writes mode
0600, replaces symlinks, corrupts transposed arrays, and needs every tensor on the host at once.
"""

import contextlib
import json
import math
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from optimcore.arrays.memory import numpy_dtype, to_numpy
from optimcore.arrays.namespace import Array, dtype_name
from optimcore.checkpoint.replacing import replacing
from optimcore.optimizers.state.stored import Stored, spans

_CODES = {"bool": "BOOL", "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}
_CODES |= {f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)}
_CODES |= {f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)}
_PARTS = {"complex64": "float32", "complex128": "float64"}
"""Complex tensors are stored as their real and imaginary parts, along one more axis."""

_CHECKSUMS = "crc32"
"""The last tensor: a sum for the metadata, then one for each other tensor, sorted by name."""

_LARGEST_HEADER = 100_000_000
"""The library reads none that is longer."""


def can_store(array: Array) -> bool:
    """Whether the format has a place for the dtype of `array`."""
    return dtype_name(array.dtype) in _CODES | _PARTS


def _stored_form(dtype: str, shape: Any) -> tuple[str, list[int]]:
    return (_PARTS[dtype], [*shape, 2]) if dtype in _PARTS else (dtype, [*shape])


def _bytes_of(array: Array) -> Any:
    host = to_numpy(array)
    little = (
        host if host.dtype.kind == "V" else host.astype(host.dtype.newbyteorder("<"), copy=False)
    )
    return np.ascontiguousarray(little).reshape(-1).view(np.uint8)


def _pieces(tensor: Array | Stored) -> Iterator[Any]:
    if not isinstance(tensor, Stored):
        return map(_bytes_of, [tensor])
    return (_bytes_of(tensor.read(*span)) for span in spans(tensor.size, tensor.dtype.itemsize))


def _metadata_checksum(metadata: dict[str, str]) -> int:
    return zlib.crc32("".join(key + metadata[key] for key in sorted(metadata)).encode())


def write(path: Path, tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    """Replace `path` by a whole, flushed file, or leave it as it was."""
    forms = {name: _stored_form(dtype_name(x.dtype), x.shape) for name, x in tensors.items()}
    # Wider elements first, so that each tensor is aligned.
    order = sorted(tensors, key=lambda name: -numpy_dtype(forms[name][0]).itemsize)
    forms[_CHECKSUMS] = "uint8", [1 + len(tensors), 4]
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in (*order, _CHECKSUMS):
        dtype, shape = forms[name]
        start, end = end, end + math.prod(shape) * numpy_dtype(dtype).itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise ValueError(
            f"the checkpoint has {len(text):,} bytes of JSON, and no more than {_LARGEST_HEADER:,} "
            "can be read back; put the long lists and strings of extra in arrays"
        )
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        checksums = {}
        for name in order:
            checksum = 0
            for data in _pieces(tensors[name]):
                checksum = zlib.crc32(data, checksum)
                file.write(data)
                del data
            checksums[name] = checksum.to_bytes(4, "little")
        file.write(_metadata_checksum(metadata).to_bytes(4, "little"))
        file.write(b"".join(checksums[name] for name in sorted(checksums)))


class Reader:
    """An open file, whose header the library has checked. The library reads only whole tensors."""

    def __init__(self, file: BinaryIO) -> None:
        length = int.from_bytes(file.read(8), "little")
        self._file, self._start = file, 8 + length
        self._entries = json.loads(file.read(length))
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", None) or {}
        self._expected: dict[str, int] = {}

    def shape(self, name: str, dtype: str) -> tuple[int, ...]:
        """Return the shape of a tensor that is said to have `dtype`."""
        if name not in self._entries or dtype not in _CODES | _PARTS:
            raise ValueError(f"it lacks the {dtype} tensor {name!r}")
        stored = self._entries[name]
        shape = stored["shape"][:-1] if dtype in _PARTS else stored["shape"]
        part, whole = _stored_form(dtype, shape)
        if (stored["dtype"], stored["shape"]) != (_CODES[part], whole):
            raise ValueError(f"its tensor {name!r} is not {dtype}")
        return tuple(shape)

    def read(self, name: str, dtype: str, start: int, stop: int) -> Array:
        """Return some elements of a tensor whose shape has been asked for."""
        values = np.empty(stop - start, numpy_dtype(dtype))
        self._file.seek(
            self._start + self._entries[name]["data_offsets"][0] + start * values.itemsize
        )
        if self._file.readinto(values.view(np.uint8)) != values.nbytes:  # type: ignore[attr-defined]
            raise ValueError(f"its tensor {name!r} was cut short while it was being read")
        if name in self._expected:
            _compare(name, zlib.crc32(values.view(np.uint8).data), self._expected[name])
        return values if sys.byteorder == "little" else values.byteswap(inplace=True)

    def _checksums(self) -> list[int]:
        if self.shape(_CHECKSUMS, "uint8") != (len(self._entries), 4):
            raise ValueError("it has another number of tensors than of checksums")
        return list(self.read(_CHECKSUMS, "uint32", 0, len(self._entries)))

    def verify_metadata(self) -> None:
        """Check the text, where one wrong digit would pass for another count or rate."""
        if _metadata_checksum(self.metadata) != self._checksums()[0]:
            raise ValueError("its metadata does not match its checksum")

    def _tensor_checksums(self) -> dict[str, int]:
        names = sorted(self._entries.keys() - {_CHECKSUMS})
        return dict(zip(names, self._checksums()[1:], strict=True))

    def verify_on_reading(self) -> None:
        """From now on check each tensor as it is read, for which it must be read whole."""
        self._expected = self._tensor_checksums()

    def verify_tensors(self) -> None:
        """Read every tensor once, so that damage shows before anything is overwritten."""
        for name, expected in self._tensor_checksums().items():
            first, last = self._entries[name]["data_offsets"]
            checksum = 0
            for span in spans(last - first, 1):
                checksum = zlib.crc32(self.read(name, "uint8", *span), checksum)
            _compare(name, checksum, expected)


def _compare(name: str, checksum: int, expected: int) -> None:
    if checksum != expected:
        raise ValueError(f"its tensor {name!r} does not match its checksum")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Reader]:
    """Open a file. One that is not in this format is a `ValueError`."""
    with open(path, "rb") as file:
        try:
            with safetensors.safe_open(path, "numpy", backend="pread"):
                pass
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{path} is not a whole safetensors file ({error}); load one that optimcore.save "
                "wrote"
            ) from None
        yield Reader(file)
