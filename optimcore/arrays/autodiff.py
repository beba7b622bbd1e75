"""The little that is needed to steer JAX's or PyTorch's own differentiation."""

import sys
from collections.abc import Callable
from typing import Any

import array_api_compat

from optimcore.arrays.namespace import Array, Scalar, array_namespace


def is_tracked(array: Array) -> bool:
    """Whether the library of `array` may be differentiating with respect to it."""
    if array_api_compat.is_jax_array(array):
        return isinstance(array, sys.modules["jax"].core.Tracer)
    return bool(array_api_compat.is_torch_array(array) and array.requires_grad)


def untracked(array: Array) -> Array:
    """Return `array` as a constant, through which no derivative flows."""
    if not is_tracked(array):
        return array
    if array_api_compat.is_torch_array(array):
        return array.detach()
    return sys.modules["jax"].lax.stop_gradient(array)


def norm_from(sum_of_squares: Scalar) -> Scalar:
    """Return the root, whose derivative at 0 is taken to be 0. The true one would give NaN."""
    xp = array_namespace(sum_of_squares)
    if not is_tracked(sum_of_squares):
        return xp.sqrt(sum_of_squares)
    is_zero = sum_of_squares == 0
    return xp.where(is_zero, 0.0, xp.sqrt(xp.where(is_zero, 1.0, sum_of_squares)))


def jax_leaves(tree: Any) -> list[Array]:
    """Return the JAX arrays in `tree`, without importing JAX."""
    jax = sys.modules.get("jax")
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)] if jax else []


def with_gradient(value_fn: Callable[..., Scalar] | None, params: Any) -> Any:
    """Return `jax.value_and_grad(value_fn)` for JAX's parameters, and else `None`."""
    return sys.modules["jax"].value_and_grad(value_fn) if value_fn and jax_leaves(params) else None
