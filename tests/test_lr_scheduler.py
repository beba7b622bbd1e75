"""The scheduler classes give PyTorch's rates, resume exactly, and refuse what they cannot drive."""

import copy
import inspect
import itertools
import json
import math
import pickle
import re

import numpy as np
import pytest
import torch

import optimcore as oc
from optimcore import lr_scheduler as ours
from optimcore.lr_scheduler import LRScheduler
from tests.processes import CHECKOUT

theirs = torch.optim.lr_scheduler
EPOCHS = 24
METRICS = [5, 4, 4, 4.1, 3.9999, 4, math.nan, 3, 3, 3, 2.95, 3, 3, 3, 6, 7, 7, 7, 7, 1, 1, 1, 1, 1]


def warm(s, opt):
    return s.LinearLR(opt, 0.1, total_iters=3)


def chained(s, opt):
    return s.ChainedScheduler([s.ConstantLR(opt, 0.5, 4), s.StepLR(opt, 3, 0.8)])


def sequential(s, opt):
    return s.SequentialLR(opt, [warm(s, opt), s.CosineAnnealingLR(opt, 9, 0.001)], [3])


SIMPLE = {
    "lambda": lambda s, o, **k: s.LambdaLR(o, [lambda e: 0.9**e, lambda e: 1 / (1 + e)], **k),
    "multiplicative": lambda s, o, **k: s.MultiplicativeLR(o, lambda e: 1 - 0.5 / (e + 1), **k),
    "step": lambda s, o, **k: s.StepLR(o, 4, **k),
    "multi-step": lambda s, o, **k: s.MultiStepLR(o, [9, 0, 3, 3], 0.5, **k),
    "constant": lambda s, o, **k: s.ConstantLR(o, **k),
    "constant-0": lambda s, o, **k: s.ConstantLR(o, 0.5, 0, **k),
    "linear": lambda s, o, **k: s.LinearLR(o, **k),
    "linear-tiny": lambda s, o, **k: s.LinearLR(o, 1e-20, total_iters=10, **k),
    "linear-down": lambda s, o, **k: s.LinearLR(o, 1.0, 0.0, 15, **k),
    "exponential": lambda s, o, **k: s.ExponentialLR(o, 0.9, **k),
    "polynomial": lambda s, o, **k: s.PolynomialLR(o, **k),
    "polynomial-2.5": lambda s, o, **k: s.PolynomialLR(o, 15, 2.5, **k),
    "cosine": lambda s, o, **k: s.CosineAnnealingLR(o, 5, **k),
    "cosine-min": lambda s, o, **k: s.CosineAnnealingLR(o, 11, 0.001, **k),
    "restarts": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 5, **k),
    "restarts-2": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.001, **k),
    "cyclic": lambda s, o, **k: s.CyclicLR(o, 0.01, 0.1, 4, **k),
    "cyclic-2": lambda s, o, **k: s.CyclicLR(o, [0.01, 0.02], [0.1, 0.3], 3, 5, "triangular2", **k),
    "cyclic-exp": lambda s, o, **k: s.CyclicLR(o, 0.01, 0.1, 3, 0, "exp_range", 0.9, **k),
    "cyclic-fn": lambda s, o, **k: s.CyclicLR(
        o, 0.01, 0.1, 2, scale_fn=lambda cycle: 1 / cycle, cycle_momentum=False, **k
    ),
    "one-cycle": lambda s, o, **k: s.OneCycleLR(o, 0.5, EPOCHS, **k),
    "one-cycle-3": lambda s, o, **k: s.OneCycleLR(
        o, [0.5, 0.2], None, 5, 5, 0.25, "linear", True, [0.7, 0.8], 0.9, 5, 10, True, **k
    ),
}
MAKERS = {
    **SIMPLE,
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, patience=1),
    "plateau-max": lambda s, o: s.ReduceLROnPlateau(
        o, "max", 0.5, 1, 0.5, "abs", 2, [0.03, 0.0], 0.01
    ),
    "chained": chained,
    "sequential": sequential,
    "sequential-4": lambda s, o: s.SequentialLR(
        o,
        [
            warm(s, o),
            s.ExponentialLR(o, 0.9),
            s.CosineAnnealingWarmRestarts(o, 3),
            s.OneCycleLR(o, 0.5, 20),
        ],
        [0, 4, 12],
    ),
    "sequential-of-chained": lambda s, o: s.SequentialLR(o, [chained(s, o), warm(s, o)], [8]),
    "sequential-of-sequential": lambda s, o: s.SequentialLR(o, [sequential(s, o), warm(s, o)], [8]),
    "chained-of-sequential": lambda s, o: s.ChainedScheduler(
        [sequential(s, o), s.StepLR(o, 7, 0.9)]
    ),
}


