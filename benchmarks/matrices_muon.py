"""Muon on one matrix of a transformer's size, beside PyTorch's, which iterates in bfloat16.

The ratio turns on whether the processor has instructions for bfloat16.
"""

import dataclasses

import numpy as np
import torch

import optimcore as oc
from benchmarks.contestants import Optimcore, PyTorch
from benchmarks.measurement import speed_up

SHAPE = (768, 3072)


def against_pytorch(effort):
    gradient = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    given = [np.zeros_like(gradient)], [[gradient]]
    ours, peer = Optimcore(*given, make=oc.Muon), PyTorch(*given, make=torch.optim.Muon)
    for contestant in (ours, peer):
        contestant.next_gradients()
        contestant.step()
    (moved,), (expected,) = ours.weights(), peer.weights()
    if not np.linalg.norm(moved - expected) < 0.03 * np.linalg.norm(expected):
        raise ValueError("the two steps differ by more than the rounding of bfloat16")
    # Without those instructions, one of PyTorch's steps takes many seconds.
    effort = dataclasses.replace(effort, rounds=min(effort.rounds, 3), least_steps=1)
    case = f"Muon, one {SHAPE[0]} by {SHAPE[1]:,} matrix"
    yield speed_up(case, ours, [peer], effort, at_least=1.0, same_weights=False)
