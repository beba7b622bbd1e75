"""The score-function and pathwise estimators, which serve any distribution."""

from collections.abc import Callable
from typing import Any

from optimcore import tree
from optimcore.arrays.namespace import Array, array_namespace
from optimcore.monte_carlo import sampling
from optimcore.monte_carlo.sampling import Function, Params, WithGrad, rows, values_at
from optimcore.tree.averages import times
from optimcore.utilities.user_functions import derivative, shaped_like


def score_function_jacobians(
    function: Function,
    params: Params,
    dist_builder: Callable[..., Any],
    rng: int,
    num_samples: int,
) -> Params:
    """Return `function(x) * d log p(x) / d params` for each sample `x` (REINFORCE).

    It asks nothing of `function`, and suits discrete distributions, but its variance is high.

    Args:
        dist_builder: `dist_builder(*params)` returns the distribution, which has the methods
            `sample(shape, key)` and `log_prob_grads(samples)`.
    """
    draws = sampling.draw(params, dist_builder, rng, num_samples)
    scores = draws.jacobians("log_prob_grads", "samples")
    values = values_at(function, rows(draws.samples), draws.params[0])
    xp = array_namespace(values)

    def weighted(score: Array) -> Array:
        return times(xp.reshape(values, (-1,) + (1,) * (score.ndim - 1)), score)

    return tree.map(weighted, scores)  # type: ignore[no-any-return]


def pathwise_jacobians(
    function: Function | None,
    params: Params,
    dist_builder: Callable[..., Any],
    rng: int,
    num_samples: int,
    *,
    grad_fn: Callable[[Array], Array] | None = None,
) -> Params:
    """Return `grad_fn(x) * dx / d params` for each sample `x` (the reparameterization trick).

    Its variance is usually the lowest, but it is wrong for a function that jumps.

    Args:
        function: The function that optax would differentiate. It is not called.
        dist_builder: `dist_builder(*params)` returns the distribution, which has the methods
            `sample(shape, key)` and `pathwise_grads(samples, cotangents)`.
        grad_fn: `grad_fn(x)` returns the gradient of `function` at one sample. It is required.
    """
    # A control variate arrives with its own, even through a wrapper that has fixed `grad_fn`.
    given = function.grad if isinstance(function, WithGrad) else grad_fn
    gradient = derivative("pathwise_jacobians", "grad_fn", given, sampling.GRAD_FN)
    draws = sampling.draw(params, dist_builder, rng, num_samples)
    grads = [shaped_like("the result of grad_fn", gradient(x), x) for x in rows(draws.samples)]
    cotangents = array_namespace(grads).stack(grads)
    return draws.jacobians("pathwise_grads", "samples, cotangents", cotangents)
