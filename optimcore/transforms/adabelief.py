"""AdaBelief: Adam, with the gradients' variance in place of their mean square."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays.namespace import Scalar, at_least_float32
from optimcore.transforms import base, combining, masking, numerics, ranges, scaling
from optimcore.transforms.adam import checked_arguments, corrected_momentum
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class ScaleByBeliefState(NamedTuple):
    """The number of updates, their moving average, and their variance around it."""

    count: Scalar
    mu: Tree
    nu: Tree


@base.recorded
def scale_by_belief(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-16,
    eps_root: float = 1e-16,
    *,
    nesterov: bool = False,
) -> base.GradientTransformation:
    """Take long steps where the gradient stays near its moving average.

    ```
    m = b1 * m + (1 - b1) * g
    s = b2 * s + (1 - b2) * |g - m|**2 + eps_root
    u = m / (1 - b1**t) / (sqrt(s / (1 - b2**t)) + eps)
    ```

    From Zhuang et al., 2020, "AdaBelief optimizer: adapting stepsizes by the belief in observed
    gradients".

    Args:
        b1: The decay of `m`.
        b2: The decay of `s`.
        eps: Added to the root.
        eps_root: Added to `s` at every step.
        nesterov: Whether to look ahead, as in `scale_by_adam`.
    """
    b1, b2, eps, eps_root = checked_arguments(b1, b2, eps, eps_root)

    def init(params: Tree) -> ScaleByBeliefState:
        # The error of a coded mean would count as surprise.
        return ScaleByBeliefState(0, numerics.init_zeros(params), numerics.init_magnitude(params))

    def update(
        updates: Tree, state: ScaleByBeliefState, params: Tree = None
    ) -> tuple[Tree, ScaleByBeliefState]:
        count = state.count + 1
        updates = ranges.bounded(updates, state.nu)
        mu = numerics.moving_average(state.mu, updates, b1)
        surprise = tree.map(lambda g, m: at_least_float32(g) - m, updates, mu)
        nu = tree.map(lambda s: s + eps_root, numerics.moving_mean_square(state.nu, surprise, b2))
        mu_hat = corrected_momentum(mu, updates, b1, count, nesterov)
        updates = numerics.divide_by_root(mu_hat, numerics.bias_correction(nu, b2, count), eps, 0.0)
        return updates, ScaleByBeliefState(count, *tree.cast_like((mu, nu), (state.mu, state.nu)))

    return base.GradientTransformation(init, update)


@base.recorded
def adabelief(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-16,
    eps_root: float = 1e-16,
    weight_decay: base.ScalarOrSchedule | None = None,
    weight_decay_mask: masking.MaskOrFn = None,
    *,
    nesterov: bool = False,
) -> base.GradientTransformationExtraArgs:
    """AdaBelief: `u = -learning_rate * (scale_by_belief(g) + weight_decay * p)`.

    From Zhuang et al., 2020, "AdaBelief optimizer: adapting stepsizes by the belief in observed
    gradients". The rate may be a schedule. The other arguments are those of `scale_by_belief` and
    `add_decayed_weights`, whose `mask` is `weight_decay_mask`.
    """
    links = [scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov)]
    if weight_decay is not None:
        links.append(add_decayed_weights(weight_decay, weight_decay_mask))
    return combining.chain(*links, scaling.scale_by_learning_rate(learning_rate))
