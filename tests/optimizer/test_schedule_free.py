import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import schedulefree
import torch
from numpy.testing import assert_allclose, assert_array_equal

import optimcore as oc
from optimcore.compat import torch as ot

SHAPES = {"w": (70, 60), "b": (5,), "frozen": (3,)}


def draw(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(dtype) for name, shape in SHAPES.items()}


def advance(opt, steps, dtype=np.float32):
    for _ in range(steps):
        opt.step(draw(100 + opt.steps, dtype) | {"frozen": None})


def run(steps=4, dtype=np.float32, seed=0, **options):
    params = draw(seed, dtype)
    opt = oc.AdamWScheduleFree(params, lr=0.1, weight_decay=0.1, warmup_steps=2, **options)
    advance(opt, steps, dtype)
    return params, opt


def assert_same(a, b):
    assert {k: x.tobytes() for k, x in a.items()} == {k: x.tobytes() for k, x in b.items()}


def load_weights(params, values):
    for name, x in values.items():
        params[name][...] = x


def average(params, opt):
    with opt.averaged():
        return copy.deepcopy(params)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "arguments",
    [{}, {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.2, "warmup_steps": 5, "r": 0.5}],
)
def test_numbers_are_the_authors(arguments, fused):
    def trained(kind, **options):
        params = [torch.tensor(x, requires_grad=True) for x in draw(0, np.float64).values()]
        own = {"lr": 0.03, "eps": 1e-2, "warmup_steps": 3, "weight_lr_power": 1.0}
        opt = kind([{"params": params[:1]}, {"params": params[1:], **own}], **arguments, **options)
        rates, seen = [group["lr"] for group in opt.param_groups], []
        for step, factor in enumerate([0, 1, 1, 2, 0.5, 0.1, 3, 1, 1, 1]):
            opt.train()
            for group, rate in zip(opt.param_groups, rates, strict=True):
                group["lr"] = rate * factor
            for param, grad in zip(params[:2], draw(step + 1, np.float64).values(), strict=False):
                param.grad = torch.tensor(grad)
            opt.step()
            seen += [x.detach().clone() for x in params]
            opt.eval()
            seen += [x.detach().clone() for x in params]
        return seen

    expected = trained(schedulefree.AdamWScheduleFree)
    for kind in (oc.AdamWScheduleFree, ot.AdamWScheduleFree):
        torch.testing.assert_close(trained(kind, fused=fused), expected, rtol=0, atol=1e-13)


VARIANTS = pytest.mark.parametrize(
    "options",
    [{}, {"dtype": np.float16}, {"dtype": ml_dtypes.bfloat16}, {"state_dtype": "int8"}],
    ids=["float32", "float16", "bfloat16", "int8"],
)


@VARIANTS
def test_evaluating_leaves_no_trace(options):
    params, opt = run(**options)
    before = copy.deepcopy(params)
    opt.eval()
    opt.eval()
    shown = copy.deepcopy(params)
    assert not np.array_equal(shown["w"], before["w"])
    assert_array_equal(shown["frozen"], before["frozen"])
    assert_allclose(shown["w"].astype(float), average(*run())["w"], atol=0.05)
    for action in (lambda: opt.step(draw(1)), opt.flush, opt.reset):
        with pytest.raises(ValueError, match=r"call optimizer\.train\(\) first"):
            action()
    assert_same(average(params, opt), shown)
    assert_same(params, shown)
    opt.train()
    opt.train()
    assert_same(params, before)
    with pytest.raises(KeyError), opt.averaged():
        assert_same(params, shown)
        raise KeyError
    advance(opt, 2, params["w"].dtype)
    assert_same(params, run(6, **options)[0])


@VARIANTS
@pytest.mark.parametrize("saved_in", ["train", "eval"])
@pytest.mark.parametrize("loaded_in", ["train", "eval"])
def test_a_file_is_the_same_in_either_mode(options, saved_in, loaded_in, tmp_path):
    params, opt = run(**options)
    expected = average(params, opt)
    getattr(opt, saved_in)()
    before = copy.deepcopy(params)
    oc.save(tmp_path / "run", opt)
    assert_same(params, before)
    with oc.read(tmp_path / "run") as saved:
        assert_same(saved.average, expected)
        assert_same(saved.params, run(**options)[0])
    params, opt = run(2, seed=1, **options)
    getattr(opt, loaded_in)()
    oc.load(tmp_path / "run", opt)
    assert_same(params, expected if loaded_in == "eval" else run(**options)[0])
    opt.train()
    advance(opt, 2, params["w"].dtype)
    assert_same(params, run(6, **options)[0])


