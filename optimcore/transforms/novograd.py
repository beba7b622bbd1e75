"""NovoGrad: one second moment for each array."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.transforms import base, combining, numerics, ranges, scaling
from optimcore.transforms.adam import checked_arguments
from optimcore.transforms.weight_decay import add_share_of_weights
from optimcore.tree import Tree
from optimcore.tree.norms import wide_norm


class ScaleByNovogradState(NamedTuple):
    """The number of updates, their momentum, and the average squared norm of each array's."""

    count: Scalar
    mu: Tree
    nu: Tree


@base.recorded
def scale_by_novograd(
    b1: float = 0.9,
    b2: float = 0.25,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    weight_decay: float = 0.0,
    mu_dtype: Any = None,
) -> base.GradientTransformation:
    """Divide each array's gradient by its recent norm, and then apply momentum.

    ```
    v = b2 * v + (1 - b2) * norm(g)**2, and at first v = norm(g)**2
    u = m = b1 * m + g / (sqrt(v + eps_root) + eps) + weight_decay * p
    ```

    From Ginsburg et al., 2019, "Stochastic gradient methods with layer-wise adaptive moments for
    training of deep networks".

    Args:
        b1: The decay of `m`.
        b2: The decay of `v`.
        eps: Added to the root.
        eps_root: Added under the root.
        weight_decay: The share of `p` that enters `m`.
        mu_dtype: The dtype of `m`.
    """
    b1, b2, eps, eps_root = checked_arguments(b1, b2, eps, eps_root)
    validation.decay_rate("b2", b2)  # One number, as the second moment is.
    weights = add_share_of_weights(validation.non_negative("weight_decay", weight_decay, each=True))

    def init(params: Tree) -> ScaleByNovogradState:
        nu = tree.map(numerics.init_statistic, params)
        return ScaleByNovogradState(0, numerics.init_moment(params, mu_dtype), nu)

    def update(
        updates: Tree, state: ScaleByNovogradState, params: Tree = None
    ) -> tuple[Tree, ScaleByNovogradState]:
        base.require_params(params, "scale_by_novograd")
        decay = array_namespace(state.count).where(state.count == 0, 0.0, b2)
        updates = ranges.bounded(updates, state.nu, summed=True)
        nu = numerics.moving_mean_square(state.nu, tree.map(wide_norm, updates), decay)
        nu = tree.cast_like(nu, state.nu)
        latest, _ = weights.update(
            numerics.divide_by_root(updates, nu, eps, eps_root), base.EmptyState(), params
        )
        mu = tree.map(lambda m, g: numerics.times(b1, m) + g, state.mu, latest)
        return mu, ScaleByNovogradState(state.count + 1, tree.cast_like(mu, state.mu), nu)

    return base.GradientTransformation(init, update)


@base.recorded
def novograd(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.25,
    eps: float = 1e-6,
    eps_root: float = 0.0,
    weight_decay: float = 0.0,
) -> base.GradientTransformationExtraArgs:
    """NovoGrad: `u = -learning_rate * scale_by_novograd(g)`, with half of Adam's state.

    From Ginsburg et al., 2019, "Stochastic gradient methods with layer-wise adaptive moments for
    training of deep networks". The rate may be a schedule. The other arguments are those of
    `scale_by_novograd`.
    """
    return combining.chain(
        scale_by_novograd(b1, b2, eps, eps_root, weight_decay),
        scaling.scale_by_learning_rate(learning_rate),
    )
