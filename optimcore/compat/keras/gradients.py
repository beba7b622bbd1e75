"""Gradients without a tape: from a loss's `backward`, or as the caller pairs them."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from optimcore import tree
from optimcore.arrays.namespace import Array
from optimcore.arrays.wording import brief
from optimcore.params import checks, clearing, frameworks, sparse
from optimcore.params.forms import checked_tree
from optimcore.params.parameters import Parameters

Pairs = list[tuple[Array, Any]]


def listed(var_list: Any) -> list[Any]:
    """Return the variables of a nest, an iterable or a model."""
    return list(tree.leaves(checked_tree(var_list)))


def array_of(variable: Any) -> Array:
    """Return what a variable holds now."""
    if adapter := frameworks.registered_adapter(variable):
        return adapter.read(variable)[0]
    return frameworks.unwrapped(variable.data) if frameworks.is_parameter(variable) else variable


def device_and_dtype(variable: Any) -> tuple[str, Any]:
    """Return a variable's key in `apply_state`. As in TensorFlow, the device is a string."""
    array = array_of(variable)
    return str(getattr(array, "device", "cpu")), array.dtype


def is_constrained(variable: Any) -> bool:
    """Whether a variable has a function as its `constraint`."""
    return callable(getattr(variable, "constraint", None))


def evaluated(loss: Any, var_list: Any) -> tuple[Any, list[Any]]:
    """Return the loss and the variables, either of which may be given as a function."""
    loss = loss() if callable(loss) else loss
    is_function = callable(var_list) and frameworks.named_parameters(var_list) is None
    return loss, listed(var_list() if is_function else var_list)


def differentiate(loss: Any, variables: list[Any]) -> Pairs:
    """Return each variable after its gradient, which holds nothing of an earlier pass."""
    if not callable(getattr(loss, "backward", None)):
        raise TypeError(
            f"the loss is a {type(loss).__name__}, which has no backward(), and there is no tape; "
            "compute the gradients yourself and call apply_gradients(zip(grads, variables))"
        )
    if not all(map(frameworks.is_parameter, variables)):
        raise TypeError(
            "plain arrays have no .grad for backward() to fill; pass the framework's own "
            "parameters, or call apply_gradients(zip(grads, variables))"
        )
    for variable in variables:
        clearing.clear_gradient(variable)
    loss.backward()
    return [(_gradient_of(variable), variable) for variable in variables]


def _gradient_of(variable: Any) -> Array:
    adapter = frameworks.registered_adapter(variable)
    return adapter.read(variable)[1] if adapter else frameworks.unwrapped(variable.grad)


def offered(arguments: Any, variables: list[Any]) -> Iterator[Any]:
    """Yield all that `step` might take for a gradient: its arguments, and each `.grad`."""
    yield from tree.leaves(arguments)
    yield from map(_gradient_of, filter(frameworks.is_parameter, variables))


def label(variable: Any, position: int) -> str:
    """Return what a message calls a variable."""
    return str(getattr(variable, "name", None) or position)


def paired(grads_and_vars: Iterable[Any]) -> tuple[list[Array], list[Any]]:
    """Return the gradients, of which some may be `None`, and their variables, each once."""
    grads: dict[int, Array] = {}
    variables = []
    for position, pair in enumerate(grads_and_vars):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(
                f"item {position} of grads_and_vars is a {type(pair).__name__}, and must be a pair "
                "(gradient, variable); pass zip(grads, variables)"
            )
        grad, variable = pair
        if type(grad) is not np.ndarray:  # Asking costs as much as a small tensor's update.
            grad = frameworks.unwrapped(grad)
        if (key := id(variable)) not in grads:
            variables.append(variable)
            grads[key] = grad
        elif grads[key] is None:
            grads[key] = grad
        elif grad is not None and grads[key] is not grad:
            raise ValueError(
                f"variable {label(variable, position)!r} is listed twice and got two gradients; "
                "pass their sum once"
            )
    if not variables:
        raise ValueError("No gradients provided for any variable: a zip can be used only once")
    return list(grads.values()), variables


def returned(hook: str, pairs: Any) -> Pairs:
    """Return what a hook gave as a list, without the gradients that it set to `None`."""
    if not isinstance(pairs, Iterable):
        raise TypeError(f"{hook} must return pairs (gradient, variable), not {brief(pairs)}")
    if not (pairs := list(pairs)):
        return []
    return [pair for pair in zip(*paired(pairs), strict=True) if pair[0] is not None]


def present(grads: list[Array], variables: list[Any], stacklevel: int = 4) -> dict[int, Array]:
    """Return the gradients that are not `None`, by the `id` of their variable."""
    missing = [label(variables[i], i) for i, grad in enumerate(grads) if grad is None]
    if not missing:
        return dict(zip(map(id, variables), grads, strict=True))
    if len(missing) == len(grads):
        raise ValueError(f"No gradients provided for any variable: those of {missing} are None")
    message = f"Gradients do not exist for variables {missing}; they are left as they are"
    warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
    return {id(v): grad for grad, v in zip(grads, variables, strict=True) if grad is not None}


def is_trainable(variable: Any) -> bool:
    """Whether a variable would be accepted, if it had a gradient."""
    try:
        return checked_specs(Parameters([[variable]], grouped=False)) != [None]
    except (TypeError, ValueError):
        return False


def checked(parameters: Parameters, grads: list[Array]) -> list[Array]:
    """Check one gradient or `None` a parameter, as a step does, and return arrays or `Rows`."""
    return list(map(sparse.checked, parameters.names, grads, checked_specs(parameters)))


def checked_specs(parameters: Parameters) -> list[Any]:
    """Check the variables, and describe them."""
    if parameters.scalars:
        raise TypeError(
            "these variables hold Python numbers, which have no slots; use a class such as "
            "optimcore.Adam, which takes them as one vector"
        )
    return checks.specs_of(checks.checked_parameters(parameters))
