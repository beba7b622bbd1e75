"""The covariance along one axis of an array, and bases that follow its eigenvectors.

Arrays may have leading axes, which make a stack. A basis has a vector in each column, by falling
eigenvalue. No function here raises on numbers that are not finite.
"""

import math

from optimcore.arrays.control import takes_stacks
from optimcore.arrays.householder import orthonormalized
from optimcore.arrays.namespace import Array, array_namespace, astype, device_of
from optimcore.transforms.matrices import finite_part
from optimcore.transforms.numerics import init_statistic
from optimcore.transforms.ranges import smallest_normal

# Rounding leaves an eigenvalue of 0 within this many epsilons of the largest one.
_ROUNDING = 8


def identity(x: Array, axis: int) -> Array:
    """Return the basis that leaves an axis of `x` as it is, at least in float32."""
    dtype, length = init_statistic(x, (1,)).dtype, x.shape[axis]
    return array_namespace(x).eye(length, dtype=dtype, device=device_of(x))


@takes_stacks
def covariance(x: Array, axis: int, rank: int) -> Array:
    """Return the inner products of the slices along `axis`, which is one of the last `rank`."""
    return _gram(_slices(x, axis, rank))


@takes_stacks
def rotated(x: Array, axes: tuple[int, ...], back: bool, *bases: Array) -> Array:
    """Return the coordinates of `x` in a basis for each of `axes`, or with `back` undo that."""
    xp, shape = array_namespace(x), x.shape
    for axis, basis in zip(axes, bases, strict=True):
        stack, length = basis.shape[:-2], basis.shape[-1]
        after = math.prod(shape[len(stack) + axis + 1 :])
        if after == 1:
            matrix = xp.matrix_transpose(basis) if back else basis
            x = xp.reshape(x, (*stack, -1, length)) @ matrix
        else:
            matrix = basis if back else xp.matrix_transpose(basis)
            x = matrix[..., None, :, :] @ xp.reshape(x, (*stack, -1, length, after))
    return xp.reshape(x, shape)


@takes_stacks
def eigenbasis(x: Array, axis: int, rank: int) -> Array:
    """Return the eigenvectors of `covariance(x, axis, rank)`.

    Any basis of its null space would do, and LAPACK's depends on rounding. This one is completed
    from the other vectors, and in it a slice that is zero has an axis of its own.
    """
    xp, rows = array_namespace(x), _normalized(_slices(x, axis, rank))
    *stack, length, width = rows.shape
    # Of the two Gram matrices, the smaller has all the eigenvalues that are not 0.
    smaller = _gram(xp.matrix_transpose(rows) if length > width else rows)
    values, vectors = (xp.flip(part, axis=-1) for part in xp.linalg.eigh(smaller))
    vectors = rows @ vectors if length > width else vectors
    is_kept = values > _ROUNDING * _epsilon(x) * values[..., :1]
    is_used = xp.any(rows != 0, axis=-1)
    kept = vectors * astype(is_used[..., None] & is_kept[..., None, :], x.dtype)
    rest = xp.zeros((*stack, length, max(length - width, 0)), dtype=x.dtype, device=device_of(x))
    kept = xp.concat([_signed(kept), rest], axis=-1)
    # Reflections leave alone the rows of zeros that come last.
    order = xp.argsort(astype(~is_used, x.dtype), axis=-1, stable=True)
    basis = orthonormalized(reordered(kept, (0,), order))
    return _signed(reordered(basis, (0,), xp.argsort(order, axis=-1)))


def iterated(factor: Array, basis: Array) -> tuple[Array, Array]:
    """Return `basis` after one power iteration, and the old position of each of its vectors."""
    xp, epsilon = array_namespace(factor), _epsilon(factor)
    # The largest element of a covariance is on its diagonal.
    largest = xp.max(xp.linalg.diagonal(factor), axis=-1)[..., None, None]
    product = finite_part((factor @ basis) / xp.maximum(largest, smallest_normal(factor)))
    values = xp.sum(basis * product, axis=-2)
    noise = _ROUNDING * epsilon * xp.max(values, axis=-1, keepdims=True)
    order = xp.argsort(-xp.maximum(values, noise), axis=-1, stable=True)
    # A shift no larger than rounding keeps the vectors that the factor sends to 0.
    product = reordered(product + epsilon * basis, (1,), order)
    return _signed(orthonormalized(product)), order


@takes_stacks
def reordered(x: Array, axes: tuple[int, ...], *orders: Array) -> Array:
    """Return `x` with its slices along each of `axes` in one of `orders`."""
    xp = array_namespace(x)
    for axis, order in zip(axes, orders, strict=True):
        stack = order.ndim - 1
        if not stack:  # This is several times faster.
            x = xp.take(x, order, axis=axis)
            continue
        shape = [n if i < stack or i == stack + axis else 1 for i, n in enumerate(x.shape)]
        x = xp.take_along_axis(x, xp.reshape(order, tuple(shape)), axis=stack + axis)
    return x


def _slices(x: Array, axis: int, rank: int) -> Array:
    """Return a row for each slice along `axis`. That copies nothing for the first or the last."""
    xp, stack = array_namespace(x), x.shape[: x.ndim - rank]
    length = x.shape[len(stack) + axis]
    if axis == rank - 1:
        return xp.matrix_transpose(xp.reshape(x, (*stack, -1, length)))
    return xp.reshape(xp.moveaxis(x, len(stack) + axis, len(stack)), (*stack, length, -1))


def _gram(x: Array) -> Array:
    # NumPy sees that both operands are one array, and computes half of the product.
    return x @ array_namespace(x).matrix_transpose(x)


def _normalized(x: Array) -> Array:
    xp, x = array_namespace(x), finite_part(x)
    return x / xp.maximum(xp.max(xp.abs(x), axis=(-2, -1), keepdims=True), smallest_normal(x))


def _signed(basis: Array) -> Array:
    """Choose the signs, on which libraries disagree, so that they all keep the same state."""
    xp = array_namespace(basis)
    ramp = xp.arange(1, basis.shape[-2] + 1, dtype=basis.dtype, device=device_of(basis))
    is_negative = xp.sqrt(ramp)[None, :] @ basis < 0
    return basis * (1 - 2 * astype(is_negative, basis.dtype))


def _epsilon(like: Array) -> float:
    return float(array_namespace(like).finfo(like.dtype).eps)
