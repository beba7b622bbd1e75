"""Make the state for a step function: a first one, or one that keeps what it can of another."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optimcore.arrays.arena import Arena
from optimcore.arrays.interrupts import interruptible
from optimcore.arrays.memory import broadcasting_zeros, read_only
from optimcore.arrays.namespace import Array, is_array
from optimcore.optimizers.state import recoding
from optimcore.optimizers.state.filling import Filling
from optimcore.optimizers.state.flat import Address, FlatState, OptimizerState, own_copy, shared_out
from optimcore.optimizers.state.owners import find_owners
from optimcore.optimizers.state.stored import Stored
from optimcore.optimizers.step import moments
from optimcore.params.checks import spec_of, specs_of
from optimcore.params.forms import Path
from optimcore.tree.moments import can_be_coded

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
    # Our classes never write to their zeros, so tensors of one kind can share them until the end.
    deferred: Any = broadcasting_zeros if function.static_args.is_our_class else _no_zeros
    # Codes would leave most of a block that is sized for float32 empty.
    is_small = any(moments.state_dtypes(function))
    full = [x for x in arrays if not (is_small and is_array(x) and can_be_coded(x))]
    with interruptible(), Arena(full).in_use(), deferred():
        owners = find_owners(init, arrays)
    arena = Arena(full)
    with arena.in_use(), deferred() as zeros:
        state = FlatState(init(arrays, is_probe=False), function, specs, owners, frozen)
    late = Arena([x for x in state.arrays if id(x) in zeros], widened=False) if is_small else arena
    for position, leaf in enumerate(state.arrays):
        if id(leaf) in zeros and type(leaf) is np.ndarray:
            state.arrays[position] = late.zeros(leaf.shape, leaf.dtype)
        elif not arena.claim(leaf):  # It may be a parameter, or stand in two places.
            state.arrays[position] = own_copy(leaf)
    return state


def _no_zeros() -> contextlib.AbstractContextManager[tuple[()]]:
    return contextlib.nullcontext(())


def carry_over(old: FlatState, fresh: FlatState, shown: Mapping[Address, Any]) -> FlatState:
    """Return `fresh`, with each leaf of `old` or `shown` that has a place in it.

    A moment that the two store differently is converted.
    """
    if fresh.function == old.function and not shown:  # Paths suffice, and names are slow to make.
        by_path = dict(zip(old.paths, old.leaves(), strict=True))
        if by_path.keys() <= set(fresh.paths):
            placed = zip(fresh.paths, fresh.leaves(), strict=True)
            return fresh.holding([_carried_over(by_path.get(path, x), x) for path, x in placed])
    kept = shared_out(dict(zip(old.addresses, old.leaves(), strict=True)), fresh.addresses)
    kept = recoding.converted(kept | dict(shown), fresh)
    pairs = zip(fresh.addresses, fresh.leaves(), strict=True)
    return fresh.holding([_carried_over(kept.get(address, x), x) for address, x in pairs])


def _carried_over(old: Any, fresh: Any) -> Any:
    if old is fresh or np.shape(old) != np.shape(fresh):
        return fresh
    if isinstance(old, Stored):
        filling = Filling()
        filled = filling.add(fresh, old)
        filling.write()
        return filled
    is_ready = is_array(old) and is_array(fresh) and spec_of(old) == spec_of(fresh)
    return old if is_ready else own_copy(old, like=fresh)
