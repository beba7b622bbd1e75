"""Make the state for a step function: a first one, or one that keeps what it can of another."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optimcore.arrays.arena import Arena
from optimcore.arrays.interrupts import interruptible
from optimcore.arrays.memory import broadcasting_zeros, read_only
from optimcore.arrays.namespace import Array, is_array
from optimcore.optimizers.state.flat import Address, FlatState, OptimizerState, own_copy, shared_out
from optimcore.optimizers.state.owners import find_owners
from optimcore.params.checks import spec_of, specs_of
from optimcore.params.forms import Path

if TYPE_CHECKING:
    from optimcore.optimizers.step.function import StepFunction


def unallocated(
    function: "StepFunction", dynamic_args: Sequence[float], arrays: list[Array]
) -> OptimizerState:
    """Return a built-in rule's first state for reading, with no memory behind its zeros."""
    with interruptible(), broadcasting_zeros():
        return function.init(dynamic_args, list(map(read_only, arrays)))


def owners_of(
    function: "StepFunction", dynamic_args: Sequence[float], arrays: list[Array]
) -> dict[Path, int]:
    """Return the owners of that state's leaves."""
    with interruptible(), broadcasting_zeros():
        return find_owners(functools.partial(function.init, dynamic_args), arrays)


def first_state(
    function: "StepFunction",
    dynamic_args: Sequence[float],
    arrays: list[Array],
    frozen: frozenset[int],
) -> FlatState:
    """Return a state whose arrays share memory with nothing."""
    specs = specs_of(arrays)
    arrays = [None if i in frozen else read_only(array) for i, array in enumerate(arrays)]
    init = functools.partial(function.init, dynamic_args)
    with interruptible(), Arena(arrays).in_use():
        owners = find_owners(init, arrays)
    arena = Arena(arrays)
    with arena.in_use():
        state = FlatState(init(arrays, is_probe=False), function, specs, owners, frozen)
    leaves = state.leaves()
    state.arrays = []
    for position, leaf in enumerate(leaves):
        # All but new zeros are copied: a leaf may be a parameter, or stand in two places.
        leaves[position] = leaf if arena.claim(leaf) else own_copy(leaf)
    return state.holding(leaves)


def carry_over(old: FlatState, fresh: FlatState, shown: Mapping[Address, Any]) -> FlatState:
    """Return `fresh`, with each leaf of `old` or `shown` that has a place in it."""
    kept = shared_out(dict(zip(old.addresses, old.leaves(), strict=True)), fresh.addresses)
    kept |= shown
    pairs = zip(fresh.addresses, fresh.leaves(), strict=True)
    return fresh.holding([_carried_over(kept.get(address, x), x) for address, x in pairs])


def _carried_over(old: Any, fresh: Any) -> Any:
    if np.shape(old) != np.shape(fresh):
        return fresh
    is_ready = is_array(old) and is_array(fresh) and spec_of(old) == spec_of(fresh)
    return old if is_ready else own_copy(old, like=fresh)
