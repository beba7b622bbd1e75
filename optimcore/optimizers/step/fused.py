"""Hand an optimizer's step to the engine, as a function of flat lists."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from optimcore.fusion.plan.sharding import Exchange
from optimcore.fusion.trace.graph import SHARED, Untraceable
from optimcore.fusion.trace.tracing import DoesNotFit, Input, Signature
from optimcore.optimizers.state.flat import FlatState, kind_of
from optimcore.optimizers.step.function import StepFunction
from optimcore.params.checks import Spec, spec_of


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


def split_extras(extra: dict[str, Any]) -> Extras:
    """Take the keywords of a step apart."""
    leaves, structure = optree.tree_flatten(extra)
    arrays, numbers = [], []
    parts: list[tuple[Any, Any]] = []
    for leaf in leaves:
        kind = kind_of(leaf)
        if kind is np.ndarray:
            arrays.append(np.asarray(leaf) if isinstance(leaf, np.generic) else leaf)
        elif kind:
            numbers.append(leaf)
        parts.append((kind, spec_of(leaf) if kind is np.ndarray else None if kind else leaf))
    return Extras((structure, parts), arrays, numbers)


def signature(
    update: StepFunction,
    state: FlatState,
    specs: Sequence[Spec | None],
    gradient_dtypes: list[Any],
    setting_count: int,
    form: Any,
    exchange: Exchange | None = None,
) -> Signature:
    """Return the step over the parameters that have data, their gradients, and extras of `form`.

    With `exchange` it is for this rank's part of a sharded state.
    """
    live = {position: spec for position, spec in enumerate(specs) if spec is not None}
    structure, parts = form or (optree.tree_structure({}), [])
    array_owners, number_owners, _ = state.split(state.owners)
    are_parts, _, _ = state.split(state.are_parts)
    _, number_kinds, _ = state.split(state.kinds)
    settings_end = len(number_kinds) + setting_count
    own = state.parts if exchange else {}
    inputs = [Input(*spec, i, writable=True, part=own.get(i)) for i, spec in live.items()]
    inputs += [
        given._replace(dtype=gradient_dtypes[given.owner], writable=False, optional=True)
        for given in inputs
    ]
    inputs += [Input(*spec) for kind, spec in parts if kind is np.ndarray]
    state_start = len(inputs)
    for array, owner, is_part in zip(state.arrays, array_owners, are_parts, strict=True):
        held = Input(*spec_of(array), owner, writable=True)
        inputs.append(
            held._replace(shape=live[owner].shape, part=own[owner]) if is_part and own else held
        )
    numbers = list(zip(number_kinds, number_owners, strict=True))
    numbers += [(float, SHARED)] * setting_count
    numbers += [(kind, SHARED) for kind, _ in parts if kind not in (np.ndarray, None)]
    if foreign := [spec for spec in inputs if not isinstance(spec.dtype, np.dtype)]:
        raise Untraceable(f"{foreign[0].place} arrays have no NumPy dtype")

    def spread(values: list[Any]) -> list[Any]:
        by_position = dict(zip(live, values, strict=False))
        return [by_position.get(position) for position in range(len(specs))]

    def function(arrays: list[Any], present: list[Any], numbers: list[Any]) -> Any:
        extra_arrays, extra_numbers = iter(arrays[2 * len(live) :]), iter(numbers[settings_end:])
        extra = structure.unflatten(
            next(extra_arrays) if kind is np.ndarray else next(extra_numbers) if kind else leaf
            for kind, leaf in parts
        )
        new_arrays, new_state = update.apply(
            state,
            state.whole(state.join(arrays[state_start:], numbers)),
            spread(arrays),
            spread(arrays[len(live) :]),
            spread(present),
            numbers[len(number_kinds) : settings_end],
            extra,
        )
        leaves, new_structure = optree.tree_flatten(new_state)
        if new_structure != state.structure:
            raise DoesNotFit
        state_arrays, state_numbers, others = state.split(leaves)
        if any(new is not old for new, old in zip(others, state.others, strict=True)):
            raise DoesNotFit
        return (
            [*(new_arrays[i] for i in live), *arrays[len(live) : state_start], *state_arrays],
            [*state_numbers, *numbers[len(number_kinds) :]],
        )

    return Signature(function, inputs, numbers, exchange)
