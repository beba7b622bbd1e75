"""The micro-batches that each rank has summed on its own since the last update."""

import functools

import numpy as np

from optimcore import tree
from optimcore.arrays.memory import numpy_dtype, place_of, to_numpy
from optimcore.arrays.namespace import Array, dtype_name
from optimcore.distributed.ranks import Ranks
from optimcore.optimizers.state.flat import FlatState
from optimcore.optimizers.state.stored import Stored


def averaged_over(ranks: Ranks, state: FlatState) -> FlatState:
    """Return `state` with the ranks' mean for its window. Reading that is collective too."""
    if (totals := state.window()) is None:
        return state
    parameters, whole = state.parameters, state.whole()
    seen = ranks.total([total is not None for total in totals]) > 0
    means = map(functools.partial(_mean, ranks), parameters.from_trees(whole.accumulated), totals)
    whole = whole._replace(
        window_weight=float(ranks.total([whole.window_weight])[0]) / ranks.size,
        accumulated=parameters.as_trees(list(means)),
        seen=parameters.as_trees(seen.tolist()),
    )
    return state.holding(tree.leaves(whole))


def _mean(ranks: Ranks, like: Array, total: Array) -> Stored:
    dtype = numpy_dtype(dtype_name(like.dtype))

    def read(start: int, stop: int) -> Array:
        own, summed = np.zeros((2, stop - start), dtype)
        if total is not None:
            own[...] = to_numpy(place_of(total).xp.reshape(total, (-1,))[start:stop])
        ranks.comm.Reduce(own, summed)
        return summed / ranks.size

    return Stored(tuple(like.shape), dtype, read)
