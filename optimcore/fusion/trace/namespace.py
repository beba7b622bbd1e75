"""The array namespace that a traced rule gets."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from optimcore.arrays.namespace import ELEMENTWISE
from optimcore.fusion.trace import callers
from optimcore.fusion.trace.graph import current_graph

_OF_DTYPES = ("finfo", "iinfo", "result_type", "can_cast")
_IMPURE = ("load", "save", "fromfile", "fromregex", "genfromtxt", "memmap", "set", "get", "show_")

_AS_ON_TENSORS = ELEMENTWISE | set(
    """all any asarray astype bool broadcast_to concat e expand_dims eye finfo float32 float64
    full_like iinfo inf int32 int64 linalg linalg.matrix_norm linalg.vector_norm matmul
    matrix_transpose max mean min nan ones ones_like permute_dims pi prod reshape sort squeeze stack
    std sum tensordot var vecdot zeros zeros_like""".split()  # noqa: SIM905
)
"""The names of the array API that give the same for NumPy's arrays and for PyTorch's tensors."""


class TracingNamespace:
    """An array library, whose functions are recorded when they are given a tracer.

    Args:
        library: The real one.
        record: Takes a function's name, the real function, its arguments and its keywords, and
            whether Python numbers become the library's scalars.
        untraced: Gives a tracer's dtype, or a number of its type.
        prefix: The name of a submodule, and a dot.
    """

    def __init__(
        self,
        library: Any,
        record: Callable[..., Any],
        untraced: Callable[[Any], Any],
        prefix: str = "",
    ) -> None:
        self._library, self._record, self._untraced = library, record, untraced
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        graph, path = current_graph.get(), self._prefix + name
        if graph and graph.has_tensors and path not in _AS_ON_TENSORS and callers.issued_by_user():
            graph.refuse_on_tensors(f"xp.{path}")
        real = getattr(self._library, name)
        if name in ("linalg", "fft"):
            return TracingNamespace(real, self._record, self._untraced, f"{name}.")
        if isinstance(real, ModuleType) or name.startswith(_IMPURE) or name == "random":
            if graph:
                graph.refuse(f"xp.{name} may give something else at each step")
            return real
        if name in _OF_DTYPES:
            return lambda *args: real(*map(self._untraced, args))
        if isinstance(real, type) or not callable(real) or name in ("isscalar", "iterable"):
            return real

        def function(*args: Any, **kwargs: Any) -> Any:
            return self._record(self._prefix + name, real, args, kwargs, callers.called_by_user())

        if path in _AS_ON_TENSORS:
            setattr(self, name, function)
        return function
