"""The nearest point of a simplex, for each row of an array."""

import numpy as np

from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype, at_least_float32


def onto_simplex(values: Array, scale: Scalar = 1.0) -> Array:
    """Return the nearest non-negative array that sums to `scale` along its last axis.

    That is `max(values - threshold, 0)`, where the threshold is the largest over `k` of
    `(sum of the k largest values - scale) / k`. A value of minus infinity gets 0.
    """
    xp = array_namespace(values)
    wide = at_least_float32(values)
    # A shift changes nothing, and keeps large values from swallowing `scale` in the sums.
    with np.errstate(over="ignore"):
        shifted = wide - xp.max(wide, axis=-1, keepdims=True)
    # Whatever is this far below the top gets 0, and could only overflow the sums.
    shifted = xp.maximum(shifted, -2 * scale)
    descending = -xp.sort(-shifted, axis=-1)
    sizes = xp.cumulative_sum(xp.ones_like(descending), axis=-1)
    thresholds = (xp.cumulative_sum(descending, axis=-1) - scale) / sizes
    excess = shifted - xp.max(thresholds, axis=-1, keepdims=True)
    return astype(xp.where(excess <= 0, 0.0, excess), values.dtype)
