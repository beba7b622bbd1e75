"""`overrides`, `lr_scale` and `rates`."""

import copy
import pickle

import numpy as np
import pytest

import optimcore as oc
from optimcore.compat import keras, neunet

SHAPES = {"body.bias": (3,), "body.weight": (4, 3), "head.bias": (2,), "head.weight": (3, 2)}
OVERRIDES = {"*.bias": {"weight_decay": 0}, "body.*": {"lr_scale": 0.1}}


def draw(seed):
    rng = np.random.default_rng(seed)
    flat = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
    return {x: {k: flat[f"{x}.{k}"] for k in ("bias", "weight")} for x in ("body", "head")}


def run(opt, seeds):
    for seed in seeds:
        opt.step(draw(seed))


def assert_close(a, b, rtol=1e-11):
    for x, y in zip(oc.tree.leaves(a), oc.tree.leaves(b), strict=True):
        np.testing.assert_allclose(x, y, rtol=rtol, atol=0)


def is_vector(name, array):
    return array.ndim == 1


def ramp(step):
    return step / 4


@pytest.mark.parametrize("fused", [False, True])
def test_they_give_pytorchs_groups_under_a_scheduler_with_one_trace(fused):
    import torch

    params = draw(0)
    tensors = [torch.tensor(x) for x in oc.tree.leaves(params)]
    settings = [(0.01, 0), (0.01, 0.3), (0.1, 0), (0.1, 0.3)]
    peer = torch.optim.AdamW(
        {"params": [x], "lr": lr, "weight_decay": decay}
        for x, (lr, decay) in zip(tensors, settings, strict=True)
    )
    opt = oc.AdamW(params, 0.1, weight_decay=0.3, overrides=OVERRIDES, clip_norm=2, fused=fused)
    ours, theirs = (
        module.ExponentialLR(x, 0.8)
        for module, x in ((oc.lr_scheduler, opt), (torch.optim.lr_scheduler, peer))
    )
    for seed in range(1, 5):
        rates = [group["lr"] for group in peer.param_groups]
        assert opt.rates == pytest.approx(dict(zip(SHAPES, rates, strict=True)))
        for tensor, grad in zip(tensors, oc.tree.leaves(draw(seed)), strict=True):
            tensor.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(tensors, 2)
        peer.step(), theirs.step()
        opt.step(draw(seed)), ours.step()
    assert_close(params, [x.numpy() for x in tensors], rtol=1e-7)
    assert len(opt.param_groups) == 1 and opt.lr == pytest.approx(0.1 * 0.8**4)
    assert set(opt.state["body.bias"]) == {"step", "exp_avg", "exp_avg_sq"}
    assert opt.step_info().traces == fused


def clipped_adam(lr=0.1, b1=0.9):
    return oc.chain(oc.clip_by_global_norm(0.5), oc.adam(lr, b1), oc.clip_by_global_norm(0.1))


def matrices(params):
    return {x: {k: array.ndim > 1 for k, array in part.items()} for x, part in params.items()}


def by_factory(factory, **hyperparams):
    return lambda params, **options: oc.Optimizer(params, factory, hyperparams, **options)


MAKERS = {
    "clipped": by_factory(clipped_adam),
    "mask": by_factory(oc.adamw, learning_rate=0.1, weight_decay=0.5, mask=matrices),
    "labels": lambda params, **options: oc.MuonAdamW(params, muon_mask=matrices, **options),
    "prodigy": by_factory(oc.contrib.prodigy),
    "neunet": neunet.Adam,
}


@pytest.mark.parametrize(
    ("name", "fused"), [*((x, False) for x in MAKERS), ("clipped", True), ("mask", True)]
)
def test_a_scale_of_one_changes_nothing_and_takes_over_a_run_without(name, fused):
    ours, expected = draw(0), draw(0)
    plain = MAKERS[name](expected, fused=False, update_every=2)
    run(plain, range(1, 4))
    oc.tree.map(np.copyto, ours, expected)
    overrides = {"*.bias": {"lr_scale": 1}, "body.*": {"lr_scale": 1}}
    opt = MAKERS[name](ours, overrides=overrides, fused=fused, update_every=2)
    opt.load_state_dict(plain.state_dict())
    for each in (opt, plain):
        run(each, range(4, 9))
    assert_close(ours, expected)
    assert opt.state_dict()["state"]["body.bias"].keys() == (
        plain.state_dict()["state"]["body.bias"].keys()
    )


@pytest.mark.parametrize("fused", [False, True])
def test_schedules_groups_and_the_later_key(fused):
    overrides = {
        "*": {"lr_scale": 3},
        is_vector: {"lr_scale": ramp, "weight_decay": lambda step: 1 / (1 + step)},
        "c": {"lr": 0.25},
    }
    a, b, c, d = np.ones((1, 1)), np.ones(1), np.ones((1, 1)), np.ones(1)
    groups = [{"params": {"a": a, "b": b}}, {"params": {"c": c}, "lr": 7.0, "lr_scale": 9}]
    opt = oc.SGD(groups, lr=lambda step: 1 / (2 + step), overrides=overrides, fused=fused)
    opt.add_param_group({"params": {"d": d}, "lr": 0.5})
    for step in range(4):
        lr, decay = 1 / (2 + step), 1 / (1 + step)
        rates = {"a": 3 * lr, "b": ramp(step) * lr, "c": 0.75, "d": ramp(step) / 2}
        assert opt.rates == pytest.approx(rates)
        expected = [
            x - rate * (1 + (x.ndim == 1) * decay * x)
            for x, rate in zip((a, b, c, d), rates.values(), strict=True)
        ]
        opt.step([oc.tree.ones_like(group["params"]) for group in opt.param_groups])
        assert_close([a, b, c, d], expected)
    assert opt.step_info().traces == fused


