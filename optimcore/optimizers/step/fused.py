"""An optimizer's step as the engine runs it: a function of flat lists, compiled for one key."""

from array import array
from typing import Any, NamedTuple

import numpy as np
import optree

from optimcore.arrays.context import setting
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import HOST
from optimcore.arrays.namespace import Array, dtype_name
from optimcore.arrays.sparse import Rows
from optimcore.fusion import viewed
from optimcore.fusion.plan.sharding import Exchange
from optimcore.fusion.protocol import ANY
from optimcore.fusion.runtime import FusedStep
from optimcore.fusion.sandbox.guards import Guards, root
from optimcore.fusion.sandbox.sandbox import Sandbox
from optimcore.fusion.trace.graph import SHARED, Untraceable
from optimcore.fusion.trace.repeating import Kinds
from optimcore.fusion.trace.tracing import DoesNotFit, Function, Input, Signature, Sparse
from optimcore.optimizers.state.flat import FlatState, kind_of
from optimcore.optimizers.step import lazy
from optimcore.optimizers.step.cache import StepKey
from optimcore.optimizers.step.kinds import by_kind
from optimcore.optimizers.step.sandboxed import sandboxed
from optimcore.optimizers.step.viewed import TensorStep
from optimcore.params import sparse, sparse_formats
from optimcore.params.checks import Spec, spec_of
from optimcore.tree.norms import folding

_LOADABLE = ("float16", "bfloat16", "float32", "float64")


class Extras(NamedTuple):
    """The keywords of a step, taken apart as the state is.

    Attributes:
        form: All about them that a trace depends on.
        arrays: The arrays among them.
        numbers: The numbers among them.
    """

    form: Any
    arrays: list[Any]
    numbers: list[Any]


NO_EXTRAS = Extras(None, [], [])


def split_extras(extra: dict[str, Any] | None) -> Extras:
    """Take the keywords of a step apart."""
    if not extra:
        return NO_EXTRAS
    leaves, structure = optree.tree_flatten(extra)
    arrays, numbers = [], []
    parts: list[tuple[Any, Any]] = []
    for leaf in leaves:
        kind = kind_of(leaf)
        if kind is np.ndarray:
            arrays.append(np.asarray(leaf) if isinstance(leaf, np.generic) else leaf)
        elif kind:
            numbers.append(leaf)
        elif callable(leaf):
            leaf = callable  # Such a step is eager, and its key must not keep the function alive.
        parts.append((kind, spec_of(leaf) if kind is np.ndarray else None if kind else leaf))
    return Extras((structure, parts), arrays, numbers)


def gradient_dtype(gradient: Array, parameter: Spec) -> Any:
    """Return the dtype that a kernel reads a gradient in. One of any other is copied to it."""
    if type(gradient) is Rows:
        return gradient.values.dtype
    if gradient.dtype is parameter.dtype or "complex" in dtype_name(parameter.dtype):
        return parameter.dtype
    if dtype_name(gradient.dtype) in _LOADABLE:
        return spec_of(gradient).dtype
    if isinstance(parameter.dtype, np.dtype):
        return np.promote_types(parameter.dtype, np.float32)
    return parameter.place.xp.result_type(parameter.dtype, parameter.place.xp.float32)


