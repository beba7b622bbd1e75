"""One step as a pure function. It is run as it stands, or traced."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optimcore import tree
from optimcore.arrays.context import setting
from optimcore.arrays.control import check, select
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import (
    Array,
    array_namespace,
    astype,
    at_least_float32,
    is_16_bit,
    widest_float,
)
from optimcore.optimizers.options import Options
from optimcore.optimizers.state import frozen
from optimcore.optimizers.state.flat import NO_NORM, FlatState, OptimizerState
from optimcore.optimizers.static_args import StaticArgs
from optimcore.optimizers.step import invoking, lazy, moments, nonfinite, norms, precision, weights
from optimcore.params.parameters import Parameters
from optimcore.transforms import missing
from optimcore.transforms.clipping import clip, scale_to_norm
from optimcore.tree.averages import times
from optimcore.tree.norms import wide_norm


@dataclass(frozen=True)
class StepFunction:
    """The options and the rule, over flat lists with `None` for a parameter that has no data.

    Without `accumulates` it is only for the calls that apply an update.
    """

    parameters: Parameters
    static_args: StaticArgs
    options: Options
    accumulates: bool = True

    def subgroup_of(self, position: int) -> int:
        """Return the position of a parameter's subgroup."""
        name, group = self.parameters.names[position], self.parameters.group_of[position]
        subgroup = self.static_args.of_name.get(name)
        return group if subgroup is None else self.static_args.subgroups.index(subgroup)

    def option(self, name: str, position: int) -> Any:
        """Return the value, for one parameter, of an option that groups and overrides may set."""
        local = self.static_args.local_options[self.subgroup_of(position)]
        return local.get(name, getattr(self.options, name))

    def init(
        self, dynamic_args: Sequence[float], arrays: list[Array], is_probe: bool = True
    ) -> OptimizerState:
        """Return the first state. A probe leaves no mark on a rule that is not pure."""
        options, as_trees = self.options, self.parameters.as_trees
        masters = self._first_masters(dynamic_args, arrays)
        params = as_trees(masters)
        init = functools.partial(invoking.init, self.static_args, dynamic_args, params, is_probe)
        keeping = [None] * len(arrays) if options.stochastic_rounding else arrays
        state = OptimizerState(
            rule=moments.first_state(self, init),
            residual=as_trees(tree.map(precision.init_residual, keeping)),
        )
        if (options.clip_norm or options.always_skips) and (leaves := tree.leaves(arrays)):
            norm = place_of(leaves[0]).copy(NO_NORM, widest_float(leaves[0]))
            state = state._replace(grad_norm=norm)
        if options.scales_dynamically:
            state = state._replace(loss_scale=precision.FIRST_SCALE, clean_steps=0)
        if options.update_every > 1:
            unseen = as_trees(tree.map(lambda _: False, masters))
            state = state._replace(accumulated=as_trees(tree.zeros_like(masters)), seen=unseen)
            state = state._replace(window_weight=0.0)
        if options.average_decay is not None:
            state = state._replace(average=as_trees(masters), average_bias=1.0)
        if options.record_norms:
            state = state._replace(recorded_norms=as_trees(tree.map(norms.init, arrays)))
        return state

    def _first_masters(self, dynamic_args: Sequence[float], arrays: list[Array]) -> Any:
        """Widen the parameters, but only in form if no first state is taken from their values."""
        needs_only_form = (
            any(map(is_16_bit, tree.leaves(arrays)))
            and self.options.average_decay is None
            and frozen.ignores_values(self.static_args, dynamic_args)
        )
        return tree.map(precision.master_form if needs_only_form else at_least_float32, arrays)

    def apply(
        self,
        layout: FlatState,
        state: OptimizerState,
        arrays: list[Array],
        gradients: list[Array],
        present: list[Any],
        dynamic_args: Sequence[Any],
        extra: dict[str, Any],
        is_batch: Any,
        is_eager: bool = False,
    ) -> tuple[list[Array], OptimizerState]:
        """Return the new parameters and state. Gradients that are not `present` are zeros.

        `is_batch` is false for a flush. With `comm`, the call that applies a window is given its
        weighted sum over all ranks, and the sum of the weights unless they were all left out.
        """
        options = self.options
        gradients = tree.map(lambda g, p: astype(g, precision.master_dtype(p)), gradients, arrays)
        if options.loss_scale is not None:
            scale: Any = state.loss_scale if options.scales_dynamically else options.loss_scale
            gradients = _scaled(1 / scale, gradients)

        extra = dict(extra)
        weight, count = extra.pop(weights.KEY, None), 1
        listed = {i: mask for i, mask in extra.pop(lazy.KEY, {}).items() if lazy.is_lazy(self, i)}
        if options.update_every > 1:
            count = state.pending + is_batch
            total = state.window_weight + (is_batch if weight is None else weight)
            weighted = gradients if weight is None else _scaled(weight, gradients)
            if self.accumulates and is_batch & (count < options.update_every):
                window = self._accumulate(state, weighted, present)
                return arrays, window._replace(pending=count, window_weight=total, skipped=False)
            if options.comm is None:
                if total == 0:
                    return arrays, state.emptied()._replace(skipped=False)
                gradients = _scaled(1 / total, self._totals(state, weighted))
                present = self._seen(state, present)
            state = state.emptied()
        if options.comm is not None:
            total = count * options.comm.Get_size() if weight is None else weight
            gradients = _scaled(1 / total, gradients)

        limited = gradients
        if options.clip_value is not None:
            limited, _ = clip(options.clip_value).update(gradients, None)
        norm = None if state.grad_norm is None else wide_norm(limited)
        if options.always_skips or (options.check_finite and not layout.handles_nonfinite):
            # The norm tells it at no cost, unless clipping by value has hidden an infinity.
            tested = gradients if norm is None or options.clip_value else [norm]
            is_finite = nonfinite.all_finite([*tested, extra.get("value")])
            if not options.skips:
                check(is_finite)
            elif not is_finite:
                hidden = norm is not None and options.clip_value
                return arrays, _skipped(state, wide_norm(gradients) if hidden else norm)
        if norm is not None:
            state = state._replace(grad_norm=astype(norm, state.grad_norm.dtype))
            if options.clip_norm is not None:
                limited = scale_to_norm(limited, norm, options.clip_norm)

        masters = list(map(precision.master, arrays, self.parameters.from_trees(state.residual)))
        presence = missing.Presence(masters, present, listed)
        given = moments.decoded(state.rule)
        with setting(missing.presence, presence):
            updates, rule = self._run_rule(
                layout, given, limited, masters, dynamic_args, extra, is_eager
            )
        rule = moments.encoded(layout, state, given, rule, presence.kept)
        present = [None if master is None else presence.of(master) for master in masters]
        moved = state._replace(rule=rule)
        if listed:
            moved = layout.keep_absent(
                moved, state, lambda i, *x: lazy.on_listed(listed.get(i), *x)
            )
        new_arrays, moved = self._move(moved, arrays, masters, updates, listed)
        moved = layout.keep_absent(
            moved,
            state,
            lambda i, new, old: _choose(id(new) in presence.kept or present[i], new, old),
        )
        if options.record_norms:
            old = self.parameters.from_trees(state.recorded_norms)
            masks = map(listed.get, range(len(old)))
            found = map(norms.measured, old, present, gradients, updates, masks, new_arrays)
            moved = moved._replace(recorded_norms=self.parameters.as_trees(list(found)))
        return list(map(_choose, present, new_arrays, arrays)), _counted(moved)

    def _totals(self, state: OptimizerState, gradients: list[Array]) -> Any:
        """Add to the window. A sum that has not been seen in it is stale, perhaps NaN."""
        sums, seen = map(self.parameters.from_trees, (state.accumulated, state.seen))
        return tree.map(
            lambda g, total, counts: array_namespace(g).where(counts, total + g, g),
            gradients,
            sums,
            seen,
        )

    def _accumulate(
        self, state: OptimizerState, gradients: list[Array], present: list[Any]
    ) -> OptimizerState:
        parameters = self.parameters
        sums = map(
            _choose,
            present,
            self._totals(state, gradients),
            parameters.from_trees(state.accumulated),
        )
        seen = parameters.as_trees(self._seen(state, present))
        return state._replace(accumulated=parameters.as_trees(list(sums)), seen=seen)

    def _seen(self, state: OptimizerState, present: list[Any]) -> Any:
        return tree.map(lambda was, now: was | now, self.parameters.from_trees(state.seen), present)

    def _run_rule(
        self,
        layout: FlatState,
        states: list[Any],
        gradients: list[Array],
        masters: list[Array],
        dynamic_args: Sequence[Any],
        extra: dict[str, Any],
        is_eager: bool,
    ) -> tuple[list[Array], list[Any]]:
        parameters = self.parameters
        grads, params = parameters.as_trees(gradients), parameters.as_trees(masters)
        self.static_args.check_arrays(masters)
        if layout.evaluates_loss:  # Such a rule has one group.
            extra = {"grad": grads[0], **extra}
        update = invoking.update if is_eager else invoking.traced_update
        results = update(self.static_args, dynamic_args, grads, states, params, extra)
        return parameters.from_trees([x for x, _ in results]), [own for _, own in results]

    def _move(
        self,
        state: OptimizerState,
        arrays: list[Array],
        masters: list[Array],
        updates: list[Array],
        listed: dict[int, Array],
    ) -> tuple[list[Array], OptimizerState]:
        """Add the updates, and bring the residuals and the average along."""
        parameters = self.parameters
        arrays, masters, residuals = [*arrays], [*masters], parameters.from_trees(state.residual)
        for position, (master, update) in enumerate(zip(masters, updates, strict=True)):
            if master is None or update is None:
                continue
            moved = astype(master + update, master.dtype)
            if moved.shape != master.shape:
                raise ValueError(
                    f"the rule gave an update of shape {tuple(update.shape)} for parameter "
                    f"{parameters.names[position]!r} of shape {tuple(master.shape)}; a rule that "
                    "needs other shapes can only be used in the functional form"
                )
            on_listed = functools.partial(lazy.on_listed, listed.get(position))
            if self.options.stochastic_rounding:
                rounded = precision.round_stochastically(moved, arrays[position], state.steps)
            else:
                rounded = astype(moved, arrays[position].dtype)
            masters[position] = on_listed(moved, master)
            arrays[position] = on_listed(rounded, arrays[position])
            if (residual := residuals[position]) is not None:
                residuals[position] = on_listed(moved - at_least_float32(rounded), residual)
        if state.average is not None:
            state = _averaged(state, parameters.as_trees(masters), self.options.average_decay)
        return arrays, state._replace(residual=parameters.as_trees(residuals))


