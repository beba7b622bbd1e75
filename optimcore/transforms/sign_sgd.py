"""Steps of one size, along the sign of the gradient."""

from typing import Any

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import at_least_float32
from optimcore.transforms import base, combining, momentum, scaling
from optimcore.transforms.lion import sign


@base.recorded
def scale_by_sign() -> base.GradientTransformation:
    """Keep only each element's sign: `u = sign(g)`. Zero and NaN stay as they are.

    From Bernstein et al., 2018, "signSGD: compressed optimisation for non-convex problems".
    """
    return base.without_state(lambda g, p: tree.map(lambda x: sign(at_least_float32(x)), g))


@base.recorded
def sign_sgd(learning_rate: base.ScalarOrSchedule) -> base.GradientTransformationExtraArgs:
    """Descent along signs: `u = -learning_rate * sign(g)`.

    From Bernstein et al., 2018, "signSGD: compressed optimisation for non-convex problems". The
    rate may be a schedule.
    """
    return combining.chain(scale_by_sign(), scaling.scale_by_learning_rate(learning_rate))


@base.recorded
def signum(
    learning_rate: base.ScalarOrSchedule, beta: float = 0.9, accumulator_dtype: Any = None
) -> base.GradientTransformationExtraArgs:
    """Signum: `m = beta * m + (1 - beta) * g`, and `u = -learning_rate * sign(m)`.

    From Bernstein et al., 2018, "signSGD: compressed optimisation for non-convex problems".

    Args:
        learning_rate: A number or a schedule.
        beta: The decay of `m`.
        accumulator_dtype: The dtype of `m`.
    """
    average = momentum.ema(validation.fraction("beta", beta, each=True), False, accumulator_dtype)
    return combining.chain(average, scale_by_sign(), scaling.scale_by_learning_rate(learning_rate))
