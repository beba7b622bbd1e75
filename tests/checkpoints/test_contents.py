"""What a checkpoint holds, and what it can be loaded into."""

import json
import random
from typing import Any, NamedTuple

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch

import optimcore as oc
from optimcore import lr_scheduler as lrs
from tests.checkpoints.helpers import ALL_OPTIONS, bits, everything, model, train
from tests.rules import problem


@pytest.mark.parametrize("pause", range(7))
def test_all_options_resume_fused_at_any_call(pause, path):
    first, second = model(0), model(1)
    rate = oc.cosine_decay_schedule(0.1, 6)
    straight, resumed = (oc.AdamW(p, rate, fused=True, **ALL_OPTIONS) for p in (first, second))
    train(resumed, second, [20])  # It has a plan already, and state to be overwritten.
    oc.save(path, train(straight, first, range(pause)))
    held = second["weight"].data
    assert oc.load(path, resumed) is None
    assert second["weight"].data is held
    assert (resumed.skipped, resumed.grad_norm) == (pause == 4, straight.grad_norm)
    train(straight, first, range(pause, 10))
    train(resumed, second, range(pause, 10))
    assert everything(resumed, second) == everything(straight, first)
    assert (resumed.steps, resumed.loss_scale) == (4, 2.0**14)


@pytest.mark.parametrize("fused", [True, False])
def test_from_fused_to_eager_and_back(fused, path):
    first, second = model(0), model(1)
    source = train(oc.Adam(first, 0.1, fused=fused, **ALL_OPTIONS), first, range(5))
    target = oc.Adam(second, 0.1, fused=not fused, **ALL_OPTIONS)
    oc.save(path, source)
    oc.load(path, target)
    assert everything(target, second) == everything(source, first)
    train(source, first, range(5, 10))
    train(target, second, range(5, 10))
    problem.assert_close(second["weight"].data, first["weight"].data, "float32")


