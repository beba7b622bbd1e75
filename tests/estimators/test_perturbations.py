"""Perturbed functions have the known means, and optax's numbers on the same noise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from scipy import special, stats

import optimcore as oc
from optimcore.perturbations import Gumbel, Normal, make_perturbed_fun
from tests.estimators.expectations import assert_mean_is, variance
from tests.rules.problem import assert_close, layout
from tests.rules.test_libraries import CONVERTERS, to_numpy

X = np.array([0.3, -0.2, 0.1])
TREE = {"b": X, "a": np.array([[0.5, -1.0]])}
COTANGENT = {"steps": np.array([1.0, -2.0, 0.5]), "total": np.array(0.7)}


def over_keys(function, *args, keys=50):
    return np.array([function(key, *args) for key in range(keys)])


def on_trees(x):
    xp = oc.array_namespace(x)
    return {"steps": xp.floor(4 * x["b"]), "total": xp.sum(xp.sin(x["a"])) * x["b"][0]}


class Logistic:
    def sample(self, key, shape, dtype):
        return np.random.default_rng(key).logistic(size=shape)


class LogisticWithScore(Logistic):
    def grad_log_prob(self, inputs):
        return -np.tanh(inputs / 2)


@pytest.mark.parametrize(("noise", "peer"), [(Normal(), stats.norm), (Gumbel(), stats.gumbel_r)])
def test_noise_has_its_distribution(noise, peer):
    assert stats.kstest(noise.sample(0, (5000,)), peer.cdf).pvalue > 1e-3
    assert layout(noise.sample(0, (2, 3), torch.float32)) == "float32(2, 3)"
    assert layout(noise.sample(0)) == "float64()"


def test_gumbel_noise_makes_an_argmax_a_softmax():
    perturbed = make_perturbed_fun(lambda x: np.arange(3) == np.argmax(x), 60, 0.5)
    softmax, cotangent = special.softmax(X / 0.5), COTANGENT["steps"]
    assert_mean_is(over_keys(perturbed, X), softmax)
    expected = softmax * (cotangent - softmax @ cotangent) / 0.5
    assert_mean_is(over_keys(perturbed.grad, X, cotangent), expected)
    jacobian = (np.diag(softmax) - np.outer(softmax, softmax)) / 0.5
    assert_mean_is(over_keys(perturbed.grad, X), jacobian)


def test_without_a_cotangent_trees_get_the_jacobian_that_jax_gives():
    perturbed = make_perturbed_fun(on_trees, 3, noise=Normal())
    with jax.enable_x64(True):
        expected = jax.jit(jax.jacobian(lambda x: perturbed(0, x)))(TREE)
    jacobian = perturbed.grad(0, TREE)
    assert layout(jacobian) == layout(expected)
    assert_close(jacobian, expected, "float64")


@pytest.mark.parametrize("use_baseline", [True, False])
@pytest.mark.parametrize(
    ("noise", "peer"), [(Normal(), stats.norm), (LogisticWithScore(), stats.logistic)]
)
def test_a_step_becomes_the_distribution_function(noise, peer, use_baseline):
    perturbed = make_perturbed_fun(lambda x: int(x > 0), 40, 0.5, noise, use_baseline)
    assert_mean_is(over_keys(perturbed, 0.2), peer.cdf(0.2, scale=0.5))
    assert_mean_is(over_keys(perturbed.grad, 0.2), peer.pdf(0.2, scale=0.5))


def test_the_baseline_removes_the_variance_of_an_offset():
    def spread(use_baseline):
        perturbed = make_perturbed_fun(lambda x: 10 + x.sum(), 1, 0.1, Normal(), use_baseline)
        return variance(over_keys(perturbed.grad, X, keys=200))

    # In theory 12 against 31,224.
    assert spread(True) < spread(False) / 1000


@pytest.mark.parametrize("use_baseline", [True, False])
@pytest.mark.parametrize("name", ["Normal", "Gumbel"])
def test_optax_agrees_on_the_same_noise(name, use_baseline, jax_in_float64):
    key, count, their_noise = jax.random.key(0), 4, getattr(optax.perturbations, name)()
    theirs = optax.perturbations.make_perturbed_fun(on_trees, count, 0.3, their_noise, use_baseline)

    @jax.jit
    def run_optax():
        value, pull_back = jax.vjp(lambda x: theirs(key, x), TREE)
        draw = jax.vmap(lambda k: optax.tree.random_like(k, TREE, their_noise.sample))
        return value, pull_back(COTANGENT)[0], draw(jax.random.split(key, count))

    value, grad, drawn = to_numpy(run_optax())
    by_key, unused = {}, {leaf.shape[1:]: list(leaf) for leaf in drawn.values()}

    class Replayed(getattr(oc.perturbations, name)):
        def sample(self, key, shape, dtype):
            if key not in by_key:
                by_key[key] = unused[shape].pop()
            return by_key[key]

    ours = make_perturbed_fun(on_trees, count, 0.3, Replayed(), use_baseline)
    assert_close((ours(0, TREE), ours.grad(0, TREE, COTANGENT)), (value, grad), "float64")

    @jax.jit
    def differentiated(x):
        value, pull_back = jax.vjp(lambda x: ours(0, x), x)
        return value, pull_back(COTANGENT)[0]

    assert_close(differentiated(TREE), (value, grad), "float64")


def test_backward_gives_the_same_estimate():
    perturbed = make_perturbed_fun(lambda x: (x > 0).sum(), 20, 0.5)
    x = torch.tensor(X, requires_grad=True)
    perturbed(3, x).backward()
    assert_close(x.grad.numpy(), perturbed.grad(3, X), "float64")


def test_the_gradient_for_a_traced_sigma(jax_in_float64):
    def smoothed(sigma):
        return make_perturbed_fun(lambda x: 1.0, 1, sigma, Normal(), False)(0, jnp.asarray(X))

    z = make_perturbed_fun(lambda x: x, 1, 1.0, Normal())(0, np.zeros(3))
    expected = jax.grad(lambda s: jax.scipy.stats.norm.logpdf(0.5 * z, 0, s).sum())
    assert_close(jax.jit(jax.grad(smoothed))(0.5), jax.jit(expected)(0.5), "float64")


@pytest.mark.parametrize("library", CONVERTERS)
def test_libraries_agree_in_float32(library):
    def converted(tree):
        return oc.tree.map(lambda x: CONVERTERS[library](np.asarray(x, np.float32)), tree)

    perturbed = make_perturbed_fun(on_trees, 5, 0.5)
    x = converted(TREE)
    ours = perturbed(1, x), perturbed.grad(1, x, converted(COTANGENT))
    expected = perturbed(1, TREE), perturbed.grad(1, TREE, COTANGENT)
    assert layout(ours) == layout(converted(expected))
    assert_close(to_numpy((ours, x)), (expected, TREE), "float32")


def test_a_refilled_buffer_is_copied():
    buffer = np.empty(3)
    reusing = make_perturbed_fun(lambda x: np.sin(x, out=buffer), 4)
    fresh = make_perturbed_fun(np.sin, 4)
    np.testing.assert_array_equal(reusing(0, X), fresh(0, X))
    np.testing.assert_array_equal(reusing.grad(0, X, X), fresh.grad(0, X, X))


def test_float16_is_summed_in_float32():
    perturbed = make_perturbed_fun(lambda x: x + np.float16(60_000), 4)
    x = np.zeros(2, np.float16)
    np.testing.assert_array_equal(perturbed(0, x), np.float32([60_000, 60_000]), strict=True)
    assert perturbed.grad(0, x, x).dtype == np.float16


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: make_perturbed_fun(X), TypeError, "fun must be a function"),
        (lambda: make_perturbed_fun(abs, 0), ValueError, "num_samples"),
        (lambda: make_perturbed_fun(abs, sigma=0), ValueError, "sigma"),
        (lambda: make_perturbed_fun(abs, noise=Normal), TypeError, r"such as Gumbel\(\)"),
        (lambda: make_perturbed_fun(abs)(0.5, X), TypeError, "key must be an int"),
        (lambda: make_perturbed_fun(abs)(0, np.arange(2)), TypeError, "x must be.*floats, not int"),
        (lambda: make_perturbed_fun(lambda x: None)(0, X), TypeError, "fun must return"),
        (lambda: make_perturbed_fun(str)(0, X), TypeError, "result of fun.*not a str"),
        (lambda: make_perturbed_fun(lambda x: x[x > 0.3])(0, X), ValueError, "like the others"),
        (lambda: make_perturbed_fun(abs).grad(0, X, X[:, None]), ValueError, r"cotangent.*\(3,\)"),
        (
            lambda: make_perturbed_fun(sum, noise=Logistic()).grad(0, X),
            TypeError,
            r"Logistic lacks; add a method grad_log_prob\(inputs\)",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