def optimizer(s=ours, name="Adam"):
    if s is ours:
        return getattr(oc, name)(
            [{"params": [np.ones(2)]}, {"params": [np.ones(2)], "lr": 0.05}], 0.1
        )
    first, second = (torch.ones(2, requires_grad=True) for _ in range(2))
    return getattr(torch.optim, name)([{"params": [first]}, {"params": [second], "lr": 0.05}], 0.1)


def advance(scheduler, epoch):
    scheduler.step(*[METRICS[epoch]] * (type(scheduler).__name__ == "ReduceLROnPlateau"))


def reading(scheduler):
    groups = scheduler.optimizer.param_groups
    momenta = [g["betas"][0] if "betas" in g else g["momentum"] for g in groups]
    return [*scheduler.get_last_lr(), *(g["lr"] for g in groups), *momenta]


def history(scheduler, epochs=range(EPOCHS), meddle=False):
    rows = [reading(scheduler)]
    for epoch in epochs:
        if meddle and epoch in (2, 7):
            scheduler.optimizer.param_groups[0]["lr"] *= 1.5
        advance(scheduler, epoch)
        rows.append(reading(scheduler))
    return rows


def assert_same_in_both(run):
    np.testing.assert_allclose(run(ours), run(theirs), rtol=1e-12, atol=1e-16)


pytestmark = pytest.mark.filterwarnings(
    "ignore:Detected call of `lr_scheduler.step", "ignore:The epoch parameter in `scheduler.step"
)


@pytest.mark.parametrize("name", theirs.__all__)
def test_signature_is_pytorchs(name):
    def arguments(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.default) for p in parameters]

    assert sorted(ours.__all__) == sorted(theirs.__all__)
    assert arguments(ours) == arguments(theirs)


@pytest.mark.parametrize(("rule", "meddle"), [("Adam", False), ("SGD", True)])
@pytest.mark.parametrize("name", MAKERS)
def test_rates_and_momenta_are_pytorchs(name, rule, meddle):
    assert_same_in_both(lambda s: history(MAKERS[name](s, optimizer(s, rule)), meddle=meddle))


@pytest.mark.parametrize("name", SIMPLE)
def test_two_schedulers_on_one_optimizer(name):
    def run(s):
        opt = optimizer(s)
        return history(s.ChainedScheduler([SIMPLE[name](s, opt), s.ExponentialLR(opt, 1.05)], opt))

    assert_same_in_both(run)


@pytest.mark.parametrize("name", SIMPLE)
def test_going_on_from_last_epoch(name):
    def run(s):
        opt = optimizer(s)
        history(SIMPLE[name](s, opt), range(2))
        opt.param_groups[0]["lr"] *= 1.7
        return history(SIMPLE[name](s, opt, last_epoch=1), range(12))

    assert_same_in_both(run)


@pytest.mark.parametrize("name", SIMPLE)
def test_going_to_an_epoch(name):
    def run(s):
        scheduler, rows = SIMPLE[name](s, optimizer(s)), []
        for epoch in [7, None, 2, 0, 19, None, *([4.25, 10.5] if "restarts" in name else [])]:
            scheduler.step(epoch)
            rows.append(reading(scheduler))
        return rows

    assert_same_in_both(run)


def made_with_members(name, opt):
    """Return a scheduler, and all that were made for it, itself included."""
    members = []

    class Recording:
        def __getattr__(self, kind):
            return lambda *args, **kwargs: keep(getattr(ours, kind)(*args, **kwargs))

    def keep(scheduler):
        members.append(scheduler)
        return scheduler

    return MAKERS[name](Recording(), opt), members


@pytest.mark.parametrize(
    "order", ["optimizer make load", "make optimizer load", "make load optimizer"]
)
@pytest.mark.parametrize("name", MAKERS)
def test_resuming_is_exact_in_any_order(name, order):
    for stop in (0, 3, 8):
        original, members = made_with_members(name, optimizer())
        history(original, range(stop), meddle=True)
        original.optimizer.param_groups[1]["lr"] *= 1.25
        states = [scheduler.state_dict() for scheduler in members]
        assert json.loads(json.dumps(states)) == states
        opt = optimizer()
        for action in order.split():
            if action == "make":
                resumed, members = made_with_members(name, opt)
            elif action == "optimizer":
                opt.load_state_dict(original.optimizer.state_dict())
            else:
                pairs = list(zip(members, states, strict=True))
                for scheduler, state in pairs[:: -1 if stop == 3 else 1]:
                    scheduler.load_state_dict(state)
        assert resumed.state_dict() == original.state_dict()
        assert history(resumed, range(stop, EPOCHS)) == history(original, range(stop, EPOCHS))


