"""Adan: momentum in the gradient and in its change."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.transforms import base, combining, masking, numerics, ranges, scaling
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class ScaleByAdanState(NamedTuple):
    """Adan's three moving averages, the last gradient, and the number of updates."""

    m: Tree
    v: Tree
    n: Tree
    g: Tree
    t: Scalar


@base.recorded
def scale_by_adan(
    b1: float = 0.98,
    b2: float = 0.92,
    b3: float = 0.99,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    *,
    change_weight: float | None = None,
) -> base.GradientTransformation:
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
    b1 = validation.decay_rate("b1", b1, each=True)
    b2 = validation.decay_rate("b2", b2, each=True)
    b3 = validation.decay_rate("b3", b3, each=True)
    eps = validation.non_negative("eps", eps)
    eps_root = validation.non_negative("eps_root", eps_root)
    if change_weight is not None:
        change_weight = validation.non_negative("change_weight", change_weight, each=True)

    def init(params: Tree) -> ScaleByAdanState:
        m, v, g = (numerics.init_moment(params) for _ in range(3))
        return ScaleByAdanState(m, v, numerics.init_magnitude(params), g, 0)

    def extrapolated(values: Tree, changes: Tree) -> Tree:
        w = 1 - b2 if change_weight is None else change_weight
        return tree.map(lambda x, d: x + numerics.times(w, d), values, changes)

    def update(
        updates: Tree, state: ScaleByAdanState, params: Tree = None
    ) -> tuple[Tree, ScaleByAdanState]:
        updates = ranges.bounded(updates, state.n)
        t = state.t + 1
        started = array_namespace(t).where(t == 1, 0.0, 1.0)
        change = tree.map(lambda g, last: numerics.times(started, g - last), updates, state.g)
        m = numerics.moving_average(state.m, updates, b1)
        v = numerics.moving_average(state.v, change, b2)
        n = numerics.moving_mean_square(state.n, extrapolated(updates, change), b3)
        numerator = extrapolated(
            numerics.bias_correction(m, b1, t), numerics.bias_correction(v, b2, t)
        )
        step = numerics.divide_by_root(numerator, numerics.bias_correction(n, b3, t), eps, eps_root)
        m, v, n = tree.cast_like((m, v, n), (state.m, state.v, state.n))
        return step, ScaleByAdanState(m, v, n, tree.cast_like(numerics.copied(updates), state.g), t)

    return base.GradientTransformation(init, update)


@base.recorded
def adan(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.98,
    b2: float = 0.92,
    b3: float = 0.99,
    eps: float = 1e-8,
    eps_root: float = 1e-8,
    weight_decay: base.ScalarOrSchedule = 0.0,
    mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """Adan: `u = -learning_rate * (scale_by_adan(g) + weight_decay * p)`.

    From Xie et al., 2022, "Adan: adaptive Nesterov momentum algorithm for faster optimizing deep
    models". The rate may be a schedule. The other arguments are those of `scale_by_adan` and
    `add_decayed_weights`.
    """
    return combining.chain(
        scale_by_adan(b1, b2, b3, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_learning_rate(learning_rate),
    )
