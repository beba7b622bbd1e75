"""OptimizerV2's members, for its users and for its subclasses."""

import copy
import json
import pickle
from types import SimpleNamespace

import mygrad
import numpy as np
import pytest
import torch

import optimcore as oc
from optimcore.compat import keras


def step(opt, *variables):
    return opt.apply_gradients((np.ones(v.shape), v) for v in variables)


def test_slots_are_made_when_a_variable_is_first_seen():
    a, b = np.zeros(2), np.zeros(3)
    opt = keras.Adam(0.1, fused=True)
    assert (opt.get_weights(), opt.variables(), opt.get_slot_names()) == ([], [], [])
    assert (opt.iterations, step(opt, a)) == (0, 1)
    with pytest.raises(KeyError, match="no slot 'm'"):
        opt.get_slot(b, "m")
    step(opt, b, a)
    expected = [2, [0.19] * 2, [0.1] * 3, [0.001999] * 2, [0.001] * 3]
    for weight, value in zip(opt.get_weights(), expected, strict=True):
        np.testing.assert_allclose(weight, np.array(value), rtol=1e-12, strict=True)
    # The latecomer is corrected by the shared count, 2.
    np.testing.assert_allclose(b, -0.1 * 0.001999**0.5 / 0.19 * 0.1 / (0.001**0.5 + 1e-7), 1e-12)
    assert opt.get_slot(b, "v") is opt.weights[4] is opt.add_slot(b, "v")
    assert not np.shares_memory(opt.get_weights()[4], opt.weights[4])


@pytest.mark.parametrize("aggregate", [True, False])
def test_clipping_does_not_depend_on_aggregation(aggregate):
    w, grad = oc.Param(np.zeros(2)), np.array([3.0, 4.0])
    opt = keras.SGD(lr=1.0, clipnorm=1.0)
    opt.apply_gradients([(grad, w), (grad, w)], experimental_aggregate_gradients=aggregate)
    np.testing.assert_allclose([w.data, grad], [[-0.6, -0.8], [3, 4]], rtol=1e-15)


