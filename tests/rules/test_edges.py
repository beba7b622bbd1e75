"""What every rule owes its caller, whatever its formula."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import optimcore as oc
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, SCHEDULES


@pytest.mark.parametrize("start", [0.0, 1.0])
@pytest.mark.parametrize("case", FUNCTIONS + CLASSES, ids=str)
def test_zero_gradients_and_empty_leaves_stay_finite(case, start):
    shapes = case.shapes or {**problem.SHAPES, "bias": (0,)}
    params = {name: np.full(shape, start, "float32") for name, shape in shapes.items()}
    optimizer = problem.make_optimizer(case, params, fused=False)
    zeros = oc.tree.zeros_like(params)
    for step in range(2):
        optimizer.step(zeros, extra=case.keywords(params, zeros, step))
    state = optimizer.state_dict()["state"]
    assert all(np.isfinite(leaf).all() for leaf in oc.tree.leaves((params, state)))


@pytest.mark.parametrize("case", FUNCTIONS, ids=str)
def test_update_writes_to_nothing(case):
    tx, params = case.call.make(oc), problem.parameters("float64", case.shapes)
    grads, state = problem.random_tree(1, "float64", shapes=case.shapes), tx.init(params)
    for leaf in oc.tree.leaves((params, grads, state)):
        if isinstance(leaf, np.ndarray):
            leaf.flags.writeable = False
    oc.apply_updates(params, tx.update(grads, state, params, **case.keywords(params, grads, 0))[0])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("case", FUNCTIONS, ids=str)
def test_16_bit_parameters_follow_the_float32_run(case, dtype):
    tx = case.call.make(oc)
    narrow = (
        problem.parameters(dtype, case.shapes),
        problem.random_tree(1, dtype, 1e-4, case.shapes),
    )
    wide = oc.tree.map(lambda x: x.astype("float32"), narrow)
    (updates, state), (expected_updates, expected_state) = (
        tx.update(grads, tx.init(params), params, **case.keywords(*wide, 0))
        for params, grads in (narrow, wide)
    )
    assert problem.layout(state) == problem.layout(expected_state)
    for ours, expected in zip(
        oc.tree.leaves((updates, state)),
        oc.tree.leaves((expected_updates, expected_state)),
        strict=True,
    ):
        np.testing.assert_allclose(np.asarray(ours, "float32"), expected, rtol=1e-6)
    assert problem.layout(oc.apply_updates(narrow[0], updates)) == problem.layout(narrow[0])


def test_float16_gradients_whose_squares_overflow_are_clipped():
    clipped, _ = oc.clip_by_global_norm(1.0).update(np.full(4, 300, "float16"), oc.EmptyState())
    np.testing.assert_array_equal(clipped, np.full(4, 0.5, "float16"), strict=True)


def test_gradients_within_the_norm_keep_every_bit():
    grads = problem.parameters("float32")
    clipped, _ = oc.clip_by_global_norm(100.0).update(grads, oc.EmptyState())
    np.testing.assert_equal(clipped, grads)


def test_centered_rmsprop_survives_a_steady_gradient():
    tx, grads = oc.scale_by_stddev(decay=0.5, eps_in_sqrt=False), problem.parameters("float32")
    state = tx.init(grads)
    for _ in range(60):
        updates, state = tx.update(grads, state)
        assert np.isfinite(updates["weight"]).all()


@pytest.mark.parametrize("tx", [oc.adamw(0.1), oc.lamb(0.1), oc.lion(0.1), oc.adagrad(0.1)])
def test_none_is_an_empty_subtree_and_a_float_is_a_leaf(tx):
    def stepped(leaf):
        params = {"absent": None, "nested": [leaf]}
        return oc.apply_updates(params, tx.update(params, tx.init(params), params)[0])

    assert stepped(2.0) == {
        "absent": None,
        "nested": [pytest.approx(stepped(np.array(2.0))["nested"][0])],
    }


def test_keywords_reach_only_the_links_that_ask():
    def update(updates, state, params=None, *, value, **unused):
        return oc.tree.map(lambda g, v: g * v, updates, value), state

    weighted = oc.GradientTransformationExtraArgs(oc.identity().init, update)
    tx = oc.chain(
        oc.scale(2.0), oc.masked(weighted, [True, False], mask_compatible_extra_args=True)
    )
    assert tx.update([1.0, 1.0], tx.init([0.0, 0.0]), value=[3.0, 5.0])[0] == [6.0, 2.0]


@pytest.mark.parametrize("case", SCHEDULES, ids=str)
def test_schedule_can_be_pickled(case):
    schedule = case.call.make(oc)
    assert pickle.loads(pickle.dumps(schedule))(3) == schedule(3)


def test_schedule_is_exact_past_32_bit_counts():
    assert oc.linear_schedule(0.0, 1.0, 4, transition_begin=2**40)(2**40 + 1) == 0.25
