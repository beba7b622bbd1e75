"""Each rank holds the state for its own part of the parameters, and updates that part for all."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optimcore.arrays.control import CheckFailed
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import place_of, to_numpy
from optimcore.arrays.namespace import Array
from optimcore.distributed import shards
from optimcore.distributed.messages import Messages
from optimcore.distributed.ranks import Ranks
from optimcore.distributed.replicated import ReplicatedStepper
from optimcore.distributed.start import refuse_unmatched
from optimcore.fusion.plan.sharding import NeedsWhole, Part
from optimcore.fusion.runtime import MOST_PLANS
from optimcore.fusion.sandbox.guards import Changes, Guards
from optimcore.fusion.trace import tracing
from optimcore.fusion.trace.graph import Untraceable
from optimcore.fusion.trace.tracing import DoesNotFit
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.state.flat import SKIPPED, FlatState, own_copy
from optimcore.optimizers.state.stored import Stored
from optimcore.optimizers.step import nonfinite
from optimcore.optimizers.step.cache import StepKey
from optimcore.optimizers.step.function import StepFunction
from optimcore.optimizers.step.fused import CompiledStep, Extras, split_extras


class ShardedStepper(ReplicatedStepper):
    """The parameters stay whole on every rank, and so does a window of its own micro-batches."""

    def _first_state(
        self,
        function: StepFunction,
        dynamic_args: Sequence[float],
        arrays: list[Array],
        without: frozenset[int],
    ) -> FlatState:
        refuse_unmatched(function.parameters, arrays)
        for name, array in zip(function.parameters.names, arrays, strict=True):
            if place_of(array).library not in ("numpy", "cupy"):
                raise _refusal(
                    f"{name!r} is a {place_of(array)} array, and only NumPy's and CuPy's fuse"
                )
        kept = self.state.cuts if hasattr(self, "state") else []
        return shards.first_state(function, dynamic_args, arrays, kept, Messages(self.ranks))

    def _vetted(self, state: FlatState, hyperparameters: Hyperparameters) -> dict[str, Any]:
        known = super()._vetted(state, hyperparameters)
        if reason := self.reason_not_to_fuse(state):
            raise _refusal(f"it needs the fused kernels, and {reason}")
        # Which keywords the steps will bring is not known yet. The loss is the usual one.
        for extra in ({}, {"value": 1.0}):
            try:
                self._trace_every_branch(state, hyperparameters, split_extras(extra))
                break
            except Untraceable as error:
                if not _is_the_rules_own(error):
                    raise _refusal(error) from error
        return known

    def _trace_every_branch(
        self, state: FlatState, hyperparameters: Hyperparameters, extras: Extras
    ) -> None:
        compiled = self._compile(_applying_key(state, extras.form), state, Guards(Changes()))
        signature = compiled.fused.signature
        arrays = [None] * (len(signature.arrays) - len(state.arrays)) + state.arrays
        numbers = [*state.numbers.tolist(), *compiled.numbers(hyperparameters.dynamic_args, extras)]
        branches: list[tuple[bool, ...]] = [()]
        for taken in itertools.islice(branches, MOST_PLANS):
            try:
                outcomes = tracing.trace(signature, arrays, numbers, taken).graph.outcomes
            except Untraceable as error:
                # Other errors may lie on a branch that no step will ever take.
                if not taken or isinstance(error, NeedsWhole):
                    raise
                continue
            branches += [(*outcomes[:i], not outcomes[i]) for i in range(len(taken), len(outcomes))]

    def _compile(self, key: StepKey, state: FlatState, guards: Guards) -> CompiledStep:
        return CompiledStep(
            key,
            state,
            guards,
            None if key.function.accumulates else functools.partial(_exchange, self.ranks),
        )

    def _apply(
        self, data: list[Any], sums: list[Array], extra: dict[str, Any], is_batch: bool
    ) -> None:
        arrays, extras = self.layout().arrays, split_extras(extra)
        vectors, copied = _as_vectors(arrays)
        own = [
            vector[start:stop]
            for vector, (_, start, stop) in zip(vectors, self.state.parts.values(), strict=True)
        ]
        given = [*own, *sums, *map(own_copy, extras.arrays)]
        compiled = self.entry_for(_applying_key(self.state, extras.form), self.state)
        assert isinstance(compiled, CompiledStep)  # A step that applies is never eager.
        numbers = compiled.numbers(self.hyperparameters.dynamic_args, extras, is_batch)
        with uninterrupted():
            try:
                if compiled.fused.run(given, numbers, self.state):
                    raise Untraceable("the back end refused a contiguous array")
            except CheckFailed:
                found = nonfinite.first_nonfinite(own, sums, None)
                positions = [x for x in self.ranks.comm.allgather(found) if x is not None]
                self.refuse_nonfinite(min(positions, default=None), extra)
            except Untraceable as error:
                # A trace may fail on one rank alone, as when a schedule raises there.
                cause: Any = error.__cause__ if _is_the_rules_own(error) else _refusal(error)
                self.ranks.agree({}, cause)
            if not self.state.numbers[SKIPPED]:
                self.layout().buckets.share_parts(vectors)
                for i in copied:
                    self.parameters.write(i, arrays[i], vectors[i].reshape(arrays[i].shape))

    def of_own_state(
        self, function: Callable[[Array, dict[str, Any]], Array], weights: list[Array]
    ) -> list[Array]:
        """As `Stepper.of_own_state`, for which every rank must give its part."""
        with self.ranks.together("averaged") as known:
            parts = zip(self.state.parts.values(), weights, strict=True)
            own = super().of_own_state(function, [part.of(x) for part, x in parts])
            known |= self.invariants()
        layout = self.layout()
        whole = [spec.place.empty(spec.shape, spec.dtype) for spec in layout.specs]
        for array, part, values in zip(whole, self.state.parts.values(), own, strict=True):
            part.of(array)[...] = values
        layout.buckets.share_parts([array.reshape(-1) for array in whole])
        return whole

    def whole_state(self) -> FlatState:
        """As `ReplicatedStepper.whole_state`."""
        state = super().whole_state()
        leaves = state.leaves()
        for position in itertools.compress(range(len(leaves)), state.are_parts):
            leaves[position] = self._gathered(leaves[position], *state.share_of(position))
        whole = state.holding(leaves)
        whole.parts = {}
        return whole

    def _gathered(self, own: Array, shape: tuple[int, ...], part: Part) -> Stored:
        first = part.start

        def read(start: int, stop: int) -> Array:
            asked = own[max(start - first, 0) : max(stop - first, 0)]
            pieces = self.ranks.comm.gather(to_numpy(asked))
            return pieces and np.concatenate(pieces)

        return Stored(shape, own.dtype, read)

    def _usual_key(self, state: FlatState, extras: Any) -> StepKey:
        return _applying_key(state, extras)


def _exchange(ranks: Ranks, vector: Array) -> Array:
    ranks.agree({"the call": "step"})  # A rank whose trace has failed reports it here.
    return ranks.rows(vector)


def _applying_key(state: FlatState, extras: Any) -> StepKey:
    """Return the key of the step that applies the ranks' sums, which are float32 or wider."""
    dtypes = [spec and np.promote_types(spec.dtype, np.float32) for spec in state.specs]
    function = dataclasses.replace(state.function, accumulates=False)
    return StepKey(function, state.specs, state.form, dtypes, extras)


def _as_vectors(arrays: list[Array]) -> tuple[list[Array], list[int]]:
    """Return a flat view of each array, and the positions of those that had to be copied."""
    copied = [position for position, array in enumerate(arrays) if not _is_plain(array)]
    vectors = list(arrays)
    for position in copied:
        vectors[position] = own_copy(arrays[position])
    return [array.ravel() for array in vectors], copied


def _is_plain(array: Array) -> bool:
    if type(array) is np.ndarray:
        return bool(array.flags.carray and array.dtype.isnative)
    return bool(array.flags.c_contiguous)


def _is_the_rules_own(error: Exception) -> bool:
    """Whether tracing met an error that an eager step would raise too, as for a missing keyword."""
    return isinstance(error.__cause__, KeyError | TypeError | ValueError)


def _refusal(reason: Exception | str) -> ValueError:
    if isinstance(reason, DoesNotFit):
        reason = "its state changes its form from step to step"
    elif isinstance(reason, Untraceable) and not isinstance(reason, NeedsWhole):
        reason = f"it could not be traced: {reason}"
    return ValueError(f"this rule cannot be sharded exactly, because {reason}; pass shard=False")
