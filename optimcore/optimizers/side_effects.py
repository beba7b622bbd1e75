"""Take back the side effects of a call that the user's program did not ask for."""

import collections
import contextlib
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from optimcore.optimizers import objects
from optimcore.optimizers.objects import ABSENT


class RandomStates:
    """The states that the two global generators, and any others given, have now."""

    def __init__(self, *generators: Any) -> None:
        self._states = [(x, _state_of(x)) for x in (random, np.random, *generators)]

    def moved(self) -> list[tuple[Any, Any]]:
        """Return each generator that has been used since, with its state from before."""
        return [(x, old) for x, old in self._states if not _equal(_state_of(x), old)]

    def restore(self) -> None:
        """Put those back."""
        for generator, state in self.moved():
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _equal(a: Any, b: Any) -> bool:
    return a == b if type(a) is tuple else objects.alike(a, b)


class Snapshot:
    """What the variables, attributes and containers that `root` reaches hold now.

    The elements of arrays are not recorded.
    """

    def __init__(self, root: Any) -> None:
        self._slots: list[tuple[Any, dict[Any, Any], bool]] = []
        generators = []
        for value, parts in objects.reachable(root):
            if type(value) in (np.random.Generator, np.random.RandomState, random.Random):
                generators.append(value)
            elif parts is not None and objects.can_put(value):
                self._slots.append((value, parts, True))
            if type(value) is types.FunctionType and objects.is_users(value):
                scope, names = value.__globals__, objects.global_names(value.__code__)
                self._slots.append((scope, {x: scope.get(x, ABSENT) for x in names}, False))
        self.random = RandomStates(*generators)

    def writes(self) -> list[tuple[Any, dict[Any, Any]]]:
        """Return each object that has changed since, with what it held."""
        writes = []
        for holder, old, is_whole in self._slots:
            now = (objects.parts(holder) or {}) if is_whole else holder
            keys = old.keys() | now.keys() if is_whole else old
            before = {key: old.get(key, ABSENT) for key in keys}
            if changed := {k: x for k, x in before.items() if now.get(k, ABSENT) is not x}:
                writes.append((holder, old if _is_sequence(holder) else changed))
        return writes


def take_back(writes: list[tuple[Any, dict[Any, Any]]]) -> None:
    """Undo what `Snapshot.writes` returned."""
    for holder, old in writes:
        if _is_sequence(holder):
            holder.clear()
            holder.extend(old.values())
            continue
        for key, value in old.items():
            with contextlib.suppress(KeyError, AttributeError):  # It was listed twice.
                objects.put(holder, key, value)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | collections.deque)


@contextlib.contextmanager
def undone(root: Any) -> Iterator[None]:
    """Leave what `root` reaches as it was before the block."""
    before = Snapshot(root)
    try:
        yield
    finally:
        take_back(before.writes())
        before.random.restore()
