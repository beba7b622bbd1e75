"""Take a step: fused if it can be, eagerly if not, and with nothing changed if it fails."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optimcore import tree
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.namespace import Array, dtype_name
from optimcore.fusion import report
from optimcore.fusion.registry import NoBackend, backend_for
from optimcore.fusion.runtime import MOST_PLANS, FusedStep
from optimcore.fusion.trace.graph import Untraceable
from optimcore.fusion.trace.tracing import DoesNotFit
from optimcore.optimizers.step import eager
from optimcore.optimizers.step import fused as fusing
from optimcore.optimizers.step.fused import NO_EXTRAS, Extras
from optimcore.params import checks

if TYPE_CHECKING:
    from optimcore.optimizers.step.stepper import Stepper

_LOADABLE = ("float16", "bfloat16", "float32", "float64")


class Runner:
    """Runs a stepper's update, and keeps the fused form of it for as long as that fits.

    Attributes:
        fused: That form, once a step has been traced.
    """

    def __init__(self) -> None:
        self.fused: FusedStep | None = None
        self._specs: Any = None
        self._form: Any = None
        self._without_data: set[int] = set()
        self._gradient_dtypes: list[Any] = []
        self._why_eager: str | None = None
        self._misfits = 0
        self._warned = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "fused": None, "_specs": None}

    def step(
        self, stepper: "Stepper", values: list[Any], extra: dict[str, Any] | None, is_batch: bool
    ) -> None:
        """Take a step, given each parameter's data and then each gradient, all unchecked."""
        fused, hyperparameters = self.fused, stepper.hyperparameters
        extras = fusing.split_extras(extra) if extra else NO_EXTRAS
        settings = (
            hyperparameters.settings
            if stepper.options.update_every == 1
            else stepper.settings(is_batch)
        )
        # The back end checks all that it binds, so the usual step needs no checks in Python.
        if (
            fused
            and fused.memory is stepper.state
            and hyperparameters.templates is stepper.templates
            and extras.form == self._form
        ):
            try:
                if extra or self._without_data:
                    refused = self._run_on_some(fused, values, settings, extras)
                else:
                    refused = fused.run(values, settings)
                if not refused:
                    return
            except (Untraceable, DoesNotFit):
                pass
        self._step_carefully(stepper, values, settings, extra or {}, extras)

    def _run_on_some(
        self, fused: FusedStep, values: list[Any], settings: list[float], extras: Extras
    ) -> Sequence[int]:
        if self._without_data:
            if appeared := [i for i in self._without_data if values[i] is not None]:
                return appeared
            values = [value for i, value in enumerate(values) if i not in self._without_data]
        return fused.run(values + extras.arrays, settings + extras.numbers)

    def explain(self, stepper: "Stepper", source: bool) -> str:
        """Say how the next step will run."""
        inspected = stepper.inspect(stepper.parameters.data())
        stepper.adopt(inspected)
        self._catch_up(stepper)
        reason = self._why_eager or reason_not_to_fuse(stepper)
        if reason is None:
            try:
                fused = self.fused or self._fuse(stepper, None)
                live = [array for array in inspected.arrays if array is not None]
                absent = [None] * len(live)
                plan = fused.current or fused.plan_for(live + absent, stepper.settings())
                return report.describe(plan, sum(array.size for array in live), source)
            except DoesNotFit:
                reason = "the next step changes the form of the state; later ones are traced"
            except Untraceable as error:
                reason = f"the rule could not be traced: {error}"
        return f"eager, because {reason}"

    def _catch_up(self, stepper: "Stepper") -> None:
        """Forget what held only for the stepper's earlier parameters or state."""
        if self.fused and self.fused.memory is not stepper.state:
            self.fused = None
        if self._specs is not stepper.specs:
            self._gradient_dtypes = [spec and spec.dtype for spec in stepper.specs]
            self.fused, self._why_eager, self._specs = None, None, stepper.specs

    def _step_carefully(
        self,
        stepper: "Stepper",
        values: list[Any],
        settings: list[float],
        extra: dict[str, Any],
        extras: Extras,
    ) -> None:
        names = stepper.parameters.names
        _, arrays, specs = inspected = stepper.inspect(values[: len(names)])
        gradients = list(map(checks.checked_gradient, names, values[len(names) :], specs))
        stepper.adopt(inspected)
        self._catch_up(stepper)
        reason = self._why_eager or reason_not_to_fuse(stepper)
        if reason is None and any(map(callable, tree.leaves(extra))):
            reason = "the rule was given a function to evaluate"
        failure: Exception | None = None
        if reason is None:
            try:
                self._step_fused(stepper, arrays, gradients, settings + extras.numbers, extras)
                return
            except DoesNotFit:
                self._misfits += 1
                if self._misfits > MOST_PLANS:
                    failure = Untraceable("its state keeps changing its form")
            except Untraceable as error:
                failure = error
        # A rule's own error comes before any complaint about tracing it.
        changed, state = eager.compute_step(
            stepper.update(), stepper.state, arrays, gradients, settings, extra
        )
        if failure is not None:
            reason = f"the rule could not be traced: {failure}"
        if reason is not None and stepper.options.fused:
            raise ValueError(
                f"fused=True, but {reason}; pass fused=None to run eagerly"
            ) from failure
        if failure is not None and not self._warned:
            warnings.warn(f"running eagerly, because {reason}", RuntimeWarning, stacklevel=5)
            self._warned = True
        with uninterrupted():
            stepper.state, self._why_eager, self.fused = state, reason, None
            for position, new in changed.items():
                stepper.parameters.write(position, arrays[position], new)

    def _fuse(self, stepper: "Stepper", form: Any) -> FusedStep:
        specs, settings = stepper.specs, len(stepper.settings())
        signature = fusing.signature(
            stepper.update(), stepper.state, specs, self._gradient_dtypes, settings, form
        )
        fused = FusedStep(signature, stepper.state)
        without_data = {i for i, spec in enumerate(specs * 2) if spec is None}
        self.fused, self._form, self._without_data = fused, form, without_data
        return fused

    def _step_fused(
        self,
        stepper: "Stepper",
        arrays: list[Array],
        gradients: list[Array],
        settings: list[float],
        extras: Extras,
    ) -> None:
        self._widen_for(gradients)
        fused = self.fused
        if not fused or extras.form != self._form:
            fused = self._fuse(stepper, extras.form)
        live = [position for position, array in enumerate(arrays) if array is not None]
        values = [*(arrays[i] for i in live), *(gradients[i] for i in live), *extras.arrays]
        staged: set[int] = set()
        refused = fused.run(values, settings)
        while refused:
            if staged.issuperset(refused):
                raise Untraceable("the back end refused a contiguous copy of an array")
            for position in set(refused) - staged:
                wanted = fused.signature.arrays[position]
                values[position] = wanted.place.copy(values[position], wanted.dtype)
            staged.update(refused)
            with uninterrupted():
                if not (refused := fused.run(values, settings)):
                    for position in staged.intersection(range(len(live))):
                        stepper.parameters.write(
                            live[position], arrays[live[position]], values[position]
                        )

    def _widen_for(self, gradients: list[Array]) -> None:
        for position, gradient in enumerate(gradients):
            planned = self._gradient_dtypes[position]
            # A wider gradient is converted while it is loaded; a narrower one loses nothing.
            is_float = gradient is not None and dtype_name(gradient.dtype) in _LOADABLE
            if is_float and planned.kind != "c" and not np.can_cast(gradient.dtype, planned):
                wider = np.float64 if gradient.dtype.itemsize == 8 else np.float32
                self._gradient_dtypes[position], self.fused = np.dtype(wider), None
            elif gradient is not None and not is_float and planned.itemsize == 2:
                # It will be copied to the planned dtype, and the step computes in float32.
                self._gradient_dtypes[position], self.fused = np.dtype(np.float32), None


def reason_not_to_fuse(stepper: "Stepper") -> str | None:
    """Return what rules fusing out before anything is traced, if something does."""
    if stepper.options.fused is not None and not stepper.options.fused:
        return "fused=False"
    if stepper.state.evaluates_loss:
        return "the rule evaluates the loss again"
    if not any(stepper.specs):
        return "no parameter has data yet"
    try:
        for library in {"numpy", *(spec.place.library for spec in stepper.specs if spec)}:
            backend_for(library)
    except NoBackend as error:
        return str(error)
    return None
