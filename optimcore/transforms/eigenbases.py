"""The covariance along one axis of an array, and bases that follow its eigenvectors.

Arrays may have leading axes, which make a stack. A basis has a vector in each column, by falling
eigenvalue. No function here raises on numbers that are not finite.
"""

import math

from optimcore.arrays.control import takes_stacks
from optimcore.arrays.namespace import Array, array_namespace, astype, device_of
from optimcore.transforms.matrices import finite_part
from optimcore.transforms.ranges import smallest_normal

# Rounding leaves an eigenvalue of 0 within this many epsilons of the largest one.
_ROUNDING = 8


@takes_stacks
def covariance(x: Array, axis: int, rank: int) -> Array:
    """Return the inner products of the slices along `axis`, which is one of the last `rank`."""
    xp, stack = array_namespace(x), x.ndim - rank
    length = x.shape[stack + axis]
    if axis == rank - 1:
        rows = xp.matrix_transpose(xp.reshape(x, (*x.shape[:stack], -1, length)))
    else:
        rows = xp.reshape(xp.moveaxis(x, stack + axis, stack), (*x.shape[:stack], length, -1))
    # NumPy sees that both operands are one array, and computes half of the product.
    return rows @ xp.matrix_transpose(rows)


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
def eigenbasis(factor: Array) -> Array:
    """Return the eigenvectors of a covariance.

    Any basis of its null space would do, and LAPACK's depends on rounding. This one diagonalizes a
    fixed matrix there, so a slice that has always been zero keeps an axis of its own.
    """
    xp, ramp = array_namespace(factor), _ramp(factor)
    values, vectors = xp.linalg.eigh(_normalized(factor))
    is_null = values <= _ROUNDING * _epsilon(factor) * values[..., -1:]
    null = vectors * astype(is_null, factor.dtype)[..., None, :]
    # The other vectors stay as they are, above the null space and in their order.
    kept = _identity(factor) * (astype(~is_null, factor.dtype) * (1 + ramp))[..., None, :]
    _, turn = xp.linalg.eigh(xp.matrix_transpose(null) @ (ramp[:, None] * null) + kept)
    return _signed(xp.flip(vectors @ turn, axis=-1))


@takes_stacks
def iterated(factor: Array, basis: Array) -> tuple[Array, Array]:
    """Return `basis` after one power iteration, and the old position of each of its vectors."""
    xp, epsilon = array_namespace(factor), _epsilon(factor)
    product = _normalized(factor) @ basis
    values = xp.sum(basis * product, axis=-2)
    noise = _ROUNDING * epsilon * xp.max(values, axis=-1, keepdims=True)
    order = xp.argsort(-xp.maximum(values, noise), axis=-1, stable=True)
    # A shift no larger than rounding keeps the vectors that the factor sends to 0.
    product = xp.take_along_axis(product + epsilon * basis, order[..., None, :], axis=-1)
    return _signed(xp.linalg.qr(product)[0]), order


@takes_stacks
def reordered(x: Array, axes: tuple[int, ...], *orders: Array) -> Array:
    """Return `x` with its slices along each of `axes` in the order that `iterated` gave."""
    xp = array_namespace(x)
    for axis, order in zip(axes, orders, strict=True):
        stack = order.ndim - 1
        shape = [n if i < stack or i == stack + axis else 1 for i, n in enumerate(x.shape)]
        x = xp.take_along_axis(x, xp.reshape(order, tuple(shape)), axis=stack + axis)
    return x


def _normalized(factor: Array) -> Array:
    xp, factor = array_namespace(factor), finite_part(factor)
    largest = xp.max(factor, axis=(-2, -1), keepdims=True)
    return factor / xp.maximum(largest, smallest_normal(factor))


def _signed(basis: Array) -> Array:
    """Choose the signs, on which libraries disagree, so that they all keep the same state."""
    xp = array_namespace(basis)
    is_negative = xp.sqrt(_ramp(basis))[None, :] @ basis < 0
    return basis * (1 - 2 * astype(is_negative, basis.dtype))


def _ramp(like: Array) -> Array:
    length: int = like.shape[-1]
    xp = array_namespace(like)
    return xp.arange(1, length + 1, dtype=like.dtype, device=device_of(like)) / length


def _identity(like: Array) -> Array:
    return array_namespace(like).eye(like.shape[-1], dtype=like.dtype, device=device_of(like))


def _epsilon(like: Array) -> float:
    return float(array_namespace(like).finfo(like.dtype).eps)
