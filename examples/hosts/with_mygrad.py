"""Fit a sine with MyGrad: pip install mygrad."""

import mygrad as mg
import numpy as np

import optimcore as oc

rng = np.random.default_rng(0)
x = np.linspace(-3, 3, 64).reshape(-1, 1)
w1, b1, w2 = (mg.tensor(rng.normal(size=shape)) for shape in [(1, 16), (16,), (16, 1)])
optimizer = oc.Adam([w1, b1, w2], lr=0.05)

losses = []
for _ in range(150):
    loss = mg.mean((mg.tanh(x @ w1 + b1) @ w2 - np.sin(x)) ** 2)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
