"""Broadcasts, reductions along axes and an element's index: fused equals eager."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optimcore as oc
from tests.engine import strategies
from tests.engine.helpers import TOLERANCES, assert_fuses_to_eager, assert_trees_close, to_host
from tests.engine.strategies import laid_out

REDUCTIONS = {
    "sum": lambda xp, x, **how: xp.sum(x, **how),
    "mean": lambda xp, x, **how: xp.mean(x * x, **how),
    "max": lambda xp, x, **how: xp.max(x, **how),
    "min": lambda xp, x, **how: x.min(**how),
    "norm": lambda xp, x, **how: xp.sqrt(xp.sum(x * x, **how)),
    "any": lambda xp, x, **how: xp.astype(xp.any(x > 1, **how), x.dtype),
}


def factored(reduce, axes, keepdims):
    """A rule that keeps a reduction in its state, and broadcasts the old and the new one."""

    def of(x):
        return reduce(oc.array_namespace(x), x, axis=axes, keepdims=keepdims)

    def update(g, old, p=None):
        xp, new = oc.array_namespace(g), 0.5 * old + of(g)
        a, b = (x if keepdims else xp.expand_dims(x, axis=axes) for x in (old, new))
        wave = xp.astype(oc.flat_index(g), g.dtype) / max(g.size, 1)
        return 0.1 * g / (1 + abs(b)) + 0.1 * a * wave, new

    return oc.per_leaf(oc.GradientTransformation(lambda p: of(oc.tree.zeros_like(p)), update))


@st.composite
def cases(draw):
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 17, 35, 0]), min_size=1, max_size=3)))
    axes = tuple(sorted(draw(st.sets(st.sampled_from(range(len(shape))), min_size=1))))
    names = ["sum", "norm", "any"] if 0 in shape else list(REDUCTIONS)
    layouts = draw(st.lists(strategies.layouts, min_size=2, max_size=2))
    return shape, axes, draw(st.sampled_from(names)), draw(st.booleans()), layouts


def compare(shape, axes, name, keepdims, layouts, dtype="float32", xp=np):
    start, *grads = np.random.default_rng(0).normal(size=(4, 2, *shape)).astype(dtype)
    results = []
    for fused in (True, False):
        params = [laid_out(x.copy(), layouts[0], xp) for x in start]
        opt = oc.Optimizer(params, factored(REDUCTIONS[name], axes, keepdims), fused=fused)
        for step, (first, second) in enumerate(grads):
            opt.step([laid_out(first, layouts[1], xp), None if step == 1 else xp.asarray(second)])
        results.append((params, opt.state, opt.step_info()))
    assert_trees_close(results[0][:2], results[1][:2], TOLERANCES[dtype])
    return results[0]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(cases())
def test_any_axes_shapes_and_strides(case):
    compare(*case)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((70, 300), (0,)), ((70, 300), (1,)), ((3, 5, 7), (1, 2)), ((3, 5, 1, 7), (0, 1, 2))],
)
def test_the_first_and_the_last_axes_need_no_library(shape, axes):
    *_, info = compare(shape, axes, "mean", False, strategies.LAYOUTS[:2], "float64")
    assert not info.library_calls


@pytest.mark.parametrize("shape", [(700, 301), (3, 70001), (40000, 3)])
def test_neither_threads_nor_layout_change_a_bit(shape):
    start, gradient = np.random.default_rng(0).normal(size=(2, *shape)).astype("float32")
    results, before = [], oc.get_num_threads()
    try:
        for threads, layout in zip((1, 2, 3), strategies.LAYOUTS, strict=False):
            oc.set_num_threads(threads)
            opt = oc.Adafactor(params := laid_out(start.copy(), layout), fused=True)
            opt.step(laid_out(gradient, layout))
            results.append(params)
    finally:
        oc.set_num_threads(before)
    np.testing.assert_array_equal(results[1:], [results[0]] * 2)
    oc.Adafactor(start, fused=False).step(gradient)
    np.testing.assert_allclose(results[0], start, atol=1e-6)


def test_nan_stays_in_its_line_and_its_column():
    w, g = np.zeros((70, 40)), np.ones((70, 40))
    g[66, 37] = np.nan
    rule = oc.stateless(lambda g, p: g.max(axis=0) + g.min(axis=1)[:, None])
    oc.Optimizer(w, rule, check_finite=False, fused=True).step(g)
    assert np.isnan(w).sum() == 70 + 40 - 1


def test_a_square_matrix_takes_one_vector_both_ways():
    rule = oc.stateless(lambda g, p: [(v := g[0].sum(axis=0))[:, None] - v[None] * p[0][0]])
    assert_fuses_to_eager(rule, [(19, 19)])


@pytest.mark.parametrize("rule", [oc.adafactor(0.1, 4), oc.sm3(0.1), oc.adaptive_grad_clip(0.1)])
def test_factored_rules_are_one_native_call(rule):
    opt = assert_fuses_to_eager(rule, [(20, 30), (30, 5), (7,), (1, 9)])
    assert not opt.step_info().library_calls


def check_index(xp):
    for dtype in ("int32", "int64"):
        w = laid_out(np.zeros((300, 201)), strategies.LAYOUTS[1], xp)
        rule = oc.stateless(lambda g, p, dtype=dtype: g * oc.flat_index(g, dtype))
        opt = oc.Optimizer(w, rule, fused=True)
        opt.step(xp.ones(w.shape))
        np.testing.assert_array_equal(to_host(w).ravel(), np.arange(w.size))
        assert opt.step_info().bytes_per_element == 24


def test_the_index_counts_in_c_order_and_takes_no_memory():
    check_index(np)
    with pytest.raises(ValueError, match="int32 or int64"):
        oc.flat_index(np.ones(2), "float32")
