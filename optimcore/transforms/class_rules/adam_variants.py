"""The class rules for Adam's close relatives."""

import math

from optimcore.arrays import validation
from optimcore.transforms.adam import scale_by_adam
from optimcore.transforms.adamax import scale_by_adamax
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.class_rules.shared import descend
from optimcore.transforms.radam import scale_by_radam


def nadam_rule(
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    momentum_decay: float,
    decoupled_weight_decay: bool,
    maximize: bool,
) -> GradientTransformation:
    """The rule of `NAdam`."""
    b1, b2 = validation.decay_rates("betas", betas)
    momentum_decay = validation.non_negative("momentum_decay", momentum_decay)
    return descend(
        scale_by_adam(b1, b2, eps, nesterov=True, momentum_decay=momentum_decay),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
        decoupled=decoupled_weight_decay,
    )


def adamax_rule(
    lr: float, betas: tuple[float, float], eps: float, weight_decay: float, maximize: bool
) -> GradientTransformation:
    """The rule of `Adamax`."""
    b1, b2 = validation.decay_rates("betas", betas)
    direction = scale_by_adamax(b1, b2, eps)
    return descend(direction, lr=lr, weight_decay=weight_decay, maximize=maximize)


def radam_rule(
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled_weight_decay: bool,
    maximize: bool,
) -> GradientTransformation:
    """The rule of `RAdam`."""
    b1, b2 = validation.decay_rates("betas", betas)
    above_five = math.nextafter(5.0, math.inf)
    return descend(
        scale_by_radam(b1, b2, eps, threshold=above_five, eps_before_correction=True),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
        decoupled=decoupled_weight_decay,
    )
