"""Expressions over arrays, 0-d arrays and Python numbers, and their fused and eager outcomes."""

# ruff: noqa: SIM905

import math
import warnings

import numpy as np
from hypothesis import strategies as st

import optimcore as oc

SPECIAL = [0.0, -0.0, 1.0, -1.5, 0.25, 3.0, math.inf, -math.inf, math.nan]
INPUTS = {
    "f4": np.array(SPECIAL, np.float32),
    "f8": np.array(SPECIAL[::-1]),
    "plain": np.arange(-4.0, 5.0),
    "i4": np.array([0, 1, -1, 2, -7, 5, 2**31 - 1, -(2**31), 3], np.int32),
    "i8": np.array([0, 1, -1, 2, -7, 2**60 + 1, 2**53 + 1, 3, 9]),
    "mask": np.arange(9) % 3 == 0,
    "s4": np.array(-2.5, np.float32),
    "s8": np.array(-0.0),
    "low": np.array(-math.inf),
    "n4": np.array(2**31 - 1, np.int32),
    "n8": np.array(-7),
    "n0": np.array(0),
    "flag": np.array(True),
    "zero": 0,
    "three": 3,
    "minus": -2,
    "large": 2**53 - 1,
    "wide": 2**32,
    "rate": 0.5,
    "nought": 0.0,
    "negative": -1.5,
    "huge": 1e300,
    "infinite": math.inf,
    "yes": True,
    "no": False,
}
_CONSTANTS = "0 1 2 -1 -2 0.5 -0.5 0.0 2.5 True 2**40 np.float32(2) np.int64(3)"
_UNARY = """abs sign sqrt exp log floor ceil square reciprocal negative positive isnan isinf
isfinite logical_not real conj round sum mean max min any all count_nonzero zeros_like ones_like
asarray copy linalg.norm linalg.vector_norm prod nan_to_num bitwise_invert"""
_BINARY = """add subtract multiply divide maximum minimum floor_divide remainder less equal
not_equal greater_equal logical_and logical_or logical_xor bitwise_and vdot full_like
bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"""
_DTYPES = ["bool", "np.int32", "np.int64", "np.float32", "np.float64"]
FORMS = [
    *(f"({sign}{{}})" for sign in ("-", "+", "~", "not ")),
    *(f"({{}} {op} {{}})" for op in "+ - * / // % & | ^ < >= == != >>".split() * 3),
    *(f"({{}} ** {power})" for power in "0 1 2 3 -1 -2 0.5 -0.5 rate three minus".split()),
    *(f"{xp}.{name}({{}})" for xp in ("xp", "np") for name in _UNARY.split()),
    *(f"{xp}.{name}({{}}, {{}})" for xp in ("xp", "np") for name in _BINARY.split()),
    *(f"{xp}.{name}({{}}, {{}}, {{}})" for xp in ("xp", "np") for name in ("where", "clip")),
    *(f"xp.{name}({{}}, dtype={x})" for name in ("sum", "mean", "asarray") for x in _DTYPES),
    *(f"({{}}).astype({dtype})" for dtype in _DTYPES),
    *(f"({{}}).{name}(axis={axis})" for name in ("sum", "max", "mean") for axis in (0, 1, -1, ())),
    *"""abs({}) ({}).sum(keepdims=True) ({}).max(initial=2) xp.sum({},where=mask) divmod({},{})[1]
    ({}).size ({}).real ({}).T ({}).copy() hasattr({},'shape') hasattr({},'__len__') (({})<<three)
    ({}).reshape(-1) xp.pow({},2) np.power({},0.5) max({},{}) ({})[0]""".split(),
]


@st.composite
def expressions(draw, depth=2):
    if depth == 0 or draw(st.integers(0, 2 + 5 * (depth - 1))) < 1:
        return f"({draw(st.sampled_from([*INPUTS, *INPUTS, *_CONSTANTS.split()]))})"
    form = draw(st.sampled_from(FORMS))
    return form.format(*(draw(expressions(depth - 1)) for _ in range(form.count("{}"))))


def outcome(text, fused):
    """Return the value of `text` in a rule, or the type of its error, and whether it fused."""
    scope = {"np": np}
    exec(f"def evaluate(xp, {', '.join(INPUTS)}):\n    return {text}", scope)
    evaluate = scope["evaluate"]

    def update(grads, state, params):
        return grads, (state[0], evaluate(oc.array_namespace(grads), **state[0]))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            first = evaluate(oc.array_namespace(), **INPUTS)
            first = np.zeros_like(first) if hasattr(first, "dtype") else type(first)()
        except Exception:
            first = 0.0
        rule = oc.GradientTransformation(lambda params: (INPUTS, first), update)
        optimizer = oc.Optimizer([np.ones(1)], rule, fused=fused)
        try:
            optimizer.step([np.ones(1)])
        except Exception as error:
            return type(error), False
        return optimizer.state[1], fused is not False and optimizer.step_info().fused


def assert_same_outcome(text):
    """Return whether it fused."""
    (actual, is_fused), (expected, _) = outcome(text, fused=None), outcome(text, fused=False)
    assert type(actual) is type(expected), (text, actual, expected)
    if isinstance(expected, type) or type(expected) is int:
        assert actual == expected, (text, actual, expected)
        return is_fused
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), text
    if expected.dtype.kind in "fc":
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=text)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=text)
    return is_fused
