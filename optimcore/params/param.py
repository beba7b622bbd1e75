"""`Param`: a parameter for people who have no framework."""

import sys
from typing import Any

import numpy as np

from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array, is_array
from optimcore.arrays.wording import brief


class Param:
    """An array to optimize, and its gradient.

    Args:
        data: An array, which is kept and not copied. A number or a list becomes a NumPy array.
        grad: Its gradient, or `None`.
        name: What errors and checkpoints call it, where it has no key in a dict.
    """

    __slots__ = ("__weakref__", "data", "grad", "name")

    def __init__(self, data: Any, grad: Any = None, name: str | None = None) -> None:
        if isinstance(data, np.generic):
            data = np.asarray(data)
        elif data is not None and not is_array(data):
            values = np.asarray(data)
            if values.dtype.kind not in "iufc":
                raise TypeError(
                    f"Param takes an array, a number or a list of numbers, not {brief(data)}"
                )
            data = values.astype(np.float64) if values.dtype.kind in "iu" else values
        self.data: Array = data
        self.grad: Array = grad
        self.name = name

    @property
    def xp(self) -> Any:
        """The module whose arrays `data` is one of, such as `numpy` or `cupy`."""
        if not is_array(self.data):  # A number, or no data yet.
            return np
        place = place_of(self.data)
        return sys.modules["cupy"] if place.library == "cupy" else place.xp

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name!r}, "
        if not is_array(self.data):
            return f"Param({name}data={self.data!r})"
        return f"Param({name}shape={tuple(self.data.shape)}, dtype={self.data.dtype})"
