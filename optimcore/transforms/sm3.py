"""SM3: Adagrad, with a bound on the sums of squares that takes one vector for each axis."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, array_namespace
from optimcore.transforms import base, numerics, ranges
from optimcore.transforms.combining import chain
from optimcore.transforms.complex import require_real
from optimcore.transforms.scaling import scale_by_learning_rate
from optimcore.tree import Tree


class ScaleBySM3State(NamedTuple):
    """For each array a list of accumulators, one for each axis; and the average of the updates."""

    mu: Tree
    nu: Tree


@base.recorded
def scale_by_sm3(
    b1: float = 0.9, b2: float = 1.0, eps: float = 1e-8
) -> base.GradientTransformation:
    """Scale by an upper bound on each element's sum of squares.

    For a matrix:

    ```
    s[i, j] = min(row[i], column[j]) + g[i, j]**2
    row[i] = max(s[i, :])
    column[j] = max(s[:, j])
    u = m = b1 * m + (1 - b1) * g / sqrt(s + eps)
    ```

    From Anil et al., 2019, "Memory-efficient adaptive optimization".

    Args:
        b1: The decay of `m`.
        b2: Below 1, `s` is a moving average with this decay rather than a sum.
        eps: Added under the root.
    """
    b1 = validation.decay_rate("b1", b1)
    b2 = validation.fraction("b2", b2)
    eps = validation.non_negative("eps", eps)

    def accumulators(param: Array) -> list[Array]:
        axes = range(len(numerics.shape_of(param)))
        return [
            numerics.init_statistic(param, (param.shape[i],), over=(*axes[:i], *axes[i + 1 :]))
            for i in axes
        ] or [numerics.init_statistic(param)]

    def init(params: Tree) -> ScaleBySM3State:
        require_real(params, "scale_by_sm3")
        return ScaleBySM3State(tree.map(accumulators, params), numerics.init_moment(params))

    def update(
        updates: Tree, state: ScaleBySM3State, params: Tree = None
    ) -> tuple[Tree, ScaleBySM3State]:
        xp = array_namespace(updates)
        weight = xp.where(b2 == 1, 1.0, 1 - b2)

        def accumulated(g: Array, vectors: list[Array]) -> Array:
            latest = numerics.times(weight, numerics.abs_square(g))
            return ranges.capped(numerics.times(b2, _bound(vectors)) + latest, vectors[0])

        def scaled(g: Array, s: Array) -> Array:
            return xp.where(s == 0, 0.0, g / xp.sqrt(xp.where(s == 0, 1.0, s + eps)))

        updates = ranges.bounded(updates, state.nu)
        sums = tree.map(accumulated, updates, state.mu)
        mu = tree.map(_maxima, sums, state.mu)
        nu = numerics.moving_average(state.nu, tree.map(scaled, updates, sums), b1)
        return nu, tree.cast_like(ScaleBySM3State(mu, nu), state)

    return base.GradientTransformation(init, update)


def _bound(vectors: list[Array]) -> Array:
    """Return, for each element, the least of the accumulators that cover it."""
    xp = array_namespace(vectors)
    bound = vectors[0]
    for vector in vectors[1:]:
        bound = xp.minimum(xp.expand_dims(bound, axis=-1), vector)
    return bound


def _maxima(sums: Array, vectors: list[Array]) -> list[Array]:
    """Return the new accumulators: for each axis, the maximum over the others."""
    shape = numerics.shape_of(sums)
    if len(shape) < 2:
        return [sums]
    if 0 in shape:
        return vectors
    xp, axes = array_namespace(sums), range(len(shape))
    return [xp.max(sums, axis=tuple(other for other in axes if other != axis)) for axis in axes]


@base.recorded
def sm3(
    learning_rate: base.ScalarOrSchedule, momentum: float = 0.9, eps: float = 1e-8
) -> base.GradientTransformationExtraArgs:
    """SM3: `u = -learning_rate * scale_by_sm3(g)`, with about half of Adam's state.

    From Anil et al., 2019, "Memory-efficient adaptive optimization".

    Args:
        learning_rate: A number or a schedule.
        momentum: The decay of the average of the scaled gradients.
        eps: Added under the root.
    """
    momentum = validation.decay_rate("momentum", momentum)
    return chain(scale_by_sm3(momentum, eps=eps), scale_by_learning_rate(learning_rate))
