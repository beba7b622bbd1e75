"""Accumulation, loss scaling, averaging and 16-bit parameters on the device."""

import copy
import pickle

import numpy as np
import pytest

import optimcore as oc
from tests.cupy_suite.device import counted, cp
from tests.long_runs.helpers import ALL_OPTIONS, draws


@pytest.mark.parametrize(("dtype", "fused"), [("float16", True), ("float32", False)])
def test_all_options_give_the_numbers_of_numpy(dtype, fused):
    def train(convert, fused):
        params = [convert(np.ones(19, dtype)) for _ in range(2)]
        opt = oc.SGD(params, lr=0.1, momentum=0.9, fused=fused, **ALL_OPTIONS)
        for call, grad in enumerate(draws(7)):
            grad = grad / 4 * opt.loss_scale * (np.inf if call == 2 else 1)
            grad = convert(grad.astype(dtype))
            opt.step([grad, None if call < 5 else grad])
        opt.flush()
        assert (opt.steps, opt.loss_scale) == (3, 2**14)
        with opt.averaged():
            average = [np.array(cp.asnumpy(param)) for param in params]
        return [*average, *map(cp.asnumpy, params)], opt.grad_norm

    (ours, norm), (expected, expected_norm) = train(cp.asarray, fused), train(np.asarray, False)
    np.testing.assert_allclose(ours, expected, rtol=4 * np.finfo(dtype).eps)
    assert norm == pytest.approx(expected_norm)


def test_accumulation_reads_nothing_from_the_device():
    w, grad = (cp.asarray(np.full(5000, value, np.float32)) for value in (0, 8))
    opt = oc.SGD(
        w, lr=1.0, update_every=3, loss_scale=8, clip_norm=1e3, check_finite=False, fused=True
    )

    def window_and_a_short_one():
        for _ in range(4):
            opt.step(grad)
        opt.flush()

    window_and_a_short_one()
    with counted() as counts:
        window_and_a_short_one()
        assert (opt.steps, opt.skipped, opt.loss_scale) == (4, False, 8)
    assert (counts.to_host, counts.syncs, counts.compilations) == (0, 0, 0)
    assert counts.largest_allocation < w.nbytes / 4
    np.testing.assert_allclose(w.get(), -4, rtol=1e-6)

    for twin_w, twin in (copy.deepcopy((w, opt)), pickle.loads(pickle.dumps((w, opt)))):
        twin.step(grad)
        twin.flush()
        np.testing.assert_allclose(twin_w.get() - w.get(), -1, rtol=1e-6)


def test_the_finite_check_is_one_read_an_update_and_none_a_batch():
    w, grad = (cp.asarray(np.ones(19, np.float16)) for _ in range(2))
    opt = oc.SGD([w], lr=0.1, momentum=0.9, fused=True, **ALL_OPTIONS)
    reads = []
    for _ in range(4):
        with counted() as counts:
            opt.step([grad])
        reads.append(counts.to_host)
    assert reads[2] == 0
    assert reads[3] <= 1


@pytest.mark.parametrize("fused", [True, False])
def test_overrides_give_the_numbers_of_numpy(fused):
    def train(convert, fused):
        params = {name: convert(np.ones(19, np.float32)) for name in "abc"}
        overrides = {"a": {"lr_scale": lambda step: step / 2}, "[ab]": {"momentum": 0.5}}
        opt = oc.SGD(params, lr=0.1, momentum=0.9, overrides=overrides, fused=fused)
        for grad in draws(3):
            opt.step(dict.fromkeys(params, convert(grad.astype(np.float32))))
        return list(map(cp.asnumpy, params.values()))

    np.testing.assert_allclose(train(cp.asarray, fused), train(np.asarray, False), rtol=1e-6)


@pytest.mark.parametrize("fused", [True, False])
def test_weighted_windows_and_reading_their_checkpoint(fused, tmp_path):
    w, grad = (cp.asarray(np.full(19, value, np.float32)) for value in (0, 1))
    opt = oc.SGD({"w": w}, lr=1.0, update_every=2, check_finite=False, fused=fused)
    for factor, weight in [(1, 3), (5, cp.asarray(np.array(1))), (np.nan, 0), (np.nan, 0)]:
        opt.step({"w": factor * grad}, weight=weight)
    grads = {"w": 4 * grad}
    with counted() as counts:
        opt.step(grads, weight=2)
        opt.step({"w": None}, weight=0)
    assert not fused or (counts.to_host, counts.compilations) == (0, 0)
    oc.save(tmp_path / "run", opt)
    saved = oc.read(tmp_path / "run")
    assert saved.steps == 2 and saved.params["w"].tolist() == [-6] * 19
