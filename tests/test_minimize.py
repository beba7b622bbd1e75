"""`minimize` and `check_grad`, against SciPy."""

import pickle
import sys

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.optimize as so
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der

import optimcore as oc
from tests.processes import CHECKOUT, output_of

START = [-1.2, 1.0, 0.3, 0.8]
PAIRS = [(None, 0.5), (-1, None), (0.3, 0.3), (None, None)]
LOWER, UPPER = [-np.inf, -1, 0.3, -np.inf], [0.5, np.inf, 0.3, np.inf]


def both(x):
    return rosen(x), rosen_der(x)


def scipys(fun, x0, **keywords):
    return so.minimize(fun, x0, method="L-BFGS-B", **keywords)


def bowl(tree):
    leaves = oc.tree.leaves(tree)
    return sum(((x - 2) ** 2).sum() for x in leaves), oc.tree.map(lambda x: 2 * (x - 2), tree)


@pytest.mark.parametrize("bounds", [None, PAIRS, so.Bounds(LOWER, UPPER), [(-2, 0.7)]])
@pytest.mark.parametrize("jac", [rosen_der, None, "2-point", "3-point"])
def test_finds_what_scipy_finds_from_inside_the_bounds(jac, bounds):
    seen = []
    ours = oc.minimize(lambda x: seen.append(x) or rosen(x), START, jac=jac, bounds=bounds)
    theirs = scipys(rosen, START, jac=jac, bounds=bounds)
    assert isinstance(ours, so.OptimizeResult)
    assert (ours.success, ours.status) == (True, 0)
    assert_allclose(ours.x, theirs.x, atol=1e-3)
    assert len(seen) == ours.nfev <= 1.25 * theirs.nfev
    assert len(ours.history) == ours.nit + 1
    assert ours.history[-1] == ours.fun == rosen(ours.x)
    if bounds is PAIRS:
        assert_array_equal(seen, np.clip(seen, LOWER, UPPER))


@pytest.mark.parametrize(
    "keywords",
    [
        {"options": {"maxiter": 3}},
        {"options": {"maxfun": 5}},
        {"options": {"gtol": 5.0, "maxcor": 2}},
        {"options": {"ftol": 0.1, "maxls": 5}},
        {"tol": 0.05},
    ],
)
def test_stops_where_scipy_stops(keywords):
    ours, theirs = (run(both, START, jac=True, **keywords) for run in (oc.minimize, scipys))
    through = so.minimize(both, START, jac=True, method=oc.scipy_lbfgsb, **keywords)
    assert_array_equal(through.x, ours.x)
    assert set(ours) == {*theirs, "history"}
    assert [ours[key] for key in ("message", "status", "nit")] == [
        theirs[key] for key in ("message", "status", "nit")
    ]
    assert_allclose(ours.x, theirs.x, rtol=1e-6)
    copy = pickle.loads(pickle.dumps(ours))
    assert_allclose(copy.hess_inv.todense(), ours.hess_inv @ np.eye(4), atol=1e-12)
    if "maxiter" in keywords.get("options", {}):  # SciPy stops before it adds the last pair.
        assert_allclose(ours.hess_inv.yk[:-1], theirs.hess_inv.yk, rtol=1e-6)


@pytest.mark.parametrize(
    ("jac", "options"),
    [
        (None, {"eps": 1e-3}),
        ("2-point", {"finite_diff_rel_step": 1e-2}),
        ("3-point", {"finite_diff_rel_step": 1e-2, "workers": map}),
    ],
)
def test_differences_take_the_steps_of_scipy(jac, options):
    keywords = {"jac": jac, "bounds": [(-1.2, 1)] * 4, "options": {"gtol": 1e9, **options}}
    ours, theirs = (run(rosen, START, **keywords) for run in (oc.minimize, scipys))
    assert_allclose(ours.jac, theirs.jac, rtol=1e-9)


def test_callbacks_and_progress(capsys):
    def halt(intermediate_result):
        assert intermediate_result.fun == rosen(intermediate_result.x)
        if intermediate_result.fun < 5:
            raise StopIteration

    ours, theirs = (run(both, START, jac=True, callback=halt) for run in (oc.minimize, scipys))
    assert all(ours[key] == theirs[key] for key in ("message", "status", "success", "nit"))
    assert not capsys.readouterr().out
    points = []
    result = oc.minimize(both, START, jac=True, callback=points.append, options={"disp": True})
    assert [rosen(x) for x in points] == result.history[1:].tolist()
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[-1]) == (result.nit + 3, result.message)