def test_copies_and_checkpoints_go_on_as_the_same_run(tmp_path):
    def make(overrides):
        params = draw(0)
        return params, oc.Optimizer(params, clipped_adam, overrides=overrides, fused=False)

    overrides = {is_vector: {"b1": 0.5}, "body.*": {"lr_scale": ramp}}
    params, opt = make(overrides)
    run(opt, [1, 2])
    oc.save(tmp_path / "run", opt)
    twins = [copy.deepcopy((params, opt)), pickle.loads(pickle.dumps((params, opt)))]
    twins.append(make(overrides))
    oc.load(tmp_path / "run", twins[-1][1])
    run(opt, [3, 4])
    for own, twin in twins:
        run(twin, [3, 4])
        assert_close(own, params, rtol=0)
    for other in (None, overrides | {is_vector: {"b1": 0.6}}, overrides | {"head.*": {"b1": 0.1}}):
        own, twin = make(other)
        with pytest.raises(ValueError, match=r"parameter '\w+\.\w+' had .*, and has "):
            oc.load(tmp_path / "run", twin)
        assert_close(own, draw(0), rtol=0)


def test_an_override_may_change_a_parameters_state():
    opt = oc.Adam(draw(0), overrides={"head.*": {"amsgrad": True}}, fused=False)
    run(opt, [1])
    assert ["max_exp_avg_sq" in opt.state[name] for name in SHAPES] == [False, False, True, True]


def test_rates_of_muon_adamw_are_those_of_each_rule():
    opt = oc.MuonAdamW(draw(0), 0.02, 0.004, overrides={"body.*": {"lr_scale": 0.5}})
    assert list(opt.rates.values()) == pytest.approx([0.002, 0.01, 0.004, 0.02])


def test_keras_shares_its_count_with_variables_that_come_later():
    def variables():
        return [oc.Param(np.ones(2), name=name) for name in ("kernel", "bias")]

    ours, theirs, rates = variables(), variables(), (0.05, 0.1)
    opt = keras.Adam(0.1, overrides={"kernel": {"lr_scale": 0.5}}, fused=False)
    peers = [keras.Adam(rate, fused=False) for rate in rates]
    filler = oc.Param(np.ones(2))
    for step in range(4):
        grad, count = np.array([1.0, step]), 1 + (step > 1)
        opt.apply_gradients([(grad, x) for x in ours[:count]])
        peers[0].apply_gradients([(grad, theirs[0])])
        peers[1].apply_gradients([(grad, x) for x in [filler, theirs[1]][:count]])
        if step == 2:
            opt, ours = pickle.loads(pickle.dumps((opt, ours)))
            for each in (opt, *peers):
                each.iterations = 10
    assert_close([x.data for x in ours], [x.data for x in theirs])
    assert opt.rates == {"kernel": 0.05, "bias": 0.1}


def test_keras_hooks_refuse_them():
    class Hooked(keras.SGD):
        def _decayed_lr(self, var_dtype=None):
            return 0.1

    with pytest.raises(ValueError, match="cannot honour overrides"):
        Hooked(overrides={"*": {"lr_scale": 2}}).apply_gradients([(np.ones(1), np.ones(1))])


SCALED = {"body.*": {"lr_scale": 0.5}}


@pytest.mark.parametrize(
    ("make", "overrides", "message"),
    [
        (oc.Adam, {"bias": {"lr": 1}}, "'bias' of overrides matches no parameter"),
        (oc.Adam, {lambda name, x: False: {}}, "matches no parameter"),
        (oc.Adam, {"*": {"weight_decy": 0}}, "did you mean 'weight_decay'"),
        (oc.Adam, {"*": {"name": "x"}}, "has no argument 'name'"),
        (oc.Adam, {"*": {"clip_norm": 1}}, "holds for all parameters"),
        (oc.Adam, {"*": {"lr_scale": -1}}, "lr_scale must be"),
        (oc.Adam, {"*": {"lr_scale": lambda step: -1}}, "lr_scale that the schedule gave"),
        (oc.Adam, {"*": {"betas": (2, 0.9)}}, "betas"),
        (oc.Adam, {"*": 0.1}, "must be a dict of hyperparameters"),
        (oc.Adam, {0: {}}, "a glob over names"),
        (oc.Adam, ["*"], "overrides must be a dict"),
        (oc.Rprop, {"*": {"lr_scale": ramp}}, "only fills the first state"),
        (oc.LBFGS, SCALED, "cannot honour overrides"),
        (by_factory(oc.adafactor), SCALED, "no rate to multiply"),
        (by_factory(oc.scale_by_adam), SCALED, "no argument 'lr_scale'"),
        (by_factory(oc.adam(0.1)), SCALED, "ready transformation"),
    ],
)
def test_refusals(make, overrides, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(draw(0), overrides=overrides)


def test_an_assignment_that_an_override_cannot_live_with_changes_nothing():
    opt = oc.SGD(draw(0), momentum=0.9, overrides={"*.bias": {"nesterov": True}})
    with pytest.raises(ValueError, match="esterov"):
        opt.param_groups[0]["momentum"] = 0
    assert opt.param_groups[0]["momentum"] == 0.9
    with pytest.raises(TypeError, match="pass overrides to the constructor"):
        opt.overrides = {}
