"""What a training loop calls beside the step: a loss, clipping, and a population's update."""

import statistics
import timeit

import numpy as np

import optimcore as oc
from benchmarks.measurement import Measurement
from benchmarks.text import duration
from benchmarks.workloads import WORKLOADS


def against(case, ours, peer_name, peer, calls, effort, at_least=None):
    rounds = [
        [timeit.timeit(action, number=calls) / calls for action in (ours, peer)]
        for _ in range(effort.rounds + 1)
    ]
    own, other = map(statistics.median, zip(*rounds[1:], strict=True))  # The first may compile.
    detail = f"{duration(own)}; {peer_name} {duration(other)}"
    return Measurement(case, detail, other / own, "x faster", at_least=at_least)


def with_integer_labels(logits, labels):
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_probs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    rows, gradient = np.arange(len(labels)), np.exp(log_probs)
    gradient[rows, labels] -= 1
    return -log_probs[rows, labels].mean(), gradient / len(labels)


def with_soft_labels(logits, labels):
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_probs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -(labels * log_probs).sum(axis=1).mean(), (np.exp(log_probs) - labels) / len(labels)


def cross_entropy(effort):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(32, 10)).astype(np.float32)

    def measure(kind, loss, by_hand, labels):
        ours = oc.losses.value_and_grad(loss)
        for found, expected in zip(ours(logits, labels), by_hand(logits, labels), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-6)
        case = f"Cross-entropy with its gradient, 32 by 10, {kind} labels"
        peer = "NumPy by hand", lambda: by_hand(logits, labels)
        return against(case, lambda: ours(logits, labels), *peer, 2000, effort, at_least=0.5)

    loss, labels = oc.losses.softmax_cross_entropy_with_integer_labels, rng.integers(10, size=32)
    yield measure("integer", loss, with_integer_labels, labels)
    labels = rng.dirichlet(np.ones(10), 32).astype(np.float32)
    yield measure("soft", oc.losses.softmax_cross_entropy, with_soft_labels, labels)


def clipping(effort):
    import torch

    workload = WORKLOADS["gpt-11m"]
    ours = list(map(oc.Param, workload.weights(), workload.gradient_sets()[0]))
    theirs = [torch.tensor(param.data) for param in ours]
    for tensor, param in zip(theirs, ours, strict=True):
        tensor.grad = torch.tensor(param.grad)

    def by_norm(clip, params):
        # A limit that is never lowered would clip only once.
        limits = (0.99**step for step in range(10**6))
        return lambda: clip(params, next(limits))

    peer = "PyTorch", by_norm(torch.nn.utils.clip_grad_norm_, theirs)
    yield against("clip_grad_norm_, gpt-11m", by_norm(oc.clip_grad_norm_, ours), *peer, 10, effort)
    peer = "PyTorch", lambda: torch.nn.utils.clip_grad_value_(theirs, 0.1)
    case = "clip_grad_value_, gpt-11m"
    yield against(case, lambda: oc.clip_grad_value_(ours, 0.1), *peer, 10, effort)


def population(effort):
    rates = np.geomspace(1e-4, 1e-2, 64)
    grads = np.random.default_rng(0).normal(size=(len(rates), 64, 10)).astype(np.float32)
    together = oc.AdamW(np.ones_like(grads), lr=rates[:, None, None])
    apart = [oc.AdamW(np.ones_like(grads[0]), lr=rate) for rate in rates]
    peer = "one at a time", lambda: list(map(oc.AdamW.step, apart, grads))
    case = "AdamW on 64 small models, with an array of rates"
    yield against(case, lambda: together.step(grads), *peer, 100, effort)