@pytest.mark.parametrize("saved_in", ["train", "eval"])
@pytest.mark.parametrize("loaded_in", ["train", "eval"])
@pytest.mark.parametrize("weights_first", [True, False])
def test_a_state_dict_resumes_beside_its_weights(saved_in, loaded_in, weights_first):
    weights, opt = run()
    getattr(opt, saved_in)()
    saved = opt.state_dict()
    params, opt = run(2, seed=1)
    getattr(opt, loaded_in)()
    loads = [lambda: opt.load_state_dict(saved), lambda: load_weights(params, weights)]
    for load in loads[:: -1 if weights_first else 1]:
        load()
    assert_same(params, weights)
    if saved_in == "eval":
        with pytest.raises(ValueError, match="eval mode"):
            advance(opt, 1)
        opt.train()
    advance(opt, 2)
    assert_same(params, run(6)[0])


def test_loaded_weights_stay_where_they_happen_to_equal_the_average():
    params, opt = run()
    saved = opt.state_dict()
    opt.eval()
    params["w"][0] = params["b"][0] = 7
    loaded = copy.deepcopy(params)
    opt.load_state_dict(saved)
    assert_same(params, loaded)


def test_a_state_dict_of_eval_mode_also_goes_with_the_weights_for_training():
    params, opt = run()
    with opt.averaged():
        saved, expected = opt.state_dict(), copy.deepcopy(params)
    opt.load_state_dict(saved)
    assert_same(params, expected)
    opt.train()
    assert_same(params, run()[0])


@pytest.mark.parametrize("key", ["trained", "offset"])
def test_a_refused_load_keeps_the_mode(key):
    params, opt = run()
    opt.eval()
    saved, before = opt.state_dict(), copy.deepcopy(params)
    saved["state"]["b"][key] = np.zeros(2, np.float32)
    with pytest.raises(ValueError, match=key):
        opt.load_state_dict(saved)
    with pytest.raises(ValueError, match="eval mode"):
        advance(opt, 1)
    assert_same(params, before)


def test_a_pickle_keeps_the_mode():
    params, opt = run()
    opt.eval()
    params, opt = pickle.loads(pickle.dumps((params, opt)))
    with pytest.raises(ValueError, match="eval mode"):
        advance(opt, 1)
    opt.train()
    advance(opt, 2)
    assert_same(params, run(6)[0])


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_weights_loaded_before_the_first_step_are_the_start(mode):
    params, opt = run(0, seed=1)
    getattr(opt, mode)()
    load_weights(params, draw(0))
    opt.train()
    advance(opt, 4)
    assert_same(params, run()[0])


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_weights_loaded_later_are_not_pulled_back(mode):
    (params, opt), (unmoved, other) = run(), run()
    for group in (*opt.param_groups, *other.param_groups):
        group["weight_decay"] = 0.0
    getattr(opt, mode)()
    params["w"] += 5
    opt.train()
    advance(opt, 20)
    advance(other, 20)
    assert_allclose(average(params, opt)["w"], average(unmoved, other)["w"] + 5, atol=1e-5)


def test_a_missing_gradient_leaves_the_parameter_and_its_average():
    params, opt = run()
    before, shown = params["b"].copy(), average(params, opt)["b"]
    opt.step(draw(1) | {"b": None})
    assert_array_equal(params["b"], before)
    assert_array_equal(average(params, opt)["b"], shown)


def test_only_the_second_moment_is_coded():
    own = run(state_dtype="int8")[1].state_dict()["state"]["w"]
    assert (own["exp_avg_sq"].itemsize, own["offset"].itemsize) == (1, 4)


def test_a_second_average_cannot_be_assigned():
    with pytest.raises(ValueError, match="an average of its own"):
        run()[1].average_decay = 0.9


def test_the_authors_state_dict_is_refused():
    param = torch.ones(3, requires_grad=True)
    param.grad, theirs = torch.ones(3), schedulefree.AdamWScheduleFree([param])
    theirs.train()
    theirs.step()
    with pytest.raises(ValueError, match="does not fit"):
        ot.AdamWScheduleFree([param]).load_state_dict(theirs.state_dict())
