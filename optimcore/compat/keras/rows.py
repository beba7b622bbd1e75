"""Sparse gradients in a step with hooks."""

from typing import Any

from optimcore.arrays import sparse
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array
from optimcore.arrays.sparse import Rows
from optimcore.compat.keras import gradients
from optimcore.optimizers.state.flat import own_copy
from optimcore.optimizers.step.lazy import on_listed
from optimcore.params import checks, sparse_formats
from optimcore.params.sparse import checked


def summed(grad: Any, var: Any) -> Any:
    """Return a sparse gradient as checked, distinct rows, and a dense one as it is."""
    if not sparse_formats.is_sparse(grad):
        return grad
    [spec] = checks.specs_of([gradients.array_of(var)])
    return checked(str(getattr(var, "name", None) or "a variable"), grad, spec)


def dense(grad: Any, var: Any) -> Array:
    """Return the dense form of a gradient."""
    grad = summed(grad, var)
    return sparse.dense(grad, gradients.array_of(var)) if type(grad) is Rows else grad


def values_of(grad: Any) -> Array:
    """Return the elements that a gradient holds."""
    return grad.values if type(grad) is Rows else grad


def with_values(grad: Any, values: Array) -> Any:
    """Return a gradient of the same form, with other elements."""
    return Rows(grad.indices, values) if type(grad) is Rows else values


def copied(grad: Any) -> Any:
    """Return a gradient that a hook may change in place."""
    if type(grad) is Rows:
        return Rows(own_copy(grad.indices), own_copy(grad.values))
    return own_copy(grad)


def merged(indices: Any, new: Array, old: Array) -> Array:
    """Return `new` in the rows at `indices`, and `old` in the others."""
    return on_listed(sparse.listed(indices, old.shape[0], place_of(old)), new, old)
