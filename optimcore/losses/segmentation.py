"""Dice losses: how little the predicted regions overlap the true ones."""

import math
from typing import Any

from optimcore.arrays import namespace
from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype
from optimcore.arrays.wording import brief
from optimcore.losses import checks
from optimcore.losses.gradients import definition_of, with_gradient
from optimcore.losses.stable import balanced, clamped, log_softmax, masked, sigmoid


@with_gradient
def dice_loss(
    predictions: Array,
    targets: Array,
    *,
    class_weights: Array | None = None,
    smooth: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    apply_softmax: bool = True,
    reduction: str = "mean",
    ignore_background: bool = False,
    axis: checks.Axis = None,
) -> Array:
    """Return `1 - (tp + smooth) / (tp + alpha * fp + beta * fn + smooth)`, reduced over classes.

    With probabilities `p` and targets `t`, `tp`, `fp` and `fn` are the sums over the pixels of
    `p * t`, `p * (1 - t)` and `(1 - p) * t`. Where the ratio is 0 / 0, the loss is 0.

    Args:
        predictions: Logits of shape `(batch, ..., classes)`. One class stands for a binary task.
        targets: Numbers in [0, 1], of the same shape. With one class, either array may omit the
            last axis.
        class_weights: A factor for each class's loss, of shape `(classes,)`.
        smooth: Keeps the ratio steady for a class with few pixels.
        alpha: The weight of false positives. Like `smooth` and `beta`, one number or one a class.
        beta: The weight of false negatives.
        apply_softmax: Whether to take the softmax of the predictions, or the sigmoid for one class.
            If false, they are probabilities already.
        reduction: `"mean"` or `"sum"` over the classes, or `"none"`.
        ignore_background: Whether to leave out class 0, if there are others.
        axis: The axes of the pixels. By default, all but the first and the last.
    """
    given = checks.floating("predictions", predictions, targets)
    channels, targets = _with_class_axis(given, targets)
    xp, classes = array_namespace(given), channels.shape[-1]
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {brief(reduction)}")
    pixels = _pixel_axes(axis, channels)
    first = 1 if ignore_background and classes > 1 else 0
    if channels.ndim - 1 in pixels and (class_weights is not None or first):
        raise ValueError(
            "axis must leave out the last axis, the classes, for class_weights or "
            f"ignore_background to apply, but is {axis!r}"
        )
    ratios = 1 if channels.ndim - 1 in pixels else classes
    weights = xp.ones(ratios, dtype=given.dtype, device=namespace.device_of(given))
    smooth = checks.coefficient("smooth", smooth, weights)
    alpha = checks.coefficient("alpha", alpha, weights)
    beta = checks.coefficient("beta", beta, weights)
    if not apply_softmax:
        # Rounding to bfloat16 moves a sum of probabilities by up to 2**-8.
        is_coarse = namespace.is_array(predictions) and namespace.is_16_bit(predictions)
        probs = clamped(_checked_probabilities(channels, 1e-2 if is_coarse else 1e-5), 0.0, 1.0)
        complements = 1 - probs
    elif classes == 1:
        probs, complements = sigmoid(channels), sigmoid(-channels)
    else:
        log_probs = log_softmax(channels)
        probs, complements = xp.exp(log_probs), -xp.expm1(log_probs)

    def over_pixels(x: Array) -> Array:
        return xp.sum(x, axis=pixels, keepdims=True) if pixels else x

    hits = over_pixels(probs * targets) + smooth
    misses = over_pixels(alpha * probs * (1 - targets) + beta * complements * targets)
    is_defined = hits + misses != 0
    total = masked(hits + misses, is_defined, 1.0)
    dice = misses / total

    if class_weights is not None:
        weights = astype(checks.beside("class_weights", class_weights, given), given.dtype)
        checks.exact_shape("class_weights", weights, (classes,), "one for each class")
    kept = tuple(length for index, length in enumerate(probs.shape) if index not in pixels)
    losses = xp.reshape(
        (weights * dice)[..., first:], (*kept[:-1], kept[-1] - first) if kept else ()
    )
    count = losses.shape[-1] if kept and reduction == "mean" else 1
    if kept and reduction != "none":
        losses = xp.sum(losses, axis=-1) / count

    def gradient() -> Array:
        counted = xp.arange(ratios, device=namespace.device_of(given)) >= first
        scale = masked(weights / total, is_defined & counted) / count
        slope_of_misses = alpha * (1 - targets) - beta * targets
        slope = scale * (hits / total * slope_of_misses - dice * targets)
        if apply_softmax and classes == 1:
            slope = slope * probs * complements
        elif apply_softmax:
            slope = balanced(probs * (slope - xp.sum(slope * probs, axis=-1, keepdims=True)), probs)
        return xp.reshape(slope, given.shape)

    return losses, gradient


