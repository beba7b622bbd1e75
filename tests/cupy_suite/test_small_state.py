"""`state_dtype` and `stochastic_rounding` on a device."""

import numpy as np
import pytest

import optimcore as oc
from optimcore.arrays.namespace import numpy_dtype
from tests.checkpoints.helpers import bits
from tests.cupy_suite.device import IS_REAL, cp
from tests.engine.helpers import to_host
from tests.engine.strategies import LAYOUTS, laid_out

# Whole blocks, a last block of one element, one that ends within a pack, and an uncoded tensor.
SHAPES = [(64, 64), (17, 241), (3, 43, 67), (5, 7)]
INT8 = {"state_dtype": "int8"}
ROUNDED = {"stochastic_rounding": True}


def upload(array):
    return cp.asarray(array.copy())


def draws(seed, dtype="float32", shapes=SHAPES):
    """Magnitudes differ from block to block, so a scale from the wrong one shows."""
    rng = np.random.default_rng(seed)
    return [
        (rng.normal(size=x) * 2.0 ** -(np.arange(np.prod(x)) // 128 % 5).reshape(x))
        .astype("float32")
        .astype(numpy_dtype(dtype))
        for x in shapes
    ]


def adamw(params, **options):
    return oc.AdamW(params, 0.01, **options)


def train(make, place, dtype="float32", grads_in=None, calls=3, shapes=SHAPES, **options):
    """Return the weights and the optimizer. The second call lacks one gradient."""
    params = list(map(place, draws(0, dtype, shapes)))
    optimizer = make(params, **options)
    for call in range(calls):
        grads = list(map(grads_in or place, draws(call + 1, dtype, shapes)))
        optimizer.step([None, *grads[1:]] if call == 1 else grads)
    return params, optimizer


def assert_same_run(ours, theirs, dtype="float32"):
    """A last digit may differ, and so, rarely, the code that a moment or a weight rounds to."""
    for actual, expected in zip(ours[0], theirs[0], strict=True):
        actual, expected = (to_host(x).astype(np.float32) for x in (actual, expected))
        assert np.mean(abs(actual - expected) > 1e-6) < 0.002
        np.testing.assert_allclose(actual, expected, 0 if dtype == "float32" else 2**-7, 2e-3)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", INT8),
        ("float32", {"state_dtype": "bfloat16"}),
        ("bfloat16", INT8 | ROUNDED),
        ("float16", ROUNDED),
    ],
    ids=str,
)
def test_adamw_is_numpys(dtype, options, fused):
    ours = train(adamw, upload, dtype, fused=fused, **options)
    assert_same_run(ours, train(adamw, np.array, dtype, fused=False, **options), dtype)


def test_the_codes_are_numpys_bit_for_bit():
    """A rule that only keeps its gradient has no last digit to differ in."""
    rule = oc.GradientTransformation(oc.moments_like, lambda g, state, params=None: (state, g))
    grads = draws(1)
    grads[0][0, :4], grads[0][2, 0], grads[0][4, 0] = (0, -0.0, 1e-30, 3e38), np.inf, np.nan
    grads[0][6:8], grads[1], grads[2] = 0, abs(grads[1]), -abs(grads[2])

    def weights(place, fused):
        params = list(map(place, draws(0)))
        optimizer = oc.Optimizer(params, rule, check_finite=False, fused=fused, **INT8)
        for _ in range(3):
            optimizer.step(list(map(place, grads)))
        return list(map(to_host, params))

    with np.errstate(all="ignore"):
        expected = weights(np.array, False)
    for fused in (True, False):
        np.testing.assert_equal(weights(upload, fused), expected)


def offset_by_one(values):
    return cp.asarray(np.append(values.ravel()[:1], values))[1:].reshape(values.shape)


@pytest.mark.parametrize(("dtype", "options"), [("float32", INT8), ("float16", ROUNDED)], ids=str)
def test_any_layout_gives_the_same_bits(dtype, options):
    def weights(params_in, grads_in):
        return bits(train(adamw, params_in, dtype, grads_in, fused=True, **options)[0])

    expected = weights(upload, upload)
    for place in [offset_by_one, *(lambda x, how=how: laid_out(x, how, cp) for how in LAYOUTS[1:])]:
        assert weights(place, upload) == expected
        assert weights(upload, place) == expected


def of_rule(rule):
    return lambda params, **options: oc.Optimizer(params, rule, **options)


def with_array_rates(params, **options):
    xp = oc.array_namespace(params)
    by_line, by_column = (np.linspace(0.001, 0.01, n, dtype="float32") for n in (67, 63))
    rate, decay = xp.asarray(by_line[:, None]), xp.asarray(100 * by_column)
    return oc.AdamW(params, rate, weight_decay=decay, **options)