MAKERS = {
    "float64": np.array,
    "float32": lambda x: np.array(x, np.float32),
    "float16": lambda x: np.array(x, np.float16),
    "bfloat16": lambda x: np.array(x, ml_dtypes.bfloat16),
    "torch": lambda x: torch.tensor(x, requires_grad=True),
    "jax": lambda x: jnp.array(x, jnp.float32),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("method", [None, oc.sgd(0.3), oc.lbfgs()], ids=["default", "sgd", "lbfgs"])
def test_trees_keep_their_form(make, method):
    x0 = {"params": {"w": make([[0.0, 1.0], [5.0, -1.0]])}, "b": (make(0.5), None)}
    before = repr(x0)

    def form(tree):
        return oc.tree.map(lambda x: (type(x), x.dtype, tuple(x.shape)), tree)

    def fun(x):
        assert form(x) == form(x0)
        assert float(x["params"]["w"].max()) <= 1.1
        return bowl(x)

    bounds = oc.Bounds(-3, {"params": 1.1, "b": None})
    result = oc.minimize(fun, x0, method=method, jac=True, bounds=bounds)
    assert result.success, result.message
    assert form(result.x) == form(result.jac) == form(x0)
    assert_allclose(result.x["params"]["w"].tolist(), np.full((2, 2), 1.1), atol=0.01)
    assert float(result.x["b"][0]) == pytest.approx(2, abs=0.02)
    assert repr(x0) == before


@pytest.mark.parametrize(("jac", "error"), [(rosen_der, 2e-3), (None, 0.3), ("3-point", 0.05)])
def test_float32_converges_by_default(jac, error):
    result = oc.minimize(lambda x: rosen(x), np.full(4, 0.5, np.float32), jac=jac)
    assert result.success
    assert result.x.dtype == np.float32
    assert_allclose(result.x, 1, atol=error)


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("part", ["point", "value"])
def test_16_bits_claim_no_success_far_from_the_minimum(narrow, part):
    def fun(x):
        value, grad = both(x.astype(float))
        return narrow(value) if part == "value" else value, grad

    starts = np.random.default_rng(0).uniform(-1.5, 1.5, (30, 3))
    starts = starts.astype(narrow if part == "point" else np.float32)
    results = [oc.minimize(fun, start, jac=True) for start in starts]
    assert max(result.fun for result in results if result.success) < 1e-3
    assert all("limit of its precision" in each.message for each in results if not each.success)


def test_numbers_and_integers_become_floats():
    assert_allclose(oc.minimize(lambda x, c: (x[0] - c) ** 2, 0, 2.5).x, [2.5], atol=1e-6)
    result = oc.minimize(bowl, {"a": 1, "b": np.arange(3), "c": np.ones(2, "f4")}, jac=True)
    assert [x.dtype for x in oc.tree.leaves(result.x)] == ["f8", "f8", "f4"]
    assert_allclose(result.x["a"], 2, atol=1e-5)


def test_fun_may_change_its_argument_and_reuse_its_gradient():
    buffer = np.empty(4)

    def careless(x):
        value, buffer[:] = both(x)
        x[:] = np.nan
        return value, buffer

    ours, clean = (oc.minimize(fun, START, jac=True) for fun in (careless, both))
    assert_array_equal(ours.history, clean.history)


def test_a_transformation_takes_its_own_steps():
    x, tx = np.array(START), oc.adam(0.1)
    result = oc.minimize(both, x, method=tx, jac=True, options={"maxiter": 30})
    state = tx.init(x)
    for _ in range(30):
        updates, state = tx.update(rosen_der(x), state, x)
        x = x + updates
    assert_allclose(result.x, x, rtol=1e-9)
    assert (result.status, result.nit) == (1, 30)


@pytest.mark.parametrize("bounds", [None, PAIRS, [(-2, 0.7)]])
def test_a_line_search_as_the_method_finds_what_scipy_finds(bounds):
    ours = oc.minimize(both, START, method=oc.lbfgs(), jac=True, bounds=bounds)
    assert ours.success
    assert_allclose(ours.x, scipys(both, ours.x, jac=True, bounds=bounds, tol=1e-14).x, atol=1e-3)


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid")
@pytest.mark.parametrize(("rate", "status"), [(1e-16, 1), (1.0, 2)])
def test_a_bad_rate_is_no_success(rate, status):
    result = oc.minimize(both, START, method=oc.sgd(rate), jac=True, options={"maxiter": 50})
    assert result.status == status
    assert np.isfinite(result.fun)


MISTAKES = {
    "sign": lambda x: -rosen_der(x),
    "one sign": lambda x: rosen_der(x) * [1, -1, 1, 1],
    "forgotten entry": lambda x: rosen_der(x) * [1, 1, 1, 0],
    "extra term": lambda x: rosen_der(x) + 3 * x,
    "order": lambda x: rosen_der(x)[::-1],
    "zeros": np.zeros_like,
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("bounds", [None, [(-2, 2)]])
@pytest.mark.parametrize("jac", MISTAKES.values(), ids=MISTAKES)
def test_a_wrong_gradient_is_no_success(jac, bounds, dtype):
    x0 = np.array(START, dtype)
    result = oc.minimize(rosen, x0, jac=jac, bounds=bounds)
    assert not result.success
    assert "check_grad" in result.message
    assert not oc.check_grad(rosen, x0, jac)


@pytest.mark.parametrize("seed", [0, 1, 2, 21])
def test_a_forgotten_penalty_is_no_success(seed):
    generator = np.random.default_rng(seed)
    data = generator.normal(size=(60, 12)) * generator.uniform(0.1, 10, 12)
    targets = generator.normal(size=60)

    def ridge(x, share):
        error = data @ x - targets
        return error @ error / 60 + x @ x, error @ data / 30 + share * 2 * x

    assert oc.minimize(ridge, np.ones(12), 1, jac=True).success
    assert "check_grad" in oc.minimize(ridge, np.ones(12), 0, jac=True).message


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("bounds", [None, [(-2, 0.7)]])
@pytest.mark.parametrize("factor", [0.01, 0.5, 0.8, 2, 30])
def test_a_multiple_of_the_gradient_is_no_success(factor, bounds, dtype):
    x0 = np.array(START, dtype)
    result = oc.minimize(rosen, x0, jac=lambda x: factor * rosen_der(x), bounds=bounds)
    assert not result.success
    assert "check_grad" in result.message


def test_a_multiple_of_the_gradient_is_no_success_for_a_transformation():
    result = oc.minimize(lambda x: (x @ x, x), START, method=oc.sgd(0.3), jac=True)
    assert "check_grad" in result.message


@pytest.mark.parametrize("noise", [1e-6, 1e-3])
@pytest.mark.parametrize("seed", range(5))
def test_noise_is_not_called_a_wrong_gradient(seed, noise):
    generator = np.random.default_rng(seed)
    data, targets = generator.normal(size=(30, 4)), generator.normal(size=30)

    def noisy(x):
        error = data @ x - targets
        return error @ error + noise * generator.normal(), 2 * error @ data

    assert "does not match" not in oc.minimize(noisy, START, jac=True).message


def test_a_flat_minimum_is_not_called_a_wrong_gradient():
    assert oc.minimize(lambda x: ((x**4).sum(), 4 * x**3), START, jac=True).success


def test_gtol_holds_for_the_last_entries_of_a_long_vector():
    scales, x0 = np.linspace(1, 9, 40_000), np.zeros(40_000)
    x0[-9000:] = 1
    result = oc.minimize(
        lambda x: (scales @ x**2 / 2, scales * x), x0, jac=True, options={"ftol": 0}
    )
    assert "PGTOL" in result.message
    assert abs(result.jac).max() <= 1e-5


def test_a_kink_is_not_called_a_wrong_gradient():
    result = oc.minimize(lambda x: (abs(x).sum() + x @ x, np.sign(x) + 2 * x), START, jac=True)
    assert "does not match" not in result.message


def test_a_nan_is_backed_off_from_and_is_no_minimum():
    def walled(wall):
        return lambda x: bowl(x) if x.max() < wall else (np.nan, x)

    assert_allclose(oc.minimize(walled(2.1), [1.9], jac=True).x, [2], atol=1e-5)
    result = oc.minimize(walled(1.0), [0.0], jac=True)
    assert not result.success
    assert result.fun == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"x0": [np.nan, 1]}, "x0 holds a NaN"),
        ({"x0": np.ones(2, complex)}, "real numbers"),
        ({"x0": {}}, "no numbers"),
        ({"fun": lambda x: (np.inf, x)}, "inf at x0"),
        ({"fun": lambda x: (1.0, x * np.nan)}, "gradient at x0"),
        ({"fun": lambda x: (1.0, x[:, None])}, r"shape \(4, 1\)"),
        ({"fun": lambda x: (1.0, None)}, "gradient must hold real"),
        ({"fun": lambda x: (x, x)}, "one real number"),
        ({"fun": lambda x: (1.0, {"b": 1.0}), "x0": {"a": 1.0}}, "lacks"),
        ({"fun": rosen}, r"must return \(value, gradient\)"),
        ({"jac": None}, "pass jac=True"),
        ({"jac": "cs"}, "jac must be"),
        ({"bounds": oc.Bounds(1, 0)}, "lower bound 1.0"),
        ({"bounds": [(np.nan, None)] * 4}, "lower bound nan"),
        ({"bounds": [(0, 1)] * 3}, r"4 \(min, max\) pairs"),
        ({"bounds": oc.Bounds(np.zeros(3))}, "broadcast"),
        ({"bounds": [(0, 1)] * 2, "x0": {"a": 1.0, "b": 1.0}}, "oc.Bounds"),
        ({"bounds": oc.Bounds({"a": 0}), "x0": {"a": 1.0, "b": 1.0}}, "do not fit x0"),
        ({"options": {"max_iter": 3}}, "did you mean 'maxiter'"),
        ({"options": {"maxcor": 0}}, "maxcor"),
        ({"options": {"maxcor": 3}, "method": oc.sgd(0.1)}, "no argument 'maxcor'"),
        ({"method": "BFGS"}, "method must be"),
        ({"method": oc.adam}, "method must be"),
    ],
)
def test_bad_input_is_refused(keywords, words):
    with pytest.raises((TypeError, ValueError), match=words):
        oc.minimize(**{"fun": both, "x0": START, "jac": True, **keywords})


