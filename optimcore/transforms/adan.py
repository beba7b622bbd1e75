"""Adan: momentum in the gradient and in its change."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.transforms.base import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    ScalarOrSchedule,
)
from optimcore.transforms.combining import chain
from optimcore.transforms.masking import MaskOrFn
from optimcore.transforms.numerics import (
    bias_correction,
    copied,
    divide_by_root,
    init_magnitude,
    init_moment,
    moving_average,
    moving_mean_square,
    times,
)
from optimcore.transforms.recipes import recorded
from optimcore.transforms.scaling import scale_by_learning_rate
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class ScaleByAdanState(NamedTuple):
    """Adan's three moving averages, the last gradient, and the number of updates."""

    m: Tree
    v: Tree
    n: Tree
    g: Tree
    t: Scalar


@recorded
def scale_by_adan(
    b1: float = 0.98,
    b2: float = 0.92,
    b3: float = 0.99,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    *,
    change_weight: float | None = None,
) -> GradientTransformation:
    """Scale as Adam does, with the gradient extrapolated along its change `d`, which starts at 0.

    ```
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * d
    n = b3 * n + (1 - b3) * |g + w * d|**2
    u = (m / (1 - b1**t) + w * v / (1 - b2**t)) / (sqrt(n / (1 - b3**t) + eps_root) + eps)
    ```

    From Xie et al., 2022, "Adan: adaptive Nesterov momentum algorithm for faster optimizing deep
    models".

    Args:
        b1: The decay of `m`.
        b2: The decay of `v`.
        b3: The decay of `n`.
        eps: Added to the root.
        eps_root: Added under the root.
        change_weight: `w`. By default it is `1 - b2`, as in optax. The class `Adan` uses `b2`.
    """
    b1 = validation.decay_rate("b1", b1)
    b2 = validation.decay_rate("b2", b2)
    b3 = validation.decay_rate("b3", b3)
    eps = validation.non_negative("eps", eps)
    eps_root = validation.non_negative("eps_root", eps_root)
    w = 1 - b2 if change_weight is None else validation.non_negative("change_weight", change_weight)

    def init(params: Tree) -> ScaleByAdanState:
        m, v, g = (init_moment(params) for _ in range(3))
        return ScaleByAdanState(m, v, init_magnitude(params), g, 0)

    def extrapolated(values: Tree, changes: Tree) -> Tree:
        return tree.map(lambda x, d: x + times(w, d), values, changes)

    def update(
        updates: Tree, state: ScaleByAdanState, params: Tree = None
    ) -> tuple[Tree, ScaleByAdanState]:
        t = state.t + 1
        started = array_namespace(t).where(t == 1, 0.0, 1.0)
        change = tree.map(lambda g, last: times(started, g - last), updates, state.g)
        m = moving_average(state.m, updates, b1)
        v = moving_average(state.v, change, b2)
        n = moving_mean_square(state.n, extrapolated(updates, change), b3)
        numerator = extrapolated(bias_correction(m, b1, t), bias_correction(v, b2, t))
        step = divide_by_root(numerator, bias_correction(n, b3, t), eps, eps_root)
        m, v, n = tree.cast_like((m, v, n), (state.m, state.v, state.n))
        return step, ScaleByAdanState(m, v, n, tree.cast_like(copied(updates), state.g), t)

    return GradientTransformation(init, update)


@recorded
def adan(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.98,
    b2: float = 0.92,
    b3: float = 0.99,
    eps: float = 1e-8,
    eps_root: float = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> GradientTransformationExtraArgs:
    """Adan: `u = -learning_rate * (scale_by_adan(g) + weight_decay * p)`.

    From Xie et al., 2022, "Adan: adaptive Nesterov momentum algorithm for faster optimizing deep
    models". The rate may be a schedule. The other arguments are those of `scale_by_adan` and
    `add_decayed_weights`.
    """
    return chain(
        scale_by_adan(b1, b2, b3, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
