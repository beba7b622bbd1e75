"""Probability distributions to draw from."""

import math
from collections.abc import Sequence

from optimcore.memory import HOST, place_of
from optimcore.namespace import Array, array_namespace, dtype_name, is_array
from optimcore.randomness import check_key, draw_like


class DiagonalNormal:
    """Independent normal variables, with means `loc` and standard deviations `exp(log_scale)`.

    Attributes:
        loc: The means.
        log_scale: The logarithms of the standard deviations.
    """

    def __init__(self, loc: Array, log_scale: Array) -> None:
        like = next((x for x in (loc, log_scale) if is_array(x)), None)
        place = HOST if like is None else place_of(like)
        dtype = like.dtype if like is not None and "float" in dtype_name(like.dtype) else None
        self.loc, self.log_scale = (
            x if is_array(x) else place.copy(x, dtype) for x in (loc, log_scale)
        )
        self._xp = array_namespace(self.loc)
        self._mean, self._scale = self._xp.broadcast_arrays(self.loc, self._xp.exp(self.log_scale))

    @property
    def params(self) -> list[Array]:
        """`loc` and `log_scale`."""
        return [self.loc, self.log_scale]

    def sample(self, shape: Sequence[int], key: int) -> Array:
        """Return draws for an integer `key`, with `shape` before the distribution's own axes."""
        like = self._xp.broadcast_to(self._scale, (*shape, *self._scale.shape))
        return self._mean + self._scale * draw_like(like, check_key("key", key), 0)

    def log_prob(self, x: Array) -> Array:
        """Return the logarithm of the joint density at `x`, which may have more leading axes."""
        z = (x - self._mean) / self._scale
        each = -0.5 * (z * z + math.log(2 * math.pi)) - self.log_scale
        return self._xp.sum(each, axis=tuple(range(-self._mean.ndim, 0)))


def multi_normal(loc: Array, log_scale: Array) -> DiagonalNormal:
    """Return a normal distribution with a diagonal covariance, to `sample` and take `log_prob` of.

    Args:
        loc: The means.
        log_scale: The logarithms of the standard deviations. The two are broadcast together.
    """
    return DiagonalNormal(loc, log_scale)
