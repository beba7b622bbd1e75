"""Fused equals eager, over random rules, shapes, strides and missing gradients."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optimcore as oc
from tests.engine import strategies
from tests.engine.helpers import TOLERANCES, assert_trees_close
from tests.engine.strategies import laid_out

tensors = st.lists(
    st.tuples(strategies.shapes, st.sampled_from(["float32", "float64"]), strategies.layouts),
    min_size=1,
    max_size=4,
)


def compare(rule, tensors, clip_norm, data, xp=np):
    rng = np.random.default_rng(0)
    start = [rng.normal(size=shape).astype(dtype) for shape, dtype, _ in tensors]
    params = [laid_out(x, layout, xp) for x, (_, _, layout) in zip(start, tensors, strict=True)]
    expected = [xp.array(x) for x in start]
    fused = oc.Optimizer(params, rule, clip_norm=clip_norm, fused=True)
    eager = oc.Optimizer(expected, rule, clip_norm=clip_norm, fused=False)
    for _ in range(3):
        kept = data.draw(st.sets(st.sampled_from(range(len(start))), min_size=1))
        grads = [
            laid_out(rng.normal(size=x.shape).astype(x.dtype), data.draw(strategies.layouts), xp)
            if position in kept
            else None
            for position, x in enumerate(start)
        ]
        fused.step(grads)
        eager.step(grads)
    tolerance = max(TOLERANCES[dtype] for _, dtype, _ in tensors)
    assert_trees_close((params, fused.state), (expected, eager.state), tolerance)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(strategies.rules, tensors, st.sampled_from([None, 1.0]), st.data())
def test_random_rules(rule, tensors, clip_norm, data):
    compare(rule, tensors, clip_norm, data)


@pytest.mark.parametrize("layout", strategies.LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(203, 301), (70, 2500), (2, 70001), (40000, 3), (30, 41, 53)])
def test_large_tensors_give_the_same_bits_in_any_layout(shape, dtype, layout):
    start, gradient = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    params, expected = laid_out(start, layout), start.copy()
    oc.Adam(params, clip_norm=1.0, fused=True).step(laid_out(gradient, layout))
    oc.Adam(expected, clip_norm=1.0, fused=True).step(gradient)
    np.testing.assert_array_equal(params, expected)
    assert (params != start).any()
