"""The history of the class `LBFGS` during one update, which must leave the state as it is."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from optimcore import tree
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array, array_namespace, astype, device_of
from optimcore.arrays.rows import put_rows, with_rows
from optimcore.transforms import numerics, secants
from optimcore.tree import Tree

if TYPE_CHECKING:
    from optimcore.transforms.lbfgs_iterations import LBFGSState


class History:
    """The state's rings, and smaller ones for the at most `room` secants that this update adds."""

    def __init__(self, state: "LBFGSState", room: int) -> None:
        xp, self._state, self._size = array_namespace(state.ro), state, state.ro.shape[0]
        self._old = min(state.num_old, self._size)
        self._oldest = state.oldest % self._size if self._old == self._size else 0
        self._room, self._added = min(room, self._size), 0
        self._rings = state.old_stps, state.old_dirs
        self._new = tree.map(
            lambda ring: place_of(ring).empty((self._room, *ring.shape[1:]), ring.dtype),
            self._rings,
        )
        self._rho = xp.roll(state.ro[: self._old], -self._oldest) if self._old else state.ro[:0]
        self._r_inverse = astype(state.r_inverse, state.ro.dtype)
        if not self._old:
            self._r_inverse = place_of(state.ro).zeros((0, 0), state.ro.dtype)
        elif numerics.shape_of(state.r_inverse) != (self._old, self._old):
            s, y, rho = tree.map(lambda x: x[: self._old, ...], (*self._rings, state.ro))
            age = (xp.arange(self._old, device=device_of(rho)) - self._oldest) % self._old
            inverse = secants.inverse_of_r(s, y, rho, age)
            self._r_inverse = xp.roll(inverse, (-self._oldest,) * 2, axis=(0, 1))
        self._along_s: Array = None

    def times(self, grad: Tree, gamma: float, secant: tuple[Tree, Tree, float] | None) -> Tree:
        """Remember `secant`, which is `s`, `y` and `rho`, and return `H grad`.

        Its `y` must be the change since the `grad` of the last call, if there was one.
        """
        dropped = int(secant is not None and self._rho.shape[0] == self._size)
        if secant is not None:
            position, self._added = self._added % self._room, self._added + 1
            self._new = tree.map(
                lambda ring, x: put_rows(ring, position, x[None, ...]), self._new, secant[:2]
            )
        s, y = self._blocks()
        if not s:
            return numerics.scaled(gamma, grad)
        before, along_s = self._along_s, astype(secants.project(s, grad), self._rho.dtype)
        if secant is not None:
            # The difference of two projections saves a pass over the history.
            if before is None or dropped == self._size:
                column = astype(secants.project(s, secant[1]), along_s.dtype)[:-1]
            else:
                column = along_s[:-1] - before[dropped:]
            self._extend(dropped, column, secant[2])
        self._along_s = along_s
        return secants.times_inverse_hessian(grad, along_s, s, y, self._rho, self._r_inverse, gamma)

    def _extend(self, dropped: int, column: Array, rho: float) -> None:
        """Border the inverse of `R`. To drop the oldest step is to drop its row and its column."""
        xp, place, size = array_namespace(column), place_of(column), column.shape[0]
        corner = xp.full((1,), rho, dtype=column.dtype, device=device_of(column))
        if not size:
            self._rho, self._r_inverse = corner, corner[:, None]
            return
        kept = self._r_inverse[dropped:, dropped:]
        last = xp.concat([(kept @ column) * -rho, corner])[:, None]
        self._r_inverse = xp.concat(
            [xp.concat([kept, place.zeros((1, size), kept.dtype)]), last], axis=1
        )
        self._rho = xp.concat([self._rho[dropped:], corner])

    def _blocks(self) -> tuple[list[Tree], list[Tree]]:
        """Return views of the rows of `S` and of `Y` that are in use, oldest first."""
        new = min(self._added, self._room)
        old = min(self._old, self._size - new)
        blocks = [
            tree.map(lambda ring, rows=rows: ring[rows, ...], rings)
            for rings, runs in (
                (self._rings, _runs(self._oldest + self._old - old, old, self._size)),
                (self._new, _runs(self._added - new, new, self._room)),
            )
            for rows in runs
        ]
        return [s for s, _ in blocks], [y for _, y in blocks]

    def next_state(self) -> "LBFGSState":
        """Return the state with the new secants in its rings."""
        if not self._added:
            return self._state
        xp, used, new = array_namespace(self._rho), self._rho.shape[0], min(self._added, self._room)
        end = self._oldest + self._old + self._added
        moves, position = [], end - new
        for source in _runs(self._added - new, new, self._room):
            start = source.start
            for target in _runs(position, source.stop - source.start, self._size):
                length = target.stop - target.start
                moves.append((target.start, slice(start, start + length)))
                start, position = start + length, position + length
        s, y = tree.map(
            lambda ring, rows: with_rows(ring, [(at, rows[part, ...]) for at, part in moves]),
            self._rings,
            self._new,
        )
        oldest = (end - used) % self._size
        return self._state._replace(
            num_old=used,
            old_stps=s,
            old_dirs=y,
            ro=with_rows(self._state.ro, [(0, xp.roll(self._rho, oldest))]),
            oldest=oldest,
            r_inverse=self._r_inverse,
        )


def _runs(first: int, count: int, size: int) -> Iterator[slice]:
    """Cover `count` rows of a ring, from `first` on, by at most two slices."""
    while count:
        first %= size
        length = min(count, size - first)
        yield slice(first, first + length)
        first, count = first + length, count - length
