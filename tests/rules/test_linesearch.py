"""The line searches against optax's, which differentiates where we are given the gradient."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import optimcore as oc
from tests.rules import problem
from tests.rules.case import Call
from tests.rules.losses_to_search import Recorded, barrier, quartic, rosenbrock, rosenbrock_start
from tests.rules.test_libraries import CONVERTERS, to_numpy
from tests.rules.test_parity import arguments, field_paths

ZOOM, BACKTRACKING = "scale_by_zoom_linesearch", "scale_by_backtracking_linesearch"
SEARCHES = [Call(ZOOM, 30), Call(BACKTRACKING, 60, store_grad=True)]


def descend(tx, loss, params, steps):
    """Yield the parameters and the state after each step."""
    state, evaluate = tx.init(params), oc.value_and_grad_from_state(value_and_grad_fn=loss)
    for _ in range(steps):
        is_stored = oc.tree.get(state, "grad") is not None
        value, grad = evaluate(params, state=state) if is_stored else loss(params)
        updates, state = tx.update(
            grad, state, params, value=value, grad=grad, value_and_grad_fn=loss
        )
        params = oc.apply_updates(params, updates)
        yield params, state


def after_sgd(rate, *args, **kwargs):
    return Call("chain", Call("sgd", rate), Call(*args, **kwargs))


@pytest.mark.parametrize(
    "call",
    [
        Call("lbfgs"),
        Call("lbfgs", 0.5, 3, linesearch=None),
        Call("lbfgs", 0.5, 3, linesearch=Call(BACKTRACKING, 15, store_grad=True)),
        after_sgd(1.0, ZOOM, 20, slope_rtol=0.01, curv_rtol=0.1, approx_dec_rtol=None),
        after_sgd(1e-5, ZOOM, 9, 40.0, 1e-3, 3.0, curv_rtol=0.2),
        after_sgd(0.01, ZOOM, 3, curv_rtol=1e-3, stepsize_precision=0.2),
        after_sgd(0.01, BACKTRACKING, 2, 0.3, 0.5, 2.0, 0.7, atol=1e-3, rtol=1e-3),
    ],
    ids=str,
)
def test_matches_optax(call):
    with jax.enable_x64(True):
        peer, x = call.make(optax), jnp.asarray(rosenbrock_start(4))

        @jax.jit
        def step(x, state):
            value, grad = rosenbrock(x)
            keywords = {"value": value, "grad": grad, "value_fn": lambda x: rosenbrock(x)[0]}
            updates, state = peer.update(grad, state, x, **keywords)
            return x + updates, state

        expected = x, peer.init(x)
        for actual in descend(call.make(oc), rosenbrock, rosenbrock_start(4), 12):
            expected = step(*expected)
            assert field_paths(actual) == field_paths(expected)
            # Each step magnifies the rounding of those before it.
            for ours, theirs in zip(oc.tree.leaves(actual), oc.tree.leaves(expected), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("name", [ZOOM, BACKTRACKING, "lbfgs"])
def test_has_the_signature_of_optax(name):
    ours, theirs = (dict(arguments(getattr(library, name), False)) for library in (oc, optax))
    assert list(ours) == list(theirs)
    assert {**ours, "linesearch": None} == {**theirs, "linesearch": None}


@pytest.mark.parametrize("size", [2, 50])
def test_rosenbrock_takes_about_as_many_evaluations_as_scipy(size):
    start, loss = rosenbrock_start(size), Recorded(rosenbrock)
    reference = scipy.optimize.minimize(rosenbrock, start, jac=True, method="L-BFGS-B")
    run = descend(oc.lbfgs(), loss, start, 1000)
    assert any(rosenbrock(x)[0] <= reference.fun for x, _ in run)
    assert len(loss.values) <= 1.5 * reference.nfev


@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize(("start", "rate"), [(1.0, 1.0), (1.0, 2.0), (3.0, 1.0)])
def test_backs_off_from_nan(search, start, rate):
    x, loss = np.array([start]), Recorded(barrier)
    optimizer = oc.Optimizer(x, oc.lbfgs(rate, linesearch=search.make(oc)))
    for _ in range(40):
        optimizer.step(loss)
    np.testing.assert_allclose(x, 0.01, rtol=1e-3)
    assert np.isnan(loss.values).any() or start == rate == 1  # That one lands on the minimum.


@pytest.mark.parametrize("search", [ZOOM, BACKTRACKING])
def test_search_that_finds_only_nan_stays_and_tries_again(search, capsys):
    tx, x = getattr(oc, search)(3, verbose=True), np.ones(1)
    value, grad = barrier(x)
    keywords = {"value": value, "grad": grad, "value_and_grad_fn": barrier}
    updates, state = tx.update(-1e6 * grad, tx.init(x), x, **keywords)
    assert (updates, state.value, state.info.decrease_error) == (0, value, math.inf)
    assert "failed" in capsys.readouterr().out
    assert tx.update(-0.5 * grad, state, x, **keywords)[0] < 0


def steep(x):
    return 500 * x @ x, 1000 * x


@pytest.mark.parametrize(
    "make",
    [
        lambda x: oc.Optimizer(x, after_sgd(1.0, BACKTRACKING, 15).make(oc)),
        lambda x: oc.Optimizer(x, after_sgd(1.0, BACKTRACKING, 0, store_grad=True).make(oc)),
        lambda x: oc.Optimizer(x, after_sgd(1.0, ZOOM, 1).make(oc)),
        lambda x: oc.Optimizer(x, after_sgd(1.0, ZOOM, 1, initial_guess_strategy="one").make(oc)),
        lambda x: oc.Optimizer(x, oc.lbfgs(99.0, linesearch=oc.scale_by_zoom_linesearch(1))),
        lambda x: oc.LBFGS(x, 99.0, max_iter=1, line_search_fn="strong_wolfe"),
    ],
)
def test_search_that_finds_nothing_stays_and_starts_smaller(make):
    x = np.ones(1)
    optimizer = make(x)
    losses = [optimizer.step(steep) for _ in range(40)]
    assert losses[:2] == [500, 500]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 400


@pytest.mark.parametrize("search", [ZOOM, BACKTRACKING])
def test_uphill_directions_do_not_shorten_later_steps(search):
    tx, x = getattr(oc, search)(5), np.ones(1)
    state, keywords = tx.init(x), {"value": 500.0, "grad": 1000 * x, "value_and_grad_fn": steep}
    for _ in range(3):
        updates, state = tx.update(x, state, x, **keywords)
        assert updates == 0
    assert tx.update(-x, state, x, **keywords)[0] == -1


def test_relative_slack_is_slack_for_a_negative_loss():
    tx, x = oc.scale_by_backtracking_linesearch(5, rtol=0.5), np.ones(1)
    keywords = {"value": -99.0, "grad": 2 * x, "value_fn": lambda x: x @ x - 100}
    assert tx.update(-x, tx.init(x), x, **keywords)[0] == -1


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize(
    "search", [Call(ZOOM, 20, initial_guess_strategy="one"), Call(BACKTRACKING, 15)], ids=str
)
def test_lbfgs_crosses_negative_curvature(search, scaled):
    tx = oc.lbfgs(scale_init_precond=scaled, linesearch=search.make(oc))
    run = descend(tx, lambda x: (np.sum(x**4 / 4 - x**2 / 2), x**3 - x), np.array([0.1]), 20)
    np.testing.assert_allclose(list(run)[-1][0], 1)


def test_lbfgs_never_points_uphill():
    tx, rng = oc.scale_by_lbfgs(3), np.random.default_rng(0)
    state = tx.init(np.zeros(4))
    for point, grad in rng.normal(size=(30, 2, 4)):
        direction, state = tx.update(grad, state, point)
        assert direction @ grad > 0


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_any_library_and_complex_parameters(search, dtype, library):
    start = oc.tree.map(CONVERTERS[library], problem.parameters(dtype, {"a": (3,), "b": ()}))
    tx = oc.lbfgs(memory_size=2, linesearch=search.make(oc))
    *_, (params, state) = descend(tx, quartic, start, 15)
    assert problem.layout((params, state)) == problem.layout((start, tx.init(start)))
    for leaf in oc.tree.leaves(to_numpy(params)):
        np.testing.assert_allclose(leaf, 0.5, atol=1e-3)


def test_loss_gets_the_keywords_that_it_names():
    def loss(x, target):
        return np.sum((x - target) ** 2)

    tx, x = oc.scale_by_backtracking_linesearch(5, decrease_factor=0.5), np.zeros(1)
    keywords = {"value": 9.0, "grad": x - 6, "value_fn": loss, "target": 3.0, "other": 1}
    assert tx.update(x + 6, tx.init(x), x, **keywords)[0] == 3


@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize("missing", ["value", "grad", "value_and_grad_fn"])
def test_missing_keyword_is_named(search, missing):
    tx, x = search.make(oc), np.ones(1)
    keywords = {"value": 1.0, "grad": x, "value_and_grad_fn": barrier, "value_fn": np.sum}
    del keywords[missing]
    with pytest.raises(TypeError, match=f"needs the keyword {missing},"):
        tx.update(-x, tx.init(x), x, **keywords)


def test_value_and_grad_from_state_says_what_it_lacks():
    with pytest.raises(TypeError, match="needs the keyword value_and_grad_fn"):
        oc.value_and_grad_from_state()
    with pytest.raises(TypeError, match="needs the keyword value_and_grad_fn"):
        oc.value_and_grad_from_state(np.sum)(np.ones(1), state=())
    evaluate, x = oc.value_and_grad_from_state(value_and_grad_fn=barrier), np.ones(1)
    with pytest.raises(ValueError, match="store_grad=True"):
        evaluate(x, state=oc.scale_by_backtracking_linesearch(3).init(x))
