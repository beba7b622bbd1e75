"""Keep a slow copy of the parameters, such as a target network."""

from optimcore.arrays import validation
from optimcore.arrays.control import cond
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    astype,
    at_least_float32,
    dtype_name,
    is_16_bit,
    is_number,
)
from optimcore.tree.core import Tree, map_present
from optimcore.tree.creation import snapshot_of

# Ten times the machine epsilon. With smaller steps, an average can stall 5% short of its target.
_LEAST_STEP = {"float16": 10 * 2.0**-10, "bfloat16": 10 * 2.0**-7}


def incremental_update(new_tensors: Tree, old_tensors: Tree, step_size: Scalar) -> Tree:
    """Move a copy part of the way: `step_size * new + (1 - step_size) * old`.

    From Polyak and Juditsky, 1992, "Acceleration of stochastic approximation by averaging".

    Args:
        new_tensors: The latest values. A `None` among them gives `None`.
        old_tensors: The copy. For small steps it must have 32 bits or more.
        step_size: The weight of the latest values.
    """
    step_size = validation.real("step_size", step_size)

    def moved(new: Array, old: Array) -> Array:
        average = step_size * at_least_float32(new) + (1 - step_size) * at_least_float32(old)
        if not is_16_bit(old) or not (is_number(new) or new.dtype == old.dtype):
            return average
        name = dtype_name(old.dtype)
        if validation.is_known_to_fail((step_size == 0) | (abs(step_size) >= _LEAST_STEP[name])):
            raise ValueError(
                f"an average in {name} would round away steps of size {step_size}; keep it in "
                'float32, as tree.cast(old_tensors, "float32") gives it'
            )
        return astype(average, old.dtype)

    return map_present(moved, new_tensors, old_tensors)


def periodic_update(
    new_tensors: Tree, old_tensors: Tree, steps: Scalar, update_period: int
) -> Tree:
    """Return a copy of the new tree when `steps` is a multiple of `update_period`, or the old.

    From Mnih et al., 2015, "Human-level control through deep reinforcement learning".

    Args:
        new_tensors: The latest values.
        old_tensors: The copy.
        steps: The number of steps so far.
        update_period: The number of steps between renewals.
    """
    if is_number(update_period):
        validation.positive("update_period", update_period)
    return cond(steps % update_period == 0, lambda: snapshot_of(new_tensors), lambda: old_tensors)
