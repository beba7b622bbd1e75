"""The option `record_norms`: each parameter's norms, which the step leaves on its device."""

from typing import Any, NamedTuple

from optimcore.arrays.context import setting
from optimcore.arrays.control import select
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import (
    Array,
    Symbolic,
    array_namespace,
    astype,
    at_least_float32,
    dtype_name,
    widest_float,
)
from optimcore.optimizers.state.flat import NO_NORM
from optimcore.optimizers.step import lazy
from optimcore.tree.norms import folding, wide_norm


class Norms(NamedTuple):
    """The Euclidean norms of one parameter in one update.

    Attributes:
        grad: That of its gradient, after unscaling and averaging, and before any clipping.
        update: That of what was added to it, weight decay included, before the sum was rounded.
        weight: That of the parameter after the update.
    """

    grad: float
    update: float
    weight: float


def init(array: Array) -> Norms:
    """Return room for a parameter's norms."""
    return Norms(*(place_of(array).copy(NO_NORM, widest_float(array)) for _ in Norms._fields))


def measured(
    old: Any, present: Any, gradient: Array, update: Array, mask: Array, weight: Array
) -> Norms | None:
    """Return a parameter's next norms. If it is lazy, `mask` has the rows that moved."""
    if old is None:
        return None
    if present is False:
        return Norms(NO_NORM, NO_NORM, NO_NORM)
    zeros_like = array_namespace(gradient).zeros_like
    if getattr(update, "shape", None) != gradient.shape:  # The step has broadcast it.
        update = zeros_like(gradient) + (0.0 if update is None else update)
    if mask is not None:
        update = lazy.on_listed(mask, update, zeros_like(update))
    found = [astype(_norm(x), old.grad.dtype) for x in (gradient, update, weight)]
    return Norms(*(x if present is True else select(present, x, NO_NORM) for x in found))


def _norm(x: Array) -> Array:
    x = at_least_float32(x)
    if x.shape and dtype_name(x.dtype) == "float32" and isinstance(x, Symbolic):
        return x.trace("rough_norm")
    with setting(folding, None):  # This sum is the parameter's own, and not its kind's.
        return wide_norm([x])
