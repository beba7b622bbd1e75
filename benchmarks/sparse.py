"""Lazy Adam on 512 rows of an embedding table, beside NumPy by hand and PyTorch's `SparseAdam`."""

import itertools
import math

import numpy as np
import torch

import optimcore as oc
from benchmarks.contestants import B1, B2, EPS, LR
from benchmarks.measurement import cost, named, speed_up

ROWS, WIDTH, LISTED = 200_000, 64, 512
BATCHES = 256
"""Together their rows are larger than the caches."""


class Lazy:
    """Steps through unsorted batches of rows. With `repeats`, they follow Zipf's law."""

    def __init__(self, rows=ROWS, repeats=False, **options):
        rng = np.random.default_rng(0)
        self.table, self.repeats = np.ones((rows, WIDTH), np.float32), repeats
        self.values = rng.standard_normal((LISTED, WIDTH), np.float32)
        self.batches = itertools.cycle(
            [
                (rows ** rng.random(LISTED)).astype(np.int64) - 1
                if repeats
                else rng.choice(rows, LISTED, replace=False)
                for _ in range(BATCHES)
            ]
        )
        self.start(**options)
        for _ in range(BATCHES):  # The first write to a page of the state would be timed.
            self.next_gradients()
            self.step()

    def next_gradients(self):
        self.indices = next(self.batches)

    def weights(self):
        return [self.table]


class Ours(Lazy):
    name = "optimcore"

    def start(self, check_finite=False):
        self.optimizer = oc.SparseAdam(self.table, LR, fused=True, check_finite=check_finite)

    def step(self):
        self.optimizer.step(oc.Rows(self.indices, self.values))


class ByHand(Lazy):
    name = "NumPy by hand"

    def start(self):
        self.m, self.v, self.count = np.zeros_like(self.table), np.zeros_like(self.table), 0

    def step(self):
        rows, g = self.indices, self.values
        if self.repeats:
            rows, position = np.unique(rows, return_inverse=True)
            g = np.zeros((len(rows), WIDTH), np.float32)
            np.add.at(g, position, self.values)
        self.count += 1
        m = self.m[rows] = B1 * self.m[rows] + (1 - B1) * g
        v = self.v[rows] = B2 * self.v[rows] + (1 - B2) * g * g
        rate = LR * math.sqrt(1 - B2**self.count) / (1 - B1**self.count)
        self.table[rows] -= rate * m / (np.sqrt(v) + EPS)


class PyTorch(Lazy):
    name = "PyTorch"

    def start(self):
        self.tensor = torch.from_numpy(self.table)
        self.step = torch.optim.SparseAdam([self.tensor], LR).step

    def next_gradients(self):
        parts = torch.from_numpy(next(self.batches))[None], torch.from_numpy(self.values)
        self.tensor.grad = torch.sparse_coo_tensor(*parts, self.table.shape, check_invariants=False)


def lazy_adam(effort):
    case = f"Lazy Adam, {LISTED} rows of {ROWS:,} by {WIDTH}"
    yield speed_up(case, Ours(), [ByHand(), PyTorch()], effort, at_least=3)
    yield speed_up(f"{case}, default", Ours(check_finite=True), [ByHand(), PyTorch()], effort)
    ours, *peers = (kind(repeats=True) for kind in (Ours, ByHand, PyTorch))
    yield speed_up(f"{case}, with repeats", ours, peers, effort)
    longer, usual = Ours(10 * ROWS), named("the shorter", Ours())
    yield cost("Lazy Adam, a table ten times as long", longer, usual, effort, at_most=1.5)
