"""Arithmetic and state that rules share, in at least float32 even for 16-bit parameters."""

from typing import Any

import numpy as np

from optimcore import tree
from optimcore.arrays import meshes
from optimcore.arrays.memory import zeros_beside
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    Symbolic,
    array_namespace,
    astype,
    at_least_float32,
    device_of,
    dtype_beside,
    dtype_name,
    is_16_bit,
    is_complex,
    is_known_zero,
    is_number,
)
from optimcore.transforms import ranges
from optimcore.tree import Tree
from optimcore.tree.averages import abs_square as abs_square
from optimcore.tree.averages import bias_correction as bias_correction
from optimcore.tree.averages import is_integral
from optimcore.tree.averages import moving_average as moving_average
from optimcore.tree.averages import times as times
from optimcore.tree.groups import spans_groups
from optimcore.tree.moments import moments_like

_REAL_PART_DTYPES = {"complex64": "float32", "complex128": "float64"}


def shape_of(leaf: Array) -> tuple[int, ...]:
    """Return the shape of an array or of a number."""
    return () if is_number(leaf) else tuple(leaf.shape)


def float_dtype(name: str, dtype: Any) -> Any:
    """Check an argument that gives the dtype of some state, or is `None`."""
    if dtype is not None and not dtype_name(dtype).startswith(("float", "bfloat", "complex")):
        raise ValueError(
            f"{name} must be a floating dtype, such as float32, not {dtype_name(dtype)}, which "
            "would truncate the state"
        )
    return dtype


def init_zeros(params: Tree, dtype: Any = None) -> Tree:
    """Return zeros like `params`: in `dtype` if it is given, and otherwise at least float32."""
    float_dtype("the dtype given for a rule's state, as mu_dtype is,", dtype)

    def zeros(param: Array) -> Array:
        is_narrow = is_16_bit(param) or is_integral(param)
        return tree.zeros_like(param, "float32" if dtype is None and is_narrow else dtype)

    return tree.map(zeros, params)


def init_moment(params: Tree, dtype: Any = None) -> Tree:
    """As `init_zeros`, for state that `state_dtype` may code unless it has a `dtype` of its own."""
    return moments_like(params) if dtype is None else init_zeros(params, dtype)


def init_real(params: Tree, value: Scalar = 0.0) -> Tree:
    """Return `value` in the shapes of `params`: at least float32, and real for complex ones too."""

    def filled(param: Array) -> Array:
        dtype = _REAL_PART_DTYPES[dtype_name(param.dtype)] if is_complex(param) else None
        zeros = init_zeros(param, dtype)
        if is_known_zero(value):
            return zeros
        return value if is_number(zeros) else array_namespace(zeros).full_like(zeros, value)

    return tree.map(filled, params)


def init_magnitude(params: Tree, value: Scalar = 0.0) -> Tree:
    """As `init_real`, for a moment of squares or absolute values, which `state_dtype` may code."""
    return tree.map(lambda p: (init_real if is_complex(p) else moments_like)(p, value), params)


def init_statistic(
    param: Array, shape: tuple[int, ...] = (), over: tuple[int, ...] | None = None
) -> Array:
    """Return real zeros of `shape` beside `param`, at least in float32.

    If they stand for a reduction `over` some axes, JAX's keep the explicit sharding of the others.
    """
    if is_number(param):
        return 0.0
    if over is not None and meshes.is_sharded(param):
        return init_real(param).sum(over).reshape(shape)
    zeros = array_namespace(param).zeros(shape, dtype=param.dtype, device=device_of(param))
    return init_real(zeros)


def init_scalar(params: Tree, value: Scalar = 0.0, shape: tuple[int, ...] = ()) -> Array:
    """Return `value` beside `params`, as a real array: float32 unless an array is wider."""
    arrays = [leaf for leaf in tree.leaves(params) if not is_number(leaf)]
    if not arrays:
        return np.full(shape, value) if shape else value
    zeros = coordinate_zeros(arrays, shape)
    return zeros + astype(value, zeros.dtype)