class CompiledStep:
    """The fused step for one key.

    Args:
        key: What it is for.
        state: Any state that has the form in `key`.
        guards: Where its traces record what they read around the rule.
        exchange: With this, it updates only this rank's part of a sharded state.
    """

    def __init__(
        self, key: StepKey, state: FlatState, guards: Guards, exchange: Exchange | None = None
    ) -> None:
        self.key, self.guards = key, guards
        layout = state.without_arrays()
        signature = _signature(key, state, layout, guards, exchange)
        kinds = None if exchange or key.sparse else _kinds(key, layout, guards, signature.arrays)
        self._inputs = signature.arrays
        self.fused = (
            TensorStep(signature, kinds, state)
            if viewed.has_tensors(self._inputs)
            else FusedStep(signature, kinds)
        )
        self._live = [position for position, spec in enumerate(state.trained_specs) if spec]
        # The values that the engine is given, and those that must be `None` for this step to hold.
        count, left_out = len(key.params), set(range(len(key.params))).difference(self._live)
        self._given = [*self._live, *(count + i for i in self._live)]
        self._absent = [count + i for i in left_out] + [i for i in left_out if not key.params[i]]
        names = state.parameters.names
        self._sparse = [
            (len(self._live) + self._live.index(i), names[i], key.params[i]) for i in key.sparse
        ]
        self._accumulates = key.function.options.update_every > 1
        # The engine can then be given a step's arguments as they are, which saves a call.
        self.is_plain = not (key.extras or key.sparse or self._absent or self._accumulates)

    @property
    def traces(self) -> int:
        """The number of plans that it has traced."""
        return self.fused.traces

    def numbers(
        self, dynamic_args: "array[float]", extras: Extras = NO_EXTRAS, is_batch: bool = True
    ) -> "array[float]":
        """Return the numbers that the engine is given."""
        return dynamic_args + array("d", [is_batch] * self._accumulates + extras.numbers)

    def run(
        self,
        values: list[Any],
        dynamic_args: "array[float]",
        state: FlatState,
        extra: dict[str, Any] | None,
        is_batch: bool,
    ) -> bool:
        """Take the step if the back end accepts these unchecked arrays, and say whether it did."""
        extras = split_extras(extra) if extra else NO_EXTRAS
        if extras.form != self.key.extras or not self.guards.hold():
            return False
        if self._absent:
            for i in self._absent:
                if values[i] is not None:
                    return False
            values = [values[i] for i in self._given]
        values = values + extras.arrays
        for position, name, spec in self._sparse:
            if (gradient := values[position]) is not None:
                if not (spec and sparse_formats.is_sparse(gradient)):
                    return False
                try:
                    gradient = sparse.checked_rows(name, gradient, spec)
                except TypeError:  # The parameter may have moved, so the slow path decides.
                    return False
            _take_apart(values, position, gradient)
        return not self.fused.run(values, self.numbers(dynamic_args, extras, is_batch), state)

    def run_with_copies(
        self,
        arrays: list[Array],
        gradients: list[Array],
        extras: Extras,
        numbers: "array[float]",
        state: FlatState,
    ) -> None:
        """Take the step with checked arrays, copying those that the back end refuses."""
        fused, live = self.fused, self._live
        values = [*(arrays[i] for i in live), *(gradients[i] for i in live), *extras.arrays]
        for position, *_ in self._sparse:
            _take_apart(values, position, values[position])
        copied: set[int] = set()
        # A trace computes with these arrays, so they must have the dtypes that it was promised.
        for position in range(len(live), 2 * len(live)):
            wanted, gradient = self._inputs[position], values[position]
            if gradient is not None and gradient.dtype != wanted.dtype:
                values[position] = wanted.place.copy(gradient, wanted.dtype)
        refused = fused.run(values, numbers, state)
        while refused:
            if copied.issuperset(refused):
                raise Untraceable("the back end refused a contiguous copy of an array")
            for position in set(refused) - copied:
                wanted = self._inputs[position]
                values[position] = wanted.place.copy(values[position], wanted.dtype)
            copied.update(refused)
            with uninterrupted():
                if not (refused := fused.run(values, numbers, state)):
                    for i in copied.intersection(range(len(live))):
                        state.parameters.write(live[i], arrays[live[i]], values[i])


def _take_apart(values: list[Any], position: int, rows: Rows | None) -> None:
    """Put a sparse gradient's values at its `position`, and its indices at the end."""
    values[position] = rows and rows.values
    values.append(rows and rows.indices)


def _signature(
    key: StepKey, state: FlatState, layout: FlatState, guards: Guards, exchange: Exchange | None
) -> Signature:
    """Describe the step over the parameters that have state, their gradients, and the extras.

    The arrays are those, in that order, the indices of sparse gradients, and then the state's. The
    numbers are the state's, the dynamic arguments, `is_batch` if the step accumulates, and the
    extras.
    """
    step, specs, is_trusted = key.function, state.trained_specs, bool(key.function.options.fused)
    live = {position: spec for position, spec in enumerate(specs) if spec is not None}
    _, parts = key.extras or (None, [])
    array_owners, number_owners, _ = state.split(state.owners)
    positions, _, _ = state.split(list(range(len(state.owners))))
    _, number_kinds, _ = state.split(state.kinds)
    accumulates, dynamic_count = step.options.update_every > 1, step.static_args.dynamic_count
    own = state.parts if exchange else {}
    inputs = [Input(*spec, i, writable=True, part=own.get(i)) for i, spec in live.items()]
    inputs += [
        given._replace(dtype=key.gradient_dtypes[given.owner], writable=False, optional=True)
        for given in inputs
    ]
    inputs += [Input(*spec) for kind, spec in parts if kind is np.ndarray]
    listings = []
    for i in key.sparse:
        at, (rows, *rest) = len(live) + list(live).index(i), live[i].shape
        listings.append(Sparse(at, len(inputs), rows))
        inputs[at] = inputs[at]._replace(shape=(ANY, *rest))
        inputs.append(inputs[at]._replace(shape=(ANY,), dtype=_index_dtype(inputs[at])))
    for leaf, owner, position in zip(state.arrays, array_owners, positions, strict=True):
        inputs.append(Input(*spec_of(leaf), owner, writable=True))
        if own and state.are_parts[position]:
            shape, part = state.share_of(position)
            inputs[-1] = inputs[-1]._replace(shape=shape, part=part)
    numbers = list(zip(number_kinds, number_owners, strict=True))
    numbers += [(float, SHARED)] * dynamic_count + [(bool, SHARED)] * accumulates
    numbers += [(kind, SHARED) for kind, _ in parts if kind not in (np.ndarray, None)]

    for spec in inputs:
        if spec.place is not HOST and not isinstance(viewed.as_viewed(spec).dtype, np.dtype):
            raise Untraceable(
                f"{spec.place} arrays of {dtype_name(spec.dtype)} have no NumPy dtype"
            )
    # Without its stand-ins, a rule could tell a tracer from a tensor unseen.
    is_trusted = is_trusted and not viewed.has_tensors(inputs)
    function = _function(key, layout, guards)
    return Signature(
        function, inputs, numbers, exchange, lambda: guards.relax(is_trusted), listings
    )


