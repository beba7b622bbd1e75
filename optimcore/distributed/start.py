"""Give every rank the same parameters to start from."""

from collections.abc import Iterable
from typing import Any

from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import HOST, numpy_dtype, place_of
from optimcore.arrays.namespace import dtype_name
from optimcore.distributed.messages import Messages
from optimcore.distributed.ranks import Ranks
from optimcore.params import checks
from optimcore.params.parameters import Parameters


def refuse_unmatched(parameters: Parameters, arrays: list[Any]) -> None:
    """Refuse parameters that cannot be matched with those of the other ranks."""
    if parameters.ambiguous:
        raise ValueError(
            "comm cannot tell these parameters apart: their names repeat, and their order may "
            "differ between ranks; give the optimizer the model itself, or a dict of them"
        )
    for name, array in zip(parameters.names, arrays, strict=True):
        if array is None:
            raise ValueError(
                f"parameter {name!r} has no data yet, so the ranks cannot start from the same "
                "weights; run one forward pass before making the optimizer"
            )


def take_first_ranks(ranks: Ranks, parameters: Parameters, positions: Iterable[int]) -> None:
    """Overwrite the parameters at these positions with those of rank 0."""
    messages = Messages(ranks)
    arrays = checks.checked_parameters(parameters)
    with uninterrupted():
        for position in positions:
            array = arrays[position]
            values = HOST.copy(array, numpy_dtype(dtype_name(array.dtype)))
            messages.broadcast(values.reshape(-1))
            if ranks.rank:
                place = place_of(array)
                parameters.write(position, array, values if place is HOST else place.copy(values))
