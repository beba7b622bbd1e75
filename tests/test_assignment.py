"""The Hungarian algorithm costs what SciPy's does, and returns its pairs as optax's does."""

import inspect
import itertools

import jax
import ml_dtypes
import numpy as np
import optax
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.optimize import linear_sum_assignment

from benchmarks.assignment import cost_matrices
from optimcore import assignment
from optimcore.assignment import base_hungarian_algorithm, hungarian_algorithm
from tests.rules.test_libraries import CONVERTERS, to_numpy

QUICK = settings(max_examples=150, deadline=None, derandomize=True, database=None)
SHAPES = array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=8)
COSTS = np.random.default_rng(0).random((6, 6), np.float32)


def total(costs):
    before = costs.copy()
    rows, columns = hungarian_algorithm(costs)
    np.testing.assert_array_equal(costs, before)
    assert len(set(rows)) == len(set(columns)) == len(rows) == min(costs.shape)
    return sum(costs[rows, columns].tolist())


def scipy_total(costs):
    return sum(costs[linear_sum_assignment(costs)].tolist())


@QUICK
@given(arrays(np.float64, SHAPES, elements=st.floats(-100, 100), fill=st.nothing()))
def test_floats_cost_what_scipy_finds(costs):
    assert total(costs) == pytest.approx(scipy_total(costs), abs=1e-11)


@QUICK
@given(arrays(np.float32, SHAPES, elements=st.sampled_from([np.inf, -2, 0, 1]), fill=st.nothing()))
def test_ties_and_forbidden_pairs(costs):
    try:
        expected = scipy_total(costs)
    except ValueError:
        with pytest.raises(ValueError, match="no assignment of finite cost"):
            hungarian_algorithm(costs)
    else:
        assert total(costs) == expected


@QUICK
@given(st.data(), st.sampled_from(["bool", "int8", "int64", "uint64"]))
def test_integers_are_exact_over_their_whole_range(data, dtype):
    costs = data.draw(arrays(dtype, (3, 4), fill=st.nothing()))
    choices = itertools.permutations(range(4), 3)
    assert total(costs) == min(sum(costs[range(3), choice].tolist()) for choice in choices)


@pytest.mark.parametrize("shape", [(120, 120), (110, 120), (120, 110), (40, 120)])
@pytest.mark.parametrize("name", cost_matrices(1))
def test_hard_costs(name, shape):
    costs = cost_matrices(120)[name][: shape[0], : shape[1]]
    assert total(costs) == pytest.approx(scipy_total(costs), rel=1e-13)


@pytest.mark.parametrize("barrier", [np.inf, 1e18])
def test_hard_costs_beside_huge_ones(barrier):
    barred = np.random.default_rng(0).random((150, 150)) < 0.3
    costs = np.where(barred, barrier, cost_matrices(150)["i * j"] / 7)
    assert total(costs) == pytest.approx(scipy_total(costs), rel=1e-13)


def test_hard_integers_beyond_float64():
    small = cost_matrices(80)["i * j"]
    offsets = np.arange(80) << 55
    assert total(small + offsets[:, None]) == scipy_total(small) + sum(offsets.tolist())


def test_costs_whose_differences_overflow():
    costs = 2 * COSTS.astype(np.float64) - 1
    pairs = base_hungarian_algorithm(costs * 1.7e308)
    np.testing.assert_array_equal(pairs, linear_sum_assignment(costs))


@pytest.mark.parametrize("shape", [(6, 6), (4, 6), (6, 4), (0, 3)])
@pytest.mark.parametrize("name", assignment.__all__)
def test_pairs_come_in_the_order_of_optax(name, shape):
    ours, theirs = getattr(assignment, name), getattr(optax.assignment, name)
    costs = COSTS[: shape[0], : shape[1]]
    np.testing.assert_array_equal(ours(costs), jax.jit(theirs)(costs))
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)


@pytest.mark.parametrize("library", CONVERTERS)
def test_pairs_are_in_the_library_and_on_the_device_of_the_costs(library):
    costs = CONVERTERS[library](COSTS)
    pairs = base_hungarian_algorithm(costs)
    assert all(type(each) is type(costs) and each.device == costs.device for each in pairs)
    np.testing.assert_array_equal(to_numpy(pairs), linear_sum_assignment(COSTS))


def test_bfloat16_costs_and_those_that_need_a_gradient():
    narrow = COSTS.astype(ml_dtypes.bfloat16)
    expected = linear_sum_assignment(narrow.astype(np.float32))
    for costs in (narrow, torch.tensor(COSTS, dtype=torch.bfloat16, requires_grad=True)):
        np.testing.assert_array_equal(to_numpy(base_hungarian_algorithm(costs)), expected)


def test_under_jit_vmap_and_grad():
    batch = np.stack([COSTS, -COSTS])
    gradients = jax.jit(jax.vmap(jax.grad(lambda c: c[hungarian_algorithm(c)].sum())))(batch)
    for costs, gradient in zip(batch, gradients, strict=True):
        np.testing.assert_array_equal(np.nonzero(gradient), linear_sum_assignment(costs))


@pytest.mark.parametrize(
    ("costs", "error", "message"),
    [
        (np.array([[1, np.nan]]), ValueError, r"cost_matrix\[0, 1\] is nan"),
        (np.array([[1], [-np.inf]]), ValueError, r"cost_matrix\[1, 0\] is -inf"),
        (np.ones(3), ValueError, r"two axes, not shape \(3,\)"),
        (np.ones((2, 2), complex), TypeError, "real numbers, not complex128"),
        ([[1.0]], TypeError, "must be an array, not list"),
    ],
)
def test_refusals(costs, error, message):
    with pytest.raises(error, match=message):
        hungarian_algorithm(costs)
