"""Schedules that rise and fall, once or many times."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from optimcore.arrays import validation
from optimcore.arrays.wording import brief
from optimcore.schedules.cosine import warmup_cosine_decay_schedule
from optimcore.schedules.joining import join_schedules
from optimcore.schedules.piecewise import CURVES, through
from optimcore.transforms import base


def _levels(peak_value: float, div_factor: float, final_div_factor: float) -> tuple[float, ...]:
    """Return the first, the highest and the last value of one cycle."""
    peak = validation.real("peak_value", peak_value)
    first = peak / validation.positive("div_factor", div_factor)
    return first, peak, first / validation.positive("final_div_factor", final_div_factor)


@base.recorded
def linear_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    pct_final: float = 0.85,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> base.Schedule:
    """Rise to a peak, return to the first value, then fall almost to 0, in three straight lines.

    From Smith and Topin, 2019, "Super-convergence: very fast training of neural networks using
    large learning rates".

    Args:
        transition_steps: The length of the cycle.
        peak_value: The highest value.
        pct_start: The share of the cycle after which the value is at its peak.
        pct_final: The share after which it is back at the first value.
        div_factor: The peak divided by the first value.
        final_div_factor: The first value divided by the last.
    """
    steps = validation.non_negative("transition_steps", transition_steps)
    first, peak, last = _levels(peak_value, div_factor, final_div_factor)
    rise = validation.fraction("pct_start", pct_start)
    back = validation.real(
        "pct_final", pct_final, f"between pct_start ({rise}) and 1", lambda x: rise <= x <= 1
    )
    knots = [(0, first), (int(rise * steps), peak), (int(back * steps), first), (steps, last)]
    return through(knots, CURVES["linear"])


@base.recorded
def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> base.Schedule:
    """Rise to a peak, then fall almost to 0, each along half a cosine wave.

    A variant of the cycle of Smith and Topin, 2019, "Super-convergence: very fast training of
    neural networks using large learning rates". The arguments are those of
    `linear_onecycle_schedule`.
    """
    steps = validation.non_negative("transition_steps", transition_steps)
    first, peak, last = _levels(peak_value, div_factor, final_div_factor)
    rise = validation.fraction("pct_start", pct_start)
    return through([(0, first), (int(rise * steps), peak), (int(steps), last)], CURVES["cosine"])


@base.recorded
def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Any]]) -> base.Schedule:
    """Follow several `warmup_cosine_decay_schedule`s, each beginning where the last one ends.

    From Loshchilov and Hutter, 2017, "SGDR: stochastic gradient descent with warm restarts".
    `cosine_kwargs` holds a dict of arguments for each cycle.
    """
    cycles = list(cosine_kwargs)
    if not cycles or not all(isinstance(cycle, Mapping) for cycle in cycles):
        raise ValueError(
            f"cosine_kwargs must be a list with a dict for each cycle, not {brief(cosine_kwargs)}"
        )
    schedules = [warmup_cosine_decay_schedule(**cycle) for cycle in cycles]
    restarts = itertools.accumulate(cycle["decay_steps"] for cycle in cycles[:-1])
    return join_schedules(schedules, list(restarts))
