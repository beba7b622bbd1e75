"""The class rules for stochastic gradient descent, with momentum and with averaging."""

from optimcore.arrays import validation
from optimcore.transforms.asgd import averaged_sgd
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.class_rules.shared import descend, orient
from optimcore.transforms.combining import chain
from optimcore.transforms.momentum import ema, trace
from optimcore.transforms.scaling import identity, scale
from optimcore.transforms.weight_decay import add_decayed_weights


def sgd_rule(
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> GradientTransformation:
    """The rule of `SGD`."""
    momentum = validation.non_negative("momentum", momentum)
    dampening = validation.fraction("dampening", dampening)
    if nesterov and (momentum == 0 or dampening != 0):
        raise ValueError(
            "nesterov=True needs a momentum above 0 and a dampening of 0, "
            f"not momentum={momentum} and dampening={dampening}"
        )
    direction = identity()
    if momentum != 0:
        direction = trace(momentum, nesterov, dampening=dampening if dampening != 0 else None)
    return descend(direction, lr=lr, weight_decay=weight_decay, maximize=maximize)


def momentum_rule(lr: float, momentum: float) -> GradientTransformation:
    """The rule of `Momentum`."""
    average = ema(validation.decay_rate("momentum", momentum), debias=False)
    return chain(average, scale(-validation.non_negative("lr", lr)))


def asgd_rule(
    lr: float, lambd: float, alpha: float, t0: float, weight_decay: float, maximize: bool
) -> GradientTransformation:
    """The rule of `ASGD`."""
    decay = add_decayed_weights(validation.non_negative("weight_decay", weight_decay))
    return chain(orient(maximize), decay, averaged_sgd(lr, lambd, alpha, t0))
