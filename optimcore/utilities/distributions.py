"""Probability distributions to draw from."""

import math
from collections.abc import Sequence

from optimcore.arrays.memory import HOST, place_of
from optimcore.arrays.namespace import Array, array_namespace, dtype_name, is_array
from optimcore.arrays.randomness import check_key, draw_like


class DiagonalNormal:
    """Independent normal variables, with means `loc` and standard deviations `exp(log_scale)`.

    Attributes:
        loc: The means.
        log_scale: The logarithms of the standard deviations.
        mean: `loc`, broadcast to the shape of one sample.
        scale: The standard deviations, in that shape.
    """

    def __init__(self, loc: Array, log_scale: Array) -> None:
        like = next((x for x in (loc, log_scale) if is_array(x)), None)
        place = HOST if like is None else place_of(like)
        dtype = like.dtype if like is not None and "float" in dtype_name(like.dtype) else None
        self.loc, self.log_scale = (
            x if is_array(x) else place.copy(x, dtype) for x in (loc, log_scale)
        )
        self._xp = array_namespace(self.loc)
        self.mean, self.scale = self._xp.broadcast_arrays(self.loc, self._xp.exp(self.log_scale))

    @property
    def params(self) -> list[Array]:
        """`loc` and `log_scale`."""
        return [self.loc, self.log_scale]

    def sample(self, shape: Sequence[int], key: int) -> Array:
        """Return draws for an integer `key`, with `shape` before the distribution's own axes."""
        like = self._xp.broadcast_to(self.scale, (*shape, *self.scale.shape))
        return self.mean + self.scale * draw_like(like, check_key("key", key), 0)

    def log_prob(self, x: Array) -> Array:
        """Return the logarithm of the joint density at `x`, which may have more leading axes."""
        z = self._standardized(x)
        each = -0.5 * (z * z + math.log(2 * math.pi)) - self.log_scale
        return self._xp.sum(each, axis=tuple(range(-self.mean.ndim, 0)))

    def log_prob_grads(self, samples: Array) -> list[Array]:
        """Return the gradient of `log_prob` at each sample, for each of `params`."""
        z = self._standardized(samples)
        return self.summed_to_params(z / self.scale, z * z - 1)

    def pathwise_grads(self, samples: Array, cotangents: Array) -> list[Array]:
        """Carry a gradient at each sample back to `params`, with the sample's noise held fixed."""
        return self.summed_to_params(cotangents, cotangents * (samples - self.mean))

    def summed_to_params(self, for_loc: Array, for_log_scale: Array) -> list[Array]:
        """Sum gradients shaped like samples over the axes along which `params` were broadcast."""

        def summed(grads: Array, param: Array) -> Array:
            leading = grads.shape[: grads.ndim - self.mean.ndim]
            padded = (1,) * (self.mean.ndim - param.ndim) + tuple(param.shape)
            axes = tuple(len(leading) + axis for axis, size in enumerate(padded) if size == 1)
            return self._xp.reshape(self._xp.sum(grads, axis=axes), (*leading, *param.shape))

        return [summed(for_loc, self.loc), summed(for_log_scale, self.log_scale)]

    def _standardized(self, x: Array) -> Array:
        return (x - self.mean) / self.scale


def multi_normal(loc: Array, log_scale: Array) -> DiagonalNormal:
    """Return a normal distribution with a diagonal covariance, to `sample` and take `log_prob` of.

    Args:
        loc: The means.
        log_scale: The logarithms of the standard deviations. The two are broadcast together.
    """
    return DiagonalNormal(loc, log_scale)
