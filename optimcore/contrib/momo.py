"""MoMo: Polyak's step size, for a model of the loss that is built from moving averages."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.transforms import base, ranges
from optimcore.transforms.numerics import (
    bias_correction,
    divide_by_root,
    init_magnitude,
    init_scalar,
    init_zeros,
    moving_average,
    moving_mean_square,
    pairwise_dot,
    ratio,
    times,
)
from optimcore.tree import Tree

# Below this squared norm of the averaged gradient, the model is flat and gives no step.
_FLAT = 2.0**-52


class MomoState(NamedTuple):
    """Averages of the gradient, the loss and `dot(g, p)`; the loss's lower bound; the count."""

    exp_avg: Tree
    barf: Array
    gamma: Array
    lb: Array
    count: Scalar


class MomoAdamState(NamedTuple):
    """MoMo's state, and the second moment."""

    exp_avg: Tree
    exp_avg_sq: Tree
    barf: Array
    gamma: Array
    lb: Array
    count: Scalar


@base.recorded
def momo(
    learning_rate: base.ScalarOrSchedule = 1.0,
    beta: float = 0.9,
    lower_bound: float = 0.0,
    weight_decay: float = 0.0,
    adapt_lower_bound: bool = False,
) -> base.GradientTransformationExtraArgs:
    """Momentum that never steps past where a linear model of the loss meets its lower bound.

    `m`, `f` and `c` are moving averages of `g`, the loss and `dot(g, p)`, which begin at their
    first values. With `k = 1 + learning_rate * weight_decay`:

    ```
    tau = min(learning_rate, max(k * (f - lower_bound - c) + dot(m, p), 0) / dot(m, m))
    u = -tau * m - (1 - 1 / k) * p
    ```

    `update` needs the loss, as the keyword `value`.

    From Schaipp et al., 2023, "MoMo: momentum models for adaptive learning rates".

    Args:
        learning_rate: The largest `tau`: a number or a schedule.
        beta: The decay of the averages.
        lower_bound: A value that the loss is never below.
        weight_decay: The decoupled decay.
        adapt_lower_bound: Whether to estimate a closer bound along the way.
    """
    beta = validation.decay_rate("beta", beta)
    model = _Model(learning_rate, lower_bound, weight_decay, adapt_lower_bound)

    def init(params: Tree) -> MomoState:
        # The model subtracts `gamma` from its product with the weights, so this stays full.
        return MomoState(init_zeros(params), *model.init(params), 0)

    def update(
        updates: Tree,
        state: MomoState,
        params: Tree = None,
        *,
        value: Any = None,
        **extra_args: Any,
    ) -> tuple[Tree, MomoState]:
        base.require_params(params, "momo")
        validation.require_value(value, "momo")
        updates = ranges.bounded(updates, state.exp_avg, summed=True)
        decay = array_namespace(updates).where(state.count == 0, 0.0, beta)
        state = _averaged(state, updates, params, value, decay)
        return model.step(state, params, state.exp_avg, correction=1.0)

    return base.GradientTransformationExtraArgs(init, update)


