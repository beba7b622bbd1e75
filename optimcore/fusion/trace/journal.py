"""Run each function given to `call` once a step, however often the step is begun."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from optimcore.arrays.context import setting
from optimcore.arrays.control import call_watcher


class Journal:
    """What a step's calls gave. A trace, a plan whose guard fails and an eager run all share it."""

    def __init__(self) -> None:
        self._made: list[tuple[Sequence[Any], Any]] = []
        self._to_replay: list[tuple[Sequence[Any], Any]] = []

    def rewind(self) -> None:
        """Begin the step again."""
        self._made, self._to_replay = [], self._made + self._to_replay

    def note(self, given: Sequence[Any], outcome: Any) -> None:
        """Keep the result or the error of a function, which is first in `given`."""
        self._made.append((given, outcome))

    def forget(self, given: Sequence[Any]) -> None:
        """Drop the last outcome, if it is that of the function which is first in `given`."""
        if given and self._made and self._made[-1][0][0] is given[0]:
            self._made.pop()

    def replay(self, given: Sequence[Any]) -> tuple[Any] | None:
        """Return the result that this call has had already, if any, or raise its error."""
        for position, (earlier, outcome) in enumerate(self._to_replay):
            if _identity(earlier) == _identity(given):
                self._made.append(self._to_replay.pop(position))
                if isinstance(outcome, Exception):
                    raise outcome
                return (outcome,)
        return None


def replaying(journal: Journal | None) -> contextlib.AbstractContextManager[None]:
    """Within this block, which takes a step eagerly, `call` gives the results that it has had."""
    if journal is None:
        return contextlib.nullcontext()

    def watcher(function: Callable[..., Any], *args: Any) -> Any:
        if found := journal.replay((function, *args)):
            return found[0]
        with watching(None):
            return function(*args)

    journal.rewind()
    return watching(watcher)


def watching(watcher: Callable[..., Any] | None) -> contextlib.AbstractContextManager[None]:
    """Set the watcher of `call` within a block."""
    return setting(call_watcher, watcher)


def _identity(given: Sequence[Any]) -> tuple[Any, ...]:
    """Each run makes its closures anew, and rounds its floats in its own way; counts agree."""
    function, *args = given
    counts = (arg for arg in args if type(arg) is int)
    return getattr(function, "__code__", type(function)), *counts
