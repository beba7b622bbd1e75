"""Checks of a loss's arguments. Each returns its value, as an array beside the predictions."""

import math
import operator
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import is_jax_array

from optimcore.arrays import namespace, validation
from optimcore.arrays.namespace import Array, astype, device_of, dtype_name
from optimcore.arrays.wording import brief
from optimcore.losses.namespace import is_known_to_be, namespace_of

Axis: TypeAlias = int | tuple[int, ...] | None
"""One axis, several, or `None` for all."""

_INDEX = np.dtype(np.intp)


def floating(name: str, value: Any, *others: Any) -> Array:
    """Check predictions, and widen 16-bit ones. A list becomes a NumPy array.

    NumPy's become JAX's if one of the loss's `others` arguments is, since a tracer cannot follow.
    """
    for other in others:
        if type(other) is not np.ndarray and other is not None and is_jax_array(other):
            value = _as_array(name, value)
            if namespace.library_of(value) is np:
                value = namespace.library_of(other).asarray(value)
    if type(value) is np.ndarray and value.dtype.char in "fd":
        return value
    array = _as_array(name, value)
    if not dtype_name(array.dtype).startswith(("float", "bfloat")):
        raise TypeError(
            f"{name} must have a real floating dtype, not {dtype_name(array.dtype)}; convert it "
            "to float32, or see whether the arguments are in the wrong order"
        )
    return namespace.at_least_float32(array)


def beside(name: str, value: Any, predictions: Array) -> Array:
    """Return real numbers of any dtype, in the library and on the device of `predictions`."""
    if type(value) is type(predictions) is np.ndarray and value.dtype.kind in "biuf":
        return value
    array = _as_array(name, value)
    if not namespace.holds_reals(array):
        raise TypeError(f"{name} must hold real numbers, not {dtype_name(array.dtype)}")
    xp = namespace.library_of(predictions)
    if namespace.library_of(array) is xp:
        return array
    if namespace.library_of(array) is not np:
        raise TypeError(
            f"{name} is a {type(array).__name__} but the predictions are a "
            f"{type(predictions).__name__}; convert both to one array library"
        )
    # A copy, since PyTorch takes neither a read-only array nor a reversed one.
    own = np.array(namespace.at_least_float32(array))
    return namespace.Namespace(xp).asarray(own, device=device_of(predictions))


def _as_array(name: str, value: Any) -> Array:
    if namespace.is_array(value):
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular; pad its rows to one length") from error
    if array.dtype == object:
        raise TypeError(f"{name} must be an array or a list of numbers, not {type(value).__name__}")
    return array


def axes(axis: Axis, array: Array) -> tuple[int, ...]:
    """Return `axis` as a tuple of non-negative axes of `array`, in the order given."""
    if type(axis) is int and -array.ndim <= axis < array.ndim:
        return (axis % array.ndim,)
    if axis is None:
        return tuple(range(array.ndim))
    try:
        given = [operator.index(one) for one in (axis if isinstance(axis, tuple) else (axis,))]
    except TypeError:
        raise TypeError(
            f"axis must be an integer or a tuple of integers, not {brief(axis)}"
        ) from None
    found = tuple(one % array.ndim for one in given if -array.ndim <= one < array.ndim)
    if not given or len(set(found)) != len(given):
        raise ValueError(
            f"axis must name distinct axes of an array of shape {tuple(array.shape)}, "
            f"not {brief(axis)}"
        )
    return found


def exact_shape(name: str, array: Array, shape: tuple[int, ...], meaning: str) -> Array:
    """Check that `array` has `shape`, which `meaning` explains."""
    if tuple(array.shape) != tuple(shape):
        raise ValueError(
            f"{name} must have shape {tuple(shape)}, {meaning}, not {tuple(array.shape)}; "
            "reshape it"
        )
    return array


def broadcast(name: str, array: Array, predictions: Array, whole: tuple[int, ...] = ()) -> Array:
    """Give `array` the shape of `predictions`, repeating it along any axis but those in `whole`."""
    if array.shape == predictions.shape:
        return array
    shape = tuple(predictions.shape)
    padded = (1,) * (len(shape) - array.ndim) + tuple(array.shape)
    if len(padded) > len(shape) or any(
        length != shape[axis] and (length != 1 or axis in whole)
        for axis, length in enumerate(padded)
    ):
        raise ValueError(
            f"{name} must have the shape of the predictions, {shape}, or be shared by their "
            f"examples, but has shape {tuple(array.shape)}; reshape it"
        )
    return namespace_of(array).broadcast_to(array, shape)


