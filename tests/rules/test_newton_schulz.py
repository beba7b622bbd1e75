"""The iteration in the small space, against the plain one, and the named coefficients."""

import jax
import numpy as np
import optax
import pytest

import optimcore as oc
from optimcore.transforms import newton_schulz
from optimcore.transforms.matrices import matrix_view
from tests.rules import problem

SHORT, LONG = 24, 100
SPECTRA = {
    "well conditioned": np.linspace(0.4, 1, SHORT),
    "ill conditioned": np.geomspace(1, 1e-8, SHORT),
    "one spike": np.r_[1, np.geomspace(0.03, 0.001, SHORT - 1)],
    "rank deficient": np.arange(SHORT) < 7,
    "rank one": np.arange(SHORT) < 1,
    "zero": np.zeros(SHORT),
}
TABLES = [("dion", 5)] + [
    (name, steps)
    for name in ("standard", "polar_express")
    for steps in (0, 1, 2, 3, 4, 5, 6, 8, 11)
]


def matrices(dtype):
    """Return a stack with one matrix for each of the spectra."""
    rng = np.random.default_rng(0)
    left, right = (rng.normal(size=(n, SHORT, 2)) @ [1, 1j] for n in (SHORT, LONG))
    u, v = (np.linalg.qr(x if "complex" in dtype else x.real).Q for x in (left, right))
    return np.stack([u * values @ v.T for values in SPECTRA.values()]).astype(dtype)


def plain(x, name, steps):
    norm = np.linalg.norm(x, axis=(1, 2), keepdims=True)
    x = x / np.where(norm == 0, 1, norm)
    for a, b, c in newton_schulz.checked_polynomials("table", name, steps):
        gram = x @ x.conj().mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def ours(x, name, steps, **options):
    axes = oc.contrib.MuonDimensionNumbers(-2, -1)
    tx = oc.contrib.scale_by_muon(name, steps, 0.0, 0.0, weight_dimension_numbers=axes, **options)
    return tx.update(x, tx.init(x))[0]


def sizes(stack):
    return np.linalg.matrix_norm(stack, ord=2)


@pytest.mark.parametrize(("name", "steps"), TABLES)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_single_precision_errs_about_as_the_plain_iteration_does(name, steps, dtype):
    x = matrices(dtype)
    exact = plain(x.astype(np.result_type(x, float)), name, steps)
    allowed = 5 * np.maximum(sizes(plain(x, name, steps) - exact), 1e-6)
    for result in (ours(x, name, steps), ours(x.mT, name, steps).mT):
        assert result.dtype == dtype
        assert (sizes(result - exact) <= allowed).all()
        assert not result[-1].any()


@pytest.mark.parametrize(("name", "steps"), TABLES)
def test_double_precision_gives_the_plain_iteration(name, steps):
    x = matrices("float64")
    np.testing.assert_allclose(ours(x, name, steps), plain(x, name, steps), atol=1e-9, rtol=0)


@pytest.mark.parametrize(("name", "most"), [("standard", 1.21), ("polar_express", 1.0001)])
@pytest.mark.parametrize("steps", [20, 21, 22, 300])
@pytest.mark.parametrize("preconditioning", newton_schulz.PRECONDITIONINGS)
def test_no_negative_eigenvalue_grows(name, most, steps, preconditioning):
    result = ours(matrices("float32"), name, steps, preconditioning=preconditioning)
    assert (sizes(result) <= most).all()


@pytest.mark.parametrize("preconditioning", newton_schulz.PRECONDITIONINGS)
@pytest.mark.parametrize("shape", [(5, 16), (16, 5)], ids=str)
def test_long_matrices_match_optax(preconditioning, shape):
    x = np.random.default_rng(0).normal(size=shape)
    rules = (library.contrib.muon(0.1, preconditioning=preconditioning) for library in (oc, optax))
    with jax.enable_x64(True):
        actual, expected = (np.asarray(tx.update(x, tx.init(x), x)[0]) for tx in rules)
    problem.assert_close(actual, expected, "float64")


def test_polar_express_gets_singular_values_closer_to_1():
    x = np.diag(np.geomspace(1, 0.005, SHORT))[None]

    def distance(name, steps):
        return np.abs(np.linalg.svdvals(ours(x, name, steps)) - 1).max()

    assert distance("polar_express", 5) < 0.15 < 0.3 < distance("standard", 5)
    assert distance("polar_express", 6) < 0.01
    assert distance("polar_express", 10) < 1e-12 < 0.3 < distance("standard", 10)


@pytest.mark.parametrize("kind", [oc.Muon, oc.MuonAdamW])
@pytest.mark.parametrize("fused", [False, True])
def test_a_class_takes_a_name_at_any_time(kind, fused):
    grad = matrices("float64")[1]
    weight = np.zeros_like(grad)
    optimizer = kind(weight, 1.0, weight_decay=0, ns_coefficients="dion", fused=fused)
    for name, steps in [("dion", 7), ("polar_express", 3), ((2.0, -1.5, 0.5), 4), ("standard", 5)]:
        optimizer.param_groups[0]["ns_coefficients"] = name
        optimizer.param_groups[0]["ns_steps"] = steps
        weight[...] = 0
        optimizer.step(grad)
        np.testing.assert_allclose(-weight, plain(grad[None], name, steps)[0], atol=1e-10)


def test_a_view_keeps_leading_axes():
    x = np.arange(240).reshape(2, 3, 4, 2, 5)
    view = matrix_view(x.shape[1:], ((3, 0), -2))
    np.testing.assert_array_equal(view.fold(x), [view.fold(member) for member in x])
    np.testing.assert_array_equal(view.unfold(view.fold(x)), x)
