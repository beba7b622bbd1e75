"""What a step asks of the device."""

import numpy as np
import pytest

import optimcore as oc
from optimcore.arrays.namespace import numpy_dtype
from tests.cupy_suite.device import counted, cp


@pytest.mark.parametrize("form", ["class", "chain"])
def test_adamw_with_clipping_and_a_schedule_over_200_tensors(form):
    shapes = [(300, 200), *[(6, 5), (7,), (2, 3, 4)] * 66, (9, 9)]
    params = [cp.asarray(np.ones(shape, np.float32)) for shape in shapes]
    rate = oc.cosine_decay_schedule(0.1, 10)
    if form == "class":
        optimizer = oc.AdamW(params, lr=rate, clip_norm=1.0, check_finite=False, fused=True)
    else:
        rule = oc.chain(oc.clip_by_global_norm(1.0), oc.adamw(rate))
        optimizer = oc.Optimizer(params, rule, check_finite=False)
    contiguous = [cp.asarray(np.ones(shape, np.float32)) for shape in shapes]
    transposed = [cp.asarray(np.ones(shape[::-1], np.float32)).T for shape in shapes]
    some_missing = [None if i % 3 else grad for i, grad in enumerate(transposed)]
    optimizer.step(contiguous)
    for grads in (contiguous, transposed, some_missing):
        with counted() as counts:
            optimizer.step(grads)
        assert counts.launches <= 10
        assert (counts.to_host, counts.syncs, counts.compilations) == (0, 0, 0)
        assert counts.largest_allocation < params[0].nbytes / 4
    assert optimizer.steps == 4


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_the_check_adds_three_launches_and_one_read(clip_norm):
    def cost(check_finite):
        params, grads = ([cp.asarray(np.ones(n, np.float32)) for n in range(1, 49)] for _ in "pg")
        optimizer = oc.AdamW(params, clip_norm=clip_norm, check_finite=check_finite, fused=True)
        optimizer.step(grads)
        with counted() as counts:
            optimizer.step(grads)
        assert optimizer.steps == 2
        return counts

    checked, unchecked = cost(True), cost(False)
    assert checked.launches - unchecked.launches <= 3
    assert checked.to_host <= 1


def test_noise_is_drawn_on_the_device_and_is_numpys():
    def optimizer_on(xp):
        shapes = [(64, 96), (96, 64), (32, 32), (7, 5)] * 12
        params, grads = ([xp.asarray(np.zeros(x, np.float32)) for x in shapes] for _ in "pg")
        optimizer = oc.Optimizer(params, oc.noisy_sgd(1.0, key=3), check_finite=False, fused=True)
        optimizer.step(grads)
        return optimizer, params, grads

    (optimizer, params, grads), (on_host, expected, host_grads) = map(optimizer_on, (cp, np))
    with counted() as counts:
        optimizer.step(grads)
    assert counts.launches <= 3
    assert (counts.to_host, counts.syncs) == (0, 0)
    assert counts.to_device <= 6
    assert counts.largest_allocation < params[0].nbytes
    on_host.step(host_grads)
    for param, reference in zip(params, expected, strict=True):
        np.testing.assert_allclose(param.get(), reference, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"state_dtype": "int8"}),
        ("float32", {"state_dtype": "bfloat16"}),
        ("bfloat16", {"state_dtype": "int8", "stochastic_rounding": True}),
    ],
    ids=str,
)
def test_small_state_is_coded_within_the_step(dtype, options):
    shapes = [(64, 96), (96, 64), (64, 64), (67, 63)] * 12
    params, grads = ([cp.asarray(np.ones(x, numpy_dtype(dtype))) for x in shapes] for _ in "pg")
    optimizer = oc.AdamW(params, 0.25, weight_decay=0, check_finite=False, fused=True, **options)
    optimizer.step(grads)
    with counted() as counts:
        optimizer.step(grads)
    assert counts.launches <= 3
    assert (counts.to_host, counts.syncs, counts.compilations) == (0, 0, 0)
    assert counts.to_device <= 1  # The addresses and scalars that every step sends.
    assert counts.largest_allocation < params[0].nbytes
    assert params[-1].get().astype(np.float32).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("make", [oc.Muon, oc.MuonAdamW, oc.contrib.muon])
