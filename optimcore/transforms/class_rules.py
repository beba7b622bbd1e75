"""The chains that the optimizer classes run on each parameter, with PyTorch's names and numbers.

An option that has no state keeps its place in the chain when it is off, so that switching it during
a run leaves the structure of the state as it is.
"""

from optimcore import validation
from optimcore.transforms.adadelta import scale_by_adadelta
from optimcore.transforms.adagrad import scale_by_rss
from optimcore.transforms.adam import scale_by_adam
from optimcore.transforms.adamax import scale_by_adamax
from optimcore.transforms.amsgrad import scale_by_amsgrad
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.combining import chain
from optimcore.transforms.momentum import ema, trace
from optimcore.transforms.rmsprop import scale_by_rms, scale_by_stddev
from optimcore.transforms.scaling import count_steps, identity, scale, scale_by_count
from optimcore.transforms.weight_decay import add_decayed_weights


def descend(
    *direction: GradientTransformation,
    lr: float,
    weight_decay: float,
    maximize: bool,
    decoupled: bool = False,
) -> GradientTransformation:
    """Put what all of PyTorch's optimizers share around the links that make one's direction."""
    decay = add_decayed_weights(validation.non_negative("weight_decay", weight_decay))
    return chain(
        scale(-1.0) if maximize else identity(),
        identity() if decoupled else decay,
        *direction,
        decay if decoupled else identity(),
        scale(-validation.non_negative("lr", lr)),
    )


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


def adam_rule(
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    amsgrad: bool,
    maximize: bool,
    decoupled_weight_decay: bool,
) -> GradientTransformation:
    """The rule of `Adam` and `AdamW`."""
    b1, b2 = validation.decay_rates("betas", betas)
    return descend(
        scale_by_amsgrad(b1, b2, eps, correct_after_max=True)
        if amsgrad
        else scale_by_adam(b1, b2, eps),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
        decoupled=decoupled_weight_decay,
    )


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


def adadelta_rule(
    lr: float, rho: float, eps: float, weight_decay: float, maximize: bool
) -> GradientTransformation:
    """The rule of `Adadelta`."""
    direction = scale_by_adadelta(rho, eps)
    return descend(count_steps(), direction, lr=lr, weight_decay=weight_decay, maximize=maximize)
