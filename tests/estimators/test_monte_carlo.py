"""The estimators have the known means, and what should lower their variance does."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import optimcore as oc
from optimcore.monte_carlo import (
    control_delta_method,
    control_variates_jacobians,
    measure_valued_jacobians,
    moving_avg_baseline,
    pathwise_jacobians,
    score_function_jacobians,
)
from tests.estimators.expectations import assert_mean_is, variance
from tests.rules.problem import assert_close, layout
from tests.rules.test_libraries import CONVERTERS, to_numpy

LOC, SCALE = np.array([0.4, -0.3]), np.array([0.6, 1.2])
PARAMS = LOC, np.log(SCALE)
NORMAL = PARAMS, oc.multi_normal


def growth(x):
    xp = oc.array_namespace(x)
    return xp.exp(xp.sum(x) / 2)


def growth_grad(x):
    return growth(x) / 2 * oc.tree.ones_like(x)


def growth_hvp(x, vector):
    return growth_grad(x) * oc.array_namespace(x).sum(vector) / 2


# The mean of a log-normal variable, and its gradient.
MEAN = np.exp(LOC.sum() / 2 + SCALE @ SCALE / 8)
GRADIENT = np.full(2, MEAN / 2), MEAN * SCALE**2 / 4
DERIVATIVES = {"grad_fn": growth_grad, "hvp_fn": growth_hvp}


def controlled(control_variate, estimator, **options):
    def estimate(function, *args):
        keywords = DERIVATIVES | options
        return control_variates_jacobians(function, control_variate, estimator, *args, **keywords)[
            0
        ]

    return estimate


ESTIMATORS = {
    "score": score_function_jacobians,
    "pathwise": partial(pathwise_jacobians, grad_fn=growth_grad),
    "coupled": measure_valued_jacobians,
    "uncoupled": partial(measure_valued_jacobians, coupling=False),
    "score, average": controlled(moving_avg_baseline, score_function_jacobians),
    "score, delta": controlled(control_delta_method, score_function_jacobians),
    "pathwise, delta": controlled(control_delta_method, pathwise_jacobians),
    "pathwise, fitted delta": controlled(
        control_delta_method, pathwise_jacobians, estimate_cv_coeffs=True
    ),
    "coupled, delta": controlled(control_delta_method, measure_valued_jacobians),
}


@pytest.fixture(scope="module")
def estimates():
    counts = {"score": 20_000, "score, average": 15_000, "uncoupled": 3000, "coupled, delta": 1000}
    return {name: f(growth, *NORMAL, 0, counts.get(name, 2000)) for name, f in ESTIMATORS.items()}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_mean_is_the_gradient(estimates, name):
    for jacobian, expected in zip(estimates[name], GRADIENT, strict=True):
        assert_mean_is(jacobian, expected)


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ("score, average", "score"),
        ("score, delta", "score, average"),
        ("pathwise, delta", "pathwise"),
        ("pathwise, fitted delta", "pathwise"),
        ("coupled, delta", "coupled"),
    ],
)
def test_control_variates_lower_the_variance(estimates, better, worse):
    for low, high in zip(estimates[better], estimates[worse], strict=True):
        assert variance(low) < 0.75 * variance(high)


def test_coupling_lowers_the_variance():
    coupled, uncoupled = (
        measure_valued_jacobians(lambda x: np.sum((x - LOC) ** 2), *NORMAL, 0, 500, coupling)
        for coupling in (True, False)
    )
    # About the mean this function is even, so the coupled values cancel.
    assert variance(coupled[0]) < 1e-20 < variance(uncoupled[0])
    assert variance(coupled[1]) < 0.75 * variance(uncoupled[1])


def test_each_row_is_the_derivative_that_jax_finds(jax_in_float64):
    params = np.array([[0.4], [-0.3]]), np.array([-0.5, 0.1, 0.2])
    samples = oc.multi_normal(*params).sample((4,), 7)
    noise = (samples - params[0]) / np.exp(params[1])

    def surrogates(params):
        peer = optax.multi_normal(*params)
        moved = params[0] + jax.numpy.exp(params[1]) * noise
        return jax.vmap(growth)(samples) * peer.log_prob(samples), jax.vmap(growth)(moved)

    def ours(params):
        return [ESTIMATORS[name](growth, params, oc.multi_normal, 7, 4) for name in names]

    names = "score", "pathwise"
    expected = jax.jit(jax.jacfwd(surrogates))(params)
    assert_close(ours(params), expected, "float64")
    assert_close(jax.jit(ours)(params), expected, "float64")


@pytest.mark.parametrize(
    "estimator",
    [
        score_function_jacobians,
        pathwise_jacobians,
        measure_valued_jacobians,
        lambda *args: pathwise_jacobians(*args, grad_fn=lambda x: 2 * x.sum() + 0 * x),
    ],
)
def test_the_delta_method_is_exact_for_a_quadratic(estimator):
    derivatives = {
        "grad_fn": lambda x: np.full(2, 2 * x.sum()),
        "hvp_fn": lambda x, vector: np.full(2, 2 * vector.sum()),
    }
    estimate = controlled(control_delta_method, estimator, **derivatives)
    expected = np.full((3, 2), 2 * LOC.sum()), np.tile(2 * SCALE**2, (3, 1))
    assert_close(estimate(lambda x: x.sum() ** 2, *NORMAL, 0, 3), expected, "float64")


def test_the_expansion_has_its_expected_value():
    value, expected_value, _ = control_delta_method(growth, **DERIVATIVES)
    samples = oc.multi_normal(*PARAMS).sample((2000,), 0)
    assert_mean_is([value(PARAMS, x, None) for x in samples], expected_value(PARAMS, None))


def tenfold_sum(function):
    def value(params, sample, state):
        return 10 * sample.sum()

    def expected_value(params, state):
        return 10 * params[0].sum()

    expected_value.grad = lambda params, state: (np.full(2, 10.0), np.zeros(2))
    return value, expected_value, lambda params, samples, state: state


def test_a_fitted_coefficient_undoes_a_wrong_scale():
    fitted = controlled(tenfold_sum, score_function_jacobians, estimate_cv_coeffs=True)
    plain = score_function_jacobians(np.sum, *NORMAL, 0, 100)
    for low, high in zip(fitted(np.sum, *NORMAL, 0, 100), plain, strict=True):
        assert variance(low) < 1e-6 * variance(high)


def mean_of_the_last_samples(function):
    def value(params, sample, state):
        return state

    def expected_value(params, state):
        return state

    expected_value.grad = lambda params, state: oc.tree.zeros_like(params)
    return value, expected_value, lambda params, samples, state: np.mean([*map(function, samples)])


@pytest.mark.parametrize("count", [1, 2, 10])
@pytest.mark.parametrize("control_variate", [moving_avg_baseline, mean_of_the_last_samples])
def test_a_state_that_is_fitted_to_samples_leaves_no_bias(control_variate, count):
    estimate = controlled(control_variate, score_function_jacobians)
    normal = (np.zeros(1), np.zeros(1)), oc.multi_normal
    means = [estimate(np.sum, *normal, key, count)[0].mean() for key in range(600)]
    assert_mean_is(means, 1.0)


def averages(steps, **options):
    update = moving_avg_baseline(np.sum, **options)[2]
    state, history = None, []
    for step in range(steps):
        state = update(PARAMS, np.array([[1.0, step], [2.0, 1.0]]), state)
        history.append(state[0])
    assert state[1] == steps
    return history


@pytest.mark.parametrize(
    ("options", "recorded_from_optax"),
    [
        ({}, [2.0, 2.4914529914529915, 2.918464251797585]),
        ({"zero_debias": False}, [1.8, 2.3727272727272726, 2.8431818181818183]),
        ({"decay": 0.2}, [2.0, 2.4914529914529915, 2.921663909567136]),
        (
            {"zero_debias": False, "use_decay_early_training_heuristic": False},
            [0.020000000000000018, 0.04480000000000004, 0.07435200000000006],
        ),
    ],
)
def test_the_moving_average_is_that_of_optax_0_2_4(options, recorded_from_optax):
    assert_close(averages(3, **options), recorded_from_optax, "float64")


def test_a_debiased_average_at_a_fixed_decay_is_a_weighted_mean():
    last = averages(30, use_decay_early_training_heuristic=False)[-1]
    steps = np.arange(30)
    assert_close(last, np.average(2 + steps / 2, weights=0.99**-steps), "float64")


class Coins:
    def __init__(self, chances):
        self.chances = chances

    def sample(self, shape, key):
        return np.random.default_rng(key).random((*shape, *self.chances.shape)) < self.chances

    def log_prob_grads(self, samples):
        return [np.where(samples, 1 / self.chances, -1 / (1 - self.chances))]


@pytest.mark.parametrize("name", ["score", "score, average"])
def test_a_discrete_distribution_of_the_users(name):
    (jacobian,) = ESTIMATORS[name](np.all, [np.array([0.3, 0.8])], Coins, 0, 2000)
    assert_mean_is(jacobian, [0.8, 0.3])


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_libraries_agree_in_float32(name, library):
    def converted(tree):
        return oc.tree.map(lambda x: CONVERTERS[library](x.astype(np.float32)), tree)

    params = converted(PARAMS)
    ours = ESTIMATORS[name](growth, params, oc.multi_normal, 1, 3)
    expected = ESTIMATORS[name](growth, *NORMAL, 1, 3)
    assert layout(ours) == layout(converted(expected))
    assert_close(to_numpy((ours, params)), (expected, PARAMS), "float32")


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=2, min_side=0, max_side=2))
def test_a_broadcast_parameter_gets_the_sum(shapes):
    params = [np.full(shape, -0.5) for shape in shapes.input_shapes]
    full = [np.full(shapes.result_shape, -0.5) for _ in params]
    for estimator in (f for name, f in ESTIMATORS.items() if "fitted" not in name):
        ours, whole = (estimator(growth, p, oc.multi_normal, 0, 2) for p in (params, full))
        assert [j.shape for j in ours] == [(2, *p.shape) for p in params]
        assert_close([j.sum() for j in ours], [j.sum() for j in whole], "float64")


def score(function=growth, params=PARAMS, builder=oc.multi_normal, rng=0, count=2):
    return score_function_jacobians(function, params, builder, rng, count)


def on_coins(estimator):
    return estimator(np.all, [SCALE / 2], Coins, 0, 2)


def on_normal(*parts, **options):
    return control_variates_jacobians(growth, *parts, *NORMAL, 0, 2, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pathwise_jacobians(growth, *NORMAL, 0, 2), TypeError, r"grad_fn=f, where f\(x\)"),
        (lambda: control_delta_method(growth, hvp_fn=abs), TypeError, "keyword grad_fn"),
        (lambda: control_delta_method(growth, grad_fn=abs), TypeError, r"hvp_fn.*\(x, vector\)"),
        (lambda: pathwise_jacobians(None, *NORMAL, 0, 2, grad_fn=sum), ValueError, r"\(2,\), not"),
        (lambda: score(function=abs), ValueError, "function must be one number"),
        (lambda: score(params=LOC), TypeError, "tuple or list of arrays"),
        (lambda: score(rng=1.5), TypeError, "rng must be an integer"),
        (lambda: score(count=0), ValueError, "num_samples"),
        (lambda: score(builder=np.add), TypeError, r"sample\(shape, key\)"),
        (lambda: score(builder=lambda m, s: oc.multi_normal(m, 2 * s)), ValueError, "unchanged"),
        (lambda: score(builder=lambda s, m: oc.multi_normal(m, s)), ValueError, "in order"),
        (lambda: on_coins(measure_valued_jacobians), ValueError, "needs multi_normal"),
        (lambda: on_coins(ESTIMATORS["score, delta"]), ValueError, "params of multi_normal"),
        (
            lambda: on_coins(partial(pathwise_jacobians, grad_fn=abs)),
            TypeError,
            r"Coins needs a method pathwise_grads\(samples, cotangents\)",
        ),
        (lambda: on_normal(lambda f: f, score), TypeError, "three functions"),
        (lambda: on_normal(lambda f: (f, f, f), score), TypeError, r"expected_value\.grad = f"),
        (lambda: on_normal(tenfold_sum, ESTIMATORS["pathwise"]), TypeError, r"set value\.grad"),
        (
            lambda: on_normal(moving_avg_baseline, score, control_variate_state=0.0),
            TypeError,
            r"\(average, count\)",
        ),
        (lambda: moving_avg_baseline(growth, 1.0), ValueError, "decay"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
