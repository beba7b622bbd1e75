"""Take a step: fused if it can be, eagerly if not, and with nothing changed if it fails."""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from optimcore import tree
from optimcore.arrays import tensors
from optimcore.arrays.control import CheckFailed
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import collector_paused
from optimcore.arrays.namespace import Array
from optimcore.arrays.sparse import Rows
from optimcore.fusion.registry import NoBackend, backend_for
from optimcore.fusion.runtime import MOST_PLANS, CompiledPlan
from optimcore.fusion.sandbox.guards import Changes, Guards
from optimcore.fusion.trace.graph import Untraceable
from optimcore.fusion.trace.journal import replaying
from optimcore.fusion.trace.tracing import DoesNotFit
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.options import Options
from optimcore.optimizers.state import frozen
from optimcore.optimizers.state.flat import LOSS_SCALE, PENDING, FlatState
from optimcore.optimizers.state.keeper import StateKeeper
from optimcore.optimizers.step import eager, fused, nonfinite
from optimcore.optimizers.step.cache import EagerStep, Entry, StepCache, StepKey
from optimcore.optimizers.step.fused import CompiledStep
from optimcore.params import checks, sparse
from optimcore.params.parameters import Parameters

NO_GRADIENT = "step() found no gradient, and changed nothing; was backward() called?"

_FIRST_RETRACES, _STEPS_A_RETRACE = 8, 100
"""How often a change in a rule's surroundings may cost a trace: at first, and in the long run."""


