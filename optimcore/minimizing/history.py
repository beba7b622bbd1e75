"""The last steps `s` and changes of gradient `y`, as the rows of one matrix `V`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from optimcore.arrays.memory import HOST, place_of
from optimcore.arrays.namespace import Array
from optimcore.minimizing.space import on_host

_FIRST_BLOCK = 16
"""In pairs. Each later block doubles the room, so no row is ever copied."""

_COLUMNS_AT_ONCE = 2**14
_COLUMNS_IN_CACHE = 2**15

Small = Any
"""A float64 NumPy array, with an entry for each row of `V` along its first axis."""


class History:
    """A ring of pairs. Slot `i` has its `s` in row `2 i`, and its `y` in row `2 i + 1`.

    Attributes:
        ages: For each slot in use, the number of pairs that came before its own.
        parts: Slices of a row, so short that the CPU's cache holds one through several operations.
    """

    def __init__(self, like: Array, capacity: int) -> None:
        self._place, self._dtype, self._length = place_of(like), like.dtype, like.shape[0]
        self._capacity = capacity
        self._blocks: list[tuple[int, Array]] = []
        self._rows: list[Array] = []
        width = _COLUMNS_IN_CACHE if self._place is HOST else max(self._length, 1)
        self.parts = [slice(i, min(i + width, self._length)) for i in range(0, self._length, width)]
        self.clear()

    def clear(self) -> None:
        """Forget every pair."""
        self.ages: list[int] = []
        self._in_use: list[tuple[int, Array]] = []
        self._count = 0

    def add(self) -> tuple[int, Array, Array]:
        """Make room for a pair, over the oldest if need be. Return its first row, `s` and `y`."""
        slot = self._count % self._capacity
        self.ages[slot : slot + 1] = [self._count]
        self._count += 1
        if self._count <= self._capacity:
            rows = 2 * self._count
            if rows > (held := len(self._rows)):
                more = min(max(held, 2 * _FIRST_BLOCK), 2 * self._capacity - held)
                block = self._place.empty((more, self._length), self._dtype)
                self._blocks.append((held, block))
                self._rows += [block[i, :] for i in range(more)]
            self._in_use = [(i, x[: rows - i, :]) for i, x in self._blocks if i < rows]
        return 2 * slot, self._rows[2 * slot], self._rows[2 * slot + 1]

    def pairs(self) -> list[tuple[Array, Array]]:
        """Return each `s` and `y`, the oldest first."""
        return [(self._rows[2 * i], self._rows[2 * i + 1]) for i in np.argsort(self.ages).tolist()]

    def dots(self, vector: Array) -> Small:
        """Return `V @ vector`."""
        return self._on_host([block @ vector for _, block in self._in_use], ())

    def combination(self, weights: Small) -> Array:
        """Return `weights @ V`, which is a new vector."""
        weights = self._place.copy(weights, self._dtype)
        total = weights[: self._in_use[0][1].shape[0]] @ self._in_use[0][1]
        for first, block in self._in_use[1:]:
            total += weights[first : first + block.shape[0]] @ block
        return total

    def columns(self, indices: Array) -> Iterator[tuple[slice, Small]]:
        """Yield these columns of `V` a few at a time, each batch after its place in `indices`."""
        for start in range(0, indices.shape[0], _COLUMNS_AT_ONCE):
            some = indices[batch := slice(start, start + _COLUMNS_AT_ONCE)]
            yield batch, self._on_host([x[:, some] for _, x in self._in_use], some.shape)

    def _on_host(self, parts: list[Array], shape: tuple[int, ...]) -> Small:
        if not parts:
            return np.zeros((0, *shape))
        whole = parts[0] if len(parts) == 1 else self._place.xp.concat(parts)
        return on_host(whole)
