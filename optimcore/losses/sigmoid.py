"""Cross-entropy between labels and the sigmoid of logits, each element a decision of its own."""

import math

import numpy as np

from optimcore.arrays.namespace import Array, Scalar
from optimcore.losses import checks, stable
from optimcore.losses.gradients import LossesAndGradient, with_gradient
from optimcore.losses.namespace import namespace_of


def _prepared(logits: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Return `log(p)` and `log(1 - p)` for `p = sigmoid(logits)`, and the labels."""
    logits = checks.floating("logits", logits, labels)
    labels = checks.within("labels", checks.targets("labels", labels, logits), 0, 1)
    return -stable.softplus(-logits), -stable.softplus(logits), labels


def _cross_entropy(log_yes: Array, log_no: Array, labels: Array) -> LossesAndGradient:
    xp = namespace_of(labels)
    losses = stable.weighted(labels, -log_yes) + stable.weighted(1 - labels, -log_no)
    # This is `p - labels`, with its digits kept as `p` nears 1.
    return losses, lambda: (1 - labels) * xp.exp(log_yes) - labels * xp.exp(log_no)


@with_gradient
def sigmoid_binary_cross_entropy(logits: Array, labels: Array) -> Array:
    """Return `-y log(p) - (1 - y) log(1 - p)` for each label `y` and `p = sigmoid(logit)`.

    Args:
        logits: Log-odds, of any shape.
        labels: Probabilities or booleans of the same shape, or ones that the examples share.
    """
    return _cross_entropy(*_prepared(logits, labels))


@with_gradient
def sigmoid_focal_loss(
    logits: Array, labels: Array, *, alpha: Scalar | None = None, gamma: Scalar = 2.0
) -> Array:
    """Return the binary cross-entropy times `q**gamma`, which discounts the easy examples.

    For a label `y` and `p = sigmoid(logit)`, `q = y (1 - p) + (1 - y) p` is the chance of a miss.
    It takes `logits` and `labels` as `sigmoid_binary_cross_entropy` does.

    Args:
        alpha: If given, the loss is also weighted by `alpha * y + (1 - alpha) * (1 - y)`.
        gamma: The exponent. Like `alpha`, it is a number, or an array such as one for each class.
    """
    log_yes, log_no, labels = _prepared(logits, labels)
    gamma = checks.coefficient("gamma", gamma, labels)
    xp = namespace_of(labels)
    entropy, entropy_gradient = _cross_entropy(log_yes, log_no, labels)
    # In logarithms, since `q**gamma` has an infinite slope where `q` underflows to 0.
    log_miss = xp.logaddexp(stable.log(labels) + log_no, stable.log(1 - labels) + log_yes)
    with np.errstate(over="ignore"):
        weights = xp.exp(stable.weighted(gamma, log_miss))
    if alpha is not None:
        alpha = checks.coefficient("alpha", alpha, labels, high=1)
        weights = weights * (alpha * labels + (1 - alpha) * (1 - labels))

    def gradient() -> Array:
        divisor = stable.masked(log_miss, log_miss != -math.inf)
        log_miss_slope = (1 - 2 * labels) * xp.exp(log_yes + log_no - divisor)
        return weights * (entropy_gradient() + stable.weighted(gamma * log_miss_slope, entropy))

    return stable.weighted(weights, entropy), gradient
