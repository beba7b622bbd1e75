"""PyTorch's CPU tensors are fused through views of their memory, and behave as in PyTorch."""

import copy
import gc
import pickle
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import optimcore as oc
from optimcore.arrays import tensors
from tests.processes import CHECKOUT, output_of

either_way = pytest.mark.parametrize("fused", [True, False], ids=["fused", "eager"])


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


class Twins:
    """Our AdamW and PyTorch's, each on its own copy of a model."""

    def __init__(self, model=None, fused=True, **options):
        torch.manual_seed(0)
        self.model = model or nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.twin = copy.deepcopy(self.model)
        self.ours = oc.AdamW(self.model, lr=0.1, fused=fused, **options)
        self.theirs = torch.optim.AdamW(self.twin.parameters(), lr=0.1)
        self.steps = 0

    def step(self, count=1, change=lambda grad: grad):
        for _ in range(count):
            self.steps += 1
            for p, q in zip(self.model.parameters(), self.twin.parameters(), strict=True):
                if p.requires_grad:
                    q.grad = randn(*p.shape, seed=self.steps, dtype=p.dtype)
                    p.grad = change(q.grad.clone())
            self.ours.step()
            self.theirs.step()
            assert_close(self.model.state_dict(), self.twin.state_dict())
        return self


def test_steps_take_the_fast_path_and_the_state_stays_tensors():
    twins = Twins().step(5)
    info = twins.ours.step_info()
    assert (info.fused, info.traces, info.slow_steps) == (True, 1, 1)
    expected = twins.theirs.state[twins.twin[0].weight]["exp_avg"]
    assert_close(twins.ours.state["0.weight"]["exp_avg"], expected)
    twins.model, twins.ours = pickle.loads(pickle.dumps((twins.model, twins.ours)))
    twins.step(2)


def test_views_are_right_without_pytorchs_guards(monkeypatch):
    assert tensors._can_guard()
    monkeypatch.setattr(tensors, "_can_guard", bool)
    assert Twins().step(3).ours.step_info().slow_steps == 1


def test_optimizers_and_keywords_that_take_turns():
    def run(fused):
        w = torch.zeros(4)
        first, second = (oc.Adam([w], lr=0.1, fused=fused) for _ in range(2))
        for seed in range(8):
            first.step([randn(4, seed=seed)], value=torch.ones(()) if seed % 2 else None)
            first.state[0]["exp_avg"].data = first.state[0]["exp_avg"] * 2
            second.step([randn(4, seed=-seed)])
        return w

    assert_close(run(True), run(False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64])
@pytest.mark.parametrize("wide", [False, True])
def test_plain_tensors_of_any_dtype_get_eagers_numbers(dtype, wide):
    def run(fused):
        params = {"w": randn(3, 5, dtype=dtype), "empty": randn(0), "one": randn(dtype=dtype)}
        optimizer = oc.SGD(params, lr=0.1, momentum=0.9, fused=fused)
        for seed in range(3):
            kind = torch.float32 if wide else dtype
            optimizer.step(
                {k: randn(*x.shape, seed=seed, dtype=kind).real for k, x in params.items()}
            )
        return params, optimizer.state_dict()["state"]

    assert_close(run(True), run(False))


def test_options_and_a_tensor_for_the_loss():
    def run(fused):
        params = [randn(6), randn(2, 3, dtype=torch.bfloat16)]
        options = {"clip_norm": 1.0, "update_every": 2, "average_decay": 0.9, "loss_scale": 8.0}
        optimizer = oc.AdamW(params, lr=torch.tensor(0.1), fused=fused, **options)
        for seed in range(6):
            grads = [randn(*x.shape, seed=seed, dtype=x.dtype) for x in params]
            optimizer.step(grads, value=torch.tensor(np.nan if seed == 3 else 1.0))
        with optimizer.averaged():
            return [x.clone() for x in params], optimizer.steps, optimizer.grad_norm

    assert_close(run(True), run(False), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, np.float16, "float16"])
@pytest.mark.parametrize("is_ready", [False, True])
def test_a_dtype_for_the_state_in_any_spelling(dtype, is_ready):
    w, arguments = torch.zeros(2), {"learning_rate": lambda count: 0.5, "mu_dtype": dtype}
    rule = [oc.adam(**arguments)] if is_ready else [oc.adam, arguments]
    optimizer = oc.Optimizer([w], *rule, fused=True)
    optimizer.step([torch.ones(2)])
    assert optimizer.state[0].mu[0].dtype == torch.float16
    assert_close(w, torch.full((2,), -0.5), rtol=1e-3, atol=0)


