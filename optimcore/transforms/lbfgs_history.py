"""The history of the class `LBFGS` during one update, which must leave the state as it is."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from array_api_compat import is_jax_array

from optimcore import tree
from optimcore.arrays import joining
from optimcore.arrays.memory import HOST, place_of
from optimcore.arrays.namespace import Array
from optimcore.arrays.rows import put_rows, with_rows
from optimcore.transforms import numerics, secants
from optimcore.tree import Tree

if TYPE_CHECKING:
    from optimcore.transforms.lbfgs_iterations import LBFGSState


class History:
    """The state's rings, and smaller ones for the at most `room` secants that this update adds.

    The small matrices are on the host, where they take no launches.

    Attributes:
        is_flat: Each ring is one matrix, so the methods take flat vectors instead of trees.
    """

    def __init__(self, state: "LBFGSState", room: int) -> None:
        self._state, self._size = state, state.ro.shape[0]
        self._old = min(state.num_old, self._size)
        self._oldest = state.oldest % self._size if self._old == self._size else 0
        self._room, self._added = min(room, self._size), 0
        rings = state.old_stps, state.old_dirs
        matrices = tuple(map(joining.matrix_under, rings))
        self.is_flat = all(x is not None for x in matrices)
        self._rings: Tree = matrices if self.is_flat else rings
        self._new = tree.map(
            lambda ring: place_of(ring).empty((self._room, *ring.shape[1:]), ring.dtype),
            self._rings,
        )
        self._rho = np.roll(_on_host(state.ro)[: self._old], -self._oldest)
        if not self._old:
            self._r_inverse = np.zeros((0, 0))
        elif numerics.shape_of(state.r_inverse) == (self._old, self._old):
            self._r_inverse = _on_host(state.r_inverse)
        else:
            s, y, rho = tree.map(lambda x: x[: self._old, ...], (*self._rings, state.ro))
            inverse = _on_host(secants.inverse_of_r(s, y, rho, self._oldest))
            self._r_inverse = np.roll(inverse, -self._oldest, axis=(0, 1))
        self._along_s: Array = None
        self._along_s_before: Array = None

    def look_at(self, grad: Tree, *scalars: Array) -> list[float]:
        """Take the next gradient. Return `scalars` as numbers, in the same read of a device."""
        s, _, rows = self._blocks()
        values = _on_host(secants.project(s, grad, *scalars))
        self._along_s_before, self._along_s = self._along_s, values[rows]
        return list(map(float, values[-len(scalars) :]))

    def add(self, s: Tree, y: Tree, curvature: float, along_grad: float) -> None:
        """Remember the secant that ends at that gradient, given `<s, y>` and `<s, grad>`."""
        if not self._rho.size:
            column = self._rho
        elif self._along_s_before is None:
            blocks, _, rows = self._blocks()
            column = _on_host(secants.project(blocks, y))[rows]
        else:  # The difference of two projections saves a pass over the history.
            column = self._along_s - self._along_s_before
        # To drop the oldest step is to drop its row and its column of the inverse.
        kept = slice(int(self._rho.size == self._size), None)
        inverse = self._r_inverse[kept, kept]
        self._rho = np.append(self._rho[kept], 1 / curvature)
        self._along_s = np.append(self._along_s[kept], along_grad)
        self._r_inverse = np.zeros((self._rho.size,) * 2)
        self._r_inverse[:-1, :-1] = inverse
        self._r_inverse[:, -1] = np.append(-(inverse @ column[kept]), 1.0) / curvature
        position, self._added = self._added % self._room, self._added + 1
        self._new = tree.map(
            lambda ring, x: put_rows(ring, position, x[None, ...]), self._new, (s, y)
        )

    def times(self, grad: Tree, gamma: float) -> Tree:
        """Return `H grad`, for that gradient."""
        if not self._rho.size:
            return numerics.scaled(gamma, grad)
        s, y, rows = self._blocks()
        along_s, rho, r_inverse = self._along_s, self._rho, self._r_inverse
        if is_jax_array(self._state.ro):  # A `rho` of 0 leaves the other rows out.
            size = self._size + self._room
            along_s, rho, r_inverse = np.zeros(size), np.zeros(size), np.zeros((size, size))
            along_s[rows], rho[rows] = self._along_s, self._rho
            r_inverse[np.ix_(rows, rows)] = self._r_inverse
        return secants.times_inverse_hessian(grad, along_s, s, y, rho, r_inverse, gamma)

    def _blocks(self) -> tuple[list[Tree], list[Tree], Array]:
        """Return views of `S` and of `Y`, and which of their rows are in use, oldest first."""
        new = min(self._added, self._room)
        old = min(self._old, self._size - new)
        first_old, first_new = self._oldest + self._old - old, self._added - new
        if is_jax_array(self._state.ro):  # JAX copies a slice, and compiles for each new shape.
            blocks = [self._rings, self._new]
            used = np.append(
                (first_old + np.arange(old)) % self._size,
                (first_new + np.arange(new)) % self._room + self._size,
            )
        else:
            blocks = [
                tree.map(lambda ring, rows=rows: ring[rows, ...], rings)
                for rings, runs in (
                    (self._rings, _runs(first_old, old, self._size)),
                    (self._new, _runs(first_new, new, self._room)),
                )
                for rows in runs
            ]
            used = np.arange(old + new)
        return [s for s, _ in blocks], [y for _, y in blocks], used

    def next_state(self) -> "LBFGSState":
        """Return the state with the new secants in its rings."""
        if not self._added:
            return self._state
        used, new = self._rho.size, min(self._added, self._room)
        end = self._oldest + self._old + self._added
        moves, position = [], end - new
        for source in _runs(self._added - new, new, self._room):
            start = source.start
            for target in _runs(position, source.stop - source.start, self._size):
                length = target.stop - target.start
                moves.append((target.start, slice(start, start + length)))
                start, position = start + length, position + length
        state, added = self._state, self._new
        if self.is_flat:
            added = tuple(joining.split(rows, state.d) for rows in added)
        s, y = tree.map(
            lambda ring, rows: with_rows(ring, [(at, rows[part, ...]) for at, part in moves]),
            (state.old_stps, state.old_dirs),
            added,
        )
        oldest, ro = (end - used) % self._size, state.ro
        place = place_of(ro)
        return state._replace(
            num_old=used,
            old_stps=s,
            old_dirs=y,
            ro=with_rows(ro, [(0, place.copy(np.roll(self._rho, oldest), ro.dtype))]),
            oldest=oldest,
            r_inverse=place.copy(self._r_inverse, ro.dtype),
        )


def _on_host(array: Array) -> Array:
    return HOST.copy(array, np.float64)


def _runs(first: int, count: int, size: int) -> Iterator[slice]:
    """Cover `count` rows of a ring, from `first` on, by at most two slices."""
    while count:
        first %= size
        length = min(count, size - first)
        yield slice(first, first + length)
        first, count = first + length, count - length
