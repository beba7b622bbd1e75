"""Losses over lists of scored items."""

import math
import sys
from collections.abc import Callable

import numpy as np

from optimcore.arrays.namespace import Array, array_namespace, astype, library_of
from optimcore.arrays.wording import brief
from optimcore.losses import checks
from optimcore.losses.gradients import with_gradient
from optimcore.losses.softmax import cross_entropy
from optimcore.losses.stable import log_softmax, masked


@with_gradient
def ranking_softmax_loss(
    logits: Array,
    labels: Array,
    *,
    where: Array | None = None,
    weights: Array | None = None,
    reduce_fn: Callable[..., Array] | None = np.mean,
) -> Array:
    """Return `-sum(weights * labels * log(softmax(logits)))` for each list, reduced over the lists.

    Args:
        logits: The items' scores, of shape `(..., items)`.
        labels: The items' relevance, of the same shape.
        where: Which items count. A list with none is left out of the reduction, and has loss 0.
        weights: A factor for each item.
        reduce_fn: The `mean` or `sum` of any array library, or `None` for the loss of each list.
            Any other function is called as `reduce_fn(losses, where=...)`, and has no gradient
            under `value_and_grad`.
    """
    logits = checks.floating("logits", logits, labels, where, weights)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(
            f"logits must have shape (..., items), with at least one item, not "
            f"{tuple(logits.shape)}"
        )
    if reduce_fn is not None and not callable(reduce_fn):
        raise TypeError(
            f"reduce_fn must be a function such as np.sum, or None, not {brief(reduce_fn)}"
        )
    xp = array_namespace(logits)
    where = checks.mask("where", where, logits)
    labels = masked(checks.targets("labels", labels, logits, checks.axes(-1, logits)), where)
    if weights is not None:
        weights = astype(checks.beside("weights", weights, logits), logits.dtype)
        labels = labels * masked(checks.broadcast("weights", weights, logits), where)

    losses, gradient = cross_entropy(log_softmax(logits, where=where), labels, (logits.ndim - 1,))
    has_items = None if where is None else xp.any(where, axis=-1)

    def unknown_gradient() -> Array:
        raise TypeError(
            f"the derivative of reduce_fn, {reduce_fn!r}, is not known; with value_and_grad pass "
            "None, or the mean or sum of an array library, such as np.mean"
        )

    if reduce_fn is None:
        return losses, gradient
    if _is_library_function(reduce_fn, "sum", logits):
        return xp.sum(losses), gradient
    if _is_library_function(reduce_fn, "mean", logits):
        lists = (
            math.prod(losses.shape) if where is None else xp.sum(astype(has_items, logits.dtype))
        )
        lists = xp.maximum(lists, 1.0)
        return xp.sum(losses) / lists, lambda: gradient() / lists
    return reduce_fn(losses, where=has_items), unknown_gradient


def _is_library_function(function: Callable[..., Array], name: str, array: Array) -> bool:
    """Whether `function` is `name` in the library of `array`, or in another that is in use."""
    # Such a function is recognized rather than called: most libraries' take no `where`.
    libraries = library_of(array), *map(sys.modules.get, ("numpy", "jax.numpy", "torch", "cupy"))
    return any(function is getattr(library, name, None) for library in libraries)