def test_a_tensor_of_rates_is_read_at_each_step():
    def run(fused):
        w, rates = torch.zeros(3), torch.tensor([1.0, 2.0, 3.0])
        optimizer = oc.SGD([w], lr=rates, fused=fused)
        for _ in range(3):
            optimizer.step([torch.ones(3)])
            optimizer.param_groups[0]["lr"] = rates = rates * 2
        return w

    assert run(True).tolist() == run(False).tolist() == [-7, -14, -21]


def test_numpy_arrays_beside_tensors():
    params = {"array": oc.Param(np.ones(3, "float32")), "tensor": nn.Parameter(torch.ones(3))}
    optimizer = oc.Adam(params, lr=0.1, fused=True)
    for seed in range(3):
        optimizer.step({"array": randn(3, seed=seed).numpy(), "tensor": randn(3, seed=seed)})
    assert params["array"].data.tolist() == params["tensor"].tolist() != [1, 1, 1]
    assert type(optimizer.state["array"]["exp_avg"]) is np.ndarray
    with pytest.raises(TypeError, match="is a numpy array, but"):
        optimizer.step({"array": None, "tensor": np.ones(3, "float32")})


def transposed_in_place(p):
    values = p.detach().clone()
    p.t_().copy_(values)


@pytest.mark.parametrize(
    "change",
    [
        lambda p: setattr(p, "data", p.detach().clone()),
        lambda p: setattr(p, "data", torch._neg_view(p.detach().neg_())),
        lambda p: p.set_(torch.cat([p, p])[4:]),
        lambda p: p.detach().resize_(10**5),
        lambda p: p.share_memory_(),
        transposed_in_place,
    ],
)
def test_memory_that_moves_between_steps(change):
    twins = Twins().step(2)
    with torch.no_grad():
        change(twins.model[0].weight)
    twins.step(2)
    with torch.no_grad():
        twins.ours.state["2.weight"]["exp_avg"].share_memory_()
        transposed_in_place(twins.ours.state["0.weight"]["exp_avg"])
    twins.step(2)


def test_a_model_that_changes_its_dtype_or_memory_format():
    twins = Twins(nn.Conv2d(2, 3, 2)).step(2)
    twins.model.to(memory_format=torch.channels_last)
    twins.step(2)
    twins.model.double()
    twins.ours.step({"weight": torch.ones(3, 2, 2, 2).double(), "bias": None})
    for p in twins.twin.parameters():
        p.grad = torch.ones_like(p) if p.ndim > 1 else None
    twins.theirs.step()
    assert twins.ours.state["weight"]["exp_avg"].dtype == torch.float64
    assert_close(twins.model.weight.float(), twins.twin.weight)


def test_a_parameter_that_shrinks_or_is_freed_is_refused():
    w = torch.ones(4)
    optimizer = oc.SGD([w], lr=1.0, fused=True)
    for _ in range(2):
        optimizer.step([torch.ones(4)])
    w.resize_(2)
    with pytest.raises(ValueError, match="had shape"):
        optimizer.step([torch.ones(4)])
    w.resize_(4).untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory of its own"):
        optimizer.step([torch.ones(4)])


@pytest.mark.parametrize(
    "change",
    [
        lambda g: torch._neg_view(-g),
        lambda g: torch.stack([g, g], -1)[..., 1],
        lambda g: g.requires_grad_() * 1,
        torch.inference_mode()(torch.clone),
    ],
)
def test_unusual_gradients(change):
    Twins().step(2, change).step(2).step(2, change)


def test_gradients_that_are_missing_shared_or_wrong():
    a, b, one = torch.zeros(2), torch.zeros(2), torch.ones(2)
    optimizer = oc.SGD([a, b], lr=1.0, fused=True)
    for grads in ([one, 2 * one], [one, one], [one, None], [one, 2 * one], [one, one.int()]):
        optimizer.step(grads)
    for wrong in (torch.ones(1), one.numpy(), one.to("meta"), "text"):
        optimizer.step([0 * one, 0 * one])
        with pytest.raises((TypeError, ValueError), match="the gradient of '1'"):
            optimizer.step([one, wrong])
    assert (a.tolist(), b.tolist()) == ([-5, -5], [-6, -6])


def test_conjugated_gradients_and_parameters():
    z = randn(3, dtype=torch.complex64)
    params = [torch.zeros_like(z), torch.zeros_like(z).conj()]
    optimizer = oc.SGD(params, lr=1.0, fused=True)
    for gradient in (z, z, z.conj(), z):
        optimizer.step([gradient, gradient])
    assert_close(params, [-3 * z - z.conj()] * 2)


