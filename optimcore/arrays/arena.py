"""Cut an optimizer's NumPy state from a few large blocks.

A large block costs nothing until it is touched, gets huge pages, and lets each array start on a
cache line. Thousands of separate arrays have none of that.
"""

import contextlib
import contextvars
import math
from typing import Any

import numpy as np

from optimcore.arrays.context import setting

_LINE = 64

current: contextvars.ContextVar["Arena | None"] = contextvars.ContextVar("arena", default=None)


class Arena:
    """Hands out zeros, from blocks that each have room for one copy of `arrays`.

    If that copy is `widened`, it is in float32 at least. What is larger gets a block of its own.
    """

    def __init__(self, arrays: list[Any], widened: bool = True) -> None:
        least = 4 if widened else 1
        sizes = [x.size * max(x.itemsize, least) for x in arrays if isinstance(x, np.ndarray)]
        self._block_size = sum(sizes) + _LINE * len(sizes)
        self._block = np.zeros(0, np.uint8)
        self._used = 0
        self._unclaimed: dict[int, np.ndarray[Any, Any]] = {}

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray[Any, Any]:
        """Return new zeros."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        block, start = self._block, self._used
        if start + size > len(block):
            block = np.zeros(max(size, self._block_size) + _LINE, np.uint8)
            start = -block.__array_interface__["data"][0] % _LINE
        array: np.ndarray[Any, Any] = np.ndarray(shape, dtype, block, start)
        if size <= self._block_size or block is self._block:
            self._block, self._used = block, start + size + -size % _LINE
        self._unclaimed[id(array)] = array
        return array

    def claim(self, array: Any) -> bool:
        """Whether `array` came from here. Each array can be claimed once, so no two slots share."""
        return self._unclaimed.pop(id(array), None) is not None and array.flags.writeable

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """Have `Place.zeros` take NumPy arrays from here."""
        return setting(current, self)