KINDS = {
    "float16": ("float16", np.asarray, np.asarray),
    "bfloat16": (ml_dtypes.bfloat16, np.asarray, np.asarray),
    "complex64": ("complex64", np.asarray, np.asarray),
    "complex128": ("complex128", np.asarray, np.asarray),
    "transposed": ("float32", lambda x: x.T.copy().T, np.asarray),
    "sliced": ("float32", lambda x: np.stack([x, x], -1)[..., 0], np.asarray),
    "byte-swapped": (">f4", np.asarray, np.asarray),
    "torch": ("float32", torch.tensor, torch.tensor),
    "torch-complex": ("complex64", torch.tensor, torch.tensor),
    "torch-bfloat16": ("float32", lambda x: torch.tensor(x).bfloat16(), torch.tensor),
    "jax": ("float32", jnp.asarray, jnp.asarray),
    "jax-bfloat16": (ml_dtypes.bfloat16, jnp.asarray, jnp.asarray),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_array(kind, path):
    dtype, convert, convert_grad = KINDS[kind]
    shapes = {"weight": (3, 2)}
    if "jax" not in kind:  # It compiles each operation for each shape.
        shapes |= {"scalar": (), "empty": (0, 2)}
    first, second = (model(seed, dtype, convert, shapes) for seed in (0, 1))
    straight, resumed = (oc.Adam(p, 0.1, update_every=2, fused=False) for p in (first, second))
    oc.save(path, train(straight, first, range(3), convert_grad))
    oc.load(path, resumed)
    assert type(second["weight"].data) is type(first["weight"].data)
    train(straight, first, range(3, 6), convert_grad)
    train(resumed, second, range(3, 6), convert_grad)
    assert everything(resumed, second) == everything(straight, first)


def test_from_numpy_through_pytorch_and_jax_and_back(path):
    first = model()
    source = train(oc.Adam(first, fused=False), first, range(3))
    oc.save(path, source)
    for convert in (lambda x: torch.nn.Parameter(torch.tensor(x)), jnp.asarray, np.asarray):
        params = model(1, convert=convert)
        if isinstance(params["bias"].data, torch.Tensor):
            params = {name: param.data for name, param in params.items()}
        target = oc.Adam(params)
        oc.load(path, target)
        assert everything(target, params) == everything(source, first)
        oc.save(path, target)


def test_parameters_without_data_are_filled(path):
    first = model()
    source = train(oc.Adam(first, fused=False), first, range(2))
    oc.save(path, source)
    second = {name: oc.Param(None) for name in first}
    oc.load(path, target := oc.Adam(second))
    assert everything(target, second) == everything(source, first)


SCHEDULERS = {
    "step": lambda o: [lrs.StepLR(o, 2, 0.5)],
    "one_cycle": lambda o: [lrs.OneCycleLR(o, 0.5, total_steps=12)],
    "restarts": lambda o: [lrs.CosineAnnealingWarmRestarts(o, 2, 2)],
    "two": lambda o: [lrs.ExponentialLR(o, 0.9), lrs.LambdaLR(o, lambda e: 1 / (1 + e))],
    "sequence": lambda o: [
        lrs.SequentialLR(o, [lrs.LinearLR(o, total_iters=4), lrs.CosineAnnealingLR(o, 5)], [4])
    ],
    "plateau": lambda o: [lrs.ReduceLROnPlateau(o, patience=3)],
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_schedulers_resume(kind, path):
    def run(params, calls, resume=False):
        optimizer = oc.Adam(params, 0.1, fused=False)
        schedulers = SCHEDULERS[kind](optimizer)
        if resume:
            oc.load(path, optimizer)
        for call in calls:
            train(optimizer, params, [call])
            for scheduler in schedulers:
                scheduler.step(*[1.0] * (kind == "plateau"))
        oc.save(path, optimizer)
        return everything(optimizer, params), [s.state_dict() for s in schedulers]

    expected = run(model(), range(9))
    run(model(), range(3))
    assert run(model(1), range(3, 9), resume=True) == expected


def test_hyperparameters_and_numeric_notes_return(path):
    group = {"params": model(), "initial_lr": np.array(0.5), "layers": [1, 2], "name": "a"}
    source = oc.Optimizer([group], oc.adam, {"learning_rate": 0.1})
    source.lr = 0.03
    oc.save(path, source)
    group = {"params": model(), "name": "b"}
    target = oc.Optimizer([group], oc.adam, {"learning_rate": 0.1, "b1": 0.5})
    oc.load(path, target)
    keys = ["lr", "b1", "initial_lr", "layers", "name"]
    assert [target.param_groups[0][key] for key in keys] == [0.03, 0.9, 0.5, [1, 2], "b"]


def test_schedules_stay_the_constructors(path):
    oc.save(path, oc.Adam(model(), 0.1))
    oc.load(path, target := oc.Adam(model(), lambda step: 0.25))
    assert target.lr == 0.25


def test_extra_returns_as_it_was(path):
    extra = {
        "values": [1, 2**100, -0.0, 0.1, float("nan"), float("-inf"), True, None, "é", (1, [2])],
        "$tensor": {"$dict": 1, "$tuple": 2},
        "a/b": np.arange(6).reshape(2, 3).T,
        "a": {"b": np.array([True, False])},
        "\udc80": np.array(1 + 2j),
    }
    oc.save(path, optimizer := oc.SGD(model(), 0.1), extra)
    loaded = oc.load(path, optimizer)
    assert bits(loaded) == bits(extra)
    assert loaded["a/b"].flags.writeable


def test_the_callers_random_generators_resume(path):
    python, old, new = random.Random(1), np.random.RandomState(1), np.random.default_rng(1)
    pytorch = torch.Generator().manual_seed(1)

    def draw():
        return python.random(), old.rand(), new.random(), torch.rand((), generator=pytorch).item()

    states = [python.getstate(), old.get_state(), new.bit_generator.state, pytorch.get_state()]
    oc.save(path, optimizer := oc.SGD(model(), 0.1), states)
    expected = draw()
    states = oc.load(path, optimizer)
    python.setstate(states[0])
    old.set_state(states[1])
    new.bit_generator.state = states[2]
    pytorch.set_state(torch.from_numpy(states[3]))
    assert draw() == expected


class Clashing(NamedTuple):
    average: Any
    total: Any


def clashing_rule():
    """A field has the name of an option's, and another starts as a number."""

    def update(grads, state, params=None):
        total = state.total + oc.array_namespace(grads).sum(grads["bias"])
        return grads, Clashing(grads, total)

    return oc.GradientTransformation(lambda p: Clashing(oc.tree.zeros_like(p), 0.0), update)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_a_rules_own_names_and_kinds_survive(convert, path):
    first, second = model(0, convert=convert), model(1, convert=convert)
    source, target = (
        oc.Optimizer(p, clashing_rule(), average_decay=0.5, fused=False) for p in (first, second)
    )
    oc.save(path, train(source, first, range(2), convert))
    oc.load(path, target)
    assert bits(target.state) == bits(source.state)
    assert isinstance(target.state.total, type(first["bias"].data))
    with source.averaged(), target.averaged():
        assert bits(second["bias"].data) == bits(first["bias"].data)


@pytest.mark.parametrize("rule", [oc.adam(0.1), oc.scale_by_lbfgs()], ids=["adam", "lbfgs"])
def test_named_parameters_in_another_order(rule, path):
    first, second = model(0), model(1)
    for name in first:
        first[name].name = second[name].name = name
    source = train(oc.Optimizer(list(first.values()), rule, fused=False), first, range(3))
    target = oc.Optimizer(list(second.values())[::-1], rule, fused=False)
    oc.save(path, source)
    oc.load(path, target)
    assert bits(target.state_dict()["state"]) == bits(source.state_dict()["state"])
    assert all(bits(second[name].data) == bits(first[name].data) for name in first)


def test_the_safetensors_library_reads_it(path):
    params = model(convert=lambda x: x.T.copy().T)
    optimizer = train(oc.Adam(params, 0.1, fused=False), params, range(2))
    oc.save(path, optimizer, {"loss": float("nan")})
    tensors = safetensors.numpy.load_file(path)
    assert bits(tensors["params/weight"]) == bits(params["weight"].data)
    assert bits(tensors["state/weight/exp_avg"]) == bits(optimizer.state["weight"]["exp_avg"])
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert (metadata["format"], metadata["version"]) == ("optimcore", "2")
    assert json.loads(metadata["optimizer"])["steps"] == 2
    assert json.loads(metadata["extra"]) == {"loss": {"$float": "nan"}}
