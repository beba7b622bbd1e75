"""Keras sums where `Optimizer` averages, and lets each call choose."""

import json

import numpy as np
import pytest

import optimcore as oc
from optimcore.compat import keras
from tests.distributed.on_ranks.world import (
    COMM,
    LAST,
    RANK,
    SIZE,
    assert_close,
    assert_same_on_all_ranks,
    bits,
    gradients,
    mean_over_ranks,
    parameters,
)


class ByHand(keras.OptimizerV2):
    def __init__(self, rate, **options):
        super().__init__("ByHand", **options)

    def _resource_apply_dense(self, grad, var):
        var -= 0.1 * grad


def pairs(grads, params):
    return [(grads[name], params[name]) for name in params]


@pytest.mark.parametrize("kind", [keras.Adam, keras.SGD, ByHand])
@pytest.mark.parametrize(
    "clip", [{}, {"clipvalue": 1.0, "global_clipnorm": 2.0}, {"clipnorm": 2.0}]
)
def test_gradients_are_summed_and_then_clipped(kind, clip):
    params, expected = parameters(), parameters(rank=0)
    optimizer, alone = kind(0.1, comm=COMM, **clip), kind(0.1, **clip)
    for call in range(3):
        grads = gradients(call) | ({"bias": None} if call % SIZE == RANK else {})
        optimizer.apply_gradients(pairs(grads, params))
        sums = oc.tree.map(lambda mean: SIZE * mean, mean_over_ranks(grads))
        alone.apply_gradients(pairs(sums, expected))
    assert_close(params, expected)
    assert_same_on_all_ranks(params)
    assert json.dumps(optimizer.get_config()) == json.dumps(alone.get_config())


def test_without_aggregation_a_rank_is_on_its_own_and_still_clips():
    weight = np.zeros(2)
    optimizer = keras.SGD(1.0, clipvalue=5.0, comm=COMM)
    for _ in range(RANK + 1):
        grad = np.array([RANK, 9.0])
        optimizer.apply_gradients([(grad, weight)], experimental_aggregate_gradients=False)
    assert weight.tolist() == [-RANK * (RANK + 1), -5 * (RANK + 1)]


def test_none_on_all_ranks_is_as_in_one_process():
    params, optimizer = parameters(rank=0), keras.Adam(comm=COMM)
    with pytest.raises(ValueError, match="No gradients provided"):
        optimizer.apply_gradients(pairs(dict.fromkeys(params), params))
    with pytest.warns(RuntimeWarning, match="do not exist"):
        optimizer.apply_gradients(pairs(gradients(0) | {"bias": None}, params))
    assert bits(params["bias"]) == bits(parameters(rank=0)["bias"])


def test_an_error_on_one_rank_is_raised_on_all():
    params, optimizer = parameters(), keras.Adam(comm=COMM)
    with pytest.raises(ValueError, match=r"has shape \(1,\)"):
        grads = gradients(0) | ({"bias": np.ones(1)} if RANK == LAST else {})
        optimizer.apply_gradients(pairs(grads, params))
    optimizer.learning_rate = 0.1 + RANK
    with pytest.raises(ValueError, match="learning_rate of group 0"):
        optimizer.apply_gradients(pairs(gradients(0), params))
    assert (bits(params), optimizer.get_weights()) == (bits(parameters()), [])


def test_save_and_load_are_collective(folder):
    params, optimizer = parameters(), keras.Adam(0.1, comm=COMM)
    optimizer.apply_gradients(pairs(gradients(0), params))
    oc.save(folder / f"run{RANK}", optimizer)
    loaded, resumed = parameters(), keras.Adam(comm=COMM)
    resumed.build(list(loaded.values()))
    oc.load(folder / f"run{RANK}", resumed)
    assert [path.name for path in folder.iterdir()] == ["run0"]
    assert bits((loaded, resumed.get_weights())) == bits((params, optimizer.get_weights()))


def test_what_would_not_sum_is_refused():
    with pytest.raises(ValueError, match="slots are whole"):
        keras.Adam(comm=COMM, shard=True)
    with pytest.raises(TypeError, match="call apply_gradients"):
        keras.Adam(comm=COMM).step()


class Staged(keras.SGD):
    fails_in = None

    def _transform_unaggregated_gradients(self, grads_and_vars):
        assert self.fails_in != "before", "the hook failed"
        return [(grad**2, var) for grad, var in grads_and_vars]

    def _transform_gradients(self, grads_and_vars):
        assert self.fails_in != "after", "the hook failed"
        return [(grad + 1, var) for grad, var in super()._transform_gradients(grads_and_vars)]


def test_hooks_run_before_and_after_the_sum():
    a, b = np.full(1, float(RANK)), np.full(1, float(RANK))
    optimizer = Staged(1.0, clipvalue=100.0, comm=COMM)
    optimizer.apply_gradients(
        [(np.full(1, 2.0), a), (np.full(1, 20.0) if RANK == LAST else None, b)]
    )
    assert (a[0], b[0]) == (-4 * SIZE - 1, -101)
    optimizer.apply_gradients([(np.ones(1) if RANK == 0 else None, x) for x in (a, b)])
    assert (a[0], b[0], optimizer.iterations) == (-4 * SIZE - 3, -103, 2)


@pytest.mark.parametrize("stage", ["before", "after"])
def test_an_error_in_one_ranks_hook_stops_the_step_on_all(stage):
    weight, optimizer = np.zeros(1), Staged(1.0, 0.5, comm=COMM)
    optimizer.fails_in = stage if RANK == LAST else None
    with pytest.raises(Exception, match="the hook failed"):
        optimizer.apply_gradients([(np.ones(1), weight)])
    optimizer.fails_in = None
    optimizer.apply_gradients([(np.ones(1), weight)])
    assert (weight[0], optimizer.iterations) == (-SIZE - 1, 1)


def test_an_error_in_one_ranks_constraint_stops_the_step_on_all():
    class Bounded(oc.Param):
        def constraint(self, array):
            assert not fails, "the constraint failed"
            return array.clip(-1.5, 1.5)

    weight, optimizer, fails = Bounded(np.zeros(1)), keras.SGD(1.0, comm=COMM), RANK == LAST
    with pytest.raises(Exception, match="the constraint failed"):
        optimizer.apply_gradients([(np.ones(1), weight)])
    assert weight.data[0] == 0
    fails = False
    optimizer.apply_gradients([(np.ones(1), weight)])
    assert (weight.data[0], optimizer.iterations) == (-1.5, 1)


@pytest.mark.parametrize("hooks", [[], [list]])
def test_a_lazy_step_moves_the_rows_that_any_rank_lists(hooks):
    table, expected = np.ones((2 * SIZE + 1, 2)), np.ones((2 * SIZE + 1, 2))
    optimizer = keras.SGD(0.1, 0.5, comm=COMM, gradient_transformers=hooks)
    alone = keras.SGD(0.1, 0.5)
    for first in (0, SIZE):
        optimizer.apply_gradients([(oc.Rows([first + RANK, 2 * SIZE], np.ones((2, 2))), table)])
        joined = [*range(first, first + SIZE), *[2 * SIZE] * SIZE]
        alone.apply_gradients([(oc.Rows(joined, np.ones((2 * SIZE, 2))), expected)])
    np.testing.assert_allclose(table, expected, rtol=1e-12)
