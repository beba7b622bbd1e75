"""The globals and built-ins that a function sees in a trace."""

import builtins
import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from optimcore.arrays.memory import HOST
from optimcore.fusion.sandbox.guards import root
from optimcore.fusion.sandbox.stand_ins import StandIn, access_of
from optimcore.fusion.trace.tracer import Tracer

if TYPE_CHECKING:
    from optimcore.fusion.sandbox.sandbox import Sandbox


class Globals(dict[str, Any]):
    """Stands for a module's globals. It holds only what the trace assigns, so it sees each read."""

    def __init__(self, sandbox: "Sandbox", real: dict[str, Any]) -> None:
        super().__init__(__name__=real.get("__name__"), __builtins__={})
        self["__builtins__"].update(__import__=self._import, __build_class__=self._build_class)
        self.sandbox, self.real, self.read = sandbox, real, root(real, "globals")

    def __missing__(self, name: str) -> Any:
        sandbox = self.sandbox
        if name in self.real:
            return sandbox.enter(sandbox.guards.read(self.read, operator.getitem, name, name))
        sandbox.guards.fact(self.read, operator.contains, name)
        return sandbox.enter(root(vars(builtins)[name], name))

    def assigned(self) -> dict[str, Any]:
        """Return the globals that the trace has assigned."""
        return {name: x for name, x in self.items() if name not in ("__name__", "__builtins__")}

    def _import(self, name: str, _globals: Any, _locals: Any, names: Any, level: int) -> Any:
        module = __import__(name, self.real, None, names, level)
        return self.sandbox.enter(root(module, module.__name__))

    def _build_class(self, body: Any, name: str, *bases: Any, **keywords: Any) -> Any:
        self.sandbox.refuse(f"it defines the class {name}", "define that once, outside the rule")
        return builtins.__build_class__(body, name, *self.sandbox.unwrapped(bases), **keywords)


def replacement(sandbox: "Sandbox", function: Any) -> Any:
    """Return the version of a built-in that answers for a stand-in as for the real thing."""
    version = _REPLACEMENTS.get(id(function))
    return version and functools.partial(version, sandbox)


def _ask_class(sandbox: "Sandbox", value: Any, question: Callable[[type], Any]) -> Any:
    """Answer a question about the class that `value` has in an eager step."""
    if type(value) is not Tracer or value.is_immutable:
        return question(sandbox.unwrapped(value).__class__)
    answer = question(value.place.xp.ndarray)
    if value.place is HOST and answer != question(value.__class__):
        sandbox.refuse("it asks whether a 0-d value is an array or a scalar", "test x.ndim")
    return answer


def _type(sandbox: "Sandbox", value: Any) -> Any:
    kind = _ask_class(sandbox, value, lambda kind: kind)
    return sandbox.enter(root(kind, kind.__name__))


def _isinstance(sandbox: "Sandbox", value: Any, kinds: Any) -> Any:
    return _ask_class(sandbox, value, lambda kind: issubclass(kind, sandbox.unwrapped(kinds)))


def _issubclass(sandbox: "Sandbox", *kinds: Any) -> bool:
    return issubclass(*sandbox.unwrapped(kinds))


def _errstate(sandbox: "Sandbox", **settings: Any) -> Any:
    if not {"ignore", "warn"}.issuperset(settings.values()):
        sandbox.refuse("it asks np.errstate for errors, which kernels do not raise", "test with if")
    return np.errstate(**settings)


class _Super:
    """What `super()` gives in a method of a stand-in."""

    def __init__(self, sandbox: "Sandbox", *given: Any) -> None:
        frame = sys._getframe(1)
        names = "__class__", *frame.f_code.co_varnames[:1]
        kind, instance = given or (frame.f_locals[name] for name in names)
        if not isinstance(instance, StandIn) or inspect.isclass(instance):
            raise TypeError("super() of a class cannot be traced")
        self._found = sandbox.unwrapped(kind), access_of(instance)

    def __getattribute__(self, name: str) -> Any:
        kind, access = object.__getattribute__(self, "_found")
        bases = type(access.value).__mro__
        base = next(base for base in bases[bases.index(kind) + 1 :] if name in vars(base))
        return (lambda: None) if (base, name) == (object, "__init__") else access.bound(base, name)


_REPLACEMENTS: dict[int, Any] = {
    id(type): _type,
    id(isinstance): _isinstance,
    id(issubclass): _issubclass,
    id(super): _Super,
    id(np.errstate): _errstate,
}
