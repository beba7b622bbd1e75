"""The functions of trees and arrays give optax's results, on any library and when fused."""

import inspect
import math
import operator
from typing import Any, NamedTuple

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optimcore as oc
from optimcore.arrays.memory import to_numpy
from tests.rules import problem

# Each takes the library and two trees.
ANY_DTYPE = {
    "add": lambda o, x, y: o.tree.add(x, y, x),
    "sub": lambda o, x, y: o.tree.sub(x, y),
    "mul": lambda o, x, y: o.tree.mul(x, y),
    "div": lambda o, x, y: o.tree.div(x, y),
    "scale": lambda o, x, y: o.tree.scale(0.3, x),
    "add_scale": lambda o, x, y: o.tree.add_scale(x, 0.3, y),
    "conj": lambda o, x, y: o.tree.conj(x),
    "real": lambda o, x, y: o.tree.real(x),
    "where": lambda o, x, y: o.tree.where(o.tree.norm(x) > o.tree.norm(y), x, y),
    "sum": lambda o, x, y: o.tree.sum(x),
    "vdot": lambda o, x, y: o.tree.vdot(x, y),
    "norm": lambda o, x, y: [o.tree.norm(x, p, s) for p in (None, 1, "inf") for s in (False, True)],
    "allclose": lambda o, x, y: [o.tree.allclose(x, x), o.tree.allclose(x, y, atol=0.1)],
    "like": lambda o, x, y: [o.tree.zeros_like(x), o.tree.ones_like(x), o.tree.full_like(x, 2.5)],
    "full_of_array": lambda o, x, y: o.tree.full_like(x, y["gain"]),
    "batch_shape": lambda o, x, y: o.tree.batch_shape(x, (2, 1)),
    "bias_correction": lambda o, x, y: o.bias_correction(x, 0.9, 3),
    "update_moment": lambda o, x, y: [o.update_moment(x, y, 0.9, order) for order in (1, 2)],
    "per_elem_norm": lambda o, x, y: o.update_moment_per_elem_norm(x, o.tree.real(y), 0.9, 3),
    "infinity_moment": lambda o, x, y: o.update_infinity_moment(x, o.tree.real(y), 0.9, 0.01),
    "incremental_update": lambda o, x, y: o.incremental_update(x, y, 0.1),
    "periodic_update": lambda o, x, y: [o.periodic_update(x, y, step, 3) for step in (0, 2, 3)],
    "safe_rms": lambda o, x, y: [o.safe_root_mean_squares(x["bias"], m) for m in (0.0, 9.0)],
    "safe_norm": lambda o, x, y: [
        o.safe_norm(x["weight"], 0.0),
        o.safe_norm(x["weight"], 99.0, keepdims=True),
        o.safe_norm(x["weight"], 2.5, axis=0),
        o.safe_norm(x["weight"], 0.0, 1, -1, True),
        o.safe_norm(x["weight"], 0.0, 1, (1, 0)),
        o.safe_norm(x["weight"], 0.0, "fro"),
        o.safe_norm(x["bias"], 0.0, math.inf),
        o.safe_norm(x["gain"], 0.0),
    ],
}
REAL_ONLY = {
    "extremes": lambda o, x, y: [o.tree.max(x), o.tree.min(x)],
    "clip": lambda o, x, y: [o.tree.clip(x, -0.5, 0.2), o.tree.clip(x, max_value=0.0)],
    "cast": lambda o, x, y: o.tree.cast_like(o.tree.cast(x, "float32"), y),
    "log_prob": lambda o, x, y: o.multi_normal(x["bias"], y["gain"]).log_prob(y["weight"]),
}
FORMULAS = ANY_DTYPE | REAL_ONLY
CONVERTERS = {"strict": array_api_strict.asarray, "torch": torch.tensor}


@pytest.fixture(autouse=True)
def jax_in_float64():
    with jax.enable_x64(True):
        yield


