"""An optimizer in one line, for its `repr`."""

import math
import reprlib
from typing import Any

import numpy as np

from optimcore.optimizers.step.stepper import Stepper


def summary(class_name: str, stepper: Stepper) -> str:
    """Give the rule, the size, the hyperparameters, the options in use and the count."""
    parameters, hyperparameters = stepper.parameters, stepper.hyperparameters
    elements = sum(math.prod(np.shape(x)) for x in parameters.data() if x is not None)
    parts = [] if hyperparameters.rule.name == class_name else [hyperparameters.rule.name]
    parts.append(f"{len(parameters.names)} tensors, {elements:,} elements")
    groups = [
        ", ".join(f"{key}={_brief(value)}" for key, value in {**notes, **given}.items())
        for given, notes in zip(hyperparameters.given, hyperparameters.notes, strict=True)
    ]
    parts += groups if len(groups) == 1 else [f"group {i}: ({g})" for i, g in enumerate(groups)]
    parts += [f"{name}={value!r}" for name, value in stepper.options.changed().items()]
    return f"{class_name}({', '.join(filter(None, parts))}, steps={stepper.steps})"


def _brief(value: Any) -> str:
    if callable(value):
        return f"<{getattr(value, '__qualname__', type(value).__name__).partition('.<')[0]}>"
    return reprlib.repr(value)