@base.recorded
def momo_adam(
    learning_rate: base.ScalarOrSchedule = 1e-2,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    lower_bound: float = 0.0,
    weight_decay: float = 0.0,
    adapt_lower_bound: bool = False,
) -> base.GradientTransformationExtraArgs:
    """`momo` along Adam's direction.

    The averages begin at 0. With `w = 1 - b1**t` and `k = 1 + learning_rate * weight_decay`:

    ```
    d = m / (sqrt(v / (1 - b2**t)) + eps)
    tau = min(learning_rate / w, max(k * (f - w * lower_bound - c) + dot(m, p), 0) / dot(m, d))
    u = -tau * d - (1 - 1 / k) * p
    ```

    `update` needs the loss, as the keyword `value`.

    From Schaipp et al., 2023, "MoMo: momentum models for adaptive learning rates". Arguments not
    listed below are those of `momo`.

    Args:
        learning_rate: The largest rate: a number or a schedule.
        b1: The decay of `m`, `f` and `c`.
        b2: The decay of the second moment `v`.
        eps: Added to its root.
    """
    b1 = validation.decay_rate("b1", b1)
    b2 = validation.decay_rate("b2", b2)
    eps = validation.non_negative("eps", eps)
    model = _Model(learning_rate, lower_bound, weight_decay, adapt_lower_bound)

    def init(params: Tree) -> MomoAdamState:
        return MomoAdamState(init_zeros(params), init_magnitude(params), *model.init(params), 0)

    def update(
        updates: Tree,
        state: MomoAdamState,
        params: Tree = None,
        *,
        value: Any = None,
        **extra_args: Any,
    ) -> tuple[Tree, MomoAdamState]:
        base.require_params(params, "momo_adam")
        validation.require_value(value, "momo_adam")
        count = state.count + 1
        updates = ranges.bounded(updates, state.exp_avg_sq)
        nu = tree.cast_like(moving_mean_square(state.exp_avg_sq, updates, b2), state.exp_avg_sq)
        state = _averaged(state._replace(exp_avg_sq=nu), updates, params, value, b1)
        direction = divide_by_root(state.exp_avg, bias_correction(nu, b2, count), eps, 0.0)
        return model.step(state, params, direction, correction=1 - b1**count)

    return base.GradientTransformationExtraArgs(init, update)


def _averaged(state: Any, grads: Tree, params: Tree, value: Scalar, decay: Scalar) -> Any:
    old = state.exp_avg, state.barf, state.gamma
    new = moving_average(old, (grads, value, pairwise_dot(grads, params)), decay)
    exp_avg, barf, gamma = tree.cast_like(new, old)
    return state._replace(exp_avg=exp_avg, barf=barf, gamma=gamma)


class _Model:
    """The truncated linear model of the loss, which both rules step on."""

    def __init__(
        self,
        learning_rate: base.ScalarOrSchedule,
        lower_bound: float,
        weight_decay: float,
        adapts: bool,
    ) -> None:
        self.rate_at = validation.over_time("learning_rate", learning_rate)
        self.lower_bound = validation.real("lower_bound", lower_bound)
        self.weight_decay = validation.non_negative("weight_decay", weight_decay)
        self.adapts = adapts

    def init(self, params: Tree) -> tuple[Array, Array, Array]:
        """Return the first `barf`, `gamma` and `lb`."""
        return init_scalar(params), init_scalar(params), init_scalar(params, self.lower_bound)

    def step(
        self, state: Any, params: Tree, direction: Tree, correction: Scalar
    ) -> tuple[Tree, Any]:
        """Step along `direction`. `correction` is the total weight in the state's averages."""
        xp = array_namespace(direction)
        rate = self.rate_at(state.count)
        shrink = 1 + rate * self.weight_decay
        slope, along = pairwise_dot(state.exp_avg, direction), pairwise_dot(state.exp_avg, params)
        height = shrink * (state.barf - state.gamma) + along
        weight = shrink * correction
        bound = tree.zeros_like(state.lb) + self.lower_bound
        if self.adapts:  # An estimate that the model has fallen below was too high.
            lowered = xp.maximum(height / (2 * weight), self.lower_bound)
            bound = xp.where(height < weight * state.lb, lowered, state.lb)
        gap = xp.maximum(height - weight * bound, 0.0)
        tau = xp.minimum(ratio(gap, slope, _FLAT), rate / correction)
        if self.adapts:
            reached = state.barf + along - state.gamma - tau * slope / 2
            bound = xp.maximum(reached / correction, self.lower_bound)
        decay = rate * self.weight_decay / shrink
        updates = tree.map(lambda d, p: times(-tau, d) - times(decay, p), direction, params)
        return updates, state._replace(lb=tree.cast_like(bound, state.lb), count=state.count + 1)
