"""A gradient for some rows of a parameter."""

import dataclasses
from typing import Any

from optimcore.arrays.memory import Place, place_of
from optimcore.arrays.namespace import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """The gradient of `table[indices]`, for an optimizer's `step`. Repeated rows add up.

    It gives the result of its dense form, which is 0 in the other rows. With `lazy=True`, those
    rows and their state stay as they are, and a step costs only the rows that are listed.

    Attributes:
        indices: Integers from 0 to `len(table) - 1`, in any order and of any shape.
        values: An array of the shape `indices.shape + table.shape[1:]`.
    """

    indices: Any
    values: Array


def scattered(indices: Array, values: Array, length: int, place: Place) -> Array:
    """Return `length` rows at `place`: `values` at the distinct `indices`, and 0 elsewhere."""
    own = place_of(values)
    dense = own.zeros((length, *values.shape[1:]), values.dtype)
    with own.activated():
        dense[indices] = values
    return dense if own == place else place.copy(dense)


def dense(rows: Rows, like: Array) -> Array:
    """Return the dense form of distinct rows of `like`."""
    return scattered(rows.indices, rows.values, like.shape[0], place_of(like))


def listed(indices: Array, length: int, place: Place) -> Array:
    """Return, for each of `length` rows, whether it is among `indices`."""
    own = place_of(indices)
    mask = own.zeros((length,), own.xp.bool)
    with own.activated():
        mask[indices] = True
    return mask if own == place else place.copy(mask)
