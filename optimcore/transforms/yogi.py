"""Yogi: Adam, with a second moment that changes by addition."""

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array
from optimcore.transforms import base, numerics, ranges
from optimcore.transforms.adam import ScaleByAdamState, checked_arguments
from optimcore.transforms.combining import chain
from optimcore.transforms.lion import sign
from optimcore.transforms.scaling import scale_by_learning_rate
from optimcore.tree import Tree


@base.recorded
def scale_by_yogi(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-3,
    eps_root: float = 0.0,
    initial_accumulator_value: float = 1e-6,
) -> base.GradientTransformation:
    """Scale as Adam does, but forget large gradients only slowly once they become small.

    ```
    m = b1 * m + (1 - b1) * g
    v = v - (1 - b2) * sign(v - |g|**2) * |g|**2
    u = m / (1 - b1**t) / (sqrt(v / (1 - b2**t) + eps_root) + eps)
    ```

    From Zaheer et al., 2018, "Adaptive methods for nonconvex optimization".

    Args:
        b1: The decay of `m`.
        b2: How slowly `v` changes.
        eps: Added to the root.
        eps_root: Added under the root.
        initial_accumulator_value: The first `v`.
    """
    b1, b2, eps, eps_root = checked_arguments(b1, b2, eps, eps_root)
    start = validation.non_negative("initial_accumulator_value", initial_accumulator_value)

    def init(params: Tree) -> ScaleByAdamState:
        return ScaleByAdamState(
            0, numerics.init_moment(params), numerics.init_magnitude(params, start)
        )

    def approach(v: Array, square: Array) -> Array:
        return v - numerics.times(1 - b2, sign(v - square) * square)

    def update(
        updates: Tree, state: ScaleByAdamState, params: Tree = None
    ) -> tuple[Tree, ScaleByAdamState]:
        count = state.count + 1
        updates = ranges.bounded(updates, state.nu)
        mu = numerics.moving_average(state.mu, updates, b1)
        nu = tree.map(approach, state.nu, tree.map(numerics.abs_square, updates))
        mu_hat, nu_hat = (
            numerics.bias_correction(mu, b1, count),
            numerics.bias_correction(nu, b2, count),
        )
        updates = numerics.divide_by_root(mu_hat, nu_hat, eps, eps_root)
        return updates, ScaleByAdamState(count, *tree.cast_like((mu, nu), (state.mu, state.nu)))

    return base.GradientTransformation(init, update)


@base.recorded
def yogi(
    learning_rate: base.ScalarOrSchedule, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-3
) -> base.GradientTransformationExtraArgs:
    """Yogi: `u = -learning_rate * scale_by_yogi(g)`.

    From Zaheer et al., 2018, "Adaptive methods for nonconvex optimization". The rate may be a
    schedule. The other arguments are those of `scale_by_yogi`.
    """
    return chain(scale_by_yogi(b1, b2, eps), scale_by_learning_rate(learning_rate))
