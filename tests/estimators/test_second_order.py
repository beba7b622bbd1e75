"""Curvature equals optax's, in the same order, from JAX's derivatives or from closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore as oc
from optimcore.second_order import fisher_diag, hessian_diag, hvp
from tests.rules.problem import assert_close, layout
from tests.rules.test_libraries import CONVERTERS, to_numpy

RNG = np.random.default_rng(0)
# The keys are out of order and the matrix is stored by columns: neither may affect the flat order.
PARAMS = {"w": RNG.normal(size=(2, 3)).T, "b": RNG.normal(size=2)}
DATA = RNG.normal(size=(5, 3)), RNG.normal(size=(5, 2))
V = RNG.normal(size=8)


def loss(params, x, y):
    return jnp.sum(jnp.cosh(x @ params["w"] + params["b"] - y))


def closed_grad(params, x, y):
    slope = oc.array_namespace(x).sinh(x @ params["w"] + params["b"] - y)
    return {"w": x.T @ slope, "b": oc.array_namespace(x).sum(slope, axis=0)}


def closed_hvp(params, vector, x, y):
    xp = oc.array_namespace(x)
    bend = xp.cosh(x @ params["w"] + params["b"] - y) * (x @ vector["w"] + vector["b"])
    return {"w": x.T @ bend, "b": xp.sum(bend, axis=0)}


def jax_hvp(params, vector, x, y):
    return jax.jvp(lambda p: jax.grad(loss)(p, x, y), [params], [vector])[1]


def all_three(module, v, params, data, grad=None, product=None):
    first, second = ({"grad_fn": grad}, {"hvp_fn": product}) if grad else ({}, {})
    return (
        module.hvp(loss, v, params, *data, **second),
        module.hessian_diag(loss, params, *data, **second),
        module.fisher_diag(loss, params, *data, **first),
    )


@pytest.fixture(scope="module")
def expected():
    with jax.enable_x64(True), pytest.warns(DeprecationWarning):
        return to_numpy(jax.jit(lambda: all_three(optax.second_order, V, PARAMS, DATA))())


def test_jax_derivatives_under_jit_match_optax(expected, jax_in_float64):
    ours = jax.jit(lambda *args: all_three(oc.second_order, *args, jax.grad(loss), jax_hvp))
    assert_close(ours(V, PARAMS, DATA), expected, "float64")


@pytest.mark.parametrize(
    ("library", "dtype"), [("numpy", "float64"), *((name, "float32") for name in CONVERTERS)]
)
def test_closed_forms_match_optax(expected, library, dtype):
    def converted(tree):
        return oc.tree.map(lambda x: CONVERTERS[library](x.astype(dtype)), tree)

    ours = all_three(oc.second_order, *converted((V, PARAMS, DATA)), closed_grad, closed_hvp)
    assert layout(ours) == layout(converted(expected))
    assert_close(to_numpy(ours), expected, dtype)


def test_numbers_and_empty_leaves():
    params = [2.0, np.zeros((0, 3), np.float32), np.ones(2, np.float32)]
    diagonal = hessian_diag(None, params, None, None, hvp_fn=lambda p, v, *_: oc.tree.mul(p, v))
    np.testing.assert_array_equal(diagonal, np.float32([2, 1, 1]), strict=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hvp(loss, V, PARAMS, *DATA), TypeError, r"hvp_fn.*\(params, vector, inputs, t"),
        (lambda: hessian_diag(loss, PARAMS, *DATA), TypeError, "hessian_diag needs.*hvp_fn"),
        (lambda: fisher_diag(loss, PARAMS, *DATA), TypeError, r"grad_fn.*\(params, inputs, t"),
        (lambda: fisher_diag(loss, PARAMS, *DATA, grad_fn=V), TypeError, "must be a function"),
        (lambda: hvp(loss, PARAMS, PARAMS, *DATA, hvp_fn=closed_hvp), TypeError, "one flat array"),
        (lambda: hvp(loss, V[1:], PARAMS, *DATA, hvp_fn=closed_hvp), ValueError, r"\(8,\), not"),
        (lambda: hvp(loss, V, PARAMS, *DATA, hvp_fn=lambda *_: V), ValueError, "hvp_fn.*structure"),
        (lambda: fisher_diag(loss, [V], 0, 0, grad_fn=lambda *_: [V[:1]]), ValueError, r"at \[0\]"),
        (lambda: fisher_diag(loss, {"n": np.arange(2)}, 0, 0, grad_fn=abs), TypeError, "'n'.*int"),
        (lambda: fisher_diag(loss, {}, 0, 0, grad_fn=abs), ValueError, "at least one array"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
