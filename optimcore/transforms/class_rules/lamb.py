"""The class rule for LAMB."""

from optimcore.arrays import validation
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.trust_ratio import lamb


def lamb_rule(
    lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> GradientTransformation:
    """The rule of `LAMB`."""
    b1, b2 = validation.decay_rates("betas", betas)
    return lamb(validation.non_negative("lr", lr), b1, b2, eps, weight_decay=weight_decay)
