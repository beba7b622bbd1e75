"""Treat a tree of CuPy arrays as one array, so that an operation is one launch, not one a leaf."""

import itertools
import math
from typing import Any

from array_api_compat import is_cupy_array

from optimcore.arrays import pytrees
from optimcore.arrays.namespace import Array, library_of

_MOST_BYTES_A_LEAF = 2**23
"""Joining takes a copy. For larger leaves, that would cost more than their launches do."""


def can_join(tree: Any) -> bool:
    """Whether `tree` holds several CuPy arrays of one device and one real floating dtype."""
    leaves = pytrees.leaves(tree)
    return len(leaves) > 1 and all(
        is_cupy_array(x)
        and x.dtype.kind == "f"
        and (x.dtype, x.device) == (leaves[0].dtype, leaves[0].device)
        for x in leaves
    )


def pays(vectors: list[Any], stacks: list[Any]) -> bool:
    """Whether to join these trees for one use. A stack's leaves have rows like a vector's."""
    if not all(map(can_join, (*vectors, *stacks))):
        return False
    forms = set()
    for axis, trees in enumerate((vectors, stacks)):
        for leaves, structure in map(pytrees.flatten, trees):
            if sum(x.nbytes for x in leaves) > _MOST_BYTES_A_LEAF * len(leaves):
                return False
            forms.add((structure, *(x.shape[axis:] for x in leaves)))
    return len(forms) == 1


def joined(tree: Any, axis: int = 0) -> Array:
    """Return a copy of the leaves side by side, each flattened from `axis` on."""
    leaves = [x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])) for x in pytrees.iterate(tree)]
    return library_of(leaves[0]).concat(leaves, axis=axis)


def split(array: Array, like: Any) -> Any:
    """Undo `joined` for vectors or stacks like the vector `like`. The leaves are views."""
    leaves, structure = pytrees.flatten(like)
    stops = itertools.accumulate(x.size for x in leaves)
    return structure.unflatten(
        array[..., stop - x.size : stop].reshape(array.shape[:-1] + x.shape)
        for x, stop in zip(leaves, stops, strict=True)
    )


def matrix_under(stack: Any) -> Array | None:
    """Return the matrix that `split` made `stack` from, if there is one."""
    if not can_join(stack):
        return None
    leaves = [x for x in pytrees.iterate(stack) if x.size]
    base = leaves[0].base if leaves else None
    if base is None or base.size != sum(x.size for x in leaves) or not base.flags.c_contiguous:
        return None
    matrix, address = base.reshape(len(leaves[0]), -1), base.data.ptr
    for x in leaves:
        has_its_rows = len(x) == len(matrix) and (len(x) == 1 or x.strides[0] == matrix.strides[0])
        if x.data.ptr != address or not has_its_rows or not x[0, ...].flags.c_contiguous:
            return None
        address += x.nbytes // len(x)
    return matrix
