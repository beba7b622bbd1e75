"""AdEMAMix, which adds a slow average to Adam's numerator, and its one-average form."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar
from optimcore.transforms import base, combining, masking, numerics, ranges, scaling
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class ScaleByAdemamixState(NamedTuple):
    """The counts for the correction and for the schedules, two averages, and the second moment."""

    count: Scalar
    count_m2: Scalar
    m1: Tree
    m2: Tree
    nu: Tree


class ScaleBySimplifiedAdEMAMixState(NamedTuple):
    """The number of updates, their decayed sum, and their second moment."""

    t: Scalar
    m: Tree
    n: Tree


@base.recorded
def scale_by_ademamix(
    b1: float = 0.9,
    b2: float = 0.999,
    b3: base.ScalarOrSchedule = 0.9999,
    alpha: base.ScalarOrSchedule = 6.0,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
) -> base.GradientTransformation:
    """Divide a mix of a fast and a slow average by the root of the second moment.

    ```
    m1 = b1 * m1 + (1 - b1) * g
    m2 = b3 * m2 + (1 - b3) * g
    v = b2 * v + (1 - b2) * |g|**2
    u = (m1 / (1 - b1**t) + alpha * m2) / (sqrt(v / (1 - b2**t) + eps_root) + eps)
    ```

    From Pagliardini et al., 2024, "The AdEMAMix optimizer: better, faster, older".

    Args:
        b1: The decay of `m1`.
        b2: The decay of `v`.
        b3: The decay of `m2`: a number or a schedule.
        alpha: The weight of `m2`: a number or a schedule.
        eps: Added to the root.
        eps_root: Added under the root.
        mu_dtype: The dtype of `m1` and `m2`.
    """
    b1 = validation.decay_rate("b1", b1)
    b2 = validation.decay_rate("b2", b2)
    b3_at = validation.over_time("b3", b3, validation.fraction)
    alpha_at = validation.over_time("alpha", alpha)
    eps = validation.non_negative("eps", eps)
    eps_root = validation.non_negative("eps_root", eps_root)

    def init(params: Tree) -> ScaleByAdemamixState:
        m1, m2 = numerics.init_moment(params, mu_dtype), numerics.init_moment(params, mu_dtype)
        return ScaleByAdemamixState(0, 0, m1, m2, numerics.init_magnitude(params))

    def update(updates: Tree, state: ScaleByAdemamixState, params: Tree = None) -> tuple[Tree, Any]:
        count = state.count + 1
        updates = ranges.bounded(updates, state.nu)
        m1 = numerics.moving_average(state.m1, updates, b1)
        m2 = numerics.moving_average(state.m2, updates, b3_at(state.count_m2))
        nu = numerics.moving_mean_square(state.nu, updates, b2)
        mix = numerics.add_scaled(
            numerics.bias_correction(m1, b1, count), alpha_at(state.count_m2), m2
        )
        updates = numerics.divide_by_root(
            mix, numerics.bias_correction(nu, b2, count), eps, eps_root
        )
        new_state = ScaleByAdemamixState(count, state.count_m2 + 1, m1, m2, nu)
        return updates, tree.cast_like(new_state, state)

    return base.GradientTransformation(init, update)


@base.recorded
def ademamix(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    b3: base.ScalarOrSchedule = 0.9999,
    alpha: base.ScalarOrSchedule = 5.0,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: float = 0.0,
    mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """AdEMAMix: `u = -learning_rate * (scale_by_ademamix(g) + weight_decay * p)`.

    From Pagliardini et al., 2024, "The AdEMAMix optimizer: better, faster, older". The rate may be
    a schedule. The other arguments are those of `scale_by_ademamix` and `add_decayed_weights`.
    """
    return combining.chain(
        scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_learning_rate(learning_rate),
    )


@base.recorded
def scale_by_simplified_ademamix(
    b1: float = 0.99,
    b2: float = 0.95,
    alpha: base.ScalarOrSchedule = 0.0,
    eps: float = 1e-8,
    eps_root: float = 0.0,
) -> base.GradientTransformation:
    """Mix the gradient itself with one slow sum, in place of AdEMAMix's two averages.

    ```
    m = b1 * m + g
    n = b2 * n + (1 - b2) * |g|**2
    u = (m + alpha * g) / (sqrt(n / (1 - b2**t) + eps_root) + eps)
    ```

    From Morwani et al., 2025, "Connections between schedule-free optimizers, AdEMAMix, and
    accelerated SGD variants".

    Args:
        b1: The decay of `m`.
        b2: The decay of `n`.
        alpha: The weight of the gradient: a number or a schedule.
        eps: Added to the root.
        eps_root: Added under the root.
    """
    b1 = validation.fraction("b1", b1)
    b2 = validation.decay_rate("b2", b2)
    alpha_at = validation.over_time("alpha", alpha)
    eps = validation.non_negative("eps", eps)
    eps_root = validation.non_negative("eps_root", eps_root)

    def init(params: Tree) -> ScaleBySimplifiedAdEMAMixState:
        return ScaleBySimplifiedAdEMAMixState(
            0, numerics.init_moment(params), numerics.init_magnitude(params)
        )

    def update(
        updates: Tree, state: ScaleBySimplifiedAdEMAMixState, params: Tree = None
    ) -> tuple[Tree, Any]:
        updates = ranges.bounded(updates, state.n)
        t = state.t + 1
        m = numerics.add_scaled(updates, b1, state.m)
        n = numerics.moving_mean_square(state.n, updates, b2)
        mix = numerics.add_scaled(m, alpha_at(state.t), updates)
        updates = numerics.divide_by_root(mix, numerics.bias_correction(n, b2, t), eps, eps_root)
        return updates, tree.cast_like(ScaleBySimplifiedAdEMAMixState(t, m, n), state)

    return base.GradientTransformation(init, update)


@base.recorded
def simplified_ademamix(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.99,
    b2: float = 0.95,
    alpha: base.ScalarOrSchedule = 0.0,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    weight_decay: float = 0.0,
    mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """Descend by `u = -learning_rate * (scale_by_simplified_ademamix(g) + weight_decay * p)`.

    From Morwani et al., 2025, "Connections between schedule-free optimizers, AdEMAMix, and
    accelerated SGD variants". The rate may be a schedule. The other arguments are those of
    `scale_by_simplified_ademamix` and `add_decayed_weights`.
    """
    return combining.chain(
        scale_by_simplified_ademamix(b1, b2, alpha, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_learning_rate(learning_rate),
    )
