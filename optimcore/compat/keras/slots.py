"""The variables that a Keras optimizer has met, and the slots and weights kept for them."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from optimcore.arrays import validation
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import HOST
from optimcore.arrays.namespace import Array
from optimcore.compat.counts import write_count
from optimcore.compat.keras import gradients, own_state
from optimcore.compat.keras.configuration import Configurable
from optimcore.optimizers.locking import synchronized
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.state import recoding
from optimcore.optimizers.state.filling import Filling
from optimcore.optimizers.state.flat import FlatState
from optimcore.params.forms import checked_tree
from optimcore.params.parameters import Parameters


class WithSlots(Configurable):
    """Becomes a whole `Optimizer` when it meets its first variables, and grows with later ones."""

    _given_buffers: Any = None

    def __init__(self, name: str, buffers: Any = None, **kwargs: Any) -> None:
        if buffers is not None:
            self._given_buffers = buffers
        super().__init__(name, **kwargs)
        self._positions: dict[int, int] = {}
        self._with_slots: set[int] = set()
        self._indexed: tuple[FlatState, dict[tuple[Any, str], Array]] | None = None
        self._weights = self._own.weights

    @synchronized
    def build(self, var_list: Any) -> None:
        """Make the slots of these variables now, as loading weights or a checkpoint needs."""
        nest, is_first = checked_tree(var_list), not self._variables
        variables = gradients.listed(nest)
        self._meet(variables)
        if is_first and isinstance(nest, dict):
            # Keys, or a model's attributes, fix the order even where the variables' names repeat.
            self._stepper.parameters.ambiguous = False
        positions = dict.fromkeys(self._positions[id(variable)] for variable in variables)
        if fresh := [position for position in positions if position not in self._with_slots]:
            self._create_slots([self._variables[position] for position in fresh])
            self._with_slots.update(fresh)
        self._attach_own_state()

    def _create_all_weights(self, var_list: Any) -> None:
        """Call `build`. A step comes here when it has new variables."""
        self._create_hypers()
        self.build(var_list)

    def _create_hypers(self) -> None:
        """Do nothing, since hyperparameters need no variables here."""

    def _unmet(self, variables: list[Any]) -> list[Any]:
        return list({id(v): v for v in variables if id(v) not in self._positions}.values())

    def _meet(self, variables: list[Any]) -> None:
        everyone = self._variables + self._unmet(variables)
        if self._variables and len(everyone) == len(self._variables):
            return
        parameters = Parameters([everyone], grouped=False)
        gradients.checked(parameters, [None] * len(everyone))
        with uninterrupted():
            if self._variables:
                self._refuse_while_averaged("build")
                hyperparameters = self._hyperparameters.copy()
                hyperparameters.match(parameters)
                self._stepper.reconfigure(hyperparameters, parameters)
            else:
                given, options = self._hyperparameters.given[0], self._first_options.changed()
                options["buffers"] = self._given_buffers
                overrides = self._hyperparameters.overrides
                entries = zip(overrides.keys, overrides.given, overrides.options, strict=True)
                options["overrides"] = {key: values | local for key, values, local in entries}
                Optimizer.__init__(self, everyone, type(self)._rule, given, **options)
                write_count(self._stepper, self._first_iterations)
            self._variables = everyone
            self._positions = {id(variable): i for i, variable in enumerate(everyone)}

    def _attach_own_state(self) -> None:
        own = self._own
        if self._variables and (own.weights or own.hyper) and own not in self._schedulers:
            self._attach(own)

    def _create_slots(self, var_list: list[Any]) -> None:
        """Call `add_slot` for variables that are seen for the first time."""

    @property
    def iterations(self) -> int:
        """The number of updates applied, which all variables share. It can be assigned."""
        return self._count()

    @iterations.setter
    @synchronized
    def iterations(self, value: Any) -> None:
        self._first_iterations = validation.whole("iterations", value)
        if self._variables:
            write_count(self._stepper, self._first_iterations)

    def _rule_slots(self) -> dict[tuple[Any, str], Array]:
        """Return the rule's arrays or codes, by position and slot name, in `weights`' order."""
        if not self._variables:
            return {}
        stepper = self._stepper
        state = stepper.state if stepper.is_up_to_date() else stepper.current_state()
        if self._indexed is None or self._indexed[0] is not state:
            own = list(map(state.of_parameter, range(len(self._variables))))
            order = [(i, name) for name in self._slot_names.values() for i in range(len(own))]
            self._indexed = state, {(i, name): own[i][name] for i, name in order if name in own[i]}
        return self._indexed[1]

    @synchronized
    def add_slot(
        self, var: Any, slot_name: str, initializer: Any = "zeros", shape: Any = None
    ) -> Array:
        """Return a variable's slot, made now if it has none of that name.

        Args:
            var: The variable.
            slot_name: The slot's name.
            initializer: `"zeros"`, `"ones"`, a value, or a function of `shape` and `dtype`.
            shape: The slot's shape, if it is not the variable's.
        """
        self._meet([var])
        key = self._positions[id(var)], slot_name
        if key not in self._rule_slots() and key not in self._own.slots:
            slot = own_state.initial_slot(initializer, shape, gradients.array_of(var))
            self._own.slots[key] = slot
            self._own.weights.append(slot)
            self._attach_own_state()
        return self.get_slot(var, slot_name)

    @synchronized
    def add_weight(
        self,
        name: str,
        shape: Any = (),
        dtype: Any = None,
        initializer: Any = "zeros",
        trainable: bool | None = None,
        synchronization: Any = None,
        aggregation: Any = None,
    ) -> Array:
        """Return a new NumPy array, float32 by default, that is kept among `weights`.

        `initializer` is as for `add_slot`. The later arguments mean nothing here.
        """
        weight = own_state.initial_array(initializer, shape or (), np.dtype(dtype or "float32"))
        self._own.weights.append(weight)
        self._attach_own_state()
        return weight

    @synchronized
    def get_slot(self, var: Any, slot_name: str) -> Array:
        """Return a slot's own array. A step may replace it, so ask again after each.

        A slot that `state_dtype` has coded gives a copy of its values, which cannot be written to.
        """
        key: Any = self._positions.get(id(var)), slot_name
        for slots in (self._own.slots, self._rule_slots()):
            if key in slots:
                return recoding.shown(slots[key])
        raise KeyError(
            f"this variable has no slot {slot_name!r}; the slots {self.get_slot_names()} are made "
            "at its first gradient, or by build(var_list)"
        )

    def get_slot_names(self) -> list[str]:
        """Return the names of the slots made so far."""
        return list(dict.fromkeys(name for _, name in [*self._rule_slots(), *self._own.slots]))

    @property
    def weights(self) -> list[Array]:
        """A copy of `iterations`, the rule's slots name by name, and then a subclass's own."""
        return list(map(recoding.shown, self._stored_weights()))

    def _stored_weights(self) -> list[Any]:
        count = [np.array(self.steps, np.int64)] if self._variables else []
        return [*count, *self._rule_slots().values(), *self._own.distinct()]

    def variables(self) -> list[Array]:
        """Return `weights`."""
        return self.weights

    @synchronized
    def get_weights(self) -> list[Array]:
        """Return copies of `weights`, as NumPy arrays."""
        return [HOST.copy(recoding.shown(weight)) for weight in self._stored_weights()]

    @synchronized
    def set_weights(self, weights: Iterable[Any]) -> None:
        """Take over what `get_weights` returned. If a count or a shape differs, nothing changes."""
        self._refuse_while_busy("set_weights")
        given, ours = list(weights), self._stored_weights()
        outlines = list(map(recoding.outline, ours))
        values = own_state.checked_values(outlines, given, f"optimizer {self._name!r}")
        count = validation.whole("iterations", given[0]) if self._variables else self._count()
        filling = Filling()
        for weight, value in zip(ours, values, strict=True):
            recoding.fill(filling, weight, value)
        with uninterrupted():
            filling.write()
            self.iterations = count

    @synchronized
    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state and the numeric hyperparameters, a subclass's included."""
        return {**super().state_dict(), "subclass": self._own.state_dict()}

    @synchronized
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a copy of what `state_dict` returned. If anything differs, nothing changes."""
        with uninterrupted(), contextlib.ExitStack() as undo:
            undo.callback(self._own.load_state_dict, self._own.state_dict())
            if isinstance(state_dict, Mapping):
                self._own.load_state_dict(state_dict.get("subclass"))
            super().load_state_dict(state_dict)
            undo.pop_all()
