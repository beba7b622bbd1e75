"""The class rule for Adam, with coupled and with decoupled weight decay."""

from optimcore.arrays import validation
from optimcore.transforms.adam import scale_by_adam
from optimcore.transforms.amsgrad import scale_by_amsgrad
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.class_rules.shared import descend


def adam_rule(
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    amsgrad: bool,
    maximize: bool,
    decoupled_weight_decay: bool,
    cautious_weight_decay: bool,
) -> GradientTransformation:
    """The rule of `Adam` and `AdamW`."""
    b1, b2 = validation.decay_rates("betas", betas)
    if cautious_weight_decay and not decoupled_weight_decay:
        raise ValueError(
            "cautious_weight_decay=True needs decoupled_weight_decay=True, or the class AdamW"
        )
    return descend(
        scale_by_amsgrad(b1, b2, eps, correct_after_max=True)
        if amsgrad
        else scale_by_adam(b1, b2, eps),
        lr=lr,
        weight_decay=weight_decay,
        maximize=maximize,
        decoupled=decoupled_weight_decay,
        cautious=cautious_weight_decay,
    )
