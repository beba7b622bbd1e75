"""Run plans on PyTorch's CPU tensors, which the engine sees as NumPy arrays of their memory."""

import weakref
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optimcore.arrays import tensors
from optimcore.arrays.context import setting
from optimcore.arrays.memory import HOST
from optimcore.fusion.runtime import CompiledPlan, FusedStep, Memory
from optimcore.fusion.trace.graph import Untraceable, tracing_tensors
from optimcore.fusion.trace.journal import Journal
from optimcore.fusion.trace.repeating import Kinds
from optimcore.fusion.trace.tracing import Input, Signature


def as_viewed(spec: Input) -> Input:
    """Return what the engine is given for such an array."""
    if not tensors.is_viewed(spec.place) or (dtype := tensors.viewed_dtype(spec.dtype)) is None:
        return spec
    return spec._replace(dtype=dtype, place=HOST)


def has_tensors(inputs: Sequence[Input]) -> bool:
    """Whether a step on these arrays must be a `ViewedStep`."""
    return any(spec.place is not HOST and tensors.is_viewed(spec.place) for spec in inputs)


class _ViewedMemory:
    """Views of a state's arrays, and that state's own numbers."""

    def __init__(self, memory: Memory) -> None:
        self.source: Any = weakref.ref(memory)
        self.arrays: list[Any] = []
        self.numbers = memory.numbers.copy()  # No plan may take it for the state that it has bound.

    @property
    def numbers(self) -> NDArray[np.float64]:
        return self.source().numbers  # type: ignore[no-any-return]

    @numbers.setter
    def numbers(self, numbers: NDArray[np.float64]) -> None:
        self.source().numbers = numbers


class ViewedStep(FusedStep):
    """A `FusedStep` some of whose arrays are tensors. The last `state_count` are its memory's."""

    def __init__(
        self, signature: Signature, kinds: Kinds | None = None, state_count: int = 0
    ) -> None:
        super().__init__(signature._replace(arrays=list(map(as_viewed, signature.arrays))), kinds)
        self.are_tensors = [tensors.is_viewed(spec.place) for spec in signature.arrays]
        state_start = len(self.are_tensors) - state_count
        self._given = tensors.Views(self.are_tensors[:state_start])
        self._held = tensors.Views(self.are_tensors[state_start:])
        self._memory: _ViewedMemory | None = None

    def _viewed(self, memory: Memory) -> _ViewedMemory:
        viewed, self._memory = self._memory, None
        if self._held.update(memory.arrays) or viewed is None or viewed.source() is not memory:
            viewed = _ViewedMemory(memory)
        if self._held.refused:
            raise Untraceable("the state holds a tensor that has no NumPy view")
        viewed.arrays = self._held.of(memory.arrays)
        self._memory = viewed
        return viewed

    def plan_for(
        self,
        arrays: list[Any],
        numbers: Sequence[float],
        memory: Memory,
        outcomes: tuple[bool, ...] = (),
        journal: Journal | None = None,
    ) -> CompiledPlan:
        """As `FusedStep.plan_for`."""
        if type(memory) is not _ViewedMemory:
            self._given.update(arrays)
            arrays, memory = self._given.of(arrays), self._viewed(memory)
        with setting(tracing_tensors, True):
            return super().plan_for(arrays, numbers, memory, outcomes, journal)

    def run(self, arrays: list[Any], numbers: "array[float]", memory: Memory) -> Sequence[int]:
        """As `FusedStep.run`."""
        self._given.update(arrays)
        if self._given.refused:
            return self._given.refused
        viewed = self._viewed(memory)
        try:
            return super().run(self._given.of(arrays), numbers, viewed)
        finally:
            viewed.arrays = []  # NumPy arrays among them would outlive their state.
