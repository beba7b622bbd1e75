"""The schedule-free interpolation: gradients are taken between an iterate and its average.

The base optimizer moves `z`, `x` is an average of `z`, and the parameters are
`p = b1 * x + (1 - b1) * z`. All here is in terms of `offset = z - p`. So `x` is never stored, and
a weight that has no reason to move gathers no rounding errors.
"""

from optimcore.arrays.namespace import Scalar
from optimcore.transforms import numerics
from optimcore.tree import Tree


def average(params: Tree, offset: Tree, b1: Scalar) -> Tree:
    """Return `x`, at least in float32."""
    return numerics.add_scaled(params, 1 - 1 / b1, offset)


def updates(step: Tree, offset: Tree, share: Scalar, last_b1: Scalar, b1: Scalar) -> Tree:
    """Return the change of `p` when `z` moves by `step`, and `x` by `share` of the way to it."""
    pull = (last_b1 - b1 + b1 * share) / last_b1
    return numerics.add_scaled(numerics.scaled(pull, offset), 1 - b1 + b1 * share, step)
