"""What an optimizer says of itself: `step_info`, `explain` and `repr`."""

import math
import reprlib
from typing import Any, NamedTuple

import numpy as np

from optimcore.arrays.memory import numpy_dtype
from optimcore.arrays.namespace import dtype_name
from optimcore.fusion import report
from optimcore.optimizers.step.stepper import Stepper


class StepInfo(NamedTuple):
    """How an optimizer's next step will run, and how its steps have run so far.

    Attributes:
        fused: Whether the step runs as kernels.
        reason: If it does not, why.
        passes: Its sweeps over memory. This and the next three leave out `check_finite`, and are
            0 for an eager step.
        bytes_per_element: What they move for each element of the parameters, calls left out.
        library_calls: How often it calls each library function between the passes.
        guards: The branches that its plan has taken.
        traces: The plans traced so far.
        slow_steps: The steps so far that left the fast path: Python validated or copied their
            arrays, or ran them eagerly. The first step is always one.
        state_bytes: The size of the state's arrays in this process.
    """

    fused: bool
    reason: str | None
    passes: int
    bytes_per_element: float
    library_calls: dict[str, int]
    guards: int
    traces: int
    slow_steps: int
    state_bytes: int


def step_info(stepper: Stepper) -> StepInfo:
    """Return the figures."""
    compiled, arrays = stepper.next_plan(), stepper.state.arrays
    size = sum(math.prod(x.shape) * numpy_dtype(dtype_name(x.dtype)).itemsize for x in arrays)
    so_far = stepper.cache.traces, stepper.slow_steps, size
    if isinstance(compiled, str):
        return StepInfo(False, compiled, 0, 0.0, {}, 0, *so_far)
    cost = report.cost(compiled.plan, _elements_updated(stepper))
    traffic = round(cost.bytes_per_element, 1)
    return StepInfo(True, None, len(cost.passes), traffic, cost.calls, cost.guards, *so_far)


def explain(stepper: Stepper, source: bool) -> str:
    """Return the same in words."""
    if isinstance(compiled := stepper.next_plan(), str):
        text = f"{'not traced yet' if stepper.options.shard else 'eager'}, because {compiled}"
    else:
        text = report.describe(compiled, _elements_updated(stepper), source)
    first, *rest = text.split("\n")
    return "\n".join([f"{stepper.hyperparameters.rule.name}: {first}", *stepper.remarks(), *rest])


def _elements_updated(stepper: Stepper) -> int:
    state = stepper.state
    specs = state.trained_specs if any(state.trained_specs) else state.specs
    held = state.parts.values() or filter(None, specs)
    return sum(math.prod(x.shape) for x in held)


def summary(class_name: str, stepper: Stepper) -> str:
    """Give the rule, the size, the hyperparameters, the options in use and the count."""
    parameters, hyperparameters = stepper.parameters, stepper.hyperparameters
    elements = sum(math.prod(np.shape(x)) for x in parameters.data() if x is not None)
    parts = [] if hyperparameters.rule.name == class_name else [hyperparameters.rule.name]
    parts.append(f"{len(parameters.names)} tensors, {elements:,} elements")
    groups = [
        ", ".join(f"{key}={_brief(value)}" for key, value in {**labels, **given}.items())
        for given, labels in zip(hyperparameters.given, hyperparameters.labels, strict=True)
    ]
    parts += groups if len(groups) == 1 else [f"group {i}: ({g})" for i, g in enumerate(groups)]
    parts += [f"{name}={value!r}" for name, value in stepper.options.changed().items()]
    if keys := hyperparameters.overrides.keys:
        parts.append(f"{len(keys)} override{'s' * (len(keys) > 1)}")
    return f"{class_name}({', '.join(filter(None, parts))}, steps={stepper.steps})"


def _brief(value: Any) -> str:
    if callable(value):
        return f"<{getattr(value, '__qualname__', type(value).__name__).partition('.<')[0]}>"
    return reprlib.repr(value)
