"""`optimcore.compat.torch` against `torch.optim` itself."""

import copy
import inspect
import io
import pickle
import sys

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler, swa_utils
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import optimcore as oc
from optimcore.compat import torch as ot
from tests.processes import output_of

CLASSES = sorted(set(ot.__all__) - {"Optimizer", "PerParameterOptimizer"})
SHARED = [(name, {}) for name in CLASSES if hasattr(torch.optim, name) and name != "LBFGS"] + [
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    ("LBFGS", {"history_size": 3, "max_iter": 2, "lr": 0.1}),
    ("LBFGS", {"history_size": 3, "max_iter": 4, "line_search_fn": "strong_wolfe"}),
]


def weights(dtype=torch.float64):
    """The names are not in sorted order, and two shapes are alike, so a mix-up would be silent."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.nn.Parameter(torch.randn(3, 4, generator=generator).to(dtype)) for name in "zam"
    }


def train(opt, params, steps, scheduler=None):
    """The last parameter gets its first gradient at step 3."""
    for step in steps:

        def closure(step=step):
            opt.zero_grad()
            is_search = type(opt).__name__ == "LBFGS"
            used = list(params.values())[: None if step >= 3 or is_search else -1]
            loss = sum(((p - i).abs() ** 4).sum() * (i + 1) for i, p in enumerate(used)) / 50
            loss.backward()
            for p in used if type(opt).__name__ == "SparseAdam" else ():
                p.grad = p.grad.to_sparse(1)
            return loss

        opt.step(closure)
        if scheduler:
            scheduler()


def through_file(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def assert_same(a, b):
    assert_close(a, b, rtol=0, atol=0)


def test_every_class_is_here_with_its_signature_and_its_rule():
    found = {name: getattr(oc, name) for name in oc.__all__ if name[0].isupper()}
    found = {k: x for k, x in found.items() if isinstance(x, type) and issubclass(x, oc.Optimizer)}
    assert sorted(found) == sorted(ot.__all__)
    for name, plain in found.items():
        twin = getattr(ot, name)
        assert issubclass(twin, plain) and issubclass(twin, torch.optim.Optimizer)
        assert inspect.signature(twin) == inspect.signature(plain)
    with pytest.raises(ValueError, match="only fills the first state"):
        ot.Rprop(weights(), lr=lambda step: 0.1)


@pytest.mark.parametrize(("name", "arguments"), SHARED)
def test_a_run_moves_from_pytorch_and_back(name, arguments):
    expected, params = weights(), weights()
    train(getattr(torch.optim, name)(expected.values(), **arguments), expected, range(6))
    saved = None
    legs = [(torch.optim, [0]), (ot, [1]), (torch.optim, [2, 3]), (ot, [4]), (torch.optim, [5])]
    for library, steps in legs:
        # Only the first is given the arguments: the others must take them from the file.
        opt = getattr(library, name)(
            params.items(), **({} if saved else arguments), **eager(library)
        )
        if saved:
            opt.load_state_dict(saved)
        train(opt, params, steps)
        saved = through_file(opt.state_dict())
    # PyTorch's Muon iterates in bfloat16, and it keeps NAdam's and ASGD's scalars in float32.
    tolerance = {"Muon": 2e-4, "NAdam": 1e-8, "ASGD": 1e-7}.get(name, 1e-11)
    assert_close(params, expected, rtol=0, atol=tolerance)


def eager(library):
    """Compiling every rule would take most of these tests' time."""
    return {"fused": False} if library is ot else {}


@pytest.mark.parametrize("name", ["AdamW", "LBFGS"])
def test_complex_parameters_move_too(name):
    arguments = {"lr": 0.1} | ({"max_iter": 2} if name == "LBFGS" else {})
    expected, params = weights(torch.complex128), weights(torch.complex128)
    for p in (*expected.values(), *params.values()):
        p.data += 0.5j * p.data.flip(0)
    train(getattr(torch.optim, name)(expected.values(), **arguments), expected, range(3))
    opt = None
    for step, library in enumerate([torch.optim, ot, torch.optim]):
        last, opt = opt, getattr(library, name)(params.values(), **arguments, **eager(library))
        if last:
            opt.load_state_dict(last.state_dict())
        train(opt, params, [step])
    assert_close(params, expected, rtol=0, atol=1e-11)


