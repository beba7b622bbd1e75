"""Hold an optimizer's state, and keep it in line with the parameters and the hyperparameters."""

import copy
from typing import Any, NamedTuple

import numpy as np

from optimcore.arrays.arena import Arena
from optimcore.arrays.namespace import Array, is_array
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.options import Options
from optimcore.optimizers.state.flat import LOSS_SCALE, STEPS, FlatState, find_owners, own_copy
from optimcore.optimizers.step import eager
from optimcore.optimizers.step.function import StepFunction
from optimcore.optimizers.step.runner import Runner
from optimcore.params import checks
from optimcore.params.checks import Spec
from optimcore.params.parameters import Parameters

NO_GRADIENT = "step() found no gradient, and changed nothing; was backward() called?"


class Inspected(NamedTuple):
    """Parameters that have been checked, and the state that suits them."""

    state: FlatState
    arrays: list[Array]
    specs: list[Spec | None]


class Stepper:
    """All of an optimizer that lives in one process. `distributed` extends it to several.

    Attributes:
        specs: What the state was made for. A change makes a new list.
        templates: The hyperparameters' templates that it was made for.
    """

    def __init__(
        self, parameters: Parameters, hyperparameters: Hyperparameters, options: Options
    ) -> None:
        self.parameters, self.hyperparameters, self.options = parameters, hyperparameters, options
        self.runner = Runner()
        arrays = checks.checked_parameters(parameters, parameters.data())
        self.state = self.state_for(arrays, hyperparameters, None)
        self.specs = checks.specs_of(arrays)
        self.templates: Any = hyperparameters.templates

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "specs": []}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        # The pickles of earlier releases have no runner, and another name for the templates.
        vars(self).update({"runner": Runner(), "templates": saved.get("_templates")} | saved)

    @property
    def steps(self) -> int:
        """The number of updates applied."""
        return int(self.state.numbers[STEPS])

    @property
    def loss_scale(self) -> float:
        """What the next gradients are taken to be multiplied by."""
        if self.options.scales_dynamically:
            return float(self.state.numbers[LOSS_SCALE])
        return float(self.options.loss_scale or 1.0)

    def step(self, values: list[Any], extra: dict[str, Any] | None, is_batch: bool = True) -> None:
        """Take a step, given each parameter's data and then each gradient, all unchecked."""
        self.runner.step(self, values, extra, is_batch)

    def fail(self, error: Exception) -> None:
        """Deal with an error that came before there were gradients to step with."""
        raise error

    def explain(self, source: bool) -> str:
        """Say how the next step will run."""
        return self.runner.explain(self, source)

    def update(self) -> StepFunction:
        """Return the step as a pure function."""
        return StepFunction(self.parameters, self.hyperparameters, self.options)

    def settings(self, is_batch: bool = True) -> list[float]:
        """Return the numbers that this function takes."""
        return self.hyperparameters.settings + [float(is_batch)] * (self.options.update_every > 1)

    def current_state(self) -> FlatState:
        """Return the state, brought in line with the parameters and hyperparameters of now."""
        self.adopt(self.inspect(self.parameters.data()))
        return self.state

    def whole_average(self) -> list[Array]:
        """Return the moving average of each parameter."""
        return self.parameters.from_trees(self.current_state().whole().average)

    def ready_to_save(self) -> dict[str, Any]:
        """Bring the state up to date, and return what other ranks must agree with."""
        self.current_state()
        return {"the number of steps": self.steps}

    def whole_state(self) -> FlatState:
        """Return the state as a file holds it."""
        return self.state

    def inspect(self, data: list[Any]) -> Inspected:
        """Check the parameters, and find the state that suits them. Nothing changes."""
        arrays = checks.checked_parameters(self.parameters, data)
        specs = checks.specs_of(arrays)
        for name, now, before in zip(self.parameters.names, specs, self.specs, strict=False):
            if before is not None and (now is None or now.shape != before.shape):
                raise ValueError(
                    f"parameter {name!r} had shape {before.shape}, and now "
                    f"{f'has shape {now.shape}' if now else 'is None'}; make a new optimizer for it"
                )
        if self.hyperparameters.templates is self.templates and self.specs in (specs, []):
            return Inspected(self.state, arrays, specs)
        return Inspected(self.state_for(arrays, self.hyperparameters, self.state), arrays, specs)

    def adopt(self, inspected: Inspected) -> None:
        """Make this state the current one."""
        state, _, specs = inspected
        if state is not self.state or not self.specs:
            # With no call among these, Ctrl-C cannot come between them.
            self.state, self.specs, self.templates = state, specs, self.hyperparameters.templates

    def restore(self, loaded: Inspected) -> None:
        """Go on from a state that was loaded."""
        self.adopt(loaded)

    def state_for(
        self, arrays: list[Array], hyperparameters: Hyperparameters, old: FlatState | None
    ) -> FlatState:
        """Make a first state, and carry over to it whatever of `old` has a place in it."""
        update = StepFunction(self.parameters, hyperparameters, self.options)
        state = self._first_state(update, list(map(eager.read_only, arrays)), old)
        if state.evaluates_loss:
            self._refuse_options_of_a_search(len(hyperparameters.given))
        if old is None:
            return state
        kept = dict(zip(old.addresses, old.leaves(), strict=True))
        pairs = zip(state.addresses, state.leaves(), strict=True)
        return state.holding([_carried_over(kept.get(address, x), x) for address, x in pairs])

    def _first_state(
        self, update: StepFunction, arrays: list[Array], old: FlatState | None
    ) -> FlatState:
        with Arena(arrays).in_use():
            owners = find_owners(update.init, arrays)
        arena = Arena(arrays)
        with arena.in_use():
            state = update.lay_out(update.init(arrays), arrays, owners)
        leaves = state.leaves()
        state.arrays = []
        for position, leaf in enumerate(leaves):
            # All but new zeros are copied: a leaf may be a parameter, or stand in two places.
            leaves[position] = leaf if arena.claim(leaf) else own_copy(leaf)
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
        trial = self._reconfigured(parts)
        vars(self.hyperparameters).update(vars(trial.hyperparameters))
        vars(self).update(vars(trial), hyperparameters=self.hyperparameters)

    def _reconfigured(self, parts: dict[str, Any]) -> Any:
        trial = copy.copy(self)
        vars(trial).update(parts, templates=None, specs=self.specs)
        trial.current_state()
        return trial


def _carried_over(old: Any, fresh: Any) -> Any:
    if np.shape(old) != np.shape(fresh):
        return fresh
    is_ready = is_array(old) and is_array(fresh) and checks.spec_of(old) == checks.spec_of(fresh)
    return old if is_ready else own_copy(old, like=fresh)
