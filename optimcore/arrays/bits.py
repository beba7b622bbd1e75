"""What a codec needs beyond the array API: a number's bits, bytes, and blocks of elements."""

import math
from typing import Any

from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array, Symbolic, astype, dtype_beside, required_library

BLOCK_SIZE = 128
"""A block is this many consecutive elements, in C order. An array's last may have fewer."""


def block_count(shape: tuple[int, ...]) -> int:
    """Return the number of blocks in an array of this shape."""
    return -(-math.prod(shape) // BLOCK_SIZE)


def bitcast(x: Array, dtype: str) -> Array:
    """Return the bits of float32 as int32, or the reverse."""
    if isinstance(x, Symbolic):
        return x.trace("bitcast", dtype)
    if not hasattr(x, "view"):
        raise TypeError(f"the bits of {place_of(x).library} arrays cannot be read")
    return x.view(dtype_beside(x, dtype))


def convert(x: Array, dtype: str) -> Array:
    """Convert int32 to uint8, or the reverse. Unlike `astype` on bytes, it fuses."""
    if isinstance(x, Symbolic):
        return x.trace("convert", dtype)
    return astype(x, dtype_beside(x, dtype))


def block_max(x: Array) -> Array:
    """Return the largest element of each block."""
    if isinstance(x, Symbolic):
        return x.trace("block_max")
    xp = required_library(x)
    flat: Any = xp.reshape(x, (-1,))
    if short := -flat.shape[0] % BLOCK_SIZE:
        flat = xp.concat([flat, xp.broadcast_to(flat[-1:], (short,))])
    return xp.max(xp.reshape(flat, (-1, BLOCK_SIZE)), axis=1)


def spread(by_block: Array, shape: tuple[int, ...]) -> Array:
    """Return an array of `shape` in which each element has its block's value."""
    if isinstance(by_block, Symbolic):
        return by_block.trace("spread", shape)
    xp = required_library(by_block)
    blocks = xp.broadcast_to(by_block[:, None], (by_block.shape[0], BLOCK_SIZE))
    return xp.reshape(xp.reshape(blocks, (-1,))[: math.prod(shape)], shape)
