"""The little that is needed to steer JAX's or PyTorch's own differentiation."""

import sys

import array_api_compat

from optimcore.arrays.namespace import Array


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
