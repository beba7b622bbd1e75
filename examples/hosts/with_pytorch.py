"""Fit a sine with PyTorch, by an optimizer that it lacks: pip install torch."""

import torch
from torch import nn

import optimcore as oc

torch.manual_seed(0)
x = torch.linspace(-3, 3, 64).reshape(-1, 1)
model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = oc.Optimizer(model, oc.adabelief, {"learning_rate": 0.05})

losses = []
for _ in range(100):
    loss = nn.functional.mse_loss(model(x), torch.sin(x))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
