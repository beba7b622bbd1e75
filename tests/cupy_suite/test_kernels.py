"""Operations, layouts and dtypes."""

import ml_dtypes
import numpy as np
import pytest

import optimcore as oc
from tests.cupy_suite.device import cp
from tests.engine.formulas import BETWEEN_KERNELS, IN_KERNELS
from tests.engine.helpers import TOLERANCES, assert_trees_close, leafwise, run, to_host
from tests.engine.integers import assert_integers_are_numpys
from tests.engine.strategies import LAYOUTS, laid_out

FORMULAS = IN_KERNELS | {
    name: BETWEEN_KERNELS[name] for name in ("axis sums", "view of a parameter")
}


def assert_equals_numpy(rule, shapes, dtype, **options):
    params, optimizer = run(rule, shapes, dtype, xp=cp, fused=True, **options)
    expected, reference = run(rule, shapes, dtype, fused=False, **options)
    actual, expected = oc.tree.map(
        to_host, [(params, optimizer.state), (expected, reference.state)]
    )
    assert_trees_close(actual, expected, TOLERANCES[np.dtype(dtype).name])
    return optimizer


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas(name):
    rule = leafwise(lambda xp, g, p, m: (-0.1 * m, FORMULAS[name](xp, g, p).astype(m.dtype)))
    assert_equals_numpy(rule, [(5, 7), (3, 4)], "float32")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_dtypes_and_sizes(dtype):
    shapes = [(), (0, 3), (1,), (1027,), (130, 131)]
    optimizer = assert_equals_numpy(oc.lamb(0.01), shapes, dtype, clip_norm=1.0)
    assert optimizer.state[0].mu[-1].dtype == np.promote_types(dtype, np.float32)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_wrap_and_shift_as_numpys(dtype):
    assert_integers_are_numpys(dtype, cp)


def test_16_bit_arithmetic_is_done_in_float32():
    weight = cp.asarray(np.ones(5, ml_dtypes.bfloat16))
    optimizer = oc.SGD(weight, lr=1e-4, fused=True)
    gradient = cp.asarray(np.ones(5, ml_dtypes.bfloat16))
    for _ in range(1000):
        optimizer.step(gradient)
    np.testing.assert_allclose(weight.get().astype(np.float32), 0.9, atol=2e-3)


def offset_by_one(values):
    return cp.asarray(np.append(values.dtype.type(0), values))[1:].reshape(values.shape)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "unaligned"])
@pytest.mark.parametrize("of", ["parameter", "gradient"])
def test_any_layout_gives_the_same_bits(of, layout, dtype):
    start, gradient = np.random.default_rng(0).normal(size=(2, 9, 31, 33)).astype(dtype)

    def stepped(parameter, gradient):
        params = [parameter, cp.asarray(start[0])]
        optimizer = oc.Adam(params, lr=0.1, clip_norm=1.0, fused=True)
        for grads in ([gradient, None], [None, gradient[0]], [gradient, gradient[1]]):
            optimizer.step(grads)
        return [param.get() for param in params]

    def unusual(values):
        return offset_by_one(values) if layout == "unaligned" else laid_out(values, layout, cp)

    actual = stepped(
        (unusual if of == "parameter" else cp.asarray)(start),
        (unusual if of == "gradient" else cp.asarray)(gradient),
    )
    assert_trees_close(actual, stepped(cp.asarray(start), cp.asarray(gradient)), tolerance=0)
    assert (actual[0] != start).any()


def test_huge_and_nan_gradients_under_clipping():
    weight = cp.asarray(np.zeros(4, np.float32))
    optimizer = oc.SGD(
        weight, lr=1.0, clip_norm=1.0, clip_value=1e30, check_finite=False, fused=True
    )
    optimizer.step(cp.asarray(np.full(4, 1e20, np.float32)))
    np.testing.assert_allclose(weight.get(), -0.5, rtol=1e-6)
    assert optimizer.grad_norm == pytest.approx(2e20)
    optimizer.step(cp.asarray(np.array([0, np.nan, 0, 0], np.float32)))
    assert np.isnan(optimizer.grad_norm)
    assert np.isnan(weight.get()).all()


def test_a_branch_on_the_data():
    def update(grads, state, params=None):
        factor = 0.5 if oc.global_norm(grads) > 3 else 0.1
        return oc.tree.map(lambda g: factor * g, grads), state

    rule = oc.GradientTransformation(lambda params: (), update)
    assert_equals_numpy(rule, [(4,), (5,)], "float32", steps=8)


def test_explain_shows_both_forms():
    text = run(oc.adam(0.1), [(3,)], "float32", xp=cp)[1].explain(source=True)
    assert all(word in text for word in ("cupy", "1 pass", "RawKernel", "ElementwiseKernel"))
