"""The class rule for Adan."""

from optimcore.arrays import validation
from optimcore.transforms.adan import scale_by_adan
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.class_rules.shared import descend


def adan_rule(
    lr: float, betas: tuple[float, float, float], eps: float, weight_decay: float, no_prox: bool
) -> GradientTransformation:
    """The rule of `Adan`."""
    b1, b2, b3 = validation.decay_rates("betas", betas, 3)
    lr = validation.non_negative("lr", lr)
    weight_decay = validation.non_negative("weight_decay", weight_decay)
    # (p - lr * u) / (1 + lr * weight_decay) is a step with decoupled decay, at a lower rate.
    rate = lr if no_prox else lr / (1 + lr * weight_decay)
    direction = scale_by_adan(b1, b2, b3, eps, change_weight=b2)
    return descend(direction, lr=rate, weight_decay=weight_decay, maximize=False, decoupled=True)
