"""Random trees have the right distributions, and depend on nothing but a key and a count."""

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import stats

import optimcore as oc
from optimcore.arrays.memory import place_of
from optimcore.arrays.randomness import draw_like

MANY = np.zeros(20_000)


@pytest.mark.parametrize(("sampler", "name"), [("normal", "norm"), ("uniform", "uniform")])
def test_distributions(sampler, name):
    assert stats.kstest(oc.tree.random_like(0, MANY, sampler), name).pvalue > 1e-3


def test_rademacher_signs_are_even():
    signs = oc.tree.random_like(0, MANY, "rademacher")
    assert set(signs) == {-1, 1}
    assert abs(signs.mean()) < 0.03


def test_complex_parts_share_the_variance():
    z = oc.tree.random_like(0, MANY, dtype="complex64")
    assert z.dtype == np.complex64
    np.testing.assert_allclose(np.cov(z.real, z.imag), np.eye(2) / 2, atol=0.03)


def test_keys_counts_and_leaves_are_independent():
    draws = [x for key in (0, 1) for count in (0, 1) for x in draw_like([MANY, MANY], key, count)]
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(8), atol=0.03)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        jnp.asarray,
        torch.tensor,
        lambda x: array_api_strict.asarray(x, device=array_api_strict.Device("device1")),
    ],
    ids=["numpy", "jax", "torch", "strict"],
)
def test_every_library_gets_the_same_draws(convert, shape):
    like = convert(np.zeros(shape, np.float32))
    drawn = oc.tree.random_like(3, like)
    assert (place_of(drawn), drawn.dtype, drawn.shape) == (place_of(like), like.dtype, shape)
    assert oc.tree.allclose(
        drawn, convert(oc.tree.random_like(3, np.zeros(shape), dtype="float32"))
    )


def test_a_sampler_gets_each_leafs_own_key():
    like = {"a": np.zeros(2), "b": np.zeros(())}
    keys = oc.tree.split_key_like(5, like)
    assert len({5, *keys.values()}) == 3
    drawn = oc.tree.random_like(5, like, lambda key, shape, dtype: np.full(shape, key, dtype))
    assert oc.tree.allclose(drawn, keys, rtol=0)


def test_a_fused_step_draws_anew():
    def update(grads, state, params=None):
        key, count = state
        noise = oc.tree.add(draw_like(grads, key, count), oc.tree.random_like(key, grads))
        return noise, (oc.tree.split_key_like(key, 0), count + 1)

    def run(fused):
        params = [np.zeros(3), np.zeros(()), np.zeros(2, np.complex128)]
        rule = oc.GradientTransformation(lambda params: (7, 0), update)
        optimizer = oc.Optimizer(params, rule, fused=fused)
        for _ in range(4):
            optimizer.step(oc.tree.zeros_like(params))
        return params

    assert oc.tree.allclose(run(True), run(False), rtol=1e-12, atol=0)


@pytest.mark.parametrize("key", [-1, 2**53, 0.5, True, None, "0", np.zeros(2, np.uint32)], ids=repr)
def test_bad_keys_are_refused(key):
    with pytest.raises((TypeError, ValueError), match="rng_key must be an integer"):
        oc.tree.random_like(key, MANY)


def test_an_unknown_sampler_is_refused():
    with pytest.raises(ValueError, match="sampler must be one of normal"):
        oc.tree.random_like(0, MANY, "gaussian")


def test_a_traced_count_is_refused():
    with pytest.raises(TypeError, match=r"cannot be drawn under jax\.jit"):
        jax.jit(lambda count: draw_like(MANY, 0, count))(1)


def test_multi_normal_samples():
    loc = np.array([1.0, -2.0], np.float32)
    samples = oc.multi_normal(loc, np.log(0.5).item()).sample((20_000,), 0)
    assert (samples.shape, samples.dtype) == ((20_000, 2), np.float32)
    np.testing.assert_allclose(samples.mean(0), loc, atol=0.02)
    np.testing.assert_allclose(np.cov(samples.T), np.eye(2) / 4, atol=0.02)
