"""Register a parameter class that has no .data and .grad, and fit a line with it."""

import numpy as np

import optimcore as oc


class Weight:
    def __init__(self, value):
        self.value, self.slope = value, None


oc.register_parameter_type(
    Weight,
    read=lambda weight: (weight.value, weight.slope),
    write=lambda weight, array: setattr(weight, "value", array),
    clear=lambda weight: setattr(weight, "slope", None),
)

x = np.random.default_rng(0).normal(size=(64, 3))
y = x @ [1.0, -2.0, 0.5]
weight = Weight(np.zeros(3))
optimizer = oc.Adam([weight], lr=0.1)

losses = []
for _ in range(100):
    error = x @ weight.value - y
    weight.slope = 2 * error @ x / len(x)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(np.mean(error**2))
print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
