"""The codec of small state, and the blocks that kernels give it."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optimcore as oc
from optimcore.optimizers.state import codes

NOISES = [np.array([x], np.int32) for x in (-(2**31), -1, 0, 2**31 - 1)]


def floats(*bits):
    return np.array(bits, np.uint32).view(np.float32)


@pytest.mark.parametrize("dtype", codes.DTYPES)
@pytest.mark.parametrize("noise", NOISES)
def test_decoded_values_stay_for_any_noise(dtype, noise):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=1000) * np.exp(rng.normal(size=1000) * 6)).astype(np.float32)
    x[:500], x[::7] = abs(x[:500]), 0
    once = codes.decode(codes.nearest(x, dtype))
    np.testing.assert_array_equal(codes.decode(codes.encode(once, dtype, noise)), once)
    np.testing.assert_array_equal(once[::7], 0)


@pytest.mark.parametrize("dtype", codes.DTYPES)
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("bits", [0x7FC00000, 0xFFC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000])
def test_nan_and_infinity_stay(dtype, noise, bits):
    x = floats(0, bits)
    np.testing.assert_array_equal(codes.decode(codes.encode(x, dtype, noise)), x)


@pytest.mark.parametrize("noise", NOISES)
def test_a_positive_value_never_vanishes_beside_a_negative_zero(noise):
    x = np.array([1e30, 1e-30, -0.0, 0.0], np.float32)
    back = codes.decode(codes.encode(x, "int8", noise))
    assert back[1] > 0
    np.testing.assert_array_equal(back[2:], 0)
    assert abs(back[0] / x[0] - 1) < 1 / 8


RULES = {
    "elementwise": lambda: oc.adamw(0.01),
    "norms": lambda: oc.lamb(0.01),
    "lines": lambda: oc.chain(
        oc.adaptive_grad_clip(0.1), oc.adam(0.01), oc.adaptive_grad_clip(1e-3)
    ),
}
LAYOUTS = [np.ascontiguousarray, np.asfortranarray, lambda x: np.repeat(x, 2, -1)[..., ::2]]


def trained(rule, shape, layout=np.array, threads=1, **options):
    rng, before = np.random.default_rng(0), oc.get_num_threads()
    weights = layout(rng.normal(size=shape).astype(ml_dtypes.bfloat16))
    opt = oc.Optimizer([weights], RULES[rule](), stochastic_rounding=True, **options)
    oc.set_num_threads(threads)
    try:
        for _ in range(3):
            opt.step([layout(rng.normal(size=shape).astype(np.float32))])
    finally:
        oc.set_num_threads(before)
    return weights.astype(np.float32), opt


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", codes.DTYPES)
@settings(max_examples=8, derandomize=True, deadline=None)
@given(
    shape=st.sampled_from(
        [(4096,), (4099,), (1, 5000), (67, 131), (1501, 3), (9, 31, 17), (391, 257)]
    ),
    layout=st.sampled_from(LAYOUTS),
)
def test_threads_and_layout_change_nothing(rule, dtype, shape, layout):
    plain, opt = trained(rule, shape, state_dtype=dtype, fused=True)
    assert not opt.step_info().library_calls or len(shape) == 3
    np.testing.assert_array_equal(trained(rule, shape, layout, 2, state_dtype=dtype)[0], plain)
    # A last bit that differs can tip a rounding, in a few elements.
    eager, _ = trained(rule, shape, state_dtype=dtype, fused=False)
    assert np.mean(eager != plain) < 1e-3


def test_the_blocks_need_no_pass_of_their_own():
    info = trained("elementwise", (64, 128), state_dtype="int8")[1].step_info()
    assert info.passes == 1
    assert info.bytes_per_element == round(4 + 2 * 2 + 2 * 2 * (1 + 4 / 128), 1)
