"""Arrays that are elsewhere: in a file, or spread over processes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from optimcore.arrays.memory import to_numpy
from optimcore.arrays.namespace import Array
from optimcore.fusion.plan.sharding import Part

_PIECE_BYTES = 2**22


@dataclass(frozen=True)
class Stored:
    """An array that is read only when it is needed, so that few are held at a time.

    Attributes:
        shape: Its shape.
        dtype: Its NumPy dtype.
        read: `read(start, stop)` returns those elements, in C order, as a NumPy vector.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def whole(self) -> Array:
        """Read all of it."""
        return self.read(0, self.size).reshape(self.shape)


def part_of(whole: Array | Stored, part: Part) -> Array | Stored:
    """Return a part of an array, unread if the array is."""
    if not isinstance(whole, Stored):
        return part.of(to_numpy(whole))
    first = part.start
    return Stored(part.shape, whole.dtype, lambda a, b: whole.read(first + a, first + b))


def spans(size: int, itemsize: int) -> Iterator[tuple[int, int]]:
    """Cut `size` elements into pieces of a few megabytes."""
    step = _PIECE_BYTES // itemsize
    return ((start, min(start + step, size)) for start in range(0, size, step))
