"""A gradient for some rows of a parameter."""

import dataclasses
import math
import numbers
from typing import Any, ClassVar, NoReturn

import numpy as np

from optimcore.arrays.memory import Place, place_of
from optimcore.arrays.namespace import Array, dtype_name, is_array

_NOT_AN_ARRAY = (
    "Rows is a sparse gradient, which an Optimizer's step takes; the functional form and "
    "optimcore.tree need a dense array. Rows can only be added to Rows, or scaled by a number"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """The gradient of `table[indices]`, for an optimizer's `step`. Repeated rows add up.

    It gives the result of its dense form, which is 0 in the other rows. With `lazy=True`, those
    rows and their state stay as they are, and a step costs only the rows that are listed.

    `a + b` lists the rows of both, and `a * number` and `a / number` scale the values.

    Attributes:
        indices: Integers from 0 to `len(table) - 1`, in any order and of any shape.
        values: An array of the shape `indices.shape + table.shape[1:]`.
    """

    indices: Any
    values: Array
    _why_no_array: ClassVar[str] = _NOT_AN_ARRAY

    def __add__(self, other: "Rows | int") -> "Rows":
        if isinstance(other, int | float) and other == 0:  # Where `sum` starts.
            return self
        if not isinstance(other, Rows):
            self._refuse()
        indices, values = zip(_flat(self), _flat(other), strict=True)
        first, second = (f"{tuple(x.shape[1:])} in {place_of(x)}" for x in values)
        if first != second:
            raise ValueError(f"rows of shape {first} cannot be added to rows of shape {second}")
        place = place_of(values[0])
        with place.activated():
            return Rows(place.xp.concat(indices), place.xp.concat(values))

    def __mul__(self, factor: Any) -> "Rows":
        return Rows(self.indices, self.values * self._number(factor))

    def __truediv__(self, divisor: Any) -> "Rows":
        return Rows(self.indices, self.values / self._number(divisor))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> "Rows":
        # A NumPy scalar on the left of `*` comes here, and not to `__rmul__`.
        if ufunc is not np.multiply or method != "__call__" or keywords:
            self._refuse()
        return self.__mul__(inputs[1] if inputs[0] is self else inputs[0])

    def _number(self, value: Any) -> Any:
        if not (isinstance(value, numbers.Number) or (is_array(value) and value.ndim == 0)):
            self._refuse()
        return value

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_NOT_AN_ARRAY)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"no attribute {name!r}: {_NOT_AN_ARRAY}")

    __radd__, __rmul__ = __add__, __mul__
    __array__ = __abs__ = __neg__ = __pow__ = __sub__ = __rsub__ = __rtruediv__ = _refuse
    __float__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def _flat(rows: Rows) -> tuple[Array, Array]:
    """Return a vector of int64 indices, and beside it their values."""
    indices, values = rows.indices, rows.values
    indices = indices if is_array(indices) else np.asarray(indices)
    count, shape = math.prod(indices.shape), tuple(indices.shape)
    if count and not dtype_name(indices.dtype).startswith(("int", "uint")):
        raise TypeError(f"the indices of Rows must be integers, not {dtype_name(indices.dtype)}")
    if not is_array(values) or tuple(values.shape[: len(shape)]) != shape:
        raise ValueError(f"the values of Rows must be an array whose shape starts with {shape}")
    place = place_of(values)
    return (
        place.xp.reshape(place.copy(indices, place.xp.int64), (count,)),
        place.xp.reshape(values, (count, *values.shape[len(shape) :])),
    )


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
