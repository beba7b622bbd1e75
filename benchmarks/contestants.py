"""One AdamW, as a user of each library would write it for speed.

PyTorch and JAX are imported by the contestants that use them, so that the others run without them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

import optimcore as oc
from benchmarks.workloads import Arrays
from optimcore.arrays.memory import to_numpy

LR = 1e-3
B1, B2 = 0.9, 0.999
EPS = 1e-8
WEIGHT_DECAY = 0.1
ADAMW = {"lr": LR, "betas": (B1, B2), "eps": EPS, "weight_decay": WEIGHT_DECAY}


class Timed(Protocol):
    name: str

    def next_gradients(self) -> None:
        """Do what a backward pass would. Not timed."""

    def step(self) -> None:
        """Do the work, and return only when it is done or, on a GPU, enqueued."""


class Contestant(Timed, Protocol):
    def weights(self) -> Iterable[np.ndarray]: ...


def cycle_of(gradient_sets: list[Arrays], convert: Callable[[np.ndarray], Any]) -> Iterator[list]:
    return itertools.cycle(
        [[g if g is None else convert(g) for g in grads] for grads in gradient_sets]
    )


class Optimcore:
    """Like its peers, it does not look for NaN. `make(params, **options)` replaces AdamW."""

    name = "optimcore, unchecked"
    check_finite = False

    def __init__(
        self,
        weights: Arrays,
        gradient_sets: list[Arrays],
        clip_norm: float | None = None,
        xp=np,
        make=None,
    ):
        self.params = [oc.Param(xp.array(w)) for w in weights]
        self.gradient_sets = cycle_of(gradient_sets, xp.asarray)
        make = make or functools.partial(oc.AdamW, **ADAMW)
        self.optimizer = make(
            self.params, clip_norm=clip_norm, check_finite=self.check_finite, fused=True
        )

    def next_gradients(self) -> None:
        for param, grad in zip(self.params, next(self.gradient_sets), strict=True):
            param.grad = grad

    def step(self) -> None:
        self.optimizer.step()

    def weights(self) -> Iterable[np.ndarray]:
        return (to_numpy(param.data) for param in self.params)


class Default(Optimcore):
    """As a user gets it, with the check."""

    name = "optimcore, default"
    check_finite = True


class NumPyLoop:
    """The textbook loop. `xp` may be any module with NumPy's functions."""

    name = "NumPy loop"

    def __init__(
        self, weights: Arrays, gradient_sets: list[Arrays], clip_norm: float | None = None, xp=np
    ):
        self.xp = xp
        self.params = [xp.array(w) for w in weights]
        self.gradient_sets = cycle_of(gradient_sets, xp.asarray)
        self.clip_norm = clip_norm
        self.m = [xp.zeros_like(w) for w in self.params]
        self.v = [xp.zeros_like(w) for w in self.params]
        self.t = 0

    def next_gradients(self) -> None:
        self.grads = next(self.gradient_sets)

    def step(self) -> None:
        xp = self.xp
        self.t += 1
        scale = 1.0
        if self.clip_norm is not None:
            norm = math.sqrt(float(sum(xp.sum(g * g) for g in self.grads)))
            scale = min(1.0, self.clip_norm / norm)
        for i, g in enumerate(self.grads):
            if g is None:
                continue
            if scale < 1:
                g = g * scale
            self.m[i] = B1 * self.m[i] + (1 - B1) * g
            self.v[i] = B2 * self.v[i] + (1 - B2) * g * g
            m_hat = self.m[i] / (1 - B1**self.t)
            v_hat = self.v[i] / (1 - B2**self.t)
            self.params[i] -= LR * (m_hat / (xp.sqrt(v_hat) + EPS) + WEIGHT_DECAY * self.params[i])

    def weights(self) -> Iterable[np.ndarray]:
        return map(to_numpy, self.params)


class PyTorch:
    name = "PyTorch"

    def __init__(
        self,
        weights: Arrays,
        gradient_sets: list[Arrays],
        clip_norm: float | None = None,
        device="cpu",
        make=None,
    ):
        import torch

        self.params = [torch.nn.Parameter(torch.tensor(w, device=device)) for w in weights]
        # Copies, because `clip_grad_norm_` scales gradients in place. Clipping them a second time
        # does the same work and leaves the same values.
        self.gradient_sets = cycle_of(gradient_sets, lambda g: torch.tensor(g, device=device))
        self.clip = torch.nn.utils.clip_grad_norm_
        self.clip_norm = clip_norm
        make = make or functools.partial(torch.optim.AdamW, **ADAMW, fused=True)
        self.optimizer = make(self.params)

    def next_gradients(self) -> None:
        for param, grad in zip(self.params, next(self.gradient_sets), strict=True):
            param.grad = grad

    def step(self) -> None:
        if self.clip_norm is not None:
            self.clip(self.params, self.clip_norm, foreach=True)
        self.optimizer.step()

    def weights(self) -> Iterable[np.ndarray]:
        return map(to_numpy, self.params)


class CheckingPyTorch(PyTorch):
    """`GradScaler` looks for NaN, and hands its verdict to the fused step."""

    name = "PyTorch with GradScaler"

    def __init__(self, *given, device="cpu"):
        import torch

        super().__init__(*given, device=device)
        self.scaler = torch.amp.GradScaler(device, init_scale=1.0, growth_interval=2**31 - 1)
        self.scaler.scale(torch.zeros((), device=device))

    def step(self) -> None:
        if self.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            self.clip(self.params, self.clip_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()


class Optax:
    name = "optax"

    def __init__(
        self, weights: Arrays, gradient_sets: list[Arrays], clip_norm: float | None = None, tx=None
    ):
        import jax
        import optax

        # Where JAX has a GPU it would use it, and the others would not.
        jax.config.update("jax_platforms", "cpu")

        tx = tx or optax.adamw(LR, b1=B1, b2=B2, eps=EPS, weight_decay=WEIGHT_DECAY)
        if clip_norm is not None:
            tx = optax.chain(optax.clip_by_global_norm(clip_norm), tx)

        def update(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.update = jax.jit(update, donate_argnames=("params", "state"))
        self.params = [jax.numpy.array(w) for w in weights]
        self.state = tx.init(self.params)
        self.gradient_sets = cycle_of(gradient_sets, jax.numpy.array)

    def next_gradients(self) -> None:
        self.grads = next(self.gradient_sets)

    def step(self) -> None:
        self.params, self.state = self.update(self.params, self.state, self.grads)
        # A call's results become ready together, so waiting on each would only add Python time.
        self.params[-1].block_until_ready()

    def weights(self) -> Iterable[np.ndarray]:
        # Copies: XLA will not donate a buffer that a NumPy array still views.
        return (np.array(param) for param in self.params)


class Stream:
    """No optimizer, but the yardstick for one that memory bounds: it negates an array in place."""

    name = "stream"

    def __init__(self, elements: int):
        import torch

        # As much memory as AdamW's four arrays, up to a gigabyte, which is beyond any cache.
        self.array = torch.ones(min(4 * elements, 2**28))
        self.bytes_moved = 2 * self.array.nbytes

    def next_gradients(self) -> None:
        pass

    def step(self) -> None:
        self.array.neg_()


PEERS = (NumPyLoop, PyTorch, Optax)
