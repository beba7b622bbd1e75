"""Compute a step with the array library itself. This is the reference for the fused one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from optimcore.arrays import memory, rows, sparse
from optimcore.arrays.memory import read_only
from optimcore.arrays.namespace import Array, dtype_name, is_array, is_number
from optimcore.optimizers.state.flat import FlatState, own_copy
from optimcore.optimizers.step import lazy, nonfinite


def compute_step(
    state: FlatState,
    arrays: list[Array],
    gradients: list[Array],
    dynamic_args: Sequence[float],
    extra: dict[str, Any],
    is_batch: bool,
) -> tuple[dict[int, Array], FlatState, Callable[[], None]]:
    """Return the parameters that change, by position, the next state, and what completes it.

    Nothing is written until that last function is called.
    """
    gradients, masks = list(gradients), {}
    for i, (gradient, array) in enumerate(zip(gradients, arrays, strict=True)):
        if type(gradient) is sparse.Rows:
            masks[i] = sparse.listed(gradient.indices, array.shape[0], memory.place_of(array))
            gradients[i] = sparse.dense(gradient, array)
    if state.evaluates_loss:  # Its trials overwrite the parameters, and perhaps the gradients.
        arrays, gradients = list(map(own_copy, arrays)), list(map(own_copy, gradients))
    given = list(map(read_only, arrays))
    present = [None if x is None else g is not None for g, x in zip(gradients, given, strict=True)]
    filled = [
        memory.place_of(array).zeros(array.shape, array.dtype)
        if gradient is None and array is not None
        else read_only(gradient)
        for gradient, array in zip(gradients, given, strict=True)
    ]
    old_leaves = state.leaves()
    given_leaves = list(map(read_only, old_leaves))
    place = next(memory.place_of(array) for array in arrays if array is not None)
    # A user's wrapper might read the next state, or discard it, so its rows cannot wait.
    pairs = zip(map(id, given_leaves), old_leaves, strict=True)
    deferred = rows.Deferred(dict(pairs) if state.function.static_args.is_our_class else {})
    # Kernels do not warn either.
    with np.errstate(all="ignore"), place.activated(), deferred.collecting():
        new_arrays, whole = state.function.apply(
            state,
            state.whole(given_leaves),
            given,
            filled,
            present,
            dynamic_args,
            extra | {lazy.KEY: masks},
            is_batch,
            is_eager=True,
        )
    changed = {i: new for i, new in enumerate(new_arrays) if new is not given[i]}
    if state.evaluates_loss and state.function.options.check_finite:
        # The rule met gradients that no check saw.
        for position, new in changed.items():
            if not nonfinite.all_finite([new]):
                raise ValueError(
                    f"at step {whole.steps - 1}, the loss or its gradient stopped being finite, "
                    f"which would make {state.parameters.names[position]!r} NaN or infinite; "
                    "nothing was changed. Lower the rate, or use a line search, which backs off."
                )
    leaves, structure = optree.tree_flatten(whole)
    if structure == state.structure:
        leaves = list(map(_successor, leaves, given_leaves, old_leaves))
        return changed, state.holding(leaves), deferred.write
    reshaped = FlatState(whole, state.function, state.specs, state.known_owners, state.frozen)
    return changed, reshaped.holding(list(map(own_copy, leaves))), deferred.write


def _successor(new: Any, given: Any, old: Any) -> Any:
    """Return what the state keeps of a new leaf. A 0-d array stays one when it gets a number."""
    if new is given:
        return old
    is_scalar_slot = is_array(old) and not old.shape and dtype_name(old.dtype) != "bool"
    return own_copy(new, like=old if is_scalar_slot and is_number(new) else None)
