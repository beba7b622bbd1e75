"""How a loss carries its gradient, and `value_and_grad`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

from optimcore.arrays.namespace import Array, astype
from optimcore.losses.namespace import namespace_of

P = ParamSpec("P")

LossesAndGradient: TypeAlias = tuple[Array, Callable[[], Array]]
"""What the definition of a loss returns; see `with_gradient`."""


def with_gradient(definition: Callable[P, Any]) -> Callable[P, Array]:
    """Make a loss of a function that returns the losses and then `gradient`.

    `gradient()` gives the derivative of their sum with respect to the first argument. As a closure
    it reuses what the loss has computed, and costs nothing unless it is asked for.
    """

    @functools.wraps(definition)
    def loss(*args: P.args, **kwargs: P.kwargs) -> Array:
        return definition(*args, **kwargs)[0]

    attach(loss, definition)
    return loss


def attach(loss: Callable[..., Any], definition: Callable[..., LossesAndGradient]) -> None:
    """Have `value_and_grad(loss)` use `definition`."""
    # A pair, as `functools.wraps` would copy this to a user's wrapper, whose gradient is another.
    vars(loss)["_with_gradient"] = loss, definition


def definition_of(loss: Callable[..., Array]) -> Callable[..., LossesAndGradient]:
    """Return what `with_gradient` made `loss` of, so that one loss can be built on another."""
    if isinstance(loss, functools.partial) and not loss.args:
        return functools.partial(definition_of(loss.func), **loss.keywords)
    owner, definition = getattr(loss, "_with_gradient", (None, None))
    if definition is None or owner is not loss:
        raise TypeError(
            f"{getattr(loss, '__name__', loss)!r} is not a loss with a known gradient; pass one "
            "of the losses in optimcore.losses, or a functools.partial of one that fixes only "
            "keywords, since nothing here differentiates"
        )
    return definition  # type: ignore[no-any-return]


def value_and_grad(loss: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """Return a function with the arguments of `loss`, which gives its mean and the mean's gradient.

    The gradient is with respect to the first argument, the predictions, and has their shape and
    dtype. The mean is over all that `loss` returns, the entries of masked examples included.

    Args:
        loss: A loss of this module, or a `functools.partial` of one that fixes only keywords.
    """
    definition = definition_of(loss)
    name = next(iter(inspect.signature(definition).parameters))

    def mean_and_gradient(*args: Any, **kwargs: Any) -> tuple[Array, Array]:
        losses, gradient = definition(*args, **kwargs)
        count = math.prod(losses.shape)
        if count == 0:
            raise ValueError(f"{name} must hold at least one example: an empty batch has no mean")
        mean, slopes = namespace_of(losses).sum(losses) / count, gradient() / count
        dtype = getattr(args[0] if args else kwargs.get(name), "dtype", None)
        return mean, slopes if slopes.dtype is dtype else astype(slopes, dtype)

    return mean_and_gradient
