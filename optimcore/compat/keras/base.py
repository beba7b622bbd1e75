"""`OptimizerV2`: apply gradients, by a fused rule or by a subclass's own method."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import optree

from optimcore import tree
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import is_writable
from optimcore.arrays.namespace import Array, astype, at_least_float32, is_array
from optimcore.compat.keras import gradients
from optimcore.compat.keras.configuration import Configurable
from optimcore.compat.keras.own_state import SubclassState
from optimcore.compat.keras.slots import COUNTS, WithSlots
from optimcore.optimizers import record, upgrade
from optimcore.optimizers.info import StepInfo
from optimcore.optimizers.locking import synchronized
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.options import Options
from optimcore.optimizers.param_groups import ParamGroup
from optimcore.optimizers.state.flat import own_copy
from optimcore.optimizers.step import nonfinite
from optimcore.params import checks, frameworks
from optimcore.params.forms import path_of
from optimcore.params.parameters import Parameters
from optimcore.transforms.clipping import clip, clip_by_block_norm, clip_by_global_norm

_BY_HAND = "it has its own _resource_apply_dense"
_INTERNALS = {"_aggregator", "_first_hyperparameters", "_first_iterations", "_first_options"}
_INTERNALS |= {"_indexed", "_name", "_own", "_positions", "_ranks", "_variables", "_with_slots"}
"""The attributes that a pickle leaves out. Those of a subclass go in as they are."""
_CLIPPING = {
    "clipvalue": clip,
    "clipnorm": clip_by_block_norm,
    "global_clipnorm": clip_by_global_norm,
}


class OptimizerV2(WithSlots):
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
        if kwargs.get("shard"):
            raise ValueError("a Keras optimizer's slots are whole; to shard, use optimcore.Adam")
        self._aggregate_over(kwargs.pop("comm", None), [])
        super().__init__(name, **kwargs)
        self._check_options(self._options())

    def _set_options(self, options: Options, assigned: str) -> None:
        self._check_options(options)
        super()._set_options(options, assigned)

    def _check_options(self, asked: Options) -> None:
        if self._updates_by_hand():
            options = asked.changed()
            refused = [k for k, v in options.items() if v and not k.startswith("clip_")]
            if refused:
                raise ValueError(
                    f"{type(self).__name__} has its own _resource_apply_dense, which cannot honour "
                    f"{', '.join(refused)}; write the rule as a transformation for that"
                )

    def _aggregate_over(self, comm: Any, shared: list[Any]) -> None:
        self._aggregator: Any = None
        if comm is not None:
            from optimcore.compat.keras.aggregation import Aggregator  # It starts MPI.

            self._aggregator = Aggregator(comm, shared)
            self._ranks = self._aggregator.ranks

    def _with_record(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Add a second record, of what exists before there are variables too."""
        if self._variables:
            attributes = super()._with_record(attributes)
            schedulers = [None if x is self._own else x for x in self._schedulers]
            attributes["_optimizer_record"]["schedulers"] = schedulers
        saved = {
            "version": record.VERSION,
            "name": self._name,
            "variables": self._variables,
            "first_iterations": self._first_iterations,
            "with_slots": self._with_slots,
            "options": self._options().changed(),
            "hyperparameters": record.of_hyperparameters(self._hyperparameters),
            "subclass": vars(self._own),
            "comm": self._aggregator and self._aggregator.ranks.comm,
            "shared": self._aggregator and self._aggregator.shared,
        }
        own = {name: value for name, value in attributes.items() if name not in _INTERNALS}
        return own | {"_keras_record": saved}

    def _read_record(self) -> None:
        if "_hyperparameters" in vars(self):
            self.__dict__ = upgrade.keras_attributes(self, vars(self), ParamGroup)
        if (saved := vars(self).pop("_keras_record", None)) is None:
            return
        record.check_version(saved)
        self._name, self._variables = saved["name"], saved["variables"]
        self._first_iterations, self._with_slots = saved["first_iterations"], saved["with_slots"]
        self._positions = {id(variable): i for i, variable in enumerate(self._variables)}
        self._indexed, self._own = None, SubclassState()
        vars(self._own).update(saved["subclass"])
        self._first_options = Options(**saved["options"])
        rule = self._describe(self._class_rule())
        self._first_hyperparameters = record.restore_hyperparameters(rule, saved["hyperparameters"])
        self._aggregate_over(saved["comm"], saved["shared"])
        if self._variables:
            built = self._optimizer_record
            built["schedulers"] = [self._own if x is None else x for x in built["schedulers"]]
            super()._read_record()

    def _updates_by_hand(self) -> bool:
        return type(self)._resource_apply_dense is not OptimizerV2._resource_apply_dense

    @synchronized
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
        self._refuse_while_busy("apply_gradients")
        given, variables = gradients.paired(grads_and_vars)
        by_id = gradients.present(given, variables)
        by_hand = self._updates_by_hand()
        if not by_hand and type(self)._rule is Configurable._rule:
            raise NotImplementedError(f"{type(self).__name__} must define _resource_apply_dense")
        if not self._with_slots.issuperset(map(self._positions.get, by_id)):
            self._build_for(variables, by_id)
        grads = list(map(by_id.get, self._positions))
        if by_hand:
            self._apply_by_hand(grads)
        else:
            Optimizer.step(self, grads)
        return self.steps

    def _build_for(self, listed: list[Any], by_id: dict[int, Array]) -> None:
        """Make slots up to the last new variable with a gradient, unless the step will be refused.

        Those before it get theirs even without a gradient, so that the order is that of `build`.
        """
        last = max(
            position
            for position, variable in enumerate(listed)
            if id(variable) in by_id and self._positions.get(id(variable)) not in self._with_slots
        )
        variables = [v for v in listed[: last + 1] if id(v) in by_id or gradients.is_trainable(v)]
        everyone = self._variables + self._unmet(variables)
        parameters = Parameters([everyone], grouped=False)
        self._checked(parameters, [by_id.get(id(variable)) for variable in everyone])
        self.build(variables)

    def _checked(self, parameters: Parameters, grads: list[Array]) -> list[Array]:
        """Return the gradients as arrays, or raise what a fused step would."""
        grads, options = gradients.checked(parameters, grads), self._options()
        if options.check_finite and not options.skips and options.update_every == 1:
            arrays = checks.checked_parameters(parameters)
            if (position := nonfinite.first_nonfinite(arrays, grads, None)) is not None:
                raise nonfinite.error(parameters.names[position], None, self._count(), False)
        return grads

    def _apply_by_hand(self, grads: list[Array]) -> None:
        grads = self._checked(self._stepper.parameters, grads)
        self._stepper.current_state()
        self._hyperparameters.follow_schedules(self.steps)
        for name, limiter in _CLIPPING.items():
            if (limit := self._get_hyper(name)) is not None:
                grads, _ = limiter(limit).update(grads, None)
        pairs = [(g, v) for g, v in zip(grads, self._variables, strict=True) if g is not None]
        with uninterrupted(), self._undone_on_error([variable for _, variable in pairs]):
            for grad, variable in pairs:
                self._resource_apply_dense(grad, variable)
            self._write_count(self.steps + 1)

    @contextlib.contextmanager
    def _undone_on_error(self, variables: list[Any]) -> Iterator[None]:
        """Put these variables and all weights back if the block raises. It costs a copy of them."""
        held = list(map(gradients.array_of, variables))
        copies = [(x, own_copy(x)) for x in (*held, *self.weights[1:]) if is_writable(x)]
        own = self._own
        count, slots, hyper = len(own.weights), dict(own.slots), dict(own.hyper)
        try:
            yield
        except BaseException:
            for array, copy in copies:
                array[...] = copy
            for variable, array in zip(variables, held, strict=True):
                if gradients.array_of(variable) is not array:
                    frameworks.write_data(variable, array if is_array(array) else np.array(array))
            own.weights[count:], own.slots, own.hyper = [], slots, hyper
            raise

    def _resource_apply_dense(self, grad: Array, var: Any, apply_state: Any = None) -> None:
        """Update one variable by the class's rule. Only a subclass's `super()` call comes here."""
        rule = type(self)._rule(**{**self._hyperparameters.current[0], "clipnorm": None})
        array = gradients.array_of(var)
        master = at_least_float32(array)
        accessors, _, structure = optree.tree_flatten_with_accessor(rule.init(master))
        fields = [path_of(accessor)[-1] for accessor in accessors]
        leaves: list[Any] = [
            self.steps if field in COUNTS else self.get_slot(var, self._slot_names[field])
            for field in fields
        ]
        update, state = rule.update(astype(grad, master.dtype), structure.unflatten(leaves), master)
        for field, slot, new in zip(fields, leaves, tree.leaves(state), strict=True):
            if field not in COUNTS:
                slot[...] = new
        moved = astype(master + update, array.dtype)
        position = self._positions[id(var)]
        self._stepper.parameters.prepare_write({position: array}, {position: moved})()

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

    def explain(self, source: bool = False) -> str:
        """Say how a step runs, as `optimcore.Optimizer` does."""
        if self._updates_by_hand():
            return f"{type(self).__name__}: eager, because {_BY_HAND}"
        return super().explain(source)

    def step_info(self) -> StepInfo:
        """Return what `explain` says as a named tuple."""
        if self._updates_by_hand():
            size = sum(weight.nbytes for weight in self.weights[1:])
            return StepInfo(False, _BY_HAND, 0, 0.0, {}, 0, 0, self.iterations, size)
        return super().step_info()

    def __repr__(self) -> str:
        kind, variables = type(self).__name__, len(self._variables)
        return f"{kind}(name={self._name!r}, {variables} variables, iterations={self.iterations})"
