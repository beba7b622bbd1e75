"""What an iteration of L-BFGS asks of the device."""

import pickle

import numpy as np
import pytest

import optimcore as oc
from optimcore.arrays.memory import to_numpy
from tests.cupy_suite.device import counted, cp

CLOSURE_LAUNCHES = 3


def run(convert, last_iterations, **options):
    x, curvatures = convert(np.ones(60)), convert(np.geomspace(1e-4, 1, 60))
    optimizer = oc.LBFGS(x, max_iter=10, max_eval=99, **options)

    def closure(x):
        grad = curvatures * x
        return grad @ x / 2, grad

    for _ in range(3):
        optimizer.step(closure)
    optimizer.param_groups[0]["max_iter"] = last_iterations
    before = optimizer.state
    with counted() as counts:
        optimizer.step(closure)
    assert optimizer.state.n_iter - before.n_iter == last_iterations
    # A search's further trials read their loss, once each.
    counts.to_host -= optimizer.state.func_evals - before.func_evals - last_iterations
    return x, counts


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize("size", [3, 25])
def test_an_iteration_costs_the_same_whatever_the_history(size, search):
    options = {"history_size": size, "line_search_fn": search}
    (_, shorter), (x, longer) = (run(cp.asarray, count, **options) for count in (5, 10))
    np.testing.assert_allclose(x.get(), run(np.array, 10, **options)[0], atol=1e-7)
    assert (longer.launches - shorter.launches) / 5 - CLOSURE_LAUNCHES <= 60
    assert (longer.to_host - shorter.to_host) / 5 <= 4


SHAPES = [(2, 3), (3, 3), (4, 1), (), (0, 2)]


def matrices(convert, count, seed=0, dtypes=("float64",)):
    rng = np.random.default_rng(seed)
    return [
        convert(np.array(rng.uniform(0.1, 1, SHAPES[i % 5]), dtypes[i % len(dtypes)]))
        for i in range(count)
    ]


def bowl(params):
    """Computed on the host, so that it takes no launches."""
    convert = cp.asarray if isinstance(params[0], cp.ndarray) else np.array
    pairs = list(zip(map(to_numpy, params), matrices(np.array, len(params), 1), strict=True))
    loss = sum(np.sum(c**3 * x.astype(float) ** 2) for x, c in pairs) / 2
    return float(loss), [convert(np.array(c**3 * x, x.dtype)) for x, c in pairs]


def assert_close(ours, expected, tolerance):
    for x, y in zip(oc.tree.leaves(ours), oc.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(to_numpy(x), y, atol=tolerance, strict=True)


def test_an_iteration_on_many_tensors_takes_few_launches():
    def launches(iterations):
        optimizer = oc.LBFGS(matrices(cp.asarray, 48), max_iter=4, max_eval=99, history_size=9)
        optimizer.step(bowl)
        optimizer.param_groups[0]["max_iter"] = iterations
        with counted() as counts:
            optimizer.step(bowl)
        assert optimizer.state.n_iter == 4 + iterations
        return counts.launches

    assert (launches(4) - launches(2)) / 2 <= 60


@pytest.mark.parametrize(
    ("dtypes", "tolerance"), [(["float64"], 1e-9), (["float32", "float64"], 1e-4)]
)
def test_a_joined_history_is_kept_and_resumes(dtypes, tolerance, tmp_path):
    def make(convert):
        params = matrices(convert, 6, dtypes=dtypes)
        return params, oc.LBFGS(params, max_iter=3, history_size=4, line_search_fn="strong_wolfe")

    (params, optimizer), (expected, reference) = make(cp.asarray), make(np.array)
    optimizer.step(bowl)
    ring = optimizer.state.old_stps[1]
    optimizer.step(bowl)
    oc.save(tmp_path / "run", optimizer)
    loaded, pickled = make(cp.asarray), pickle.loads(pickle.dumps((params, optimizer)))
    loaded[1].step(bowl)
    oc.load(tmp_path / "run", loaded[1])
    for each in (optimizer, loaded[1], pickled[1], *[reference] * 3):
        each.step(bowl)
    assert optimizer.state.old_stps[1] is ring
    assert_close(params, expected, tolerance)
    assert_close(optimizer.state.old_dirs, reference.state.old_dirs, tolerance)
    for other, _ in (loaded, pickled):
        assert_close(other, list(map(to_numpy, params)), 0)


def test_the_functions_launches_ignore_the_tensors_and_the_memory():
    def run(convert, count, size):
        tx, params = oc.lbfgs(memory_size=size, linesearch=None), matrices(convert, count)
        first = oc.scale_by_lbfgs(size)
        state = tx.init(params)
        for _ in range(size + 1):
            updates, state = tx.update(bowl(params)[1], state, params)
            params = oc.apply_updates(params, updates)
        grads = bowl(params)[1]
        with counted() as counts:
            updates, state = first.update(grads, state[0], params)
        return (updates, state[1:]), counts

    (ours, few), (_, many) = run(cp.asarray, 24, 2), run(cp.asarray, 48, 5)
    assert_close(ours, run(np.array, 24, 2)[0], 1e-9)
    assert many.launches == few.launches <= 60
    assert many.to_host <= 4


def test_a_fused_step_of_the_function_takes_few_launches():
    def run(convert, fused):
        params = matrices(convert, 48)
        tx = oc.lbfgs(memory_size=3, linesearch=None)
        optimizer = oc.Optimizer(params, tx, fused=fused, check_finite=False)
        for _ in range(5):
            grads = bowl(params)[1]
            with counted() as counts:
                optimizer.step(grads)
        return params, counts

    params, counts = run(cp.asarray, True)
    assert_close(params, run(np.array, False)[0], 1e-9)
    assert counts.launches <= 60
    assert counts.to_host <= 4
