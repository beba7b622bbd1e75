"""Bad input is refused before the first launch; NumPy and CuPy parameters mix and move."""

import copy

import numpy as np
import pytest

import optimcore as oc
from tests.cupy_suite.device import counted, cp
from tests.engine.helpers import assert_trees_close, to_host

pytestmark = pytest.mark.parametrize("fused", [True, False], ids=["fused", "eager"])


def ones(*shape, dtype=np.float32):
    return cp.asarray(np.ones(shape, dtype))


def everything(params, optimizer):
    state = optimizer.state_dict()
    return oc.tree.map(to_host, (params, state["state"], state["optimizer"]))


@pytest.mark.parametrize(
    "bad",
    [
        lambda: ones(3),
        lambda: ones(2, 3, 1),
        lambda: ones(2, 3, dtype=np.complex64),
        lambda: np.ones((2, 3), np.float32),
        lambda: "text",
    ],
)
def test_a_bad_last_gradient_changes_nothing(fused, bad):
    params = {"first": ones(4), "last": ones(2, 3)}
    optimizer = oc.Adam(params, fused=fused)
    optimizer.step({"first": ones(4), "last": ones(2, 3)})
    before, grads = everything(params, optimizer), {"first": ones(4), "last": bad()}
    with counted() as counts, pytest.raises((ValueError, TypeError), match="'last'"):
        optimizer.step(grads)
    assert counts.launches == 0
    assert_trees_close(everything(params, optimizer), before, tolerance=0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_a_nan_is_named_and_changes_nothing(fused, clip_norm, dtype):
    params = {"host": np.ones(2, dtype), "a": ones(4, dtype=dtype), "b": ones(9001, dtype=dtype)}
    optimizer = oc.Adam(params, clip_norm=clip_norm, fused=fused)
    good = {name: param.copy() for name, param in params.items()}
    optimizer.step(good)
    before = everything(params, optimizer)
    for name, position, bad in [("b", 9000, np.nan), ("b", 517, -np.inf), ("host", 0, np.inf)]:
        spoiled = np.ones(params[name].shape, dtype)
        spoiled[position] = bad
        with pytest.raises(ValueError, match=f"step 1, the gradient of '{name}'"):
            optimizer.step(good | {name: spoiled if name == "host" else cp.asarray(spoiled)})
    assert_trees_close(everything(params, optimizer), before, tolerance=0)


def test_weights_may_be_loaded_after_the_constructor(fused):
    weight = 0 * ones(3)
    optimizer = oc.Optimizer(weight, oc.contrib.schedule_free_adamw(1e-3), fused=fused)
    weight += 5
    optimizer.step(0 * ones(3))
    assert weight.get().tolist() == [5] * 3


def test_a_cupy_gradient_for_a_numpy_parameter_is_refused(fused):
    with pytest.raises(TypeError, match=r"cupy.*numpy"):
        oc.SGD(np.ones(3, np.float32), fused=fused).step(ones(3))


def test_bad_parameters_are_refused(fused):
    whole = ones(6)
    with pytest.raises(ValueError, match="overlap"):
        oc.SGD([whole[:4], whole[3:]], fused=fused)
    with pytest.raises(TypeError, match="int32"):
        oc.SGD(ones(3, dtype=np.int32), fused=fused)
    params = [ones(4), ones(4)]
    optimizer = oc.SGD(params, fused=fused)
    optimizer.step([ones(4), ones(4)])
    params[:] = whole[:4], whole[2:]
    with pytest.raises(ValueError, match="overlap"):
        optimizer.step([ones(4), ones(4)])
    assert whole.get().tolist() == [1] * 6


def test_gradients_of_other_dtypes_and_numbers_are_converted(fused):
    params = [ones(3), ones(3), ones(), ones(3)]
    optimizer = oc.SGD(params, lr=0.25, fused=fused)
    broadcast = cp.broadcast_to(ones(), (3,))
    for _ in range(2):
        optimizer.step([ones(3, dtype=np.float64), ones(3, dtype=np.int64), 1.0, broadcast])
    assert all(param.dtype == np.float32 and (param.get() == 0.5).all() for param in params)


def test_parameters_as_gradients_are_read_before_they_change(fused):
    a, b = cp.asarray(np.arange(3000.0)), cp.asarray(np.ones(3000))
    oc.SGD([a, b], lr=0.5, fused=fused).step([a[::-1], a])
    np.testing.assert_array_equal(a.get(), np.arange(3000.0) - 0.5 * np.arange(3000.0)[::-1])
    np.testing.assert_array_equal(b.get(), 1 - 0.5 * np.arange(3000.0))


@pytest.mark.parametrize("libraries", [(np, cp), (cp, np)], ids=["numpy first", "cupy first"])
def test_a_mix_of_numpy_and_cupy_parameters_which_then_swap(fused, libraries):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(2, 4, 5))
    params = [oc.Param(xp.array(x)) for xp, x in zip(libraries, start, strict=True)]
    expected = list(start.copy())
    optimizer = oc.AdamW(params, lr=0.1, clip_norm=1.0, fused=fused)
    reference = oc.AdamW(expected, lr=0.1, clip_norm=1.0, fused=False)
    for step in range(4):
        if step == 2:
            for param, xp in zip(params, libraries[::-1], strict=True):
                param.data = xp.array(to_host(param.data))
        grads = list(rng.normal(size=(2, 4, 5)))
        for param, grad in zip(params, grads, strict=True):
            param.grad = param.xp.asarray(grad)
        optimizer.step()
        reference.step(grads)
        assert all(type(optimizer.state[p]["exp_avg"]) is type(p.data) for p in params)
        assert optimizer.grad_norm == pytest.approx(reference.grad_norm)
    assert_trees_close([to_host(param.data) for param in params], expected)


def test_state_crosses_between_the_libraries_and_is_copied_with_the_model(fused):
    weight, on_host = ones(3), np.ones(3, np.float32)
    optimizer, reference = oc.Adam(weight, fused=fused), oc.Adam(on_host)
    reference.step(np.ones(3, np.float32))
    optimizer.load_state_dict(reference.state_dict())
    twin_weight, twin = copy.deepcopy((weight, optimizer))
    optimizer.step(ones(3))
    twin.step(ones(3))
    assert twin.state[0]["step"] == 2
    np.testing.assert_array_equal(twin_weight.get(), weight.get())
