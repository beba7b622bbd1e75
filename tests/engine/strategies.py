"""Random rules, shapes and layouts."""

import numpy as np
from hypothesis import strategies as st

import optimcore as oc
from tests.engine.helpers import leafwise

# Each keeps its values moderate, so that rounding is not amplified.
UNARY = [
    lambda xp, x: -x,
    lambda xp, x: abs(x),
    lambda xp, x: 0.3 * x + 0.1,
    lambda xp, x: xp.tanh(x),
    lambda xp, x: xp.sqrt(1 + x * x),
    lambda xp, x: xp.clip(x, -0.5, 0.7),
    lambda xp, x: x / (1 + xp.linalg.vector_norm(x)),
    lambda xp, x: x - xp.sum(x) / (1 + x.size),
    lambda xp, x: x - xp.sum(x, axis=0) / (1 + x.size) if x.ndim else x,
    lambda xp, x: x / (1 + xp.linalg.vector_norm(x, axis=-1, keepdims=True)) if x.ndim else x,
    lambda xp, x: xp.where(oc.flat_index(x) < 5, x, -x),
    lambda xp, x: xp.flip(x) if x.ndim else x,
]
BINARY = [
    lambda xp, x, y: (x + y) / 2,
    lambda xp, x, y: x - y,
    lambda xp, x, y: x * y / (1 + abs(y)),
    lambda xp, x, y: xp.maximum(x, y),
    lambda xp, x, y: xp.where(x < y, x, y),
]


def _applied(function, *operands):
    return lambda xp, inputs: function(xp, *(operand(xp, inputs) for operand in operands))


expressions = st.recursive(
    st.integers(0, 2).map(lambda position: lambda xp, inputs: inputs[position]),
    lambda inner: (
        st.builds(_applied, st.sampled_from(UNARY), inner)
        | st.builds(_applied, st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=5,
)


def _rule(step, slot):
    return leafwise(lambda xp, *inputs: (0.1 * step(xp, inputs), slot(xp, inputs)))


rules = st.builds(_rule, expressions, expressions)
shapes = st.lists(st.sampled_from([0, 1, 2, 3, 8, 17, 40]), max_size=3).map(tuple)
LAYOUTS = ["contiguous", "transposed", "reversed", "sliced", "permuted"]
layouts = st.sampled_from(LAYOUTS)


def laid_out(values, layout, xp=np):
    """Return a new array of these values, with other strides."""
    if layout == "contiguous" or not values.ndim:
        return xp.array(values)
    if layout == "transposed":
        return xp.array(values, order="F")
    if layout == "reversed":
        return xp.array(values[..., ::-1], order="C")[..., ::-1]
    if layout == "sliced":
        return xp.array(np.repeat(values, 2, axis=0))[::2]
    return xp.moveaxis(xp.array(np.moveaxis(values, 0, -1), order="C"), -1, 0)