def coordinate_zeros(params: Tree, shape: tuple[int, ...]) -> Array:
    """Return zeros beside `params`, in the dtype of their inner product."""
    leaves = [np.asarray(x) if type(x) is float else x for x in tree.leaves(params)]
    if not leaves:
        return np.zeros(shape)
    is_double = any(dtype_name(x.dtype) in ("float64", "complex128") for x in leaves)
    dtype = dtype_beside(leaves[0], "float64" if is_double else "float32")
    if isinstance(leaves[0], Symbolic):  # A wrapper is restarting the rule within a traced step.
        return array_namespace(leaves).zeros(shape, dtype=dtype)
    return zeros_beside(leaves[0], shape, dtype)


def stacked_zeros(params: Tree, rows: int) -> Tree:
    """Return room for `rows` vectors like `params`, along a new first axis."""

    def zeros(param: Array) -> Array:
        param = at_least_float32(np.asarray(param) if type(param) is float else param)
        return zeros_beside(param, (rows, *param.shape), param.dtype)

    return tree.map(zeros, params)


def scaled(factor: Scalar, x: Tree) -> Tree:
    """Return `factor * x`, in new arrays that are no wider because `factor` is."""
    return tree.map(lambda leaf: times(factor, leaf), x)


def add_scaled(x: Tree, factor: Scalar, y: Tree) -> Tree:
    """Return `x + factor * y`."""
    return tree.map(lambda a, b: at_least_float32(a) + times(factor, b), x, y)


def difference(first: Tree, second: Tree) -> Tree:
    """Return `first - second`, at least in float32."""
    return tree.map(lambda x, y: at_least_float32(x) - at_least_float32(y), first, second)


def copied(x: Tree) -> Tree:
    """Return a copy, at least in float32, that stays as it is if the caller refills `x`."""
    return scaled(1.0, x)


def moving_mean_square(average: Tree, latest: Tree, decay: Scalar) -> Tree:
    """Return `decay * average + (1 - decay) * |latest|**2`."""
    return moving_average(average, tree.map(abs_square, latest), decay)


def divide_by_root(numerator: Tree, square: Tree, eps: Scalar, eps_root: Scalar) -> Tree:
    """Return `numerator / (sqrt(square + eps_root) + eps)`."""
    xp = array_namespace(square)

    def divided(x: Array, v: Array) -> Array:
        if is_known_zero(eps) and not is_known_zero(eps_root):
            return at_least_float32(x) / xp.sqrt(v + ranges.nonzero(eps_root, v))
        root = xp.sqrt(v if is_known_zero(eps_root) else v + eps_root)
        return at_least_float32(x) / (root + ranges.nonzero_root(eps, v))

    return tree.map(divided, numerator, square)


def dot(x: Tree, y: Tree) -> Scalar:
    """Return the inner product of two trees. A complex number counts as two real ones."""
    xp = array_namespace(x, y)
    return _total(tree.map(lambda a, b: xp.sum(_real_product(a, b)), x, y))


@spans_groups
def _total(terms: Tree) -> Scalar:
    return sum(tree.leaves(terms), 0.0)


def pairwise_dot(x: Tree, y: Tree) -> Scalar:
    """Return `dot(x, y)`, but add the leaves' sums in pairs, which keeps a traced graph shallow."""
    return tree.sum(tree.map(_real_product, x, y))


def weighted_dot(weight: Scalar, x: Tree, y: Tree) -> Scalar:
    """Return `weight * pairwise_dot(x, y)`. Among groups, each term has its own group's weight."""
    return tree.sum(tree.map(lambda a, b: weight * pairwise_dot(a, b), x, y))


def _real_product(a: Array, b: Array) -> Array:
    if is_complex(a) or is_complex(b):
        xp = array_namespace(a, b)
        return xp.real(xp.conj(a) * b)
    return at_least_float32(a) * at_least_float32(b)


def ratio(numerator: Scalar, denominator: Scalar, negligible: float = 0.0) -> Scalar:
    """Return the quotient, or 0 where the denominator is at most `negligible`. NaN stays NaN."""
    xp = array_namespace(numerator, denominator)
    vanishes = denominator <= negligible
    return xp.where(vanishes, 0.0, numerator / xp.where(vanishes, 1.0, denominator))