def test_combination_can_take_over_later():
    for later in (chained, sequential):
        opt = optimizer()
        scheduler = ours.SequentialLR(opt, [warm(ours, opt), later(ours, opt)], [5])
        assert history(scheduler)[5:] == history(later(ours, optimizer()), range(EPOCHS - 5))


def test_rate_comes_back_from_zero():
    rates = [row[0] for row in history(ours.ConstantLR(optimizer(), 0.0, 2), range(3))]
    assert rates == [0, 0, 0.1, 0.1]


def test_linear_one_cycle_ends_above_zero_and_then_refuses():
    scheduler = ours.OneCycleLR(optimizer(), 1.0, 10, anneal_strategy="linear")
    assert history(scheduler, range(10))[-1][0] == pytest.approx(4e-6)
    with pytest.raises(ValueError, match="stepped 11 times, but total_steps is 10"):
        scheduler.step()
    assert scheduler.last_epoch == 10


@pytest.mark.parametrize("fused", [False, True])
def test_training_follows_pytorch(fused):
    mine, peer = np.ones(3), torch.ones(3, dtype=torch.float64, requires_grad=True)
    opt, reference = oc.Adam([mine], fused=fused), torch.optim.Adam([peer], foreach=False)
    schedulers = ours.OneCycleLR(opt, 0.1, 10), theirs.OneCycleLR(reference, 0.1, 10)
    for _ in range(10):
        peer.grad = peer.detach() * 2
        opt.step([mine * 2])
        reference.step()
        for scheduler in schedulers:
            scheduler.step()
    np.testing.assert_allclose(mine, peer.detach(), rtol=1e-12)


def test_function_as_the_rule():
    opt = oc.Optimizer([np.ones(2)], oc.adam, {"learning_rate": 0.1})
    ours.CyclicLR(opt, 0.01, 0.03, 2).step()
    group = opt.param_groups[0]
    assert (group["learning_rate"], group["b1"]) == pytest.approx((0.02, 0.85))


class Halving(LRScheduler):
    def __init__(self, optimizer):
        self.table, self.shape, self.calls = np.array([1.0, 0.5, 0.25]), math.sqrt, 0
        super().__init__(optimizer)

    def get_lr(self):
        self.calls += 1
        return [base * self.table[self.last_epoch] for base in self.base_lrs]


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, epoch):
        self.calls += 1
        return 1 / self.calls


@pytest.mark.parametrize("make", [Halving, lambda opt: ours.LambdaLR(opt, Counting())])
def test_users_own_state_is_saved(make):
    original, resumed = make(optimizer()), make(optimizer())
    original.step()
    resumed.load_state_dict(json.loads(json.dumps(original.state_dict())))
    assert history(resumed, range(1)) == history(original, range(1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_goes_with_its_optimizer(clone, tmp_path):
    original = sequential(ours, optimizer())
    twin = clone(original)
    original.step()
    oc.save(tmp_path / "run", original.optimizer)
    oc.load(tmp_path / "run", twin.optimizer)
    assert twin.state_dict() == original.state_dict()
    assert history(twin) == history(original)


@pytest.mark.parametrize("name", ["step", "lambda", "cyclic", "one-cycle", "plateau"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: oc.Adam(p, oc.constant_schedule(0.1)), "group 0 is a schedule"),
        (lambda p: oc.Optimizer(p, oc.adam(0.1)), "ready transformation"),
        (lambda p: oc.Optimizer(p, oc.scale_by_adam), "no argument named lr"),
        (lambda p: oc.adam(0.1), "needs an optimcore.Optimizer"),
    ],
)
def test_optimizer_without_a_plain_rate_is_refused(name, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MAKERS[name](ours, make([np.ones(2)]))


def test_schedule_assigned_later_is_not_replaced():
    scheduler = ours.LambdaLR(optimizer(), lambda epoch: 1.0)
    for group in scheduler.optimizer.param_groups:
        group["lr"] = oc.constant_schedule(0.3)
    with pytest.raises(ValueError, match="is a schedule"):
        scheduler.step()
    scheduler.load_state_dict(json.loads(json.dumps(scheduler.state_dict())))
    assert callable(scheduler.optimizer.param_groups[0]["lr"])


def settings(opt):
    return [{k: v for k, v in group.items() if k != "params"} for group in opt.param_groups]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda o: ours.StepLR(o, 0), "step_size must be"),
        (lambda o: ours.StepLR(o, 2, last_epoch=3), "needs an 'initial_lr' in group 0"),
        (lambda o: ours.ExponentialLR(o, "0.9"), "gamma must be"),
        (lambda o: ours.LinearLR(o, 0.0), "start_factor must be"),
        (lambda o: ours.LambdaLR(o, [abs]), "each of 2 groups, not 1"),
        (lambda o: ours.LambdaLR(o, 0.5), "must be a function"),
        (lambda o: ours.LambdaLR(o, [abs, lambda e: -1.0]), "lr must be"),
        (lambda o: ours.CyclicLR(o, 0.1, 0.2, mode="square"), "mode must be"),
        (lambda o: ours.CyclicLR(o, 0.1, 0.2, base_momentum=1.5), r"betas\[0\] must be"),
        (lambda o: ours.OneCycleLR(o, 0.1), "needs total_steps"),
        (lambda o: ours.ReduceLROnPlateau(o, factor=1.0), "factor must be"),
        (lambda o: ours.ChainedScheduler([]), "at least one"),
        (lambda o: ours.SequentialLR(o, [warm(ours, optimizer())], []), "another optimizer"),
        (lambda o: ours.ChainedScheduler([ours.ReduceLROnPlateau(optimizer())]), "no metric"),
    ],
)
def test_refused_scheduler_leaves_no_trace(make, message, tmp_path):
    opt = optimizer()
    with pytest.raises((TypeError, ValueError), match=message):
        make(opt)
    assert settings(opt) == settings(optimizer())
    oc.save(tmp_path / "run", opt)
    oc.load(tmp_path / "run", optimizer())  # This refuses a file that has a scheduler.


