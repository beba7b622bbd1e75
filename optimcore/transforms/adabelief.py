"""AdaBelief: Adam, with the gradients' variance in place of their mean square."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays.namespace import Scalar, at_least_float32
from optimcore.transforms.adam import checked_arguments, corrected_momentum
from optimcore.transforms.base import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    ScalarOrSchedule,
)
from optimcore.transforms.combining import chain
from optimcore.transforms.masking import MaskOrFn
from optimcore.transforms.numerics import (
    bias_correction,
    divide_by_root,
    init_magnitude,
    init_moment,
    moving_average,
    moving_mean_square,
)
from optimcore.transforms.recipes import recorded
from optimcore.transforms.scaling import scale_by_learning_rate
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class ScaleByBeliefState(NamedTuple):
    """The number of updates, their moving average, and their variance around it."""

    count: Scalar
    mu: Tree
    nu: Tree


@recorded
def scale_by_belief(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-16,
    eps_root: float = 1e-16,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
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
        return ScaleByBeliefState(0, init_moment(params), init_magnitude(params))

    def update(
        updates: Tree, state: ScaleByBeliefState, params: Tree = None
    ) -> tuple[Tree, ScaleByBeliefState]:
        count = state.count + 1
        mu = moving_average(state.mu, updates, b1)
        surprise = tree.map(lambda g, m: at_least_float32(g) - m, updates, mu)
        nu = tree.map(lambda s: s + eps_root, moving_mean_square(state.nu, surprise, b2))
        mu_hat = corrected_momentum(mu, updates, b1, count, nesterov)
        updates = divide_by_root(mu_hat, bias_correction(nu, b2, count), eps, 0.0)
        return updates, ScaleByBeliefState(count, *tree.cast_like((mu, nu), (state.mu, state.nu)))

    return GradientTransformation(init, update)


@recorded
def adabelief(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-16,
    eps_root: float = 1e-16,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: MaskOrFn = None,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """AdaBelief: `u = -learning_rate * (scale_by_belief(g) + weight_decay * p)`.

    From Zhuang et al., 2020, "AdaBelief optimizer: adapting stepsizes by the belief in observed
    gradients". The rate may be a schedule. Arguments not listed below are those of
    `scale_by_belief`.

    Args:
        weight_decay: A number or a schedule.
        weight_decay_mask: Which parameters decay, as for `masked`.
    """
    links = [scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov)]
    if weight_decay is not None:
        links.append(add_decayed_weights(weight_decay, weight_decay_mask))
    return chain(*links, scale_by_learning_rate(learning_rate))
