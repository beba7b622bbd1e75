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
    """Hands out zeros, from blocks that each have room for one copy of `arrays`."""

    def __init__(self, arrays: list[Any]) -> None:
        sizes = [x.size * max(x.itemsize, 4) for x in arrays if isinstance(x, np.ndarray)]
        self._block_size = sum(sizes) + _LINE * len(sizes)
        self._block = np.zeros(0, np.uint8)
        self._used = 0
        self._unclaimed: dict[int, np.ndarray[Any, Any]] = {}

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray[Any, Any]:
        """Return new zeros."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._used + size > len(self._block):
            self._block = np.zeros(max(size, self._block_size) + _LINE, np.uint8)
            self._used = -self._block.__array_interface__["data"][0] % _LINE
        array: np.ndarray[Any, Any] = np.ndarray(shape, dtype, self._block, self._used)
        self._used += size + -size % _LINE
        self._unclaimed[id(array)] = array
        return array

    def claim(self, array: Any) -> bool:
        """Whether `array` came from here. Each array can be claimed once, so no two slots share."""
        return self._unclaimed.pop(id(array), None) is not None and array.flags.writeable

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """Have `Place.zeros` take NumPy arrays from here."""
        return setting(current, self)
