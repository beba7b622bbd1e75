"""Polyak's step size, which needs the loss and a bound on its minimum."""

import sys
from typing import Any

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    array_namespace,
    astype,
    at_least_float32,
    is_complex,
    is_number,
    widest_float,
)
from optimcore.arrays.wording import brief
from optimcore.transforms import base, line, momentum, numerics
from optimcore.transforms.combining import chain
from optimcore.tree import Tree


def _widened(g: Array) -> Array:
    """Return `g` in a dtype that holds its square, where the library has one."""
    return g if is_number(g) or is_complex(g) else astype(g, widest_float(g))


@base.recorded
def scale_by_polyak(
    f_min: float = 0.0, max_learning_rate: float = 1.0, eps: float = 0.0, variant: str = "sps"
) -> base.GradientTransformationExtraArgs:
    """Take the step at which the loss, were it linear, would reach `f_min`.

    ```
    u = min((value - f_min) / (|g|**2 + eps), max_learning_rate) * g
    ```

    `update` takes the loss as the keyword `value`. From Loizou et al., 2021, "Stochastic Polyak
    step-size for SGD".

    Args:
        f_min: A lower bound on the loss.
        max_learning_rate: The largest factor.
        eps: Added to the denominator.
        variant: `"sps"`, or `"sps+"` to stand still, rather than turn round, below `f_min`
            (Garrigos et al., 2023).
    """
    f_min = validation.real("f_min", f_min)
    max_learning_rate = validation.positive("max_learning_rate", max_learning_rate)
    eps = validation.non_negative("eps", eps)
    if variant not in ("sps", "sps+"):
        raise ValueError(f"variant must be 'sps' or 'sps+', not {brief(variant)}")

    def update(
        updates: Tree,
        state: base.EmptyState,
        params: Tree = None,
        *,
        value: Scalar = None,
        **extra_args: Any,
    ) -> tuple[Tree, base.EmptyState]:
        line.require_keywords("scale_by_polyak", value=value)
        xp = array_namespace(updates)
        wide = tree.map(_widened, updates)
        square = numerics.dot(wide, wide) + eps
        gap = astype(at_least_float32(value) - f_min, getattr(square, "dtype", None))
        if variant == "sps+":
            gap = xp.maximum(gap, 0.0)
        is_flat = square <= sys.float_info.epsilon
        step = xp.minimum(gap / xp.where(is_flat, 1.0, square), max_learning_rate)
        return numerics.scaled(xp.where(is_flat, 0.0, step), updates), state

    return base.GradientTransformationExtraArgs(base.init_empty_state, update)


@base.recorded
def polyak_sgd(
    max_learning_rate: float = 1.0,
    scaling: base.ScalarOrSchedule = 1.0,
    f_min: float = 0.0,
    eps: float = 0.0,
    variant: str = "sps",
) -> base.GradientTransformationExtraArgs:
    """SGD with Polyak's step size: `u = scale_by_polyak(-scaling * g)`.

    `update` takes the loss as the keyword `value`. From Loizou et al., 2021, "Stochastic Polyak
    step-size for SGD". Arguments not listed below are those of `scale_by_polyak`.

    Args:
        scaling: A number or a schedule that multiplies the gradient, before its norm is taken.
    """
    if not callable(scaling):
        scaling = validation.non_negative("scaling", scaling)
    return chain(momentum.sgd(scaling), scale_by_polyak(f_min, max_learning_rate, eps, variant))
