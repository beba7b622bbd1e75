"""Every keyword, key and assignment takes effect or raises."""

import copy
import inspect
import pickle
import sys

import numpy as np
import pytest

import optimcore as oc
from optimcore.compat import keras, neunet

CLASSES = [
    kind
    for kind in map(oc.__getattr__, [name for name in oc.__all__ if name[0].isupper()])
    if isinstance(kind, type) and issubclass(kind, oc.Optimizer) and hasattr(kind, "rule")
]


def arguments_with(kinds):
    return [
        pytest.param(kind, name, id=f"{kind.__name__}-{name}")
        for kind in CLASSES
        for name, argument in inspect.signature(kind).parameters.items()
        if type(argument.default) in kinds and name in inspect.signature(kind.rule).parameters
    ]


def one(kind=oc.SGD, **keywords):
    w = np.zeros(2)
    return w, kind([w], **keywords)


def step(opt, gradient=1.0):
    opt.step([np.full(2, gradient)])


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("weight_decy", "weight_decay"),
        ("weight-decay", "weight_decay"),
        ("LR", "lr"),
        ("learning_rat", "lr"),
        ("esp", "eps"),
        ("beta", "betas"),
        ("maximise", "maximize"),
        ("momentum", "betas"),
        ("update_every", "update_every"),
        ("skip_nonfinite", "skip_nonfinite"),
        ("clipnorm", "clip_norm"),
        ("buffers", "buffers"),
    ],
)
def test_a_group_refuses_an_option_or_a_near_miss(key, meant):
    refused = pytest.raises((TypeError, ValueError), match=f"'{meant}'")
    with refused:
        oc.Adam([{"params": [np.zeros(2)], key: 2}])
    _, opt = one(oc.Adam)
    with pytest.raises((TypeError, ValueError), match=f"'{meant}'"):
        opt.param_groups[0].update({"lr": 1.0, key: 2})
    assert opt.lr == 1e-3 and key not in opt.param_groups[0]


@pytest.mark.parametrize("kind", CLASSES)
def test_labels_and_hints_stay(kind):
    keys = """name lr_scale initial_lr swa_lr max_lr min_lr max_momentum base_momentum foreach fused
        capturable layer_decay weight_decay_scale lr_mult lr0 lrs param_names shared task epoch"""
    labels = dict.fromkeys(keys.split(), 1)
    opt = kind([{"params": [np.zeros((2, 2))], **labels}])
    assert labels.items() <= dict(opt.param_groups[0]).items()


def test_a_stored_near_miss_still_loads():
    _, opt = one(oc.Adam)
    saved = opt.state_dict()
    saved["param_groups"][0]["weight_decy"] = 0.1
    opt.load_state_dict(saved)
    assert pickle.loads(pickle.dumps(opt)).param_groups[0]["weight_decy"] == 0.1


def test_the_rate_under_both_its_names_is_refused():
    both = {"lr": 0.1, "learning_rate": 0.2}
    with pytest.raises(TypeError, match="keep one"):
        oc.Optimizer([np.zeros(2)], oc.sgd, both)
    with pytest.raises(TypeError, match="keep one"):
        oc.Optimizer([{"params": [np.zeros(2)], **both}], oc.sgd, {"lr": 1.0})


@pytest.mark.parametrize(("kind", "name"), arguments_with([bool]))
def test_a_flag_refuses_text(kind, name):
    with pytest.raises(TypeError, match=f"{name} must be True or False"):
        kind([np.zeros((2, 2))], **{name: "False"})


@pytest.mark.parametrize("flag", [0, 1, np.True_, np.False_, None])
def test_a_flag_takes_what_reads_rightly(flag):
    w, opt = one(lr=1.0, maximize=flag)
    step(opt)
    assert w[0] == (1 if flag else -1)


def test_flags_of_functions_and_methods_refuse_text():
    def untyped(lr, uphill=False):
        return oc.scale(lr if uphill else -lr)

    for rule, flag in [(oc.sgd, "nesterov"), (untyped, "uphill")]:
        with pytest.raises(TypeError, match="True or False"):
            oc.Optimizer([np.zeros(2)], rule, {"lr": 0.1, flag: "False"})
    with pytest.raises(TypeError, match="True or False"):
        one()[1].zero_grad("False")