def _index_dtype(values: Input) -> Any:
    return np.dtype(np.int64) if isinstance(values.dtype, np.dtype) else values.place.xp.int64


def _kinds(key: StepKey, layout: FlatState, guards: Guards, inputs: list[Input]) -> Kinds | None:
    # Subgroups divide a keyword that is like the parameters, which a few of them would not be.
    if key.extras and not all(child.is_leaf() for child in key.extras[0].children()):
        return None
    found = by_kind(layout, inputs)
    return found and Kinds(found[0], _function(key, found[1], guards, repeats=True))


def _function(key: StepKey, layout: FlatState, guards: Guards, repeats: bool = False) -> Function:
    """Return the step over the parameters of `layout`. If it `repeats`, each stands for a kind."""
    step, specs = key.function, layout.trained_specs
    live = [position for position, spec in enumerate(specs) if spec is not None]
    structure, parts = key.extras or (optree.tree_structure({}), [])
    accumulates, dynamic_count = step.options.update_every > 1, step.static_args.dynamic_count
    state_start = 2 * len(live) + sum(kind is np.ndarray for kind, _ in parts) + len(key.sparse)
    number_count = len(layout.kinds) - layout.kinds.count(np.ndarray) - len(layout.others)

    def spread(values: list[Any]) -> list[Any]:
        by_position = dict(zip(live, values, strict=False))
        return [by_position.get(position) for position in range(len(specs))]

    def function(arrays: list[Any], present: list[Any], numbers: list[Any]) -> Any:
        graph = numbers[0].graph
        sandbox = Sandbox(graph, guards, bool(step.options.fused) and not repeats)
        if repeats and guards.is_bypassed:
            graph.refuse("the rule is out of the sandbox's sight")
        unlike_new = step.static_args.rule.instances.unlike_new()
        with (
            sandbox.checking([layout.structure, structure], unlike_new),
            setting(folding, graph.fold if repeats else None),
        ):
            return run_in(sandbox, arrays, present, numbers)

    def run_in(sandbox: Sandbox, arrays: list[Any], present: list[Any], numbers: list[Any]) -> Any:
        def entered(leaf: Any, name: str) -> Any:
            return sandbox.enter(root(leaf, f"{name}'s {type(leaf).__name__}"))

        old_others = [entered(leaf, "the state") for leaf in layout.others]
        extra_arrays, rest = iter(arrays[2 * len(live) :]), iter(numbers[number_count:])
        dynamic_args = [next(rest) for _ in range(dynamic_count)]
        is_batch = next(rest) if accumulates else True
        extra = structure.unflatten(
            next(extra_arrays if kind is np.ndarray else rest) if kind else entered(leaf, "extra")
            for kind, leaf in parts
        )
        extra[lazy.KEY] = dict(zip(key.sparse, extra_arrays, strict=False))
        new_arrays, new_state = sandboxed(step, sandbox, repeats).apply(
            layout,
            layout.whole(layout.join(arrays[state_start:], numbers, old_others)),
            spread(arrays),
            spread(arrays[len(live) :]),
            spread(present),
            dynamic_args,
            extra,
            is_batch,
        )
        leaves, new_structure = optree.tree_flatten(new_state)
        if new_structure != layout.structure:
            raise DoesNotFit
        state_arrays, state_numbers, others = layout.split(leaves)
        if any(new is not old for new, old in zip(others, old_others, strict=True)):
            raise DoesNotFit
        return (
            [*(new_arrays[i] for i in live), *arrays[len(live) : state_start], *state_arrays],
            [*state_numbers, *numbers[number_count:]],
        )

    return function
