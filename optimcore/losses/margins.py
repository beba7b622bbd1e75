"""Losses that are exactly 0 once the right answer leads: hinge, perceptron and sparsemax."""

from collections.abc import Callable

from optimcore.arrays.namespace import Array
from optimcore.losses import checks, stable
from optimcore.losses.gradients import LossesAndGradient, with_gradient
from optimcore.losses.namespace import namespace_of
from optimcore.projections.simplex import onto_simplex


def _binary_margin(outputs: Array, targets: Array, margin: float) -> LossesAndGradient:
    expected = "-1 or 1 (for labels of 0 and 1, pass 2 * labels - 1)"
    checks.require("targets", targets, abs(targets) == 1, expected)
    losses, slopes = stable.hinge(margin - outputs * targets)
    return losses, lambda: -slopes * targets


@with_gradient
def hinge_loss(predictor_outputs: Array, targets: Array) -> Array:
    """Return `max(0, 1 - predictor_outputs * targets)`, element by element.

    Args:
        predictor_outputs: Scores, of any shape.
        targets: -1 or 1 for each score, or ones that the examples share.
    """
    outputs = checks.floating("predictor_outputs", predictor_outputs, targets)
    return _binary_margin(outputs, checks.targets("targets", targets, outputs), 1.0)


@with_gradient
def perceptron_loss(predictor_outputs: Array, targets: Array) -> Array:
    """Return `max(0, -predictor_outputs * targets)`, element by element.

    Args:
        predictor_outputs: Scores, of any shape.
        targets: -1 or 1 for each score.
    """
    outputs = checks.floating("predictor_outputs", predictor_outputs, targets)
    return _binary_margin(outputs, checks.exact_targets("targets", targets, outputs), 0.0)


@with_gradient
def sparsemax_loss(logits: Array, labels: Array) -> Array:
    """Return 0 for `z <= -1`, `z` for `z >= 1`, and `(z + 1)**2 / 4` between.

    Here `z` is the logit where the label is 0, and its negative where the label is 1.

    Args:
        logits: Scores, of any shape.
        labels: 0 or 1, or a boolean, for each logit, or ones that the examples share.
    """
    logits = checks.floating("logits", logits, labels)
    labels = checks.targets("labels", labels, logits)
    checks.binary("labels", labels)
    xp = namespace_of(logits)
    signs = 1 - 2 * labels
    wrongness = signs * logits
    slopes = (xp.minimum(xp.maximum(wrongness, -1.0), 1.0) + 1) / 2
    return slopes * slopes + xp.maximum(wrongness - 1, 0.0), lambda: signs * slopes


def _prepared(scores: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Return the scores less their maximum, the one-hot labels, and each label's own score."""
    scores = checks.floating("scores", scores, labels)
    labels = checks.one_class_each("labels", labels, scores, checks.axes(-1, scores))
    is_label = stable.one_hot(labels, scores.shape[-1])
    # Large scores cancel first, so that they do not round away the margin.
    _, scores = stable.centred(scores, -1)
    one_hot = namespace_of(scores).astype(is_label, scores.dtype)
    return scores, one_hot, stable.at_label(scores, is_label)


def _if_labelled(one_hot: Array, losses: Array, gradient: Callable[[], Array]) -> LossesAndGradient:
    xp = namespace_of(one_hot)
    return stable.nan_unless(lambda: xp.any(one_hot != 0, axis=-1, keepdims=True), losses, gradient)


def _multiclass_margin(scores: Array, labels: Array, margin: float) -> LossesAndGradient:
    scores, one_hot, label_score = _prepared(scores, labels)
    xp = namespace_of(scores)
    rivals = scores + margin * (1 - one_hot)
    best = xp.max(rivals, axis=-1, keepdims=True)

    def gradient() -> Array:
        # Classes that tie share the slope equally, as in JAX.
        ties = xp.astype(rivals == best, scores.dtype)
        return ties / xp.sum(ties, axis=-1, keepdims=True) - one_hot

    return _if_labelled(one_hot, stable.squeezed(best - label_score, -1), gradient)


@with_gradient
def multiclass_hinge_loss(scores: Array, labels: Array) -> Array:
    """Return `max(scores + 1 - one_hot(label)) - scores[label]` for each example.

    Args:
        scores: An array with the classes along its last axis.
        labels: Class indices, in the shape of `scores` without that axis.
    """
    return _multiclass_margin(scores, labels, 1.0)


@with_gradient
def multiclass_perceptron_loss(scores: Array, labels: Array) -> Array:
    """Return `max(scores) - scores[label]` for each example.

    The arguments are `multiclass_hinge_loss`'s.
    """
    return _multiclass_margin(scores, labels, 0.0)


@with_gradient
def multiclass_sparsemax_loss(scores: Array, labels: Array) -> Array:
    """Return `dot(p, scores) - scores[label] + (1 - dot(p, p)) / 2` for each example.

    Here `p` is the point of the probability simplex that is nearest to the scores.
    The arguments are `multiclass_hinge_loss`'s.
    """
    scores, one_hot, label_score = _prepared(scores, labels)
    xp = namespace_of(scores)
    # Only the support is taken, so that autodiff stays on one side of a score at the threshold.
    support = onto_simplex(scores) != 0
    size = xp.sum(xp.astype(support, scores.dtype), axis=-1, keepdims=True)
    threshold = (xp.sum(stable.masked(scores, support), axis=-1, keepdims=True) - 1) / size
    errors = stable.masked(scores - threshold, support) - one_hot
    # The same loss as a sum of terms that are not negative, so that a small one keeps its digits.
    shortfall = stable.masked(threshold - label_score, ~support & (one_hot != 0))
    return _if_labelled(one_hot, xp.sum(errors * errors / 2 + shortfall, axis=-1), lambda: errors)