def test_none_is_dropped_with_a_warning():
    a, b, opt = oc.Param(np.zeros(2)), oc.Param(np.zeros(2), name="bias"), keras.Adam()
    with pytest.warns(RuntimeWarning, match="bias") as caught:
        opt.apply_gradients([(np.ones(2), a), (None, b)])
    assert (caught[0].filename, len(opt.weights), b.data.tolist()) == (__file__, 3, [0, 0])


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (lambda w: [], "No gradients"),
        (lambda w: [(None, w)], "No gradients"),
        (lambda w: [w], "must be a pair"),
        (lambda w: [(np.ones(2), w), (np.ones(2), w)], "twice"),
        (lambda w: [(np.ones(2), w), (np.ones(1), np.zeros(3))], "shape"),
        (lambda w: [(np.ones(2), w), (np.ones(2), np.zeros(2, int))], "floating"),
    ],
)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_refused_step_changes_nothing(pairs, message, steps):
    w, opt = np.zeros(2), keras.Adam(fused=False)
    for _ in range(steps):
        step(opt, w)
    before = [w.copy(), *opt.get_weights()]
    with pytest.raises((TypeError, ValueError), match=message):
        opt.apply_gradients(pairs(w))
    np.testing.assert_equal([w, *opt.get_weights()], before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"clipnorm": 1.0, "global_clipnorm": 1.0}, "both"),
        ({"clipvalue": -1.0}, "clipvalue"),
        ({"clipnorm": -1.0}, "clipnorm"),
        ({"decay": -1.0}, "decay"),
        ({"beta_2": 1.0}, "beta_2"),
        ({"lr": "1e-3"}, "learning_rate"),
        ({"eps": 1e-8}, "did you mean 'epsilon'"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        keras.Adam(**arguments)


def test_set_weights_checks_all_before_it_writes():
    opt = keras.Adam()
    good = [np.int64(5), np.ones(2), np.ones(2)]
    with pytest.raises(ValueError, match="build"):
        opt.set_weights(good)
    opt.build([np.zeros(2)])
    for bad in (good[:2], [*good[:2], np.ones(1)], [-1, *good[1:]], [2.5, *good[1:]]):
        with pytest.raises(ValueError, match=r"weight|iterations"):
            opt.set_weights(bad)
        np.testing.assert_equal(opt.get_weights(), [0, np.zeros(2), np.zeros(2)])
    opt.set_weights([*good, np.zeros(1)])  # The surplus vhat block.
    np.testing.assert_equal(opt.get_weights(), good)


def test_rmsprop_takes_weights_without_a_count():
    opt = keras.RMSprop()
    opt.build([np.zeros(2)])
    opt.set_weights([np.ones(2)])
    np.testing.assert_equal(opt.get_weights(), [0, np.ones(2)])


class Halving:
    def __init__(self, first):
        self.first = first

    def __call__(self, step):
        return self.first / 2**step

    def get_config(self):
        return {"first": self.first}


def test_a_schedule_follows_iterations_and_survives_a_config():
    config = json.loads(json.dumps(keras.SGD(Halving(8.0), decay=1.0).get_config()))
    with pytest.raises(ValueError, match="custom_objects"):
        keras.SGD.from_config(config)
    opt, w = keras.SGD.from_config(config, {"Halving": Halving}), np.zeros(1)
    opt.iterations = 1
    step(opt, w)
    opt.iterations = 3
    step(opt, w)
    assert w[0] == -4 / 2 - 1 / 4
    with pytest.raises(ValueError, match="function of the step"):
        keras.SGD(oc.constant_schedule(0.1)).get_config()


def test_a_function_of_nothing_is_asked_at_each_step():
    rates, w = [1.0], np.zeros(1)
    opt = keras.SGD(lambda: rates[-1], fused=True)
    step(opt, w)
    rates.append(np.float32(0.5))
    step(opt, w)
    assert (w[0], json.dumps(opt.get_config()["learning_rate"])) == (-1.5, "0.5")


def test_the_options_of_long_runs_apply():
    w, opt = np.zeros(1), keras.SGD(1.0, update_every=2, skip_nonfinite=True, fused=True)
    counts = [opt.apply_gradients([(np.array([g]), w)]) for g in (np.nan, 1.0, 1.0, 3.0)]
    assert (counts, w[0]) == ([0, 0, 0, 1], -2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_knows_its_own_variables(clone):
    w, opt = np.zeros(2), clone(keras.Adam())
    step(opt, w)
    opt.get_slot(w, "m")
    twin_w, twin = clone((w, opt))
    step(opt, w)
    step(twin, twin_w)
    np.testing.assert_equal([twin_w, *twin.get_weights()], [w, *opt.get_weights()])


@pytest.mark.parametrize(
    "make", [mygrad.tensor, lambda x: torch.tensor(x, dtype=torch.float64, requires_grad=True)]
)
def test_a_loss_is_differentiated_afresh_by_its_backward(make):
    w, unused, opt = make([4.0, 8.0]), make([1.0]), keras.SGD(0.25)
    assert opt.get_gradients(lambda: (w * w).sum(), [w])[0].tolist() == [8, 16]
    assert opt.minimize(lambda: (w * w).sum(), lambda: [w]) == 1
    assert opt.get_updates((w * w).sum(), {"w": w}) == [2]
    assert w.data.tolist() == [1, 2]
    with pytest.raises(ValueError, match="None for its gradient"):
        opt.get_gradients((w * w).sum(), [w, unused])


@pytest.mark.parametrize("method", ["minimize", "get_gradients", "get_updates"])
def test_a_loss_without_backward_points_to_apply_gradients(method):
    with pytest.raises(TypeError, match="apply_gradients"):
        getattr(keras.Adam(), method)(lambda: 1.0, [oc.Param(np.zeros(2))])


class Summing(keras.OptimizerV2):
    def __init__(self, learning_rate=1.0, gain=1.0, name="Summing", **kwargs):
        super().__init__(name, **kwargs)
        self._set_hyper("learning_rate", learning_rate)
        self._set_hyper("gain", gain)
        self.calls = self.add_weight("calls", (), "int64")
        self._weights.append(self.calls)

    def _create_slots(self, var_list):
        for var in var_list:
            self.add_slot(var, "total", initializer="ones")

    def _resource_apply_dense(self, grad, var):
        total = self.get_slot(var, "total")
        total += self._get_hyper("gain") * grad
        self.calls += 1
        var -= self._decayed_lr() * total


def test_a_subclass_keeps_its_own_slots_and_weights():
    w, opt = np.zeros(2), Summing(decay=1.0, clipvalue=0.5)
    step(opt, w)
    opt.gain = 3.0
    step(opt, w)
    np.testing.assert_equal([w, *opt.get_weights()], [[-1.5 - 3 / 2] * 2, 2, 2, [3, 3]])
    assert opt.get_slot_names() == ["total"]
    assert not opt.step_info().fused
    assert opt.step_info().reason in opt.explain()


@pytest.mark.parametrize("way", ["weights", "dict", "file"])
def test_a_subclass_resumes(way, tmp_path):
    w, first, second = np.zeros(2), Summing(gain=2.0), Summing(gain=2.0 + (way != "weights"))
    step(first, w)
    twin = w.copy()
    second.build([twin])
    if way == "weights":
        second.set_weights(first.get_weights())
    elif way == "dict":
        second.load_state_dict(first.state_dict())
    else:
        oc.save(tmp_path / "run", first)
        oc.load(tmp_path / "run", second)
    step(second, twin)
    np.testing.assert_equal([twin, *second.get_weights()], [[-8, -8], 2, 2, [5, 5]])


def test_a_subclass_that_only_adds_slots_stays_fused():
    class Remembering(keras.Adam):
        def _create_slots(self, var_list):
            super()._create_slots(var_list)
            for var in var_list:
                self.add_slot(var, "first", initializer=var)

    w, opt = np.ones(2, np.float32), Remembering(fused=True)
    step(opt, w)
    assert opt.get_slot_names() == ["m", "v", "first"]
    assert opt.get_slot(w, "first").tolist() == [1, 1] != w.tolist()


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(NotImplementedError, match="_resource_apply_dense"):
        step(keras.OptimizerV2("bare"), np.zeros(2))
    with pytest.raises(ValueError, match="update_every"):
        Summing(update_every=2)
    with pytest.raises(TypeError, match="apply_gradients"):
        Summing().step()
    with pytest.raises(ValueError, match=r"build\(var_list\)"):
        oc.save(tmp_path / "run", keras.Adam())


def test_a_momentum_that_is_turned_on_gets_its_slot():
    w, opt = np.zeros(1), keras.SGD(1.0, fused=True)
    step(opt, w)
    opt.momentum = 0.5
    assert opt.get_slot_names() == ["momentum"]
    step(opt, w)
    step(opt, w)
    assert (w[0], opt.get_slot(w, "momentum")[0]) == (-3.5, -1.5)


def test_16_bit_variables_have_float32_slots_and_lose_no_small_step():
    w, opt = np.ones(2, np.float16), keras.Adam(1e-4, fused=True)
    for _ in range(100):
        step(opt, w)
    assert [weight.dtype for weight in opt.get_weights()] == [np.int64, np.float32, np.float32]
    np.testing.assert_array_equal(w, np.float16([0.99, 0.99]), strict=True)


def test_variables_of_one_name_are_told_apart_by_their_keys(tmp_path):
    def built(arrange, **sizes):
        named = {
            k: SimpleNamespace(data=np.full(2, x), grad=None, name="W") for k, x in sizes.items()
        }
        opt = keras.Adam()
        opt.build(arrange(named))
        return named, opt

    oc.save(tmp_path / "run", built(dict, a=1.0, b=2.0)[1])
    named, opt = built(dict, b=0.0, a=0.0)
    oc.load(tmp_path / "run", opt)
    assert (named["a"].data[0], named["b"].data[0]) == (1, 2)
    with pytest.raises(ValueError, match="names repeat"):
        oc.load(tmp_path / "run", built(dict.values, b=0.0, a=0.0)[1])
