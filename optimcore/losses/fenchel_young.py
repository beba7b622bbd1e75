"""The loss that belongs to a smoothed maximum."""

import math
from collections.abc import Callable
from typing import Any

import array_api_compat

from optimcore.arrays.namespace import Array, array_namespace, astype
from optimcore.arrays.wording import brief
from optimcore.losses import checks, stable
from optimcore.losses.gradients import with_gradient


def _for_each_vector(
    name: str, function: Callable[[Array], Array], scores: Array, shape: tuple[int, ...]
) -> Array:
    """Apply a function of one vector, whose result has `shape`, along the last axis."""
    xp = array_namespace(scores)
    batch = tuple(scores.shape[:-1])

    def checked(vector: Array) -> Array:
        label = f"the result of {name}"
        result = astype(checks.beside(label, function(vector), scores), scores.dtype)
        return checks.exact_shape(label, result, shape, "for one vector of scores")

    if array_api_compat.is_jax_array(scores):
        # A loop would be unrolled under `jax.jit`, and compiled once for each example.
        return xp.vectorize(checked, signature="(n)->(n)" if shape else "(n)->()")(scores)
    rows = xp.reshape(scores, (math.prod(batch), scores.shape[-1]))
    results = [checked(rows[index, :]) for index in range(rows.shape[0])]
    return xp.reshape(xp.stack(results) if results else rows, batch + shape)


def make_fenchel_young_loss(
    max_fun: Callable[..., Array], *, grad_fn: Callable[..., Array] | None = None
) -> Callable[..., Array]:
    """Return the loss `max_fun(scores) - dot(targets, scores)`, taken over the last axis.

    With `logsumexp` it is the softmax cross-entropy. The loss is called as
    `loss(scores, targets, *args, **kwargs)`, and passes the further arguments on.

    Args:
        max_fun: A function from one vector of scores to a number.
        grad_fn: The gradient of `max_fun`, with the same arguments. Only `value_and_grad` needs it.
    """
    if not callable(max_fun):
        raise TypeError(f"max_fun must be a function of a vector of scores, not {brief(max_fun)}")
    if grad_fn is not None and not callable(grad_fn):
        raise TypeError(f"grad_fn must be a function of a vector of scores, not {brief(grad_fn)}")

    @with_gradient
    def fenchel_young_loss(scores: Array, targets: Array, *args: Any, **kwargs: Any) -> Array:
        """Return `max_fun(scores, *args, **kwargs) - dot(targets, scores)` for each example."""
        scores = checks.floating("scores", scores, targets)
        targets = checks.targets("targets", targets, scores, checks.axes(-1, scores))
        maxima = _for_each_vector("max_fun", lambda x: max_fun(x, *args, **kwargs), scores, ())

        def gradient() -> Array:
            if grad_fn is None:
                raise TypeError(
                    "the gradient of a Fenchel-Young loss needs that of max_fun, and nothing here "
                    "differentiates; pass it as make_fenchel_young_loss(max_fun, grad_fn=...)"
                )
            slopes = _for_each_vector(
                "grad_fn", lambda x: grad_fn(x, *args, **kwargs), scores, (scores.shape[-1],)
            )
            return slopes - targets

        xp = array_namespace(scores)
        return maxima - xp.sum(stable.weighted(targets, scores), axis=-1), gradient

    return fenchel_young_loss