@pytest.mark.parametrize(("kind", "name"), arguments_with([int, float]))
def test_a_number_too_large_for_a_float_is_refused(kind, name):
    with pytest.raises(ValueError, match=name):
        kind([np.zeros((2, 2))], **{name: 10**400})


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (oc.SGD, "loss_scale", 1e-50),
        (oc.SGD, "loss_scale", 1e50),
        (oc.SGD, "update_every", 10**30),
        (oc.LBFGS, "history_size", 10**9),
        (oc.Muon, "ns_steps", 10**9),
        (oc.MuonAdamW, "ns_steps", 10**9),
        (oc.SGD, "lr", 1e50),
        (oc.Adam, "weight_decay", 1e50),
        (oc.ASGD, "alpha", 1e50),
        (oc.SGD, "clip_norm", 10**400),
        (oc.MuonAdamW, "lr", 10**400),
    ],
    ids=lambda x: str(x)[:12],
)
def test_numbers_past_a_limit_are_refused(kind, name, value):
    with pytest.raises(ValueError, match=name):
        kind([np.zeros((2, 2))], **{name: value})


def test_a_window_that_only_flush_ends_is_fused():
    w, opt = one(lr=1.0, update_every=sys.maxsize, fused=True)
    step(opt, 1.0)
    step(opt, 3.0)
    opt.flush()
    assert w[0] == -2


def test_an_edit_of_a_groups_parameters_raises_at_the_next_step():
    a, b = oc.Param(np.zeros(2)), oc.Param(np.zeros(2))
    opt = oc.SGD([a], lr=1.0)
    a.grad = np.ones(2)
    opt.param_groups[0]["params"].append(b)
    with pytest.raises(ValueError, match="add_param_group"):
        opt.step()
    assert opt.steps == 0 and opt.param_groups[0]["params"] == [a]
    opt.step()
    assert a.data[0] == -1


def test_a_longer_list_of_plain_arrays_raises_at_the_next_step():
    _, opt = one()
    opt.param_groups[0]["params"].append(np.zeros(2))
    with pytest.raises(ValueError, match="structure"):
        step(opt)


def test_the_callers_list_of_objects_stays_the_callers():
    a, b, c = (oc.Param(np.zeros(2)) for _ in range(3))
    params = [a]
    opt = oc.SGD(params)
    params.append(b)
    opt.add_param_group({"params": [c]})
    assert [group["params"] for group in opt.param_groups] == [[a], [c]]
    assert len(opt.state) == 2


@pytest.mark.parametrize(
    "edit",
    [
        "opt.param_groups.append({'params': []})",
        "opt.param_groups[0] = {}",
        "del opt.param_groups[0]",
        "opt.param_groups.clear()",
        "opt.state[w]['step'] = 7",
        "opt.state[w]['mine'] = 7",
        "opt.state[w].setdefault('mine', 7)",
        "opt.state[w].update(step=7)",
        "opt.state[w].clear()",
        "opt.state[w] = {}",
        "opt.state.clear()",
    ],
)
def test_edits_of_copies_are_refused(edit):
    w, opt = one(oc.Adam)
    with pytest.raises(TypeError, match=r"add_param_group|load_state_dict"):
        exec(edit, {"opt": opt, "w": w})


def test_edits_that_take_effect_stay_allowed():
    w, opt = one(momentum=0.9)
    step(opt)
    opt.state[w]["momentum_buffer"] *= 3
    opt.param_groups[0] = opt.param_groups[0]
    assert opt.state[w]["momentum_buffer"][0] == 3
    assert type(copy.deepcopy(opt.state[w])) is dict
    assert type(copy.copy(opt.param_groups)) is list


def test_a_parameters_state_is_a_tree_like_any_dict():
    w, opt = one(oc.Adam)
    step(opt)
    state, plain = opt.state[w], dict(opt.state[w])
    np.testing.assert_equal(oc.tree.leaves(state), oc.tree.leaves(plain))
    assert type(oc.tree.map(np.copy, state)) is dict
    for pair in [(state, state), (state, plain), (plain, state), ([plain], [state])]:
        np.testing.assert_equal(oc.tree.add(*pair), oc.tree.scale(2, pair[0]))


def test_an_edit_of_the_rules_state_raises_at_the_next_step():
    opt = oc.Optimizer([np.zeros(2)], oc.adam(0.1))
    opt.state[0].mu[0] = np.ones(2)
    with pytest.raises(ValueError, match="load_state_dict"):
        step(opt)
    for _ in range(20):
        assert opt.state[0].mu[0][0] == 0
    step(opt)
    assert opt.steps == 1


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("skip_nonfinite", True),
        ("check_finite", False),
        ("update_every", 2),
        ("loss_scale", 4.0),
        ("loss_scale", "dynamic"),
        ("average_decay", 0.5),
        ("clip_value", 0.5),
    ],
)
def test_an_assigned_option_acts_as_a_given_one(name, value, fused):
    (w, assigned), (v, given) = one(fused=fused), one(fused=fused, **{name: value})
    step(assigned, 0.0)
    setattr(assigned, name, value)
    assert getattr(assigned, name) == getattr(given, name)
    assert assigned._stepper.assigned_options == {name}
    for opt in (assigned, given):
        for gradient in [1.0, 3.0] + [np.nan] * (name.endswith("finite")):
            step(opt, gradient)
    np.testing.assert_array_equal(w, v)
    if name == "average_decay":
        with assigned.averaged(), given.averaged():
            np.testing.assert_array_equal(w, v)


