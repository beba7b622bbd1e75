"""Fit a sine with DeZero: pip install dezero matplotlib pillow."""

import numpy as np

import optimcore as oc

np.int = int  # DeZero still uses this alias, which NumPy has dropped.
import dezero  # noqa: E402

np.random.seed(0)
x = np.linspace(-3, 3, 64).reshape(-1, 1)
model = dezero.models.MLP((16, 1), activation=dezero.functions.tanh)
# The model, not model.params(): its attributes give the names that a checkpoint needs.
optimizer = oc.Adam(model, lr=0.05)

losses = []
for _ in range(150):
    loss = dezero.functions.mean_squared_error(model(x), np.sin(x))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(float(loss.data))
print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
