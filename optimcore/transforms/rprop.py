"""Rprop: a step size for each element, which grows while its gradient keeps its sign."""

import math
from typing import Any, Literal, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, at_least_float32
from optimcore.arrays.wording import brief
from optimcore.transforms import base, combining, scaling
from optimcore.transforms.complex import require_real
from optimcore.transforms.lion import sign
from optimcore.transforms.numerics import init_real, init_zeros, times
from optimcore.tree import Tree


class ScaleByRpropState(NamedTuple):
    """Each element's step size, and its last update."""

    step_sizes: Tree
    prev_updates: Tree


class CountedRpropState(NamedTuple):
    """The number of updates, each element's step size, and the last gradient that it followed."""

    count: Scalar
    step_sizes: Tree
    prev_updates: Tree


def shrinking_factor(name: str, value: Any) -> Scalar:
    """Check the factor of a step size whose gradient has changed its sign."""
    return validation.real(name, value, "a number in (0, 1)", lambda x: 0 < x < 1)


def growing_factor(name: str, value: Any) -> Scalar:
    """Check the factor of a step size whose gradient has kept its sign."""
    return validation.real(name, value, "a finite number above 1", lambda x: 1 < x < math.inf)


def step_size_limits(names: tuple[str, str], smallest: Any, largest: Any) -> tuple[Scalar, Scalar]:
    """Check the range of the step sizes."""
    smallest = validation.non_negative(names[0], smallest)
    lowest = smallest if type(smallest) is float else 0.0
    expected = f"a number, at least {names[0]}"
    return smallest, validation.real(names[1], largest, expected, lambda x: x >= lowest)


@base.recorded
def scale_by_rprop(
    learning_rate: base.ScalarOrSchedule,
    eta_minus: float = 0.5,
    eta_plus: float = 1.2,
    min_step_size: float = 1e-6,
    max_step_size: float = 50.0,
    *,
    variant: Literal["optax", "pytorch"] = "optax",
) -> base.GradientTransformation:
    """Step by `u = size * sign(g)`, and adapt each size to the signs. It is for full batches.

    ```
    same sign as last time:  size = min(size * eta_plus, max_step_size)
    the other sign:          size = max(size * eta_minus, min_step_size), and u = 0
    after u = 0:             size stays
    ```

    From Riedmiller and Braun, 1993, "A direct adaptive method for faster backpropagation learning:
    the RPROP algorithm". The update is this step's, where optax returns the one before.

    Args:
        learning_rate: The first step size. Of a schedule, only the first value is used.
        eta_minus: The factor after a change of sign, below 1.
        eta_plus: The factor while the sign holds, above 1.
        min_step_size: The smallest step size.
        max_step_size: The largest.
        variant: With `"pytorch"`, the state holds a count and the last gradient rather than the
            last update, the rate is read at the first update, and the limits hold from then on.
    """
    eta_minus = shrinking_factor("eta_minus", eta_minus)
    eta_plus = growing_factor("eta_plus", eta_plus)
    smallest, largest = step_size_limits(
        ("min_step_size", "max_step_size"), min_step_size, max_step_size
    )
    if callable(learning_rate):
        # A warm-up starts at a rate of 0, and no factor can grow a step size of 0.
        first = validation.scheduled_rate(learning_rate, 0)
        start = array_namespace(first, smallest).maximum(first, smallest)
    else:
        start = validation.non_negative("learning_rate", learning_rate)
    if variant not in ("optax", "pytorch"):
        raise ValueError(f"variant must be 'optax' or 'pytorch', not {brief(variant)}")
    is_pytorch = variant == "pytorch"

    def init(params: Tree) -> ScaleByRpropState | CountedRpropState:
        require_real(params, "scale_by_rprop")
        slots = init_real(params, start), init_zeros(params)
        return CountedRpropState(0, *slots) if is_pytorch else ScaleByRpropState(*slots)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        xp = array_namespace(updates)

        def resized(size: Array, agreement: Array) -> Array:
            if is_pytorch:
                size = xp.where(state.count == 0, start, size)
            changed = xp.where(agreement > 0, times(eta_plus, size), times(eta_minus, size))
            changed = xp.where(agreement == 0, size, changed)
            limited = xp.minimum(xp.maximum(changed, smallest), largest)
            return limited if is_pytorch else xp.where(agreement == 0, size, limited)

        grads = tree.map(at_least_float32, updates)
        agreements = tree.map(lambda g, last: g * last, grads, state.prev_updates)
        sizes = tree.cast_like(tree.map(resized, state.step_sizes, agreements), state.step_sizes)
        followed = tree.map(lambda g, agreement: xp.where(agreement < 0, 0.0, g), grads, agreements)
        updates = tree.map(lambda size, g: size * sign(g), sizes, followed)
        last = tree.cast_like(followed if is_pytorch else updates, state.prev_updates)
        if is_pytorch:
            return updates, CountedRpropState(state.count + 1, sizes, last)
        return updates, ScaleByRpropState(sizes, last)

    return base.GradientTransformation(init, update)


@base.recorded
def rprop(
    learning_rate: base.ScalarOrSchedule,
    eta_minus: float = 0.5,
    eta_plus: float = 1.2,
    min_step_size: float = 1e-6,
    max_step_size: float = 50.0,
) -> base.GradientTransformationExtraArgs:
    """Rprop: `u = -scale_by_rprop(g)`. It is for full batches, whose signs are free of noise.

    From Riedmiller and Braun, 1993, "A direct adaptive method for faster backpropagation learning:
    the RPROP algorithm". The arguments are those of `scale_by_rprop`.
    """
    return combining.chain(
        scale_by_rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size),
        scaling.scale(-1.0),
    )
