"""The fused step on PyTorch's CPU tensors, which also tells autograd what it has changed."""

from array import array
from collections.abc import Sequence
from typing import Any

from optimcore.arrays import tensors
from optimcore.fusion.runtime import Memory
from optimcore.fusion.trace.repeating import Kinds
from optimcore.fusion.trace.tracing import Signature
from optimcore.fusion.viewed import ViewedStep
from optimcore.optimizers.state.flat import STEPS, FlatState


class TensorStep(ViewedStep):
    """Its arrays start with the parameters that `state` trains, and then their gradients."""

    def __init__(self, signature: Signature, kinds: Kinds | None, state: FlatState) -> None:
        super().__init__(signature, kinds, len(state.arrays))
        self._count = sum(spec is not None for spec in state.trained_specs)
        step = state.function
        # Earlier micro-batches, here or in a wrapper, can move a parameter that has no gradient.
        self._moves_absent = step.options.update_every > 1 or not step.static_args.is_our_class

    def run(self, arrays: list[Any], numbers: "array[float]", memory: Memory) -> Sequence[int]:
        """As `FusedStep.run`."""
        steps = memory.numbers.item(STEPS)
        try:
            return super().run(arrays, numbers, memory)
        finally:
            if memory.numbers.item(STEPS) != steps:
                given = zip(
                    arrays, arrays[self._count : 2 * self._count], self.are_tensors, strict=False
                )
                tensors.mark_changed(
                    [
                        x
                        for x, gradient, is_tensor in given
                        if is_tensor
                        and (gradient is not None or (self._moves_absent and x.requires_grad))
                    ]
                )
