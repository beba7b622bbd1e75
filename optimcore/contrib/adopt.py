"""ADOPT: Adam that normalizes before it averages, by the second moment of the last step."""

from collections.abc import Callable
from typing import Any

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.arrays.wording import brief
from optimcore.transforms import base, clipping, combining, numerics, ranges, scaling
from optimcore.transforms.adam import ScaleByAdamState
from optimcore.transforms.complex import require_real
from optimcore.tree import Tree


def _fourth_root(count: Scalar) -> Scalar:
    return count**0.25


@base.recorded
def scale_by_adopt(
    b1: float = 0.9,
    b2: float = 0.9999,
    eps: float = 1e-6,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Callable[[Scalar], Scalar] = _fourth_root,
) -> base.GradientTransformation:
    """Average the gradients after dividing them by the root of the earlier second moment.

    ```
    n = clip(g / max(sqrt(v), eps), clip_value_fn(t))
    u = m = b1 * m + (1 - b1) * n
    v = b2 * v + (1 - b2) * |g|**2
    ```

    The first step, `t = 0`, only sets `v = |g|**2`, and moves nothing.

    From Taniguchi et al., 2024, "ADOPT: modified Adam can converge with any beta2 with the optimal
    rate".

    Args:
        b1: The decay of `m`.
        b2: The decay of `v`.
        eps: The least value of the root.
        mu_dtype: The dtype of `m`.
        nesterov: Whether to look ahead, with `u = b1 * m + (1 - b1) * n`.
        use_clipping: Whether to clip `n`, which must then be real.
        clip_value_fn: The limit on `n`, as a function of the count. By default `t**0.25`.
    """
    b1 = validation.decay_rate("b1", b1)
    b2 = validation.decay_rate("b2", b2)
    eps = validation.non_negative("eps", eps)
    if not callable(clip_value_fn):
        raise TypeError(
            f"clip_value_fn must be a function of the count, not {brief(clip_value_fn)}"
        )
    limit_at = validation.over_time("clip_value", clip_value_fn)

    def init(params: Tree) -> ScaleByAdamState:
        if use_clipping:
            require_real(params, "ADOPT with use_clipping")
        return ScaleByAdamState(
            0, numerics.init_moment(params, mu_dtype), numerics.init_magnitude(params)
        )

    def update(updates: Tree, state: ScaleByAdamState, params: Tree = None) -> tuple[Tree, Any]:
        xp = array_namespace(updates)
        updates = ranges.bounded(updates, state.nu)
        normalized = tree.map(
            lambda g, v: g / xp.maximum(xp.sqrt(v), ranges.nonzero_root(eps, v)), updates, state.nu
        )
        if use_clipping:
            clipped, _ = clipping.clip(limit_at(state.count)).update(normalized, base.EmptyState())
            normalized = tree.cast_like(clipped, normalized)
        has_begun = state.count > 0
        momentum = xp.where(has_begun, b1, 1.0)
        mu = numerics.moving_average(state.mu, normalized, momentum)
        nu = numerics.moving_mean_square(state.nu, updates, xp.where(has_begun, b2, 0.0))
        updates = numerics.moving_average(mu, normalized, momentum) if nesterov else mu
        return updates, tree.cast_like(ScaleByAdamState(state.count + 1, mu, nu), state)

    return base.GradientTransformation(init, update)


@base.recorded
def adopt(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.9999,
    eps: float = 1e-6,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Callable[[Scalar], Scalar] = _fourth_root,
) -> base.GradientTransformationExtraArgs:
    """ADOPT: `u = -learning_rate * scale_by_adopt(g)`.

    From Taniguchi et al., 2024, "ADOPT: modified Adam can converge with any beta2 with the optimal
    rate". The rate may be a schedule. The other arguments are those of `scale_by_adopt`.
    """
    return combining.chain(
        scale_by_adopt(
            b1,
            b2,
            eps,
            mu_dtype,
            nesterov=nesterov,
            use_clipping=use_clipping,
            clip_value_fn=clip_value_fn,
        ),
        scaling.scale_by_learning_rate(learning_rate),
    )
