"""JAX's explicit mesh axes, under which an array's sharding is part of its type."""

import sys

from array_api_compat import is_jax_array

from optimcore.arrays.namespace import Array


def is_sharded(array: Array) -> bool:
    """Whether `array` is JAX's, and divided along an explicit axis."""
    return is_jax_array(array) and any(sys.modules["jax"].typeof(array).sharding.spec)


def replicated(array: Array) -> Array:
    """Return `array` whole on each device, so that it can be joined with any other."""
    if not is_sharded(array):
        return array
    sharding = sys.modules["jax"].sharding
    return sharding.reshard(array, sharding.PartitionSpec())


def sharded_like(array: Array, like: Array) -> Array:
    """Return `array` divided as `like` is."""
    if not is_sharded(like):
        return array
    jax = sys.modules["jax"]
    return jax.sharding.reshard(array, jax.typeof(like).sharding.spec)