def test_muon_iterates_once_for_each_shape(make):
    def optimizer_on(xp):
        rng, shapes = np.random.default_rng(0), [(8, 32), (32, 8), (16, 16), (24, 16)] * 12
        params, grads = ([xp.asarray(rng.random(x, np.float32)) for x in shapes] for _ in "pg")
        options = {"check_finite": False, "fused": xp is cp}
        if isinstance(make, type):
            optimizer = make(params, 0.1, **options)
        else:
            optimizer = oc.Optimizer(params, make(0.1), **options)
        optimizer.step(grads)
        return optimizer, params, grads

    (optimizer, params, grads), (on_host, expected, host_grads) = map(optimizer_on, (cp, np))
    with counted() as counts:
        optimizer.step(grads)
    assert counts.launches <= 200
    assert (counts.to_host, counts.syncs, counts.compilations) == (0, 0, 0)
    assert counts.to_device <= 6
    on_host.step(host_grads)
    for param, reference in zip(params, expected, strict=True):
        np.testing.assert_allclose(param.get(), reference, atol=1e-5)


def test_per_tensor_norms_stay_on_the_device_and_repeat_exactly():
    def train():
        rng = np.random.default_rng(0)
        params, grads = ([cp.asarray(rng.random(n, np.float32)) for n in (20_000, 5)] for _ in "pg")
        optimizer = oc.Optimizer(params, oc.lamb(0.1), check_finite=False, fused=True)
        optimizer.step(grads)
        with counted() as counts:
            optimizer.step(grads)
        assert (counts.to_host, counts.syncs) == (0, 0)
        return params[0].get()

    np.testing.assert_array_equal(train(), train())


def test_work_goes_to_the_current_stream(monkeypatch):
    weight, gradient = cp.asarray(np.zeros(4, np.float32)), cp.asarray(np.ones(4, np.float32))
    optimizer = oc.SGD(weight, lr=1.0, fused=True)
    cp.cuda.get_current_stream().synchronize()
    streams, upload = [], cp.asarray
    monkeypatch.setattr(
        cp, "asarray", lambda *args: streams.append(cp.cuda.get_current_stream()) or upload(*args)
    )
    with cp.cuda.Stream(non_blocking=True) as stream:
        optimizer.step(gradient)
        assert weight.get().tolist() == [-1] * 4
    assert streams
    assert all(used is stream for used in streams)


def test_a_frozen_parameter_takes_no_memory_and_reset_works_in_place():
    params = [cp.asarray(np.ones(size, np.float32)) for size in (100_000, 5)]
    grads = [cp.asarray(np.ones(x.shape, np.float32)) for x in params]
    with counted() as counts:
        optimizer = oc.Adam(params, lr=0.25, clip_norm=1.0, fused=True)
        optimizer.step([None, grads[1]])
    assert counts.largest_allocation < params[0].nbytes / 4
    shown = optimizer.state[0]["exp_avg"]
    optimizer.step(grads)
    assert shown.get().all()
    optimizer.reset(params[0])
    assert not shown.get().any()
    optimizer.step([grads[0], None])
    np.testing.assert_allclose(params[0].get(), 0.5, rtol=1e-4)


@pytest.mark.parametrize("max_norm", [1.0, 1e6])
def test_clipping_gradients_takes_five_launches_and_one_read(max_norm):
    shapes = [(6, 5), (5, 6), (8, 8), (3, 20)] * 12
    params = [oc.Param(cp.asarray(np.zeros(shape, np.float32))) for shape in shapes]
    norm = sum(p.data.size for p in params) ** 0.5
    for limit in (2.0, max_norm):
        for p in params:
            p.grad = cp.asarray(np.ones(p.data.shape, np.float32))
        with counted() as counts:
            found = oc.clip_grad_norm_(params, limit, error_if_nonfinite=True)
    assert found == pytest.approx(norm)
    assert counts.launches <= 5
    assert (counts.to_host, counts.compilations) == (1, 0)
    np.testing.assert_allclose(params[-1].grad.get(), min(1, max_norm / norm), rtol=1e-6)
    with counted() as counts:
        oc.clip_grad_value_(params, 2.0**-10)
    assert (counts.launches, counts.to_host) == (1, 0)
    assert (params[0].grad.get() == 2.0**-10).all()


def test_lazy_adam_on_sorted_distinct_rows():
    def gradient(count):
        indices, values = np.arange(0, 3 * count, 3), np.ones((count, 16), np.float32)
        return oc.Rows(cp.asarray(indices), cp.asarray(values))

    table = cp.asarray(np.zeros((5000, 16), np.float32))
    optimizer = oc.Adam(table, lazy=True, check_finite=False, fused=True)
    optimizer.step(gradient(100))
    for rows in map(gradient, (512, 300)):
        with counted() as counts:
            optimizer.step(rows)
        assert counts.launches <= 3
        assert counts.to_host <= 1
        assert counts.to_device <= 1  # The addresses and scalars that every step sends.
        assert counts.largest_allocation < rows.indices.nbytes
        assert counts.compilations == 0
    assert np.count_nonzero(table.get()) == 512 * 16
