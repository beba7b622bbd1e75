"""Derivatives through an update, as meta-learning takes them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore as oc

ZEROS, SOME = np.zeros((2, 2), "float32"), np.array([[3, -1], [0, 2]], "float32")


@pytest.mark.parametrize(
    "tx",
    [
        oc.clip_by_global_norm(1.0),
        oc.clip_by_block_norm(1.0),
        oc.clip_by_block_rms(1.0),
        oc.adaptive_grad_clip(1.0),
        oc.scale_by_trust_ratio(),
    ],
    ids=repr,
)
def test_a_zero_gradient_passes_unchanged(tx):
    jacobian = jax.jacrev(lambda g, p: tx.update(g, tx.init(p), p)[0], (0, 1))
    by_grads, by_params = jax.jit(jacobian)(ZEROS, ZEROS)
    np.testing.assert_array_equal(by_grads.reshape(4, 4), np.eye(4))
    np.testing.assert_array_equal(by_params, 0)


def test_a_sign_has_no_slope_at_zero():
    slopes = jax.grad(lambda g: oc.scale_by_sign().update(g, oc.EmptyState())[0].sum())
    np.testing.assert_array_equal(jax.jit(slopes)(SOME), 0)


def test_an_example_with_a_zero_gradient():
    total = jax.grad(lambda g: oc.per_example_global_norm_clip([g], 9.0)[0][0].sum())
    np.testing.assert_array_equal(jax.jit(total)(SOME * np.float32([[1], [0]])), 1)


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_gradients_parameters_and_hyperparameters(name):
    def derivatives(library):
        def loss(grads, params, rate, b1, limit):
            rule = getattr(library, name)(rate, b1, eps_root=1e-3, weight_decay=0.1)
            tx = library.chain(library.clip_by_global_norm(limit), rule)
            state = tx.init(params)
            for _ in range(2):
                updates, state = tx.update(grads * params, state, params)
                params = library.apply_updates(params, updates)
            return jnp.sum(params**2)

        return jax.jit(jax.grad(loss, range(5)))(SOME, SOME.T + 0.5, 0.1, 0.8, 2.0)

    for ours, theirs in zip(derivatives(oc), derivatives(optax), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=False)
