"""Adafactor: second moments of a matrix's rows and columns, rather than of its elements."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from optimcore import tree
from optimcore.arrays import namespace, validation
from optimcore.arrays.control import call
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.arrays.wording import brief
from optimcore.transforms import (
    base,
    clipping,
    combining,
    masking,
    numerics,
    ranges,
    scaling,
    weight_decay,
)
from optimcore.transforms.momentum import ema
from optimcore.transforms.normalizing import scale_by_param_block_rms
from optimcore.tree import Tree

_MACHINE_EPSILON = {"float32": 2.0**-23, "float64": 2.0**-52}


class FactoredState(NamedTuple):
    """The number of updates, and their mean squares: by row and by column, or else by element."""

    count: Scalar
    v_row: Tree
    v_col: Tree
    v: Tree


def _power_decay(count: Scalar, exponent: Scalar = 0.8) -> Scalar:
    """Return `1 - t**-exponent`. Steps before an offset is reached all count as the first."""
    return 1 - array_namespace(count).maximum(count + 1.0, 1.0) ** -exponent


def _floored(x: Array, floor: Scalar | None) -> Array:
    least = _MACHINE_EPSILON[namespace.dtype_name(x.dtype)] if floor is None else floor
    return array_namespace(x).maximum(x, ranges.nonzero(least, x))


def _factored_root(row: Array, column: Array, axis: int, floor: Scalar | None) -> Array:
    """Return `sqrt(row * column / mean(row))`."""
    xp = array_namespace(row)
    mean = _floored(xp.mean(row, axis=axis, keepdims=True), floor)
    # Roots first: in float32, epsilon times epsilon, or over a large mean, underflows.
    return _floored(xp.sqrt(row) / xp.sqrt(mean) * xp.sqrt(column), floor)


def _offset(name: str, value: Any) -> int:
    return int(validation.real(name, value, "a whole number", float.is_integer))


@base.recorded
def scale_by_factored_rms(
    factored: bool = True,
    decay_rate: float = 0.8,
    step_offset: int = 0,
    min_dim_size_to_factor: int = 128,
    epsilon: float = 1e-30,
    decay_rate_fn: Callable[[Scalar, Scalar], Scalar] = _power_decay,
    *,
    last_axes: bool = False,
    floor: float | None = 0.0,
) -> base.GradientTransformation:
    """Divide by the root of a second moment that is kept as an outer product.

    ```
    b = 1 - t**-decay_rate
    row = b * row + (1 - b) * mean(|g|**2 + epsilon, axis=1)
    column = b * column + (1 - b) * mean(|g|**2 + epsilon, axis=0)
    u = g / sqrt(outer(row, column) / mean(row))
    ```

    An array's two longest axes are factored. A small array keeps a moment for each element.

    From Shazeer and Stern, 2018, "Adafactor: adaptive learning rates with sublinear memory cost".

    Args:
        factored: Whether to factor any array.
        decay_rate: The exponent that makes the averages lengthen.
        step_offset: Taken from the count, to start the averages anew for fine-tuning.
        min_dim_size_to_factor: The least length of both axes.
        epsilon: Added to each square.
        decay_rate_fn: Gives `b` from the count, which starts at 0, and `decay_rate`.
        last_axes: Whether to factor the last two axes instead, with PyTorch's state: the averaged
            axis stays with length 1, and unused slots are `None`.
        floor: The least value of `mean(row)` and of the root, as in PyTorch. `None` stands for the
            machine epsilon of the state's dtype.
    """
    decay_rate = validation.non_negative("decay_rate", decay_rate)
    step_offset = _offset("step_offset", step_offset)
    shortest = validation.whole("min_dim_size_to_factor", min_dim_size_to_factor)
    epsilon = validation.non_negative("epsilon", epsilon)
    if floor is not None:
        floor = validation.non_negative("floor", floor)
    if not callable(decay_rate_fn):
        raise TypeError(
            f"decay_rate_fn must be a function of the count and decay_rate, "
            f"not {brief(decay_rate_fn)}"
        )
    decay_at = _power_decay if decay_rate_fn is _power_decay else partial(call, decay_rate_fn)

    def averaged_axes(x: Array) -> tuple[int, int] | None:
        """Return the axis that `v_row` averages over and that of `v_col`, if `x` is factored."""
        shape = numerics.shape_of(x)
        if not factored or len(shape) < 2:
            return None
        axes = range(len(shape))
        *_, second, first = axes if last_axes else sorted(axes, key=shape.__getitem__)
        return (first, second) if min(shape[first], shape[second]) >= shortest else None

    def unused(param: Array) -> Array:
        return None if last_axes else numerics.init_statistic(param, (1,))

    def init_factor(which: int, param: Array) -> Array:
        if (axes := averaged_axes(param)) is None:
            return unused(param)
        shape = list(param.shape)
        shape[axes[which] : axes[which] + 1] = [1] if last_axes else []
        return numerics.init_statistic(param, tuple(shape), over=(axes[which],))

    def init(params: Tree) -> FactoredState:
        v_row, v_col = (tree.map(partial(init_factor, which), params) for which in (0, 1))
        v = tree.map(
            lambda p: unused(p) if averaged_axes(p) else numerics.init_magnitude(p), params
        )
        return FactoredState(0, v_row, v_col, v)

    def update(
        updates: Tree, state: FactoredState, params: Tree = None
    ) -> tuple[Tree, FactoredState]:
        xp = array_namespace(updates)
        decay = decay_at(state.count - step_offset, decay_rate)

        def follow_factor(which: int, g: Array, square: Array, factor: Array) -> Array:
            if (axes := averaged_axes(g)) is None or 0 in g.shape:
                return factor
            mean = xp.mean(square, axis=axes[which], keepdims=last_axes)
            return numerics.moving_average(factor, mean, decay)

        def follow_elements(g: Array, square: Array, v: Array) -> Array:
            return v if averaged_axes(g) else numerics.moving_average(v, square, decay)

        def scaled(g: Array, row: Array, column: Array, v: Array) -> Array:
            if (axes := averaged_axes(g)) is None:
                return g / _floored(xp.sqrt(v), floor)
            if 0 in g.shape:
                return g
            if not last_axes:
                row = xp.expand_dims(row, axis=axes[0])
                column = xp.expand_dims(column, axis=axes[1])
            return g / _factored_root(row, column, axes[1], floor)

        moment = tree.map(
            lambda g, row, v: row if averaged_axes(g) else v, updates, state.v_row, state.v
        )
        updates = ranges.bounded(updates, moment, summed=True)
        squares = tree.map(numerics.abs_square, updates)
        if not namespace.is_known_zero(epsilon):
            squares = tree.map(lambda square: square + epsilon, squares)
        moments = (
            tree.map(partial(follow_factor, 0), updates, squares, state.v_row),
            tree.map(partial(follow_factor, 1), updates, squares, state.v_col),
            tree.map(follow_elements, updates, squares, state.v),
        )
        stored = tree.cast_like(moments, (state.v_row, state.v_col, state.v))
        return tree.map(scaled, updates, *moments), FactoredState(state.count + 1, *stored)

    return base.GradientTransformation(init, update)


@base.recorded
def adafactor(
    learning_rate: base.ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: float = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: float | None = 1.0,
    momentum: float | None = None,
    dtype_momentum: Any = np.float32,
    weight_decay_rate: base.ScalarOrSchedule | None = None,
    eps: float = 1e-30,
    factored: bool = True,
    weight_decay_mask: masking.MaskOrFn = None,
) -> base.GradientTransformationExtraArgs:
    """Adafactor: adaptive steps, with next to no state for large matrices.

    ```
    r = scale_by_factored_rms(g)
    r = r / max(1, rms(r) / clipping_threshold)
    u = -learning_rate * max(rms(p), 1e-3) * r - weight_decay_rate * p
    ```

    From Shazeer and Stern, 2018, "Adafactor: adaptive learning rates with sublinear memory cost".
    Arguments not listed below are those of `scale_by_factored_rms`.

    Args:
        learning_rate: A number or a schedule. `None` is a rate of 1.
        decay_offset: Taken from the count, to start that average anew for fine-tuning.
        multiply_by_parameter_scale: Whether steps are relative to `rms(p)`.
        clipping_threshold: The largest `rms(r)` of an array, or `None` for no limit.
        momentum: If given, the decay of a moving average of the steps, which takes their place.
        dtype_momentum: The dtype of that average.
        weight_decay_rate: A number or a schedule. The learning rate does not multiply it.
        eps: Added to each square.
        weight_decay_mask: Which parameters decay, as for `masked`.
    """
    offset, eps = _offset("decay_offset", decay_offset), validation.non_negative("eps", eps)
    links = [scale_by_factored_rms(factored, decay_rate, offset, min_dim_size_to_factor, eps)]
    if clipping_threshold is not None:
        threshold = validation.positive("clipping_threshold", clipping_threshold)
        links.append(clipping.clip_by_block_rms(threshold))
    if learning_rate is not None:
        links.append(scaling.scale_by_learning_rate(learning_rate, flip_sign=False))
    if multiply_by_parameter_scale:
        links.append(scale_by_param_block_rms())
    if momentum is not None:
        links.append(
            ema(validation.fraction("momentum", momentum, each=True), False, dtype_momentum)
        )
    if weight_decay_rate is not None:
        if not callable(weight_decay_rate):
            validation.non_negative("weight_decay_rate", weight_decay_rate, each=True)
        links.append(weight_decay.add_decayed_weights(weight_decay_rate, weight_decay_mask))
    return combining.chain(*links, scaling.scale(-1.0))
