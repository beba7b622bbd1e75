"""MADGRAD: dual averaging with momentum and a cube root."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.transforms import base, ranges
from optimcore.transforms.combining import chain
from optimcore.transforms.complex import require_real
from optimcore.transforms.numerics import abs_square, copied, difference, init_zeros, scaled, times
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class MadgradState(NamedTuple):
    """The count, the weighted sums of the gradients' squares and of the gradients, the start."""

    count: Scalar
    grad_sum_sq: Tree
    s: Tree
    x0: Tree


@base.recorded
def scale_by_madgrad(
    learning_rate: base.ScalarOrSchedule, momentum: float = 0.9, eps: float = 1e-6
) -> base.GradientTransformation:
    """Move towards the point that all gradients so far lead to. The result is a step of descent.

    ```
    w = (learning_rate + eps) * sqrt(t)
    s = s + w * g
    v = v + w * g**2
    u = (1 - momentum) * (p0 - s / (cbrt(v) + eps) - p)
    ```

    From Defazio and Jelassi, 2021, "Adaptivity without compromise: a momentumized, adaptive, dual
    averaged gradient method for stochastic optimization".

    Args:
        learning_rate: A number or a schedule.
        momentum: The share of the way that is left for later steps.
        eps: Added to the root, and to the rate.
    """
    rate_at = validation.over_time("learning_rate", learning_rate)
    momentum = validation.decay_rate("momentum", momentum)
    eps = validation.non_negative("eps", eps)

    def init(params: Tree) -> MadgradState:
        require_real(params, "MADGRAD")
        return MadgradState(0, init_zeros(params), init_zeros(params), copied(params))

    def update(updates: Tree, state: MadgradState, params: Tree = None) -> tuple[Tree, Any]:
        base.require_params(params, "MADGRAD")
        updates = ranges.bounded(updates, state.grad_sum_sq)
        count = state.count + 1
        weight = (rate_at(state.count) + eps) * array_namespace(updates).sqrt(count)
        sums = tree.map(lambda s, g: s + times(weight, g), state.s, updates)
        squares = tree.map(
            lambda v, g: ranges.capped(v + times(weight, abs_square(g)), v),
            state.grad_sum_sq,
            updates,
        )
        target = tree.map(
            lambda p0, s, v: p0 - s / (v ** (1 / 3) + ranges.nonzero_root(eps, v)),
            state.x0,
            sums,
            squares,
        )
        updates = scaled(1 - momentum, difference(target, params))
        return updates, tree.cast_like(MadgradState(count, squares, sums, state.x0), state)

    return base.GradientTransformation(init, update)


@base.recorded
def madgrad(
    learning_rate: base.ScalarOrSchedule,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    eps: float = 1e-6,
) -> base.GradientTransformationExtraArgs:
    """MADGRAD: `u = scale_by_madgrad(g + weight_decay * p)`.

    From Defazio and Jelassi, 2021, "Adaptivity without compromise: a momentumized, adaptive, dual
    averaged gradient method for stochastic optimization". Arguments not listed below are those of
    `scale_by_madgrad`.

    Args:
        weight_decay: The strength of an L2 penalty.
    """
    return chain(add_decayed_weights(weight_decay), scale_by_madgrad(learning_rate, momentum, eps))
