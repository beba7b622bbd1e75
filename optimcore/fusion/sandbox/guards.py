"""What a trace has read from outside the step, and the test that it is still so."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import is_array

MISSING: Any = type("Missing", (), {})()

Getter = Callable[[Any, Any], Any]


@dataclass(eq=False, slots=True)
class Read:
    """One link of a path such as `self.config["lr"]`: `value` is `get(parent.value, key)`.

    Attributes:
        name: The path as the user wrote it.
        path: The same in a form that is equal from one trace to the next.
        pinned: The trace depends on this very value, and not only on its type, shape and dtype.
    """

    value: Any
    name: str
    path: tuple[Hashable, ...]
    parent: Any = None
    get: Any = None
    key: Any = None
    pinned: bool = False

    def accepts(self, value: Any) -> bool:
        """Whether the trace holds for `value` too, which is another object."""
        old = self.value
        if type(value) is not type(old):
            return False
        if not self.pinned:
            return not is_array(value) or _form(value) == _form(old)
        if isinstance(value, float | complex | np.generic):
            return repr(value) == repr(old)  # As numbers, 0.0 equals -0.0 and NaN equals nothing.
        return isinstance(value, int | str | bytes | frozenset | range | Keys) and value == old

    def __call__(self) -> Any:
        """Return the value as the last test of the guards found it."""
        return self.value


class Keys(tuple[Any, ...]):
    """A dict's keys, which unlike a user's tuple may be compared by `==`."""


def _form(array: Any) -> Any:
    return array.shape, array.dtype, place_of(array)


def root(value: Any, name: str) -> Read:
    """Return the start of a path: an object that nothing can replace."""
    return Read(value, name, (id(value),))


@dataclass
class Changes:
    """What one optimizer has learnt of its rule's surroundings, over all its traces.

    Attributes:
        varying: The paths that have changed. Numbers there become inputs of the next trace.
        concrete: The paths at which an input could not be traced, as in `range(n)`.
        latest: The name of the last path that failed its guard.
    """

    varying: set[Hashable] = field(default_factory=set)
    concrete: set[Hashable] = field(default_factory=set)
    latest: str = ""


class Guards:
    """The reads of one compiled step, each after its parent.

    Attributes:
        inputs: The paths whose values the trace under way was given as tracers.
        is_bypassed: Traces get the real objects, and add no guards.
    """

    def __init__(self, changes: Changes) -> None:
        self.changes = changes
        self.reads: dict[Hashable, Read] = {}
        self.inputs: set[Hashable] = set()
        self.is_bypassed = False

    def read(self, parent: Read, get: Getter, key: Any, name: str) -> Read:
        """Make a read, and guard it from now on."""
        path = (*parent.path, get, key)
        if path not in self.reads:
            self.reads[path] = Read(get(parent.value, key), name, path, parent, get, key)
        return self.reads[path]

    def fact(self, parent: Read, get: Getter, key: Any = None) -> Any:
        """Return something about a value, such as its length, which must then stay the same."""
        read = self.read(parent, get, key, parent.name)
        read.pinned = True
        return read.value

    def forget(self, path: tuple[Hashable, ...]) -> None:
        """Stop guarding what the rule itself changes, and all that was read through it."""
        self.reads = {key: x for key, x in self.reads.items() if x.path[: len(path)] != path}

    def hold(self) -> bool:
        """Read everything again, and say whether the trace is still right."""
        holds = True
        for read in self.reads.values():
            try:
                value = read.get(read.parent.value, read.key)
            except Exception:
                value = MISSING
            if value is read.value:
                continue
            if read.accepts(value):
                read.value = value
            else:
                holds = False
                self.changes.varying.add(read.path)
                self.changes.latest = read.name
        return holds

    def relax(self, is_trusted: bool) -> bool:
        """After a failed trace, prepare one that is nearer to plain Python, if there is any.

        Inputs become plain values first. Then a trusted rule goes without stand-ins.
        """
        if new := self.inputs - self.changes.concrete:
            self.changes.concrete |= new
            return True
        may_bypass = is_trusted and bool(self.reads) and not self.is_bypassed
        self.is_bypassed |= may_bypass
        return may_bypass
