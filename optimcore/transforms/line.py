"""What line searches share: the loss along a line, and the keywords that they get it by.

A search decides in Python how often to evaluate the loss, so it is neither fused nor compiled.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from optimcore import tree
from optimcore.arrays import autodiff
from optimcore.arrays.namespace import Scalar
from optimcore.transforms import base, numerics
from optimcore.tree import Tree

ValueAndGradFn: TypeAlias = Callable[..., tuple[Scalar, Tree]]

_MEANINGS = {
    "value": "the loss at the parameters",
    "grad": "the gradient at the parameters",
    "value_fn": "a function of the parameters that returns the loss",
    "value_and_grad_fn": (
        "a function of the parameters that returns the loss and its gradient, "
        "because optimcore differentiates value_fn only for JAX's arrays"
    ),
}


class Trial(NamedTuple):
    """A step along the line, and the loss, its slope and its gradient there."""

    step: float
    value: float
    slope: float
    grad: Tree


def require_keywords(rule: str, **keywords: Any) -> None:
    """Refuse a call that lacks one of the keywords that bring the loss."""
    for name, given in keywords.items():
        if given is None:
            raise TypeError(
                f"{rule} needs the keyword {name}, {_MEANINGS[name]}; pass it as {name}=..., "
                "or in an Optimizer call step(closure)"
            )


def refuse_tracers(*trees: Tree) -> None:
    """Refuse to search where the losses have no values to branch on."""
    if any(map(autodiff.is_tracked, autodiff.jax_leaves(trees))):
        raise TypeError(
            "a line search loops in Python, so it cannot run under jax.jit, vmap, scan or grad; "
            "jit the loss alone and call update in a Python loop, or use "
            "lbfgs(learning_rate, linesearch=None), which compiles"
        )


def with_keywords(
    function: Callable[..., Any], extra_args: Mapping[str, Any]
) -> Callable[..., Any]:
    """Bind those of `extra_args` that `function` names, such as a batch of data."""
    if not extra_args:
        return function
    names = inspect.signature(function).parameters
    return functools.partial(function, **{k: v for k, v in extra_args.items() if k in names})


def trial_of(step: float, value: Scalar, grad: Tree, direction: Tree) -> Trial:
    """Record an evaluation. The gradient is copied, because the next may refill its buffer."""
    slope = numerics.dot(grad, direction)
    refuse_tracers(value, slope)
    return Trial(step, float(value), float(slope), numerics.copied(grad))


def try_step(
    value_and_grad_fn: ValueAndGradFn, params: Tree, direction: Tree, step: float
) -> Trial:
    """Evaluate the loss at `params + step * direction`."""
    result = value_and_grad_fn(base.apply_updates(params, numerics.scaled(step, direction)))
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"value_and_grad_fn must return (value, grads), not a {type(result).__name__}"
        )
    return trial_of(step, result[0], result[1], direction)


def violation(excess: float) -> float:
    """Return by how much `excess <= 0` fails. NaN fails it by infinity, so a search backs off."""
    return math.inf if math.isnan(excess) else max(excess, 0.0)


def step_to_retry(start: Trial, steps: list[float]) -> float:
    """Return the next search's first step, after one that found nothing at these `steps`."""
    # Along a line that does not descend, their length was not the trouble.
    return min(steps) / 2 if start.slope < 0 and math.isfinite(start.value) else steps[0]


def value_and_grad_from_state(
    value_fn: Callable[..., Scalar] | None = None,
    *,
    value_and_grad_fn: ValueAndGradFn | None = None,
) -> ValueAndGradFn:
    """Return a function that reuses a line search's last evaluation, which saves one a step.

    Call it as `f(params, *args, state=state, **keywords)`. It evaluates the loss only where `state`
    has no finite value, as at the first step. The loss must be the same function at every step.

    Args:
        value_fn: The loss alone, which is enough for JAX's arrays.
        value_and_grad_fn: Returns the loss and its gradient.
    """
    lack = "value_and_grad_from_state needs the keyword value_and_grad_fn, "
    if value_and_grad_fn is None and value_fn is None:
        raise TypeError(lack + _MEANINGS["value_and_grad_fn"])

    def value_and_grad(params: Tree, *args: Any, state: Any, **keywords: Any) -> Any:
        if not (function := value_and_grad_fn or autodiff.with_gradient(value_fn, params)):
            raise TypeError(lack + _MEANINGS["value_and_grad_fn"])
        value, grad = tree.get(state, "value"), tree.get(state, "grad")
        if value is None or grad is None:
            raise ValueError(
                "the state holds no value and gradient; use scale_by_zoom_linesearch, or "
                "scale_by_backtracking_linesearch with store_grad=True"
            )
        refuse_tracers(value)
        if math.isfinite(value):
            return value, grad
        return function(params, *args, **keywords)

    return value_and_grad
