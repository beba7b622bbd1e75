"""Parameters that have had no gradient yet, and `reset`."""

import copy
import pickle

import numpy as np
import pytest
import torch

import optimcore as oc
from optimcore.optimizers.state import frozen

SHAPES = {"a.w": (4, 3), "a.b": (3,), "b.w": (3, 3), "c.w": (3, 2)}
STAGES = [["c.w"]] * 3 + [["b.w", "c.w"]] * 3 + [list(SHAPES)] * 2
CLASSES = "SGD Momentum Adam AdamW Adagrad RMSprop Adadelta Adamax NAdam RAdam Rprop ASGD LAMB Lion"


def weights(dtype="float64"):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype(dtype) for name, shape in SHAPES.items()}


def gradients(step, names=None):
    rng, names = np.random.default_rng(step + 1), names or STAGES[step]
    drawn = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
    return {name: x if name in names else None for name, x in drawn.items()}


def train(optimizer, steps=range(len(STAGES))):  # noqa: B008
    for step in steps:
        optimizer.step(gradients(step))


def state_bytes(optimizer):
    return optimizer.step_info().state_bytes


def assert_alike(ours, theirs):
    for x, y in zip(oc.tree.leaves(ours), oc.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-12)


def with_rule(tx):
    return lambda params, **options: oc.Optimizer(params, tx, **options)


def test_unfreezing_matches_pytorch_and_costs_a_trace_a_stage(fused):
    params = weights()
    tensors = {name: torch.tensor(x) for name, x in params.items()}
    ours, theirs = oc.AdamW(params, fused=fused), torch.optim.AdamW(tensors.values())
    assert all(ours.state_dict()["state"].values()) and ours.step_info().state_bytes == 0
    for step, names in enumerate(STAGES):
        ours.step(grads := gradients(step))
        for name in names:
            tensors[name].grad = torch.tensor(grads[name])
        theirs.step()
        assert state_bytes(ours) == 2 * sum(params[name].nbytes for name in names)
    assert_alike(params, {name: x.numpy() for name, x in tensors.items()})
    assert not fused or ours.step_info().traces == 3


def makers(options):
    """Each way to make an optimizer, and whether it can go without a frozen parameter's state."""
    lazy = [] if "update_every" in options else ["SparseAdam"]  # It refuses that option.
    for name in [*CLASSES.split(), *lazy, "Adan", "Adafactor"]:
        yield lambda p, name=name, **o: getattr(oc, name)(p, lr=0.1, **o), True
    for name in sorted(frozen._LEAFWISE):
        bare = name in ("identity", "scale_by_adam", "scale_by_rms", "scale_by_trust_ratio")
        arguments = [] if bare else [(lambda t: 1 / (t + 1)) if "schedule" in name else 0.1]
        yield with_rule(getattr(oc, name)(*arguments)), True
    clip, decay = oc.clip_by_global_norm(0.1), oc.add_decayed_weights(0.1)
    yield with_rule(oc.chain(clip, oc.adamw(oc.cosine_decay_schedule(0.1, 9)))), True
    yield with_rule(oc.chain(decay, clip, oc.adam(0.1))), False
    yield with_rule(oc.adamw(0.1, mask={name: "w" in name for name in SHAPES})), False
    yield with_rule(oc.flatten(oc.adam(0.1))), False
    yield with_rule(oc.noisy_sgd(0.1, key=0)), False
    scaled = {"b.*": {"lr_scale": 0.1}}
    yield lambda p, **o: oc.AdamW(p, overrides=scaled, **o), True
    yield lambda p, **o: oc.Optimizer(p, oc.adam, {"learning_rate": 1}, overrides=scaled, **o), True


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float64", {"clip_norm": 0.5}),
        ("float16", {"average_decay": 0.5, "update_every": 2, "loss_scale": "dynamic"}),
    ],
)
def test_the_numbers_are_those_of_a_full_state(dtype, options, monkeypatch):
    def run(make):
        optimizer = make(params := weights(dtype), fused=False, **options)
        train(optimizer, range(4))
        early, is_lean = (
            copy.deepcopy(optimizer.state),
            "frozen" in optimizer.state_dict()["optimizer"],
        )
        train(optimizer, range(4, 8))
        return is_lean, [params, early, optimizer.state_dict()["state"]]

    for make, can_be_lean in makers(options):
        with monkeypatch.context() as patch:
            patch.setattr(frozen, "is_possible", lambda *_: False)
            _, expected = run(make)
        is_lean, found = run(make)
        assert is_lean == can_be_lean
        assert_alike(found, expected)


def test_first_values_are_shown_and_can_be_written():
    optimizer = oc.Adagrad(weights(), initial_accumulator_value=0.5, fused=False)
    train(optimizer, [0])
    before = state_bytes(optimizer)
    assert all((optimizer.state[name]["sum"] == 0.5).all() for name in ("a.w", "a.b", "b.w"))
    assert state_bytes(optimizer) == before
    optimizer.state["a.b"]["sum"][...] = 7
    assert (pickle.loads(pickle.dumps(optimizer)).state["a.b"]["sum"] == 7).all()
    optimizer.state["b.w"]["sum"][...] = 9
    train(optimizer, [3])
    assert_alike(optimizer.state["b.w"]["sum"], 9 + gradients(3)["b.w"] ** 2)


