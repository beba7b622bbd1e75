"""`check_grad`: a gradient against central differences, leaf by leaf."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from optimcore.arrays.namespace import Array
from optimcore.arrays.wording import brief
from optimcore.minimizing.objective import Objective
from optimcore.minimizing.space import Leaf, Space, on_host
from optimcore.tree import Tree

_DIRECTIONS = 3
_STEP_FACTORS = (1, 10, 0.1, 0.01, 1e-3, 1e-4)
"""The usual step first. The others serve where rounding or curvature spoils it."""


class Comparison(NamedTuple):
    """The slope along one direction, by the gradient and by differences."""

    agrees: bool
    error: float
    gradient: float
    differences: float


@dataclass(frozen=True, repr=False)
class GradientCheck:
    """What `check_grad` found. It is true if all leaves agree, and prints as a table."""

    leaves: dict[str, Comparison]
    """The worst direction of each leaf, by name."""

    @property
    def wrong(self) -> list[str]:
        """The names of the leaves that do not agree."""
        return [name for name, found in self.leaves.items() if not found.agrees]

    def __bool__(self) -> bool:
        return not self.wrong

    def __repr__(self) -> str:
        width = max(map(len, ["leaf", *self.leaves]))
        lines = [f"{'leaf':{width}} {'gradient':>13} {'differences':>13} {'relative error':>15}"]
        lines += [
            f"{name:{width}} {found.gradient:13.6g} {found.differences:13.6g} {found.error:15.1e}"
            f"  {'ok' if found.agrees else 'WRONG'}"
            for name, found in self.leaves.items()
        ]
        return "\n".join(lines)


def check_grad(
    fun: Callable[..., Any], x: Tree, jac: Callable[..., Tree] | bool = True
) -> GradientCheck:
    """Compare a gradient with central differences, along a few random directions for each leaf.

    The directions are the same at each call. The tolerance follows the dtype, so float64 finds
    far smaller mistakes than float32.

    Args:
        fun: As for `minimize`.
        x: An array or a tree, near which `fun` is smooth. It is not changed.
        jac: `True` if `fun` returns the value and the gradient, or a function for the gradient.

    Returns:
        A result that is true if they agree, and prints as a table. Its `wrong` lists the names of
        the leaves that do not.
    """
    if jac is not True and not callable(jac):
        raise TypeError(f"jac must be True or a function, not {brief(jac)}")
    space, generator, leaves = Space(x, "x"), np.random.default_rng(0), {}
    with space.place.activated():
        objective = Objective(fun, jac, (), space)
        value, grad = objective.value_and_grad(space.start)
        if not math.isfinite(value):
            raise ValueError(f"fun is {value} at x; check where it is finite")
        for leaf in space.leaves:
            slopes = on_host(grad[leaf.part])
            lines = (generator.standard_normal(slopes.size) for _ in range(_DIRECTIONS))
            found = [_compare(objective, leaf, slopes, line) for line in lines]
            name = ".".join(map(str, leaf.path)) or "x"
            while name in leaves:  # As for the keys "a.b" and "a", "b".
                name += "'"
            leaves[name] = max(found, key=lambda each: (not each.agrees, each.error))
    return GradientCheck(leaves)


def _compare(objective: Objective, leaf: Leaf, grad: Array, line: Array) -> Comparison:
    """They agree if some step says so, or if the differences are too unsure to say otherwise."""
    space, eps = objective.space, objective.eps
    x, tolerance = on_host(space.start[leaf.part]), eps ** (1 / 3)
    line = line * np.maximum(1, abs(x))
    if not np.isfinite(grad).all():
        return Comparison(False, math.inf, math.nan, math.nan)
    trials = []
    for step in (tolerance * factor for factor in _STEP_FACTORS if tolerance * factor > 4 * eps):
        ends = [on_host((x + h * line).astype(leaf.host_dtype)) for h in (step, -step)]
        points = [space.moved(space.start) for _ in ends]
        for point, end in zip(points, ends, strict=True):
            point[leaf.part] = space.moved(end)
        ahead, behind = objective.values(points)
        if not math.isfinite(slope := (ahead - behind) / (2 * step)):
            continue
        terms = grad * (ends[0] - ends[1]) / (2 * step)
        claimed = float(terms.sum())
        scale = max(abs(slope), abs(claimed), float(np.linalg.norm(terms))) or 1.0
        error = abs(slope - claimed) / scale
        found = Comparison(error <= tolerance, error, claimed, slope)
        if found.agrees:
            return found
        trials.append((step, eps * max(abs(ahead), abs(behind)) / step, found))
    doubts = [
        (noise + abs(found.differences - coarser.differences), found)
        for (_, noise, found), (_, _, coarser) in itertools.pairwise(sorted(trials))
    ]
    if not doubts:
        return Comparison(False, math.inf, float(grad @ line), math.nan)
    doubt, found = min(doubts)
    return found._replace(agrees=abs(found.differences - found.gradient) <= 3 * doubt)
