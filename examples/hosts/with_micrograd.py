"""Learn exclusive or with micrograd: pip install micrograd."""

import random

from micrograd.nn import MLP

import optimcore as oc

random.seed(0)
samples = [([-1, -1], -1), ([-1, 1], 1), ([1, -1], 1), ([1, 1], -1)]
model = MLP(2, [8, 1])
optimizer = oc.Adam(model, lr=0.05)

losses = []
for _ in range(50):
    loss = sum((model(x) - y) ** 2 for x, y in samples) / len(samples)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.data)
print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