def operands(dtype, convert=np.asarray):
    return [oc.tree.map(convert, problem.random_tree(seed, dtype)) for seed in (1, 2)]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float64") for name in FORMULAS] + [(name, "complex128") for name in ANY_DTYPE],
)
def test_gives_optax_results(name, dtype):
    actual = FORMULAS[name](oc, *operands(dtype))
    expected = jax.jit(lambda x, y: FORMULAS[name](optax, x, y))(*operands(dtype))
    problem.assert_close(actual, expected, dtype)
    assert problem.layout(actual) == problem.layout(expected)


@pytest.mark.parametrize("library", [*CONVERTERS, "jit"])
@pytest.mark.parametrize("name", FORMULAS)
def test_other_libraries_agree_and_stay_in_float32(name, library):
    if library == "jit":
        actual = jax.jit(lambda x, y: FORMULAS[name](oc, x, y))(*operands("float32"))
    else:
        actual = FORMULAS[name](oc, *operands("float32", CONVERTERS[library]))
    actual = oc.tree.map(to_numpy, actual)
    expected = FORMULAS[name](oc, *operands("float32"))
    problem.assert_close(actual, expected, "float32")
    assert {x.dtype.name for x in oc.tree.leaves((actual, expected))} <= {"float32", "bool"}


class Results(NamedTuple):
    values: Any


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"log_prob"}))
def test_fuses(name):
    params, grads = operands("float64")
    expected = FORMULAS[name](oc, grads, params)
    rule = oc.GradientTransformation(
        lambda params: Results(oc.tree.zeros_like(expected)),
        lambda grads, state, params: (grads, Results(FORMULAS[name](oc, grads, params))),
    )
    optimizer = oc.Optimizer(oc.tree.map(np.copy, params), rule, fused=True)
    optimizer.step(grads)
    problem.assert_close(optimizer.state, expected, "float64")


@pytest.mark.parametrize(
    "name",
    [f"tree.{name}" for name in oc.tree.__all__ if hasattr(optax.tree, name)]
    + ["safe_norm", "safe_root_mean_squares", "incremental_update", "periodic_update"],
)
def test_has_optax_signature(name):
    def described(library):
        parameters = inspect.signature(operator.attrgetter(name)(library)).parameters.values()
        return [(p.name, p.kind, p.name == "sampler" or p.default) for p in parameters]

    added = [("count", inspect.Parameter.KEYWORD_ONLY, 0)] if name == "tree.random_like" else []
    assert described(oc) == described(optax) + added


def test_tree_utils_names_the_same_functions():
    for name in set(oc.tree.__all__) - {"Tree", "leaves", "map"}:
        assert getattr(oc.tree_utils, f"tree_{name}") is getattr(oc.tree, name)
    old, x = oc.tree_utils, [np.array([3.0]), -4.0]
    assert (old.tree_l1_norm(x), old.tree_l2_norm(x), old.tree_linf_norm(x)) == (7, 5, 4)
    assert old.tree_l2_norm(x, squared=True) == 25
    assert (old.tree_scalar_mul, old.tree_add_scalar_mul) == (oc.tree.scale, oc.tree.add_scale)


@pytest.mark.parametrize("empty", [{}, None, [np.zeros((0, 3))]], ids=["dict", "None", "array"])
def test_trees_without_elements(empty):
    assert (oc.tree.size(empty), oc.tree.sum(empty), oc.tree.vdot(empty, empty)) == (0, 0, 0)
    assert (oc.tree.max(empty), oc.tree.min(empty)) == (-math.inf, math.inf)
    assert [oc.tree.norm(empty, order) for order in (1, 2, math.inf)] == [0, 0, 0]
    assert oc.tree.allclose(empty, empty)
    assert oc.tree.dtype(empty) == np.float64


def test_python_numbers_are_leaves():
    x = {"a": 3.0, "b": np.array([-4.0], np.float32)}
    assert (oc.tree.size(x), oc.tree.sum(x), oc.tree.max(x), oc.tree.vdot(x, x)) == (2, -1, 3, 25)
    assert oc.tree.norm(x).dtype == np.float32
    assert oc.tree.allclose(oc.tree.clip(x, -1.0, 1.0), {"a": 1.0, "b": np.array([-1.0])})


