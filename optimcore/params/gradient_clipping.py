"""PyTorch's functions that clip `.grad` itself. The option `clip_norm` saves a pass over them."""

import inspect
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from optimcore import tree
from optimcore.arrays import memory, tensors, validation
from optimcore.arrays.cuda import readable
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    Symbolic,
    array_namespace,
    astype,
    at_least_float32,
    is_complex,
    widest_float,
)
from optimcore.arrays.sparse import Rows
from optimcore.fusion.functions import FusedFunction
from optimcore.fusion.trace.tracing import Input
from optimcore.params import checks, frameworks, sparse, sparse_formats
from optimcore.params.forms import checked_tree, split_groups
from optimcore.params.parameters import Parameters, is_fresh_copy
from optimcore.transforms.clipping import clip, scale_to_norm
from optimcore.tree.norms import in_pairs, wide_norm

_EPS = 1e-6


def clip_grad_norm_(
    parameters: Any,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> float:
    """Multiply every `.grad` by `min(1, max_norm / (norm + 1e-6))`, and return that norm.

    A gradient that is read-only, or shares memory with another or with a parameter, is rebound.
    So is a sparse one, which stays sparse; its repeated rows are added up first.

    Args:
        parameters: Objects with `.grad`, in any form that `Optimizer` takes.
        max_norm: The largest norm of all gradients together.
        norm_type: The order of the norm; `"inf"` for the largest magnitude.
        error_if_nonfinite: Whether to raise, and change nothing, if the norm is not finite.
        foreach: Ignored.
    """
    max_norm = validation.positive("max_norm", max_norm)
    order = validation.positive("norm_type", math.inf if norm_type == "inf" else norm_type)
    gradients = _Gradients(parameters)
    present = tree.leaves(gradients.arrays)
    if not present:
        return 0.0
    result = memory.place_of(present[0]).empty((), widest_float(present[0]))
    is_done = gradients.fuse(_CLIP_NORM, [result], [max_norm], (order, bool(error_if_nonfinite)))
    norm = float(readable(result if is_done else _norm(present, order)))
    if error_if_nonfinite and not math.isfinite(norm):
        raise ValueError(
            f"the norm of the gradients is {norm}, so they cannot be clipped; skip this step, or "
            "pass error_if_nonfinite=False"
        )
    if not (is_done or norm + _EPS <= max_norm):
        gradients.replace(lambda gradient: scale_to_norm(gradient, norm + _EPS, max_norm))
    return norm


def clip_grad_value_(parameters: Any, clip_value: float, foreach: bool | None = None) -> None:
    """Limit each element of every `.grad` to `[-clip_value, clip_value]`.

    It takes `parameters` and `foreach`, and rebinds gradients, as `clip_grad_norm_` does.
    """
    limit = validation.positive("clip_value", clip_value)
    gradients = _Gradients(parameters)
    if any(map(is_complex, tree.leaves(gradients.arrays))):
        raise TypeError("complex gradients have no order to clip by; use clip_grad_norm_")
    if not gradients.fuse(_CLIP_VALUE, [], [limit]):
        gradients.replace(lambda gradient: _limited(gradient, limit))


def _limited(gradients: Any, limit: Scalar) -> Any:
    return clip(limit).update(gradients, None)[0]


def _scaled(arrays: list[Array], max_norm: Scalar, order: float, must_be_finite: bool) -> Any:
    """Map the gradients, and then room for their norm. A branch would read a second value."""
    gradients, xp = arrays[:-1], array_namespace(arrays)
    norm = _norm(gradients, order)
    clips = xp.logical_not(norm + _EPS <= max_norm)
    if must_be_finite:
        clips = clips & xp.isfinite(norm)
    scaled = scale_to_norm(gradients, norm + _EPS, max_norm)
    return [*(xp.where(clips, *pair) for pair in zip(scaled, gradients, strict=True)), norm]


_CLIP_NORM, _CLIP_VALUE = FusedFunction(_scaled), FusedFunction(_limited)


@np.errstate(all="ignore")
def _norm(gradients: list[Array], order: float) -> Scalar:
    if order == 2:
        return wide_norm(gradients)

    def reduced(name: str, x: Array) -> Scalar:
        value = getattr(array_namespace(x), name)(x)
        # Eagerly, the gradients may be of several libraries.
        return astype(value, np.float64) if isinstance(x, Symbolic) else float(readable(value))

    sizes = [abs(at_least_float32(g)) for g in gradients if 0 not in g.shape]
    xp = array_namespace()
    peak = in_pairs(xp.maximum, [reduced("max", size) for size in sizes], 0.0)
    if order == math.inf:
        return peak
    powers = [reduced("sum", (size / astype(peak, size.dtype)) ** order) for size in sizes]
    norm = peak * xp.pow(in_pairs(operator.add, powers, 0.0), 1 / order)
    return xp.where((peak > 0) & (peak < math.inf), norm, peak)


def _can_overwrite(gradient: Array, raw: Any) -> bool:
    is_plain = checks.is_floating(gradient) and not memory.is_broadcast(gradient)
    return is_plain and memory.is_writable(raw)


class _Gradients:
    """The checked gradients of some parameters, in `arrays`, and the ways to change them.

    Of a sparse gradient, `arrays` has the values of its distinct entries.
    """

    def __init__(self, given: Any) -> None:
        is_fresh = (
            inspect.isgenerator(given) and inspect.getgeneratorstate(given) == inspect.GEN_CREATED
        )
        listed = list(map(checked_tree, split_groups(given)[0]))
        self.arrays: list[Array] = []
        self._rebound: set[int] = set()
        self._rebuilders: dict[int, Callable[[Array], Any]] = {}
        if not tree.leaves(listed):
            if isinstance(given, Iterator) and not is_fresh:
                raise ValueError(
                    "parameters is an iterator that is used up, so nothing would be clipped; call "
                    "model.parameters() again, or keep a list"
                )
            return
        parameters = Parameters(listed, grouped=len(listed) > 1, will_write=False)
        if parameters.objects is None:
            raise TypeError("plain arrays have no .grad; use the option clip_norm or clip_value")
        self._objects, self._names = parameters.objects, parameters.names
        count, values = len(self._objects), parameters.read(None)
        data, raw = checks.checked_parameters(parameters, values[:count]), values[count:]
        self._specs = checks.specs_of(data)
        self.arrays = list(map(sparse.checked, self._names, raw, self._specs))
        for i, rows in enumerate(self.arrays):
            if type(rows) is Rows:
                entries = sparse_formats.entries_of(rows if isinstance(raw[i], Rows) else raw[i])
                place, stored = memory.place_of(data[i]), entries.values
                self.arrays[i] = stored if memory.place_of(stored) == place else place.copy(stored)
                self._rebuilders[i], raw[i] = entries.rebuild, None
        shared = {i for pair in memory.overlaps(self.arrays + data) for i in pair}
        copies = map(is_fresh_copy, raw, parameters.read(None)[count:])
        shared.update(self._rebuilders, (i for i, is_copy in enumerate(copies) if is_copy))
        self._rebound = {
            i
            for i, gradient in enumerate(self.arrays)
            if gradient is not None and (i in shared or not _can_overwrite(gradient, raw[i]))
        }

    def fuse(
        self,
        function: FusedFunction,
        results: list[Array],
        numbers: list[float],
        static: tuple[Any, ...] = (),
    ) -> bool:
        """Have kernels map the gradients and `results` in place, if all are plain. Say whether."""
        arrays = tree.leaves(self.arrays) + results
        if self._rebound or not arrays or frameworks.Scalars in map(type, self._objects):
            return False
        inputs = [Input(*checks.spec_of(x), writable=True) for x in arrays]
        is_in_one_place = len({spec.place for spec in inputs}) == 1
        if is_done := is_in_one_place and function(arrays, inputs, numbers, static):
            tensors.mark_changed(list(filter(tensors.is_tensor, arrays)))
        return is_done

    def replace(self, change: Callable[[Array], Array]) -> None:
        """Map each gradient eagerly."""
        for i in sorted(self._rebound):
            if not frameworks.can_write_gradient(self._objects[i]):
                raise TypeError(
                    f"the gradient of {self._names[i]!r} is read-only, shared, sparse or a copy, "
                    f"and a {type(self._objects[i]).__name__} cannot be given another; use the "
                    "optimizer's option clip_norm or clip_value"
                )
        with uninterrupted():
            for i, gradient in enumerate(self.arrays):
                if gradient is None:
                    continue
                owner, spec = self._objects[i], self._specs[i]
                assert spec is not None
                is_float = checks.is_floating(gradient)
                new = change(gradient if is_float else astype(gradient, spec.dtype))
                if i in self._rebuilders:
                    frameworks.write_gradient(owner, self._rebuilders[i](new))
                elif i in self._rebound:
                    frameworks.write_gradient(owner, new)
                else:
                    with tensors.writing(gradient):
                        gradient[...] = new
                    if type(owner) is frameworks.Scalars:
                        owner.grad = gradient
