"""Check a sparse gradient, and add up its repeated rows."""

from typing import Any

import numpy as np

from optimcore.arrays import cuda
from optimcore.arrays.memory import HOST, place_of, to_numpy
from optimcore.arrays.namespace import Array, astype, device_of, dtype_name, is_array, library_of
from optimcore.arrays.sparse import Rows, scattered
from optimcore.params import checks, sparse_formats
from optimcore.params.checks import Spec

_ASSIGN_BY_INDEX = ("numpy", "cupy", "torch")
"""The array API has no such assignment, so the rows of other libraries go to the host."""


def checked(name: str, gradient: Any, parameter: Spec | None) -> Any:
    """As `checks.checked_gradient`, and for a sparse gradient as `checked_rows`."""
    if parameter is not None and sparse_formats.is_sparse(gradient):
        return checked_rows(name, gradient, parameter)
    return checks.checked_gradient(name, gradient, parameter)


def checked_dense(name: str, gradient: Any, parameter: Spec | None) -> Array:
    """As `checked`, with a sparse gradient in its dense form."""
    gradient = checked(name, gradient, parameter)
    if parameter is None or type(gradient) is not Rows:
        return gradient
    return scattered(gradient.indices, gradient.values, parameter.shape[0], parameter.place)


def checked_rows(name: str, gradient: Any, parameter: Spec) -> Rows:
    """Return distinct int64 indices that are in range, and values in the dtype of the step.

    Both are contiguous, so a kernel may trust them.
    """
    what, (shape, dtype, place) = f"the gradient of {name!r}", parameter
    rows = sparse_formats.as_rows(what, gradient, shape)
    if not shape:
        raise ValueError(f"{what} is sparse, but the parameter is 0-d and has no rows")
    indices, values = rows.indices, rows.values
    is_usual = place is HOST and type(indices) is type(values) is np.ndarray
    if not (
        is_usual
        and (indices.ndim, *values.shape) == (1, indices.size, *shape[1:])
        and indices.dtype.kind in "iu"
        and values.dtype is dtype
        and dtype.itemsize > 2
    ):
        indices, values = _converted(name, what, indices, values, parameter)
    if type(indices) is np.ndarray:
        # A copy, which no other thread can change between this check and the kernel.
        wide, values = indices.astype(np.int64), np.ascontiguousarray(values)
        return _coalesced(what, wide, values, shape[0], indices)
    with place.activated():
        wide = astype(indices, place.xp.int64)
        if place.library == "torch":
            wide, values = wide.contiguous(), values.contiguous()
        elif place.library == "cupy":
            wide, values = map(place.xp.ascontiguousarray, (wide, values))
            if cuda.is_increasing(wide, shape[0]):
                return Rows(wide, values)
        return _coalesced(what, wide, values, shape[0], indices)


def _converted(
    name: str, what: str, indices: Any, values: Any, parameter: Spec
) -> tuple[Array, Array]:
    """Return a vector of indices and their values, side by side."""
    shape, dtype, place = parameter
    if not is_array(indices) or isinstance(indices, np.generic):
        try:
            indices = np.asarray(indices)
        except ValueError:
            raise TypeError(f"the indices in {what} must form one array of integers") from None
        indices = indices if indices.size else indices.astype(np.int64)
    indices = checks.plain(indices, f"the indices in {what}")
    if not dtype_name(indices.dtype).startswith(("int", "uint")):
        raise TypeError(
            f"the indices in {what} must be integers, not {dtype_name(indices.dtype)}; for a "
            "mask, pass its nonzero positions"
        )
    wanted = (*indices.shape, *shape[1:])
    if not is_array(values):
        raise TypeError(
            f"the values in {what} must be an array of shape {wanted}, not a "
            f"{type(values).__name__}"
        )
    if tuple(values.shape) != wanted:
        raise ValueError(
            f"the values in {what} have shape {tuple(values.shape)}, but indices of shape "
            f"{tuple(indices.shape)} into a parameter of shape {shape} need {wanted}"
        )
    values = checks.checked_gradient(name, values, parameter._replace(shape=wanted))
    with place.activated(), np.errstate(over="ignore"):
        values = astype(values, place.xp.float32 if "float16" in dtype_name(dtype) else dtype)
        if place.library not in _ASSIGN_BY_INDEX:
            place, values = HOST, to_numpy(values)
        indices = (indices if place_of(indices) == place else place.copy(indices)).reshape(-1)
        return indices, values.reshape(indices.shape[0], *shape[1:])


def _coalesced(what: str, indices: Array, values: Array, length: int, given: Array) -> Rows:
    """Refuse an index that is out of range, and add up repeated rows in a fixed order."""
    if not indices.shape[0]:
        return Rows(indices, values)
    xp = library_of(indices)
    ordered = xp.sort(indices)
    on_host = ordered if xp is np else to_numpy(ordered)
    if on_host[0] < 0 or on_host[-1] >= length:
        wrong = to_numpy(given)[to_numpy((indices < 0) | (indices >= length))][0]
        raise IndexError(
            f"{what} lists row {wrong}, but the parameter has rows 0 to {length - 1}; nothing was "
            "changed"
        )
    if not np.count_nonzero(on_host[1:] == on_host[:-1]):
        return Rows(indices, values)
    # A tree of pairwise sums. Atomic additions would round in another order at each run.
    order = xp.argsort(indices, stable=True)
    rank = xp.arange(len(order), device=device_of(order)) - xp.searchsorted(ordered, ordered)
    sums, first = xp.take(values, order, axis=0), xp.nonzero(rank == 0)[0]
    (waiting,), distance = xp.nonzero(rank), 1
    with np.errstate(over="ignore", invalid="ignore"):
        while waiting.shape[0]:
            is_due = rank[waiting] & distance != 0
            due, waiting = waiting[is_due], waiting[~is_due]
            sums[due - distance] += sums[due]
            distance *= 2
    return Rows(ordered[first], xp.take(sums, first, axis=0))
