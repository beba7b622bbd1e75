"""Each rank holds the state for its own part of the parameters, and updates that part for all."""

import itertools
from typing import Any

import numpy as np

from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import place_of, to_numpy
from optimcore.arrays.namespace import Array
from optimcore.distributed import shards
from optimcore.distributed.messages import Messages
from optimcore.distributed.replicated import ReplicatedStepper
from optimcore.fusion import report
from optimcore.fusion.plan.sharding import NeedsWhole
from optimcore.fusion.runtime import MOST_PLANS, FusedStep
from optimcore.fusion.trace import tracing
from optimcore.fusion.trace.graph import Untraceable
from optimcore.fusion.trace.tracing import DoesNotFit, Signature
from optimcore.optimizers.state.flat import SKIPPED, FlatState, own_copy
from optimcore.optimizers.state.stored import Stored
from optimcore.optimizers.step import fused as fusing
from optimcore.optimizers.step.function import StepFunction
from optimcore.optimizers.step.runner import reason_not_to_fuse


class ShardedStepper(ReplicatedStepper):
    """The parameters stay whole on every rank, and so does a window of its own micro-batches."""

    _fused: tuple[FusedStep, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_fused": None}

    def _first_state(
        self, update: StepFunction, arrays: list[Array], old: FlatState | None
    ) -> FlatState:
        for name, array in zip(self.parameters.names, arrays, strict=True):
            if place_of(array).library not in ("numpy", "cupy"):
                raise _refusal(
                    f"{name!r} is a {place_of(array)} array, and only NumPy's and CuPy's fuse"
                )
        return shards.first_state(update, arrays, old.cuts if old else [], Messages(self.ranks))

    def _vetted(self) -> dict[str, Any]:
        known = super()._vetted()
        if reason := reason_not_to_fuse(self):
            raise _refusal(f"it needs the fused kernels, and {reason}")
        # Which keywords the steps will bring is not known yet. The loss is the usual one.
        for extra in ({}, {"value": 1.0}):
            try:
                self._trace_every_branch(fusing.split_extras(extra))
                break
            except (Untraceable, DoesNotFit) as error:
                if not _is_the_rules_own(error):
                    raise _refusal(error) from error
        return known

    def _trace_every_branch(self, extras: fusing.Extras) -> None:
        signature, state = self._signature(extras.form), self.state
        arrays = [None] * (len(signature.arrays) - len(state.arrays)) + state.arrays
        numbers = [*state.numbers.tolist(), *self.settings(), *extras.numbers]
        branches: list[tuple[bool, ...]] = [()]
        for taken in itertools.islice(branches, MOST_PLANS):
            try:
                outcomes = tracing.trace(signature, arrays, numbers, taken).graph.outcomes
            except (Untraceable, DoesNotFit) as error:
                # Other errors may lie on a branch that no step will ever take.
                if not taken or isinstance(error, NeedsWhole):
                    raise
                continue
            branches += [(*outcomes[:i], not outcomes[i]) for i in range(len(taken), len(outcomes))]

    def _signature(self, form: Any) -> Signature:
        update = StepFunction(
            self.parameters, self.hyperparameters, self.options, accumulates=False
        )
        specs: list[Any] = self.specs
        dtypes = [np.result_type(spec.dtype, np.float32) for spec in specs]
        settings = len(self.settings())
        return fusing.signature(update, self.state, specs, dtypes, settings, form, self.ranks.rows)

    def _fused_for(self, form: Any) -> FusedStep:
        if not self._fused or self._fused[0].memory is not self.state or self._fused[1] != form:
            self._fused = FusedStep(self._signature(form), self.state), form
        return self._fused[0]

    def _apply(
        self, data: list[Any], sums: list[Array], extra: dict[str, Any], is_batch: bool
    ) -> None:
        arrays, extras = self.layout().arrays, fusing.split_extras(extra)
        vectors, copied = _as_vectors(arrays)
        own = [
            vector[start:stop]
            for vector, (_, start, stop) in zip(vectors, self.state.parts.values(), strict=True)
        ]
        given = [*own, *sums, *map(own_copy, extras.arrays)]
        settings = self.settings(is_batch) + extras.numbers
        with uninterrupted():
            try:
                if self._fused_for(extras.form).run(given, settings):
                    raise Untraceable("the back end refused a contiguous array")
            except (Untraceable, DoesNotFit) as error:
                if _is_the_rules_own(error):
                    raise error.__cause__ from None  # type: ignore[misc]
                raise _refusal(error) from error
            if not self.state.numbers[SKIPPED]:
                self.layout().buckets.share_parts(vectors)
                for i in copied:
                    self.parameters.write(i, arrays[i], vectors[i].reshape(arrays[i].shape))

    def whole_average(self) -> list[Array]:
        """As `Stepper.whole_average`, for which every rank must give its part."""
        with self.ranks.together("averaged") as known:
            own = super().whole_average()
            known |= self.facts()
        layout = self.layout()
        whole = [spec.place.empty(spec.shape, spec.dtype) for spec in layout.specs]
        for array, part, values in zip(whole, self.state.parts.values(), own, strict=True):
            part.of(array)[...] = values
        layout.buckets.share_parts([array.reshape(-1) for array in whole])
        return whole

    def whole_state(self) -> FlatState:
        """As `ReplicatedStepper.whole_state`."""
        state = super().whole_state()
        triples = zip(state.leaves(), state.owners, state.are_parts, strict=True)
        whole = state.holding([self._gathered(x, i) if is_part else x for x, i, is_part in triples])
        whole.parts = {}
        return whole

    def _gathered(self, own: Array, owner: int) -> Stored:
        first = self.state.parts[owner].start

        def read(start: int, stop: int) -> Array:
            asked = own[max(start - first, 0) : max(stop - first, 0)]
            pieces = self.ranks.comm.gather(to_numpy(asked))
            return pieces and np.concatenate(pieces)

        return Stored(self.layout().specs[owner].shape, own.dtype, read)

    def _explain_step(self, source: bool) -> str:
        state = self.current_state()
        fused = self._fused_for(self._fused[1] if self._fused and self._fused[0].current else None)
        try:
            plan = fused.current or fused.plan_for([None] * 2 * len(self.specs), self.settings())
        except Untraceable as error:
            return f"not traced yet, because {error}"
        return report.describe(plan, sum(part.shape[0] for part in state.parts.values()), source)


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
