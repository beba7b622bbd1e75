"""Overwrite many arrays, with all the memory that this needs taken before the first write."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from optimcore.arrays import tensors
from optimcore.arrays.memory import HOST, Place, is_writable, native_dtype, place_of
from optimcore.arrays.namespace import Array, is_array
from optimcore.optimizers.state.flat import own_copy
from optimcore.optimizers.state.stored import PIECE_BYTES, Stored, boxes, spans

_PIECES_AT_ONCE = 3
"""The last piece, the next, and one in another dtype or library."""

_BYTES_FOR_PYTHON = 2**20


class Filling:
    """Writes that have been prepared. They go piece by piece, in memory that was set aside."""

    def __init__(self) -> None:
        self._writes: list[tuple[Array, Array | Stored]] = []
        self._reserves: dict[Place, Array] = {}

    def add(self, array: Array, values: Any) -> Array:
        """Return what will hold `values`: `array` itself if it can change, or else a new array."""
        place = place_of(array)
        if not is_writable(array):
            if place != HOST:
                return own_copy(values.whole() if isinstance(values, Stored) else values, array)
            # Ranks read in step, so an array that is read-only on one must not be read early.
            array = place.empty(array.shape, native_dtype(array))
        if not is_array(values) and not isinstance(values, Stored):
            values = own_copy(values, like=array)
        self._writes.append((array, values))
        widest = 16 * math.prod(array.shape)
        self._reserve(HOST, _PIECES_AT_ONCE * min(widest, PIECE_BYTES) + _BYTES_FOR_PYTHON)
        if place != HOST:  # A device holds one piece, which may be wider there than in the file.
            self._reserve(place, min(getattr(array, "nbytes", widest), 4 * PIECE_BYTES))
        return array

    def _reserve(self, place: Place, size: int) -> None:
        if place not in self._reserves or self._reserves[place].shape[0] < size:
            self._reserves.pop(place, None)
            self._reserves[place] = place.empty((size,), place.xp.uint8)

    def write(self) -> None:
        """Write them all."""
        self._reserves.clear()
        with np.errstate(all="ignore"):
            for array, values in self._writes:
                for index, part in _parts(values):
                    is_ready = place_of(array) == HOST == place_of(part)
                    with tensors.writing(array):
                        array[index] = part if is_ready else own_copy(part, like=array)


def _parts(values: Array | Stored) -> Iterator[tuple[Any, Array]]:
    shape = tuple(values.shape)
    if not isinstance(values, Stored):
        for span in spans(math.prod(shape), 16):
            yield from ((index, values[index]) for index, _ in boxes(shape, *span))
        return
    start = 0
    for piece in values.pieces():
        for index, box in boxes(shape, start, start + len(piece)):
            size = math.prod(box)
            yield index, piece[:size].reshape(box)
            piece, start = piece[size:], start + size
