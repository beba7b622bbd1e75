"""Every rank holds the whole state, and takes the same step with the ranks' mean gradient."""

import warnings
from typing import Any

from optimcore.arrays.namespace import Array
from optimcore.distributed import invariants, window
from optimcore.distributed.layout import Layout
from optimcore.distributed.ranks import Ranks, SpoiledWindow
from optimcore.distributed.start import refuse_unmatched, take_first_ranks
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.options import Options
from optimcore.optimizers.state.flat import PENDING, FlatState
from optimcore.optimizers.step.runner import Runner
from optimcore.optimizers.step.stepper import NO_GRADIENT, Inspected, Stepper
from optimcore.params.parameters import Parameters


class ReplicatedStepper(Stepper):
    """Micro-batches stay on their rank. The call that applies them checks, agrees, sums and steps.

    All that can fail on one rank alone comes before the agreement, and all that changes after it.
    """

    def __init__(
        self,
        ranks: Ranks,
        parameters: Parameters,
        hyperparameters: Hyperparameters,
        options: Options,
    ) -> None:
        self.ranks = ranks
        self._layout: Layout | None = None
        self._spoiled: Exception | None = None
        # Micro-batches come in the parameters' dtype and shape, and sums may not.
        self._micro_batches = Runner()
        with ranks.together("the constructor") as known:
            super().__init__(parameters, hyperparameters, options)
            known |= self._vetted()
        ranks.share_cpus()
        del self.state  # It may have been made from this rank's own parameters.
        take_first_ranks(ranks, parameters, range(len(parameters.names)))
        super().__init__(parameters, hyperparameters, options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_layout": None}

    def reconfigure(self, **parts: Any) -> None:
        """As `Stepper.reconfigure`. New parameters are rank 0's, and make the call collective."""
        if "parameters" in parts:
            with self.ranks.together("add_param_group") as known:
                known |= self._reconfigured(parts)._vetted()
            parameters = parts["parameters"]
            new = range(len(self.parameters.names), len(parameters.names))
            take_first_ranks(self.ranks, parameters, new)
        super().reconfigure(**parts)

    def state_for(
        self, arrays: list[Array], hyperparameters: Hyperparameters, old: FlatState | None
    ) -> FlatState:
        """As `Stepper.state_for`."""
        refuse_unmatched(self.parameters, arrays)
        return super().state_for(arrays, hyperparameters, old)

    def _vetted(self) -> dict[str, Any]:
        """Refuse a rule that cannot be spread over ranks, and return `facts`."""
        return self.facts()

    def facts(self) -> dict[str, Any]:
        """Return what must be the same on every rank."""
        return {
            "the number of steps": self.steps,
            "the number of micro-batches": int(self.state.numbers[PENDING]),
            "the loss scale": self.loss_scale,
            "layout": self.layout().facts,
            **invariants.of_settings(self.hyperparameters),
        }

    def layout(self) -> Layout:
        """Return the layout for the parameters as they were last inspected."""
        if self._layout is None or self._layout.specs is not self.specs:
            self._layout = Layout(self, self.ranks)
        return self._layout

    def _is_micro_batch(self) -> bool:
        return bool(self.state.numbers[PENDING] + 1 < self.options.update_every)

    def fail(self, error: Exception) -> None:
        """Raise on all ranks, now or, since they do not listen before, at the window's end."""
        if self._is_micro_batch():
            self._spoiled = self._spoiled or error
            self.state.numbers[PENDING] += 1
        else:
            self._agree({}, error)

    def _agree(self, known: dict[str, Any], error: Exception | None) -> None:
        if self._spoiled:
            error = SpoiledWindow(f"a micro-batch failed, and its window is lost: {self._spoiled}")
            error.__cause__ = self._spoiled
        try:
            self.ranks.agree(known, error)
        except SpoiledWindow:
            self._spoiled = None
            window.empty(self.state)
            raise

    def restore(self, loaded: Inspected) -> None:
        """As `Stepper.restore`."""
        self._spoiled = None
        super().restore(loaded)

    def step(self, values: list[Any], extra: dict[str, Any] | None, is_batch: bool = True) -> None:
        """As `Stepper.step`."""
        if is_batch and self._is_micro_batch():
            try:
                self._micro_batches.step(self, values, None, True)
            except Exception as error:
                self.fail(error)
            return

        known: dict[str, Any] = {"the call": "step" if is_batch else "flush"}
        extra, data = dict(extra or {}), values[: len(values) // 2]
        try:
            gradients = self._checked(data, values[len(data) :])
            known |= self.facts() | invariants.of_keywords(extra)
            loss = [float(extra["value"])] if "value" in extra else []
        except Exception as error:
            self._agree(known, error)
        self._agree(known, None)

        earlier = window.sums(self.state)
        held = zip(gradients, earlier or gradients, strict=True)
        totals = self.ranks.total([x is not None or y is not None for x, y in held] + loss).tolist()
        if loss:
            extra["value"] = totals.pop() / self.ranks.size
        if not any(totals):
            if is_batch:
                warnings.warn(NO_GRADIENT, RuntimeWarning, stacklevel=3)
            window.empty(self.state)
            return
        sums = self.layout().buckets.sum(gradients, earlier, self.loss_scale)
        sums = [total if ranks else None for total, ranks in zip(sums, totals, strict=True)]
        self._apply(data, sums, extra, is_batch)

    def _apply(
        self, data: list[Any], sums: list[Array], extra: dict[str, Any], is_batch: bool
    ) -> None:
        self.runner.step(self, data + sums, extra, is_batch)

    def _checked(self, data: list[Any], gradients: list[Any]) -> list[Array]:
        """Check all that a step would, without the cost of that while it is all as before."""
        is_current = self.specs and self.templates is self.hyperparameters.templates
        if not (is_current and self.layout().has_checked(data)):
            inspected = self.inspect(data)
            self.adopt(inspected)
            self.layout().arrays = inspected.arrays
        return self.layout().checked_gradients(gradients)

    def ready_to_save(self) -> dict[str, Any]:
        """As `Stepper.ready_to_save`."""
        if self._spoiled:
            raise ValueError(f"a micro-batch of this window failed: {self._spoiled}")
        return super().ready_to_save() | self.facts()

    def whole_state(self) -> FlatState:
        """As `Stepper.whole_state`, with the ranks' mean for a window. Reads are collective."""
        return window.averaged_over(self.ranks, self.state)

    def explain(self, source: bool) -> str:
        """As `Stepper.explain`."""
        first, newline, rest = self._explain_step(source).partition("\n")
        how = "sharded" if self.options.shard else "replicated"
        buckets = len(self.layout().buckets)
        return f"{first}\n{how} over {self.ranks.size} ranks, buckets: {buckets}{newline}{rest}"

    def _explain_step(self, source: bool) -> str:
        return super().explain(source)
