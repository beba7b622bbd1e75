"""Fit a sine with JAX, whose arrays are immutable, in the functional form: pip install jax."""

import jax
import jax.numpy as jnp
import numpy as np

import optimcore as oc

rng = np.random.default_rng(0)
x = jnp.linspace(-3, 3, 64).reshape(-1, 1)
params = [jnp.asarray(rng.normal(size=shape)) for shape in [(1, 16), (16,), (16, 1)]]
rule = oc.adam(0.05)


def loss(params):
    w1, b1, w2 = params
    return jnp.mean((jnp.tanh(x @ w1 + b1) @ w2 - jnp.sin(x)) ** 2)


@jax.jit
def train_step(params, state):
    value, grads = jax.value_and_grad(loss)(params)
    updates, state = rule.update(grads, state, params)
    return oc.apply_updates(params, updates), state, value


state, losses = rule.init(params), []
for _ in range(150):
    params, state, value = train_step(params, state)
    losses.append(float(value))
print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
