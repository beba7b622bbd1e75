"""Smaller steps once the loss has stopped falling."""

import math
from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import control, validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, is_known_zero
from optimcore.transforms import base, numerics
from optimcore.tree import Tree


class ReduceLROnPlateauState(NamedTuple):
    """The factor, the best loss, checks without progress, checks to wait, and the open window."""

    scale: Scalar
    best_value: Array
    plateau_count: Scalar
    cooldown_count: Scalar
    count: Scalar
    avg_value: Array


@base.recorded
def reduce_on_plateau(
    factor: float = 0.1,
    patience: int = 10,
    rtol: float = 1e-4,
    atol: float = 0.0,
    cooldown: int = 0,
    accumulation_size: int = 1,
    min_scale: float = 0.0,
) -> base.GradientTransformationExtraArgs:
    """Multiply the updates by a scale, which starts at 1 and shrinks when the loss stalls.

    A check finds progress if `loss < best - rtol * |best| - atol`. After `patience` checks in a row
    without it, `scale = max(factor * scale, min_scale)`. Put this last in a chain, and give
    `update` the loss as the keyword `value`.

    Args:
        factor: What each reduction multiplies the scale by.
        patience: The number of checks without progress that brings a reduction.
        rtol: The least progress, as a share of the best loss.
        atol: The least progress, in the units of the loss.
        cooldown: The number of checks after a reduction that do not count.
        accumulation_size: The number of steps whose mean loss makes one check.
        min_scale: The least scale.
    """
    factor = validation.real("factor", factor, "a number in (0, 1)", lambda x: 0 < x < 1)
    patience = validation.whole("patience", patience)
    rtol = validation.fraction("rtol", rtol)
    atol = validation.non_negative("atol", atol)
    if is_known_zero(rtol) and is_known_zero(atol):
        raise ValueError("rtol and atol are both 0; at least one must be above 0")
    cooldown = validation.whole("cooldown", cooldown)
    accumulation_size = validation.whole("accumulation_size", accumulation_size, minimum=1)
    min_scale = validation.non_negative("min_scale", min_scale)

    def init(params: Tree) -> ReduceLROnPlateauState:
        best, mean = numerics.init_scalar(params, math.inf), numerics.init_scalar(params)
        return ReduceLROnPlateauState(1.0, best, 0, 0, 0, mean)

    def check(state: ReduceLROnPlateauState) -> ReduceLROnPlateauState:
        xp = array_namespace(state)
        is_positive = xp.logical_and(state.best_value > 0, state.best_value < math.inf)
        bar = xp.where(is_positive, (1 - rtol) * state.best_value, (1 + rtol) * state.best_value)
        best, stalled = control.cond(
            state.avg_value < bar - atol,
            lambda: (state.avg_value, 0),
            lambda: (state.best_value, state.plateau_count + 1),
        )
        is_cooling = state.cooldown_count > 0
        reduces = xp.logical_and(state.cooldown_count == 0, stalled == max(patience, 1))
        return ReduceLROnPlateauState(
            scale=xp.maximum(xp.where(reduces, factor * state.scale, state.scale), min_scale),
            best_value=best,
            plateau_count=xp.where(xp.logical_or(is_cooling, reduces), 0, stalled),
            cooldown_count=xp.where(reduces, cooldown, xp.maximum(state.cooldown_count - 1, 0)),
            count=0,
            avg_value=tree.zeros_like(state.avg_value),
        )

    def update(
        updates: Tree,
        state: ReduceLROnPlateauState,
        params: Tree = None,
        *,
        value: Any = None,
        **extra_args: Any,
    ) -> tuple[Tree, ReduceLROnPlateauState]:
        validation.require_value(value, "reduce_on_plateau")
        count = state.count + 1
        mean = (state.count * state.avg_value + value) / count
        window = state._replace(count=count, avg_value=tree.cast_like(mean, state.avg_value))
        state = control.cond(count >= accumulation_size, lambda: check(window), lambda: window)
        return numerics.scaled(state.scale, updates), state

    return base.GradientTransformationExtraArgs(init, update)
