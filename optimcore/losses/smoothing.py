"""Label smoothing."""

import numpy as np

from optimcore.arrays.namespace import Array, Scalar, array_namespace, is_array
from optimcore.losses import checks, stable
from optimcore.losses.checks import Axis


def smooth_labels(
    labels: Array, alpha: Scalar, *, axis: Axis = -1, where: Array | None = None
) -> Array:
    """Return `(1 - alpha) * labels + alpha / classes`: labels for a loss, and not itself one.

    Args:
        labels: Probabilities, such as one-hot ones, with the classes along `axis`.
        alpha: The share that is spread evenly: a number, or an array that broadcasts to `labels`.
        axis: The axis or axes of the classes, or `None` for all.
        where: Which classes it is spread over. Give the loss the same mask, since the other
            entries are not set to 0.
    """
    labels = labels if is_array(labels) else np.asarray(labels, float)
    labels = checks.floating("labels", labels, alpha, where)
    over = checks.axes(axis, labels)
    where = checks.mask("where", where, labels)
    checks.within("labels", labels, 0, 1, where)
    alpha = checks.coefficient("alpha", alpha, labels, high=1)
    xp = array_namespace(labels)
    classes = xp.sum(stable.masked(xp.ones_like(labels), where), axis=over, keepdims=True)
    return (1 - alpha) * labels + alpha / xp.maximum(classes, 1.0)