def test_scipys_method_refuses_what_it_would_ignore():
    for keywords in ({"hess": so.rosen_hess}, {"constraints": {"type": "eq", "fun": sum}}):
        with pytest.raises(ValueError, match="L-BFGS-B"):
            so.minimize(rosen, START, method=oc.scipy_lbfgsb, **keywords)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float64, 1.001), (torch.float32, 1.2)])
def test_check_grad_names_the_wrong_leaf(dtype, factor):
    torch.manual_seed(0)
    data = torch.randn(40, 8, dtype=dtype)
    x = {"layer": {"w": torch.randn(8, 5, dtype=dtype), "b": torch.zeros(5, dtype=dtype)}}
    x["unused"] = torch.ones(2, dtype=dtype)

    def loss(p):
        return torch.tanh(data @ p["layer"]["w"] + p["layer"]["b"]).square().mean()

    def grad(p):
        loss(oc.tree.map(torch.Tensor.requires_grad_, p)).backward()
        return oc.tree.map(lambda w: torch.zeros_like(w) if w.grad is None else w.grad, p)

    def wrong(p):
        grads = grad(p)
        grads["layer"]["b"] *= factor
        return loss(p), grads

    assert oc.check_grad(loss, x, grad)
    found = oc.check_grad(wrong, x)
    assert (bool(found), found.wrong) == (False, ["layer.b"])
    assert [row.split()[0] for row in str(found).splitlines() if "WRONG" in row] == ["layer.b"]


@pytest.mark.parametrize(
    ("fun", "x"),
    [
        (both, np.ones(4)),
        (both, np.ones(4, np.float32)),
        (lambda x: (1e9 + x @ x, 2 * x), START),
        (lambda x: (np.sin(1e4 * x).sum(), 1e4 * np.cos(1e4 * x)), START),
        (lambda x: (np.log(x).sum() if x.min() > 0 else np.nan, 1 / x), [1e-6, 2.0]),
    ],
)
def test_check_grad_accepts_right_gradients_that_are_hard_to_difference(fun, x):
    assert oc.check_grad(fun, x)


def test_scipy_is_loaded_only_by_a_run():
    script = "import sys, optimcore as oc; oc.minimize, oc.Bounds; print('scipy' in sys.modules)"
    assert output_of(sys.executable, "-c", script, cwd=CHECKOUT).strip() == "False"
