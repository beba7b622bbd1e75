"""Transformations that run at some steps and rest at others."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from optimcore import tree
from optimcore.arrays import control, validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.arrays.wording import brief
from optimcore.transforms import base, combining, numerics
from optimcore.tree import Tree
from optimcore.tree.reductions import all_true


class ConditionFn(Protocol):
    """Decides whether a transformation runs at a step."""

    def __call__(self, step: Scalar, /, **extra_args: Any) -> Scalar:
        """Return a boolean for `step`, which counts from 0, and for any forwarded keywords."""


class ConditionallyTransformState(NamedTuple):
    """The inner state, and the number of calls, whether the inner rule ran in them or not."""

    inner_state: Any
    step: Scalar


class ConditionallyMaskState(NamedTuple):
    """The number of calls, whether the inner rule ran in them or not, and the inner state."""

    step: Scalar
    inner_state: Any


@base.marked(handles_nonfinite=True)
class ApplyIfFiniteState(NamedTuple):
    """The record of updates that held NaN or infinity.

    Attributes:
        notfinite_count: How many have come in a row.
        last_finite: Whether the last update was free of them.
        total_notfinite: How many have come in all.
        inner_state: The inner rule's state.
    """

    notfinite_count: Scalar
    last_finite: Scalar
    total_notfinite: Scalar
    inner_state: Any


@base.recorded
def conditionally_transform(
    inner: base.GradientTransformation,
    should_transform_fn: Callable[..., Scalar],
    forward_extra_args: bool = False,
) -> base.GradientTransformationExtraArgs:
    """Apply `inner` at some steps: `u = inner(g)` if `should_transform_fn(t)`, and else `u = g`.

    Args:
        inner: The transformation. Its state rests while it does.
        should_transform_fn: A `ConditionFn`: a pure function of the step, from 0.
        forward_extra_args: Whether that function also gets the keywords of `update`.
    """
    return _conditional(
        inner, should_transform_fn, forward_extra_args, ConditionallyTransformState, lambda g: g
    )


@base.recorded
def conditionally_mask(
    inner: base.GradientTransformation,
    should_transform_fn: Callable[..., Scalar],
    forward_extra_args: bool = False,
) -> base.GradientTransformationExtraArgs:
    """Apply `inner` at some steps: `u = inner(g)` if `should_transform_fn(t)`, and else `u = 0`.

    The arguments are those of `conditionally_transform`.
    """
    return _conditional(
        inner, should_transform_fn, forward_extra_args, ConditionallyMaskState, numerics.init_zeros
    )


@base.recorded
def maybe_update(
    inner: base.GradientTransformation, should_update_fn: Callable[[Scalar], Scalar]
) -> base.GradientTransformationExtraArgs:
    """The older name of `conditionally_transform`, whose condition it calls `should_update_fn`."""
    return conditionally_transform(inner, should_update_fn)


MaybeUpdateState = ConditionallyTransformState


def _conditional(
    inner: base.GradientTransformation,
    condition: Callable[..., Scalar],
    forward_extra_args: bool,
    state_type: Callable[..., Any],
    otherwise: Callable[[Tree], Tree],
) -> base.GradientTransformationExtraArgs:
    inner = combining.wrapped("inner", inner)
    if not callable(condition):
        raise TypeError(f"the condition must be a function of the step, not {brief(condition)}")

    def init(params: Tree) -> Any:
        return state_type(step=0, inner_state=inner.init(params))

    def update(
        updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        step = state.step
        result, inner_state = control.cond(
            condition(step, **extra_args) if forward_extra_args else control.call(condition, step),
            lambda: inner.update(updates, state.inner_state, params, **extra_args),
            lambda: (otherwise(updates), state.inner_state),
        )
        return result, state_type(step=step + 1, inner_state=inner_state)

    return base.GradientTransformationExtraArgs(init, update)


@base.recorded
def apply_if_finite(
    inner: base.GradientTransformation, max_consecutive_errors: int
) -> base.GradientTransformationExtraArgs:
    """Pass over bad gradients: `u = inner(g)` if all of `g` is finite, and else `u = 0`.

    Args:
        inner: The transformation. Its state rests in a step that is passed over.
        max_consecutive_errors: How many steps in a row may be passed over. Further ones are
            applied as they are, so that a run that has diverged shows it.
    """
    inner = combining.wrapped("inner", inner)
    patience = validation.whole("max_consecutive_errors", max_consecutive_errors)

    def init(params: Tree) -> ApplyIfFiniteState:
        return ApplyIfFiniteState(0, True, 0, inner.init(params))

    def update(
        updates: Tree, state: ApplyIfFiniteState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, ApplyIfFiniteState]:
        in_a_row, finite, total = control.cond(
            all_true(tree.map(array_namespace(updates).isfinite, updates)),
            lambda: (0, True, state.total_notfinite),
            lambda: (state.notfinite_count + 1, False, state.total_notfinite + 1),
        )
        result, inner_state = control.cond(
            array_namespace(updates).logical_or(finite, in_a_row > patience),
            lambda: inner.update(updates, state.inner_state, params, **extra_args),
            lambda: (numerics.init_zeros(updates), state.inner_state),
        )
        return result, ApplyIfFiniteState(in_a_row, finite, total, inner_state)

    return base.GradientTransformationExtraArgs(init, update)
