"""Schedule-free learning: an average of the iterates in place of a decaying rate."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.schedules.polynomial import linear_schedule
from optimcore.transforms import base, combining, interpolation, momentum, numerics, scaling
from optimcore.transforms.rmsprop import scale_by_rms
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class ScheduleFreeState(NamedTuple):
    """`b1`, the average's total weight, the count from 1, the top rate, the inner state and `z`."""

    b1: Scalar
    weight_sum: Scalar
    step_count: Scalar
    max_lr: Scalar
    base_optimizer_state: Any
    z: Tree


@base.recorded
def schedule_free(
    base_optimizer: base.GradientTransformation,
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    weight_lr_power: float = 2.0,
    state_dtype: Any = None,
) -> base.GradientTransformationExtraArgs:
    """Let an optimizer move `z`, average it into `x`, and take gradients at a point between them.

    ```
    z = z + base_optimizer(g)
    w = (the largest learning rate so far)**weight_lr_power
    x = x + w / sum(w) * (z - x)
    p = b1 * x + (1 - b1) * z
    ```

    Train with the parameters `p`, but evaluate `x`, which `schedule_free_eval_params` returns.

    From Defazio et al., 2024, "The road less scheduled".

    Args:
        base_optimizer: A whole optimizer, without momentum.
        learning_rate: That optimizer's rate, a number or a schedule. It only weighs the average.
        b1: Takes the place of momentum. It must be above 0, because `x` is recovered from `p`.
        weight_lr_power: The higher, the less the steps of a warm-up count in the average.
        state_dtype: The dtype of `z`.
    """
    inner = combining.wrapped("base_optimizer", base_optimizer)
    rate_at = validation.over_time("learning_rate", learning_rate)
    b1 = validation.real("b1", b1, "a number in (0, 1]", lambda x: 0 < x <= 1)
    weight_lr_power = validation.non_negative("weight_lr_power", weight_lr_power)
    if state_dtype is not None:
        numerics.float_dtype("the rule's state_dtype, which is that of z,", state_dtype)

    def init(params: Tree) -> ScheduleFreeState:
        z = numerics.copied(params)
        if state_dtype is not None:
            z = tree.cast_like(z, numerics.init_zeros(params, state_dtype))
        return ScheduleFreeState(b1, 0.0, 1, 0.0, inner.init(params), z)

    def update(
        updates: Tree, state: ScheduleFreeState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, ScheduleFreeState]:
        base.require_params(params, "schedule_free")
        step, base_state = inner.update(updates, state.base_optimizer_state, params, **extra_args)
        z = base.apply_updates(state.z, step)
        max_lr = array_namespace(updates).maximum(state.max_lr, rate_at(state.step_count))
        weight = max_lr**weight_lr_power
        weight_sum = state.weight_sum + weight
        step, offset = numerics.difference(z, state.z), numerics.difference(state.z, params)
        share = numerics.ratio(weight, weight_sum)
        updates = interpolation.updates(step, offset, share, state.b1, b1)
        return updates, ScheduleFreeState(
            b1, weight_sum, state.step_count + 1, max_lr, base_state, z
        )

    return base.GradientTransformationExtraArgs(init, update)


def schedule_free_eval_params(state: ScheduleFreeState, params: Tree) -> Tree:
    """Return the average `x = (p - (1 - b1) * z) / b1`: the parameters to evaluate and to keep.

    Args:
        state: The state of `schedule_free`. In a chain, pass that link's.
        params: The parameters that are being trained. The result has their dtypes.
    """
    if not (hasattr(state, "b1") and hasattr(state, "z")):
        raise ValueError(
            f"state must be a ScheduleFreeState, not {type(state).__name__}; "
            "from a chain or a wrapper, pass the part that belongs to schedule_free"
        )
    offset = numerics.difference(state.z, params)
    return tree.cast_like(interpolation.average(params, offset, state.b1), params)


@base.recorded
def schedule_free_sgd(
    learning_rate: float = 1.0,
    warmup_steps: int | None = None,
    b1: float = 0.9,
    weight_decay: float | None = None,
    weight_lr_power: float = 2.0,
    state_dtype: Any = None,
) -> base.GradientTransformationExtraArgs:
    """`schedule_free` with `z = z - learning_rate * (g + weight_decay * p)`.

    From Defazio et al., 2024, "The road less scheduled". Arguments not listed below are those of
    `schedule_free`.

    Args:
        learning_rate: The rate after the warm-up.
        warmup_steps: The length of a linear warm-up from 0, if any.
        weight_decay: The strength of an L2 penalty, if any.
    """
    rate = _warmed_up(learning_rate, warmup_steps)
    inner = momentum.sgd(rate)
    if weight_decay is not None:
        inner = combining.chain(add_decayed_weights(weight_decay), inner)
    return schedule_free(inner, rate, b1, weight_lr_power, state_dtype)


@base.recorded
def schedule_free_adamw(
    learning_rate: float = 0.0025,
    warmup_steps: int | None = None,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    weight_lr_power: float = 2.0,
    state_dtype: Any = None,
) -> base.GradientTransformationExtraArgs:
    """`schedule_free` around AdamW without its first moment.

    ```
    v = b2 * v + (1 - b2) * |g|**2
    z = z - learning_rate * (g / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * p)
    ```

    From Defazio et al., 2024, "The road less scheduled". Arguments not listed below are those of
    `schedule_free_sgd`.

    Args:
        b2: The decay of `v`.
        eps: Added to the root.
        weight_decay: The decoupled decay.
    """
    rate = _warmed_up(learning_rate, warmup_steps)
    inner = combining.chain(
        scale_by_rms(validation.decay_rate("b2", b2), eps, eps_in_sqrt=False, bias_correction=True),
        add_decayed_weights(weight_decay),
        scaling.scale_by_learning_rate(rate),
    )
    return schedule_free(inner, rate, b1, weight_lr_power, state_dtype)


def _warmed_up(learning_rate: float, warmup_steps: int | None) -> base.ScalarOrSchedule:
    if warmup_steps is None:
        return learning_rate
    peak = validation.non_negative("learning_rate", learning_rate)
    return linear_schedule(0.0, peak, validation.whole("warmup_steps", warmup_steps))