class Stepper(StateKeeper):
    """All of an optimizer that lives in one process. `distributed` extends it to several.

    Attributes:
        assigned_options: The options that were set during the run.
        cache: The steps that have been traced.
        slow_steps: The number of steps that left the fast path, and were validated in Python.
    """

    _fast_path: list[CompiledStep]

    def __init__(
        self,
        parameters: Parameters,
        hyperparameters: Hyperparameters,
        options: Options,
        state: FlatState | None = None,
    ) -> None:
        self.assigned_options: set[str] = set()
        self.cache = StepCache()
        self.slow_steps = self._misfits = self._retraces = 0
        self._changes = Changes()
        self._warned = False
        super().__init__(parameters, hyperparameters, options, state)

    @property
    def loss_scale(self) -> float:
        """What the next gradients are taken to be multiplied by."""
        if self.options.scales_dynamically:
            return float(self.state.numbers[LOSS_SCALE])
        return float(self.options.loss_scale or 1.0)

    def step(self, values: list[Any], extra: dict[str, Any] | None, is_batch: bool = True) -> None:
        """Take a step, given each parameter's data and then each gradient, all unchecked.

        The back end checks all that it binds, so the fast path needs no checks in Python.
        """
        fast_path, dynamic_args = self._fast_path, self.hyperparameters.dynamic_args
        failure: Exception | None = None
        try:
            for compiled in fast_path:
                if (
                    not compiled.fused.run(values, dynamic_args, self.state)
                    if compiled.is_plain and not (extra or compiled.guards.reads)
                    else compiled.run(values, dynamic_args, self.state, extra, is_batch)
                ):
                    if compiled is not fast_path[0]:
                        self._use(compiled)
                    return
        except Exception as error:
            failure = error
        self._validate_and_step(values, extra or {}, is_batch, failure)

    def _validate_and_step(
        self, values: list[Any], extra: dict[str, Any], is_batch: bool, failure: Exception | None
    ) -> None:
        names = self.parameters.names
        arrays = checks.checked_parameters(self.parameters, values[: len(names)])
        state = self.state_for(arrays)
        gradients = list(map(sparse.checked, names, values[len(names) :], state.specs))
        self.adopt(state)
        self.slow_steps += 1
        counts = state.numbers[: PENDING + 1].tolist()  # Of updates, and of micro-batches.
        if (staying := frozen.after(state, gradients)) != state.frozen:
            self.adopt(self.state_for(arrays, without=staying))
        is_new = staying != state.frozen and not any(state.trained_specs)  # From these weights.
        if (applies := not (is_batch and self.is_micro_batch())) and not is_new:
            self.start_from(arrays)
        try:
            if failure is None or isinstance(failure, Untraceable):
                self._step_checked(arrays, gradients, extra, is_batch, failure)
                if staying != state.frozen:
                    self.first_values.release(self.state)
                return
            raise failure
        except Exception as error:
            # A signal handler's error may come after the step was taken, which must then stand.
            if staying != state.frozen and self.state.numbers[: PENDING + 1].tolist() == counts:
                self.adopt(state)
            # A library call may meet the NaN before the check does, and raise its own error.
            if isinstance(error, CheckFailed) or (applies and self._raises_on_nonfinite()):
                # With `comm`, the gradients already include the window.
                window = self.state.window() if self.options.comm is None else None
                position = nonfinite.first_nonfinite(arrays, gradients, window)
                if isinstance(error, CheckFailed) or position is not None:
                    self.refuse_nonfinite(position, extra)
            raise

    def _raises_on_nonfinite(self) -> bool:
        options = self.options
        return options.check_finite and not (options.skips or self.state.handles_nonfinite)

    def refuse_nonfinite(self, position: int | None, extra: dict[str, Any]) -> NoReturn:
        """Raise for the step's failed check. Its window goes, so that training can go on."""
        name = None if position is None else self.parameters.names[position]
        self.state.drop_window()
        raise nonfinite.error(
            name, extra.get("value"), self.steps, self.options.update_every > 1
        ) from None

    def is_micro_batch(self) -> bool:
        """Whether the next gradient will only be added to the window."""
        return bool(self.state.numbers[PENDING] + 1 < self.options.update_every)

    def _step_checked(
        self,
        arrays: list[Array],
        gradients: list[Array],
        extra: dict[str, Any],
        is_batch: bool,
        failure: Exception | None,
    ) -> None:
        state, dynamic_args = self.state, self.hyperparameters.dynamic_args
        arrays = state.trained(arrays)
        entry: Entry | None = None
        if (reason := self.reason_not_to_fuse(state, [*arrays, *gradients])) is None:
            extras = fused.split_extras(extra)
            if extra and any(map(callable, tree.leaves(extra))):
                key = self.key_for(state, gradients, extras.form)
                reason = "the rule was given a function to evaluate"
                entry = self.cache.get(key) or EagerStep(key, Guards(self._changes), reason)
            else:
                try:
                    entry = self.entry_for(self.key_for(state, gradients, extras.form), state)
                    if isinstance(entry, EagerStep):
                        reason = entry.reason
                    elif failure is None:
                        numbers = entry.numbers(dynamic_args, extras, is_batch)
                        entry.run_with_copies(arrays, gradients, extras, numbers, state)
                        self._use(entry)
                        return
                except Untraceable as error:
                    failure = error
        # A rule's own error comes before any complaint about tracing it.
        with replaying(getattr(failure, "journal", None)):
            changed, state, write_rows = eager.compute_step(
                state, arrays, gradients, dynamic_args, extra, is_batch
            )
        write = self.parameters.prepare_write(arrays, changed)
        reason = self._accept_eager(reason, failure)
        with uninterrupted():
            if entry and reason:
                self.cache.put(EagerStep(entry.key, entry.guards, reason))
            self.adopt(state)
            write_rows()
            write()

    def _accept_eager(self, reason: str | None, failure: Exception | None) -> str | None:
        """Raise or warn as `fused` asks. Return why later steps are eager too, if they are."""
        if isinstance(failure, DoesNotFit):
            self._misfits += 1
            if self._misfits <= MOST_PLANS:
                return None
            failure = Untraceable("its state keeps changing its form")
        if failure is not None:
            reason = f"the rule could not be traced: {failure}"
        if self.options.fused:
            message = f"fused=True, but {reason}; pass fused=None to run eagerly"
            raise ValueError(message) from failure
        if failure is not None and not self._warned:
            warnings.warn(f"running eagerly, because {reason}", RuntimeWarning, stacklevel=6)
            self._warned = True
        return reason

    def reason_not_to_fuse(self, state: FlatState, arrays: Sequence[Array] = ()) -> str | None:
        """Return what rules fusing out before anything is traced, if something does."""
        if (wish := state.function.options.fused) is not None and not wish:
            return "fused=False"
        if state.evaluates_loss:
            return "the rule evaluates the loss again"
        if not any(state.specs):
            return "no parameter has data yet"
        if self._misfits > MOST_PLANS and not wish:
            return "the rule could not be traced: its state keeps changing its form"
        libraries = {x.place.library for x in state.specs if x and not tensors.is_viewed(x.place)}
        if odd := [x for x in arrays if type(x) is not np.ndarray and tensors.is_subclass(x)]:
            return f"{type(odd[0]).__name__} is a subclass of PyTorch's tensor"
        try:
            for library in {"numpy", *libraries}:
                backend_for(library)
        except NoBackend as error:
            return str(error)
        return None

    def key_for(self, state: FlatState, gradients: list[Array], extras: Any) -> StepKey:
        """Return the key of a step from `state`."""
        # Any plan takes a missing gradient, so it keeps its last dtype rather than ask for a trace.
        last = next((x.key for x in self.cache.entries if x.key.params == state.specs), None)
        usual = last.gradient_dtypes if last else [spec and spec.dtype for spec in state.specs]
        dtypes = [
            dtype if gradient is None or spec is None else fused.gradient_dtype(gradient, spec)
            for gradient, spec, dtype in zip(gradients, state.specs, usual, strict=True)
        ]
        were_sparse = last.sparse if last else ()
        are_sparse = tuple(
            i
            for i, gradient in enumerate(gradients)
            if type(gradient) is Rows or (gradient is None and i in were_sparse)
            if i not in state.frozen
        )
        return StepKey(state.function, state.specs, state.form, dtypes, extras, are_sparse)

    @collector_paused
    def entry_for(self, key: StepKey, state: FlatState) -> Entry:
        """Return the step for `key`, from the cache if it is there. Its first run traces it."""
        if (entry := self.cache.get(key)) is None:
            if any(stale.key == key for stale in self.cache.entries):
                self._spend_retrace()
            entry = self._compile(key, state, Guards(self._changes))
        self.cache.put(entry)
        return entry

    def _spend_retrace(self) -> None:
        may_be_eager = not (self.options.fused or self.options.shard)
        if may_be_eager and self._retraces >= _FIRST_RETRACES + self.steps // _STEPS_A_RETRACE:
            raise Untraceable(
                f"{self._changes.latest} keeps changing, and each value needs a trace of its own; "
                "make it a number, and use it only with operators and xp functions"
            )
        self._retraces += 1

    def _compile(self, key: StepKey, state: FlatState, guards: Guards) -> CompiledStep:
        return CompiledStep(key, state, guards)

    def _use(self, compiled: CompiledStep) -> None:
        if self._fast_path[:1] == [compiled]:
            return
        self.cache.put(compiled)
        self._fast_path[:] = [
            entry
            for entry in self.cache.entries
            if isinstance(entry, CompiledStep) and entry.key[:3] == compiled.key[:3]
            # Until a run has started, each step must look at the weights again.
            if entry.fused.current and not self.is_starting()
        ]

    def next_plan(self) -> CompiledPlan | str:
        """Return the plan of a step like the last, or the reason why that step will be eager."""
        state, arrays = self.current_state(), checks.checked_parameters(self.parameters)
        expected = state.trained(arrays) if any(state.trained_specs) else arrays
        if reason := self.reason_not_to_fuse(state, expected):
            return reason
        if not any(state.trained_specs):  # Before the first step, expect every gradient.
            state = self.state_for(arrays, without=frozenset())
        last = self.cache.entries[0].key.extras if self.cache.entries else None
        entry = self.cache.get(self._usual_key(state, last))
        if isinstance(entry, EagerStep):
            return entry.reason
        if isinstance(entry, CompiledStep) and entry.fused.current:
            return entry.fused.current
        live = [array for array in state.trained(arrays) if array is not None]
        try:
            compiled = self.entry_for(self._usual_key(state, None), state)
            if isinstance(compiled, EagerStep):
                return compiled.reason
            numbers = compiled.numbers(self.hyperparameters.dynamic_args)
            return compiled.fused.plan_for(live + [None] * len(live), numbers, state)
        except DoesNotFit:
            return "the next step changes the form of the state; later ones are traced"
        except Untraceable as error:
            return f"the rule could not be traced: {error}"

    def _usual_key(self, state: FlatState, extras: Any) -> StepKey:
        return self.key_for(state, [None] * len(state.specs), extras)

    def remarks(self) -> list[str]:
        """Return the lines that `explain` adds to those about the plan."""
        return []

    def fail(self, error: Exception) -> None:
        """Deal with an error that came before there were gradients to step with."""
        raise error
