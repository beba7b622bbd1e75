"""Start a run from the weights as they are at its first step, not as the constructor saw them.

Only the leaves that `init` takes from the weights are replaced. What was loaded into the others,
or written to them, stays.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree

from optimcore.arrays import memory
from optimcore.arrays.interrupts import interruptible
from optimcore.arrays.namespace import Array, array_namespace, is_array
from optimcore.optimizers.state.flat import FlatState, OptimizerState, own_copy
from optimcore.optimizers.step import invoking
from optimcore.params.forms import Path

_FIELDS = [OptimizerState._fields.index(name) for name in ("rule", "average")]


def restarted(
    state: FlatState, dynamic_args: Sequence[float], arrays: list[Array], first_group: int
) -> FlatState:
    """Return the state for these weights, in the groups from `first_group` on."""

    def init(weights: list[Array]) -> dict[Path, Any]:
        with np.errstate(all="ignore"):
            whole: Any = state.function.init(dynamic_args, list(map(memory.read_only, weights)))
        paths, leaves, _ = optree.tree_flatten_with_path(whole)
        return dict(zip(paths, leaves, strict=True))

    def cheaply(weights: list[Array]) -> dict[Path, Any]:
        """Leave out what starts as zeros, which is most state, and give it no memory."""
        try:
            with memory.broadcasting_zeros() as zeros:
                found = init(weights)
        except Exception:  # `init` may write to its zeros.
            return init(weights)
        return {path: leaf for path, leaf in found.items() if id(leaf) not in zeros}

    def own_part(position: int) -> Any:
        leaf = now[state.paths[position]]
        return state.share_of(position)[1].of(leaf) if state.are_parts[position] else leaf

    with interruptible():
        invoking.init_again(state.function, dynamic_args, arrays, first_group)
        leaves, now = state.leaves(), cheaply(arrays)
        stale = {
            position: path
            for position, path in enumerate(state.paths)
            if path[0] in _FIELDS and path[1] >= first_group and path in now
            if not equal(leaves[position], own_part(position))
        }
        if not stale:
            return state
        try:
            probes = [cheaply([_filled(x, value) for x in arrays]) for value in (0.0, math.nan)]
        except Exception:
            probes = [{}]
        again = cheaply(arrays)
    for position, path in stale.items():
        is_random = not equal(now[path], again.get(path))
        if not is_random and not all(equal(now[path], probe.get(path)) for probe in probes):
            leaves[position] = own_copy(own_part(position), like=leaves[position])
    return state.holding(leaves)


def _filled(array: Array, value: float) -> Array:
    if array is None:
        return None
    place = memory.place_of(array)
    return place.xp.broadcast_to(place.copy(value, memory.native_dtype(array)), array.shape)


def equal(a: Any, b: Any) -> bool:
    """Whether two leaves hold the same values, NaN included."""
    if not (is_array(a) and is_array(b)):
        return not is_array(a) and not is_array(b) and bool(a == b or (a != a and b != b))
    return bool(a.shape == b.shape and array_namespace(a).all((a == b) | ((a != a) & (b != b))))
