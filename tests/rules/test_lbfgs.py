"""The class `LBFGS` against PyTorch's and SciPy's."""

import pickle
import tracemalloc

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


def bowl(params):
    curvatures = np.geomspace(1e-3, 1, params["x"].size)
    return curvatures @ params["x"] ** 2 / 2, {"x": curvatures * params["x"]}


@pytest.mark.parametrize(("size", "max_iter"), [(1, 3), (5, 1), (5, 3), (3, 7), (50, 6)])
def test_the_ring_turns_as_pytorchs_history_does(size, max_iter):
    options = {"history_size": size, "max_iter": max_iter, "max_eval": 99}
    start = {"x": np.ones(40)}
    params = oc.tree.map(np.array, start)
    optimizer = oc.LBFGS(params, **options)
    for _ in range(8):
        optimizer.step(bowl)
    expected, theirs = run_torch(bowl, start, 8, options)
    np.testing.assert_allclose(params["x"], expected["x"], atol=1e-8)
    state = optimizer.state
    moves = np.roll(state.old_stps["x"][: state.num_old], -state.oldest, axis=0)
    np.testing.assert_allclose(moves, torch.stack(theirs["old_stps"]), atol=1e-8)


@pytest.mark.parametrize("steps", range(5))
def test_any_fill_resumes_and_survives_an_interrupt(steps, tmp_path):
    def make():
        params = {"x": np.ones(40)}
        return params, oc.LBFGS(params, max_iter=3, history_size=7)

    def interrupted(params):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return bowl(params)

    (params, optimizer), calls = make(), iter(range(3))
    for _ in range(steps):
        optimizer.step(bowl)
    before = optimizer.state_dict()
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(interrupted)
    np.testing.assert_equal(optimizer.state_dict(), before)

    oc.save(tmp_path / "run", optimizer)
    fresh, used, without_inverse = make(), make(), make()
    used[1].step(bowl)
    for _, other in (fresh, used, without_inverse):
        oc.load(tmp_path / "run", other)
    del before["shared"][0]["r_inverse"]
    without_inverse[1].load_state_dict(before)
    pickled = pickle.loads(pickle.dumps((params, optimizer)))
    for _, each in [(params, optimizer), fresh, used, pickled, without_inverse] * 2:
        each.step(bowl)
    for other, _ in (fresh, used, pickled):
        np.testing.assert_array_equal(other["x"], params["x"])
    np.testing.assert_allclose(without_inverse[0]["x"], params["x"], atol=1e-10)


def test_a_step_does_not_copy_the_history():
    optimizer = oc.LBFGS({"x": np.ones(5000)}, max_iter=2, max_eval=9)
    optimizer.step(bowl)
    ring = optimizer.state.old_stps["x"]
    tracemalloc.start()
    optimizer.step(bowl)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert optimizer.state.old_stps["x"] is ring
    assert ring[2].any()
    assert peak < ring.nbytes / 2


def test_the_rule_is_pure_outside_an_optimizer():
    tx, params = oc.LBFGS.rule(1.0, 4, None, 0.0, 0.0, 2, None), {"x": np.ones(9)}
    state, (value, grads) = tx.init(params), bowl(params)
    _, new = tx.update(grads, state, params, value=value, value_and_grad_fn=bowl)
    np.testing.assert_equal(state, tx.init(params))
    assert new.old_stps["x"].all()


@pytest.mark.parametrize("library", CONVERTERS)
def test_the_ring_turns_in_any_library(library):
    def run(convert):
        x = oc.Param(convert(np.ones(40, "float32")))
        optimizer = oc.LBFGS([x], max_iter=3, max_eval=9, history_size=4)

        def closure():
            value, grads = bowl({"x": to_numpy(x.data)})
            x.grad = convert(grads["x"].astype("float32"))
            return float(value)

        for _ in range(4):
            optimizer.step(closure)
        return to_numpy(x.data)

    np.testing.assert_allclose(run(CONVERTERS[library]), run(np.array), atol=1e-4)
