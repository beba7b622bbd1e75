"""Every rank holds the whole state, and takes the same step with the ranks' mean gradient."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from optimcore.arrays.context import setting
from optimcore.arrays.control import call_watcher
from optimcore.arrays.cuda import readable
from optimcore.arrays.namespace import PYTHON_NUMBERS, Array
from optimcore.distributed import invariants, window
from optimcore.distributed.layout import Layout
from optimcore.distributed.ranks import Ranks, SpoiledWindow
from optimcore.distributed.start import refuse_unmatched, take_first_ranks
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.options import Options
from optimcore.optimizers.rule import is_real
from optimcore.optimizers.state.flat import PENDING, SKIPPED, FlatState
from optimcore.optimizers.step import weights
from optimcore.optimizers.step.function import StepFunction
from optimcore.optimizers.step.stepper import NO_GRADIENT, Stepper
from optimcore.params import checks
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
        state: FlatState | None = None,
    ) -> None:
        self.ranks = ranks
        self._layout: Layout | None = None
        if state is None:
            with ranks.together("the constructor") as known:
                super().__init__(parameters, hyperparameters, options)
                known |= self._vetted(self.state, hyperparameters)
            ranks.share_cpus()
            del self.state  # It may have been made from this rank's own parameters.
            take_first_ranks(ranks, parameters, range(len(parameters.names)))
        super().__init__(parameters, hyperparameters, options, state)

    def reconfigure(
        self,
        hyperparameters: Hyperparameters | None = None,
        parameters: Parameters | None = None,
        options: Options | None = None,
    ) -> None:
        """As `Stepper.reconfigure`. New parameters are rank 0's, and make the call collective."""
        if parameters is not None:
            with self.ranks.together("add_param_group") as known:
                arrays = checks.checked_parameters(parameters)
                trial = self.state_for(arrays, hyperparameters, parameters, options)
                known |= self._vetted(trial, hyperparameters or self.hyperparameters)
            del trial
            new = range(len(self.parameters.names), len(parameters.names))
            take_first_ranks(self.ranks, parameters, new)
        super().reconfigure(hyperparameters, parameters, options)

    def _first_state(
        self,
        function: StepFunction,
        dynamic_args: Sequence[float],
        arrays: list[Array],
        without: frozenset[int],
    ) -> FlatState:
        refuse_unmatched(function.parameters, arrays)
        return super()._first_state(function, dynamic_args, arrays, without)

    def _vetted(self, state: FlatState, hyperparameters: Hyperparameters) -> dict[str, Any]:
        """Refuse a rule that cannot be spread over ranks, and return the invariants it brings."""
        return self._invariants(Layout(state, hyperparameters, self.ranks), hyperparameters)

    def invariants(self) -> dict[str, Any]:
        """Return what must be the same on every rank."""
        return self._invariants(self.layout(), self.hyperparameters)

    def _invariants(self, layout: Layout, hyperparameters: Hyperparameters) -> dict[str, Any]:
        return {
            "the number of steps": self.steps,
            "the number of micro-batches": int(self.state.numbers[PENDING]),
            "the number of frozen parameters": len(self.state.frozen),
            "the loss scale": self.loss_scale,
            "layout": layout.invariants,
            **invariants.of_dynamic_args(hyperparameters),
        }

    def layout(self) -> Layout:
        """Return the layout for the present state."""
        state, layout = self.state, self._layout
        if layout is None or (layout.function, layout.specs) != (state.function, state.specs):
            layout = self._layout = Layout(state, self.hyperparameters, self.ranks)
        return layout

    def fail(self, error: Exception) -> None:
        """Raise on every rank. During accumulation, defer it to the next collective call."""
        if self.is_micro_batch():
            self.spoiled = self.spoiled or error
            self.state.numbers[PENDING] += 1
        else:
            self._agree({}, error)

    def _agree(self, known: dict[str, Any], error: Exception | None) -> None:
        if self.spoiled:
            error = SpoiledWindow(f"a micro-batch failed, and its window is lost: {self.spoiled}")
            error.__cause__ = self.spoiled
        try:
            self.ranks.agree(known, error)
        except SpoiledWindow:
            self.spoiled = None
            self.state.drop_window()
            raise

    def step(self, values: list[Any], extra: dict[str, Any] | None, is_batch: bool = True) -> None:
        """As `Stepper.step`."""
        extra, data = dict(extra or {}), values[: len(values) // 2]
        weight = extra.pop(weights.KEY, None)
        if is_batch and self.is_micro_batch():
            try:
                super().step(values, None if weight is None else {weights.KEY: weight})
            except Exception as error:
                self.fail(error)
            return

        known: dict[str, Any] = {"the call": "step" if is_batch else "flush"}
        try:
            gradients = self._checked(data, values[len(data) :])
            if self.is_starting():
                self.start_from(self.layout().arrays)
                known |= invariants.of_start(self.state, self.layout().arrays)
            known |= self.invariants() | invariants.of_keywords(extra)
            loss = float(readable(extra.get("value", 0.0)))
        except Exception as error:
            self._agree(known, error)
        self._agree(known, None)

        earlier = self.state.window()
        held = zip(gradients, earlier or gradients, strict=True)
        seen = [x is not None or y is not None for x, y in held]
        own = self._weights_and_loss(weight, loss, is_batch)
        *totals, weighted, total, shares, loss = self.ranks.total(seen + own).tolist()
        if weighted:
            extra[weights.KEY] = total
        if extra.pop("value", None) is not None and shares:
            extra["value"] = loss / shares
        if not any(totals):
            if weighted and not total:
                self.state.numbers[SKIPPED] = False
            elif is_batch:
                warnings.warn(NO_GRADIENT, RuntimeWarning, stacklevel=3)
            self.state.drop_window()
            return
        sums = self.layout().buckets.sum(gradients, earlier, self.loss_scale, weight or 1.0)
        sums = [total if ranks else None for total, ranks in zip(sums, totals, strict=True)]
        with setting(call_watcher, functools.partial(self._call_together, {})):
            self._apply(data, sums, extra, is_batch)

    def _weights_and_loss(self, weight: float | None, loss: float, is_batch: bool) -> list[float]:
        """Return this rank's terms of four sums over the ranks.

        They are whether it has used weights, its window's weight, the weight of its loss, and the
        weighted loss. The loss of a flush weighs what the mean micro-batch does.
        """
        earlier, pending = self.state.window_weight(), float(self.state.numbers[PENDING])
        now = float(is_batch) if weight is None else weight
        share = now if is_batch else earlier / max(pending, 1)
        is_weighted = weight is not None or earlier != pending
        return [is_weighted, earlier + now, share, share and share * loss]

    def _call_together(self, made: dict[Any, Any], function: Callable[..., Any], *args: Any) -> Any:
        """Call a rule's schedule. If it raises or differs on one rank, raise on all."""
        if any(type(arg) not in PYTHON_NUMBERS for arg in args):
            return function(*args)
        if (id(function), args) in made:  # As for each leaf of `per_leaf`.
            return made[id(function), args][1]
        try:
            with setting(call_watcher, None):
                result = function(*args)
        except Exception as error:
            self.ranks.agree({}, error)
        # A rank with no part of a tensor makes no call for it, so only numbers are compared.
        if is_real(result) or isinstance(result, bool):
            self.ranks.agree(invariants.of_result(result))
            made[id(function), args] = function, result
        return result

    def _apply(
        self, data: list[Any], sums: list[Array], extra: dict[str, Any], is_batch: bool
    ) -> None:
        super().step(data + sums, extra, is_batch)

    def _checked(self, data: list[Any], gradients: list[Any]) -> list[Array]:
        """Check all that a step would, without the cost of that while it is all as before."""
        if not (self.is_up_to_date() and self.layout().has_checked(data)):
            arrays = checks.checked_parameters(self.parameters, data)
            self.adopt(self.state_for(arrays))
            self.layout().arrays = arrays
        checks.refuse_capture(self.layout().arrays)
        return self.layout().checked_gradients(gradients)

    def ready_to_save(self) -> dict[str, Any]:
        """Return what the ranks must agree on before a save."""
        if self.spoiled:
            raise ValueError(f"a micro-batch of this window failed: {self.spoiled}")
        return self.invariants()

    def whole_state(self) -> FlatState:
        """Return the state as a file holds it, with the ranks' mean for a window.

        Reading its arrays is collective.
        """
        return window.averaged_over(self.ranks, self.state)

    def remarks(self) -> list[str]:
        """As `Stepper.remarks`."""
        how = "sharded" if self.options.shard else "replicated"
        return [f"{how} over {self.ranks.size} ranks, buckets: {len(self.layout().buckets)}"]
