"""`OptimizerV2`: variables that arrive with their gradients, and the slots kept for them."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import optree

from optimcore import tree, validation
from optimcore.compat.keras import gradients, own_state
from optimcore.compat.keras.configuration import Configurable
from optimcore.interrupts import uninterrupted
from optimcore.memory import HOST
from optimcore.namespace import Array, astype, at_least_float32
from optimcore.optimizers.forms import as_tree, path_of
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.parameters import Parameters
from optimcore.optimizers.state import State
from optimcore.transforms.clipping import clip, clip_by_block_norm, clip_by_global_norm

_COUNTS = ("steps", "iterations", "count")
_CLIPPING = {
    "clipvalue": clip,
    "clipnorm": clip_by_block_norm,
    "global_clipnorm": clip_by_global_norm,
}


class OptimizerV2(Configurable):
    """The base of Keras's legacy optimizers. A variable is a parameter object or a plain array.

    A subclass may define `_create_slots(var_list)`, `_resource_apply_dense(grad, var)` and
    `get_config`, as in Keras. One with its own `_resource_apply_dense` runs eagerly.

    Args:
        name: Kept for `get_config`.
        **kwargs: `clipvalue` limits each element, and then `clipnorm` each gradient's norm or
            `global_clipnorm` that of all. `decay` divides the rate by `1 + decay * iterations`.
            `lr` stands for `learning_rate`. With `comm`, `apply_gradients` sums over its ranks.
            The other options, but for `shard`, are those of `optimcore.Optimizer`.
    """

    def __init__(self, name: str, **kwargs: Any) -> None:
        self._aggregator = None
        if kwargs.get("shard"):
            raise ValueError("a Keras optimizer's slots are whole; to shard, use optimcore.Adam")
        if (comm := kwargs.pop("comm", None)) is not None:
            from optimcore.compat.keras.aggregation import Aggregator  # It starts MPI.

            self._aggregator = Aggregator(comm)
        super().__init__(name, **kwargs)
        self._positions: dict[int, int] = {}
        self._with_slots: set[int] = set()
        self._indexed: tuple[State, dict[tuple[Any, str], Array]] | None = None
        self._weights = self._own.weights
        self._ranks = self._aggregator.ranks if self._aggregator else None
        if self._updates_by_hand():
            options = self._options().changed()
            refused = [k for k, v in options.items() if v and not k.startswith("clip_")]
            if refused:
                raise ValueError(
                    f"{type(self).__name__} has its own _resource_apply_dense, which cannot honour "
                    f"{', '.join(refused)}; write the rule as a transformation for that"
                )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._positions = {id(variable): i for i, variable in enumerate(self._variables)}

    def _updates_by_hand(self) -> bool:
        return type(self)._resource_apply_dense is not OptimizerV2._resource_apply_dense

    def build(self, var_list: Any) -> None:
        """Make the slots of these variables now, as loading weights or a checkpoint needs."""
        nest, is_first = as_tree(var_list), not self._variables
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

    _create_all_weights = build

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
                self._stepper.reconfigure(parameters=parameters)
            else:
                given, options = self._hyperparameters.given[0], self._first_options.changed()
                Optimizer.__init__(self, everyone, type(self)._rule, given, **options)
                self._write_count(self._first_iterations)
            self._variables = everyone
            self._positions = {id(variable): i for i, variable in enumerate(everyone)}

    def _attach_own_state(self) -> None:
        own = self._own
        if self._variables and (own.weights or own.hyper) and own not in self._schedulers:
            self._schedulers.append(own)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> int:
        """Take one step, and return `iterations`.

        Args:
            grads_and_vars: Pairs of a gradient and its variable. A gradient of `None` is dropped
                with a warning; all of them `None` is an error.
            name: Names an operation in TensorFlow, and means nothing here.
            experimental_aggregate_gradients: Whether to sum over the ranks of `comm`, before any
                clipping. Without `comm` there is nothing to sum.
        """
        if self._aggregator and experimental_aggregate_gradients:
            grads_and_vars = self._aggregator.summed(self, grads_and_vars)
        given, variables = gradients.present(grads_and_vars)
        by_hand = self._updates_by_hand()
        if not by_hand and type(self)._rule is Configurable._rule:
            raise NotImplementedError(f"{type(self).__name__} must define _resource_apply_dense")
        by_id = dict(zip(map(id, variables), given, strict=True))
        if not self._with_slots.issuperset(map(self._positions.get, by_id)):
            # A step that is going to be refused must not leave slots behind.
            everyone = self._variables + self._unmet(variables)
            parameters = Parameters([everyone], grouped=False)
            gradients.checked(parameters, [by_id.get(id(variable)) for variable in everyone])
            self.build(variables)
        grads = list(map(by_id.get, self._positions))
        if by_hand:
            self._apply_by_hand(grads)
        else:
            Optimizer.step(self, grads)
        return self.steps

    def _apply_by_hand(self, grads: list[Array]) -> None:
        grads = gradients.checked(self._stepper.parameters, grads)
        self._stepper.current_state()
        self._hyperparameters.follow_schedules(self.steps)
        for name, limiter in _CLIPPING.items():
            if (limit := self._get_hyper(name)) is not None:
                grads, _ = limiter(limit).update(grads, None)
        with uninterrupted():
            for grad, variable in zip(grads, self._variables, strict=True):
                if grad is not None:
                    self._resource_apply_dense(grad, variable)
            self._write_count(self.steps + 1)

    def _create_slots(self, var_list: list[Any]) -> None:
        """Call `add_slot` for variables that are seen for the first time."""

    def _resource_apply_dense(self, grad: Array, var: Any, apply_state: Any = None) -> None:
        """Update one variable by the class's rule. Only a subclass's `super()` call comes here."""
        rule = type(self)._rule(**{**self._hyperparameters.current[0], "clipnorm": None})
        array = gradients.array_of(var)
        master = at_least_float32(array)
        accessors, _, structure = optree.tree_flatten_with_accessor(rule.init(master))
        fields = [path_of(accessor)[-1] for accessor in accessors]
        leaves: list[Any] = [
            self.steps if field in _COUNTS else self.get_slot(var, self._slot_names[field])
            for field in fields
        ]
        update, state = rule.update(astype(grad, master.dtype), structure.unflatten(leaves), master)
        for field, slot, new in zip(fields, leaves, tree.leaves(state), strict=True):
            if field not in _COUNTS:
                slot[...] = new
        moved = astype(master + update, array.dtype)
        self._stepper.parameters.write(self._positions[id(var)], array, moved)

    def minimize(
        self,
        loss: Any,
        var_list: Any,
        grad_loss: None = None,
        name: str | None = None,
        tape: None = None,
    ) -> int:
        """Call `loss` if it is callable, then its `backward()`, and apply each `.grad`.

        `var_list` may be a function, for variables that the first forward pass makes.
        """
        if grad_loss is not None or tape is not None:
            raise TypeError(
                "there is no tape, so tape and grad_loss must be None; weight the loss itself, or "
                "call apply_gradients(zip(grads, variables))"
            )
        return self.apply_gradients(gradients.differentiate(loss, var_list), name=name)

    def get_gradients(self, loss: Any, params: Any) -> list[Array]:
        """Return the unclipped gradients of `loss`, which must reach all of `params`."""
        pairs = gradients.differentiate(loss, params)
        for position, (grad, variable) in enumerate(pairs):
            if grad is None:
                raise ValueError(
                    f"variable {gradients.label(variable, position)!r} has None for its gradient; "
                    "leave it out, or call minimize, which passes over it"
                )
        return [grad for grad, _ in pairs]

    def get_updates(self, loss: Any, params: Any) -> list[int]:
        """Apply `get_gradients` at once, as there is no graph, and return `[iterations]`."""
        variables = gradients.listed(params)
        grads = self.get_gradients(loss, variables)
        return [self.apply_gradients(zip(grads, variables, strict=True))]

    @property
    def iterations(self) -> int:
        """The number of updates applied, which all variables share. It can be assigned."""
        return self._count()

    @iterations.setter
    def iterations(self, value: Any) -> None:
        self._first_iterations = validation.whole("iterations", value)
        if self._variables:
            self._write_count(self._first_iterations)

    def _write_count(self, count: int) -> None:
        state = self._stepper.current_state()
        leaves = [
            count if address.parameter is None and address.key in _COUNTS else leaf
            for address, leaf in zip(state.addresses, state.leaves(), strict=True)
        ]
        state.numbers[:] = state.split(leaves)[1]

    def _rule_slots(self) -> dict[tuple[Any, str], Array]:
        """Return the rule's live arrays, by position and slot name, in the order of `weights`."""
        if not self._variables:
            return {}
        stepper = self._stepper
        is_stale = stepper.templates is not self._hyperparameters.templates
        state = stepper.current_state() if is_stale else stepper.state
        if self._indexed is None or self._indexed[0] is not state:
            keys = zip(state.owners, (address.key for address in state.addresses), strict=True)
            found = dict(zip(keys, state.leaves(), strict=True))
            order = [(i, n) for n in self._slot_names.values() for i in range(len(self._variables))]
            self._indexed = state, {key: found[key] for key in order if key in found}
        return self._indexed[1]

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

    def get_slot(self, var: Any, slot_name: str) -> Array:
        """Return a slot's own array. A step may replace it, so ask again after each."""
        key: Any = self._positions.get(id(var)), slot_name
        for slots in (self._own.slots, self._rule_slots()):
            if key in slots:
                return slots[key]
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
        count = [np.array(self.steps, np.int64)] if self._variables else []
        return [*count, *self._rule_slots().values(), *self._own.distinct()]

    def variables(self) -> list[Array]:
        """Return `weights`."""
        return self.weights

    def get_weights(self) -> list[Array]:
        """Return copies of `weights`, as NumPy arrays."""
        return [HOST.copy(weight) for weight in self.weights]

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Take over what `get_weights` returned. If a count or a shape differs, nothing changes."""
        given, ours = list(weights), self.weights
        values = own_state.checked_values(ours, given, f"optimizer {self._name!r}")
        count = validation.whole("iterations", given[0]) if self._variables else self._count()
        with uninterrupted():
            for weight, value in zip(ours, values, strict=True):
                weight[...] = value
            self.iterations = count

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Step all variables seen so far, as `optimcore.Optimizer` does."""
        if self._updates_by_hand() or type(self)._rule is Configurable._rule:
            raise TypeError("step() would pass over _resource_apply_dense; call apply_gradients")
        if self._aggregator:
            raise TypeError("step() would not sum over the ranks; call apply_gradients")
        return super().step(*args, **kwargs)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Refuse, since Keras has no groups."""
        raise TypeError("a Keras optimizer has no groups; pass new variables to apply_gradients")

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state and the numeric hyperparameters, a subclass's included."""
        return {**super().state_dict(), "subclass": self._own.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a copy of what `state_dict` returned. If anything differs, nothing changes."""
        with uninterrupted(), contextlib.ExitStack() as undo:
            undo.callback(self._own.load_state_dict, self._own.state_dict())
            if isinstance(state_dict, Mapping):
                self._own.load_state_dict(state_dict.get("subclass"))
            super().load_state_dict(state_dict)
            undo.pop_all()

    def explain(self, source: bool = False) -> str:
        """Say how a step runs, as `optimcore.Optimizer` does."""
        if self._updates_by_hand():
            return f"{type(self).__name__}: eager, because it has its own _resource_apply_dense"
        return super().explain(source)

    def __repr__(self) -> str:
        kind, variables = type(self).__name__, len(self._variables)
        return f"{kind}(name={self._name!r}, {variables} variables, iterations={self.iterations})"
