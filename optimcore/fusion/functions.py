"""Run a pure function as kernels outside an optimizer, with a small cache of its plans."""

import threading
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optimcore.fusion import viewed
from optimcore.fusion.registry import NoBackend, backend_for
from optimcore.fusion.runtime import FusedStep
from optimcore.fusion.trace.graph import SHARED, Untraceable
from optimcore.fusion.trace.tracing import Input, Signature

_MOST_STEPS = 8
_FIRST_TRACES, _CALLS_A_TRACE = 16, 50
"""How often new shapes may cost a trace, which takes many eager calls' time: at once, and later."""


class _NoState:
    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.numbers = np.empty(0)


class FusedFunction(threading.local):
    """Stores `function(arrays, *numbers, *static)` over `arrays`, none of which it keeps alive.

    Each thread has its own plans, since their registers serve one call at a time.
    """

    def __init__(self, function: Callable[..., list[Any]]) -> None:
        self.function = function
        self._steps: dict[Any, FusedStep | None] = {}
        self._traces_left: float = _FIRST_TRACES

    def __call__(
        self,
        arrays: list[Any],
        inputs: Sequence[Input],
        numbers: Sequence[float],
        static: tuple[Any, ...] = (),
    ) -> bool:
        """Say whether it was done. `inputs` describes `arrays`; new `numbers` need no new trace."""
        key = *inputs, static
        self._traces_left = min(self._traces_left + 1 / _CALLS_A_TRACE, _FIRST_TRACES)
        if key in self._steps:
            step = self._steps.pop(key)
        elif self._traces_left >= 1 and _has_kernels(inputs):
            self._traces_left -= 1
            step = self._step_for(inputs, len(numbers), static)
        else:
            return False
        try:
            return step is not None and not step.run(arrays, array("d", numbers), _NoState())
        except Untraceable:
            step = None
            return False
        finally:
            self._steps[key] = step
            if len(self._steps) > _MOST_STEPS:
                del self._steps[next(iter(self._steps))]

    def _step_for(self, inputs: Sequence[Input], count: int, static: tuple[Any, ...]) -> FusedStep:
        def traced(arrays: list[Any], present: list[Any], numbers: list[Any]) -> Any:
            return self.function(arrays, *numbers, *static), numbers

        kind = viewed.ViewedStep if viewed.has_tensors(inputs) else FusedStep
        return kind(Signature(traced, list(inputs), [(float, SHARED)] * count))


def _has_kernels(inputs: Sequence[Input]) -> bool:
    inputs = list(map(viewed.as_viewed, inputs))
    if not all(isinstance(spec.dtype, np.dtype) for spec in inputs):
        return False
    try:
        return all(map(backend_for, {"numpy", *(spec.place.library for spec in inputs)}))
    except NoBackend:
        return False
