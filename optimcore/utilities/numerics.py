"""Counts that do not wrap round, and norms that can be divided by and differentiated."""

import math
from collections.abc import Callable

from optimcore.arrays import namespace
from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype
from optimcore.tree.averages import abs_square


def safe_increment(count: Scalar) -> Scalar:
    """Return `count + 1`. An array stops at the largest value of its dtype."""
    if namespace.is_number(count):
        return count + 1
    name = namespace.dtype_name(count.dtype)
    if name.startswith(("float", "bfloat")):
        return astype(count + 1, count.dtype)
    if not name.startswith(("int", "uint")):
        raise ValueError(f"count must be an integer or a float, not {name}")
    xp = array_namespace(count)
    # JAX would read a Python integer as int32, which the largest uint32 overflows.
    return count + astype(count != xp.full_like(count, xp.iinfo(count.dtype).max), count.dtype)


safe_int32_increment = safe_increment


def safe_norm(
    x: Array,
    min_norm: Scalar,
    ord: float | str | None = None,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
) -> Array:
    """Return `max(norm(x), min_norm)`, whose derivative at `x = 0` is 0 rather than NaN.

    Args:
        x: An array.
        min_norm: The least result.
        ord: The order, as for `numpy.linalg.norm`.
        axis: One axis for norms of vectors, two for norms of matrices, or `None` for all.
        keepdims: Whether those axes stay, with length 1.
    """
    xp = array_namespace(x)
    axes = (axis,) if isinstance(axis, int) else tuple(range(x.ndim) if axis is None else axis)

    def norm(x: Array) -> Array:
        if namespace.is_complex(x):
            return norm_as_given(x)
        # The squares of float32 numbers overflow long before their norm does.
        return astype(norm_as_given(astype(x, namespace.widest_float(x))), x.dtype)

    def norm_as_given(x: Array) -> Array:
        if ord is None or len(axes) == 1:
            order = 2 if ord is None else ord
            return xp.linalg.vector_norm(x, axis=axis, keepdims=True, ord=order)
        if len(axes) != 2:
            raise ValueError(f"a norm of order {ord!r} spans one or two axes, not {len(axes)}")
        norms = xp.linalg.matrix_norm(xp.moveaxis(x, axes, (-2, -1)), keepdims=True, ord=ord)
        return xp.moveaxis(norms, (-2, -1), axes)

    result = _no_less_than(min_norm, norm, x)
    return result if keepdims or not axes else xp.squeeze(result, axis=axes)


def safe_root_mean_squares(x: Array, min_rms: Scalar) -> Scalar:
    """Return `max(sqrt(mean(|x|**2)), min_rms)`, whose derivative at `x = 0` is 0 rather than NaN.

    Args:
        x: An array. If it is empty, the result is `min_rms`.
        min_rms: The least result.
    """
    xp = array_namespace(x)
    size = max(math.prod(x.shape), 1)
    return _no_less_than(min_rms, lambda x: xp.sqrt(xp.sum(abs_square(x)) / size), x)


def _no_less_than(least: Scalar, measure: Callable[[Array], Array], x: Array) -> Array:
    xp = array_namespace(x)
    x = namespace.at_least_float32(x)
    small = measure(x) <= least
    # A root has no derivative at 0, and the side that `where` drops is differentiated too.
    measured = measure(xp.where(small, xp.ones_like(x), x))
    return xp.where(small, astype(least, measured.dtype), measured)
