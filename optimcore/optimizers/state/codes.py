"""Moments in 8 or 16 bits, and stochastic rounding. It is array code, and so fuses with any rule.

An 8-bit code is a small float: the top bits of a float32, three of them mantissa, counted down from
the largest magnitude in its block. A block without negative elements spans 32 octaves, and in it a
positive value never becomes 0, which would blow up a step that divides by it. Any other block
spends one bit on the sign, and spans 16.
"""

from typing import Any, NamedTuple

from optimcore.arrays import bits
from optimcore.arrays.memory import place_of, to_numpy
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    array_namespace,
    astype,
    dtype_beside,
    dtype_name,
    flat_index,
)

DTYPES = ("bfloat16", "int8")

_DROPPED = 20
"""The bits of a float32 that an 8-bit code leaves out."""
_SIGN, _MAGNITUDE, _NAN = -(2**31), 0x7FFFFFFF, 0x7FC00000
_LEAST_NORMAL_FLOAT16 = 2.0**-14

_IRRATIONALS = ((5**0.5 - 1) / 2, (13**0.5 - 1) / 2, *(n**0.5 for n in (2, 3, 6, 10, 7, 11)))
_STRIDES = [(int(x % 1 * 2**32) | 1) - 2**32 * (x % 1 >= 0.5) for x in _IRRATIONALS]
"""Their fractions, as int32. No small multiple of one is near a whole number, or near another."""


class Coded(NamedTuple):
    """A moment as it is stored.

    Attributes:
        codes: bfloat16, or uint8, in the moment's shape.
        scales: For uint8, an int32 for each block: the top bits of the float that code 0 would be
            if it were not 0, inverted if the block's codes have signs.
    """

    codes: Array
    scales: Array = None


def dither(like: Array, steps: Scalar, slot: int) -> Array:
    """Return int32 whose top bits are uniform along an array, and from step to step.

    A Weyl sequence costs one product, and spreads more evenly than random numbers do, so that an
    element's rounding errors cancel within a few steps. Slot 0 is the weights'.
    """
    return (flat_index(like) + (steps & _MAGNITUDE)) * _STRIDES[slot % len(_STRIDES)]


def round_stochastically(x: Array, dtype: Any, noise: Array) -> Array:
    """Round float32 to a 16-bit dtype, up or down, so that the mean over `noise` is `x`."""
    xp = array_namespace(x)

    def truncated(x: Array, dropped: int) -> Array:
        raw = bits.bitcast(x, "int32")
        raised = raw + ((noise >> (32 - dropped)) & ((1 << dropped) - 1))
        # A carry could turn a NaN's bits into a number's.
        return bits.bitcast(xp.where(x == x, raised, _NAN) & -(1 << dropped), "float32")

    if dtype_name(dtype) == "bfloat16":
        return astype(truncated(x, 16), dtype)
    # Subnormal numbers have the spacing of the least normal octave, so they are rounded there.
    shift = xp.where(abs(x) < _LEAST_NORMAL_FLOAT16, xp.sign(x) * _LEAST_NORMAL_FLOAT16, 0.0)
    return astype(truncated(x + shift, 13) - shift, dtype)


def encode(x: Array, dtype: str, noise: Array) -> Coded:
    """Code a real array, rounding by `noise`. What was decoded keeps its values for any noise."""
    xp = array_namespace(x)
    x = astype(x, xp.float32)
    if dtype == "bfloat16":
        return Coded(round_stochastically(x, dtype_beside(x, dtype), noise))
    raw = bits.bitcast(x, "int32")
    magnitude = raw & _MAGNITUDE
    # With the sign flipped, only what is below 0 is above it, and -0 is not. All ones, or 0.
    signed = -xp.maximum(bits.block_max(raw ^ _SIGN), 0) >> 31
    top = ((bits.block_max(magnitude) - 1) >> _DROPPED) + 1
    base = xp.maximum(top - 255 + (signed & 128), 0)

    by_block = (base << _DROPPED) - (1 << _DROPPED - 1), signed + 1, signed & 128
    offset, least, sign = (bits.spread(x, raw.shape) for x in by_block)
    level = (magnitude - offset + (noise >> (32 - _DROPPED))) >> _DROPPED
    codes = xp.maximum(level, xp.minimum(magnitude, least)) | ((raw >> 24) & sign)
    # The largest NaN rounds up into the sign bit, unless its block is read one code lower.
    return Coded(bits.convert(codes, "uint8"), (base - (top >> 31 - _DROPPED)) ^ signed)


def decode(coded: Coded) -> Array:
    """Return a moment in float32."""
    xp, shape = array_namespace(coded.codes), coded.codes.shape
    if coded.scales is None:
        return astype(coded.codes, xp.float32)
    signed = coded.scales >> 31
    # The code goes to the exponent's place, and a copy of its top bit to the sign's.
    placed = (bits.convert(coded.codes, "int32") << 24) >> (24 - _DROPPED)
    placed = placed & bits.spread((signed & (_SIGN | 128 << _DROPPED)) ^ (255 << _DROPPED), shape)
    raw = placed + bits.spread((coded.scales ^ signed) << _DROPPED, shape)
    return bits.bitcast(xp.where(placed << 1 == 0, 0, raw), "float32")


def largest(scales: Array) -> Array:
    """Return the largest magnitude that each block can hold. It is finite if they all are."""
    signed = scales >> 31
    return bits.bitcast(((scales ^ signed) + 255 - (signed & 128)) << _DROPPED, "float32")


def dtype_of(coded: Coded) -> str:
    """Return the `state_dtype` that made it."""
    return "bfloat16" if coded.scales is None else "int8"


def nearest(x: Array, dtype: str) -> Coded:
    """Code an array outside a step, with each element rounded to its nearest code."""
    place = place_of(x)
    return encode(x, dtype, place.copy([_SIGN if dtype == "bfloat16" else 0], place.xp.int32))


def constant(x: Array, dtype: str) -> Coded:
    """Code an array whose elements are all equal, without a temporary of its size."""
    place, shape = place_of(x), tuple(x.shape)
    first = nearest(place.xp.reshape(x[(0,) * len(shape)], (1,)), dtype)

    def filled(one: Array, shape: tuple[int, ...]) -> Array:
        if one is None:
            return None
        if not to_numpy(one).any():
            return place.zeros(shape, one.dtype)
        return place.xp.broadcast_to(one[0], shape)

    return Coded(filled(first.codes, shape), filled(first.scales, (bits.block_count(shape),)))
