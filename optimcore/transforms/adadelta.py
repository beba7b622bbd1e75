"""Adadelta."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, array_namespace
from optimcore.transforms import base, combining, masking, numerics, ranges, scaling
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class ScaleByAdaDeltaState(NamedTuple):
    """The moving averages of the squares of the gradients, and of those of the steps."""

    e_g: Tree
    e_x: Tree


@base.recorded
def scale_by_adadelta(rho: float = 0.9, eps: float = 1e-6) -> base.GradientTransformation:
    """Scale by the ratio of the size of recent steps to that of recent gradients.

    ```
    e_g = rho * e_g + (1 - rho) * g**2
    u = g * sqrt(e_x + eps) / sqrt(e_g + eps)
    e_x = rho * e_x + (1 - rho) * u**2
    ```

    From Zeiler, 2012, "ADADELTA: an adaptive learning rate method". As in optax, a complex number
    is squared as it is, not by its magnitude.

    Args:
        rho: The decay of both averages.
        eps: Added under both roots. It sets the size of the first steps.
    """
    rho = validation.fraction("rho", rho, each=True)
    eps = validation.non_negative("eps", eps)

    def init(params: Tree) -> ScaleByAdaDeltaState:
        # Their ratio is a step size that feeds on itself, so errors of coding would compound.
        return ScaleByAdaDeltaState(numerics.init_zeros(params), numerics.init_zeros(params))

    def root(square: Array) -> Array:
        return array_namespace(square).sqrt(square + ranges.nonzero(eps, square))

    def update(
        updates: Tree, state: ScaleByAdaDeltaState, params: Tree = None
    ) -> tuple[Tree, ScaleByAdaDeltaState]:
        grads = ranges.bounded(updates, state.e_g)
        e_g = numerics.moving_average(state.e_g, tree.map(lambda g: g * g, grads), rho)
        steps = tree.map(lambda g, x, v: root(x) / root(v) * g, grads, state.e_x, e_g)
        e_x = numerics.moving_average(state.e_x, tree.map(lambda u: u * u, steps), rho)
        return steps, tree.cast_like(ScaleByAdaDeltaState(e_g, e_x), state)

    return base.GradientTransformation(init, update)


@base.recorded
def adadelta(
    learning_rate: base.ScalarOrSchedule | None = None,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: base.ScalarOrSchedule = 0.0,
    weight_decay_mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """Adadelta: `u = -learning_rate * scale_by_adadelta(g + weight_decay * p)`.

    From Zeiler, 2012, "ADADELTA: an adaptive learning rate method". Arguments not listed below are
    those of `scale_by_adadelta` and `add_decayed_weights`, whose `mask` is `weight_decay_mask`.

    Args:
        learning_rate: A number or a schedule. `None` is the paper's rate of 1; in optax it would
            go uphill.
    """
    return combining.chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_adadelta(rho, eps),
        scaling.scale_by_learning_rate(1.0 if learning_rate is None else learning_rate),
    )
