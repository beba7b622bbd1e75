"""The class rule for Adafactor."""

import math
from typing import Any

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import array_namespace
from optimcore.transforms.adafactor import scale_by_factored_rms
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.class_rules.shared import orient, pair
from optimcore.transforms.clipping import clip_by_block_rms
from optimcore.transforms.combining import chain
from optimcore.transforms.normalizing import scale_by_param_block_rms
from optimcore.transforms.numerics import times
from optimcore.transforms.scaling import scale
from optimcore.transforms.weight_decay import add_share_of_weights
from optimcore.tree import Tree


def adafactor_rule(
    lr: float,
    beta2_decay: float,
    eps: tuple[float | None, float],
    d: float,
    weight_decay: float,
    maximize: bool,
) -> GradientTransformation:
    """The rule of `Adafactor`."""
    lr = validation.non_negative("lr", lr)
    beta2_decay = validation.real(
        "beta2_decay", beta2_decay, "a finite number, 0 or less", lambda x: -math.inf < x <= 0
    )
    floor, min_scale = pair("eps", eps)
    if floor is not None:
        floor = validation.non_negative("eps[0]", floor)
    direction = chain(
        scale_by_factored_rms(True, -beta2_decay, 0, 0, 0.0, last_axes=True, floor=floor),
        clip_by_block_rms(validation.real("d", d, "a number, 1 or more", lambda x: x >= 1)),
        scale_by_param_block_rms(validation.non_negative("eps[1]", min_scale)),
    )

    # The rate reads the moments' count, since the state has room for only one `step`.
    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        updates, state = direction.update(updates, state, params)
        xp = array_namespace(updates)
        rate = xp.minimum(lr, 1 / xp.sqrt(state[0].count))
        return tree.map(lambda u: times(rate, u), updates), state

    return chain(
        orient(maximize),
        GradientTransformation(direction.init, update),
        add_share_of_weights(lr * validation.non_negative("weight_decay", weight_decay)),
        scale(-1.0),
    )
