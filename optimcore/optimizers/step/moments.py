"""The option `state_dtype`: the rule computes with float32, and its moments are stored as codes."""

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import optree

from optimcore.arrays.namespace import Scalar, is_array, is_complex
from optimcore.optimizers.state import codes
from optimcore.optimizers.state.codes import Coded
from optimcore.optimizers.step import subgroups
from optimcore.tree import moments

if TYPE_CHECKING:
    from optimcore.optimizers.state.flat import FlatState, OptimizerState
    from optimcore.optimizers.step.function import StepFunction


def _is_coded(node: Any) -> bool:
    return type(node) is Coded


def state_dtypes(function: "StepFunction") -> list[str | None]:
    """Return each subgroup's `state_dtype`."""
    default = function.options.state_dtype
    return [local.get("state_dtype", default) for local in function.static_args.local_options]


def first_state(function: "StepFunction", init: Callable[[], list[Any]]) -> list[Any]:
    """Return what `init` does, each group's state, with codes for the moments that ask for them."""
    static_args, dtypes = function.static_args, state_dtypes(function)
    if not any(dtypes):
        return init()
    with moments.marking() as marked:
        states = subgroups.split_states(static_args, init())

    def stored(state: Any, dtype: str | None) -> Any:
        def leaf(x: Any) -> Any:
            is_coded = dtype and id(x) in marked and is_array(x) and moments.can_be_coded(x)
            return codes.constant(x, dtype) if dtype and is_coded else x

        return optree.tree_map(leaf, state)

    return subgroups.joined_states(static_args, list(map(stored, states, dtypes)))


def decoded(state: Any) -> Any:
    """Return a state, or a part of one, with float32 in place of each code."""
    return optree.tree_map(
        lambda x: codes.decode(x) if _is_coded(x) else x, state, is_leaf=_is_coded
    )


def encoded(
    layout: "FlatState", old: "OptimizerState", given: Any, new: Any, kept: dict[int, Any]
) -> Any:
    """Code the moments of the `new` state of a rule that was `given` the decoded `old.rule`.

    `kept` has some of its leaves by id, and gains their codes.
    """
    owners = dict(zip(map(id, optree.tree_leaves(old)), layout.owners, strict=True))
    paths, leaves, _ = optree.tree_flatten_with_path(old.rule, _is_coded)
    counts: collections.Counter[int] = collections.Counter()
    slots: dict[Any, tuple[Coded, Any, int]] = {}
    for path, leaf, values in zip(paths, leaves, optree.tree_leaves(given), strict=True):
        if _is_coded(leaf):
            # Each of a parameter's moments has its own noise, whatever other parameters there are.
            counts[owner := owners[id(leaf.codes)]] += 1
            slots[path] = leaf, values, counts[owner]

    def stored(path: Any, x: Any) -> Any:
        if path not in slots:
            return x
        coded = _recoded(x, *slots[path], old.steps)
        if id(x) in kept:
            kept.update({id(part): part for part in optree.tree_leaves(coded)})
        return coded

    return optree.tree_map_with_path(stored, new) if slots else new


def _recoded(x: Any, old: Coded, values: Any, slot: int, steps: Scalar) -> Any:
    if x is values:
        return old
    if not is_array(x) or is_complex(x) or x.shape != values.shape:
        return x  # The rule has put something else in the moment's place.
    return codes.encode(x, codes.dtype_of(old), codes.dither(old.codes, steps, slot))