def targets(
    name: str, value: Any, predictions: Array, over: tuple[int, ...] | None = None
) -> Array:
    """Return targets with the shape and dtype of `predictions`.

    One vector along the axes `over` may serve a whole batch. Without `over` the loss is
    elementwise, and one number, or one vector along the last axis, may.
    """
    array = beside(name, value, predictions)
    if array.dtype is not predictions.dtype:
        array = astype(array, predictions.dtype)
    if over is None:
        over = (predictions.ndim - 1,) if array.ndim else ()
    return broadcast(name, array, predictions, over)


def exact_targets(name: str, value: Any, predictions: Array) -> Array:
    """Return targets as `targets` does, but let only one number be shared."""
    array = beside(name, value, predictions)
    if array.ndim:
        exact_shape(name, array, predictions.shape, "that of the predictions")
    return targets(name, array, predictions)


def mask(name: str, value: Any, predictions: Array) -> Array | None:
    """Return booleans with the shape of `predictions`, or `None` for `None`."""
    if value is None:
        return None
    return broadcast(name, binary(name, beside(name, value, predictions)), predictions)


def binary(name: str, array: Array) -> Array:
    """Return booleans, or zeros and ones, as booleans."""
    if dtype_name(array.dtype) == "bool":
        return array
    require(name, array, (array == 0) | (array == 1), "0 or 1, or booleans")
    return array != 0


def integers(name: str, value: Any, predictions: Array) -> Array:
    """Check that labels are integers, and give them the dtype that the library indexes with."""
    array = beside(name, value, predictions)
    if type(array) is np.ndarray and array.dtype is _INDEX:
        return array
    if not dtype_name(array.dtype).startswith(("int", "uint")):
        raise TypeError(
            f"{name} must be class indices of an integer dtype, not {dtype_name(array.dtype)}; "
            "convert them, and take the argmax of one-hot labels"
        )
    # The number of classes need not fit in a narrow dtype such as uint8.
    return astype(array, namespace_of(array).arange(0, device=device_of(array)).dtype)


def class_indices(name: str, labels: Array, classes: int, where: Array | None = None) -> Array:
    """Check that integer labels are classes, except where `where` is false."""
    holds = (labels >= 0) & (labels < classes)
    if is_known_to_be(True, holds):
        return labels
    return require(name, labels, holds, f"class indices from 0 to {classes - 1}", where)


def one_class_each(
    name: str, value: Any, predictions: Array, over: tuple[int, ...], where: Array | None = None
) -> Array:
    """Check one integer label an example, whose classes lie along the axes `over`.

    `where` tells which examples count, in the shape of the labels.
    """
    labels = integers(name, value, predictions)
    shape = batch_shape(predictions, over)
    if labels.ndim:
        exact_shape(name, labels, shape, "one for each example")
    else:
        labels = namespace_of(labels).broadcast_to(labels, shape)
    return class_indices(name, labels, math.prod([predictions.shape[i] for i in over]), where)


def batch_shape(predictions: Array, over: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of `predictions` without the axes `over`."""
    return tuple([length for axis, length in enumerate(predictions.shape) if axis not in over])


def within(name: str, array: Array, low: float, high: float, where: Array | None = None) -> Array:
    """Check that finite numbers lie from `low` to `high`, except where `where` is false."""
    holds = namespace_of(array).isfinite(array) & (array >= low)
    if high < math.inf:
        holds = holds & (array <= high)
    if is_known_to_be(True, holds):
        return array
    if high < math.inf:
        expected = f"in [{low:g}, {high:g}]"
    else:
        expected = f"finite and {low:g} or more" if low > -math.inf else "finite"
    return require(name, array, holds, expected, where)


def coefficient(
    name: str, value: Any, predictions: Array, low: float = 0, high: float = math.inf
) -> Array:
    """Check a hyperparameter: one number, or an array that broadcasts to `predictions`."""
    array = astype(beside(name, value, predictions), predictions.dtype)
    return broadcast(name, within(name, array, low, high), predictions)


def require(
    name: str, array: Array, holds: Array, expected: str, where: Array | None = None
) -> Array:
    """Return `array` if `holds` is true wherever `where` is. A tracer has no values, and passes."""
    holds = holds if where is None else holds | ~where
    if is_known_to_be(True, holds) or not validation.is_known_to_fail(holds):
        return array
    xp = namespace_of(array)
    found = float(xp.reshape(array, (-1,))[xp.reshape(~holds, (-1,))][0])
    raise ValueError(f"{name} must be {expected}, but {found:g} was found")
