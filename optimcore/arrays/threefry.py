"""Threefry-2x32-20, a keyed bijection of two 32-bit words, as array code.

From Salmon et al., 2011, "Parallel random numbers: as easy as 1, 2, 3". The words are int32, since
PyTorch has no arithmetic on uint32; the bits are the same.
"""

from optimcore.arrays.namespace import Array, Scalar

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(key: tuple[Scalar, Scalar], counter: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return two arrays of random words. The counter's first word must be an array."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    x = counter[0] + keys[0]
    # Two numbers must not be added to each other, as Python's integers do not wrap.
    y = (x & 0) + counter[1] + keys[1]
    for injection in range(1, 6):
        for distance in _ROTATIONS[(injection - 1) % 2]:
            x = x + y
            y = _rotated(y, distance) ^ x
        x = x + keys[injection % 3]
        y = y + keys[(injection + 1) % 3] + injection
    return x, y


def _rotated(word: Array, distance: int) -> Array:
    # The mask clears the copies of the sign that `>>` brings in.
    return (word << distance) | ((word >> 32 - distance) & (1 << distance) - 1)
