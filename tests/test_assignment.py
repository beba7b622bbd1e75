"""An assignment costs what brute force finds, and its pairs come as optax's do."""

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

from optimcore import assignment
from optimcore.assignment import base_hungarian_algorithm, hungarian_algorithm
from tests.rules.test_libraries import CONVERTERS, to_numpy

QUICK = settings(max_examples=150, deadline=None, derandomize=True, database=None)
SHAPES = array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=5)
COSTS = np.random.default_rng(0).random((6, 6), np.float32)


def total(costs):
    before = costs.copy()
    rows, columns = hungarian_algorithm(costs)
    np.testing.assert_array_equal(costs, before)
    assert len(set(rows)) == len(set(columns)) == len(rows) == min(costs.shape)
    return sum(costs[rows, columns].tolist())


def least_total(costs):
    rows = (costs if costs.shape[0] <= costs.shape[1] else costs.T).tolist()
    choices = itertools.permutations(range(max(costs.shape)), len(rows))
    return min(sum(row[j] for row, j in zip(rows, choice, strict=True)) for choice in choices)


def cheapest_pairs(costs):
    rows = range(len(costs))
    return rows, min(itertools.permutations(rows), key=lambda columns: costs[rows, columns].sum())


@QUICK
@given(arrays(np.float64, SHAPES, elements=st.floats(-100, 100), fill=st.nothing()))
def test_floats_cost_the_least(costs):
    assert total(costs) == pytest.approx(least_total(costs), abs=1e-11)


@QUICK
@given(arrays(np.float32, SHAPES, elements=st.sampled_from([np.inf, -2, 0, 1]), fill=st.nothing()))
def test_ties_and_forbidden_pairs(costs):
    if (expected := least_total(costs)) == np.inf:
        with pytest.raises(ValueError, match="no assignment of finite cost"):
            hungarian_algorithm(costs)
    else:
        assert total(costs) == expected


@QUICK
@given(arrays(st.sampled_from(["bool", "int8", "uint8", "int32"]), SHAPES, fill=st.nothing()))
def test_narrow_integers_are_exact_over_their_whole_range(costs):
    assert total(costs) == least_total(costs)


@QUICK
@given(st.data(), st.sampled_from([np.int64(-(2**63)), np.int64(2**62), np.uint64(2**64 - 2**50)]))
def test_integers_beyond_float64_are_exact_within_the_widest_span(data, lowest):
    ends = st.integers(0, 3) | st.integers(2**50 - 4, 2**50 - 1)
    costs = lowest + data.draw(arrays(lowest.dtype, (4, 4), elements=ends, fill=st.nothing()))
    assert total(costs) == least_total(costs)


def test_costs_whose_differences_overflow():
    costs = 2 * COSTS.astype(np.float64) - 1
    np.testing.assert_array_equal(base_hungarian_algorithm(costs * 1.7e308), cheapest_pairs(costs))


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
    np.testing.assert_array_equal(to_numpy(pairs), cheapest_pairs(COSTS))


def test_bfloat16_costs_and_those_that_need_a_gradient():
    narrow = COSTS.astype(ml_dtypes.bfloat16)
    expected = cheapest_pairs(narrow.astype(np.float32))
    for costs in (narrow, torch.tensor(COSTS, dtype=torch.bfloat16, requires_grad=True)):
        np.testing.assert_array_equal(to_numpy(base_hungarian_algorithm(costs)), expected)


def test_under_jit_vmap_and_grad():
    batch = np.stack([COSTS, -COSTS])
    gradients = jax.jit(jax.vmap(jax.grad(lambda c: c[hungarian_algorithm(c)].sum())))(batch)
    for costs, gradient in zip(batch, gradients, strict=True):
        np.testing.assert_array_equal(np.nonzero(gradient), cheapest_pairs(costs))


@pytest.mark.parametrize(
    ("costs", "error", "message"),
    [
        (np.array([[1, np.nan]]), ValueError, r"cost_matrix\[0, 1\] is nan"),
        (np.array([[1], [-np.inf]]), ValueError, r"cost_matrix\[1, 0\] is -inf"),
        (np.array([[-1, 2**50 - 1]]), ValueError, r"from -1 to 1125899906842623.*below 2\*\*50"),
        (np.array([[0, 2**64 - 1]], np.uint64), ValueError, "convert them to floats"),
        (np.ones(3), ValueError, r"two axes, not shape \(3,\)"),
        (np.ones((2, 2), complex), TypeError, "real numbers, not complex128"),
        ([[1.0]], TypeError, "must be an array, not list"),
    ],
)
def test_refusals(costs, error, message):
    with pytest.raises(error, match=message):
        hungarian_algorithm(costs)
