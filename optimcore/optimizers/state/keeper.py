"""Hold an optimizer's state, and keep it in line with the parameters and hyperparameters."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from optimcore.arrays.memory import collector_paused
from optimcore.arrays.namespace import Array
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.options import Options
from optimcore.optimizers.state import frozen, initial
from optimcore.optimizers.state.first_values import FirstValues
from optimcore.optimizers.state.flat import STEPS, FlatState
from optimcore.optimizers.state.reset import prepare_reset
from optimcore.optimizers.state.restart import restarted
from optimcore.optimizers.step import coding_checks, lazy
from optimcore.optimizers.step.function import StepFunction
from optimcore.params import checks
from optimcore.params.parameters import Parameters


class _Start(NamedTuple):
    """The groups from `group` on get their first update at this step."""

    group: int
    step: int


class StateKeeper:
    """The base of `Stepper`.

    Attributes:
        state: The state. It records the step function and the parameters that it was made for.
        first_values: What `opt.state` has shown for the frozen parameters.
        spoiled: With several ranks, the error that a micro-batch of this window met.
    """

    spoiled: Exception | None = None

    def __init__(
        self,
        parameters: Parameters,
        hyperparameters: Hyperparameters,
        options: Options,
        state: FlatState | None = None,
    ) -> None:
        # The cached steps whose keys hold but for the arguments of `step`, the last used first.
        self._fast_path: list[Any] = []
        if state is None:
            function = StepFunction(parameters, hyperparameters.static_args, options)
            arrays = checks.checked_parameters(parameters)
            dynamic_args, everyone = hyperparameters.dynamic_args, range(len(arrays))
            coding_checks.check_libraries(function, arrays)
            coding_checks.check_moments(function, hyperparameters, arrays)
            state = self._state_without(everyone, function, dynamic_args, arrays)
        self.restore(state, hyperparameters)

    @property
    def steps(self) -> int:
        """The number of updates applied."""
        return int(self.state.numbers[STEPS])

    def is_starting(self) -> bool:
        """Whether some group has yet to get its first update."""
        return self.steps == self._start.step

    def start_from(self, arrays: list[Array]) -> None:
        """Have such groups start from these weights."""
        if self.is_starting():
            dynamic_args, trained = self.hyperparameters.dynamic_args, self.state.trained(arrays)
            self.adopt(restarted(self.state, dynamic_args, trained, self._start.group))

    def current_state(self) -> FlatState:
        """Return the state, brought in line with the parameters and hyperparameters of now."""
        self.reconfigure()
        self.keep_written()
        return self.state

    def keep_written(self) -> None:
        """Unfreeze the parameters whose first values the user has written to."""
        if written := self.first_values.written(self.state):
            arrays = checks.checked_parameters(self.parameters)
            self.adopt(self.state_for(arrays, without=self.state.frozen - written))

    def is_up_to_date(self) -> bool:
        """Whether the state was made for the present static arguments."""
        made_for = self.state.function.static_args
        return made_for is (now := self.hyperparameters.static_args) or made_for == now

    @collector_paused
    def state_for(
        self,
        arrays: list[Array],
        hyperparameters: Hyperparameters | None = None,
        parameters: Parameters | None = None,
        options: Options | None = None,
        without: Collection[int] | None = None,
    ) -> FlatState:
        """Return the state that suits these checked arrays and any new parts. Nothing changes.

        `without` are the parameters to leave frozen; by default, those that are, and new ones.
        """
        hyperparameters, old = hyperparameters or self.hyperparameters, self.state
        function = StepFunction(
            parameters or self.parameters, hyperparameters.static_args, options or self.options
        )
        specs = checks.specs_of(arrays)
        if without is None:
            without = old.frozen.union(range(len(old.specs), len(specs)))
        is_same = specs == old.specs and function == old.function
        if is_same and without == old.frozen:
            return old
        for name, now, before in zip(function.parameters.names, specs, old.specs, strict=False):
            if before is not None and (now is None or now.shape != before.shape):
                raise ValueError(
                    f"parameter {name!r} had shape {before.shape}, and now "
                    f"{f'has shape {now.shape}' if now else 'is None'}; make a new optimizer for it"
                )
        if not is_same:
            coding_checks.check_libraries(function, arrays)
            in_force = self.hyperparameters, self.options
            coding_checks.check_moments(function, hyperparameters, arrays, in_force)
        fresh = self._state_without(
            without, function, hyperparameters.dynamic_args, arrays, is_vetted=is_same
        )
        return initial.carry_over(old, fresh, self.first_values.of_frozen(old))

    def _state_without(
        self,
        without: Collection[int],
        function: StepFunction,
        dynamic_args: Sequence[float],
        arrays: list[Array],
        is_vetted: bool = False,
    ) -> FlatState:
        are_lazy = lazy.asked_for(function)
        if not (without and frozen.is_possible(function, dynamic_args)):
            state = self._first_state(function, dynamic_args, arrays, frozenset())
            if are_lazy:
                lazy.check_state(state, are_lazy)
            return state
        if not is_vetted:  # A rule refuses a parameter now, rather than at its first gradient.
            whole = initial.unallocated(function, dynamic_args, arrays)
            if are_lazy:
                owners = initial.owners_of(function, dynamic_args, arrays)
                specs = checks.specs_of(arrays)
                lazy.check_state(FlatState(whole, function, specs, owners), are_lazy)
        return self._first_state(function, dynamic_args, arrays, frozenset(without))

    def _first_state(
        self,
        function: StepFunction,
        dynamic_args: Sequence[float],
        arrays: list[Array],
        without: frozenset[int],
    ) -> FlatState:
        return initial.first_state(function, dynamic_args, arrays, without)

    def prepare_reset(
        self, positions: Collection[int] | None, is_loading: bool = False
    ) -> Callable[[], None]:
        """Return the function that gives these parameters, or all, their first state again.

        With `is_loading`, it replaces all their own state, and none that is shared.
        """
        old, arrays = self.current_state(), checks.checked_parameters(self.parameters)
        dynamic_args = self.hyperparameters.dynamic_args
        fresh = self._first_state(old.function, dynamic_args, arrays, old.frozen)
        state, filling = prepare_reset(old, fresh, positions, is_loading)

        def commit() -> None:
            filling.write()
            self.adopt(state)
            if positions is None:
                self.spoiled = None

        return commit

    def adopt(self, state: FlatState, hyperparameters: Hyperparameters | None = None) -> None:
        """Go on from `state`, and with the parameters and options that it was made for."""
        if hyperparameters is None and state is self.state:
            return
        hyperparameters = hyperparameters or self.hyperparameters
        hyperparameters.on_static_change = self._fast_path.clear
        self._fast_path.clear()
        function = state.function
        # With no call among these assignments, KeyboardInterrupt cannot leave a partial update.
        self.state: FlatState = state
        self.hyperparameters: Hyperparameters = hyperparameters
        self.parameters: Parameters = function.parameters
        self.options: Options = function.options
        self.needs_keywords = state.evaluates_loss or function.options.comm is not None

    def restore(self, state: FlatState, hyperparameters: Hyperparameters) -> None:
        """Go on from what was loaded."""
        self.spoiled, self.first_values = None, FirstValues()
        self._start = _Start(group=0, step=0)
        self.adopt(state, hyperparameters)

    def reconfigure(
        self,
        hyperparameters: Hyperparameters | None = None,
        parameters: Parameters | None = None,
        options: Options | None = None,
    ) -> None:
        """Replace the hyperparameters, the parameters or the options, unless that is refused."""
        parameters = parameters or self.parameters
        arrays = checks.checked_parameters(parameters)
        state = self.state_for(arrays, hyperparameters, parameters, options)
        if len(parameters.trees) > len(self.parameters.trees) and not self.is_starting():
            self._start = _Start(len(self.parameters.trees), self.steps)
        self.adopt(state, hyperparameters)

    def of_own_state(
        self, function: Callable[[Array, dict[str, Any]], Array], weights: list[Array]
    ) -> list[Array]:
        """Apply an elementwise function to each parameter's `weights` and own state by key."""
        self.current_state()
        self.start_from(checks.checked_parameters(self.parameters))
        return [function(x, self.state.of_parameter(i)) for i, x in enumerate(weights)]
