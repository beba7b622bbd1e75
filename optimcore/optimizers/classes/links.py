"""The links and checks that the rules of several classes have in common.

An option without state keeps its place in the chain when it is off, so that switching it during a
run leaves the structure of the state as it is.
"""

from typing import Any

from optimcore.arrays import validation
from optimcore.arrays.wording import brief
from optimcore.transforms.base import GradientTransformation
from optimcore.transforms.combining import chain
from optimcore.transforms.scaling import identity, scale
from optimcore.transforms.weight_decay import add_decayed_weights


def descend(
    *direction: GradientTransformation,
    lr: float,
    weight_decay: float,
    maximize: bool = False,
    decoupled: bool = False,
    cautious: bool = False,
) -> GradientTransformation:
    """Chain `direction` with PyTorch's `maximize`, weight decay and learning rate."""
    weight_decay = validation.non_negative("weight_decay", weight_decay, each=True)
    decay = add_decayed_weights(weight_decay, cautious=cautious)
    return chain(
        orient(maximize),
        identity() if decoupled else decay,
        *direction,
        decay if decoupled else identity(),
        scale(-validation.non_negative("lr", lr, each=True)),
    )


def orient(maximize: bool) -> GradientTransformation:
    """Return the link that negates the gradient if `maximize` is set."""
    return scale(-1.0) if maximize else identity()


def pair(name: str, value: Any) -> tuple[Any, Any]:
    """Check that an argument has two items, and return them."""
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must be a tuple of 2 numbers, not {brief(value)}")
    if len(value) != 2:
        raise ValueError(f"{name} must be a tuple of 2 numbers, not {brief(value)}")
    return value[0], value[1]
