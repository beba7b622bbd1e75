"""Measurements of the updates, kept in the state. The updates pass unchanged."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from optimcore import tree
from optimcore.arrays.namespace import PYTHON_NUMBERS, at_least_float32
from optimcore.arrays.wording import brief
from optimcore.transforms import base, momentum, numerics
from optimcore.transforms.combining import chain, wrapped
from optimcore.tree import Tree
from optimcore.tree.creation import snapshot_of

Measure: TypeAlias = Callable[[Tree], Tree]


class SnapshotState(NamedTuple):
    """The last measurement, under its name."""

    measurement: dict[str, Any]


class MonitorState(NamedTuple):
    """The last measurements by name, and the states of the measures in their order."""

    measurements: dict[str, Any]
    measure_states: tuple[Any, ...]


@base.recorded
def snapshot(measure_name: str, measure: Measure) -> base.GradientTransformation:
    """Record `measure(g)` at this place in a chain, with `u = g`.

    Args:
        measure_name: The key in the state's `measurement`.
        measure: A pure function of the updates, such as `global_norm`. Until the first update, the
            state holds its value for the parameters.
    """
    measure = _widening(measure)

    def init(params: Tree) -> SnapshotState:
        return SnapshotState({measure_name: snapshot_of(measure(params))})

    def update(
        updates: Tree, state: SnapshotState, params: Tree = None
    ) -> tuple[Tree, SnapshotState]:
        return updates, SnapshotState({measure_name: snapshot_of(measure(updates))})

    return base.GradientTransformation(init, update)


@base.recorded
def monitor(
    measures: Mapping[str, base.GradientTransformation | Measure],
) -> base.GradientTransformationExtraArgs:
    """Record several measurements at this place in a chain, with `u = g`.

    They are zeros until the first update. A measure that needs keywords has no entry until then.

    Args:
        measures: By name, pure functions of the updates, or transformations whose result is the
            measurement, such as `measure_with_ema`.
    """
    if not isinstance(measures, Mapping):
        raise TypeError(f"measures must map names to measures, not {brief(measures)}")
    rules = {
        name: wrapped(f"measures[{name!r}]", _as_rule(measure) if callable(measure) else measure)
        for name, measure in measures.items()
    }

    def init(params: Tree) -> MonitorState:
        states = tuple(rule.init(params) for rule in rules.values())
        # Measure once here, so that the first state has the structure of all later ones.
        blanks = {}
        for (name, rule), state in zip(rules.items(), states, strict=True):
            with contextlib.suppress(TypeError, KeyError), np.errstate(all="ignore"):
                blanks[name] = tree.map(_blank, rule.update(params, state, params)[0])
        return MonitorState(blanks, states)

    def update(
        updates: Tree, state: MonitorState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, MonitorState]:
        measurements, states = {}, []
        for (name, rule), own in zip(rules.items(), state.measure_states, strict=True):
            measurements[name], own = rule.update(updates, own, params, **extra_args)
            states.append(own)
        return updates, MonitorState(snapshot_of(measurements), tuple(states))

    return base.GradientTransformationExtraArgs(init, update)


@base.recorded
def measure_with_ema(
    measure: Measure, decay: float, debias: bool = True, accumulator_dtype: Any = None
) -> base.GradientTransformationExtraArgs:
    """Smooth a measure for `monitor`: `m = decay * m + (1 - decay) * measure(g)`.

    Arguments not listed below are those of `ema`.

    Args:
        measure: A pure function of the updates.
    """
    average, measured = momentum.ema(decay, debias, accumulator_dtype), _widening(measure)

    def init(params: Tree) -> momentum.EmaState:
        return momentum.EmaState(0, numerics.init_zeros(measured(params), accumulator_dtype))

    return chain(_as_rule(measure), base.GradientTransformation(init, average.update))


def _widening(measure: Measure) -> Measure:
    """Let `measure` see float32 in place of 16 bits, in which its sums would overflow."""
    if not callable(measure):
        raise TypeError(f"measure must be a function of the updates, not {brief(measure)}")
    return lambda values: measure(tree.map(at_least_float32, values))


def _as_rule(measure: Measure) -> base.GradientTransformation:
    measure = _widening(measure)
    return base.without_state(lambda updates, params: measure(updates))


def _blank(value: Any) -> Any:
    return type(value)() if type(value) in PYTHON_NUMBERS else tree.zeros_like(value)
