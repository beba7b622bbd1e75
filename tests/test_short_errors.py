"""Errors about big models name the difference, and fit on a screen."""

import inspect

import numpy as np
import pytest
import torch

import optimcore as oc

MOST = 1200  # Fifteen lines.
LAST = "encoder.layer.99.attention.output.weight"
NAMES = [LAST.replace("99", str(i)) for i in range(100)]


def model(names=NAMES, size=30):
    return {name: np.ones(size) for name in names}


def flags(names=NAMES, value=True):
    return dict.fromkeys(names, value)


def eager(params, rule):
    return oc.Optimizer(params, rule, fused=False)


def update(rule, grads, params):
    rule.update(grads, rule.init(model()), params)


def stepped(params):
    optimizer = oc.Adam(params, fused=False)
    optimizer.step(params)
    return optimizer


def load(saved, into):
    into.load_state_dict(saved.state_dict())


def decayed(mask):
    return oc.Optimizer(model(), oc.adamw, {"lr": 0.1, "mask": mask}, fused=False)


def reopen(saved, into):
    oc.save("run", saved)
    oc.load("run", into)


FULL, SHORT, OTHER = model(), model(NAMES[:-1]), model([f"decoder.{x}" for x in NAMES])
LISTED = list(FULL.values())
CASES = {
    "a missing gradient": (lambda: oc.Adam(model()).step(SHORT), LAST),
    "an extra gradient": (lambda: oc.Adam(model(SHORT)).step(FULL), LAST),
    "other gradients": (lambda: oc.Adam(model()).step(OTHER), "92 more"),
    "a list of gradients": (lambda: oc.Adam(model()).step(LISTED), "list of 100"),
    "a dict of gradients": (lambda: oc.Adam(LISTED).step(FULL), "list or tuple of 100"),
    "nested gradients": (lambda: oc.Adam({"a": [model()]}).step({"a": [SHORT]}), "at 'a.0'"),
    "ungrouped gradients": (lambda: oc.Adam([{"params": model()}]).step(FULL), "groups"),
    "map": (lambda: oc.tree.map(np.add, [FULL], [SHORT]), f"at '0' lacks ['{LAST}']"),
    "map of lists": (lambda: oc.tree.map(np.add, LISTED, LISTED[1:]), "list of 99"),
    "map of kinds": (lambda: oc.tree.map(np.add, FULL, LISTED), "list of 100"),
    "map of None": (lambda: oc.tree.map(np.add, [None], [FULL]), "None at '0'"),
    "vdot": (lambda: oc.tree.vdot(FULL, SHORT), LAST),
    "apply_updates": (lambda: oc.apply_updates(FULL, SHORT), LAST),
    "update": (lambda: update(oc.adam(0.1), SHORT, FULL), LAST),
    "params of update": (lambda: update(oc.adamw(0.1), FULL, SHORT), LAST),
    "per_leaf": (lambda: update(oc.per_leaf(oc.adam(0.1)), SHORT, FULL), LAST),
    "MultiSteps": (lambda: update(oc.MultiSteps(oc.sgd(0.1), 2), SHORT, FULL), LAST),
    "mask": (lambda: eager(model(), oc.adamw(0.1, mask=flags(SHORT))).step(FULL), LAST),
    "fused mask": (lambda: oc.Optimizer(model(), oc.freeze(flags(SHORT))).step(FULL), LAST),
    "labels": (lambda: oc.partition({1: oc.sgd(0.1)}, flags(SHORT, 1)).init(FULL), LAST),
    "label": (lambda: oc.partition(flags(value=oc.sgd(0.1)), flags(value=1)).init(FULL), "92 more"),
    "bounds": (lambda: oc.projections.projection_box(FULL, SHORT, 2.0), LAST),
    "load": (lambda: load(oc.Adam(SHORT), oc.Adam(FULL)), LAST),
    "load of others": (lambda: load(oc.Adam(OTHER), oc.Adam(FULL)), "more"),
    "load of shapes": (lambda: load(stepped(model(size=2)), oc.Adam(FULL)), "more"),
    "load of a mask": (lambda: load(decayed(flags()), decayed(flags() | {LAST: False})), LAST),
    "load of a rule": (
        lambda: load(eager(FULL, oc.chain(*[oc.clip(1.0)] * 300)), eager(FULL, oc.sgd(0.1))),
        "sgd",
    ),
    "file": (lambda: reopen(oc.Adam(OTHER), oc.Adam(FULL)), "more"),
    "file of shapes": (lambda: reopen(oc.Adam(model(size=2)), oc.Adam(FULL)), "more"),
    "group": (lambda: oc.Adam(FULL).add_param_group(OTHER), "'params'"),
    "hyperparams": (lambda: oc.Optimizer(FULL, oc.adam, LISTED), "hyperparams"),
    "extra": (lambda: eager(FULL, oc.sgd(0.1)).step(FULL, extra=LISTED), "extra"),
    "rates": (lambda: oc.Adam(FULL, lr=flags(value=0.1)), "lr"),
    "betas": (lambda: oc.Adam(FULL, betas=LISTED), "betas"),
    "option": (lambda: oc.Adam(FULL, skip_nonfinite=flags()), "skip_nonfinite"),
    "Param": (lambda: oc.Param(FULL), "Param takes"),
    "schedules": (lambda: oc.join_schedules([FULL, FULL], [1]), "schedules[0]"),
    "scheduler": (lambda: oc.lr_scheduler.StepLR(FULL, 1), "Optimizer"),
    "save": (lambda: oc.save("run", FULL), "ptimizer"),
}


@pytest.mark.parametrize("case", CASES)
def test_an_error_is_short_and_names_the_difference(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call, expected = CASES[case]
    with pytest.raises((TypeError, ValueError)) as caught:
        call()
    assert expected in str(caught.value)
    error = caught.value
    while error:  # A traceback also prints the errors that led to this one.
        assert len(str(error)) < MOST
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def test_an_error_of_the_mapped_function_is_its_own():
    with pytest.raises(ValueError, match="broadcast"):
        oc.tree.map(np.add, FULL, model(size=2))


def factories():
    for module in oc, oc.contrib:
        for name in module.__all__:
            factory = getattr(module, name)
            takes = inspect.signature(factory).parameters if inspect.isfunction(factory) else ()
            if next(iter(takes), None) == "learning_rate":
                yield name, factory


def test_a_factory_that_is_called_as_a_class_points_to_one():
    classes, linear = {x.lower(): x for x in oc.__all__ if x[0].isupper()}, torch.nn.Linear(2, 2)
    assert len(dict(factories())) > 30
    for name, factory in factories():
        way = rf"oc\.{classes[name]}\(params" if name in classes else r"oc\.Optimizer\(params"
        for params in FULL, LISTED, linear, linear.parameters(), [{"params": [oc.Param(1.0)]}]:
            for keywords in {}, {"lr": 0.1}:
                with pytest.raises(TypeError, match=way) as caught:
                    factory(params, **keywords)
                assert len(str(caught.value)) < MOST
        with pytest.raises(TypeError, match=f"no argument 'lr'.*learning_rate.*{way}"):
            factory(lr=0.1)
    with pytest.raises(TypeError, match=r"'betas'.*b1, b2.*oc\.Adam\("):
        oc.adam(0.1, betas=(0.9, 0.99))
