"""PyTorch's functions that clip `.grad` itself. The option `clip_norm` saves a pass over them."""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

from optimcore import tree
from optimcore.arrays import memory, validation
from optimcore.arrays.cuda import readable
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.namespace import Array, array_namespace, astype, at_least_float32, is_complex
from optimcore.params import checks, frameworks
from optimcore.params.forms import checked_tree, split_groups
from optimcore.params.parameters import Parameters, is_fresh_copy
from optimcore.transforms.clipping import clip, scale_to_norm
from optimcore.tree.norms import wide_norm


def clip_grad_norm_(
    parameters: Any,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> float:
    """Multiply every `.grad` by `min(1, max_norm / (norm + 1e-6))`, and return that norm.

    A gradient that is read-only, or shares memory with another or with a parameter, is rebound.

    Args:
        parameters: Objects with `.grad`, in any form that `Optimizer` takes.
        max_norm: The largest norm of all gradients together.
        norm_type: The order of the norm; `"inf"` for the largest magnitude.
        error_if_nonfinite: Whether to raise, and change nothing, if the norm is not finite.
        foreach: Ignored.
    """
    max_norm = validation.positive("max_norm", max_norm)
    order = validation.positive("norm_type", math.inf if norm_type == "inf" else norm_type)
    gradients, replace = _gradients(parameters)
    norm = _norm(tree.leaves(gradients), order)
    if error_if_nonfinite and not math.isfinite(norm):
        raise ValueError(
            f"the norm of the gradients is {norm}, so they cannot be clipped; skip this step, or "
            "pass error_if_nonfinite=False"
        )
    if not norm + 1e-6 <= max_norm:
        replace(lambda gradient: scale_to_norm(gradient, norm + 1e-6, max_norm))
    return norm


def clip_grad_value_(parameters: Any, clip_value: float, foreach: bool | None = None) -> None:
    """Limit each element of every `.grad` to `[-clip_value, clip_value]`.

    It takes `parameters` and `foreach`, and rebinds gradients, as `clip_grad_norm_` does.
    """
    limit = clip(validation.positive("clip_value", clip_value))
    gradients, replace = _gradients(parameters)
    if any(map(is_complex, tree.leaves(gradients))):
        raise TypeError("complex gradients have no order to clip by; use clip_grad_norm_")
    replace(lambda gradient: limit.update(gradient, None)[0])


def _norm(gradients: list[Array], order: float) -> float:
    if order == 2:
        return float(readable(wide_norm(gradients)))
    sizes = [abs(at_least_float32(g)) for g in gradients if 0 not in g.shape]
    peaks = [float(readable(array_namespace(size).max(size))) for size in sizes]
    peak = math.nan if any(map(math.isnan, peaks)) else max(peaks, default=0.0)
    if order == math.inf or not 0 < peak < math.inf:
        return peak
    powers = (float(readable(array_namespace(size).sum((size / peak) ** order))) for size in sizes)
    return float(peak * sum(powers) ** (1 / order))


def _can_overwrite(gradient: Array, raw: Any) -> bool:
    is_plain = checks.is_floating(gradient) and not memory.is_broadcast(gradient)
    return is_plain and memory.is_writable(raw)


def _gradients(given: Any) -> tuple[list[Array], Callable[[Callable[[Array], Array]], None]]:
    """Return the checked gradients, and a function that maps them to new values."""
    is_fresh = (
        inspect.isgenerator(given) and inspect.getgeneratorstate(given) == inspect.GEN_CREATED
    )
    listed = list(map(checked_tree, split_groups(given)[0]))
    if not tree.leaves(listed):
        if isinstance(given, Iterator) and not is_fresh:
            raise ValueError(
                "parameters is an iterator that is used up, so nothing would be clipped; call "
                "model.parameters() again, or keep a list"
            )
        return [], lambda change: None
    parameters = Parameters(listed, grouped=len(listed) > 1, will_write=False)
    objects = parameters.objects
    if objects is None:
        raise TypeError("plain arrays have no .grad; use the option clip_norm or clip_value")
    values = parameters.read(None)
    arrays = checks.checked_parameters(parameters, values[: len(objects)])
    specs = (None if array is None else checks.spec_of(array) for array in arrays)
    raw = values[len(objects) :]
    gradients = list(map(checks.checked_gradient, parameters.names, raw, specs))

    def replace(change: Callable[[Array], Array]) -> None:
        shared = {i for pair in memory.overlaps(gradients + arrays) for i in pair}
        copies = map(is_fresh_copy, raw, parameters.read(None)[len(objects) :])
        shared.update(i for i, is_copy in enumerate(copies) if is_copy)
        rebound = {
            i
            for i, gradient in enumerate(gradients)
            if gradient is not None and (i in shared or not _can_overwrite(gradient, raw[i]))
        }
        for i in sorted(rebound):
            if not frameworks.can_write_gradient(objects[i]):
                raise TypeError(
                    f"the gradient of {parameters.names[i]!r} is read-only, shared or a copy, and "
                    f"a {type(objects[i]).__name__} cannot be given another; use the optimizer's "
                    "option clip_norm or clip_value"
                )
        with uninterrupted():
            for i, gradient in enumerate(gradients):
                if gradient is None:
                    continue
                is_float = checks.is_floating(gradient)
                new = change(gradient if is_float else astype(gradient, arrays[i].dtype))
                if i not in rebound:
                    gradient[...] = new
                    if type(objects[i]) is frameworks.Scalars:
                        objects[i].grad = gradient
                else:
                    frameworks.write_gradient(objects[i], new)

    return gradients, replace
