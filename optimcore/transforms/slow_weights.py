"""Lookahead: fast weights that explore, and slow ones that follow them."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import control, validation
from optimcore.arrays.namespace import Scalar, at_least_float32
from optimcore.transforms import base, combining
from optimcore.transforms.numerics import init_zeros, times
from optimcore.tree import Tree
from optimcore.tree.creation import snapshot_of


@base.marked(functional_only="lookahead keeps two sets of weights, in LookaheadParams")
class LookaheadState(NamedTuple):
    """The fast rule's state, and the number of steps since the two sets of weights last met."""

    fast_state: Any
    steps_since_sync: Scalar


class LookaheadParams(NamedTuple):
    """The two sets of weights. Take gradients at `fast`, and evaluate the model at `slow`."""

    fast: Tree
    slow: Tree

    @classmethod
    def init_synced(cls, params: Tree) -> "LookaheadParams":
        """Start both sets as copies of `params`."""
        return cls(snapshot_of(params), snapshot_of(params))


@base.recorded
def lookahead(
    fast_optimizer: base.GradientTransformation,
    sync_period: int,
    slow_step_size: float,
    reset_state: bool = False,
) -> base.GradientTransformationExtraArgs:
    """Every `sync_period` steps, set `slow += slow_step_size * (fast - slow)` and `fast = slow`.

    From Zhang et al., 2019, "Lookahead optimizer: k steps forward, 1 step back". The parameters and
    the updates are `LookaheadParams`, and the gradients are those of the fast weights alone, so
    this rule has only the functional form.

    Args:
        fast_optimizer: Moves the fast weights at every step.
        sync_period: The number of steps between meetings.
        slow_step_size: The share of the gap that the slow weights cross.
        reset_state: Whether the fast rule starts afresh after each meeting.
    """
    fast_optimizer = combining.wrapped("fast_optimizer", fast_optimizer)
    sync_period = validation.whole("sync_period", sync_period, 1)
    slow_step_size = validation.non_negative("slow_step_size", slow_step_size)

    def init(params: Tree) -> LookaheadState:
        return LookaheadState(fast_optimizer.init(getattr(params, "fast", params)), 0)

    def update(
        updates: Tree, state: LookaheadState, params: Tree = None, **extra_args: Any
    ) -> tuple[LookaheadParams, LookaheadState]:
        if not (hasattr(params, "fast") and hasattr(params, "slow")):
            raise TypeError(
                f"lookahead needs the parameters as LookaheadParams, not {type(params).__name__}; "
                "make them with LookaheadParams.init_synced(params)"
            )
        step, fast_state = fast_optimizer.update(
            updates, state.fast_state, params.fast, **extra_args
        )
        step = tree.map(at_least_float32, step)
        count = state.steps_since_sync + 1

        def meet() -> tuple[LookaheadParams, LookaheadState]:
            wide = tree.map(at_least_float32, params)
            gap = tree.map(lambda fast, u, slow: fast + u - slow, wide.fast, step, wide.slow)
            back = tree.map(lambda u, d: u - times(1 - slow_step_size, d), step, gap)
            forward = tree.map(lambda d: times(slow_step_size, d), gap)
            kept = fast_optimizer.init(params.fast) if reset_state else fast_state
            return LookaheadParams(back, forward), LookaheadState(kept, 0)

        def explore() -> tuple[LookaheadParams, LookaheadState]:
            return LookaheadParams(step, init_zeros(step)), LookaheadState(fast_state, count)

        return control.cond(count >= sync_period, meet, explore)

    return base.GradientTransformationExtraArgs(init, update)