def test_the_layout_is_that_of_pytorch():
    saved = []
    for library in (torch.optim, ot):
        params = weights()
        groups = [{"params": [x], "name": x[0]} for x in params.items()]
        opt = library.AdamW(groups, lr=0.1)
        assert opt.state_dict()["state"] == {} and not opt.state
        train(opt, params, [0])
        assert [id(p) for p in opt.state] == [id(params["z"]), id(params["a"])]
        assert params["z"] in opt.state and params["m"] not in opt.state
        saved.append(opt.state_dict())
    theirs, ours = saved
    assert_close(ours["state"], theirs["state"])
    for group, expected in zip(ours["param_groups"], theirs["param_groups"], strict=True):
        assert expected.items() <= group.items()


OPTIONS = {
    "clip_norm": 0.5,
    "update_every": 2,
    "average_decay": 0.9,
    "loss_scale": "dynamic",
    "overrides": {"a": {"lr_scale": 0.5}},
}
MAKERS = {
    **{name: lambda p, name=name: getattr(ot, name)(p, fused=False) for name in CLASSES},
    "history": lambda p: ot.LBFGS(p, lr=0.1, max_iter=2, history_size=4),
    "options": lambda p: ot.AdamW(p, lambda step: 0.1 / (1 + step), **OPTIONS),
    "lazy": lambda p: ot.Adam([{"params": p, "lazy": True}], fused=False),
    "factory": lambda p: ot.Optimizer(p, oc.adamw, {"learning_rate": 0.1}, fused=False),
    "noise": lambda p: ot.Optimizer(p, oc.noisy_sgd(0.01, key=0), fused=False),
}
del MAKERS["LBFGS"]


@pytest.mark.parametrize("case", MAKERS)
def test_a_resumed_run_equals_an_unbroken_one(case):
    dtype = torch.bfloat16 if case == "options" else torch.float64
    expected, params = weights(dtype), weights(dtype)
    unbroken = MAKERS[case](expected)
    train(unbroken, expected, range(6))
    opt = MAKERS[case](params)
    for steps in ([], [0, 1, 2], [3, 4, 5]):
        train(opt, params, steps)
        saved, opt = through_file(opt.state_dict()), MAKERS[case](params)
        opt.load_state_dict(saved)
    assert_same(params, expected)
    assert_same(opt.state_dict()["state"], unbroken.state_dict()["state"])
    assert_same(*(x.state_dict()["optimcore"]["state"] for x in (opt, unbroken)))
    assert opt.steps == unbroken.steps


def test_assigned_options_and_labels_come_back():
    opt, other = ot.SGD(weights()), ot.SGD(weights())
    opt.clip_norm = 0.5
    opt.param_groups[0].update(name="body", lr=0.25, lazy=True)
    other.load_state_dict(through_file(opt.state_dict()))
    group = other.param_groups[0]
    assert (other.clip_norm, group["name"], group["lr"], group["lazy"]) == (0.5, "body", 0.25, True)


def test_options_start_afresh_on_the_state_of_pytorch():
    expected, params = weights(), weights()
    train(torch.optim.Adam(expected.values()), expected, range(3))
    theirs = torch.optim.Adam(params.values())
    train(theirs, params, range(2))
    opt = ot.Adam(params, update_every=2, average_decay=0.9, fused=False)
    train(opt, weights() | params, [0])  # A load drops this half of a window.
    opt.load_state_dict(theirs.state_dict())
    train(opt, params, [2, 2])
    assert opt.steps == 3
    assert_close(params, expected)
    with opt.averaged():
        assert_close(params, expected)