def test_large_elements_do_not_overflow():
    assert oc.tree.norm([np.full(4, 1e20, np.float32)]) == np.float32(2e20)
    halves = [np.full(4, 300, np.float16)]
    assert oc.tree.vdot(halves, halves) == oc.tree.norm(halves, squared=True) == 360_000
    assert oc.safe_norm(halves[0], 0.0) == 600


def test_nan_and_infinity():
    x = [np.array([1.0, math.inf]), np.array(math.nan)]
    assert np.isnan([oc.tree.max(x), oc.tree.min(x), oc.tree.clip(x, 0.0, 1.0)[1]]).all()
    assert oc.tree.allclose(x, x, equal_nan=True)
    assert not oc.tree.allclose(x, x)
    assert not oc.tree.allclose(np.ones(2), x[0])


def test_none_in_the_first_tree_stays():
    x, y = [None, 1.0], [np.ones(2), 3.0]
    assert oc.tree.add_scale(x, 2.0, y) == [None, 7.0]
    assert oc.update_moment(x, y, 0.5, 1) == oc.incremental_update(x, y, 0.5) == [None, 2.0]
    assert oc.update_infinity_moment(x, y, 0.5, 0.0) == [None, 1.5]


@pytest.mark.parametrize("handler", ["promote", "highest", "lowest"])
def test_mixed_dtypes(handler):
    x = [np.ones(1, dtype) for dtype in ("float32", "float16", "float64")]
    assert oc.tree.dtype(x, handler) == optax.tree.dtype(x, handler)


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (lambda: oc.tree.dtype({"a": np.float32(1), "b": np.float16(1)}), "'b'.* is float16"),
        (lambda: oc.tree.dtype([np.int8(1), np.uint8(1)], "highest"), "neither"),
        (lambda: oc.tree.dtype([], "widest"), "mixed_dtype_handler must"),
        (lambda: oc.tree.norm([], 3), "ord must"),
        (lambda: oc.tree.vdot(np.ones(3), np.ones((3, 1))), "same shape"),
        (lambda: oc.tree.add([1.0], [1.0, 2.0]), "list of 1, found a list of 2"),
        (lambda: oc.safe_norm(np.ones((2, 2, 2)), 0.0, 1), "one or two axes"),
        (lambda: oc.safe_increment(np.array(True)), "not bool"),
        (lambda: oc.periodic_update(1.0, 2.0, 3, 0), "update_period must"),
        (lambda: oc.incremental_update(1.0, 2.0, math.nan), "step_size must"),
    ],
)
def test_refusals(refused, message):
    with pytest.raises(ValueError, match=message):
        refused()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "float16", "float32"])
def test_safe_increment_saturates(dtype):
    largest = (np.finfo if "float" in dtype else np.iinfo)(dtype).max
    counts = np.array([0, largest - 1, largest], dtype)
    np.testing.assert_array_equal(
        oc.safe_increment(counts), np.asarray(optax.safe_increment(counts)), strict=True
    )
    assert oc.safe_int32_increment(2**31 - 1) == 2**31


@pytest.mark.parametrize("function", [oc.safe_norm, oc.safe_root_mean_squares])
def test_safe_norms_have_derivatives(function):
    derivative = jax.grad(lambda x: function(x, 0.0))
    np.testing.assert_array_equal(derivative(jnp.zeros(4)), 0)
    np.testing.assert_allclose(derivative(jnp.ones(4)), function(np.ones(4), 0.0) / 4)


def test_norm_has_a_derivative():
    np.testing.assert_allclose(jax.grad(oc.tree.norm)(jnp.array([3.0, 4.0])), [0.6, 0.8])


def test_stateless_rules_need_no_parameters():
    rule = oc.stateless_with_tree_map(lambda grad, param: (grad, param))
    assert rule.update([1.0], rule.init(None)) == ([(1.0, None)], oc.ScaleState())


def test_safe_norm_does_not_overflow_float32():
    norm = oc.safe_norm(np.full((2, 4), 1e20, np.float32), 0.0, axis=1)
    np.testing.assert_allclose(norm, np.full(2, 2e20, np.float32), rtol=1e-6, strict=True)
