"""The class `LBFGS` against PyTorch's and SciPy's."""

import numpy as np
import pytest
import scipy.optimize
import torch

import optimcore as oc
from tests.rules import problem
from tests.rules.losses_to_search import Recorded, barrier, quartic, rosenbrock, rosenbrock_start
from tests.rules.test_libraries import CONVERTERS, to_numpy
from tests.rules.test_parity import arguments

WOLFE = {"line_search_fn": "strong_wolfe"}


def valley(params):
    value, grad = rosenbrock(params["x"])
    return value, {"x": grad}


def ripples(params):
    x = params["x"]
    return np.sum(0.05 * x**2 + np.sin(3 * x)), {"x": 0.1 * x + 3 * np.cos(3 * x)}


def run_torch(loss, start, steps, options):
    params = oc.tree.map(torch.tensor, start)
    optimizer = torch.optim.LBFGS(params.values(), **options)

    def closure():
        value, grads = loss(oc.tree.map(torch.Tensor.numpy, params))
        for name, grad in grads.items():
            params[name].grad = torch.tensor(grad)
        return value

    for _ in range(steps):
        optimizer.step(closure)
    return oc.tree.map(torch.Tensor.numpy, params), next(iter(optimizer.state.values()))


@pytest.mark.parametrize(
    "options",
    [
        {"max_iter": 4},
        {"lr": 0.3, "max_iter": 5, "max_eval": 3, "history_size": 2},
        {**WOLFE, "max_iter": 5},
        {**WOLFE, "max_iter": 1, "lr": 0.1},
        {**WOLFE, "lr": 30.0, "max_iter": 4, "max_eval": 20, "history_size": 3},
        {**WOLFE, "lr": 1e-3, "max_iter": 3, "max_eval": 20},
        {**WOLFE, "tolerance_grad": 0.5, "tolerance_change": 0.1, "max_iter": 6},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("loss", "start"),
    [
        (valley, {"x": rosenbrock_start(4)}),
        (ripples, {"x": np.array([2.0, -3.3, 0.9])}),
        (quartic, problem.parameters("float64")),
        (quartic, {**problem.parameters("complex128"), "real": np.ones(2), "none": np.ones(0)}),
    ],
    ids=["valley", "ripples", "tree", "complex"],
)
def test_makes_the_evaluations_of_pytorch(loss, start, options):
    ours, theirs, params = Recorded(loss), Recorded(loss), oc.tree.map(np.array, start)
    optimizer = oc.LBFGS(params, **options)
    for _ in range(3):
        optimizer.step(ours)
    expected, state = run_torch(theirs, start, 3, options)
    # Each iteration magnifies the rounding of those before it.
    np.testing.assert_allclose(ours.values, theirs.values, rtol=1e-8, atol=1e-12)
    for name in params:
        np.testing.assert_allclose(params[name], expected[name], rtol=1e-8)
    assert optimizer.state.n_iter == state["n_iter"]
    assert optimizer.state.func_evals == state["func_evals"]
    assert optimizer.state.num_old == len(state["old_dirs"])


@pytest.mark.parametrize("options", [{}, WOLFE, {**WOLFE, "lr": 1e-3}, {**WOLFE, "lr": 1e3}])
def test_max_eval_is_never_passed(options):
    for limit in range(2 if options else 1, 8):
        loss = Recorded(rosenbrock)
        optimizer = oc.LBFGS(rosenbrock_start(4), max_eval=limit, **options)
        for _ in range(3):
            before = len(loss.values)
            optimizer.step(loss)
            assert len(loss.values) - before == limit


def test_has_the_arguments_of_pytorch():
    assert arguments(oc.LBFGS, False) == arguments(torch.optim.LBFGS, False)


@pytest.mark.parametrize("size", [2, 50])
def test_rosenbrock_takes_about_as_many_evaluations_as_scipy(size):
    x, loss = rosenbrock_start(size), Recorded(rosenbrock)
    reference = scipy.optimize.minimize(rosenbrock, x.copy(), jac=True, method="L-BFGS-B")
    oc.LBFGS(x, max_iter=1000, **WOLFE).step(loss)
    np.testing.assert_allclose(x, 1, atol=1e-4)
    assert len(loss.values) <= 1.5 * reference.nfev


@pytest.mark.parametrize(("start", "lr"), [(1.0, 1.0), (1.0, 2.0), (3.0, 1.0)])
def test_backs_off_from_nan(start, lr):
    x, loss = np.array([start]), Recorded(barrier)
    optimizer = oc.LBFGS(x, lr, **WOLFE)
    for _ in range(3):
        optimizer.step(loss)
    np.testing.assert_allclose(x, 0.01, rtol=1e-3)
    assert np.isnan(loss.values).any() or start == lr == 1  # That one lands on the minimum.


def test_resumes_bit_for_bit():
    x = rosenbrock_start(6)
    optimizer = oc.LBFGS(x, max_iter=4, history_size=5, **WOLFE)
    optimizer.step(rosenbrock)
    copy = x.copy()
    resumed = oc.LBFGS(copy, **WOLFE, history_size=5)
    resumed.load_state_dict(optimizer.state_dict())
    for _ in range(2):
        optimizer.step(rosenbrock)
        resumed.step(rosenbrock)
    np.testing.assert_array_equal(copy, x)


@pytest.mark.parametrize("library", CONVERTERS)
def test_parameter_objects_with_one_gradient_buffer(library):
    convert, buffer = CONVERTERS[library], np.zeros(2, "float32")
    x, unused = (oc.Param(convert(rosenbrock_start(2).astype("float32"))) for _ in range(2))

    def closure():
        value, buffer[...] = rosenbrock(to_numpy(x.data))
        x.grad = buffer if library == "numpy" else convert(buffer.copy())
        return value

    optimizer = oc.LBFGS([x, unused], **WOLFE)
    assert optimizer.step(closure) == pytest.approx(24.2)
    for _ in range(3):
        optimizer.step(closure)
    np.testing.assert_allclose(to_numpy(x.data), np.ones(2, "float32"), atol=1e-3, strict=True)
    np.testing.assert_array_equal(to_numpy(unused.data), rosenbrock_start(2).astype("float32"))
