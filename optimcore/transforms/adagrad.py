"""Adagrad."""

from typing import NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, array_namespace
from optimcore.transforms import base, combining, numerics, ranges, scaling
from optimcore.tree import Tree


class ScaleByRssState(NamedTuple):
    """The sum of the squares of the updates."""

    sum_of_squares: Tree


@base.recorded
def scale_by_rss(
    initial_accumulator_value: float = 0.1, eps: float = 1e-7, *, eps_in_sqrt: bool = True
) -> base.GradientTransformation:
    """Divide by the root of the sum of all squares so far: `s += |g|**2`, `u = g / sqrt(s + eps)`.

    From Duchi et al., 2011, "Adaptive subgradient methods for online learning and stochastic
    optimization".

    Args:
        initial_accumulator_value: The first `s`.
        eps: Keeps the denominator above zero. Even without it, a zero gradient gives zero.
        eps_in_sqrt: If false, the denominator is `sqrt(s) + eps`, as in PyTorch.
    """
    initial = validation.non_negative("initial_accumulator_value", initial_accumulator_value)
    eps = validation.non_negative("eps", eps)

    def init(params: Tree) -> ScaleByRssState:
        return ScaleByRssState(numerics.init_magnitude(params, initial))

    def update(
        updates: Tree, state: ScaleByRssState, params: Tree = None
    ) -> tuple[Tree, ScaleByRssState]:
        xp = array_namespace(updates)

        def divided(g: Array, s: Array) -> Array:
            root = xp.sqrt(s + eps) if eps_in_sqrt else xp.sqrt(s) + eps
            return g / xp.where(root == 0, 1.0, root)

        sums = state.sum_of_squares
        updates = ranges.bounded(updates, sums)
        total = tree.map(lambda s, g: ranges.capped(s + numerics.abs_square(g), s), sums, updates)
        updates = tree.map(divided, updates, total)
        return updates, ScaleByRssState(tree.cast_like(total, sums))

    return base.GradientTransformation(init, update)


@base.recorded
def adagrad(
    learning_rate: base.ScalarOrSchedule, initial_accumulator_value: float = 0.1, eps: float = 1e-7
) -> base.GradientTransformationExtraArgs:
    """Adagrad: `u = -learning_rate * scale_by_rss(g)`.

    From Duchi et al., 2011, "Adaptive subgradient methods for online learning and stochastic
    optimization". The rate may be a schedule. The other arguments are those of `scale_by_rss`.
    """
    return combining.chain(
        scale_by_rss(initial_accumulator_value, eps), scaling.scale_by_learning_rate(learning_rate)
    )
