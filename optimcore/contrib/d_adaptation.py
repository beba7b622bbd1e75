"""D-Adaptation and Prodigy: AdamW whose rate is a growing estimate of the distance to go."""

from collections.abc import Callable
from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.transforms import base, masking, ranges
from optimcore.transforms.numerics import (
    copied,
    difference,
    divide_by_root,
    init_magnitude,
    init_moment,
    init_scalar,
    init_zeros,
    moving_average,
    moving_mean_square,
    ratio,
    scaled,
    times,
    weighted_dot,
)
from optimcore.transforms.weight_decay import add_decayed_weights
from optimcore.tree import Tree


class DAdaptAdamWState(NamedTuple):
    """Adam's moments, the sums behind the estimate of the distance, that estimate and the count."""

    exp_avg: Tree
    exp_avg_sq: Tree
    grad_sum: Tree
    estim_lr: Array
    numerator_weighted: Array
    count: Scalar


class ProdigyState(NamedTuple):
    """The state of D-Adaptation, and the first parameters."""

    exp_avg: Tree
    exp_avg_sq: Tree
    grad_sum: Tree
    params0: Tree
    estim_lr: Array
    numerator_weighted: Array
    count: Scalar


@base.recorded
def dadapt_adamw(
    learning_rate: base.ScalarOrSchedule = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    estim_lr0: float = 1e-6,
    weight_decay: float = 0.0,
    weight_decay_mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """AdamW that finds its own rate `d`, from how well each gradient agrees with the earlier ones.

    ```
    k = d * learning_rate * sqrt(1 - b2**t) / (1 - b1**t)
    r = sqrt(b2) * r + (1 - sqrt(b2)) * k * dot(g, s / (sqrt(v) + eps))
    s = sqrt(b2) * s + (1 - sqrt(b2)) * k * g
    m = b1 * m + (1 - b1) * k * g
    v = b2 * v + (1 - b2) * |g|**2
    d = max(d, r / ((1 - sqrt(b2)) * sum(|s|)))
    u = -m / (sqrt(v) + eps) - k * weight_decay * p
    ```

    While `s` is zero, `d` stays as it is.

    From Defazio and Mishchenko, 2023, "Learning-rate-free learning by D-Adaptation".

    Args:
        learning_rate: A factor on `d`: 1, or a schedule that peaks at 1.
        betas: The decays `b1` and `b2`.
        eps: Added to the root of `v`.
        estim_lr0: The first `d`, which should be too small.
        weight_decay: The decoupled decay.
        weight_decay_mask: Which parameters decay, as for `masked`.
    """
    rate_at = validation.over_time("learning_rate", learning_rate)
    b1, b2 = validation.decay_rates("betas", betas)
    eps = validation.non_negative("eps", eps)
    estim_lr0 = validation.positive("estim_lr0", estim_lr0)
    add_decay = _decay(weight_decay, weight_decay_mask)

    def init(params: Tree) -> DAdaptAdamWState:
        moments = init_moment(params), init_magnitude(params), init_zeros(params)
        return DAdaptAdamWState(*moments, init_scalar(params, estim_lr0), init_scalar(params), 0)

    def update(
        updates: Tree, state: DAdaptAdamWState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, DAdaptAdamWState]:
        base.require_params(params, "dadapt_adamw")
        xp = array_namespace(updates)
        updates = ranges.bounded(updates, state.exp_avg_sq)
        count, b3 = state.count + 1, xp.sqrt(b2)
        rate = times(rate_at(state.count) * _correction(b1, b2, count), state.estim_lr)
        past = divide_by_root(state.grad_sum, state.exp_avg_sq, eps, 0.0)
        numerator = moving_average(state.numerator_weighted, weighted_dot(rate, updates, past), b3)
        weighted = scaled(rate, updates)
        grad_sum = moving_average(state.grad_sum, weighted, b3)
        mu = moving_average(state.exp_avg, weighted, b1)
        nu = moving_mean_square(state.exp_avg_sq, updates, b2)
        candidate = ratio(numerator, (1 - b3) * tree.norm(grad_sum, ord=1))
        estimate = xp.maximum(state.estim_lr, candidate)
        ascent = add_decay(divide_by_root(mu, nu, eps, 0.0), scaled(rate, params))
        new_state = DAdaptAdamWState(mu, nu, grad_sum, estimate, numerator, count)
        return scaled(-1.0, ascent), tree.cast_like(new_state, state)

    return base.GradientTransformationExtraArgs(init, update)


@base.recorded
def prodigy(
    learning_rate: base.ScalarOrSchedule = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    beta3: float | None = None,
    eps: float = 1e-8,
    estim_lr0: float = 1e-6,
    estim_lr_coef: float = 1.0,
    weight_decay: float = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """AdamW that finds its own rate `d`, from how far the parameters have come downhill.

    ```
    k = d * learning_rate * sqrt(1 - b2**t) / (1 - b1**t)
    m = b1 * m + (1 - b1) * d * g
    v = b2 * v + (1 - b2) * |d * g|**2
    r = beta3 * r + k * d / estim_lr0 * dot(g, p0 - p)
    s = beta3 * s + k * d / estim_lr0 * g
    d = max(d, estim_lr_coef * r / sum(|s|))
    u = -k * (m / (sqrt(v) + d * eps) + weight_decay * p)
    ```

    While `s` is zero, `d` stays as it is.

    From Mishchenko and Defazio, 2023, "Prodigy: an expeditiously adaptive parameter-free learner".
    Arguments not listed below are those of `dadapt_adamw`.

    Args:
        beta3: The decay of `r` and `s`. By default `sqrt(b2)`.
        eps: Added, times `d`, to the root of `v`.
        estim_lr_coef: A factor on each new estimate.
        safeguard_warmup: Whether `s` takes `d` in place of `k`, so that a warm-up's small rates do
            not inflate the estimate.
    """
    rate_at = validation.over_time("learning_rate", learning_rate)
    b1, b2 = validation.decay_rates("betas", betas)
    b3 = b2**0.5 if beta3 is None else validation.fraction("beta3", beta3)
    eps = validation.non_negative("eps", eps)
    estim_lr0 = validation.positive("estim_lr0", estim_lr0)
    estim_lr_coef = validation.positive("estim_lr_coef", estim_lr_coef)
    add_decay = _decay(weight_decay, weight_decay_mask)

    def init(params: Tree) -> ProdigyState:
        moments = init_moment(params), init_magnitude(params), init_zeros(params)
        scalars = init_scalar(params, estim_lr0), init_scalar(params)
        return ProdigyState(*moments, copied(params), *scalars, 0)

    def update(
        updates: Tree, state: ProdigyState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, ProdigyState]:
        base.require_params(params, "prodigy")
        xp = array_namespace(updates)
        updates = ranges.bounded(updates, state.exp_avg_sq)
        count, d = state.count + 1, state.estim_lr
        rate = times(rate_at(state.count) * _correction(b1, b2, count), d)
        weighted = ranges.bounded(scaled(d, updates), state.exp_avg_sq)
        mu = moving_average(state.exp_avg, weighted, b1)
        nu = moving_mean_square(state.exp_avg_sq, weighted, b2)
        progress = weighted_dot(rate, updates, difference(state.params0, params))
        numerator = b3 * state.numerator_weighted + d / estim_lr0 * progress
        weight = (d if safeguard_warmup else rate) / estim_lr0
        grad_sum = tree.map(lambda s, g: times(b3, s) + times(weight, g), state.grad_sum, weighted)
        d = xp.maximum(d, ratio(estim_lr_coef * numerator, tree.norm(grad_sum, ord=1)))
        direction = tree.cast_like(divide_by_root(mu, nu, d * eps, 0.0), mu)
        new_state = ProdigyState(mu, nu, grad_sum, state.params0, d, numerator, count)
        return scaled(-rate, add_decay(direction, params)), tree.cast_like(new_state, state)

    return base.GradientTransformationExtraArgs(init, update)


def _correction(b1: Scalar, b2: Scalar, count: Scalar) -> Scalar:
    """Return Adam's two corrections of bias as one factor on the rate."""
    return array_namespace(b2, count).sqrt(1 - b2**count) / (1 - b1**count)


def _decay(weight_decay: Scalar, mask: masking.MaskOrFn) -> Callable[[Tree, Tree], Tree]:
    """Return `add_decayed_weights` as a function; a constant decay has nothing to remember."""
    decay = add_decayed_weights(validation.non_negative("weight_decay", weight_decay), mask)
    return lambda updates, params: decay.update(updates, decay.init(params), params)[0]
