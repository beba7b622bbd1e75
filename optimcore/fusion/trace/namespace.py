"""The array namespace that a traced rule gets."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from optimcore.fusion.trace import callers
from optimcore.fusion.trace.graph import current_graph

_OF_DTYPES = ("finfo", "iinfo", "result_type", "can_cast")
_IMPURE = ("load", "save", "fromfile", "fromregex", "genfromtxt", "memmap", "set", "get", "show_")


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
        real = getattr(self._library, name)
        if name in ("linalg", "fft"):
            return TracingNamespace(real, self._record, self._untraced, f"{name}.")
        if isinstance(real, ModuleType) or name.startswith(_IMPURE) or name == "random":
            if graph := current_graph.get():
                graph.refuse(f"xp.{name} may give something else at each step")
            return real
        if name in _OF_DTYPES:
            return lambda *args: real(*map(self._untraced, args))
        if isinstance(real, type) or not callable(real) or name in ("isscalar", "iterable"):
            return real

        def function(*args: Any, **kwargs: Any) -> Any:
            return self._record(self._prefix + name, real, args, kwargs, callers.called_by_user())

        setattr(self, name, function)
        return function
