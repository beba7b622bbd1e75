"""Fit a sine with HIPS autograd: pip install autograd."""

import autograd.numpy as np
from autograd import value_and_grad

import optimcore as oc

rng = np.random.default_rng(0)
x = np.linspace(-3, 3, 64).reshape(-1, 1)
params = [rng.normal(size=shape) for shape in [(1, 16), (16,), (16, 1)]]


def loss(params):
    w1, b1, w2 = params
    return np.mean((np.tanh(x @ w1 + b1) @ w2 - np.sin(x)) ** 2)


optimizer = oc.Adam(params, lr=0.05)
losses = [optimizer.step(value_and_grad(loss)) for _ in range(150)]
print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
