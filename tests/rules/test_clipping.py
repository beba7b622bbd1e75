"""The helpers for clipping by unit and by example give optax's numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore as oc
from tests.rules import problem
from tests.rules.test_libraries import CONVERTERS, to_numpy


@pytest.fixture(autouse=True)
def optax_in_float64():
    with jax.enable_x64(True):
        yield


def assert_matches_optax(function, tree):
    expected = function(optax, oc.tree.map(jnp.asarray, tree))
    for convert in CONVERTERS.values():
        result = function(oc, oc.tree.map(convert, tree))
        problem.assert_close(to_numpy(result), expected, "float64")
    problem.assert_close(jax.jit(lambda x: function(oc, x))(tree), expected, "float64")


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *[(shape, None) for shape in [(), (1, 4, 1), (2, 3, 4), (2, 3, 2, 3), (2, 1, 3, 2, 2)]],
        ((2, 3, 4), (0, 2)),
    ],
)
def test_unitwise_norm_and_clip(shape, axis):
    def clipped(lib, x):
        norms = lib.transforms.unitwise_norm(x, axis)
        return norms, lib.transforms.unitwise_clip(norms, 0 * norms + 1.5, x)

    assert_matches_optax(clipped, problem.parameters("float64", {"x": shape})["x"])


def test_unitwise_norm_asks_for_the_axes_of_unknown_shapes():
    with pytest.raises(ValueError, match="with axis"):
        oc.transforms.unitwise_norm(np.ones((2,) * 6))


@pytest.mark.parametrize(
    "clip",
    [
        lambda lib, grads: lib.per_example_global_norm_clip(grads, 3.0),
        lambda lib, grads: lib.per_example_global_norm_clip(grads, 0.0),
        lambda lib, grads: lib.per_example_layer_norm_clip(grads, 3.0),
        lambda lib, grads: lib.per_example_layer_norm_clip(grads, 3.0, uniform=False),
    ],
)
def test_per_example(clip):
    grads = problem.parameters("float64", {"weight": (6, 2, 3), "bias": (6, 3), "gain": (6,)})
    for leaf in grads.values():
        leaf[2] = 0
    assert_matches_optax(clip, grads)


@pytest.mark.parametrize("grads", [[], [np.ones(())], [np.ones((2, 3)), np.ones(3)]])
def test_per_example_needs_a_batch(grads):
    with pytest.raises(ValueError, match="same batch of examples"):
        oc.per_example_global_norm_clip(grads, 1.0)


@pytest.mark.parametrize(
    "tx", [oc.clip_by_block_norm(2.0), oc.clip_by_block_rms(1.0), oc.adaptive_grad_clip(1.0)]
)
def test_float32_gradients_whose_squares_overflow_are_clipped(tx):
    ones = np.ones((2, 2), "float32")
    np.testing.assert_allclose(tx.update(1e20 * ones, tx.init(ones), ones)[0], ones, rtol=1e-6)
