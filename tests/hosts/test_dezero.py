"""DeZero: late data, wrapped gradients, and an order that follows the hash seed."""

import json
import os
import sys

import numpy as np
import pytest

import optimcore as oc
from tests.hosts import dezero_run
from tests.hosts.dezero_run import X, Y, dezero
from tests.processes import CHECKOUT, output_of


def train(model, optimizer, steps):
    for _ in range(steps):
        loss = dezero.functions.mean_squared_error(model(X), Y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return float(loss.data)


def test_a_model_that_has_not_run_follows_dezeros_own_optimizer():
    ours, theirs = (dezero.models.MLP((4, 3)) for _ in range(2))
    optimizer = oc.SGD(ours, lr=0.1, momentum=0.9, fused=True)
    reference = dezero.optimizers.MomentumSGD(0.1, 0.9).setup(theirs)
    reference.step, reference.zero_grad = reference.update, theirs.cleargrads
    assert ours.l0.W.data is None
    for pair in (ours, optimizer), (theirs, reference):
        np.random.seed(0)
        train(*pair, 5)
    assert (ours.l0.W.dtype, ours.l0.b.dtype) == (np.float64, np.float32)
    assert set(optimizer.state) == {"layers.0.W", "layers.0.b", "layers.1.W", "layers.1.b"}
    np.testing.assert_allclose(ours(X).data, theirs(X).data, atol=1e-6)


def test_a_run_resumes_under_another_hash_seed_in_a_model_that_has_not_run(tmp_path):
    def in_process(seed, *arguments):
        command = [sys.executable, "-m", "tests.hosts.dezero_run", *arguments]
        env = {**os.environ, "PYTHONHASHSEED": seed}
        return json.loads(output_of(*command, cwd=CHECKOUT, env=env))

    first = in_process("1", 3, tmp_path / "first")
    second = in_process("2", 3, tmp_path / "second", tmp_path / "first")
    assert first["order"] != second["order"]
    assert second["values"] == dezero_run.main(6, tmp_path / "whole")["values"]


def without_names(model):
    for parameter in model.params():
        parameter.name = None
    return model.params()


@pytest.mark.parametrize(
    "listing",
    [
        lambda model: model.params(),
        lambda model: [{"params": model.params()}],
        lambda model: {"net": list(model.params())},
        without_names,
    ],
)
def test_bare_params_train_but_are_not_saved_or_loaded(listing, tmp_path):
    np.random.seed(0)
    model = dezero.models.MLP((8, 3))
    optimizer = oc.Adam(listing(model), lr=0.1, fused=True)
    assert train(model, optimizer, 1) > 10 * train(model, optimizer, 60)
    oc.save(tmp_path / "named", oc.Adam(model))
    for action in oc.save, oc.load:
        with pytest.raises(ValueError, match="the model itself"):
            action(tmp_path / "named", optimizer)


@pytest.mark.parametrize(
    ("listing", "names"),
    [
        (lambda a, b: {"a": a, "b": b}, {"a.W", "a.b", "b.W", "b.b"}),
        (lambda a, b: [a, b], {"0.W", "0.b", "1.W", "1.b"}),
        (lambda a, b: [{"params": a}, {"params": b}], {"W", "b", "1.W", "1.b"}),
        (lambda a, b: a.params(), {"W", "b"}),
    ],
)
def test_layers_with_stable_names_are_saved(listing, names, tmp_path):
    trained = [dezero.layers.Linear(3, in_size=3) for _ in range(2)]
    fresh = [dezero.layers.Linear(3) for _ in range(2)]
    oc.save(tmp_path / "run", oc.Adam(listing(*trained)))
    optimizer = oc.Adam(listing(*fresh))
    oc.load(tmp_path / "run", optimizer)
    assert set(optimizer.state) == names
    assert np.array_equal(fresh[0].W.data, trained[0].W.data)


def sharing_a_broadcast_gradient():
    a, b = (dezero.Parameter(np.ones(4, np.float32)) for _ in range(2))
    ((a + b).sum() * dezero.Variable(np.array(3.0))).backward()
    shared = a.grad.data
    assert shared is b.grad.data
    assert (shared.strides, shared.flags.writeable, shared.dtype) == ((0,), False, np.float64)
    return a, b, shared


@pytest.mark.parametrize("fused", [True, False])
def test_a_shared_read_only_wider_gradient(fused):
    a, b, shared = sharing_a_broadcast_gradient()
    oc.SGD([a, b], lr=0.25, fused=fused).step()
    assert a.data.tolist() == b.data.tolist() == [0.25] * 4
    assert a.dtype == np.float32
    assert shared.tolist() == [3] * 4


def test_a_shared_gradient_is_clipped_once_and_stays_wrapped():
    a, b, shared = sharing_a_broadcast_gradient()
    assert oc.clip_grad_norm_([a, b], 1.0) == pytest.approx(72**0.5)
    for parameter in a, b:
        assert isinstance(parameter.grad, dezero.Variable)
        assert parameter.grad.data == pytest.approx([8**-0.5] * 4)
    assert shared.tolist() == [3] * 4
