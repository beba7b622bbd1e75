"""OptimizerV2's hooks, and the eager step that calls them in Keras's order."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import optree

from optimcore import tree
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import is_writable
from optimcore.arrays.namespace import Array, astype, at_least_float32, is_array
from optimcore.arrays.wording import brief
from optimcore.compat.counts import COUNTS, write_count
from optimcore.compat.keras import gradients
from optimcore.compat.keras.configuration import Configurable
from optimcore.compat.keras.gradients import Pairs
from optimcore.compat.keras.slots import WithSlots
from optimcore.optimizers.options import Options
from optimcore.optimizers.state.flat import own_copy
from optimcore.optimizers.step import nonfinite
from optimcore.params import checks, frameworks
from optimcore.params.forms import path_of
from optimcore.params.parameters import Parameters
from optimcore.transforms.clipping import clip, clip_by_block_norm, clip_by_global_norm

ApplyState = dict[tuple[str, Any], dict[str, Any]]
"""The coefficients of one step, by device and dtype."""

_HOOKS = (
    "_resource_apply_dense",
    "_prepare",
    "_prepare_local",
    "_decayed_lr",
    "_get_hyper",
    "_transform_unaggregated_gradients",
    "_aggregate_gradients",
    "gradient_aggregator",
    "_transform_gradients",
)
_OURS = "optimcore.compat.keras."
_CLIPPING = {
    "clipvalue": clip,
    "clipnorm": clip_by_block_norm,
    "global_clipnorm": clip_by_global_norm,
}


def _is_ours(hook: Any) -> bool:
    """Go by the globals, since `functools.wraps` copies `__module__`."""
    return str(getattr(hook, "__globals__", {}).get("__name__")).startswith(_OURS)


class WithHooks(WithSlots):
    """The methods that a subclass may replace. With any of them replaced, a step is eager."""

    gradient_transformers: Sequence[Callable[[Pairs], Pairs]] = ()
    _aggregator: Any = None

    def _own_hooks(self) -> list[str]:
        """Return the names of the hooks that a subclass, a keyword or an assignment has set."""
        own = ["gradient_transformers"] if self.gradient_transformers else []
        if type(self).__module__.startswith(_OURS) and self.__dict__.keys().isdisjoint(_HOOKS):
            return own
        return [name for name in _HOOKS if not _is_ours(getattr(self, name))] + own

    def _why_eager(self, variables: Iterable[Any] = ()) -> str | None:
        """Say what keeps a step of the known variables, and of these, from the rule's kernels."""
        if hooks := self._own_hooks():
            return f"it has its own {hooks[0]}"
        is_constrained = any(map(gradients.is_constrained, [*self._variables, *variables]))
        return "a variable has a constraint" if is_constrained else None

    def _check_options(self, asked: Options, variables: Iterable[Any] = ()) -> None:
        refused = [k for k, v in asked.changed().items() if v and not k.startswith("clip_")]
        refused += ["overrides"] * bool(self._hyperparameters.overrides.keys)
        if refused and (reason := self._why_eager(variables)):
            raise ValueError(
                f"{type(self).__name__} cannot honour {', '.join(refused)}, because {reason}; "
                "write the rule as a transformation for that"
            )

    def _check_rule(self) -> None:
        has_none = type(self)._rule is Configurable._rule
        if has_none and "_resource_apply_dense" not in self._own_hooks():
            raise NotImplementedError(f"{type(self).__name__} must define _resource_apply_dense")

    def _prepare(self, var_list: list[Any]) -> ApplyState:
        """Return the coefficients of this step, for each device and dtype of the variables."""
        apply_state: ApplyState = {key: {} for key in map(gradients.device_and_dtype, var_list)}
        for device, dtype in list(apply_state):
            self._prepare_local(device, dtype, apply_state)
        return apply_state

    def _prepare_local(self, var_device: str, var_dtype: Any, apply_state: ApplyState) -> None:
        """Fill `apply_state[var_device, var_dtype]`, here with the rate `lr_t`."""
        apply_state[var_device, var_dtype]["lr_t"] = self._decayed_lr(var_dtype)

    def _fallback_apply_state(self, var_device: str, var_dtype: Any) -> dict[str, Any]:
        """Return the coefficients for a device and a dtype that `apply_state` lacks."""
        apply_state: ApplyState = {(var_device, var_dtype): {}}
        self._prepare_local(var_device, var_dtype, apply_state)
        return apply_state[var_device, var_dtype]

    def _transform_unaggregated_gradients(self, grads_and_vars: Pairs) -> Pairs:
        """Change this rank's own gradients, before the sum."""
        return grads_and_vars

    def _aggregate_gradients(self, grads_and_vars: Pairs) -> Pairs:
        """Call `gradient_aggregator`."""
        return self.gradient_aggregator(grads_and_vars)

    def gradient_aggregator(self, grads_and_vars: Pairs) -> Pairs:
        """Sum over the ranks of `comm`. The keyword of this name puts a function in its place."""
        if not self._aggregator:
            return grads_and_vars
        # Hooks see no `None`, but each rank must bring all variables to the sum.
        padded = [*((None, variable) for variable in self._aggregator.listed), *grads_and_vars]
        grads, variables = gradients.paired(self._aggregator.summed(self, padded))
        by_id = gradients.present(grads, variables)
        self._build_for(variables, by_id, finite=False)
        return [(by_id[id(v)], v) for v in variables if id(v) in by_id]

    def _transform_gradients(self, grads_and_vars: Pairs) -> Pairs:
        """Clip, and then call each of `gradient_transformers`."""
        pairs = list(grads_and_vars)
        for name, limiter in _CLIPPING.items():
            if (limit := self._get_hyper(name)) is not None:
                grads, _ = limiter(limit).update([grad for grad, _ in pairs], None)
                pairs = [(grad, pair[1]) for grad, pair in zip(grads, pairs, strict=True)]
        for transformer in self.gradient_transformers or ():
            pairs = gradients.returned("each of gradient_transformers", transformer(pairs))
        return pairs

    def _rule_arguments(self, coefficients: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments with which the class's rule follows these coefficients."""
        return {"learning_rate": coefficients["lr_t"], "decay": 0.0, "clipnorm": None}

    def _resource_apply_dense(
        self, grad: Array, var: Any, apply_state: ApplyState | None = None
    ) -> None:
        """Update one variable by the class's rule."""
        key = gradients.device_and_dtype(var)
        coefficients = (apply_state or {}).get(key) or self._fallback_apply_state(*key)
        arguments = self._hyperparameters.current[0] | self._rule_arguments(coefficients)
        rule = type(self)._rule(**arguments)
        master = at_least_float32(gradients.array_of(var))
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
        self._assign(var, master + update)

    def _assign(self, var: Any, value: Array) -> None:
        array, position = gradients.array_of(var), self._positions[id(var)]
        moved = astype(value, array.dtype)
        self._stepper.parameters.prepare_write({position: array}, {position: moved})()

    def _constrain(self, var: Any) -> None:
        array = gradients.array_of(var)
        value = frameworks.unwrapped(var.constraint(array))
        if getattr(value, "shape", None) != array.shape:
            raise ValueError(
                f"the constraint of variable {gradients.label(var, self._positions[id(var)])!r} "
                f"must return an array of shape {array.shape}, not {brief(value)}"
            )
        self._assign(var, value)

    def _build_for(self, listed: list[Any], by_id: dict[int, Array], finite: bool = True) -> None:
        """Make slots up to the last new variable with a gradient, unless the step will be refused.

        Those before it get theirs even without a gradient, so that the order is that of `build`.
        """
        if self._with_slots.issuperset(map(self._positions.get, by_id)):
            return
        last = max(
            position
            for position, variable in enumerate(listed)
            if id(variable) in by_id and self._positions.get(id(variable)) not in self._with_slots
        )
        variables = [v for v in listed[: last + 1] if id(v) in by_id or gradients.is_trainable(v)]
        everyone = self._variables + self._unmet(variables)
        parameters = Parameters([everyone], grouped=False)
        self._checked(parameters, [by_id.get(id(variable)) for variable in everyone], finite)
        self._create_all_weights(variables)

    def _checked(self, parameters: Parameters, grads: list[Array], finite: bool) -> list[Array]:
        """Return the gradients as arrays, or raise what a fused step would."""
        grads, options = gradients.checked(parameters, grads), self._options()
        if finite and options.check_finite and not options.skips and options.update_every == 1:
            arrays = checks.checked_parameters(parameters)
            if (position := nonfinite.first_nonfinite(arrays, grads, None)) is not None:
                raise nonfinite.error(parameters.names[position], None, self._count(), False)
        return grads

    def _checked_pairs(self, grads: list[Array], variables: list[Any], finite: bool) -> Pairs:
        """Return the checked pairs that have a gradient, with slots made for their variables."""
        by_id = {id(v): grad for grad, v in zip(grads, variables, strict=True) if grad is not None}
        if not by_id:
            return []
        self._build_for(variables, by_id, finite)
        ordered = list(map(by_id.get, self._positions))
        ordered = self._checked(self._stepper.parameters, ordered, finite)
        return [(ordered[self._positions[id(v)]], v) for v in variables if id(v) in by_id]

    def _apply_with_hooks(
        self, grads_and_vars: Iterable[Any], aggregate: bool, is_summed: bool = False
    ) -> None:
        """Take an eager step. If a hook raises on any rank, every rank undoes it."""
        aggregator = self._aggregator if aggregate or is_summed else None
        together = aggregator.ranks.together if aggregator else contextlib.nullcontext
        # A hook may be there to mend a NaN, so then only what comes out of the hooks is checked.
        is_edited = any("gradient" in name for name in self._own_hooks())
        with contextlib.ExitStack() as undo:
            with together("apply_gradients"):
                self._refuse_while_busy("apply_gradients")
                grads, listed = gradients.paired(grads_and_vars)
                self._check_options(self._options(), listed)
                self._check_rule()
                if aggregator and aggregate:
                    aggregator.listed = listed
                else:
                    gradients.present(grads, listed, stacklevel=5)
                pairs = self._checked_pairs(grads, listed, not is_edited)
                # TensorFlow's `grad += x` makes a new tensor, and leaves the caller's as it was.
                pairs = [(own_copy(grad), variable) for grad, variable in pairs]
                saved = self.weights[1:]
                undo.enter_context(self._undone_on_error([], saved))
                self._hyperparameters.follow_schedules(self._count())
                apply_state = self._prepare([variable for _, variable in pairs])
                if aggregate:
                    pairs = self._through("_transform_unaggregated_gradients", pairs)
            if aggregate:
                pairs = self._through("_aggregate_gradients", pairs)
            with together("apply_gradients"):
                pairs = self._through("_transform_gradients", pairs)
                pairs = self._checked_pairs(*gradients.paired(pairs), True) if pairs else []
                # Variables are copied only now, so that an undo keeps rank 0's first values.
                known = set(map(id, saved))
                late = [weight for weight in self.weights[1:] if id(weight) not in known]
                undo.enter_context(uninterrupted())
                undo.enter_context(self._undone_on_error([var for _, var in pairs], late))
                self._update(pairs, apply_state)
            write_count(self._stepper, self.steps + 1)

    def _through(self, hook: str, pairs: Pairs) -> Pairs:
        return gradients.returned(hook, getattr(self, hook)(pairs))

    def _update(self, pairs: Pairs, apply_state: ApplyState) -> None:
        self._stepper.current_state()
        takes_state = "apply_state" in inspect.signature(self._resource_apply_dense).parameters
        keywords = {"apply_state": apply_state} if takes_state else {}
        for grad, variable in pairs:
            self._resource_apply_dense(grad, variable, **keywords)
            if gradients.is_constrained(variable):
                self._constrain(variable)

    @contextlib.contextmanager
    def _undone_on_error(self, variables: list[Any], weights: list[Array]) -> Iterator[None]:
        """Put these variables and weights back if the block raises. It costs a copy of them."""
        held = list(map(gradients.array_of, variables))
        copies = [(x, own_copy(x)) for x in (*held, *weights) if is_writable(x)]
        own, with_slots = self._own, set(self._with_slots)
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
            self._with_slots = with_slots
            raise
