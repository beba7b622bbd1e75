"""Training in 16 bits: the rounding residual of a parameter, and the dynamic loss scale."""

import math
from typing import Any

from optimcore.arrays import namespace
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array, Scalar, array_namespace, at_least_float32, is_16_bit
from optimcore.optimizers.state import codes

FIRST_SCALE = 2.0**15
_CLEAN_STEPS_TO_DOUBLE = 2000
_SCALE_LIMIT = 2.0**100
"""A scale that reached infinity could never come back."""
_LEAST_SCALE = 1.0
"""Gradients that overflow unscaled are bad batches. A lower scale would round good ones to 0."""


def init_residual(array: Array) -> Array:
    """Return room for what rounding takes from a 16-bit parameter; others have none."""
    place = place_of(array)
    return place.zeros(array.shape, place.xp.float32) if is_16_bit(array) else None


def master_dtype(array: Array) -> Any:
    """Return the dtype that a parameter's step is computed in."""
    return array_namespace(array).float32 if is_16_bit(array) else array.dtype


def master_form(array: Array) -> Array:
    """Return an array like a parameter's master, with no memory behind it and no values."""
    place = place_of(array)
    if not is_16_bit(array) or place.library == "jax":  # State takes its sharding from the array.
        return at_least_float32(array)
    return place.xp.broadcast_to(place.copy(math.nan, place.xp.float32), array.shape)


def master(array: Array, residual: Array) -> Array:
    """Return a parameter in full precision. Unlike a master copy, this follows the user's edits."""
    if array is None:
        return None
    rounded = at_least_float32(array)
    if residual is None:
        return rounded
    exact = rounded + residual
    # A residual that would round to another weight, or is NaN, was left by an earlier one.
    belongs = at_least_float32(namespace.astype(exact, array.dtype)) == rounded
    return array_namespace(exact).where(belongs, exact, rounded)


def round_stochastically(exact: Array, array: Array, steps: Scalar) -> Array:
    """Return the next value of a parameter, which keeps no residual."""
    if not is_16_bit(array):
        return exact
    return codes.round_stochastically(exact, array.dtype, codes.dither(array, steps, 0))


def after_clean_step(scale: Scalar, clean_steps: Scalar) -> tuple[Scalar, Scalar]:
    """Return the next loss scale, and the clean steps since it last changed."""
    xp = array_namespace(scale, clean_steps)
    doubles = clean_steps + 1 >= _CLEAN_STEPS_TO_DOUBLE
    scale = xp.maximum(scale, _LEAST_SCALE)  # A loaded one may be lower.
    grown = xp.minimum(2 * scale, _SCALE_LIMIT)
    return xp.where(doubles, grown, scale), xp.where(doubles, 0, clean_steps + 1)


def after_skip(scale: Scalar) -> Scalar:
    """Return the loss scale after an overflow."""
    return array_namespace(scale).maximum(scale / 2, _LEAST_SCALE)
