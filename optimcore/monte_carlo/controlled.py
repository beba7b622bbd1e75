"""Any estimator, with its variance lowered by a control variate."""

from collections.abc import Callable
from typing import Any

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.arrays.randomness import check_key, split_key
from optimcore.arrays.wording import brief
from optimcore.monte_carlo.control_variates import ControlVariate
from optimcore.monte_carlo.sampling import Function, Params, WithGrad, draw
from optimcore.transforms.line import with_keywords
from optimcore.utilities.user_functions import require_callable, shaped_like

# Keeps the coefficient finite for a control variate whose estimates do not vary.
_VARIANCE_FLOOR = 1e-3


def control_variates_jacobians(
    function: Function,
    control_variate_from_function: Callable[..., ControlVariate],
    grad_estimator: Callable[..., Params],
    params: Params,
    dist_builder: Callable[..., Any],
    rng: int,
    num_samples: int,
    control_variate_state: Any = None,
    estimate_cv_coeffs: bool = False,
    estimate_cv_coeffs_num_samples: int = 20,
    *,
    grad_fn: Callable[[Array], Array] | None = None,
    hvp_fn: Callable[[Array, Array], Array] | None = None,
) -> tuple[Params, Any]:
    """Return `estimate(function) - c * (estimate(h) - d E[h] / d params)`, with `h` the control.

    A control variate is three functions: `value(params, sample, state)`,
    `expected_value(params, state)` and `update(params, samples, state)`, which runs first, on
    samples of its own.
    `expected_value.grad(params, state)` returns `d E[h] / d params`, where the distribution moves
    and `h` stays. The pathwise estimator also needs `value.grad(params, sample, state)`, the
    gradient with respect to the sample.

    Args:
        control_variate_from_function: Makes the control variate from `function`, as
            `control_delta_method` and `moving_avg_baseline` do.
        grad_estimator: One of the other functions called `*_jacobians`.
        dist_builder: `dist_builder(*params)` returns the distribution.
        control_variate_state: The state that the previous call returned.
        estimate_cv_coeffs: Whether `c` is fitted for each parameter, as the covariance of the two
            estimates over the variance of the second. Otherwise it is 1.
        estimate_cv_coeffs_num_samples: How many further samples `c` is fitted to.
        grad_fn: `grad_fn(x)`, for an estimator or a control variate that takes that keyword.
        hvp_fn: `hvp_fn(x, vector)`, for a control variate that takes that keyword.

    Returns:
        A list with an array of shape `(num_samples, *param.shape)` for each of `params`, and the
        new state.
    """
    require_callable("control_variate_from_function", control_variate_from_function)
    require_callable("grad_estimator", grad_estimator)
    fitted = validation.whole("estimate_cv_coeffs_num_samples", estimate_cv_coeffs_num_samples, 1)
    given = {name: f for name, f in (("grad_fn", grad_fn), ("hvp_fn", hvp_fn)) if f is not None}
    value, expected_value, update = _three_functions(
        with_keywords(control_variate_from_function, given)(function)
    )
    expected_grad = _grad_of(expected_value, "expected_value", "params, state", "params")
    # Whatever is fitted to the samples that it then weighs biases the result, so the state and the
    # coefficients each have their own.
    fitting_key = split_key(check_key("rng", rng), 1)[0]
    draws = draw(params, dist_builder, split_key(fitting_key, 2)[1], num_samples)
    params = draws.params

    def estimates(key: int, count: int, state: Any) -> tuple[Params, Params]:
        def control_grad(x: Array) -> Array:
            return _grad_of(value, "value", "params, sample, state", "sample")(params, x, state)

        control = WithGrad(lambda x: value(params, x, state), control_grad)
        shared = params, dist_builder, key, count
        return (
            with_keywords(grad_estimator, given)(function, *shared),
            with_keywords(grad_estimator, {"grad_fn": control_grad})(control, *shared),
        )

    coefficients = [1.0] * len(params)
    if estimate_cv_coeffs:
        trial = estimates(fitting_key, fitted, control_variate_state)
        coefficients = [_coefficient(*pair) for pair in zip(*trial, strict=True)]

    state = update(params, draws.samples, control_variate_state)
    plain, controls = (
        draws.checked("the result of grad_estimator", jacobians)
        for jacobians in estimates(rng, num_samples, state)
    )
    exact = shaped_like("the result of expected_value.grad", expected_grad(params, state), params)
    terms = zip(plain, coefficients, controls, exact, strict=True)
    return [estimate - c * (control - mean) for estimate, c, control, mean in terms], state


def _three_functions(control_variate: Any) -> ControlVariate:
    match control_variate:
        case (value, expected_value, update) if all(map(callable, control_variate)):
            return value, expected_value, update
    raise TypeError(
        "control_variate_from_function must return three functions, "
        f"(value, expected_value, update), not {brief(control_variate)}"
    )


def _grad_of(function: Any, name: str, arguments: str, variable: str) -> Callable[..., Any]:
    if not hasattr(function, "grad"):
        raise TypeError(
            f"the control variate needs {name}.grad, because optimcore does not differentiate; set "
            f"{name}.grad = f, where f({arguments}) returns the gradient with respect to {variable}"
        )
    return function.grad  # type: ignore[no-any-return]


def _coefficient(estimates: Array, controls: Array) -> Scalar:
    """Return the multiple of `controls` whose removal leaves the least total variance."""
    xp, count = array_namespace(estimates), estimates.shape[0]
    estimates, controls = (x - xp.mean(x, axis=0) for x in (estimates, controls))
    covariance, variance = (tree.vdot(x, controls) / count for x in (estimates, controls))
    return covariance / (variance + _VARIANCE_FLOOR)