def test_no_gradient_or_old_state_is_kept_alive():
    twins = Twins().step(3)
    held = [twins.model[0].weight.grad, twins.ours.state["0.weight"]["exp_avg"]]
    storages = [weakref.ref(x.untyped_storage()) for x in held]
    del held
    twins.ours.zero_grad()
    assert storages[0]() is None
    twins.model.double()
    twins.ours.step({name: torch.ones_like(p) for name, p in twins.model.named_parameters()})
    gc.collect(0)
    assert storages[1]() is None


@either_way
def test_inference_mode(fused):
    twins = Twins(fused=fused)
    twins.ours.step = torch.inference_mode()(twins.ours.step)
    twins.step(2)
    del twins.ours.step
    twins.ours.load_state_dict(twins.ours.state_dict())
    twins.step(2)
    with torch.inference_mode():
        w = torch.ones(2)
    oc.SGD([w], lr=1.0, fused=fused).step([torch.ones(2)])
    assert w.tolist() == [0, 0]


class Tagged(torch.Tensor):
    pass


class OwnParameter(nn.Parameter):
    pass


def test_a_subclass_with_its_own_operations_is_eager():
    w, own = torch.ones(2).as_subclass(Tagged), OwnParameter(torch.ones(2))
    for p, fused in ((w, None), (own, True)):
        optimizer = oc.SGD([p], lr=1.0, fused=fused)
        for _ in range(2):
            optimizer.step([torch.ones(2)])
        assert p.tolist() == [-1, -1]
    assert "Tagged is a subclass" in oc.SGD([w]).explain()


def test_tensors_without_memory_are_refused():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    for params in (nn.Linear(2, 2, device="meta"), [fake]):
        with pytest.raises(TypeError, match="no memory of its own"):
            oc.AdamW(params)


