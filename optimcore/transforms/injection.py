"""Hyperparameters that live in the state, where they can be read, set and scheduled."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from optimcore.arrays import control, memory, validation
from optimcore.arrays.namespace import Scalar, astype, dtype_beside, dtype_name, is_array, is_number
from optimcore.arrays.randomness import Key
from optimcore.arrays.wording import brief
from optimcore.transforms import base
from optimcore.transforms.combining import wrapped
from optimcore.transforms.masking import MaskOrFn
from optimcore.transforms.numerics import float_dtype
from optimcore.transforms.recipes import Recorded, recorded, unrecorded
from optimcore.tree import Tree

# Counts, keys and masks are static arguments: they fix a rule's structure and cannot be traced.
_STATIC_ANNOTATIONS = (int, int | None, Key, MaskOrFn, MaskOrFn | None)


@runtime_checkable
class StatefulSchedule(Protocol):
    """A schedule with a state of its own, which may follow the keywords of `update`."""

    def init(self) -> Any:
        """Return the first state."""

    def update(self, state: Any, **extra_args: Any) -> Any:
        """Return the state for the next step."""

    def __call__(self, state: Any, **extra_args: Any) -> Scalar:
        """Return the value for this step. A rule's `init` calls this without keywords."""


class WrappedScheduleState(NamedTuple):
    """The number of updates so far."""

    count: Scalar


@recorded
class WrappedSchedule(Recorded):
    """Any pure Python function of the count as a `StatefulSchedule`, whose state is the count."""

    def __init__(self, schedule_fn: base.Schedule) -> None:
        self.schedule_fn = schedule_fn

    def init(self) -> WrappedScheduleState:
        """Return the first state."""
        return WrappedScheduleState(0)

    def update(self, state: WrappedScheduleState, **extra_args: Any) -> WrappedScheduleState:
        """Return the state for the next step."""
        return WrappedScheduleState(state.count + 1)

    def __call__(self, state: WrappedScheduleState, **extra_args: Any) -> Scalar:
        """Return the value for this step."""
        return control.call(self.schedule_fn, state.count)


class InjectHyperparamsState(NamedTuple):
    """The older form of `InjectStatefulHyperparamsState`, which no rule returns any more."""

    count: Scalar
    hyperparams: dict[str, Scalar]
    inner_state: Any


class InjectStatefulHyperparamsState(NamedTuple):
    """The state of a rule from `inject_hyperparams`.

    Attributes:
        count: The number of updates so far.
        hyperparams: The values of the last update. Set one that has no schedule to change it.
        hyperparams_states: The states of the schedules.
        inner_state: The inner rule's state.
    """

    count: Scalar
    hyperparams: dict[str, Scalar]
    hyperparams_states: dict[str, Any]
    inner_state: Any


@recorded
def inject_hyperparams(
    inner_factory: Callable[..., Any],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., base.GradientTransformationExtraArgs]:
    """Return a twin of `inner_factory` that keeps its numeric arguments in the rule's state.

    Any of them may then be a schedule or a `StatefulSchedule`, and `state.hyperparams` can be read
    and set between updates. `Optimizer` does the same by itself; it takes the twin's result
    but not the twin, because after `init` only the state's values count.

    Args:
        inner_factory: A function that returns a transformation, such as `adamw`. It is called again
            at each update.
        static_args: Arguments to pass on as they are. Booleans, dtypes, and arguments declared as
            `int`, as keys or as masks always are.
        hyperparam_dtype: A dtype to round the values to. They stay Python floats.
    """
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    if not callable(inner_factory):
        raise TypeError(
            "inner_factory must be a function that returns a transformation, "
            f"as in inject_hyperparams(adam)(0.1), not {brief(inner_factory)}"
        )
    signature = inspect.signature(inner_factory)
    declared = {name: argument.annotation for name, argument in signature.parameters.items()}
    if unknown := static - set(declared):
        raise ValueError(f"static_args must be among {list(declared)}, not {sorted(unknown)}")
    static |= {name for name in declared if declared[name] in _STATIC_ANNOTATIONS}

    @base.marked(keeps_hyperparameters=True)
    @functools.wraps(inner_factory)
    def factory(*args: Any, **kwargs: Any) -> base.GradientTransformationExtraArgs:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        constants, schedules = {}, {}
        for name, value in bound.arguments.items():
            if name in static or isinstance(value, bool | np.bool_ | type):
                continue
            if callable(value):
                schedules[name] = _as_stateful(name, value)
            elif isinstance(value, numbers.Integral):
                constants[name] = float(value) if "float" in str(declared[name]) else int(value)
            elif isinstance(value, numbers.Real):
                constants[name] = float(value)
            elif is_number(value) or is_array(value):
                constants[name] = value

        @unrecorded
        def build(values: dict[str, Scalar]) -> base.GradientTransformationExtraArgs:
            if strangers := set(values) - {*constants, *schedules}:
                raise ValueError(
                    f"hyperparams may hold {[*constants, *schedules]}, not {sorted(strangers)}"
                )
            given = signature.bind_partial()
            given.arguments.update({**bound.arguments, **values})
            return wrapped("what inner_factory returns", inner_factory(*given.args, **given.kwargs))

        return _injected(
            build, constants, schedules, float_dtype("hyperparam_dtype", hyperparam_dtype)
        )

    return factory


inject_stateful_hyperparams = inject_hyperparams


def _as_stateful(name: str, schedule: Any) -> StatefulSchedule:
    if isinstance(schedule, StatefulSchedule):
        return schedule
    if name in ("lr", "learning_rate"):
        return WrappedSchedule(functools.partial(validation.scheduled_rate, schedule))
    return WrappedSchedule(schedule)


def _injected(
    build: Callable[[dict[str, Scalar]], base.GradientTransformationExtraArgs],
    constants: dict[str, Scalar],
    schedules: dict[str, StatefulSchedule],
    dtype: Any,
) -> base.GradientTransformationExtraArgs:
    def current(
        stored: dict[str, Scalar], states: dict[str, Any], extra_args: dict[str, Any]
    ) -> dict[str, Scalar]:
        values = stored | {name: f(states[name], **extra_args) for name, f in schedules.items()}
        return values if dtype is None else {name: _rounded(x, dtype) for name, x in values.items()}

    def init(params: Tree) -> InjectStatefulHyperparamsState:
        states = {name: schedule.init() for name, schedule in schedules.items()}
        values = current(constants, states, {})
        return InjectStatefulHyperparamsState(0, values, states, build(values).init(params))

    def update(
        updates: Tree, state: InjectStatefulHyperparamsState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, InjectStatefulHyperparamsState]:
        states = state.hyperparams_states
        values = current(state.hyperparams, states, extra_args)
        updates, inner_state = build(values).update(
            updates, state.inner_state, params, **extra_args
        )
        states = {name: f.update(states[name], **extra_args) for name, f in schedules.items()}
        return updates, InjectStatefulHyperparamsState(state.count + 1, values, states, inner_state)

    return base.GradientTransformationExtraArgs(init, update)


def _rounded(value: Scalar, dtype: Any) -> Scalar:
    if "float" not in dtype_name(getattr(value, "dtype", type(value))):
        return value
    if is_number(value):
        return control.call(_rounded_number, value, dtype_name(dtype))
    return astype(value, dtype_beside(value, dtype))


def _rounded_number(value: float, name: str) -> float:
    return float(memory.numpy_dtype(name).type(value))
