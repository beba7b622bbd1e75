"""The measure-valued estimator: a derivative of a normal density is a difference of two others."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optimcore.arrays.namespace import Array, array_namespace, device_of
from optimcore.arrays.randomness import check_key, generator
from optimcore.monte_carlo.sampling import Draws, Function, Params, draw, rows, values_at
from optimcore.utilities.distributions import DiagonalNormal
from optimcore.utilities.user_functions import beside


def measure_valued_jacobians(
    function: Function,
    params: Params,
    dist_builder: Callable[..., Any],
    rng: int,
    num_samples: int,
    coupling: bool = True,
) -> Params:
    """Return differences of `function` between two redraws of each coordinate of each sample.

    Let `f(t)` be `function` at a sample with one coordinate set to `loc + scale * t`. The estimate
    for `loc` is `(f(r) - f(-r')) / (scale * sqrt(2 pi))`, with Rayleigh draws `r` and `r'`. That
    for `log_scale` is `f(m) - f(z)`, with `m` a Maxwell draw of random sign and `z` a normal one.
    It needs no derivative, but four calls for each coordinate of each sample. It returns a list.

    Args:
        params: `loc` and `log_scale`.
        dist_builder: `multi_normal`.
        coupling: Whether `r' = r`, and `z` is `m` times a uniform draw, rather than independent.
            That keeps the mean, and usually lowers the variance.
    """
    draws = draw(params, dist_builder, rng, num_samples)
    normal = draws.distribution
    if not isinstance(normal, DiagonalNormal):
        raise ValueError(
            "measure_valued_jacobians needs multi_normal as dist_builder, not one that makes a "
            f"{type(normal).__name__}; score_function_jacobians takes any distribution"
        )
    random, shape = generator(check_key("rng", rng), 1), tuple(draws.samples.shape)
    right = random.rayleigh(size=shape)
    left = right if coupling else random.rayleigh(size=shape)
    wide = np.sqrt(random.chisquare(3, shape)) * random.choice([-1.0, 1.0], shape)
    narrow = wide * random.random(shape) if coupling else random.standard_normal(shape)

    f_right, f_left, f_wide, f_narrow = (
        _redrawn_values(function, draws, offsets) for offsets in (right, -left, wide, narrow)
    )
    for_loc = (f_right - f_left) / (math.sqrt(2 * math.pi) * normal.scale)
    return list(draws.checked("the estimate", normal.summed_to_params(for_loc, f_wide - f_narrow)))


def _redrawn_values(function: Function, draws: Draws, offsets: Array) -> Array:
    """Return, for each coordinate of each sample, `function` with that one alone replaced."""
    normal, samples = draws.distribution, draws.samples
    xp, size = array_namespace(samples), math.prod(normal.mean.shape)
    if not size:
        return xp.zeros_like(samples)
    replacements = normal.mean + normal.scale * beside("the noise", offsets, samples)
    positions = xp.reshape(xp.arange(size, device=device_of(samples)), normal.mean.shape)
    points = (
        xp.where(positions == position, replacement, sample)
        for sample, replacement in zip(rows(samples), rows(replacements), strict=True)
        for position in range(size)
    )
    return xp.reshape(values_at(function, points, samples), samples.shape)
