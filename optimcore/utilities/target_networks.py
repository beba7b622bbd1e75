"""Keep a slow copy of the parameters, such as a target network."""

from optimcore.arrays import validation
from optimcore.arrays.control import cond
from optimcore.arrays.namespace import Scalar, is_number
from optimcore.tree.core import Tree, map_present
from optimcore.tree.creation import snapshot_of


def incremental_update(new_tensors: Tree, old_tensors: Tree, step_size: Scalar) -> Tree:
    """Move a copy part of the way: `step_size * new + (1 - step_size) * old`.

    From Polyak and Juditsky, 1992, "Acceleration of stochastic approximation by averaging".

    Args:
        new_tensors: The latest values. A `None` among them gives `None`.
        old_tensors: The copy.
        step_size: The weight of the latest values.
    """
    step_size = validation.real("step_size", step_size)
    return map_present(
        lambda new, old: step_size * new + (1 - step_size) * old, new_tensors, old_tensors
    )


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
