"""Take a step: fused if it can be, eagerly if not, and with nothing changed if it fails."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from optimcore import tree
from optimcore.arena import Arena
from optimcore.fusion import report
from optimcore.fusion.graph import Untraceable
from optimcore.fusion.registry import NoBackend, backend_for
from optimcore.fusion.runtime import MOST_PLANS, FusedStep
from optimcore.fusion.tracing import DoesNotFit
from optimcore.interrupts import uninterrupted
from optimcore.namespace import Array, dtype_name, is_array
from optimcore.optimizers import checks, eager, fusing
from optimcore.optimizers.checks import Spec
from optimcore.optimizers.fusing import NO_EXTRAS, Extras
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.options import Options
from optimcore.optimizers.parameters import Parameters
from optimcore.optimizers.state import STEPS, State, find_owners, own_copy
from optimcore.optimizers.update import Update


class Stepper:
    """Holds the state, and keeps it and the fused step in line with the parameters."""

    def __init__(
        self, parameters: Parameters, hyperparameters: Hyperparameters, options: Options
    ) -> None:
        self.parameters, self.hyperparameters, self.options = parameters, hyperparameters, options
        self.specs: list[Spec | None] = []
        self._templates: Any = None
        self._fused: FusedStep | None = None
        self._form: Any = None
        self._without_data: set[int] = set()
        self._gradient_dtypes: list[Any] = []
        self._why_eager: str | None = None
        self._misfits = 0
        self._warned = False
        arrays = checks.checked_parameters(parameters, parameters.data())
        self.state = self.state_for(arrays, hyperparameters, None)
        self.adopt(self.state, arrays)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fused": None, "specs": []}

    @property
    def steps(self) -> int:
        """The number of updates applied."""
        return int(self.state.numbers[STEPS])

    def step(self, values: list[Any], extra: dict[str, Any] | None, is_batch: bool = True) -> None:
        """Take a step, given each parameter's data and then each gradient, all unchecked."""
        fused, hyperparameters = self._fused, self.hyperparameters
        extras = fusing.split_extras(extra) if extra else NO_EXTRAS
        settings = (
            hyperparameters.settings if self.options.update_every == 1 else self._settings(is_batch)
        )
        # The back end checks all that it binds, so the usual step needs no checks in Python.
        if fused and hyperparameters.templates is self._templates and extras.form == self._form:
            try:
                if extra or self._without_data:
                    refused = self._run_on_some(fused, values, settings, extras)
                else:
                    refused = fused.run(values, settings)
                if not refused:
                    return
            except (Untraceable, DoesNotFit):
                pass
        self._step_carefully(values, settings, extra or {}, extras)

    def _settings(self, is_batch: bool = True) -> list[float]:
        return self.hyperparameters.settings + [float(is_batch)] * (self.options.update_every > 1)

    def _run_on_some(
        self, fused: FusedStep, values: list[Any], settings: list[float], extras: Extras
    ) -> Sequence[int]:
        if self._without_data:
            if appeared := [i for i in self._without_data if values[i] is not None]:
                return appeared
            values = [value for i, value in enumerate(values) if i not in self._without_data]
        return fused.run(values + extras.arrays, settings + extras.numbers)

    def current_state(self) -> State:
        """Return the state, brought in line with the parameters and hyperparameters of now."""
        self.adopt(*self.inspect(self.parameters.data()))
        return self.state

    def state_for(
        self, arrays: list[Array], hyperparameters: Hyperparameters, old: State | None
    ) -> State:
        """Make a first state, and carry over to it whatever of `old` has a place in it."""
        update = Update(self.parameters, hyperparameters, self.options)
        arrays = list(map(eager.read_only, arrays))
        with Arena(arrays).in_use():
            owners = find_owners(update.init, arrays)
        arena = Arena(arrays)
        with arena.in_use():
            state = update.lay_out(update.init(arrays), arrays, owners)
        if state.evaluates_loss:
            self._refuse_options_of_a_search(len(hyperparameters.given))
        leaves = state.leaves()
        state.arrays = []
        for position, leaf in enumerate(leaves):
            # All but new zeros are copied: a leaf may be a parameter, or stand in two places.
            leaves[position] = leaf if arena.claim(leaf) else own_copy(leaf)
        if old is not None:
            kept = dict(zip(old.addresses, old.leaves(), strict=True))
            pairs = zip(state.addresses, leaves, strict=True)
            leaves = [_carried_over(kept.get(address, leaf), leaf) for address, leaf in pairs]
        return state.holding(leaves)

    def _refuse_options_of_a_search(self, groups: int) -> None:
        refused = [
            name for name in self.options.changed() if name not in ("fused", "average_decay")
        ]
        if refused or groups > 1:
            raise ValueError(
                "a rule that evaluates the loss again cannot honour "
                f"{', '.join(refused) or 'groups'}"
                ", since its search needs the true gradient of all parameters; leave that out"
            )

    def reconfigure(self, **parts: Any) -> None:
        """Replace the parameters, the hyperparameters or the options, unless that is refused."""
        trial = copy.copy(self)
        vars(trial).update(parts, _templates=None, specs=self.specs)
        trial.current_state()
        vars(self.hyperparameters).update(vars(trial.hyperparameters))
        vars(self).update(vars(trial), hyperparameters=self.hyperparameters)

    def adopt(self, state: State, arrays: list[Array]) -> None:
        """Make `state`, which is for parameters like `arrays`, the current one."""
        if state is not self.state or not self.specs:
            specs = [None if array is None else checks.spec_of(array) for array in arrays]
            dtypes, templates = (
                [spec and spec.dtype for spec in specs],
                self.hyperparameters.templates,
            )
            # With no call among these, Ctrl-C cannot come between them.
            self.specs, self._gradient_dtypes, self._why_eager = specs, dtypes, None
            self.state, self._templates, self._fused = state, templates, None

    def explain(self, source: bool) -> str:
        """Say how the next step will run."""
        state, arrays = self.inspect(self.parameters.data())
        self.adopt(state, arrays)
        reason = self._reason_not_to_fuse()
        if reason is None:
            try:
                fused = self._fused or self._fuse(None)
                live = [array for array in arrays if array is not None]
                plan = fused.current or fused.plan_for(live + [None] * len(live), self._settings())
                return report.describe(plan, sum(array.size for array in live), source)
            except DoesNotFit:
                reason = "the next step changes the form of the state; later ones are traced"
            except Untraceable as error:
                reason = f"the rule could not be traced: {error}"
        return f"eager, because {reason}"

    def inspect(self, data: list[Any]) -> tuple[State, list[Array]]:
        """Check the parameters, and return them with the state that suits them."""
        arrays = checks.checked_parameters(self.parameters, data)
        specs = [None if array is None else checks.spec_of(array) for array in arrays]
        for name, now, before in zip(self.parameters.names, specs, self.specs, strict=False):
            if before is not None and (now is None or now.shape != before.shape):
                raise ValueError(
                    f"parameter {name!r} had shape {before.shape}, and now "
                    f"{f'has shape {now.shape}' if now else 'is None'}; make a new optimizer for it"
                )
        if self.hyperparameters.templates is self._templates and self.specs in (specs, []):
            return self.state, arrays
        return self.state_for(arrays, self.hyperparameters, self.state), arrays

    def _step_carefully(
        self, values: list[Any], settings: list[float], extra: dict[str, Any], extras: Extras
    ) -> None:
        names = self.parameters.names
        state, arrays = self.inspect(values[: len(names)])
        specs = [None if array is None else checks.spec_of(array) for array in arrays]
        gradients = list(map(checks.checked_gradient, names, values[len(names) :], specs))
        self.adopt(state, arrays)
        reason = self._reason_not_to_fuse()
        if reason is None and any(map(callable, tree.leaves(extra))):
            reason = "the rule was given a function to evaluate"
        failure: Exception | None = None
        if reason is None:
            try:
                self._step_fused(arrays, gradients, settings + extras.numbers, extras)
                return
            except DoesNotFit:
                self._misfits += 1
                if self._misfits > MOST_PLANS:
                    failure = Untraceable("its state keeps changing its form")
            except Untraceable as error:
                failure = error
        # A rule's own error comes before any complaint about tracing it.
        changed, state = eager.compute_step(
            self._update(), self.state, arrays, gradients, settings, extra
        )
        if failure is not None:
            reason = f"the rule could not be traced: {failure}"
        if reason is not None and self.options.fused:
            raise ValueError(
                f"fused=True, but {reason}; pass fused=None to run eagerly"
            ) from failure
        if failure is not None and not self._warned:
            warnings.warn(f"running eagerly, because {reason}", RuntimeWarning, stacklevel=4)
            self._warned = True
        with uninterrupted():
            self.state, self._why_eager, self._fused = state, reason, None
            for position, new in changed.items():
                self.parameters.write(position, arrays[position], new)

    def _update(self) -> Update:
        return Update(self.parameters, self.hyperparameters, self.options)

    def _reason_not_to_fuse(self) -> str | None:
        if self.options.fused is not None and not self.options.fused:
            return "fused=False"
        if self.state.evaluates_loss:
            return "the rule evaluates the loss again"
        if self._why_eager is not None:
            return self._why_eager
        if not any(self.specs):
            return "no parameter has data yet"
        try:
            for library in {"numpy", *(spec.place.library for spec in self.specs if spec)}:
                backend_for(library)
        except NoBackend as error:
            return str(error)
        return None

    def _fuse(self, form: Any) -> FusedStep:
        dtypes, settings = self._gradient_dtypes, len(self._settings())
        fused = fusing.fuse(self._update(), self.state, self.specs, dtypes, settings, form)
        without_data = {i for i, spec in enumerate(self.specs * 2) if spec is None}
        self._fused, self._form, self._without_data = fused, form, without_data
        return fused

    def _step_fused(
        self, arrays: list[Array], gradients: list[Array], settings: list[float], extras: Extras
    ) -> None:
        for position, gradient in enumerate(gradients):
            planned = self._gradient_dtypes[position]
            # A wider gradient is converted while it is loaded; a narrower one loses nothing.
            is_float = gradient is not None and dtype_name(gradient.dtype) in _LOADABLE
            if is_float and planned.kind != "c" and not np.can_cast(gradient.dtype, planned):
                wider = np.float64 if gradient.dtype.itemsize == 8 else np.float32
                self._gradient_dtypes[position], self._fused = np.dtype(wider), None
            elif gradient is not None and not is_float and planned.itemsize == 2:
                # It will be copied to the planned dtype, and the step computes in float32.
                self._gradient_dtypes[position], self._fused = np.dtype(np.float32), None
        fused = (
            self._fused if self._fused and extras.form == self._form else self._fuse(extras.form)
        )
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
                        self.parameters.write(
                            live[position], arrays[live[position]], values[position]
                        )


def _carried_over(old: Any, fresh: Any) -> Any:
    if np.shape(old) != np.shape(fresh):
        return fresh
    is_ready = is_array(old) and is_array(fresh) and checks.spec_of(old) == checks.spec_of(fresh)
    return old if is_ready else own_copy(old, like=fresh)


_LOADABLE = ("float16", "bfloat16", "float32", "float64")
