from functools import partial
from unittest import mock

import numpy as np

from tests.rules import case
from tests.rules.case import Call, Refusal
from tests.rules.problem import FALLING_RATE

# The peer's basis is arbitrary where a first factor lacks more than one in rank.
SHAPES = {"weight": (5, 4), "bias": (11,), "kernel": (3, 4, 2)}
LONG = {"weight": (7, 11), "bias": (11,)}
FIELDS = {"steps": 8, "complex": False, "shapes": SHAPES}
Function, Class = partial(case.Function, **FIELDS), partial(case.Class, **FIELDS)

UNUSUAL = {"shampoo_beta": 0.6, "eps": 0.1, "precondition_frequency": 3}


def peer(lr=3e-3, max_precond_dim=10000, **options):
    """pytorch-optimizer's SOAP as a transformation, with its QR in float64 too."""

    def make(optax):
        import pytorch_optimizer
        import torch

        tensors, made = {}, []

        def init(params):
            tensors.update({name: torch.tensor(np.array(x)) for name, x in params.items()})
            longest = {"max_precondition_dim": max_precond_dim}
            made.append(pytorch_optimizer.SOAP(tensors.values(), **longest, **options))
            return np.zeros((), int)

        def update(grads, count, params):
            for name, tensor in tensors.items():
                tensor.grad = torch.tensor(np.array(grads[name]))
            rate = lr.make(optax)(count) if isinstance(lr, Call) else lr
            made[-1].param_groups[0]["lr"] = float(rate)
            with mock.patch.object(torch, "float32", torch.float64):
                made[-1].step()
            return {name: x.numpy() - params[name] for name, x in tensors.items()}, count + 1

        return optax.GradientTransformation(init, update)

    return make


CASES = [
    Function(
        Call("contrib.scale_by_soap", b1=0.7, b2=0.8, **UNUSUAL, max_precond_dim=7),
        peer(-1.0, 7, betas=(0.7, 0.8), weight_decay=0.0, **UNUSUAL),
        shapes=LONG,
    ),
    Function(
        Call("contrib.soap", learning_rate=FALLING_RATE, weight_decay=0.2, **UNUSUAL),
        peer(FALLING_RATE, weight_decay=0.2, **UNUSUAL),
    ),
    Class(Call("SOAP"), peer(), steps=12),
    Class(
        Call("SOAP", lr=0.05, betas=(0.7, 0.8), weight_decay=0.2, **UNUSUAL),
        peer(0.05, betas=(0.7, 0.8), weight_decay=0.2, **UNUSUAL),
    ),
    Refusal(Call("contrib.soap", 0.1, shampoo_beta=1.5), "shampoo_beta must"),
    Refusal(Call("SOAP", precondition_frequency=0), "precondition_frequency must be a whole"),
    Refusal(Call("SOAP", max_precond_dim=2.5), "max_precond_dim must be a whole"),
]
