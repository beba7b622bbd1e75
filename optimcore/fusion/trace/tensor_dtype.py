"""The dtype that a user's rule sees on a traced tensor."""

from typing import Any

import numpy as np

from optimcore.fusion.trace import callers
from optimcore.fusion.trace.graph import Graph


class TensorDtype:
    """It can be passed on, and compared with its like. All else would show that it is NumPy's."""

    __slots__ = ("_graph", "dtype")

    def __init__(self, graph: Graph, dtype: np.dtype[Any]) -> None:
        self._graph, self.dtype = graph, dtype  # NumPy takes any object that has a `dtype`.

    def __eq__(self, other: Any) -> bool:
        is_numpys = isinstance(other, type) and issubclass(other, np.generic)
        if not (is_numpys or isinstance(other, TensorDtype | np.dtype)):
            self._graph.refuse_on_tensors("a dtype's equality with something else")
        return bool(self.dtype == unwrapped(other))

    def __hash__(self) -> int:
        if callers.called_by_user():
            self._graph.refuse_on_tensors("a dtype as a key")
        return hash(self.dtype)

    def __repr__(self, specification: str = "") -> str:
        if callers.called_by_user():
            self._graph.refuse_on_tensors("the name of a dtype")
        return self.dtype.name

    __format__ = __repr__

    def __getattr__(self, name: str) -> Any:
        if callers.called_by_user():
            self._graph.refuse_on_tensors(f"a dtype's attribute {name!r}")
        return getattr(self.dtype, name)


def unwrapped(value: Any) -> Any:
    """Return NumPy's dtype for a `TensorDtype`, and anything else as it is."""
    return value.dtype if type(value) is TensorDtype else value
