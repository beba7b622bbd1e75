"""Random trees have the right distributions, and depend on nothing but a key and a count."""

import functools
import pickle

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.extend.random import threefry_2x32
from scipy import stats

import optimcore as oc
from optimcore.arrays.memory import place_of
from optimcore.arrays.randomness import draw_like
from optimcore.arrays.threefry import threefry
from tests.engine.integers import fused_on

MANY = np.zeros(20_000)


def words(*values):
    return np.array(values, np.uint32).view(np.int32)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_vectors_of_random123(key, counter, expected):
    bits = threefry(words(*key).tolist(), words(*counter)[:, None])
    np.testing.assert_array_equal(np.concatenate(bits), words(*expected))


def test_threefry_gives_jaxs_bits_on_every_library():
    unsigned = np.random.default_rng(0).integers(2**32, size=204, dtype=np.uint32)
    expected = np.asarray(threefry_2x32(unsigned[:2], unsigned[2:])).view(np.int32).reshape(2, -1)
    key, counter = words(*unsigned[:2]).tolist(), words(*unsigned[2:]).reshape(2, -1)
    for convert in (np.asarray, torch.tensor, array_api_strict.asarray, jnp.asarray):
        bits = threefry(key, [convert(half) for half in counter])
        np.testing.assert_array_equal([np.asarray(half) for half in bits], expected)
    np.testing.assert_array_equal(fused_on(lambda *xy: threefry(key, xy), *counter), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("sampler", "name"), [("normal", "norm"), ("uniform", "uniform")])
def test_distributions(sampler, name, dtype):
    drawn = oc.tree.random_like(0, np.zeros(400_000, dtype), sampler).astype(float)
    assert stats.kstest(drawn, name).pvalue > 1e-3
    for order in range(1, 7):
        moment, twice = (getattr(stats, name).moment(n) for n in (order, 2 * order))
        assert abs(np.mean(drawn**order) - moment) < 4 * np.sqrt((twice - moment**2) / drawn.size)
    for lag in (1, 2, 16, 2**15):
        assert abs(np.corrcoef(drawn[lag:], drawn[:-lag])[0, 1]) < 0.007


def test_rademacher_signs_are_even():
    signs = oc.tree.random_like(0, MANY, "rademacher")
    assert set(signs) == {-1, 1}
    assert abs(signs.mean()) < 0.03


def test_complex_parts_share_the_variance():
    z = oc.tree.random_like(0, MANY, dtype="complex64")
    assert z.dtype == np.complex64
    np.testing.assert_allclose(np.cov(z.real, z.imag), np.eye(2) / 2, atol=0.03)


def test_keys_counts_and_leaves_are_independent():
    secrets = [np.array([0, 0, 0, last], np.uint32) for last in (0, 1)]
    streams = [(key, count) for key in (0, 1, 2**33, *secrets) for count in (0, 1, 2**32)]
    draws = np.concatenate([draw_like([MANY, MANY], *stream) for stream in streams])
    for values in (draws, draws**2):
        np.testing.assert_allclose(np.corrcoef(values), np.eye(len(draws)), atol=0.035)


def test_a_large_draw_starts_as_a_small_one():
    for convert in (np.asarray, torch.tensor):
        large = oc.tree.random_like(1, convert(np.zeros((7, 10_000))), "uniform")
        small = oc.tree.random_like(1, MANY, "uniform")
        np.testing.assert_array_equal(np.ravel(large)[: small.size], small)


@pytest.mark.parametrize("make", [int, jax.random.PRNGKey, jax.random.key])
def test_jaxs_keys_name_the_streams_of_their_seeds(make):
    like = np.zeros(9, np.float32)
    expected = oc.tree.random_like(7, like, "uniform", count=2)

    def draw(key, like, count):
        return oc.tree.random_like(key, like, "uniform", count=count)

    np.testing.assert_array_equal(draw(make(7), like, 2), expected)
    np.testing.assert_array_equal(jax.jit(draw)(make(7), like, 2), expected)
    params, reference = [like.copy()], [like.copy()]
    optimizer = oc.Optimizer(params, oc.noisy_sgd(1.0, key=make(7)), fused=True)
    optimizer.step([like])
    copied = pickle.loads(pickle.dumps(optimizer))
    copied.load_state_dict(optimizer.state_dict())
    oc.Optimizer(reference, oc.noisy_sgd(1.0, key=7), fused=True).step([like])
    np.testing.assert_array_equal(params, reference)


@pytest.mark.parametrize("key", [5, jax.random.key(5)], ids=["integer", "JAX's"])
def test_a_key_is_no_injected_hyperparameter(key):
    rule, grads = oc.inject_hyperparams(oc.noisy_sgd)(0.1, key=key), np.zeros(3)
    state, plain = rule.init(grads), oc.noisy_sgd(0.1, key=5)
    assert "key" not in state.hyperparams
    expected, _ = plain.update(grads, plain.init(grads))
    np.testing.assert_array_equal(rule.update(grads, state)[0], expected)


