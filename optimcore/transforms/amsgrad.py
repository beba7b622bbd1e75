"""AMSGrad: Adam with a denominator that never shrinks."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.transforms import base, combining, numerics, ranges, scaling
from optimcore.transforms.adam import checked_arguments
from optimcore.tree import Tree


class ScaleByAmsgradState(NamedTuple):
    """Adam's state, and the largest second moment so far."""

    count: Scalar
    mu: Tree
    nu: Tree
    nu_max: Tree


@base.recorded
def scale_by_amsgrad(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    correct_after_max: bool = False,
) -> base.GradientTransformation:
    """Scale as Adam does, but by the largest second moment so far.

    ```
    v_max = max(v_max, v / (1 - b2**t))
    u = m / (1 - b1**t) / (sqrt(v_max + eps_root) + eps)
    ```

    From Reddi et al., 2018, "On the convergence of Adam and beyond".

    Args:
        b1: The decay of the first moment `m`.
        b2: The decay of the second moment `v`.
        eps: Added to the root.
        eps_root: Added under the root.
        mu_dtype: The dtype of `m`.
        bias_correction_mu: Whether to divide by `1 - b1**t`.
        bias_correction_nu: Whether to divide by `1 - b2**t`.
        correct_after_max: Whether to keep the maximum of the raw `v` and correct that, as PyTorch
            does.
    """
    b1, b2, eps, eps_root = checked_arguments(b1, b2, eps, eps_root)

    def init(params: Tree) -> ScaleByAmsgradState:
        mu = numerics.init_moment(params, mu_dtype)
        return ScaleByAmsgradState(
            0, mu, numerics.init_magnitude(params), numerics.init_magnitude(params)
        )

    def update(
        updates: Tree, state: ScaleByAmsgradState, params: Tree = None
    ) -> tuple[Tree, ScaleByAmsgradState]:
        xp = array_namespace(updates)
        count = state.count + 1

        def corrected(second_moment: Tree) -> Tree:
            return (
                numerics.bias_correction(second_moment, b2, count)
                if bias_correction_nu
                else second_moment
            )

        updates = ranges.bounded(updates, state.nu)
        mu = numerics.moving_average(state.mu, updates, b1)
        nu = numerics.moving_mean_square(state.nu, updates, b2)
        nu_max = tree.map(xp.maximum, state.nu_max, nu if correct_after_max else corrected(nu))
        mu_hat = numerics.bias_correction(mu, b1, count) if bias_correction_mu else mu
        nu_hat = corrected(nu_max) if correct_after_max else nu_max
        moments = tree.cast_like((mu, nu, nu_max), (state.mu, state.nu, state.nu_max))
        return numerics.divide_by_root(mu_hat, nu_hat, eps, eps_root), ScaleByAmsgradState(
            count, *moments
        )

    return base.GradientTransformation(init, update)


@base.recorded
def amsgrad(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> base.GradientTransformationExtraArgs:
    """AMSGrad: `u = -learning_rate * scale_by_amsgrad(g)`.

    From Reddi et al., 2018, "On the convergence of Adam and beyond". The rate may be a schedule.
    The other arguments are those of `scale_by_amsgrad`.
    """
    return combining.chain(
        scale_by_amsgrad(b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu),
        scaling.scale_by_learning_rate(learning_rate),
    )
