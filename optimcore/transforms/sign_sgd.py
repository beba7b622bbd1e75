"""Steps of one size, along the sign of the gradient."""

from typing import Any

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import at_least_float32
from optimcore.transforms.base import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    ScalarOrSchedule,
    without_state,
)
from optimcore.transforms.combining import chain
from optimcore.transforms.lion import sign
from optimcore.transforms.momentum import ema
from optimcore.transforms.recipes import recorded
from optimcore.transforms.scaling import scale_by_learning_rate


@recorded
def scale_by_sign() -> GradientTransformation:
    """Keep only each element's sign: `u = sign(g)`. Zero and NaN stay as they are.

    From Bernstein et al., 2018, "signSGD: compressed optimisation for non-convex problems".
    """
    return without_state(lambda g, p: tree.map(lambda x: sign(at_least_float32(x)), g))


@recorded
def sign_sgd(learning_rate: ScalarOrSchedule) -> GradientTransformationExtraArgs:
    """Descent along signs: `u = -learning_rate * sign(g)`.

    From Bernstein et al., 2018, "signSGD: compressed optimisation for non-convex problems". The
    rate may be a schedule.
    """
    return chain(scale_by_sign(), scale_by_learning_rate(learning_rate))


@recorded
def signum(
    learning_rate: ScalarOrSchedule, beta: float = 0.9, accumulator_dtype: Any = None
) -> GradientTransformationExtraArgs:
    """Signum: `m = beta * m + (1 - beta) * g`, and `u = -learning_rate * sign(m)`.

    From Bernstein et al., 2018, "signSGD: compressed optimisation for non-convex problems".

    Args:
        learning_rate: A number or a schedule.
        beta: The decay of `m`.
        accumulator_dtype: The dtype of `m`.
    """
    average = ema(validation.fraction("beta", beta), False, accumulator_dtype)
    return chain(average, scale_by_sign(), scale_by_learning_rate(learning_rate))
