"""Arrays that are elsewhere: in a file, or spread over processes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from optimcore.arrays.memory import to_numpy
from optimcore.arrays.namespace import Array
from optimcore.fusion.plan.sharding import Part

PIECE_BYTES = 2**22


@dataclass(frozen=True)
class Stored:
    """An array that is read only when it is needed, so that few are held at a time.

    Attributes:
        shape: Its shape.
        dtype: Its NumPy dtype.
        read: `read(start, stop)` returns those elements, in C order, as a NumPy vector.
        stream: `stream(start, stop)` yields them in pieces, where `read` may not be asked for each.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]
    stream: Callable[[int, int], Iterator[Array]] | None = None

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def pieces(self) -> Iterator[Array]:
        """Read all of it, as vectors of a few megabytes."""
        if self.stream:
            return self.stream(0, self.size)
        return (self.read(*span) for span in spans(self.size, self.dtype.itemsize))

    def whole(self) -> Array:
        """Read all of it."""
        return self.read(0, self.size).reshape(self.shape)


def part_of(whole: Array | Stored, part: Part) -> Array | Stored:
    """Return a part of an array, unread if the array is."""
    if not isinstance(whole, Stored):
        return part.of(to_numpy(whole))

    def shifted(function: Any) -> Any:
        return function and (lambda start, stop: function(part.start + start, part.start + stop))

    return Stored(part.shape, whole.dtype, shifted(whole.read), shifted(whole.stream))


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Cover those elements, in C order, by a few indices. Each comes with the shape it selects."""
    if stop - start == math.prod(shape):
        yield (...,), shape
        return
    row = math.prod(shape[1:])
    while start < stop:
        first, within = divmod(start, row)
        if within or stop - start < row:
            size = min(row - within, stop - start)
            for index, box in boxes(shape[1:], within, within + size):
                yield (first, *index), box
        else:
            rows = (stop - start) // row
            size = rows * row
            yield (slice(first, first + rows), ...), (rows, *shape[1:])
        start += size


def spans(size: int, itemsize: int) -> Iterator[tuple[int, int]]:
    """Cut `size` elements into pieces of a few megabytes."""
    step = PIECE_BYTES // itemsize
    return ((start, min(start + step, size)) for start in range(0, size, step))