def test_a_secret_key_and_random_signs_work_under_jit():
    private = oc.contrib.dpsgd(0.1, 1.0, 1.0)
    grads, state = jnp.ones((2, 9)), private.init(jnp.ones(9))
    jitted = jax.jit(private.update)(grads, state)[0]
    np.testing.assert_allclose(jitted, private.update(np.ones((2, 9)), state)[0], atol=1e-6)
    estimator = oc.contrib.hutchinson_estimator_diag_hessian(3)
    update = functools.partial(estimator.update, hvp_fn=lambda params, z: z[::-1])
    arguments = grads[0], estimator.init(grads[0]), grads[0]
    np.testing.assert_array_equal(jax.jit(update)(*arguments)[0], update(*arguments)[0])


@pytest.mark.parametrize("start", [0, 2**32 - 1, np.array(2**31 - 2)])
def test_fused_bits_are_the_eager_ones_in_any_layout(start):
    def update(grads, count, params=None):
        return oc.tree.random_like(2**53 - 1, grads, "uniform", count=count), count + 1

    def run(fused, order):
        params = [np.zeros(shape, np.float32, order) for shape in [(300, 301), (3, 1), (0, 2), ()]]
        rule = oc.GradientTransformation(lambda params: start, update)
        optimizer = oc.Optimizer(params, rule, fused=fused)
        for _ in range(3):
            optimizer.step(oc.tree.zeros_like(params))
        assert not (fused and optimizer.step_info().library_calls)
        return params

    np.testing.assert_equal(run(True, "F"), run(False, "C"))


@pytest.mark.parametrize("form", ["per_leaf", "another dtype", "zeros"])
def test_many_equal_tensors_have_their_own_noise_and_share_a_kernel(form):
    def update(grads, count, params=None):
        like = oc.tree.zeros_like(grads) if form == "zeros" else grads
        dtype = "float32" if form == "another dtype" else None
        return oc.tree.random_like(0, like, "uniform", dtype, count=count), count + 1

    def run(fused):
        rule = oc.GradientTransformation(lambda params: 0, update)
        params = [np.zeros(3) for _ in range(64)]
        optimizer = oc.Optimizer(
            params, oc.per_leaf(rule) if form == "per_leaf" else rule, fused=fused
        )
        optimizer.step(oc.tree.zeros_like(params))
        return params

    drawn = run(True)
    assert len(np.unique(drawn)) == 64 * 3
    np.testing.assert_array_equal(drawn, run(False))


def test_fused_langevin_sampling_has_the_variance_of_its_target():
    def update(grads, count, params=None):
        noise = oc.tree.random_like(0, grads, count=count)
        return oc.tree.map(lambda g, z: -0.005 * g + 0.1 * z, grads, noise), count + 1

    chains = [np.zeros(10_000, np.float32) for _ in range(3)]
    groups = [{"params": chains[:2]}, {"params": chains[2:]}]
    optimizer = oc.Optimizer(groups, oc.GradientTransformation(lambda params: 0, update))
    for _ in range(1000):
        optimizer.step(oc.tree.map(np.copy, [chains[:2], chains[2:]]))
    info = optimizer.step_info()
    assert (info.fused, info.traces, dict(info.library_calls)) == (True, 1, {})
    np.testing.assert_allclose(np.cov(chains), np.eye(3), atol=0.05)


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
    later = oc.tree.random_like(5, like, lambda key, *form: np.array(key), count=1)
    assert len({*keys.values(), *map(int, later.values())}) == 4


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


@pytest.mark.parametrize("key", [-1, 2**53, 0.5, True, None, "0", np.zeros(3, np.uint32)], ids=repr)
def test_bad_keys_are_refused(key):
    with pytest.raises((TypeError, ValueError), match="rng_key must be an integer"):
        oc.tree.random_like(key, MANY)


def test_an_unknown_sampler_is_refused():
    with pytest.raises(ValueError, match="sampler must be one of normal"):
        oc.tree.random_like(0, MANY, "gaussian")


@pytest.mark.parametrize("count", [0.5, True, None, np.zeros(2, int)], ids=repr)
def test_bad_counts_are_refused(count):
    with pytest.raises(TypeError, match="count must be an integer"):
        oc.tree.random_like(0, MANY, count=count)


def test_a_traced_key_cannot_be_split():
    with pytest.raises(TypeError, match=r"cannot be drawn under jax\.jit"):
        jax.jit(lambda key: oc.tree.split_key_like(key, MANY))(1)


def test_multi_normal_samples():
    loc = np.array([1.0, -2.0], np.float32)
    samples = oc.multi_normal(loc, np.log(0.5).item()).sample((20_000,), 0)
    assert (samples.shape, samples.dtype) == ((20_000, 2), np.float32)
    np.testing.assert_allclose(samples.mean(0), loc, atol=0.02)
    np.testing.assert_allclose(np.cov(samples.T), np.eye(2) / 4, atol=0.02)


@pytest.mark.parametrize("make", [jax.random.PRNGKey, jax.random.key])
def test_a_jax_key_among_the_hyperparameters_fuses(make):
    results = []
    for fused in (None, False):
        hyperparams = {"learning_rate": 0.1, "key": make(5)}
        opt = oc.Optimizer(w := np.zeros(9), oc.noisy_sgd, hyperparams, fused=fused)
        opt.step(np.ones(9))
        results.append(w)
        assert opt.step_info().fused == (fused is None)
    np.testing.assert_allclose(*results, rtol=1e-12)