def _scaled(factor: Any, gradients: list[Array]) -> Any:
    return tree.map(lambda g: times(factor, g), gradients)


def _choose(present: Any, new: Any, old: Any) -> Any:
    if present is None or type(present) is bool:
        return new if present else old
    return select(present, new, old)


def _averaged(state: OptimizerState, masters: Any, decay: Any) -> OptimizerState:
    """Move the average, which is kept with its bias already corrected."""
    bias, is_first = state.average_bias * decay, state.average_bias == 1
    share = (1 - decay) / (1 - bias)

    def moved(old: Array, new: Array) -> Array:
        # As a difference, since in float32 `share` and `1 - share` do not add up to 1, and a slow
        # average would drift away from a weight that stands still.
        return _choose(is_first, new, old + times(share, new - old))

    return state._replace(average=tree.map(moved, state.average, masters), average_bias=bias)


def _counted(state: OptimizerState) -> OptimizerState:
    if state.loss_scale is not None:
        scale, clean_steps = precision.after_clean_step(state.loss_scale, state.clean_steps)
        state = state._replace(loss_scale=scale, clean_steps=clean_steps)
    return state._replace(steps=state.steps + 1, skipped=False, skips_in_a_row=0)


def _skipped(state: OptimizerState, norm: Any) -> OptimizerState:
    if state.loss_scale is not None:
        state = state._replace(loss_scale=precision.after_skip(state.loss_scale), clean_steps=0)
    if norm is not None:
        state = state._replace(grad_norm=astype(norm, state.grad_norm.dtype))
    return state._replace(skipped=True, skips_in_a_row=state.skips_in_a_row + 1)
