"""Dataclasses, `parameters()` that returns a dict, lazy links, and scikit-learn's arrays."""

import dataclasses
import pickle
import types
from typing import Any

import numpy as np
import pytest
import torch
from sklearn.neural_network import MLPRegressor

import optimcore as oc
from tests.hosts.stand_ins import ChainerLink, ChainerParameter

NAMES = ["layers.0.b", "layers.0.w", "layers.2.w", "params"]


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    w: Any
    b: Any = None
    dropout: float = 0.1


@dataclasses.dataclass
class Net:
    layers: list
    params: Any
    name: str = "net"
    sizes: tuple = (2, 3)
    parent: Any = None


def net(wrap=np.asarray, scale=1.0):
    w, b, v, p = (wrap(scale * np.arange(1.0, n)) for n in (3, 4, 5, 6))
    return Net([Layer(w, b), np.tanh, Layer(v)], p)


def arrays(model):
    held = model.layers[0].b, model.layers[0].w, model.layers[2].w, model.params
    return [x.data if isinstance(x, oc.Param) else x for x in held]


def as_dict(grads):
    b, w, v, p = arrays(grads)
    return {"layers": [{"w": w, "b": b}, None, {"w": v}], "params": p}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("wrap", [np.asarray, oc.Param])
def test_a_dataclass_trains_as_pytorch_does_and_resumes(wrap, fused, tmp_path):
    model, theirs = net(wrap), list(map(torch.tensor, arrays(net())))
    model.parent = model
    optimizer = oc.AdamW(model, lr=0.1, fused=fused)
    reference = torch.optim.AdamW(theirs, lr=0.1)
    for scale, form in enumerate([lambda x: x, as_dict, dataclasses.asdict], 1):
        optimizer.step(form(net(scale=scale)))
        for tensor, gradient in zip(theirs, arrays(net(scale=scale)), strict=True):
            tensor.grad = torch.tensor(gradient)
        reference.step()
    np.testing.assert_allclose(np.concatenate(arrays(model)), torch.cat(theirs), rtol=1e-12)
    assert list(optimizer.state) == NAMES
    oc.save(tmp_path / "run", optimizer)
    twin = net(wrap, 0.0)
    resumed = oc.AdamW(twin, lr=0.1, fused=fused)
    oc.load(tmp_path / "run", resumed)
    copied = pickle.loads(pickle.dumps(optimizer))
    for each in optimizer, resumed, copied:
        each.step(net())
    assert np.array_equal(np.concatenate(arrays(model)), np.concatenate(arrays(twin)))
    assert np.array_equal(copied.state["params"]["exp_avg"], resumed.state["params"]["exp_avg"])


def test_a_closure_gets_the_dataclass_whose_fields_may_be_rebound():
    model = net()
    optimizer = oc.LBFGS(model, line_search_fn="strong_wolfe", fused=False)
    model.params = np.full(5, 7.0)
    optimizer.step(lambda m: (sum(x @ x for x in arrays(m)) / 2, m))
    assert abs(np.concatenate(arrays(model))).max() < 1e-6


def test_dataclasses_in_groups_with_a_mask_and_a_model_inside():
    norm = torch.nn.BatchNorm1d(2)
    assert "w.running_mean" in oc.params.buffers.by_name(oc.SGD(Layer(norm))._buffers)
    a, b = Layer(np.ones(1), np.ones(1)), Layer(np.ones(1), np.ones(1))
    rule = oc.masked(oc.scale(-1.0), {"w": True, "b": False})
    oc.Optimizer([{"params": a}, {"params": b}], rule, fused=False).step([a, None])
    assert np.concatenate([a.w, a.b, b.w, b.b]).tolist() == [0, 2, 1, 1]
    with pytest.raises(ValueError, match="fields of a Layer as a dict"):
        oc.Optimizer(a, oc.masked(oc.scale(-1.0), Layer(True, False)), fused=False).step(a)


def test_no_weight_or_gradient_of_a_dataclass_is_dropped_unseen():
    w = np.ones(2)
    with pytest.raises(ValueError, match=r"extra \['b'\]"):
        oc.SGD(Layer(w), fused=False).step(Layer(w, w))
    with pytest.raises(ValueError, match=r"extra \['bias'\]"):
        oc.SGD(Layer(w), fused=False).step({"w": w, "bias": 0.5})
    with pytest.raises(TypeError, match="'b' is a SimpleNamespace"):
        oc.SGD(Layer(oc.Param(w), types.SimpleNamespace(v=oc.Param(1.0))))
    with pytest.raises(ValueError, match="no parameters"):
        oc.SGD(Layer(1.0))


@pytest.mark.parametrize("wrap", [np.asarray, oc.Param])
def test_parameters_may_return_a_nested_dict(wrap):
    w, b = np.ones(2), np.ones(1)
    held = {"dense": {"w": wrap(w)}, "b": wrap(b)}
    optimizer = oc.Adam(types.SimpleNamespace(parameters=lambda: held), lr=0.5, fused=False)
    optimizer.step({"dense": {"w": np.ones(2)}, "b": None})
    assert list(optimizer.state) == ["b", "dense.w"]
    assert [*w, *b] == pytest.approx([0.5, 0.5, 1])


@pytest.mark.parametrize("fused", [True, False])
def test_a_link_with_lazy_weights_trains_and_loads_before_its_first_use(fused, tmp_path):
    model, fresh = (ChainerLink(l1=ChainerLink(W=ChainerParameter())) for _ in range(2))
    optimizer = oc.SGD(model, lr=0.25, fused=fused)
    for _ in range(2):
        optimizer.zero_grad()
        model.l1.W.backward()
        optimizer.step()
    oc.save(tmp_path / "run", optimizer)
    oc.load(tmp_path / "run", oc.SGD(fresh, lr=0.25, fused=fused))
    assert fresh.l1.W.data.tolist() == [0.25, 0.25]


@pytest.mark.parametrize("fused", [True, False])
def test_a_schedule_of_eps_gives_the_numbers_of_scikit_learn(fused):
    x = np.random.default_rng(0).normal(size=(20, 3))
    theirs, ours = (MLPRegressor(hidden_layer_sizes=4, epsilon=1e-3, random_state=0) for _ in "ab")
    ours._optimizer = types.SimpleNamespace(iteration_ends=lambda samples: None)

    def update_params(params, grads):
        if not optimizers:
            optimizers.append(
                oc.Adam(
                    params, eps=lambda step: 1e-3 / (1 - 0.999 ** (step + 1)) ** 0.5, fused=fused
                )
            )
        optimizers[0].step(grads)

    optimizers, ours._optimizer.update_params = [], update_params
    for _ in range(10):
        theirs.partial_fit(x, x.sum(1))
        ours.partial_fit(x, x.sum(1))
    assert optimizers[0].steps == 10
    np.testing.assert_allclose(ours.predict(x), theirs.predict(x), rtol=1e-12)
