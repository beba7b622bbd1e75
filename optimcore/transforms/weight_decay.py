"""Pulling the parameters towards zero."""

from functools import partial
from typing import Any, NamedTuple

from optimcore.arrays import control, validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, is_known_zero
from optimcore.transforms import base, numerics
from optimcore.transforms.masking import MaskOrFn, masked
from optimcore.tree import Tree
from optimcore.tree.core import map_present


class WeightDecaySchedule(NamedTuple):
    """The number of updates so far, for a decay that follows a schedule."""

    count: Scalar


@base.recorded
def add_decayed_weights(
    weight_decay: base.ScalarOrSchedule = 0.0, mask: MaskOrFn = None, *, cautious: bool = False
) -> base.GradientTransformation:
    """Add a share of the parameters: `u = g + weight_decay * p`.

    First in a chain this is an L2 penalty. After the adaptive scaling it is the decoupled decay of
    Loshchilov and Hutter, 2019, "Decoupled weight decay regularization".

    Args:
        weight_decay: A number or a schedule.
        mask: Which parameters decay, as for `masked`. By default all do.
        cautious: Whether to decay only the elements that the step already moves towards zero,
            where `(p >= 0) == (g >= 0)`. From Chen et al., 2025, "Cautious weight decay".
    """
    if callable(weight_decay):
        check = partial(validation.non_negative, each=True)
        decay_at = partial(validation.scheduled_value, "weight decay", check, weight_decay)
        decay = add_share_of_weights(partial(control.call, decay_at), cautious)
    else:
        share = validation.non_negative("weight_decay", weight_decay, each=True)
        decay = add_share_of_weights(share, cautious)
    return decay if mask is None else masked(decay, mask)


def add_share_of_weights(share: Any, cautious: bool = False) -> base.GradientTransformation:
    """Add `share * p`, for a share of either sign, or a function of the count that is traced."""
    if not callable(share):
        return base.without_state(lambda updates, params: _add(updates, params, share, cautious))

    def update(updates: Tree, state: WeightDecaySchedule, params: Tree = None) -> tuple[Tree, Any]:
        updates = _add(updates, params, share(state.count), cautious)
        return updates, WeightDecaySchedule(state.count + 1)

    return base.GradientTransformation(lambda params: WeightDecaySchedule(0), update)


def _add(updates: Tree, params: Tree, share: Scalar, cautious: bool) -> Tree:
    base.require_params(params, "weight decay")
    if is_known_zero(share):
        return updates

    def decayed(g: Array, p: Array) -> Array:
        decay = numerics.times(share, p)
        if cautious:
            decay = array_namespace(decay).where((p >= 0) == (g >= 0), decay, 0.0)
        return g + decay

    return map_present(decayed, updates, params)
