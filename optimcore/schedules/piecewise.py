"""Schedules that pass through given values at given steps."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from optimcore.arrays import validation
from optimcore.arrays.wording import brief
from optimcore.schedules.cosine import CosineDecay
from optimcore.schedules.joining import join_schedules
from optimcore.schedules.polynomial import Constant, Polynomial
from optimcore.transforms import base

Curve = Callable[[float, float, float], base.Schedule]
"""Makes the schedule that goes from one value to another in some number of steps."""

CURVES: dict[str, Curve] = {
    "linear": lambda start, end, steps: Polynomial(start, end, 1.0, steps, 0.0),
    "cosine": lambda start, end, steps: CosineDecay(start, end, steps, 1.0),
}


def through(knots: Sequence[tuple[float, float]], curve: Curve) -> base.Schedule:
    """Join `(step, value)` pairs, the first at step 0, by `curve`; then hold the last value."""
    pieces = [
        curve(start, end, float(last - first))
        for (first, start), (last, end) in itertools.pairwise(knots)
    ]
    boundaries: list[int] = [step for step, _ in knots[1:]]  # type: ignore[misc]
    return join_schedules([*pieces, Constant(knots[-1][1])], boundaries)


def _knots(init_value: float, scales: Mapping[int, float] | None) -> list[tuple[float, float]]:
    if not isinstance(scales, Mapping | None):
        raise TypeError(
            f"boundaries_and_scales must be a dict of steps to factors, not {brief(scales)}"
        )
    checked = {
        validation.non_negative("a step in boundaries_and_scales", step): validation.non_negative(
            f"boundaries_and_scales[{step}]", scale
        )
        for step, scale in (scales or {}).items()
    }
    knots = [(0.0, validation.real("init_value", init_value))]
    for step in sorted(checked):
        knots.append((step, knots[-1][1] * checked[step]))
    return knots


@base.recorded
def piecewise_constant_schedule(
    init_value: float, boundaries_and_scales: dict[int, float] | None = None
) -> base.Schedule:
    """Give `init_value` times the factors of all the boundaries that the count has reached.

    Args:
        init_value: The first value.
        boundaries_and_scales: For each step at which the value changes, the factor.
    """
    return through(_knots(init_value, boundaries_and_scales), lambda start, *_: Constant(start))


@base.recorded
def piecewise_interpolate_schedule(
    interpolate_type: str, init_value: float, boundaries_and_scales: dict[int, float] | None = None
) -> base.Schedule:
    """Reach the values of `piecewise_constant_schedule` at its boundaries, without the jumps.

    Args:
        interpolate_type: `"linear"` for straight lines, or `"cosine"` for half cosine waves.
        init_value: The first value.
        boundaries_and_scales: For each boundary, its value as a multiple of the one before.
    """
    if interpolate_type not in CURVES:
        raise ValueError(
            f"interpolate_type must be 'linear' or 'cosine', not {brief(interpolate_type)}"
        )
    return through(_knots(init_value, boundaries_and_scales), CURVES[interpolate_type])
