"""The iterative solvers against optax's, and against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import optimcore as oc
from tests.rules.test_libraries import CONVERTERS, to_numpy

TALL, TARGETS = np.split(np.random.default_rng(0).standard_normal((12, 7)), [5], axis=1)
GRAM = TALL.T @ TALL
VALUES, VECTORS = np.linalg.eigh(GRAM)


@pytest.fixture(autouse=True)
def peer_in_float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("options", [{}, {"num_iters": 3}, {"error_tolerance": 1e-2}], ids=str)
def test_power_iteration_matches_optax(options):
    def multiply(v):
        return {"a": GRAM @ v["a"], "b": 2 * v["b"]}

    v0 = {"a": np.ones(5), "b": np.ones(())}
    ours = oc.power_iteration(multiply, v0=v0, **options)
    theirs = optax.power_iteration(multiply, v0=v0, **options)
    for actual, expected in zip(oc.tree.leaves(ours), oc.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-11)


@pytest.mark.parametrize("p", [1, 2, 4, 8])
def test_matrix_inverse_pth_root_matches_optax(p):
    root, error = oc.matrix_inverse_pth_root(GRAM, p)
    expected, _ = optax.matrix_inverse_pth_root(jnp.asarray(GRAM), p)
    np.testing.assert_allclose(root, expected, rtol=1e-9)
    assert error <= 1e-6


@pytest.mark.parametrize(("b", "L"), [(TARGETS, None), (TARGETS[:, 0], 50.0)])
def test_nnls_matches_optax(b, L):
    expected = optax.nnls(jnp.asarray(TALL), jnp.asarray(b), 7, L=L)
    np.testing.assert_allclose(oc.nnls(TALL, b, 7, L=L), expected, rtol=1e-11)


@pytest.mark.parametrize("library", CONVERTERS)
def test_exact_answers_in_float32(library):
    gram, a, b = (CONVERTERS[library](x.astype("float32")) for x in (GRAM, TALL, TARGETS[:, 0]))
    value, vector = oc.power_iteration(gram, num_iters=150)
    results = value, abs(vector), oc.matrix_inverse_pth_root(gram, 3)[0], oc.nnls(a, b, 200)
    root = VECTORS * VALUES ** (-1 / 3) @ VECTORS.T
    exact = VALUES[-1], abs(VECTORS[:, -1]), root, scipy.optimize.nnls(TALL, TARGETS[:, 0])[0]
    for actual, expected in zip(to_numpy(results), exact, strict=True):
        np.testing.assert_allclose(actual, np.float32(expected), atol=1e-4, strict=True)


def test_degenerate_matrices():
    assert oc.power_iteration(np.zeros((3, 3)))[0] == 0
    assert np.isfinite(oc.matrix_inverse_pth_root(np.zeros((3, 3)), 2)[0]).all()
    assert oc.matrix_inverse_pth_root(np.full((1, 1), 4.0), 2)[0] == pytest.approx(0.5)
    assert not oc.nnls(np.zeros((3, 2)), np.ones(3), 4).any()
    assert oc.nnls(np.zeros((3, 0)), np.ones(3), 4).shape == (0,)


def test_misfits_are_refused():
    with pytest.raises(ValueError, match="needs v0"):
        oc.power_iteration(lambda v: v)
    with pytest.raises(ValueError, match=r"must be square.*\(12, 5\)"):
        oc.matrix_inverse_pth_root(TALL, 2)
    with pytest.raises(ValueError, match="as many rows"):
        oc.nnls(TALL, np.ones(5), 3)
