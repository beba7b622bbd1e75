"""The sparse formats of SciPy, CuPy and PyTorch, beside `Rows`. None of them is imported here."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import array_api_compat
import numpy as np

from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array, at_least_float32
from optimcore.arrays.sparse import Rows

_LIKE_SCIPY = ("scipy.sparse", "cupyx.scipy.sparse")

_are_sparse: dict[type, bool | None] = {}
"""For each class that was seen. It is `None` for PyTorch's tensors, which may be either."""


def is_sparse(value: Any) -> bool:
    """Whether `as_rows` takes `value`."""
    try:
        answer = _are_sparse[type(value)]
    except KeyError:
        answer = _are_sparse[type(value)] = _classify(value)
    return str(value.layout).startswith("torch.sparse") if answer is None else answer


def _classify(value: Any) -> bool | None:
    if array_api_compat.is_torch_array(value):
        return None
    tests = (getattr(sys.modules.get(name), "issparse", None) for name in _LIKE_SCIPY)
    return isinstance(value, Rows) or any(test and test(value) for test in tests)


class Entries(NamedTuple):
    """What a sparse gradient stores.

    Attributes:
        coordinates: A vector of positions for each of the leading axes.
        values: What is at those positions.
        rebuild: Returns a sparse gradient of the same library with other values.
    """

    coordinates: tuple[Array, ...]
    values: Array
    rebuild: Callable[[Array], Any]


def entries_of(value: Any) -> Entries:
    """Return the entries, and leave `value` as it is. Repeats are added up, but not in `Rows`."""
    if isinstance(value, Rows):
        return Entries((value.indices,), value.values, functools.partial(Rows, value.indices))
    return _torch_entries(value) if hasattr(value, "layout") else _scipy_entries(value)


def _scipy_entries(matrix: Any) -> Entries:
    summed = matrix.tocoo(copy=True)
    summed.sum_duplicates()

    def rebuild(values: Array) -> Any:
        summed.data = at_least_float32(values)  # SciPy has no 16-bit floats.
        # Blocks and diagonals would be chosen anew, and so list other rows.
        return summed if matrix.format in ("bsr", "dia") else summed.asformat(matrix.format)

    return Entries(
        getattr(summed, "coords", None) or (summed.row, summed.col), summed.data, rebuild
    )


def _torch_entries(tensor: Any) -> Entries:
    torch, summed = sys.modules["torch"], tensor.detach().to_sparse_coo().coalesce()

    def rebuild(values: Array) -> Any:
        new = torch.sparse_coo_tensor(
            summed.indices(), values, tensor.shape, check_invariants=False
        )
        keeps_layout = tensor.layout in (torch.sparse_csr, torch.sparse_csc)
        return new.to_sparse(layout=tensor.layout) if keeps_layout else new

    return Entries(tuple(summed.indices()), summed.values(), rebuild)


def as_rows(what: str, value: Any, shape: tuple[int, ...]) -> Rows:
    """Return the rows of the sparse gradient `what`, for a parameter of this shape.

    A row is listed if it has an entry, even one that is 0.
    """
    if isinstance(value, Rows):
        return value
    if tuple(value.shape) != shape:
        raise ValueError(
            f"{what} has shape {tuple(value.shape)}, but the parameter has shape {shape}; a sparse "
            "gradient has the shape of the whole table"
        )
    if hasattr(value, "layout"):
        _check_positions(what, value)
    coordinates, values, _ = entries_of(value)
    place = place_of(values)
    if not coordinates:  # PyTorch allows a tensor none of whose axes is sparse.
        return Rows(np.arange(shape[0] if shape else 0), values.sum(0))
    rows, *others = coordinates
    if not others:
        return Rows(rows, values)
    with place.activated():
        listed, positions = place.xp.unique_inverse(rows)
        filled = place.zeros((listed.shape[0], *shape[1:]), values.dtype)
        filled[(positions, *others)] = values
    return Rows(listed, filled)


def _check_positions(what: str, tensor: Any) -> None:
    """PyTorch does not by default, and would add a stray entry to one in another row."""
    positions = tensor.detach().to_sparse_coo()._indices()
    for axis, (along, length) in enumerate(zip(positions, tensor.shape, strict=False)):
        if len(wrong := along[(along < 0) | (along >= length)]):
            raise IndexError(
                f"{what} has an entry at {int(wrong[0])} on axis {axis}, whose length is {length}; "
                "nothing was changed"
            )


def emptied(value: Any, like: Array) -> Any:
    """Return a gradient of the array `like` that lists no row, in the format of `value`."""
    if isinstance(value, Rows):
        return Rows(np.zeros(0, np.int64), place_of(like).zeros((0, *like.shape[1:]), like.dtype))
    if hasattr(value, "layout"):
        return sys.modules["torch"].zeros_like(value)
    return type(value)(tuple(like.shape), dtype=value.dtype)
