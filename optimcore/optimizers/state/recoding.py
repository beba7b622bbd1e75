"""Moments outside a step: shown as values, written to, and converted to another `state_dtype`.

Only 8-bit codes need converting, since bfloat16 ones are values, which any copy casts.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optree
from array_api_compat import is_cupy_array

from optimcore.arrays import cuda, tensors
from optimcore.arrays.bits import BLOCK_SIZE, block_count
from optimcore.arrays.memory import read_only, to_numpy
from optimcore.arrays.namespace import Array, dtype_name, is_array
from optimcore.optimizers.state import codes
from optimcore.optimizers.state.codes import Coded
from optimcore.optimizers.state.filling import Filling
from optimcore.optimizers.state.flat import Address, FlatState
from optimcore.optimizers.state.stored import Stored, boxes
from optimcore.tree.moments import LEAST_CODED

_PIECE = 2**9 * BLOCK_SIZE
"""The elements that are converted at a time."""
_SCALE_LIMIT = 2**11
"""A scale has the 11 top bits of a float32 after its sign, or their inverse."""


def shown(leaf: Any) -> Any:
    """Return a leaf as the user reads it. Decoded values are a copy, so they refuse a write."""
    if type(leaf) is not Coded:
        return leaf
    if is_cupy_array(leaf.codes):
        with leaf.codes.device:
            return cuda.unassignable(codes.decode(leaf))
    # PyTorch has no read-only tensors, but those of inference mode cannot change outside it.
    is_tensor = tensors.is_tensor(leaf.codes)
    with sys.modules["torch"].inference_mode() if is_tensor else contextlib.nullcontext():
        return read_only(codes.decode(leaf))


def shown_in(state: Any) -> Any:
    """Return a tree with each of its moments `shown`."""
    return optree.tree_map(shown, state, is_leaf=lambda node: type(node) is Coded)


def outline(leaf: Any) -> Any:
    """Return an array with the shape and dtype of a `shown` leaf, and none of the work."""
    return np.broadcast_to(np.float32(0), leaf.codes.shape) if type(leaf) is Coded else leaf


def fill(filling: Filling, leaf: Array | Coded, values: Array) -> None:
    """Have `filling` overwrite an array, or a moment's codes, with these values."""
    if type(leaf) is not Coded or leaf.scales is None:
        filling.add(leaf.codes if type(leaf) is Coded else leaf, values)
    else:
        for array, part in zip(leaf, _encoded(values), strict=True):
            filling.add(array, part)


def converted(values: dict[Address, Any], state: FlatState) -> dict[Address, Any]:
    """Return `values`, with each moment as `state` stores it. No array is read yet."""
    result = dict(values)
    for address, _, wants_scales in _candidates(values, state):
        value, scales = values[address], address.of_scales()
        if wants_scales and scales not in values:
            result[address], result[scales] = _encoded(value)
        elif not wants_scales and scales in values:
            result[address] = _decoded(value, result.pop(scales))
    return result


def faults(values: dict[Address, Any], state: FlatState) -> Iterator[tuple[Address, str]]:
    """Yield each saved entry that is not fit to be `converted`, and what is wrong with it."""
    for address, leaf, wants_scales in _candidates(values, state):
        value, at = values[address], address.of_scales()
        dtype, shape = dtype_name(value.dtype), (block_count(value.shape),)
        if at not in values:
            is_moment = "float" in dtype_name(leaf.dtype) and math.prod(value.shape) >= LEAST_CODED
            if dtype == "uint8" and (wants_scales or is_moment):
                yield at, "is missing"
            elif wants_scales and not any(kind in dtype for kind in ("float", "int", "bool")):
                yield address, f"has dtype {dtype}, and must be real"
        elif dtype != "uint8":
            yield address, f"has dtype {dtype}, and beside {at.key!r} must have uint8"
        elif not _is_array(x := values[at]) or (dtype_name(x.dtype), x.shape) != ("int32", shape):
            yield at, f"must be an array of int32 with shape {shape}"
        elif ((scales := _whole(x)) ^ (scales >> 31)).max(initial=0) >= _SCALE_LIMIT:
            yield at, f"has a value outside [{-_SCALE_LIMIT}, {_SCALE_LIMIT})"