def test_parameters_with_the_same_names_are_matched_by_them():
    params = weights()
    theirs = torch.optim.Adam(params.items())
    train(theirs, params, [3])
    opt = ot.Adam(sorted(params.items()))
    opt.load_state_dict(theirs.state_dict())
    for p in params.values():
        assert_same(opt.state[p]["exp_avg"], theirs.state[p]["exp_avg"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.pop("state"), "expected a dict from state_dict"),
        (lambda x: x["param_groups"][0]["params"].pop(), r"groups have \[2\] parameters"),
        (lambda x: x["state"][0].pop("exp_avg"), "'exp_avg' of parameter 'z' is missing"),
        (lambda x: x["state"][1].update(exp_avg=torch.ones(2)), r"has shape \(2,\)"),
        (lambda x: x["state"].update({7: {}}), "in no group"),
        (lambda x: x["param_groups"][0].update(lr=-1.0), "lr"),
    ],
)
@pytest.mark.parametrize("library", [torch.optim, ot])
def test_a_state_that_does_not_fit_changes_nothing(library, spoil, message):
    params = weights()
    source = library.Adam(params.items(), lr=0.5, **eager(library))
    opt = ot.Adam(params, fused=False)
    train(source, params, [3, 4])
    train(opt, params, [3])
    saved, before = source.state_dict(), opt.state_dict()
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(saved)
    assert_same(opt.state_dict()["state"], before["state"])
    assert opt.lr == 1e-3


@pytest.mark.parametrize(
    ("theirs", "make", "message"),
    [
        ("Adam", ot.RAdam, "'amsgrad', which is an argument of another class"),
        ("SGD", ot.Adam, "'momentum', which is an argument of another class"),
        ("SGD", lambda p: ot.SGD(p, lambda step: 0.1), "does not count its steps"),
    ],
)
def test_what_would_go_on_differently_is_refused(theirs, make, message):
    params = weights()
    source = getattr(torch.optim, theirs)(params.values())
    train(source, params, [0])
    with pytest.raises(ValueError, match=message):
        make(params).load_state_dict(source.state_dict())


def test_a_buffer_is_dropped_once_the_momentum_is_0():
    params = weights()
    source, opt = torch.optim.SGD(params.values(), momentum=0.9), ot.SGD(params)
    train(source, params, [0])
    source.param_groups[0]["momentum"] = 0
    opt.load_state_dict(source.state_dict())
    assert opt.state[params["z"]] == {}


SCHEDULERS = {
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, [0.1, 0.2], total_steps=8),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.01, 0.1, 2),
    "plateau": lambda opt: lr_scheduler.ReduceLROnPlateau(opt, patience=1),
    "swa": lambda opt: swa_utils.SWALR(opt, 0.05, anneal_epochs=3),
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: step / 4),
}


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize("case", SCHEDULERS)
def test_the_schedulers_of_pytorch(name, case):
    results = []
    for library in (torch.optim, ot):
        z, a, m = (params := weights()).values()
        opt = getattr(library, name)([z, m], lr=0.01, **eager(library))
        opt.add_param_group({"params": a, "lr": 0.02})
        scheduler, metric = SCHEDULERS[case](opt), [1.0] * (case == "plateau")
        train(opt, params, range(5), lambda s=scheduler, metric=metric: s.step(*metric))
        results.append(params)
    assert_close(*results, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", [oc.AdamW, ot.AdamW])
def test_grad_scaler(kind):
    results = []
    for make in (lambda model: torch.optim.AdamW(model.parameters()), kind):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2)
        opt, scaler = make(model), torch.amp.GradScaler("cpu")
        for factor in (1.0, float("inf"), 2.0):
            opt.zero_grad()
            scaler.scale(model(torch.ones(3)).square().sum() * factor).backward()
            scaler.step(opt)
            scaler.update()
        results.append((model.state_dict(), opt.state[model.bias]["exp_avg"], scaler.get_scale()))
    assert_close(*results)
    assert opt.steps == 2 and opt.param_groups[0]["param_names"] == ["weight", "bias"]


def test_hooks_run_as_in_pytorch():
    logs = []
    for library in (torch.optim, ot):
        params, log = weights(), []
        opt = library.SGD(params.values(), **eager(library))

        def note(text, log=log):
            return lambda *args: log.append((text, len(args)))

        handle = opt.register_step_pre_hook(note("before step"))
        opt.register_state_dict_pre_hook(note("before save"))
        opt.register_state_dict_post_hook(lambda opt, saved: saved | {"mine": 1})
        opt.register_load_state_dict_pre_hook(lambda opt, x, log=log: log.append(x.pop("mine")))
        opt.register_load_state_dict_post_hook(note("after load"))
        train(opt, params, [0])
        handle.remove()
        with register_optimizer_step_post_hook(note("after any step")):
            train(opt, params, [1])
        train(opt, params, [2])
        opt.load_state_dict(saved := opt.state_dict())
        logs.append([*log, saved["mine"]])
    assert logs[0] == logs[1] and len(logs[0]) == 6


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: through_file(x, False)],
)
def test_a_copy_trains_its_own_parameters(duplicate):
    params = weights()
    opt = ot.AdamW(params, clip_norm=1.0, fused=False)
    scheduler = lr_scheduler.StepLR(opt, 1)
    opt.register_step_pre_hook(lambda *args: None)
    train(opt, params, [0], scheduler.step)
    copied, twin = duplicate((params, opt))
    train(twin, copied, [1])
    assert (type(twin), twin.steps, opt.steps) == (ot.AdamW, 2, 1)
    train(opt, params, [1])
    assert_same(copied, params)


