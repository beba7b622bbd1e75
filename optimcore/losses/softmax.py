"""Cross-entropy between labels and the softmax of logits."""

import math

from optimcore.arrays.namespace import Array, Scalar, dtype_name
from optimcore.losses import checks, stable
from optimcore.losses.checks import Axis
from optimcore.losses.gradients import LossesAndGradient, definition_of, with_gradient
from optimcore.losses.namespace import namespace_of


def _mask(where: Array | None, logits: Array, over: tuple[int, ...]) -> Array | None:
    """Check a mask of logits or, if it has fewer axes than they have, of whole examples."""
    if where is None:
        return None
    where = checks.beside("where", where, logits)
    shape = checks.batch_shape(logits, over)
    if where.ndim < logits.ndim:
        lengths = [1] * (len(shape) - where.ndim) + list(where.shape)
        if len(lengths) > len(shape) or any(
            length not in (1, full) for length, full in zip(lengths, shape, strict=True)
        ):
            raise ValueError(
                f"where must have shape {tuple(logits.shape)} to mask logits, or {shape} to mask "
                f"examples, not {tuple(where.shape)}; reshape it"
            )
        for axis in sorted(over):
            lengths.insert(axis, 1)
        where = namespace_of(where).reshape(where, tuple(lengths))
    return checks.mask("where", where, logits)


def _prepared(
    logits: Array, labels: Array, axis: Axis, where: Array | None
) -> tuple[Array, Array, tuple[int, ...]]:
    """Return the log-probabilities, the labels with 0 where masked, and the axes of classes."""
    logits = checks.floating("logits", logits, labels, where)
    over = checks.axes(axis, logits)
    where = _mask(where, logits, over)
    labels = checks.beside("labels", labels, logits)
    # With as many examples as classes, these would pass for one vector that the batch shares.
    if "int" in dtype_name(labels.dtype) and labels.shape == checks.batch_shape(logits, over):
        raise ValueError(
            f"labels must have the shape of the logits, {tuple(logits.shape)}, but are integers of "
            f"shape {tuple(labels.shape)}; make them one-hot, or for class indices use "
            "softmax_cross_entropy_with_integer_labels"
        )
    labels = stable.masked(checks.targets("labels", labels, logits, over), where)
    checks.within("labels", labels, 0, math.inf)
    return stable.log_softmax(logits, over, where), labels, over


def cross_entropy(log_probs: Array, labels: Array, over: tuple[int, ...]) -> LossesAndGradient:
    """Return `-sum(labels * log_probs)`, and its gradient for the logits behind `log_probs`."""
    xp = namespace_of(log_probs)

    def gradient() -> Array:
        probs = xp.exp(log_probs)
        total = xp.sum(labels, axis=over, keepdims=True)
        return stable.balanced(probs * total - labels, probs, over)

    return xp.sum(stable.weighted(labels, -log_probs), axis=over), gradient


@with_gradient
def softmax_cross_entropy(
    logits: Array, labels: Array, axis: Axis = -1, where: Array | None = None
) -> Array:
    """Return `-sum(labels * log_softmax(logits))` for each example.

    A class whose label is 0 may have a logit of -inf.

    Args:
        logits: Unnormalized log-probabilities, with the classes along `axis`.
        labels: Probabilities of the same shape, such as one-hot ones, or one vector for all.
        axis: The axis or axes of the classes, or `None` for all.
        where: Which logits count or, without the axes of the classes, which examples.
    """
    return cross_entropy(*_prepared(logits, labels, axis, where))


@with_gradient
def safe_softmax_cross_entropy(logits: Array, labels: Array) -> Array:
    """Return `-sum(labels * log_softmax(logits))` over the last axis, taking `0 * -inf` as 0.

    It is `softmax_cross_entropy`, which is as safe, with no `axis` or `where`.
    """
    return definition_of(softmax_cross_entropy)(logits, labels)


@with_gradient
def softmax_cross_entropy_with_integer_labels(
    logits: Array, labels: Array, axis: int | tuple[int, ...] = -1, where: Array | None = None
) -> Array:
    """Return `logsumexp(logits) - logits[label]` for each example.

    Args:
        logits: Unnormalized log-probabilities, with the classes along `axis`.
        labels: Class indices, in the shape of `logits` without `axis`.
        axis: The axis of the classes. With several, a label counts through them in the order
            given, the last one fastest.
        where: Which logits count or, without the axes of the classes, which examples. An example
            with none has a loss of 0, and may have any label. So has one whose own class is masked.
    """
    logits = checks.floating("logits", logits, labels, where)
    over = checks.axes(axis, logits)
    where = _mask(where, logits, over)
    xp = namespace_of(logits)
    labels = checks.one_class_each(
        "labels", labels, logits, over, None if where is None else xp.any(where, axis=over)
    )

    classes = [logits.shape[axis] for axis in over]
    is_label = stable.one_hot(labels, math.prod(classes))
    if over != (labels.ndim,):
        is_label = xp.reshape(is_label, (*labels.shape, *classes))
        is_label = xp.moveaxis(is_label, tuple(range(labels.ndim, logits.ndim)), over)
    counted = None
    if where is not None:
        counted = xp.any(where, axis=over, keepdims=True)
        counted = counted & ~xp.any(is_label & ~where, axis=over, keepdims=True)
    _, shifted = stable.centred(logits, over, where)
    own = stable.masked(stable.at_label(shifted, is_label, over), counted)
    # The label's term is kept apart: when it is 1, it would round away the others.
    terms = stable.masked(xp.where(is_label, 0.0, xp.exp(shifted)), counted)
    others = xp.sum(terms, axis=over, keepdims=True)
    excess = xp.maximum(others + xp.expm1(own), 0.0)
    return stable.nan_unless(
        lambda: stable.masked(xp.any(is_label, axis=over, keepdims=True), counted, True),
        stable.squeezed(xp.log1p(excess) - own, over),
        lambda: xp.where(is_label, -others, terms) / (1 + excess),
    )


@with_gradient
def poly_loss_cross_entropy(
    logits: Array,
    labels: Array,
    *,
    epsilon: Scalar = 2.0,
    axis: Axis = -1,
    where: Array | None = None,
) -> Array:
    """Return the cross-entropy plus `epsilon * sum(labels * (1 - softmax(logits)))`.

    `epsilon` is a number, or one for each example. The other arguments are those of
    `softmax_cross_entropy`.
    """
    log_probs, labels, over = _prepared(logits, labels, axis, where)
    entropy, entropy_gradient = cross_entropy(log_probs, labels, over)
    epsilon = checks.coefficient("epsilon", epsilon, entropy, low=-math.inf)
    xp = namespace_of(log_probs)

    def gradient() -> Array:
        probs = xp.exp(log_probs)
        hit = xp.sum(labels * probs, axis=over, keepdims=True)
        slopes = stable.balanced(probs * (hit - labels), probs, over)
        return entropy_gradient() + xp.reshape(epsilon, hit.shape) * slopes

    return entropy - epsilon * xp.sum(labels * xp.expm1(log_probs), axis=over), gradient
