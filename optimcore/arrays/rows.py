"""Change a few rows of a large array without a copy of the rest, where that is safe."""

import contextlib
import contextvars

from array_api_compat import is_jax_array

from optimcore.arrays.context import setting
from optimcore.arrays.memory import is_writable
from optimcore.arrays.namespace import Array, array_namespace

Run = tuple[int, Array]
"""The position of a first row, and the rows that go there."""


class Deferred:
    """Writes to a state's arrays, which wait until nothing can fail.

    Args:
        live: The arrays to write to, by the ids of the views that the rule is given.
    """

    def __init__(self, live: dict[int, Array]) -> None:
        self.live = live
        self.writes: list[tuple[Array, int, Array]] = []

    def collecting(self) -> contextlib.AbstractContextManager[None]:
        """Have `with_rows` leave its writes here."""
        return setting(_deferred, self)

    def write(self) -> None:
        """Make the writes. That takes no memory, and frees each source once it is used."""
        while self.writes:
            put_rows(*self.writes.pop())


_deferred = contextvars.ContextVar[Deferred | None]("deferred", default=None)


def put_rows(array: Array, start: int, rows: Array) -> Array:
    """Write `rows` to `array` and return it, or a new array if its library forbids writing."""
    if not is_writable(array):
        return _spliced(array, start, rows)
    array[start : start + rows.shape[0], ...] = rows
    return array


def with_rows(array: Array, runs: list[Run]) -> Array:
    """Return the next value of a leaf of the state: a copy, unless the writes can be deferred."""
    deferred = _deferred.get()
    live = deferred and deferred.live.get(id(array))
    for start, rows in runs:
        if deferred and is_writable(live):
            deferred.writes.append((live, start, rows))
        else:
            array = _spliced(array, start, rows)
    return array


def _spliced(array: Array, start: int, rows: Array) -> Array:
    stop = start + rows.shape[0]
    if is_jax_array(array):
        return array.at[start:stop].set(rows)
    after = [array[stop:, ...]] if stop < array.shape[0] else []
    return array_namespace(array).concat([array[:start, ...], rows, *after])
