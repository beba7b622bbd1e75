"""The noise that a function is smoothed with."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from optimcore.arrays.memory import numpy_dtype
from optimcore.arrays.namespace import Array, array_namespace, dtype_name
from optimcore.arrays.randomness import check_key, generator


class Noise(Protocol):
    """What `make_perturbed_fun` asks of any noise. Its `.grad` also needs `grad_log_prob`."""

    def sample(self, key: int, sample_shape: Sequence[int], dtype: Any, /) -> Array:
        """Return an array of any library, the same one for the same key."""

    def log_prob(self, inputs: Array, /) -> Array:
        """Return terms whose sum is the logarithm of the density, up to a constant."""


class Normal:
    """Standard normal noise, with a density proportional to `exp(-z**2 / 2)`."""

    def sample(self, key: int, sample_shape: Sequence[int] = (), dtype: Any = float) -> Array:
        """Return a NumPy array of draws for an integer `key`."""
        return _drawn("normal", key, sample_shape, dtype)

    def log_prob(self, inputs: Array) -> Array:
        """Return `-inputs**2 / 2`, the logarithm of the density less its constant."""
        return -0.5 * inputs * inputs

    def grad_log_prob(self, inputs: Array) -> Array:
        """Return `-inputs`, the derivative of `log_prob`."""
        return -inputs


class Gumbel:
    """Standard Gumbel noise, with the density `exp(-z - exp(-z))`. It makes an argmax a softmax."""

    def sample(self, key: int, sample_shape: Sequence[int] = (), dtype: Any = float) -> Array:
        """Return a NumPy array of draws for an integer `key`."""
        return _drawn("gumbel", key, sample_shape, dtype)

    def log_prob(self, inputs: Array) -> Array:
        """Return `-inputs - exp(-inputs)`, the logarithm of the density."""
        return -inputs - array_namespace(inputs).exp(-inputs)

    def grad_log_prob(self, inputs: Array) -> Array:
        """Return `exp(-inputs) - 1`, the derivative of `log_prob`."""
        return array_namespace(inputs).expm1(-inputs)


def _drawn(distribution: str, key: int, shape: Sequence[int], dtype: Any) -> Array:
    draw = getattr(generator(check_key("key", key)), distribution)
    return np.asarray(draw(size=shape), numpy_dtype(dtype_name(dtype)))
