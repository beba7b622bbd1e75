"""Control variates: functions that resemble the one estimated, and whose mean is known."""

from collections.abc import Callable
from typing import Any, TypeAlias

from optimcore import second_order, tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.arrays.wording import brief
from optimcore.monte_carlo import sampling
from optimcore.monte_carlo.sampling import Function, Params, WithGrad, rows, values_at
from optimcore.tree.averages import moving_average
from optimcore.utilities.distributions import DiagonalNormal
from optimcore.utilities.user_functions import derivative, one_number, require_callable, shaped_like

ControlVariate: TypeAlias = tuple[Callable[..., Scalar], Callable[..., Scalar], Callable[..., Any]]
"""Its value, its expected value and its update, as `control_variates_jacobians` describes."""

_HVP_FN = "(x, vector) returns the Hessian of function at x times the vector"


def control_delta_method(
    function: Function,
    *,
    grad_fn: Callable[[Array], Array] | None = None,
    hvp_fn: Callable[[Array, Array], Array] | None = None,
) -> ControlVariate:
    """Return the second-order expansion of `function` about the mean, for `multi_normal` only.

    With `d = x - loc`, it is `f(loc) + g.d + d.H.d / 2`, whose mean is
    `f(loc) + sum(scale**2 * diag(H)) / 2`. It keeps no state.

    Args:
        grad_fn: `grad_fn(x)` returns the gradient `g` of `function`. It is required.
        hvp_fn: `hvp_fn(x, vector)` returns its Hessian `H` times the vector. It is required.
    """
    require_callable("function", function)
    gradient = derivative("control_delta_method", "grad_fn", grad_fn, sampling.GRAD_FN)
    product = derivative("control_delta_method", "hvp_fn", hvp_fn, _HVP_FN)

    def height(mean: Array) -> Scalar:
        return values_at(function, [mean], mean)[0]

    def slope(mean: Array) -> Array:
        return shaped_like("the result of grad_fn", gradient(mean), mean)

    def bend(mean: Array, offset: Array) -> Array:
        return shaped_like("the result of hvp_fn", product(mean, offset), mean)

    def spread(normal: DiagonalNormal) -> Array:
        diagonal = second_order.hessian_diag(
            None, normal.mean, None, None, hvp_fn=lambda x, vector, *_: product(x, vector)
        )
        return normal.scale**2 * array_namespace(diagonal).reshape(diagonal, normal.mean.shape)

    def value(params: Params, sample: Array, state: Any = None) -> Scalar:
        mean = _normal(params).mean
        offset = sample - mean
        return height(mean) + tree.vdot(offset, slope(mean) + bend(mean, offset) / 2)

    def value_grad(params: Params, sample: Array, state: Any = None) -> Array:
        mean = _normal(params).mean
        return slope(mean) + bend(mean, sample - mean)

    def expected_value(params: Params, state: Any = None) -> Scalar:
        normal = _normal(params)
        return height(normal.mean) + tree.sum(spread(normal)) / 2

    def expected_value_grad(params: Params, state: Any = None) -> Params:
        normal = _normal(params)
        return normal.summed_to_params(slope(normal.mean), spread(normal))

    def update(params: Params, samples: Array, state: Any = None) -> Any:
        return state

    return WithGrad(value, value_grad), WithGrad(expected_value, expected_value_grad), update


def _normal(params: Params) -> DiagonalNormal:
    params = sampling.checked_params(params)
    if len(params) != 2:
        raise ValueError(
            "control_delta_method needs the params of multi_normal, (loc, log_scale), not "
            f"{len(params)} of them; moving_avg_baseline takes any distribution"
        )
    return DiagonalNormal(*params)


def moving_avg_baseline(
    function: Function,
    decay: float = 0.99,
    zero_debias: bool = True,
    use_decay_early_training_heuristic: bool = True,
) -> ControlVariate:
    """Return a constant, the moving average of `function`. Only the score function gains by it.

    The state is `(average, count)`, and `None` stands for `(0.0, 0)`. An update sets the average to
    `decay * average + (1 - decay) * mean(function(samples))`.

    Args:
        decay: The share of the average that is kept.
        zero_debias: Whether to divide by `1 - decay**(count + 1)`, to undo the start from zero.
        use_decay_early_training_heuristic: Whether to keep the decay at or below
            `(1 + count) / (10 + count)`, so that early values are soon forgotten.
    """
    require_callable("function", function)
    decay = (validation.decay_rate if zero_debias else validation.fraction)("decay", decay)

    def expected_value(params: Params, state: Any = None) -> Scalar:
        return _average_and_count(state)[0]

    def value(params: Params, samples: Array, state: Any = None) -> Scalar:
        return expected_value(params, state)

    def update(params: Params, samples: Array, state: Any = None) -> tuple[Scalar, Scalar]:
        average, count = _average_and_count(state)
        like = sampling.checked_params(params)[0]
        average = one_number("the average in control_variate_state", average, like)
        xp, rate = array_namespace(like), decay
        if use_decay_early_training_heuristic:
            rate = xp.minimum(decay, (1 + count) / (10 + count))
        elif zero_debias:
            # The state is corrected already. At a slow decay, correcting it again would explode.
            average = average * (1 - decay**count)
        average = moving_average(average, xp.mean(values_at(function, rows(samples), like)), rate)
        return tree.bias_correction(average, rate, count + 1) if zero_debias else average, count + 1

    return (
        WithGrad(value, lambda params, sample, state=None: tree.zeros_like(sample)),
        WithGrad(expected_value, lambda params, state=None: tree.zeros_like(params)),
        update,
    )


def _average_and_count(state: Any) -> tuple[Scalar, Scalar]:
    if state is None:
        return 0.0, 0
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(
            "the control_variate_state of moving_avg_baseline must be (average, count), "
            f"or None at first, not {brief(state)}"
        )
    return state[0], state[1]
