"""`Param`, and how parameter objects of any framework are read and written."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from optimcore.memory import place_of
from optimcore.namespace import Array, is_array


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
                    f"Param takes an array, a number or a list of numbers, not {data!r}"
                )
            data = values.astype(np.float64) if values.dtype.kind in "iu" else values
        self.data: Array = data
        self.grad: Array = grad
        self.name = name

    @property
    def xp(self) -> Any:
        """The module whose arrays `data` is one of, such as `numpy` or `cupy`."""
        place = place_of(self.data)
        return sys.modules["cupy"] if place.library == "cupy" else place.xp

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name!r}, "
        if not is_array(self.data):
            return f"Param({name}data={self.data!r})"
        return f"Param({name}shape={tuple(self.data.shape)}, dtype={self.data.dtype})"


def is_parameter(value: Any) -> bool:
    """Whether `value` is a parameter object rather than a plain array."""
    return hasattr(value, "grad") and hasattr(value, "data")


def named_parameters(model: Any) -> dict[str, Any] | None:
    """Return the parameters of a model by name, or `None` if `model` is no model."""
    if callable(getattr(model, "named_parameters", None)):
        return dict(model.named_parameters())
    lister = getattr(model, "parameters", None) or getattr(model, "params", None)
    if not callable(lister):
        return None
    unnamed = {id(parameter): parameter for parameter in lister()}
    paths = _attribute_paths(model, "", set(unnamed), set())
    named = {path: unnamed.pop(identity) for path, identity in paths}
    return named | {str(position): rest for position, rest in enumerate(unnamed.values())}


def _attribute_paths(
    value: Any, path: str, wanted: set[int], seen: set[int]
) -> Iterator[tuple[str, int]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if id(value) in wanted:
        yield path, id(value)
        return
    children: Any = ()
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    elif not path or hasattr(value, "parameters") or hasattr(value, "params"):
        children = getattr(value, "__dict__", {}).items()
    for key, child in children:
        yield from _attribute_paths(child, f"{path}.{key}" if path else str(key), wanted, seen)
