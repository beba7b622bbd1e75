"""The class rules for steps along signs."""

from optimcore.arrays import validation
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.class_rules.shared import orient, pair
from optimcore.transforms.combining import chain
from optimcore.transforms.lion import lion
from optimcore.transforms.rprop import (
    growing_factor,
    scale_by_rprop,
    shrinking_factor,
    step_size_limits,
)
from optimcore.transforms.scaling import scale


def rprop_rule(
    lr: float, etas: tuple[float, float], step_sizes: tuple[float, float], maximize: bool
) -> GradientTransformation:
    """The rule of `Rprop`."""
    eta_minus, eta_plus = pair("etas", etas)
    steps = scale_by_rprop(
        validation.non_negative("lr", lr),
        shrinking_factor("etas[0]", eta_minus),
        growing_factor("etas[1]", eta_plus),
        *step_size_limits(("step_sizes[0]", "step_sizes[1]"), *pair("step_sizes", step_sizes)),
        variant="pytorch",
    )
    return chain(orient(maximize), steps, scale(-1.0))


def lion_rule(lr: float, betas: tuple[float, float], weight_decay: float) -> GradientTransformation:
    """The rule of `Lion`."""
    b1, b2 = validation.decay_rates("betas", betas)
    return lion(validation.non_negative("lr", lr), b1, b2, weight_decay=weight_decay)
