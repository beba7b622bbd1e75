"""AdamW on PyTorch's CPU tensors, beside PyTorch's fused one."""

import functools

import torch

import optimcore as oc
from benchmarks.contestants import ADAMW, PyTorch
from benchmarks.measurement import speed_up
from benchmarks.workloads import WORKLOADS

TARGETS = {"mlp": 1.5, "many": 3, "gpt-11m": 1.0}


class Ours(PyTorch):
    """Like its peer, it does not look for NaN, unless it is told to."""

    name = "optimcore"

    def __init__(self, weights, gradient_sets, check_finite=False):
        make = functools.partial(oc.AdamW, **ADAMW, fused=True, check_finite=check_finite)
        super().__init__(weights, gradient_sets, make=make)


def after_a_product(contestant):
    """A backward pass leaves PyTorch's threads spinning, on the cores that a step needs."""
    next_gradients, matrix = contestant.next_gradients, torch.ones(256, 256)
    contestant.next_gradients = lambda: (next_gradients(), torch.relu(matrix @ matrix))
    return contestant


def adamw(effort):
    for name, target in TARGETS.items():
        given = WORKLOADS[name].weights(), WORKLOADS[name].gradient_sets()
        case = f"AdamW on PyTorch's tensors, {name}"
        yield speed_up(case, Ours(*given), [PyTorch(*given)], effort, at_least=target)
        yield speed_up(f"{case}, default", Ours(*given, True), [PyTorch(*given)], effort)
        ours, peer = (after_a_product(kind(*given)) for kind in (Ours, PyTorch))
        yield speed_up(f"{case}, just after a product", ours, [peer], effort)
    weights, gradient_sets = given
    given = weights, [[None] * (len(grads) - 1) + grads[-1:] for grads in gradient_sets]
    yield speed_up(f"{case}, all but one frozen", Ours(*given), [PyTorch(*given)], effort, 1)