def test_fused_can_be_assigned():
    _, opt = one()
    step(opt)
    opt.fused = False
    assert opt.step_info().reason == "fused=False"


def test_options_that_cannot_change_now_are_refused():
    w, opt = one(lr=1.0, update_every=3, average_decay=0.5)
    step(opt)
    for name in ("update_every", "loss_scale", "comm", "shard"):
        with pytest.raises(ValueError, match=f"{name} cannot change"):
            setattr(opt, name, 2)
    with opt.averaged(), pytest.raises(ValueError, match="average_decay"):
        opt.average_decay = None
    opt.flush()
    opt.update_every = 1
    step(opt)
    assert w[0] == -2


@pytest.mark.parametrize("unpickled", [False, True])
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("learning_rate", "'lr'"),
        ("momentum", "param_groups"),
        ("maximize", "param_groups"),
        ("weight_decy", "'weight_decay'"),
        ("eps", "no such"),
        ("clipnorm", "'clip_norm'"),
        ("buffers", "constructor"),
    ],
)
def test_an_attribute_with_no_effect_is_refused(name, advice, unpickled):
    _, opt = one()
    opt = pickle.loads(pickle.dumps(opt)) if unpickled else opt
    with pytest.raises(TypeError, match=advice):
        setattr(opt, name, 0.9)
    assert name not in vars(opt)


class Mine(oc.RMSprop):
    def __init__(self, params, momentum=0.5):
        self.momentum = momentum
        super().__init__(params, momentum=momentum)
        self.alpha, self.update_every, self.learning_rate = 0.25, 10, 3
        self.skip_nonfinite = True


def test_attributes_of_ones_own_stay_allowed():
    _, opt = one(Mine)
    opt.epoch, opt.eta, opt.alpha, opt.update_every = 1, 2, 0.125, 20
    step(opt)
    step(opt, np.nan)
    assert (opt.steps, opt.skipped, opt.param_groups[0]["alpha"]) == (1, True, 0.99)
    assert (opt.alpha, copy.deepcopy(opt).update_every) == (0.125, 20)
    opt.momentum = 0.75
    assert opt.momentum == opt.param_groups[0]["momentum"] == 0.75


def test_options_of_keras_can_be_assigned_before_and_after_the_first_step():
    opt, w = keras.SGD(1.0), np.zeros(2)
    opt.skip_nonfinite = True
    opt.apply_gradients([(np.full(2, np.nan), w)])
    opt.skip_nonfinite = False
    with pytest.raises(ValueError, match="NaN"):
        opt.apply_gradients([(np.full(2, np.nan), w)])
    assert w[0] == 0


def test_one_value_does_not_replace_those_of_several_groups():
    groups = [{"params": [np.zeros(2)]}, {"params": [np.zeros(2)], "lr": 1e-5, "eps": 0.1}]
    opt = neunet.Adam(groups, lr=1e-3)
    with pytest.raises(ValueError, match=r"0\.001 in group 0 and 1e-05 in group 1"):
        opt.lr *= 0.5
    with pytest.raises(ValueError, match="eps is"):
        opt.eps = 1.0
    assert [group["lr"] for group in opt.param_groups] == [1e-3, 1e-5]
    opt.param_groups[1]["lr"] = 1e-3
    opt.lr *= 0.5
    assert [group["lr"] for group in opt.param_groups] == [5e-4, 5e-4]


def test_what_only_fills_the_first_state_cannot_change_later():
    with pytest.raises(ValueError, match="schedule"):
        one(oc.Rprop, lr=lambda step: 0.1)
    w, opt = one(oc.Rprop)
    opt.lr = 0.5
    step(opt)
    opt.lr = 0.5
    assert w[0] == -0.5
    with pytest.raises(ValueError, match="first state"):
        opt.lr = 0.1
    with pytest.raises(ValueError, match="first state"):
        opt.param_groups[0]["lr"] = 0.1
    with pytest.raises(ValueError, match="first state"):
        one(oc.Adagrad)[1].param_groups[0]["initial_accumulator_value"] = 1.0
    _, other = one(oc.Rprop)
    other.load_state_dict(opt.state_dict())
    assert other.lr == 0.5


@pytest.mark.parametrize("kind", [oc.Adam, oc.LBFGS, neunet.Adam])
def test_a_class_refuses_extra_that_it_would_drop(kind):
    _, opt = one(kind)
    with pytest.raises(TypeError, match="would ignore extra"):
        opt.step([np.ones(2)], extra={"scale": 2})


def test_did_you_mean_knows_buffers():
    with pytest.raises(TypeError, match="did you mean 'buffers'"):
        one(bufers={})