def test_checkpoints_are_those_of_the_plain_class(tmp_path):
    params, loaded = weights(), weights()
    opt, plain = ot.AdamW(params, fused=False), oc.AdamW(loaded, fused=False)
    train(opt, params, [0])
    oc.save(tmp_path / "a", opt)
    oc.load(tmp_path / "a", plain)
    train(plain, loaded, [1])
    oc.save(tmp_path / "a", plain)
    oc.load(tmp_path / "a", opt)
    assert_same(params, loaded)
    train(plain, loaded, [2])
    opt.load_state_dict(plain.state_dict())
    assert opt.steps == 3
    with pytest.raises(ValueError, match=r"compat\.torch"):
        plain.load_state_dict(opt.state_dict())


def test_the_mixin_serves_a_class_of_ones_own():
    class Mine(oc.PerParameterOptimizer):
        def __init__(self, params, lr=0.1, **options):
            super().__init__(locals())

        @staticmethod
        def rule(lr: float):
            return oc.sgd(lr, momentum=0.5)

    class TorchMine(ot.Optimizer, Mine):
        pass

    results = []
    for make in (lambda p: torch.optim.SGD(p, 0.1, 0.5), lambda p: TorchMine(p, fused=False)):
        opt = make((params := weights()).values())
        train(opt, params, range(3), lr_scheduler.StepLR(opt, 1).step)
        opt.load_state_dict(through_file(opt.state_dict()))
        train(opt, params, [3])
        results.append(params)
    assert_close(*results)
    with pytest.raises(TypeError, match="first base"):
        type("Backwards", (Mine, ot.Optimizer), {})


def test_a_scheduler_is_told_why_a_ready_rule_has_no_rate():
    with pytest.raises(KeyError, match="ready transformation"):
        lr_scheduler.StepLR(ot.Optimizer(weights(), oc.adam(0.1)), 1)


def test_other_parameters_are_refused():
    with pytest.raises(TypeError, match="only PyTorch's tensors"):
        ot.SGD([np.ones(2)])


def test_the_plain_classes_have_defaults_and_name_their_twins():
    opt = oc.AdamW([{"params": weights(), "lr": 0.5}], betas=(0.5, 0.6))
    assert (opt.defaults["lr"], opt.defaults["betas"]) == (1e-3, (0.5, 0.6))
    with pytest.raises(TypeError, match="defaults cannot be edited"):
        opt.defaults["lr"] = 1.0
    generic = oc.Optimizer([np.ones(2)], oc.adam, {"learning_rate": 0.1})
    assert (generic.defaults["lr"], generic.defaults["b1"]) == (0.1, 0.9)
    for make in SCHEDULERS.values():
        with pytest.raises(TypeError, match=r"optimcore\.compat\.torch"):
            make(oc.AdamW([{"params": [p]} for p in weights().values()][:2]))
    assert opt.__class__ is oc.AdamW and not isinstance(opt, torch.optim.Optimizer)


def test_a_group_takes_only_its_own_tensors_again():
    group = ot.SGD(weights()).param_groups[0]
    group["params"] = list(group["params"])
    with pytest.raises(ValueError, match="cannot be replaced"):
        group["params"] = group["params"][::-1]


def test_only_this_module_loads_pytorch(tmp_path):
    script = """import sys, numpy, optimcore as oc, optimcore.compat
opt = oc.AdamW([oc.Param(numpy.ones(2))])
oc.lr_scheduler.StepLR(opt, 1), dict(opt.param_groups[0]), opt.defaults
print("torch" in sys.modules)"""
    assert output_of(sys.executable, "-c", script, cwd=tmp_path).strip() == "False"
