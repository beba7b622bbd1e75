"""Momentum, and stochastic gradient descent."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.transforms import base, combining, numerics, scaling
from optimcore.tree import Tree
from optimcore.tree.core import map_present


class TraceState(NamedTuple):
    """The decaying sum of the updates."""

    trace: Tree


class DampedTraceState(NamedTuple):
    """The decaying sum of the updates, and their number, since the first is not damped."""

    count: Scalar
    trace: Tree


class EmaState(NamedTuple):
    """The number of updates, and their moving average."""

    count: Scalar
    ema: Tree


@base.recorded
def trace(
    decay: float,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    dampening: float | None = None,
) -> base.GradientTransformation:
    """Keep a decaying sum of the updates: `m = decay * m + g`, and `u = m`.

    From Polyak, 1964, "Some methods of speeding up the convergence of iteration methods".
    Nesterov's form is that of Sutskever et al., 2013, "On the importance of initialization and
    momentum in deep learning".

    Args:
        decay: The share of the sum that a step keeps.
        nesterov: Whether to look ahead, with `u = g + decay * m`.
        accumulator_dtype: The dtype of the sum.
        dampening: If given, every `g` but the first enters the sum times `1 - dampening`, as in
            PyTorch.
    """
    decay = validation.non_negative("decay", decay, each=True)
    if dampening is not None:
        dampening = validation.fraction("dampening", dampening, each=True)

    def init(params: Tree) -> TraceState | DampedTraceState:
        zeros = numerics.init_moment(params, accumulator_dtype)
        return TraceState(zeros) if dampening is None else DampedTraceState(0, zeros)

    def accumulate(total: Tree, latest: Tree) -> Tree:
        return map_present(lambda g, m: numerics.times(decay, m) + g, latest, total)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        entering = updates
        if dampening is not None:
            weight = array_namespace(state.count).where(state.count == 0, 1.0, 1 - dampening)
            entering = tree.map(lambda g: numerics.times(weight, g), updates)
            state = state._replace(count=state.count + 1)
        total = accumulate(state.trace, entering)
        updates = accumulate(total, updates) if nesterov else total
        return updates, state._replace(trace=tree.cast_like(total, state.trace))

    return base.GradientTransformation(init, update)


@base.recorded
def ema(
    decay: float, debias: bool = True, accumulator_dtype: Any = None
) -> base.GradientTransformation:
    """Average the updates: `m = decay * m + (1 - decay) * g`, and `u = m / (1 - decay**t)`.

    The correction is that of Kingma and Ba, 2015, "Adam: a method for stochastic optimization".

    Args:
        decay: The share of the average that a step keeps.
        debias: Whether to correct for the start from zero. Otherwise `u = m`.
        accumulator_dtype: The dtype of the average.
    """
    decay = (validation.decay_rate if debias else validation.fraction)("decay", decay, each=True)

    def init(params: Tree) -> EmaState:
        return EmaState(0, numerics.init_moment(params, accumulator_dtype))

    def update(updates: Tree, state: EmaState, params: Tree = None) -> tuple[Tree, EmaState]:
        count = state.count + 1
        average = numerics.moving_average(state.ema, updates, decay)
        updates = numerics.bias_correction(average, decay, count) if debias else average
        return updates, EmaState(count, tree.cast_like(average, state.ema))

    return base.GradientTransformation(init, update)


def optional_momentum(
    momentum: float | None, nesterov: bool = False, accumulator_dtype: Any = None
) -> base.GradientTransformation:
    """Return the link of a chain that an optimizer's `momentum` argument asks for."""
    if momentum is None:
        return scaling.identity()
    return trace(
        validation.non_negative("momentum", momentum, each=True), nesterov, accumulator_dtype
    )


@base.recorded
def sgd(
    learning_rate: base.ScalarOrSchedule,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> base.GradientTransformationExtraArgs:
    """Stochastic gradient descent: `m = momentum * m + g`, and `u = -learning_rate * m`.

    From Robbins and Monro, 1951, "A stochastic approximation method". See `trace` for momentum.

    Args:
        learning_rate: A number or a schedule.
        momentum: The decay of `m`. With `None` there is no state, and `m = g`.
        nesterov: Whether to use Nesterov's momentum.
        accumulator_dtype: The dtype of `m`.
    """
    return combining.chain(
        optional_momentum(momentum, nesterov, accumulator_dtype),
        scaling.scale_by_learning_rate(learning_rate),
    )
