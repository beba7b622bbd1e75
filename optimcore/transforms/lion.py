"""Lion: steps of one size, along the sign of the momentum."""

from typing import Any, Literal, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.autodiff import untracked
from optimcore.arrays.namespace import Array, Scalar, array_namespace, is_complex
from optimcore.arrays.wording import brief
from optimcore.transforms import base, combining, masking, numerics, scaling
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class ScaleByLionState(NamedTuple):
    """The number of updates, and their moving average."""

    count: Scalar
    mu: Tree


def sign(x: Array) -> Array:
    """Return `x / |x|`, and keep zero and NaN. CuPy's own `sign` is several kernels."""
    xp = array_namespace(x)
    if is_complex(x):
        magnitude = xp.abs(x)
        return x / xp.where(magnitude == 0, 1.0, magnitude)
    return xp.where(x > 0, 1.0, xp.where(x < 0, -1.0, untracked(x)))


@base.recorded
def scale_by_lion(
    b1: float = 0.9,
    b2: float = 0.99,
    mu_dtype: Any = None,
    *,
    mode: Literal["hard", "smooth", "refined"] = "hard",
    smooth_beta: float = 1.0,
) -> base.GradientTransformation:
    """Take the sign of a blend of the gradient and its moving average.

    ```
    u = sign(b1 * m + (1 - b1) * g)
    m = b2 * m + (1 - b2) * g
    ```

    From Chen et al., 2023, "Symbolic discovery of optimization algorithms".

    Args:
        b1: The share of `m` in the blend.
        b2: The decay of `m`.
        mu_dtype: The dtype of `m`.
        mode: `"hard"` takes the sign of the blend `x`, `"smooth"` takes `tanh(smooth_beta * x)`,
            and `"refined"` takes the sign only where `|x| >= 1`.
        smooth_beta: The slope at zero, in the smooth mode.
    """
    b1 = validation.decay_rate("b1", b1, each=True)
    b2 = validation.decay_rate("b2", b2, each=True)
    smooth_beta = validation.non_negative("smooth_beta", smooth_beta)
    if mode not in ("hard", "smooth", "refined"):
        raise ValueError(f"mode must be 'hard', 'smooth' or 'refined', not {brief(mode)}")

    def init(params: Tree) -> ScaleByLionState:
        return ScaleByLionState(0, numerics.init_moment(params, mu_dtype))

    def direction(x: Array) -> Array:
        if mode == "hard":
            return sign(x)
        xp = array_namespace(x)
        return xp.tanh(smooth_beta * x) if mode == "smooth" else xp.where(xp.abs(x) < 1, x, sign(x))

    def update(
        updates: Tree, state: ScaleByLionState, params: Tree = None
    ) -> tuple[Tree, ScaleByLionState]:
        blend = numerics.moving_average(state.mu, updates, b1)
        mu = tree.cast_like(numerics.moving_average(state.mu, updates, b2), state.mu)
        return tree.map(direction, blend), ScaleByLionState(state.count + 1, mu)

    return base.GradientTransformation(init, update)


@base.recorded
def lion(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.99,
    mu_dtype: Any = None,
    weight_decay: base.ScalarOrSchedule = 1e-3,
    mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """Lion: `u = -learning_rate * (scale_by_lion(g) + weight_decay * p)`.

    From Chen et al., 2023, "Symbolic discovery of optimization algorithms". The rate may be a
    schedule, and is usually a third to a tenth of Adam's. The other arguments are those of
    `scale_by_lion` and `add_decayed_weights`.
    """
    return combining.chain(
        scale_by_lion(b1, b2, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_learning_rate(learning_rate),
    )
