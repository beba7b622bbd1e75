"""The Keras classes lose no run: to a missing gradient, a NaN, an error or a thread."""

import concurrent.futures

import numpy as np
import pytest

import optimcore as oc
from optimcore.compat import keras


class ByHand(keras.OptimizerV2):
    fail_at = None

    def __init__(self, **kwargs):
        super().__init__("ByHand", **kwargs)

    def _create_slots(self, var_list):
        for var in var_list:
            self.add_slot(var, "sum")

    def _resource_apply_dense(self, grad, var):
        self.get_slot(var, "sum")[...] += grad
        if isinstance(var, oc.Param):
            var.data = var.data - self.get_slot(var, "sum")
        else:
            var -= self.get_slot(var, "sum")
        if var is self.fail_at:
            raise ZeroDivisionError


KINDS = pytest.mark.parametrize("kind", [keras.Adam, ByHand])


def lists(arrays):
    return [array.tolist() for array in arrays]


@KINDS
def test_a_first_gradient_of_none_does_not_change_the_order(kind, tmp_path):
    variables, optimizer = [np.full(2, 1.0), np.full(2, 5.0)], kind()
    with pytest.warns(RuntimeWarning, match="do not exist") as caught:
        optimizer.apply_gradients(zip([None, np.ones(2)], variables, strict=True))
    assert caught[0].filename == __file__
    assert variables[0].tolist() == [1, 1]
    optimizer.apply_gradients(zip([np.full(2, 3.0), np.ones(2)], variables, strict=True))
    oc.save(tmp_path / "run", optimizer)
    fresh, resumed = [np.zeros(2), np.zeros(2)], kind()
    resumed.build(fresh)
    oc.load(tmp_path / "run", resumed)
    assert lists(fresh) == lists(variables)
    for name in optimizer.get_slot_names():
        for ours, theirs in zip(fresh, variables, strict=True):
            assert np.array_equal(resumed.get_slot(ours, name), optimizer.get_slot(theirs, name))


def test_a_counter_without_a_gradient_is_passed_over():
    w, optimizer = np.ones(1), keras.SGD(1.0)
    with pytest.warns(RuntimeWarning, match="do not exist"):
        optimizer.apply_gradients([(None, np.arange(2)), (np.ones(1), w)])
    assert w.tolist() == [0]


@KINDS
def test_a_nan_is_refused_and_leaves_nothing_behind(kind):
    w, optimizer = np.ones(2), kind()
    for _ in range(2):
        before = lists([w, *optimizer.get_weights()])
        with pytest.raises(ValueError, match="'0' holds a NaN"):
            optimizer.apply_gradients([(np.array([1, np.nan]), w)])
        assert lists([w, *optimizer.get_weights()]) == before
        optimizer.apply_gradients([(np.ones(2), w)])
    kind(check_finite=False).apply_gradients([(np.array([1, np.nan]), w)])
    assert np.isnan(w).tolist() == [False, True]


@pytest.mark.parametrize("wrap", [np.asarray, oc.Param])
def test_an_error_half_way_is_undone(wrap):
    variables, optimizer = [wrap(np.ones(2)), wrap(np.ones(2))], ByHand()
    optimizer.apply_gradients((np.ones(2), v) for v in variables)
    optimizer.fail_at = variables[1]
    with pytest.raises(ZeroDivisionError):
        optimizer.apply_gradients((np.ones(2), v) for v in variables)
    assert lists(v.data for v in variables) == [[0, 0]] * 2
    assert lists(optimizer.get_weights()) == [1, [1, 1], [1, 1]]


def test_threads_lose_no_step_and_see_no_half_of_one():
    w, optimizer = np.zeros(100_000), ByHand()

    def work(_):
        optimizer.apply_gradients([(np.ones_like(w), w)])
        count, total = optimizer.get_weights()
        return bool((total == count).all())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(100)))
    assert (optimizer.iterations, set(w.tolist())) == (100, {-5050})


def test_only_what_is_set_during_the_run_counts_as_assigned():
    optimizer = keras.Adam(0.1, beta_1=0.5, clipvalue=1.0)
    optimizer.apply_gradients([(np.ones(1), np.ones(1))])
    stepper = optimizer._stepper
    assert (stepper.hyperparameters.assigned, stepper.assigned_options) == ([set()], set())
    optimizer.beta_2, optimizer.global_clipnorm = 0.9, 2.0
    assert stepper.hyperparameters.assigned == [{"beta_2"}]
    assert stepper.assigned_options == {"clip_norm"}