@with_gradient
def binary_dice_loss(
    predictions: Array, targets: Array, *, smooth: Scalar = 1.0, apply_sigmoid: bool = True
) -> Array:
    """Return `1 - (sum(p * t) + smooth) / (sum(p + t) / 2 + smooth)` for each example.

    Args:
        predictions: Logits of shape `(batch, ...)` or `(batch, ..., 1)`.
        targets: `t`, numbers in [0, 1], of either of those shapes.
        smooth: Keeps the ratio steady for a small region.
        apply_sigmoid: Whether `p` is the sigmoid of the predictions, or the predictions themselves.
    """
    given = checks.floating("predictions", predictions, targets)
    channels, targets = _with_class_axis(given, targets)
    if channels.shape[-1] != 1:
        channels, targets = channels[..., None], targets[..., None]
    losses, gradient = definition_of(dice_loss)(
        channels, targets, smooth=smooth, apply_softmax=apply_sigmoid
    )
    return losses, lambda: array_namespace(given).reshape(gradient(), given.shape)


@with_gradient
def multiclass_generalized_dice_loss(
    predictions: Array,
    targets: Array,
    *,
    smooth: Scalar = 1.0,
    apply_softmax: bool = True,
    ignore_background: bool = False,
) -> Array:
    """Return the mean of `dice_loss` over examples and classes, with rare classes weighted up.

    A class with `n` pixels in the whole batch has weight `1 / (n**2 + 1e-7)`, scaled so that the
    weights average 1. A class that is absent from the batch thus takes nearly all the weight.
    The arguments are `dice_loss`'s, but `targets` must have the shape of `predictions`.
    """
    given = checks.floating("predictions", predictions, targets)
    _, targets = _with_class_axis(given, _like(given, checks.beside("targets", targets, given)))
    xp = array_namespace(given)
    pixels_of_class = xp.sum(xp.reshape(targets, (-1, targets.shape[-1])), axis=0)
    weights = 1 / (pixels_of_class**2 + 1e-7)
    losses, gradient = definition_of(dice_loss)(
        predictions,
        targets,
        class_weights=weights / xp.mean(weights),
        smooth=smooth,
        apply_softmax=apply_softmax,
        ignore_background=ignore_background,
    )
    count = max(math.prod(losses.shape), 1)
    return xp.sum(losses) / count, lambda: gradient() / count


def _like(predictions: Array, targets: Array) -> Array:
    meaning = "that of the predictions (class indices must be made one-hot)"
    return checks.exact_shape("targets", targets, predictions.shape, meaning)


def _with_class_axis(predictions: Array, value: Any) -> tuple[Array, Array]:
    """Return the predictions and the checked targets, either given the last axis it lacked."""
    targets = astype(checks.beside("targets", value, predictions), predictions.dtype)
    if tuple(targets.shape) == (*predictions.shape, 1):
        predictions = predictions[..., None]
    elif tuple(predictions.shape) == (*targets.shape, 1):
        targets = targets[..., None]
    if predictions.ndim == 0 or predictions.shape[-1] == 0:
        raise ValueError(
            "predictions must have shape (batch, ..., classes), with at least one class, not "
            f"{tuple(predictions.shape)}"
        )
    return predictions, checks.within("targets", _like(predictions, targets), 0, 1)


def _pixel_axes(axis: checks.Axis | list[int], predictions: Array) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(1, predictions.ndim - 1))
    if isinstance(axis, tuple | list):
        return checks.axes(tuple(axis), predictions) if axis else ()
    return checks.axes(axis, predictions)


def _checked_probabilities(predictions: Array, tolerance: float) -> Array:
    name = "predictions that are given no softmax or sigmoid"
    if predictions.shape[-1] > 1:
        sums = array_namespace(predictions).sum(predictions, axis=-1)
        checks.require(f"the sum over the classes of {name}", sums, abs(sums - 1) <= tolerance, "1")
    is_probability = (predictions >= -tolerance) & (predictions <= 1 + tolerance)
    return checks.require(name, predictions, is_probability, "probabilities, in [0, 1]")
