"""What a user's subclass keeps beside the rule's state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optimcore.arrays.memory import HOST, place_of
from optimcore.arrays.namespace import Array, at_least_float32, dtype_name, is_array
from optimcore.arrays.wording import brief
from optimcore.optimizers.rule import is_real
from optimcore.optimizers.state import snapshot
from optimcore.optimizers.state.flat import own_copy

_CONSTANTS = {"zeros": 0, "ones": 1}


def initial_array(initializer: Any, shape: Any, dtype: Any, beside: Array = None) -> Array:
    """Return a new slot or weight, in the library of the array `beside`."""
    if isinstance(initializer, str):
        if initializer not in _CONSTANTS:
            raise ValueError(
                "initializer must be 'zeros', 'ones', a value or a function of shape and dtype, "
                f"not {brief(initializer)}"
            )
        initializer = _CONSTANTS[initializer]
    elif callable(initializer):
        initializer = initializer(shape=tuple(shape), dtype=dtype)
    if np.ndim(initializer) == 0:
        initializer = np.full(shape, HOST.copy(initializer))
    return (HOST if beside is None else place_of(beside)).copy(initializer, dtype)


def initial_slot(initializer: Any, shape: Any, array: Array) -> Array:
    """Return a slot for the variable that holds `array`. Like all state, it is never 16-bit."""
    shape = array.shape if shape is None else shape
    return initial_array(initializer, shape, at_least_float32(array).dtype, array)


def checked_values(weights: list[Array], values: Any, owner: str) -> list[Array]:
    """Return copies of `values` that can be written over `weights`."""
    if len(values) != len(weights):
        advice = "" if weights else "; slots are made for variables, so call build(var_list) first"
        raise ValueError(f"{owner} has {len(weights)} weights, but got {len(values)}{advice}")
    copies = []
    for position, (weight, given) in enumerate(zip(weights, values, strict=True)):
        value = given if is_array(given) else np.asarray(given)
        found, expected = snapshot.form_of(value), snapshot.form_of(weight)
        if found != expected:
            raise ValueError(
                f"weight {position} of {owner} has {expected}, but its new value has {found} and "
                f"dtype {dtype_name(value.dtype)}; pass the list that get_weights() gave"
            )
        copies.append(own_copy(value, like=weight))
    return copies


class SubclassState:
    """Slots, weights and hyperparameters. A checkpoint holds them as it does a scheduler's state.

    Attributes:
        weights: The slots and the other weights, in the order they were made.
        slots: The slots, by their variable's position and their name.
        hyper: The hyperparameters that the rule does not take.
    """

    def __init__(self) -> None:
        self.weights: list[Array] = []
        self.slots: dict[tuple[int, str], Array] = {}
        self.hyper: dict[str, Any] = {}

    def distinct(self) -> list[Array]:
        """Return each weight once, though code written for Keras appends its own again."""
        return list({id(weight): weight for weight in self.weights}.values())

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the weights, and the hyperparameters that are plain numbers."""
        numbers = {k: v for k, v in self.hyper.items() if is_real(v) and not is_array(v)}
        return {"weights": list(map(own_copy, self.distinct())), "hyper": numbers}

    def load_state_dict(self, saved: Any) -> None:
        """Take over what `state_dict` returned, or nothing if it does not fit."""
        parts = {"weights": list, "hyper": Mapping}
        if not isinstance(saved, Mapping) or not all(
            isinstance(saved.get(part), kind) for part, kind in parts.items()
        ):
            snapshot.refuse(["it lacks the subclass's own weights"])
        weights = self.distinct()
        values = checked_values(weights, saved["weights"], "the subclass")
        for weight, value in zip(weights, values, strict=True):
            weight[...] = value
        for name, value in saved["hyper"].items():
            if is_real(self.hyper.get(name)):
                self.hyper[name] = value
