"""`minimize` and `check_grad` give NumPy's numbers on CuPy, and leave their arrays there."""

import numpy as np
import pytest

import optimcore as oc
from tests.cupy_suite.device import counted, cp

START = {"w": np.array([[0.0, 1.0], [5.0, -1.0]]), "b": np.array([0.5], np.float32)}
BOX = oc.Bounds(-3, {"w": 1.5, "b": None})


def loss(tree):
    return sum(((x - 2) ** 2 + x**4 / 20).sum() for x in tree.values())


def grad(tree):
    return oc.tree.map(lambda x: 2 * (x - 2) + x**3 / 5, tree)


@pytest.mark.parametrize(
    "keywords",
    [
        {"jac": grad},
        {"jac": grad, "bounds": BOX},
        {"jac": "3-point"},
        {"jac": grad, "bounds": BOX, "method": oc.sgd(0.2)},
    ],
    ids=["free", "bounded", "differences", "sgd"],
)
def test_as_on_numpy(keywords):
    def on_device(tree):
        assert all(isinstance(x, cp.ndarray) for x in tree.values())
        return loss(tree)

    ours = oc.minimize(on_device, oc.tree.map(cp.asarray, START), **keywords)
    expected = oc.minimize(loss, START, **keywords)
    assert ours.success
    for name, x in ours.x.items():
        assert x.dtype == START[name].dtype
        np.testing.assert_allclose(x.get(), expected.x[name], atol=1e-3)


@pytest.mark.parametrize(
    "bounds", [None, oc.Bounds(np.resize([0.1, -2, -2], 60), 2)], ids=["free", "bounded"]
)
@pytest.mark.parametrize("maxcor", [3, 25])
def test_an_iteration_takes_few_launches_whatever_the_history(maxcor, bounds):
    curvatures = cp.asarray(np.geomspace(1e-4, 1, 60))

    def fun(x):
        return (curvatures * x) @ x / 2, curvatures * x

    def launches(maxiter):
        options = {"maxcor": maxcor, "maxiter": maxiter, "ftol": 0, "gtol": 0}
        with counted() as counts:
            result = oc.minimize(fun, cp.ones(60), jac=True, bounds=bounds, options=options)
        assert result.nit == maxiter
        return counts.launches - 4 * result.nfev  # Those of `fun` itself.

    assert (launches(40) - launches(30)) / 10 <= 60


def test_a_wrong_gradient_is_found():
    def wrong(tree):
        return {**grad(tree), "b": tree["b"]}

    start = oc.tree.map(cp.asarray, START)
    assert "check_grad" in oc.minimize(loss, start, jac=wrong).message
    assert oc.check_grad(loss, start, wrong).wrong == ["b"]