RULES = {
    "lamb": of_rule(oc.lamb(0.01)),
    "clipped before": of_rule(oc.chain(oc.adaptive_grad_clip(0.1), oc.adam(0.01))),
    "clipped after": of_rule(oc.chain(oc.adam(0.01), oc.adaptive_grad_clip(0.01))),
    "array rates": with_array_rates,
}


@pytest.mark.parametrize("name", RULES)
def test_blocks_beside_norms_and_lines(name):
    options = INT8 | {"shapes": [(67, 63)] * 2}
    ours = train(RULES[name], upload, fused=True, **options)
    assert ours[1].step_info().library_calls == {}
    assert_same_run(ours, train(RULES[name], np.array, fused=False, **options))


def test_with_the_other_options():
    options = {"clip_norm": 1.0, "update_every": 2, "loss_scale": "dynamic", "average_decay": 0.9}
    ours = train(adamw, upload, calls=4, fused=True, **INT8, **options)
    theirs = train(adamw, np.array, calls=4, fused=False, **INT8, **options)
    assert_same_run(ours, theirs)
    with ours[1].averaged(), theirs[1].averaged():
        assert_same_run(ours, theirs)


def test_listed_rows():
    def trained(place, fused):
        [table] = map(place, draws(0, "bfloat16", [(130, 33)]))
        optimizer = adamw(table, lazy=True, state_dtype="bfloat16", fused=fused, **ROUNDED)
        for seed, indices in enumerate(([0, 5, 129], [5, 7], [129, 5, 0]), 1):
            [values] = draws(seed, "bfloat16", [(len(indices), 33)])
            optimizer.step(oc.Rows(place(np.array(indices)), place(values)))
        return [table], optimizer

    ours = trained(upload, True)
    assert ours[1].step_info().library_calls == {}
    assert bits(ours[0]) == bits(trained(np.array, False)[0])


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_a_resume_is_bit_for_bit_and_numpy_reads_the_file(state_dtype, tmp_path):
    path, options = tmp_path / "run.safetensors", {"state_dtype": state_dtype, "fused": True}
    straight = train(adamw, upload, **options)
    resumed, on_host = (train(adamw, place, calls=0, **options) for place in (upload, np.array))
    oc.save(path, straight[1])
    for _, optimizer in (resumed, on_host):
        oc.load(path, optimizer)
        assert bits(optimizer.state_dict()) == bits(straight[1].state_dict())
    shown = resumed[1].state[1]["exp_avg"]
    assert isinstance(shown, cp.ndarray) and shown.dtype == np.float32
    assert bits(shown) == bits(on_host[1].state[1]["exp_avg"])
    for _, optimizer in (straight, resumed):
        optimizer.step(list(map(upload, draws(9))))
    assert bits(resumed[0]) == bits(straight[0])


def test_a_float32_file_loads_into_codes_and_back(tmp_path):
    path = tmp_path / "run.safetensors"
    _, full = train(adamw, upload)
    (_, small), (_, back) = train(adamw, upload, calls=0, **INT8), train(adamw, upload, calls=0)
    for source, target in ((full, small), (small, back)):
        oc.save(path, source)
        oc.load(path, target)
    exact, coded, again = (x.state[1]["exp_avg_sq"].get() for x in (full, small, back))
    np.testing.assert_allclose(coded, exact, rtol=2**-4, atol=2**-30 * exact.max())
    np.testing.assert_array_equal(again, coded)


@pytest.mark.skipif(IS_REAL, reason="a card runs its threads in its own order")
def test_the_order_of_threads_changes_nothing(monkeypatch):
    expected = bits(train(adamw, upload, fused=True, **INT8)[0])
    monkeypatch.setenv("CUDA_ON_CPU_REVERSE", "1")
    assert bits(train(adamw, upload, fused=True, **INT8)[0]) == expected


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_codes_follow_a_parameter_to_the_device(state_dtype):
    def trained(places):
        param = oc.Param(draws(0)[1])
        optimizer = adamw([param], state_dtype=state_dtype, fused=True)
        for seed, place in enumerate(places, 1):
            param.data, param.grad = place(to_host(param.data)), place(draws(seed)[1])
            optimizer.step()
        return [param.data], optimizer

    assert_same_run(trained([np.array, upload, np.array]), trained([np.array] * 3))


def test_a_write_into_a_decoded_moment_raises():
    _, optimizer = train(adamw, upload, calls=1, **INT8)
    moment = optimizer.state[0]["exp_avg"]
    for write in (moment.fill, moment[1].__imul__, lambda x: moment.__setitem__(..., x)):
        with pytest.raises(ValueError, match="read-only"):
            write(0)
    for own in (moment.copy(), moment * 1):
        own[...] = 0
        assert not to_host(own).any() and to_host(moment).any()