def test_rule_without_momentum_cannot_cycle_it():
    with pytest.raises(ValueError, match="pass cycle_momentum=False"):
        ours.OneCycleLR(optimizer(name="Adagrad"), 0.1, 10)


def test_failed_step_changes_nothing():
    opt = optimizer()
    failing = ours.LambdaLR(opt, [lambda e: 0.5, lambda e: math.nan if e else 1.0])
    scheduler = ours.ChainedScheduler([ours.CyclicLR(opt, 0.1, 0.2, 2), failing])
    before = scheduler.state_dict()
    with pytest.raises(ValueError, match="nan"):
        scheduler.step()
    assert scheduler.state_dict() == before


def test_state_that_does_not_fit_changes_nothing():
    later, scheduler = sequential(ours, optimizer()), sequential(ours, optimizer())
    history(later, range(5))
    good, before = later.state_dict(), scheduler.state_dict()
    for bad, message in [
        ({}, "expected a dict from SequentialLR"),
        (warm(ours, optimizer()).state_dict(), "for LinearLR, not for SequentialLR"),
        ({**good, "param_groups": good["param_groups"][:1]}, "has 1 groups"),
        ({**good, "last_epoch": "5"}, "last_epoch must be a number"),
        ({**good, "_schedulers": good["_schedulers"][:1] * 2}, "not for CosineAnnealingLR"),
        (dict(itertools.islice(good.items(), 1, None)), "lacks _schedulers"),
    ]:
        with pytest.raises(ValueError, match=message):
            scheduler.load_state_dict(bad)
        assert scheduler.state_dict() == before


@pytest.mark.parametrize(
    "metric",
    [
        2,
        np.float32(2),
        np.array([2.0]),
        oc.Param(np.array(2.0)),
        torch.ones((), requires_grad=True) * 2,
    ],
)
def test_kinds_of_metric(metric):
    scheduler = ours.ReduceLROnPlateau(optimizer())
    scheduler.step(metric)
    assert (type(scheduler.best), scheduler.best) == (float, 2.0)


def test_schedules_that_the_docs_offer_instead_follow_the_same_curves():
    page = (CHECKOUT / "docs/migrating.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+LR\(opt.*?)`.*? \| `(.+)` \|$", page, re.MULTILINE)
    assert len(rows) == 7
    names = {"lr": 0.1, "n": 6, "gamma": 0.5, "a": 2, "b": 5, "start": 0.2, "end": 0.9}
    names |= {"power": 2, "low": 0.01, "f": lambda step: 0.9**step} | dict(
        inspect.getmembers(oc.schedules)
    )
    for made, offered in rows:
        scheduler = eval(made, {**dict(inspect.getmembers(ours)), **names, "opt": optimizer()})
        rates = [row[0] for row in history(scheduler, range(6))]
        assert rates == pytest.approx(list(map(eval(offered, names), range(7)))), made