def _candidates(
    values: dict[Address, Any], state: FlatState
) -> Iterator[tuple[Address, Array, bool]]:
    """Yield the arrays that may be moments on both sides, and whether `state` has their scales."""
    ours = set(state.addresses)
    for position, (address, leaf) in enumerate(zip(state.addresses, state.leaves(), strict=True)):
        if (
            position not in state.codes_of_scales
            and is_array(leaf)
            and _is_array(values.get(address))
        ):
            wants_scales = position + 1 in state.codes_of_scales
            if wants_scales or address.of_scales() not in ours:  # A rule may have such a key.
                yield address, leaf, wants_scales


def _is_array(value: Any) -> bool:
    return is_array(value) or isinstance(value, Stored)


def _whole(values: Array | Stored) -> Array:
    return values.whole() if isinstance(values, Stored) else to_numpy(values)


def _encoded(values: Array | Stored) -> Coded:
    def nearest(piece: Array) -> Coded:
        return codes.nearest(piece.real, "int8")

    return Coded(
        _mapped(values, "uint8", 1, lambda pieces, _: (nearest(x).codes for x in pieces)),
        _mapped(values, "int32", BLOCK_SIZE, lambda pieces, _: (nearest(x).scales for x in pieces)),
    )


def _decoded(coded: Array | Stored, scales: Array | Stored) -> Stored:
    def decode(pieces: Iterator[Array], start: int) -> Iterator[Array]:
        rest = _whole(scales)[start // BLOCK_SIZE :]
        for piece in pieces:
            own, rest = np.split(rest, [block_count(piece.shape)])
            yield codes.decode(Coded(piece, own))

    return _mapped(coded, "float32", 1, decode)


def _mapped(
    source: Array | Stored,
    dtype: str,
    ratio: int,
    function: Callable[[Iterator[Array], int], Iterator[Array]],
) -> Stored:
    """Return what `function` makes of whole blocks: one element for each `ratio` of `source`."""
    size = math.prod(source.shape)

    def stream(start: int, stop: int) -> Iterator[Array]:
        low = start * ratio // BLOCK_SIZE * BLOCK_SIZE
        high = min(block_count((stop * ratio,)) * BLOCK_SIZE, size)
        at = low // ratio
        for piece in function(_in_blocks(_pieces(source, low, high)), low):
            if len(wanted := piece[max(start - at, 0) : max(stop - at, 0)]):
                yield wanted
            at += len(piece)

    def read(start: int, stop: int) -> Array:
        return np.concatenate([np.empty(0, dtype), *stream(start, stop)])

    shape = tuple(source.shape) if ratio == 1 else (block_count(source.shape),)
    return Stored(shape, np.dtype(dtype), read, stream)


def _pieces(source: Array | Stored, start: int, stop: int) -> Iterator[Array]:
    spans = ((low, min(low + _PIECE, stop)) for low in range(start, stop, _PIECE))
    if not isinstance(source, Stored):
        indices = (index for span in spans for index, _ in boxes(tuple(source.shape), *span))
        return (to_numpy(source[index]).reshape(-1) for index in indices)
    # Ranks read in step, so each must ask a stream once, and drain it.
    return source.stream(start, stop) if source.stream else (source.read(*x) for x in spans)


def _in_blocks(pieces: Iterator[Array]) -> Iterator[Array]:
    """Cut the same elements anew, so that no block is split."""
    rest: Array = ()
    for piece in pieces:
        joined = np.concatenate([rest, piece]) if len(rest) else piece
        whole, rest = np.split(joined, [len(joined) - len(joined) % BLOCK_SIZE])
        yield from (whole[start : start + _PIECE] for start in range(0, len(whole), _PIECE))
    if len(rest):
        yield rest
