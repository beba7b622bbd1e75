"""ACProp: AdaBelief's denominator, from the gradients before this one."""

from typing import Any

from optimcore import tree
from optimcore.arrays.control import cond
from optimcore.transforms import base, combining, masking, numerics, ranges, scaling
from optimcore.transforms.adabelief import ScaleByBeliefState
from optimcore.transforms.adam import checked_arguments
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


@base.recorded
def scale_by_acprop(
    b1: float = 0.9, b2: float = 0.999, eps: float = 1e-16, eps_root: float = 1e-16
) -> base.GradientTransformation:
    """Divide by the spread that the gradients had until the last step.

    ```
    u = g / (sqrt(s / (1 - b2**(t - 1))) + eps)    # The root is 1 at the first step.
    s = b2 * s + (1 - b2) * |g - m|**2 + eps_root
    m = b1 * m + (1 - b1) * g
    ```

    From Zhuang et al., 2021, "Momentum centering and asynchronous update for adaptive gradient
    methods".

    Args:
        b1: The decay of `m`.
        b2: The decay of `s`.
        eps: Added to the root.
        eps_root: Added to `s` at each step.
    """
    b1, b2, eps, eps_root = checked_arguments(b1, b2, eps, eps_root)

    def init(params: Tree) -> ScaleByBeliefState:
        # The error of a coded mean would count as surprise.
        return ScaleByBeliefState(0, numerics.init_zeros(params), numerics.init_magnitude(params))

    def update(updates: Tree, state: ScaleByBeliefState, params: Tree = None) -> tuple[Tree, Any]:
        updates = ranges.bounded(updates, state.nu)
        direction = cond(
            state.count == 0,
            lambda: numerics.scaled(1 / (1 + eps), updates),
            lambda: numerics.divide_by_root(
                updates, numerics.bias_correction(state.nu, b2, state.count), eps, 0.0
            ),
        )
        nu = numerics.moving_mean_square(state.nu, numerics.difference(updates, state.mu), b2)
        nu = tree.map(lambda s: s + eps_root, nu)
        mu = numerics.moving_average(state.mu, updates, b1)
        return direction, tree.cast_like(ScaleByBeliefState(state.count + 1, mu, nu), state)

    return base.GradientTransformation(init, update)


@base.recorded
def acprop(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-16,
    eps_root: float = 1e-16,
    weight_decay: float = 0.0,
    mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """ACProp: `u = -learning_rate * (scale_by_acprop(g) + weight_decay * p)`.

    From Zhuang et al., 2021, "Momentum centering and asynchronous update for adaptive gradient
    methods". The rate may be a schedule. The other arguments are those of `scale_by_acprop` and
    `add_decayed_weights`.
    """
    return combining.chain(
        scale_by_acprop(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_learning_rate(learning_rate),
    )
