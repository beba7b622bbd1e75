"""The Euclidean norm of a tree, without overflow on the way."""

import operator
from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from optimcore.arrays.autodiff import norm_from
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    Symbolic,
    array_namespace,
    astype,
    dtype_name,
    is_array,
    is_complex,
    is_number,
    library_of,
    widest_float,
)
from optimcore.tree.core import Tree, leaves
from optimcore.tree.groups import spans_groups

# These factors are powers of two, so they round nothing. Each brings the square of its dtype's
# largest number into range, and loses only terms that are negligible in a sum that overflowed.
_SHRINK = {"float32": 2.0**-90, "float64": 2.0**-600}

folding = ContextVar[Callable[..., Scalar | None] | None]("folding", default=None)
"""While one parameter is traced for its whole kind, what takes the place of `in_pairs`."""


@spans_groups
def global_norm(updates: Tree) -> Scalar:
    """Return the Euclidean norm of all the elements of a tree, as a 0-d array.

    It is float32 unless a leaf is wider. The squares do not overflow on the way.
    """
    names = {dtype_name(leaf.dtype) for leaf in leaves(updates) if not is_number(leaf)}
    norm = wide_norm(updates)
    if names & {"float64", "complex128"}:
        return norm
    with np.errstate(over="ignore"):
        return astype(norm, array_namespace(updates).float32)


@spans_groups
def wide_norm(tree: Tree) -> Scalar:
    """Return the norm of a tree, in the widest float that its library has.

    For finite leaves it is finite, unless the norm itself is beyond that float's range.
    """
    arrays = leaves(tree)
    xp = array_namespace(arrays)
    wide = next((widest_float(leaf) for leaf in arrays if is_array(leaf)), np.float64)
    shrink = _SHRINK[dtype_name(wide)]
    parts = [
        part
        for leaf in arrays
        for part in ((xp.real(leaf), xp.imag(leaf)) if is_complex(leaf) else (leaf,))
    ]

    # Sums from different libraries are added as Python floats. A fused step converts them itself.
    is_mixed = len({library_of(x) for x in parts if not isinstance(x, Symbolic)} - {None}) > 1

    def sum_of_squares(x: Array) -> Scalar:
        if is_number(x):
            return x * x
        total = array_namespace(x).sum(x * x)
        return float(total) if is_mixed else total

    def may_overflow(x: Array) -> bool:
        return is_number(x) or dtype_name(x.dtype) == "float64" or dtype_name(wide) == "float32"

    with np.errstate(over="ignore", under="ignore"):
        safe_sums = [sum_of_squares(astype(x, wide)) for x in parts if not may_overflow(x)]
        safe_total = in_pairs(operator.add, safe_sums, 0.0)
        at_risk = [astype(x, wide) for x in parts if may_overflow(x)]
        if not at_risk:
            return norm_from(safe_total)
        total = in_pairs(operator.add, [sum_of_squares(x) for x in at_risk], 0.0)
        shrunk = in_pairs(operator.add, [sum_of_squares(x * shrink) for x in at_risk], 0.0)
        overflowed = xp.isinf(total)
        if safe_sums:
            total, shrunk = total + safe_total, shrunk + safe_total * shrink * shrink
        # Select before taking the root: the root of an unselected 0 has a NaN derivative.
        root = norm_from(xp.where(overflowed, shrunk, total))
        return xp.where(overflowed, root * (1 / shrink), root)


def in_pairs(
    combine: Callable[[Scalar, Scalar], Scalar], terms: list[Scalar], empty: Scalar
) -> Scalar:
    """Combine in a balanced tree, which rounds less than a chain and keeps a graph shallow."""
    if (fold := folding.get()) and (folded := fold(combine, terms)) is not None:
        return folded
    while len(terms) > 1:
        unpaired = terms[-1:] if len(terms) % 2 else []
        terms = [combine(x, y) for x, y in zip(terms[::2], terms[1::2], strict=False)] + unpaired
    return terms[0] if terms else empty