def test_a_sparse_embedding_costs_its_listed_rows():
    table = nn.Embedding(50, 4, sparse=True)
    twin = copy.deepcopy(table)
    ours, theirs = oc.SparseAdam(table, fused=True), torch.optim.SparseAdam(twin.parameters())
    for rows in ([1, 1, 7], [3], [7, 49, 0, 2]):
        for model, optimizer in ((table, ours), (twin, theirs)):
            optimizer.zero_grad()
            model(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
    assert_close(table.weight, twin.weight)
    assert (ours.step_info().library_calls, ours.step_info().slow_steps) == ({}, 1)


def test_clip_grad_norm_():
    twins = Twins().step()
    squares = twins.model[0].weight * twins.model[0].weight.grad
    expected = nn.utils.clip_grad_norm_(twins.twin.parameters(), 0.5)
    assert oc.clip_grad_norm_(twins.model, 0.5) == pytest.approx(expected.item())
    assert_close(*([p.grad for p in x.parameters()] for x in (twins.model, twins.twin)))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        squares.sum().backward()


@either_way
def test_frozen_and_integer_parameters_have_no_state(fused, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    model.codes = nn.Parameter(torch.arange(3), requires_grad=False)
    twins = Twins(model, fused).step(2)
    assert twins.ours.step_info().state_bytes == 2 * 4 * 20
    oc.save(tmp_path / "run", twins.ours)
    model.codes.zero_()
    oc.load(tmp_path / "run", twins.ours)
    for each in (model, twins.twin):
        each[0].requires_grad_()
    twins.step(2)
    assert twins.ours.step_info().state_bytes == 2 * 4 * 40


@either_way
@pytest.mark.parametrize("write", ["step", "load", "averaged"])
def test_autograd_sees_every_write(fused, write, tmp_path):
    twins = Twins(fused=fused, average_decay=0.9).step(2)
    oc.save(tmp_path / "run", twins.ours)
    loss = twins.model(torch.ones(4)).sum()
    loss.backward(retain_graph=True)
    if write == "averaged":
        with twins.ours.averaged():
            pass
    else:
        twins.ours.step() if write == "step" else oc.load(tmp_path / "run", twins.ours)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@either_way
def test_autograd_sees_no_write_where_there_is_none(fused):
    a, b = params = [nn.Parameter(torch.ones(2)) for _ in range(2)]
    optimizer = oc.SGD(params, fused=fused, skip_nonfinite=True)

    def changed(*grads):
        before = [p._version for p in params]
        optimizer.step(list(grads)) if grads else optimizer.flush()
        return [p._version > version for p, version in zip(params, before, strict=True)]

    assert changed(a * 1, b * 1) == [True, True]
    assert changed(a * 1, None) == [True, False]
    assert changed(a * np.nan, b * 1) == [False, False]
    optimizer.update_every = 2
    assert changed(a * 1, b * 1) == [False, False]
    assert changed() == [True, True]


@either_way
def test_gradients_that_are_views_of_a_flat_buffer(fused):
    model, flat = nn.Linear(2, 2), torch.zeros(6)
    model.weight.grad, model.bias.grad = flat[:4].view(2, 2), flat[4:]
    optimizer = oc.SGD(model, fused=fused)
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
        assert flat.tolist() == [1] * 6
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        assert not flat.any()


@either_way
def test_lazy_modules(fused, tmp_path):
    def made():
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
        return model, oc.AdamW(model, lr=0.1, fused=fused)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(randn(5, 2)).mul(randn(5, 3)).sum().backward()
        optimizer.step()

    (model, optimizer), (other, resumed) = made(), made()
    model(randn(5, 2))
    first = model[0].weight.detach().clone()
    step(model, optimizer)
    assert_close((model[0].weight - first * 0.999).abs(), torch.full((3, 2), 0.1))
    oc.save(tmp_path / "run", optimizer)
    with pytest.raises(ValueError, match="run one forward pass first"):
        oc.load(tmp_path / "run", resumed)
    other[1](randn(5, 3))  # Only its buffers need that.
    oc.load(tmp_path / "run", resumed)
    step(model, optimizer), step(other, resumed)
    assert_close(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("make", [oc.SGD, oc.LBFGS])
def test_a_closure_has_gradients_under_no_grad(make):
    w = nn.Parameter(torch.ones(2))
    optimizer = make([w], lr=0.5)

    def closure():
        optimizer.zero_grad()
        (loss := w.square().sum()).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 2
    assert w.abs().max() < 1e-3


MASK = torch.tensor([1.0, 0.0, 2.0])
PORTABLE = [
    lambda g, xp: -0.1 * xp.sign(g) * xp.sqrt(xp.mean(g * g)) / g.shape[0],
    lambda g, xp: g * MASK - xp.std(g) + g.T @ g,
    lambda g, xp: xp.astype(g > 0, g.dtype) + xp.finfo(g.dtype).eps + (g.dtype == xp.float32),
]
PYTORCHS_OWN = [
    lambda g, xp: torch.sign(g),
    lambda g, xp: g / g.std(),
    lambda g, xp: g.transpose(0, 1),
    lambda g, xp: g * hasattr(g, "numel"),
    lambda g, xp: g * isinstance(g, torch.Tensor),
    lambda g, xp: g * isinstance(g, np.ndarray),
    lambda g, xp: g * ("Tensor" in type(g).__name__),
    lambda g, xp: g * (g.dtype == torch.float32),
    lambda g, xp: g * (g.dtype == "float32"),
    lambda g, xp: g * ("torch" in str(g.dtype)),
    lambda g, xp: g * callable(g.size),
    lambda g, xp: g * xp.median(g[:2, :2]),
    lambda g, xp: g * MASK.sum().item(),
    lambda g, xp: oc.call(lambda x: x / x.std(), g),
    lambda g, xp: g * oc.call(lambda: MASK),
]


def run_rule(formula, fused):
    w, rule = (
        torch.zeros(3, 3),
        oc.stateless_with_tree_map(lambda g, p: formula(g, oc.array_namespace(g))),
    )
    optimizer = oc.Optimizer([w], rule, fused=fused)
    for seed in range(3):
        MASK[1] = seed
        optimizer.step([randn(3, 3, seed=seed)])
    return w


@pytest.mark.parametrize("formula", PORTABLE)
def test_a_rule_in_the_array_api_is_fused(formula):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(run_rule(formula, None), run_rule(formula, False))


@pytest.mark.parametrize("formula", PYTORCHS_OWN)
def test_any_other_rule_gets_eagers_numbers(formula):
    with pytest.warns(RuntimeWarning, match="running eagerly"):
        assert_close(run_rule(formula, None), run_rule(formula, False), rtol=0, atol=0)
    with pytest.raises(ValueError, match="fused=True, but"):
        run_rule(formula, True)


@pytest.mark.parametrize("formula", [lambda g, xp: g.astype("float32"), lambda g, xp: g[::-1]])
def test_a_rule_for_numpy_alone_gets_eagers_error(formula):
    with pytest.raises((AttributeError, ValueError), match=r"astype|step must be"):
        run_rule(formula, None)


def test_numpy_programs_do_not_load_pytorch():
    script = """
import sys, numpy, optimcore as oc
oc.SGD([oc.Param(numpy.ones(2), numpy.ones(2))], fused=False).step(lambda: 0.0)
print("torch" in sys.modules)
"""
    assert output_of(sys.executable, "-c", script, cwd=CHECKOUT).strip() == "False"
