"""Closures: the one that gives a step its gradients, and the trials of a line search."""

import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any

from optimcore import tree
from optimcore.arrays.interrupts import Deliver, Interception, uninterrupted
from optimcore.arrays.namespace import is_array
from optimcore.optimizers.state.flat import own_copy
from optimcore.optimizers.step import nonfinite
from optimcore.params import checks, frameworks, sparse
from optimcore.params.parameters import Parameters
from optimcore.tree import Tree


def evaluate(closure: Callable[..., Any], parameters: Parameters) -> tuple[Any, Tree]:
    """Return the loss, and the gradients unless they went to `.grad`."""
    if parameters.objects is not None:
        # As PyTorch's optimizers do, since a step is often called under `no_grad`.
        torch = sys.modules.get("torch")
        with torch.enable_grad() if torch else contextlib.nullcontext():
            return closure(), None
    result = closure(parameters.for_closure)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            "for plain arrays, closure(params) must return (loss, grads), "
            f"not a {type(result).__name__}"
        )
    return result[0], result[1]


def loss_value(loss: Any) -> Any:
    """Return a loss as a float or an array, without a framework's wrapping."""
    loss = (
        loss.detach() if is_array(loss) and hasattr(loss, "detach") else frameworks.unwrapped(loss)
    )
    return float(loss) if type(loss) is int else loss


def is_nonfinite(loss: Any) -> bool:
    """Whether a loss of any framework is a NaN or an infinity."""
    if isinstance(loss, float):
        return not math.isfinite(loss)
    return not nonfinite.all_finite([loss_value(loss)])


def trial_function(closure: Callable[..., Any], parameters: Parameters) -> Callable[..., Any]:
    """Return the `value_and_grad_fn` of a rule that tries points. It leaves no trace of them."""

    def value_and_grad(point: Tree, **unused: Any) -> tuple[Any, Tree]:
        arrays = checks.checked_parameters(parameters)
        kept = list(map(own_copy, arrays))
        try_point = parameters.prepare_write(
            arrays, dict(enumerate(parameters.from_trees([point])))
        )
        put_back = parameters.prepare_write(arrays, dict(enumerate(kept)))

        def intercept(deliver: Deliver, frame: Any) -> None:
            """A signal handler may save or raise, so it must find the step not begun."""
            with uninterrupted():
                put_back()
            try:
                deliver()
            except BaseException:
                signals.stop()
                raise
            if is_trying:
                try_point()

        is_trying, signals = True, Interception(intercept)
        try:
            signals.start()
            try_point()
            loss, grads = evaluate(closure, parameters)
            raw = parameters.read(grads)[len(arrays) :]
            specs = map(checks.spec_of, kept)
            # Copies, since a closure may refill its buffers or return a parameter.
            gradients = [
                tree.zeros_like(array) if gradient is None else own_copy(gradient, like=array)
                for array, gradient in zip(
                    kept, map(sparse.checked_dense, parameters.names, raw, specs), strict=True
                )
            ]
            return own_copy(loss_value(loss)), parameters.as_trees(gradients)[0]
        finally:
            is_trying = False
            try:
                put_back()
            finally:
                signals.stop()

    return value_and_grad
