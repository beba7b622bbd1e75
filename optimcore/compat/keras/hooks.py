"""OptimizerV2's hooks, and the eager step that calls them in Keras's order."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import optree

from optimcore import tree
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import is_writable
from optimcore.arrays.namespace import Array, astype, at_least_float32, is_array
from optimcore.arrays.sparse import Rows
from optimcore.arrays.wording import brief
from optimcore.compat.counts import COUNTS, write_count
from optimcore.compat.keras import gradients, rows
from optimcore.compat.keras.configuration import Configurable
from optimcore.compat.keras.gradients import Pairs
from optimcore.compat.keras.slots import WithSlots
from optimcore.optimizers.options import Options
from optimcore.optimizers.state.flat import own_copy
from optimcore.optimizers.step import nonfinite
from optimcore.params import checks, frameworks, sparse_formats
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
_SPARSE_HOOKS = ("_resource_apply_sparse_duplicate_indices", "_resource_apply_sparse")
"""These make eager only a step that has a sparse gradient."""
_OURS = "optimcore.compat.keras."
_CLIPPING = {
    "clipvalue": clip,
    "clipnorm": clip_by_block_norm,
    "global_clipnorm": clip_by_global_norm,
}


def _is_ours(hook: Any) -> bool:
    """Go by the globals, since `functools.wraps` copies `__module__`."""
    return str(getattr(hook, "__globals__", {}).get("__name__")).startswith(_OURS)


def _state_keyword(hook: Any, apply_state: ApplyState | None) -> dict[str, Any]:
    """As in Keras, a hook gets `apply_state` only if it names it."""
    takes_state = "apply_state" in inspect.signature(hook).parameters
    return {"apply_state": apply_state} if takes_state else {}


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

    def _sparse_hooks(self, grads: Iterable[Any] | None = None) -> list[str]:
        """Return the names of the sparse hooks that are set, unless all these `grads` are dense."""
        own = [name for name in _SPARSE_HOOKS if not _is_ours(getattr(self, name))]
        return own if own and (grads is None or any(map(sparse_formats.is_sparse, grads))) else []

    def _why_eager(self, variables: Iterable[Any] = (), grads: Iterable[Any] = ()) -> str | None:
        """Say what keeps a step of the known variables, and of these, from the rule's kernels."""
        if hooks := self._own_hooks() + self._sparse_hooks(grads):
            return f"it has its own {hooks[0]}"
        is_constrained = any(map(gradients.is_constrained, [*self._variables, *variables]))
        return "a variable has a constraint" if is_constrained else None

    def _check_options(
        self, asked: Options, variables: Iterable[Any] = (), grads: Iterable[Any] = ()
    ) -> None:
        honoured = ("clip_norm", "clip_value", "lazy")
        refused = [k for k, v in asked.changed().items() if v and k not in honoured]
        refused += ["overrides"] * bool(self._hyperparameters.overrides.keys)
        if refused and (reason := self._why_eager(variables, grads)):
            raise ValueError(
                f"{type(self).__name__} cannot honour {', '.join(refused)}, because {reason}; "
                "write the rule as a transformation for that"
            )

    def _check_rule(self, grads: list[Any]) -> None:
        """Refuse gradients that neither a rule nor a hook would apply."""
        if type(self)._rule is not Configurable._rule:
            return
        are_sparse = (grad is None or sparse_formats.is_sparse(grad) for grad in grads)
        is_served = self._sparse_hooks(grads) and all(are_sparse)
        if not is_served and "_resource_apply_dense" not in self._own_hooks():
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
        # A hook may have repeated a row, and the limits are for the sums.
        pairs = [(rows.summed(grad, var), var) for grad, var in grads_and_vars]
        for name, limiter in _CLIPPING.items():
            if (limit := self._get_hyper(name)) is not None:
                grads, _ = limiter(limit).update([rows.values_of(grad) for grad, _ in pairs], None)
                both = zip(pairs, grads, strict=True)
                pairs = [(rows.with_values(old, new), var) for (old, var), new in both]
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

    def _resource_apply_sparse_duplicate_indices(
        self, grad: Array, handle: Any, indices: Array, **kwargs: Any
    ) -> None:
        """Add up repeated rows, and call `_resource_apply_sparse`."""
        summed = rows.summed(Rows(indices, grad), handle)
        self._resource_apply_sparse(summed.values, handle, summed.indices, **kwargs)

    def _resource_apply_sparse(
        self, grad: Array, var: Any, indices: Array, apply_state: ApplyState | None = None
    ) -> None:
        """Apply the dense form of these rows; with `lazy`, to them alone."""
        apply: Any = self._resource_apply_dense
        if self._sparse_hooks() and type(self)._rule is not Configurable._rule:
            # The sparse hook that called this has done what the subclass's dense hook would add.
            apply = WithHooks._resource_apply_dense.__get__(self)
        else:
            self._check_rule([grad])
        with self._only_on(indices, var, self._options().lazy):
            apply(rows.dense(Rows(indices, grad), var), var, **_state_keyword(apply, apply_state))

    def _resource_scatter_add(self, x: Any, i: Array, v: Array) -> Array:
        """Add `v` to the rows `i` of a variable or a slot, and return its array."""
        return self._overwrite(x, gradients.array_of(x) + rows.dense(Rows(i, v), x))

    def _resource_scatter_update(self, x: Any, i: Array, v: Array) -> Array:
        """Put `v` in the distinct rows `i` of a variable or a slot, and return its array."""
        return self._overwrite(x, rows.merged(i, rows.dense(Rows(i, v), x), gradients.array_of(x)))

    def _overwrite(self, x: Any, value: Array) -> Array:
        if id(x) in self._positions:
            self._assign(x, value)
        else:
            x[...] = value
        return gradients.array_of(x)

    @contextlib.contextmanager
    def _only_on(self, indices: Array, var: Any, is_lazy: bool) -> Iterator[None]:
        """If `is_lazy`, put back the other rows of a variable and of its slots after the block."""
        held = [var] if is_lazy else []
        length, position = gradients.array_of(var).shape[0], self._positions[id(var)]
        for (owner, name), slot in (self._rule_slots() | self._own.slots).items():
            if not is_lazy or owner != position:
                continue
            if slot.shape[:1] == (length,):
                held.append(slot)
            elif self._is_lazy_given() and math.prod(slot.shape) > 1:
                raise ValueError(
                    f"variable {gradients.label(var, position)!r} cannot be lazy, because its slot "
                    f"{name!r}, of shape {tuple(slot.shape)}, does not belong to single rows of it"
                )
        before = [own_copy(gradients.array_of(x)) for x in held]
        yield
        for x, old in zip(held, before, strict=True):
            self._overwrite(x, rows.merged(indices, gradients.array_of(x), old))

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
                self._check_options(self._options(), listed, grads)
                self._check_rule(grads)
                if aggregator and aggregate:
                    aggregator.listed = listed
                else:
                    gradients.present(grads, listed, stacklevel=5)
                pairs = self._checked_pairs(grads, listed, not is_edited)
                # TensorFlow's `grad += x` makes a new tensor, and leaves the caller's as it was.
                pairs = [(rows.copied(grad), variable) for grad, variable in pairs]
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
        self._check_rule([grad for grad, _ in pairs])
        keywords = _state_keyword(self._resource_apply_dense, apply_state)
        for grad, variable in pairs:
            if type(grad) is Rows:
                self._update_rows(grad, variable, apply_state)
                continue
            self._resource_apply_dense(grad, variable, **keywords)
            if gradients.is_constrained(variable):
                self._constrain(variable)

    def _update_rows(self, grad: Rows, var: Any, apply_state: ApplyState) -> None:
        if gradients.is_constrained(var):
            raise RuntimeError(
                "Cannot use a constraint function on a sparse variable: "
                f"{gradients.label(var, self._positions[id(var)])!r} has one; pass a dense gradient"
            )
        keywords = _state_keyword(self._resource_apply_sparse, apply_state)
        # A subclass's own sparse step may move any row, unless the user has asked for `lazy`.
        is_lazy = bool(self._sparse_hooks()) and self._is_lazy_given() and self._options().lazy
        with self._only_on(grad.indices, var, is_lazy):
            self._resource_apply_sparse_duplicate_indices(
                grad.values, var, grad.indices, **keywords
            )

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
