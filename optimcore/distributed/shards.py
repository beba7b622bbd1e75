"""Make one rank's part of a first state, without ever holding all of it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from optimcore.arrays import memory
from optimcore.arrays.arena import Arena
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array, dtype_name, is_array
from optimcore.distributed import partition
from optimcore.distributed.messages import Messages
from optimcore.fusion.plan.sharding import Part
from optimcore.fusion.trace.graph import SHARED
from optimcore.optimizers.state.flat import FlatState, OptimizerState
from optimcore.optimizers.state.owners import find_owners
from optimcore.optimizers.step.function import StepFunction
from optimcore.params.checks import specs_of
from optimcore.tree.moments import can_be_coded

_WHOLE = [OptimizerState._fields.index(name) for name in ("accumulated", "recorded_norms")]


def first_state(
    function: StepFunction,
    dynamic_args: Sequence[float],
    arrays: list[Array],
    kept: list[list[int]],
    messages: Messages,
) -> FlatState:
    """Return it. `kept` are the cuts of the first parameters, which an earlier state has fixed."""
    arrays = list(map(memory.read_only, arrays))
    # At the true shapes, since a mask or a first value may depend on them.
    with memory.broadcasting_zeros():
        init = functools.partial(function.init, dynamic_args)
        owners = find_owners(init, arrays)
        state = FlatState(init(arrays, is_probe=False), function, specs_of(arrays), owners)
    leaves, rank = state.leaves(), messages.ranks.rank
    state.are_parts = [
        owner != SHARED
        and is_array(leaf)
        and leaf.shape == arrays[owner].shape
        and path[0] not in _WHOLE
        for leaf, owner, path in zip(leaves, state.owners, state.paths, strict=True)
    ]
    state.cuts = _cuts(state, arrays, kept, messages)
    for scales, codes in state.codes_of_scales.items():
        if state.are_parts[codes]:
            _check_blocks(state, state.owners[codes])
            state.are_parts[scales] = True
    state.parts = {i: Part(i, *cuts[rank : rank + 2]) for i, cuts in enumerate(state.cuts)}
    for position in itertools.compress(range(len(leaves)), state.are_parts):
        leaves[position] = state.share_of(position)[1].of(leaves[position])
    with Arena(leaves, widened=False).in_use():
        return state.holding([_held(leaf) if is_array(leaf) else leaf for leaf in leaves])


def _cuts(
    state: FlatState, arrays: list[Array], kept: list[list[int]], messages: Messages
) -> list[list[int]]:
    """Share out the parameters that are new.

    Those with unequal state, such as frozen ones, are shared out apart, so that the bytes come out
    even too. Those with a `state_dtype` are cut between blocks, so that no code changes.
    """
    state_bytes = [0] * len(arrays)
    pairs = zip(state.leaves(), state.owners, strict=True)
    for leaf, owner in itertools.compress(pairs, state.are_parts):
        state_bytes[owner] += leaf.dtype.itemsize
    new, sizes = range(len(kept), len(arrays)), [array.size for array in arrays]
    kinds: dict[int, Any] = {
        i: (place_of(arrays[i]), dtype_name(arrays[i].dtype), state_bytes[i]) for i in new
    }
    cuts: dict[int, list[int]] = {}
    for line in partition.lines(kinds, sizes, messages.large_tensor):
        cuts |= partition.cut(line, sizes, messages.ranks.size)
    for i in new:
        if state.function.option("state_dtype", i) and can_be_coded(arrays[i]):
            cuts[i] = partition.between_blocks(cuts[i])
    return kept + [cuts[i] for i in new]


def _check_blocks(state: FlatState, position: int) -> None:
    if partition.between_blocks(cuts := state.cuts[position]) != cuts:
        raise ValueError(
            f"state_dtype cannot become 'int8' for {state.parameters.names[position]!r}, since the "
            "ranks' shards cut its blocks; call optimcore.save, give that state_dtype to a new "
            "optimizer, and call optimcore.load"
        )


def _held(values: Array) -> Array:
    array = place_of(values).zeros(values.shape, memory.native_dtype(values))
    array[...] = values
    return array
