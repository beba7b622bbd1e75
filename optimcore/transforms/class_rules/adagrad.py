"""The class rules for Adagrad, and its descendants that forget old gradients."""

from optimcore.arrays import validation
from optimcore.transforms.adadelta import scale_by_adadelta
from optimcore.transforms.adagrad import scale_by_rss
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.class_rules.shared import descend
from optimcore.transforms.momentum import trace
from optimcore.transforms.rmsprop import scale_by_rms, scale_by_stddev
from optimcore.transforms.scaling import count_steps, identity, scale_by_count


def adagrad_rule(
    lr: float,
    lr_decay: float,
    weight_decay: float,
    initial_accumulator_value: float,
    eps: float,
    maximize: bool,
) -> GradientTransformation:
    """The rule of `Adagrad`."""
    lr_decay = validation.non_negative("lr_decay", lr_decay)
    return descend(
        scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt=False),
        scale_by_count(lambda count: 1 / (1 + count * lr_decay)),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
    )


def rmsprop_rule(
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float,
    momentum: float,
    centered: bool,
    maximize: bool,
) -> GradientTransformation:
    """The rule of `RMSprop`."""
    momentum = validation.non_negative("momentum", momentum)
    normalize = scale_by_stddev if centered else scale_by_rms
    return descend(
        count_steps(),
        normalize(validation.fraction("alpha", alpha), eps, eps_in_sqrt=False),
        trace(momentum) if momentum != 0 else identity(),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
    )


def adadelta_rule(
    lr: float, rho: float, eps: float, weight_decay: float, maximize: bool
) -> GradientTransformation:
    """The rule of `Adadelta`."""
    direction = scale_by_adadelta(rho, eps)
    return descend(count_steps(), direction, lr=lr, weight_decay=weight_decay, maximize=maximize)