def test_a_refused_step_unfreezes_nothing():
    optimizer = oc.Adam(weights(), fused=False)
    train(optimizer, [0])
    with pytest.raises(ValueError, match="'a.b' holds a NaN"):  # noqa: RUF043
        optimizer.step(gradients(0) | {"a.b": np.full(3, np.nan)})
    assert optimizer.state_dict()["optimizer"]["frozen"] == ["a.b", "a.w", "b.w"]


@pytest.mark.parametrize("arrival", ["at random", "one by one"])
def test_small_parameters_do_not_cost_a_trace_each(arrival):
    rng, ones = np.random.default_rng(0), np.ones(2)
    optimizer = oc.SGD([np.ones(2**16), *(np.ones(2) for _ in range(70))], momentum=0.9, fused=True)
    for step in range(12):
        given = rng.random(70) < 0.5 if arrival == "at random" else np.arange(70) <= step
        optimizer.step([None, *(ones if x else None for x in given)])
    assert (optimizer.step_info().traces, state_bytes(optimizer)) == (2, 70 * ones.nbytes)


@pytest.mark.parametrize("keeps_all", [False, True])
@pytest.mark.parametrize("stop", [0, 2, 5])
def test_a_run_resumes_in_a_fresh_optimizer(stop, keeps_all, tmp_path, monkeypatch):
    def make(params):
        return oc.Optimizer(params, oc.adamw(0.1), average_decay=0.5, update_every=2, fused=False)

    params, resumed = weights(), oc.tree.zeros_like(weights())
    train(first := make(params), range(stop))
    oc.save(tmp_path / "run", first)
    copied = pickle.loads(pickle.dumps(first))
    train(first, range(stop, 8))
    if keeps_all:
        monkeypatch.setattr(frozen, "is_possible", lambda *_: False)
    oc.load(tmp_path / "run", second := make(resumed))
    for other in (second, copied):
        train(other, range(stop, 8))
        assert_alike(other.state_dict()["state"], first.state_dict()["state"])
    assert_alike(resumed, params)


def test_a_file_with_added_groups_says_what_to_add():
    params = weights()
    first, second = (oc.Adam({"c.w": params["c.w"]}) for _ in range(2))
    first.add_param_group({"params": {"b.w": params["b.w"]}})
    with pytest.raises(ValueError, match=r"before loading, call add_param_group .*\[\['b.w'\]\]"):
        second.load_state_dict(first.state_dict())
    second.add_param_group({"params": {"b.w": params["b.w"]}})
    second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("make", [oc.Adam, with_rule(oc.flatten(oc.adam(0.1)))])
def test_after_reset_a_run_goes_on_as_a_new_one(make, fused):
    options = {"average_decay": 0.5, "update_every": 2, "fused": fused}
    optimizer = make(params := weights(), **options)
    train(optimizer, [6, 7, 6])
    new = make(expected := copy.deepcopy(params), **options)
    traces = optimizer.step_info().traces
    optimizer.reset()
    for each in (optimizer, new):
        train(each, [6, 7, 7, 6])
    assert_alike([params, optimizer.state_dict()["state"]], [expected, new.state_dict()["state"]])
    assert (optimizer.steps, optimizer.step_info().traces) == (3, traces)


def test_reset_takes_names_globs_and_parameters():
    optimizer = oc.Adam(params := weights(), fused=False)
    for given, names in [
        ("c.w", {"c.w"}),
        ("a.*", {"a.w", "a.b"}),
        (params["b.w"], {"b.w"}),
        (("*.b", {"x": params["c.w"]}), {"a.b", "c.w"}),
        ([], set()),
    ]:
        train(optimizer, [7])
        optimizer.reset(given)
        state = optimizer.state.items()
        assert {name for name, x in state if not (x["step"] or x["exp_avg"].any())} == names
    for wrong in ("d.*", ["c.w", np.ones(3)], 1.5):
        with pytest.raises(ValueError, match="none of this optimizer's parameters"):
            optimizer.reset(wrong)
    assert optimizer.state["c.w"]["step"]
    with pytest.raises(ValueError, match="spans the parameters"):
        oc.Optimizer(params, oc.flatten(oc.adam(0.1))).reset("c.w")


def test_an_error_that_comes_after_an_unfreezing_step_keeps_its_state(monkeypatch):
    def as_from_a_signal(state):
        raise InterruptedError

    optimizer = oc.Adam(weights(), fused=False)
    monkeypatch.setattr(optimizer._stepper.first_values, "release", as_from_a_signal)
    with pytest.raises(InterruptedError):
        train(optimizer, [0])
    assert (optimizer.steps, optimizer.state["c.w"]["step"]) == (1, 1)
