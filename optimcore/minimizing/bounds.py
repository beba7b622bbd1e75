"""Each form of `bounds`, as two vectors."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from optimcore.arrays import pytrees
from optimcore.arrays.namespace import Array, is_array
from optimcore.arrays.wording import brief
from optimcore.minimizing.space import Leaf, Space, on_host
from optimcore.tree import Tree
from optimcore.tree.differences import at, flatten_up_to


@dataclass(frozen=True, eq=False)
class Bounds:
    """The box that `minimize` stays in.

    Args:
        lower: A number or an array for all leaves of `x0`, or a tree with one for each leaf or
            subtree. An array broadcasts to its leaf, and `None` is no bound.
        upper: The same, and nowhere below `lower`.
    """

    lower: Tree = None
    upper: Tree = None


class Box:
    """The bounds of a space's vectors. `lower` and `upper` are `None` if nothing is bounded."""

    def __init__(self, bounds: Any, space: Space) -> None:
        self._xp = space.xp
        self.lower: Array = None
        self.upper: Array = None
        self.host: Any = (-math.inf, math.inf)
        """Both bounds, for NumPy."""
        if bounds is None:
            return
        if not isinstance(bounds, Bounds):
            bounds = _from_scipy(bounds, space)
        lows, highs = (_spread(side, space.structure) for side in (bounds.lower, bounds.upper))
        pairs = map(_of_leaf, space.leaves, lows, highs)
        lower, upper = (
            x[0] if len(x) == 1 else np.concatenate(x) for x in zip(*pairs, strict=True)
        )
        if np.isfinite(lower).any() or np.isfinite(upper).any():
            self.host, self.lower, self.upper = (lower, upper), *map(space.moved, (lower, upper))

    def clip(self, x: Array) -> Array:
        """Return the nearest point of the box, which may be `x` itself."""
        if self.lower is None:
            return x
        return self._xp.minimum(self._xp.maximum(x, self.lower), self.upper)


def _from_scipy(bounds: Any, space: Space) -> Bounds:
    """Read SciPy's `Bounds` or its `(min, max)` pairs."""
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        sides = [on_host(bounds.lb), on_host(bounds.ub)]
    else:
        sides = _sides_of_pairs(bounds, space.size)
    if all(side.size == 1 for side in sides):
        return Bounds(*(side.item() for side in sides))
    if len(space.leaves) > 1:  # The order of a dict's leaves is easily mistaken.
        raise TypeError("x0 is a tree, so give its bounds as trees: oc.Bounds(lower, upper)")
    shape = space.leaves[0].shape
    return Bounds(*(side.reshape(shape) if side.size == space.size else side for side in sides))


def _sides_of_pairs(bounds: Any, size: int) -> list[np.ndarray[Any, Any]]:
    expected = f"bounds must be oc.Bounds(lower, upper), SciPy's Bounds, or {size} (min, max) pairs"
    try:
        pairs = on_host(bounds) if is_array(bounds) and bounds.dtype != object else list(bounds)
        table = np.array(pairs, dtype=np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{expected}, not {brief(bounds)}") from None
    if table.shape[:2] not in ((size, 2), (1, 2)) or table.size != 2 * len(table):
        raise ValueError(f"{expected}, not {brief(bounds)}")
    table = table.reshape(-1, 2)  # A bound may be an array of one number.
    if np.isnan(table).any():  # NumPy has read each None as a NaN.
        is_open = np.equal(np.array(pairs, dtype=object).reshape(-1, 2), np.array(None))
        table = np.where(is_open, [-math.inf, math.inf], table)
    return list(table.T)


def _spread(bound: Tree, structure: pytrees.Structure) -> list[Any]:
    """Return the bound of each leaf."""
    level = structure.one_level()
    if level is None or bound is None or is_array(bound) or isinstance(bound, int | float):
        return [bound] * structure.num_leaves
    try:
        parts = flatten_up_to(level, bound)
    except ValueError as error:
        raise ValueError(f"the bounds do not fit x0: {error}") from None
    return [x for pair in zip(parts, structure.children(), strict=True) for x in _spread(*pair)]


def _of_leaf(leaf: Leaf, low: Any, high: Any) -> tuple[Array, Array]:
    """Return flat bounds that the leaf's dtype can hold, so that no rounding leaves the box."""
    lower, upper = _flat(leaf, low, -math.inf), _flat(leaf, high, math.inf)
    if not (is_valid := (lower <= upper) & (lower < math.inf) & (upper > -math.inf)).all():
        i = int(np.argmin(is_valid))
        raise ValueError(
            f"no number lies between the lower bound {lower[i]} and the upper bound {upper[i]} "
            f"of element {i}{at(leaf.path)}"
        )
    if leaf.host_dtype == np.float64:
        return lower, upper
    with np.errstate(over="ignore"):
        low, high, far = (np.asarray(x).astype(leaf.host_dtype) for x in (lower, upper, math.inf))
        above = np.where(on_host(low) < lower, np.nextafter(low, far), low)
        below = np.where(on_host(high) > upper, np.nextafter(high, -far), high)
    # Where the dtype has no number between them, as for a variable fixed at 0.1, take the nearest.
    above, below = (np.where(above <= below, side, low) for side in (above, below))
    return on_host(above), on_host(below)


def _flat(leaf: Leaf, bound: Any, unbounded: float) -> Array:
    if isinstance(bound, list | tuple):
        bound = [unbounded if each is None else each for each in bound]
    try:
        values = on_host(unbounded if bound is None else bound)
        return np.broadcast_to(values, leaf.shape).reshape(-1)
    except (TypeError, ValueError):
        raise ValueError(
            f"a bound{at(leaf.path)} must be numbers that broadcast to the shape {leaf.shape}, "
            f"not {brief(bound)}"
        ) from None
