"""`zero_grad`: clear gradients in the way that their framework needs."""

import inspect
from typing import Any

import numpy as np

from optimcore import tree
from optimcore.arrays import memory, tensors
from optimcore.arrays.namespace import Array, is_array
from optimcore.params import frameworks, sparse_formats
from optimcore.params.checks import is_floating
from optimcore.params.frameworks import unwrapped
from optimcore.params.param import Param
from optimcore.params.parameters import Parameters, is_fresh_copy

_clears_itself: dict[type, bool] = {}
"""Whether the `zero_grad()` of a class was seen to clear a gradient."""


def clear_gradients(parameters: Parameters, set_to_none: bool, in_place: bool = True) -> None:
    """Clear every `.grad`. Zeros go into the old array if `in_place`, and if that is safe."""
    objects = parameters.objects or ()
    if set_to_none:
        for parameter in objects:
            if type(parameter) is Param or parameters.are_tensors:
                parameter.grad = None
            else:
                clear_gradient(parameter)
    elif left := [p for p in objects if not _cleared_by_framework(p) and p.grad is not None]:
        _zero(left, parameters.data(), in_place)


def clear_gradient(parameter: Any) -> None:
    """Set one `.grad` to `None`, unless its framework has a way of its own."""
    if not (_cleared_by_framework(parameter) or _cleared_by_method(parameter)):
        parameter.grad = None


def _cleared_by_framework(parameter: Any) -> bool:
    """Clear the gradient of a framework that has only one way to, whatever `set_to_none` is."""
    adapter = frameworks.registered_adapter(parameter)
    if adapter and adapter.clear:
        adapter.clear(parameter)
    elif method := getattr(parameter, "cleargrad", None) or getattr(parameter, "null_grad", None):
        method()
    elif adapter:
        if hasattr(parameter, "grad"):
            parameter.grad = None
        elif adapter.pair(parameter)[1] is not None:
            raise TypeError(
                f"a {type(parameter).__name__} has no .grad to set to None; pass clear to "
                "optimcore.register_parameter_type"
            )
    elif frameworks.is_scalar(parameter):
        parameter.grad = 0
    else:
        return False
    return True


def _cleared_by_method(parameter: Any) -> bool:
    """Call the parameter's own `zero_grad()`. The name alone is not trusted, so watch it once."""
    method, kind = getattr(parameter, "zero_grad", None), type(parameter)
    if not callable(method) or parameter.grad is None or _clears_itself.get(kind) is False:
        return False
    if kind in _clears_itself:
        method()
        return True
    try:
        inspect.signature(method).bind()
    except TypeError:
        return _clears_itself.setdefault(kind, False)
    except ValueError:  # A compiled method may have no signature.
        pass
    was_clear = _is_clear(parameter)
    method()
    return was_clear or _clears_itself.setdefault(kind, _is_clear(parameter))


def _is_clear(parameter: Any) -> bool:
    gradient = unwrapped(parameter.grad)
    if sparse_formats.is_sparse(gradient):
        gradient = sparse_formats.entries_of(gradient).values
    return not np.any(memory.to_numpy(gradient) if is_array(gradient) else gradient)


def _zero(objects: list[Any], data: list[Any], in_place: bool) -> None:
    gradients = [_overwritable(parameter) if in_place else None for parameter in objects]
    # A backward pass may give two parameters one gradient, or give one a parameter's own array.
    shared = _sharing([*gradients, *data])
    for position, (parameter, gradient) in enumerate(zip(objects, gradients, strict=True)):
        if gradient is None or position in shared:
            frameworks.write_gradient(parameter, _new_zeros(parameter))
        else:
            with tensors.writing(gradient):
                gradient[...] = 0


def _new_zeros(parameter: Any) -> Any:
    """A sparse gradient stays so. Added to dense zeros, the next one would list every row."""
    data, gradient = unwrapped(parameter.data), unwrapped(parameter.grad)
    if is_array(data) and sparse_formats.is_sparse(gradient):
        return sparse_formats.emptied(gradient, data)
    return tree.zeros_like(data)


def _overwritable(parameter: Any) -> Array:
    """Return the gradient's array, if zeros in it would serve the next backward pass."""
    gradient = unwrapped(parameter.grad)
    if type(gradient) is np.ndarray:
        fits = gradient.flags.writeable and (gradient.dtype.kind == "f" or is_floating(gradient))
    else:
        is_special = sparse_formats.is_sparse(gradient) or getattr(gradient, "requires_grad", False)
        fits = not is_special and memory.is_writable(gradient) and is_floating(gradient)
        fits = fits and memory.extent(gradient) is not None  # Without it, sharing cannot be seen.
    if not fits or gradient.shape != getattr(unwrapped(parameter.data), "shape", None):
        return None
    is_own = not (
        memory.is_broadcast(gradient) or is_fresh_copy(gradient, unwrapped(parameter.grad))
    )
    return gradient if is_own else None


def _sharing(arrays: list[Any]) -> set[int]:
    """Return the positions of the arrays that share memory with another."""
    present = [x for x in arrays if x is not None]
    are_owners = all(type(x) is np.ndarray and x.flags.owndata for x in present)
    if are_owners and len(set(map(id, present))) == len(present):
        return set()
    return {position for pair in memory.overlaps(arrays) for position in pair}
