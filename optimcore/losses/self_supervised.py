"""Losses that draw related embeddings together and push the others apart."""

import math
from typing import Any

from optimcore.arrays import validation
from optimcore.arrays.autodiff import untracked
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    array_namespace,
    astype,
    device_of,
    is_known_zero,
)
from optimcore.losses import checks
from optimcore.losses.gradients import LossesAndGradient, with_gradient
from optimcore.losses.stable import (
    direction,
    hinge,
    log_softmax,
    logsumexp,
    masked,
    sigmoid,
    softplus,
)


@with_gradient
def ntxent(embeddings: Array, labels: Array, temperature: Scalar = 0.07) -> Array:
    """Return the normalized, temperature-scaled cross entropy, averaged over the positive pairs.

    With `s` the cosine similarities divided by `temperature`, an ordered pair `(i, j)` of one label
    costs `-log(exp(s[i, j]) / (exp(s[i, j]) + sum(exp(s[i, k]))))`, where `k` runs over the
    embeddings of other labels. A batch with no such pair has loss 0.

    Args:
        embeddings: Of shape `(batch, features)`.
        labels: Of shape `(batch,)`. Embeddings with equal labels are positive pairs.
        temperature: The lower it is, the more the nearest negatives count.
    """
    embeddings = checks.floating("embeddings", embeddings, labels)
    if embeddings.ndim != 2 or embeddings.shape[0] == 0:
        raise ValueError(
            "embeddings must have shape (batch, features), with at least one row, not "
            f"{tuple(embeddings.shape)}; reshape them"
        )
    labels = checks.beside("labels", labels, embeddings)
    checks.exact_shape("labels", labels, embeddings.shape[:1], "one for each embedding")
    # As an array, a temperature that is being learnt stays within reach of autodiff.
    temperature = astype(checks.beside("temperature", temperature, embeddings), embeddings.dtype)
    checks.exact_shape("temperature", temperature, (), "that of one number")
    checks.require("temperature", temperature, temperature > 0, "above 0")
    xp, dtype = array_namespace(embeddings), embeddings.dtype

    directions, _, pull_back = direction(embeddings, 1)
    scores = directions @ directions.T / temperature

    rows = xp.arange(labels.shape[0], device=device_of(labels))
    is_negative = labels[:, None] != labels[None, :]
    is_positive = ~is_negative & (rows[:, None] != rows[None, :])
    pairs = xp.maximum(xp.sum(astype(is_positive, dtype)), 1.0)
    log_odds = logsumexp(scores, where=is_negative) - scores
    log_odds = masked(log_odds, is_positive, -math.inf)

    def gradient() -> Array:
        pulls = sigmoid(log_odds)
        pushes = xp.sum(pulls, axis=1, keepdims=True) * xp.exp(
            log_softmax(scores, where=is_negative)
        )
        by_score = (pushes - pulls) / (pairs * temperature)
        return pull_back((by_score + by_score.T) @ directions)

    return xp.sum(softplus(log_odds)) / pairs, gradient


@with_gradient
def triplet_margin_loss(
    anchors: Array,
    positives: Array,
    negatives: Array,
    axis: int = -1,
    norm_degree: Scalar = 2,
    margin: Scalar = 1.0,
    eps: Scalar = 1e-6,
) -> Array:
    """Return `max(d(anchors, positives) - d(anchors, negatives) + margin, 0)` for each triplet.

    The distance is `d(x, y) = (sum(|x - y|**norm_degree) + eps) ** (1 / norm_degree)`.

    Args:
        anchors: Embeddings, usually of shape `(batch, features)`.
        positives: Embeddings that should lie near the anchors, of the same shape.
        negatives: Embeddings that should lie far from them, of the same shape.
        axis: The axis of the features.
        norm_degree: The order of the norm: 2 is Euclidean.
        margin: How much nearer a positive must be than its negative to cost nothing: one
            number, or one for each triplet.
        eps: Gives the distance a derivative at 0.
    """
    anchors = checks.floating("anchors", anchors, positives, negatives)
    features = checks.axes(axis, anchors)
    degree = validation.real(
        "norm_degree", norm_degree, "a finite number above 0", lambda x: 0 < x < math.inf
    )
    eps = validation.non_negative("eps", eps)
    xp = array_namespace(anchors)

    def distance_to(name: str, others: Any) -> LossesAndGradient:
        offsets = anchors - checks.targets(name, others, anchors, features)
        return _smoothed_norm(offsets, features, degree, eps)

    near, near_gradient = distance_to("positives", positives)
    far, far_gradient = distance_to("negatives", negatives)
    excess = xp.squeeze(near - far, axis=features)
    losses, slope = hinge(excess + checks.coefficient("margin", margin, excess, -math.inf))
    return losses, lambda: xp.reshape(slope, near.shape) * (near_gradient() - far_gradient())


def _smoothed_norm(
    x: Array, axes: tuple[int, ...], degree: Scalar, eps: Scalar
) -> LossesAndGradient:
    """Return `(sum(|x|**degree) + eps) ** (1 / degree)`, keeping the axes, and its gradient."""
    xp = array_namespace(x)
    # Powers of numbers no larger than 1 cannot overflow. Beside an `eps`, they may underflow.
    least = float(xp.finfo(x.dtype).smallest_normal) if is_known_zero(eps) else 1.0
    scale = untracked(xp.maximum(xp.max(xp.abs(x), axis=axes, keepdims=True), least))
    powers = _power(xp.abs(x) / scale, degree)
    total = xp.sum(powers, axis=axes, keepdims=True) + eps * xp.maximum(scale, 1.0) ** -degree
    norm = scale * _power(total, 1 / degree)
    return norm, lambda: xp.sign(x) * _power(xp.abs(x) / masked(norm, norm != 0, 1.0), degree - 1)


def _power(base: Array, exponent: Scalar) -> Array:
    """Return `base**exponent`, but 0 at a base of 0, where it or its slope may be infinite."""
    return masked(masked(base, base != 0, 1.0) ** exponent, base != 0)
