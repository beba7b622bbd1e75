"""Muon on one matrix of a transformer's size, beside PyTorch's, which iterates in bfloat16.

The ratio turns on whether the processor has instructions for bfloat16.
"""

import statistics

import numpy as np
import torch

import optimcore as oc
from benchmarks import timing
from benchmarks.contestants import Optimcore, PyTorch
from benchmarks.measurement import Measurement, speed_up
from benchmarks.text import duration

SHAPE = (768, 3072)
PATIENCE_SECONDS = 3
"""Without those instructions PyTorch's step takes far longer, and only its first is timed."""


def against_pytorch(effort):
    gradient = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    given = [np.zeros_like(gradient)], [[gradient]]
    ours, peer = Optimcore(*given, make=oc.Muon), PyTorch(*given, make=torch.optim.Muon)
    _, (theirs,) = (timing.time_steps(x, timing.wall_clock, 0, 1) for x in (ours, peer))
    (moved,), (expected,) = ours.weights(), peer.weights()
    if not np.linalg.norm(moved - expected) < 0.03 * np.linalg.norm(expected):
        raise ValueError("the two steps differ by more than the rounding of bfloat16")
    case = f"Muon, one {SHAPE[0]} by {SHAPE[1]:,} matrix"
    if theirs < PATIENCE_SECONDS:
        yield speed_up(case, ours, [peer], effort, at_least=1.0, same_weights=False)
    else:
        own = statistics.median(timing.time_in_rounds([ours], effort)[ours.name])
        detail = f"{duration(own)}; PyTorch {duration(theirs)}, one step"
        yield Measurement(case, detail, theirs / own, "x faster", at_least=1.0)
