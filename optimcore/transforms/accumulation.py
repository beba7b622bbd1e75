"""Gradients that are gathered over a window of steps and applied at its end."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from optimcore import tree
from optimcore.arrays import namespace, validation
from optimcore.arrays.control import call, cond
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.arrays.wording import brief
from optimcore.transforms import base, combining, jax_types, missing
from optimcore.transforms.numerics import float_dtype, init_zeros
from optimcore.transforms.recipes import Recorded, recipe_of, recorded
from optimcore.tree import Tree
from optimcore.tree.groups import spans_groups
from optimcore.tree.norms import global_norm


class ApplyEvery(NamedTuple):
    """The number of updates in the open window, and their sum."""

    count: Scalar
    grad_acc: Tree


@recorded
def apply_every(k: int = 1) -> base.GradientTransformation:
    """Hold updates back: `u` is the sum of the last `k` at every `k`-th step, and 0 in between.

    Later links of a chain still run at every step; `MultiSteps` makes them wait.
    """
    k = validation.whole("k", k, 1)

    def init(params: Tree) -> ApplyEvery:
        return ApplyEvery(0, init_zeros(params))

    def update(updates: Tree, state: ApplyEvery, params: Tree = None) -> tuple[Tree, ApplyEvery]:
        missing.still_owed(params, state.grad_acc)
        count = state.count + 1
        total = tree.map(lambda s, g: s + namespace.at_least_float32(g), state.grad_acc, updates)
        return cond(
            count >= k,
            lambda: (total, ApplyEvery(0, tree.zeros_like(total))),
            lambda: (tree.zeros_like(total), ApplyEvery(count, total)),
        )

    return base.GradientTransformation(init, update)


class ShouldSkipUpdateFunction(Protocol):
    """Decides whether `MultiSteps` leaves a gradient out."""

    def __call__(self, updates: Tree, gradient_step: Scalar, params: Tree) -> tuple[Scalar, Tree]:
        """Return a boolean scalar, and a tree of anything worth keeping as `skip_state`."""


def skip_not_finite(updates: Tree, gradient_step: Scalar, params: Tree) -> tuple[Scalar, Tree]:
    """Tell `MultiSteps` to leave out a gradient that holds NaN or infinity.

    Returns:
        The decision, and a dict of `should_skip` and `num_not_finite`, a number of elements.
    """
    xp = array_namespace(updates)

    def count(g: Array) -> Scalar:
        bad = xp.logical_not(xp.isfinite(g))
        return bad if namespace.is_number(g) else xp.sum(namespace.astype(bad, xp.int32))

    total = _count_of(tree.map(count, updates))
    should_skip = total > 0
    return should_skip, {"should_skip": should_skip, "num_not_finite": total}


@spans_groups
def _count_of(counts: Tree) -> Scalar:
    return sum(tree.leaves(counts))


def skip_large_updates(
    updates: Tree, gradient_step: Scalar, params: Tree, max_squared_norm: float
) -> tuple[Scalar, Tree]:
    """Tell `MultiSteps` to leave out a gradient unless `global_norm(g)**2 < max_squared_norm`.

    That leaves out NaN too. Bind the limit with `functools.partial`.

    Returns:
        The decision, and a dict of `should_skip` and `norm_squared`.
    """
    limit = validation.positive("max_squared_norm", max_squared_norm)
    xp = array_namespace(updates)
    with np.errstate(over="ignore"):
        norm_squared = xp.square(global_norm(updates))
    should_skip = xp.logical_not(norm_squared < limit)
    return should_skip, {"should_skip": should_skip, "norm_squared": norm_squared}


class MultiStepsState(NamedTuple):
    """The state of `MultiSteps`.

    Attributes:
        mini_step: The number of gradients in the open window.
        gradient_step: The number of windows closed.
        inner_opt_state: The inner rule's state.
        acc_grads: The mean or the sum of the open window.
        skip_state: What `should_skip_update_fn` last reported.
    """

    mini_step: Scalar
    gradient_step: Scalar
    inner_opt_state: Any
    acc_grads: Tree
    skip_state: Tree = ()

    @property
    def handles_nonfinite(self) -> bool:
        """Whether the report is one of the two skip functions here, which both leave NaN out."""
        report = self.skip_state
        return isinstance(report, dict) and ("num_not_finite" in report or "norm_squared" in report)


@recorded
class MultiSteps(Recorded):
    """Make one large batch of several: `u = opt(mean(g))` at the end of a window, and 0 before.

    It has `init` and `update`, so it serves wherever a transformation does.

    Args:
        opt: The transformation. It runs, and counts a step, once a window.
        every_k_schedule: The length of a window, or a function that gives it from the number of
            windows closed.
        use_grad_mean: Whether `opt` gets the mean of a window. Otherwise it gets the sum.
        should_skip_update_fn: Such as `skip_not_finite`. A gradient that it refuses takes no place
            in the window.
        accumulator_dtype: The dtype of the mean between steps; `None` for the parameters' own, at
            least float32. Complex parameters always keep their own.
    """

    def __init__(
        self,
        opt: base.GradientTransformation,
        every_k_schedule: int | Callable[[Scalar], Scalar],
        use_grad_mean: bool = True,
        should_skip_update_fn: ShouldSkipUpdateFunction | None = None,
        accumulator_dtype: Any = np.float32,
    ) -> None:
        self._opt = combining.wrapped("opt", opt)
        self._length: Any
        if callable(every_k_schedule):
            self._length = partial(
                validation.scheduled_value, "window length", _check_length, every_k_schedule
            )
        else:
            self._length = validation.whole("every_k_schedule", every_k_schedule, 1)
        if not (should_skip_update_fn is None or callable(should_skip_update_fn)):
            raise TypeError(
                "should_skip_update_fn must be a function such as skip_not_finite, "
                f"not {brief(should_skip_update_fn)}"
            )
        self._use_grad_mean = use_grad_mean
        self._should_skip = should_skip_update_fn
        self._dtype = float_dtype("accumulator_dtype", accumulator_dtype)

    @property
    def inner_opt(self) -> base.GradientTransformationExtraArgs:
        """The transformation that runs once a window."""
        return self._opt

    def init(self, params: Tree) -> MultiStepsState:
        """Return the first state."""
        state: MultiStepsState = jax_types.init(self._init, params)
        return state

    def _init(self, params: Tree) -> MultiStepsState:
        zeros = tree.map(
            lambda p: init_zeros(p, None if namespace.is_complex(p) else self._dtype), params
        )
        report = self._should_skip(init_zeros(params), 0, params)[1] if self._should_skip else ()
        return MultiStepsState(0, 0, self._opt.init(params), zeros, report)

    def update(
        self, updates: Tree, state: MultiStepsState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, MultiStepsState]:
        """Take one gradient, and return the updates and the next state."""
        updates, state = jax_types.update(
            self._update, self._is_wide, updates, state, params, extra_args
        )
        return updates, state

    def _is_wide(self) -> bool:
        return bool((recipe := recipe_of(self)) and recipe.asks_for_wide_state())

    def _update(
        self, updates: Tree, state: MultiStepsState, params: Tree, extra_args: dict[str, Any]
    ) -> tuple[Tree, MultiStepsState]:
        updates = tree.map(namespace.at_least_float32, updates)
        missing.still_owed(params, state.acc_grads)
        if self._should_skip is None:
            return self._take(updates, state, params, extra_args)
        should_skip, report = self._should_skip(updates, state.gradient_step, params)
        _check_decision(should_skip)
        state = state._replace(skip_state=report)
        return cond(
            should_skip,
            lambda: (tree.zeros_like(updates), state),
            lambda: self._take(updates, state, params, extra_args),
        )

    def _take(
        self, updates: Tree, state: MultiStepsState, params: Tree, extra_args: dict[str, Any]
    ) -> tuple[Tree, MultiStepsState]:
        count = state.mini_step + 1
        gathered = tree.map(
            lambda acc, g: acc + (g - acc) / count if self._use_grad_mean else acc + g,
            tree.cast_like(state.acc_grads, updates),
            updates,
        )

        def close() -> tuple[Tree, MultiStepsState]:
            result, inner_state = self._opt.update(
                gathered, state.inner_opt_state, params, **extra_args
            )
            empty = tree.zeros_like(state.acc_grads)
            closed = state.gradient_step + 1
            return result, MultiStepsState(0, closed, inner_state, empty, state.skip_state)

        def wait() -> tuple[Tree, MultiStepsState]:
            kept = tree.cast_like(gathered, state.acc_grads)
            return tree.zeros_like(updates), state._replace(mini_step=count, acc_grads=kept)

        length = call(self._length, state.gradient_step) if callable(self._length) else self._length
        return cond(count >= length, close, wait)

    def has_updated(self, state: MultiStepsState) -> Scalar:
        """Return whether the last gradient that was taken closed a window."""
        xp = array_namespace(state.mini_step)
        return xp.logical_and(state.mini_step == 0, state.gradient_step > 0)

    def gradient_transformation(self) -> base.GradientTransformationExtraArgs:
        """Return `init` and `update` as a plain transformation."""
        return base.GradientTransformationExtraArgs(self.init, self.update)


def _check_length(name: str, value: Any) -> Scalar:
    expected = "a whole number, 1 or more"
    return validation.real(name, value, expected, lambda x: x >= 1 and x.is_integer())


def _check_decision(value: Any) -> None:
    kind = namespace.dtype_name(getattr(value, "dtype", type(value)))
    shape = tuple(getattr(value, "shape", ()))
    if (kind, shape) != ("bool", ()):
        raise ValueError(
            f"should_skip_update_fn must return a boolean scalar first, not {kind} of shape {shape}"
        )
