"""Pulling the parameters towards zero."""

from functools import partial
from typing import Any, NamedTuple

from optimcore import tree, validation
from optimcore.control import call
from optimcore.namespace import Scalar, is_known_zero
from optimcore.transforms.base import (
    EmptyState,
    GradientTransformation,
    ScalarOrSchedule,
    Schedule,
    init_empty_state,
    require_params,
)
from optimcore.transforms.masking import MaskOrFn, masked
from optimcore.transforms.moments import times
from optimcore.tree import Tree


class WeightDecaySchedule(NamedTuple):
    """The number of updates so far, for a decay that follows a schedule."""

    count: Scalar


def add_decayed_weights(
    weight_decay: ScalarOrSchedule = 0.0, mask: MaskOrFn = None
) -> GradientTransformation:
    """Add a share of the parameters: `u = g + weight_decay * p`.

    First in a chain this is an L2 penalty. After the adaptive scaling it is the decoupled decay of
    Loshchilov and Hutter, 2019, "Decoupled weight decay regularization".

    Args:
        weight_decay: A number or a schedule.
        mask: Which parameters decay, as for `masked`. By default all do.
    """
    decay = _scheduled(weight_decay) if callable(weight_decay) else _constant(weight_decay)
    return decay if mask is None else masked(decay, mask)


def _constant(weight_decay: Scalar) -> GradientTransformation:
    weight_decay = validation.non_negative("weight_decay", weight_decay)

    def update(updates: Tree, state: EmptyState, params: Tree = None) -> tuple[Tree, EmptyState]:
        return _add_decay(updates, params, weight_decay), state

    return GradientTransformation(init_empty_state, update)


def _scheduled(schedule: Schedule) -> GradientTransformation:
    decay_at = partial(
        validation.scheduled_value, "weight decay", validation.non_negative, schedule
    )

    def update(updates: Tree, state: WeightDecaySchedule, params: Tree = None) -> tuple[Tree, Any]:
        updates = _add_decay(updates, params, call(decay_at, state.count))
        return updates, WeightDecaySchedule(state.count + 1)

    return GradientTransformation(lambda params: WeightDecaySchedule(0), update)


def _add_decay(updates: Tree, params: Tree, weight_decay: Scalar) -> Tree:
    require_params(params, "weight decay")
    if is_known_zero(weight_decay):
        return updates
    return tree.map(lambda g, p: g + times(weight_decay, p), updates, params)
