"""Keep a run that has diverged from replacing its last good checkpoint.

A model may hold infinities on purpose, as a masked bias does. So a tensor counts against a save
only if it has more of them, or more NaNs, than in the file that would be replaced.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from optimcore.arrays.memory import numpy_dtype, to_numpy
from optimcore.arrays.namespace import Array, array_namespace, dtype_name
from optimcore.checkpoint import tensor_file
from optimcore.optimizers.state import codes
from optimcore.optimizers.state.flat import FlatState
from optimcore.optimizers.state.stored import Stored, boxes, spans
from optimcore.params.checks import is_floating

_MAY_OVERFLOW = ("accumulated", "residual")
"""A window is checked when it ends, and a residual that is NaN is ignored."""


def refuse_to_replace(path: Path, tensors: dict[str, Array | Stored], state: FlatState) -> None:
    """Raise if the weights, their own state or the buffers have gone bad since `path` was saved."""
    if not path.is_file() or not path.stat().st_size:
        return
    # A line search keeps its failed trials, and a rule that deals with NaNs may hold some.
    checks_state = not (state.evaluates_loss or state.handles_nonfinite)
    nonfinite_weights = set()
    scales = {("state", state.addresses[i].key) for i in state.codes_of_scales}
    for name, tensor in tensors.items():
        section, _, rest = name.partition("/")
        owner, _, key = rest.rpartition("/")
        is_watched = section in ("params", "buffers") or (
            section == "state"
            and checks_state
            and key not in _MAY_OVERFLOW
            and owner not in nonfinite_weights
        )
        if not is_watched or not (is_floating(tensor) or (section, key) in scales):
            continue
        nans, infinities = _count(tensor)
        if section == "buffers":
            infinities = 0  # A running minimum or a mask may gain some.
        if nans or infinities:
            nonfinite_weights.add(rest if section == "params" else None)
            old_nans, old_infinities = _count_in_file(path, name, dtype_name(tensor.dtype))
            if nans > old_nans or nans + infinities > old_nans + old_infinities:
                raise ValueError(
                    f"{name!r} holds {'a NaN' if nans > old_nans else 'an infinity'} that {path} "
                    "does not, so that file was kept; load it to go on from there, or save under "
                    "another name"
                )


def _count_in_file(path: Path, name: str, dtype: str) -> tuple[int, int]:
    try:
        with tensor_file.reading(path) as file:
            shape = file.shape(name, dtype)
            return _count(
                Stored(shape, numpy_dtype(dtype), lambda a, b: file.read(name, dtype, a, b))
            )
    except (ValueError, OSError):
        return 0, 0


def _count(tensor: Array | Stored) -> tuple[int, int]:
    """Count the NaNs and the infinities; in a moment's scales, the blocks that have any."""
    nans = infinities = 0
    with np.errstate(all="ignore"):
        for stored in _pieces(tensor):
            piece = codes.largest(stored) if dtype_name(tensor.dtype) == "int32" else stored
            xp = array_namespace(piece)
            if not xp.all(xp.isfinite(piece)):
                host = to_numpy(piece)
                nans += int(np.isnan(host).sum())
                infinities += int(np.isinf(host).sum())
    return nans, infinities


def _pieces(tensor: Array | Stored) -> Iterator[Array]:
    if isinstance(tensor, Stored):
        return tensor.pieces()
    shape = tuple(tensor.shape)
    return (tensor[i] for span in spans(math.prod(shape), 8) for i, _ in boxes(shape, *span))
