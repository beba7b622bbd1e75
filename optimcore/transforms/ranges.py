"""Keep squares, their sums and epsilons within the range of their dtype.

An infinite second moment would stop its weight for good, and an epsilon that rounds to 0 gives NaN
at a zero gradient. Nothing here changes a number that is far from the ends of the range.
"""

import math

from optimcore.arrays.namespace import (
    Array,
    Scalar,
    array_namespace,
    dtype_name,
    is_complex,
    is_number,
)
from optimcore.tree import Tree
from optimcore.tree.averages import as_float
from optimcore.tree.core import map_present

# A gradient's square stays 64 times under the cap, for rules that square a sum of a few gradients.
_HEADROOM = 8


def smallest_normal(*arrays: Array) -> float:
    """Return the least number that none of these dtypes flushes to 0. 16 bits count as 32."""
    names = {dtype_name(x.dtype) for x in arrays if not is_number(x)}
    return 2.0**-1022 if names <= {"float64", "complex128"} else 2.0**-126


def bounded(grads: Tree, moments: Tree, summed: bool = False) -> Tree:
    """Limit gradients to what can be squared into `moments`: 2**60 in float32.

    A rule gives the result to all its moments, so that their ratio stays an ordinary step. With
    `summed`, the sum of each array's squares fits too. NaN stays NaN, and an infinity becomes one.
    """

    def limited(g: Array, moment: Array) -> Array:
        g, xp = as_float(g), array_namespace(g)
        terms = max(math.prod(g.shape), 1) if summed and not is_number(g) else 1
        limit = (smallest_normal(g, moment) * terms) ** -0.5 / _HEADROOM
        if is_complex(g):
            return g * (limit / xp.maximum(abs(g), limit))
        return xp.minimum(limit, xp.maximum(-limit, g)) + 0 * g

    return map_present(limited, grads, moments)


def capped(total: Array, stored: Array) -> Array:
    """Stop a running sum of squares short of what overflows the dtype of `stored`."""
    return array_namespace(total).minimum(1 / smallest_normal(total, stored), total)


def nonzero(eps: Scalar, beside: Array) -> Scalar:
    """Return `eps`, raised if the dtype of `beside` would take it for 0."""
    return array_namespace(eps).maximum(eps, smallest_normal(beside))


def nonzero_root(eps: Scalar, square: Array) -> Scalar:
    """Return an `eps` for the root of `square`, no less than the root of a square that vanishes."""
    return array_namespace(eps).maximum(eps, math.sqrt(smallest_normal(square)))
