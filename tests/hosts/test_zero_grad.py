"""`zero_grad` serves the next backward pass, and clears only the gradient's own memory."""

import jax
import numpy as np
import pytest
import torch

import optimcore as oc
from tests.hosts.stand_ins import NeunetParameter, PyDyNetTensor


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_framework_that_adds_to_grad_keeps_its_array(set_to_none):
    w, frozen = PyDyNetTensor(np.ones(2)), PyDyNetTensor(np.ones(2), requires_grad=False)
    optimizer, gradient = oc.SGD([w, frozen], lr=0.25, fused=False), w.grad
    for _ in range(3):
        optimizer.zero_grad(set_to_none)
        w.backward()
        optimizer.step()
    assert w.grad is gradient
    assert (w.data.tolist(), frozen.grad) == ([0.125] * 2, None)


@pytest.mark.parametrize(
    "meaning",
    [
        True,
        lambda self, graph: pytest.fail("called"),
        lambda self: type(self)(self.data),
        lambda self: setattr(self, "grad", None),
    ],
    ids=["flag", "takes an argument", "returns a copy", "sets None"],
)
def test_gradients_are_cleared_whatever_zero_grad_means(meaning):
    w = type("Tensor", (NeunetParameter,), {"zero_grad": meaning})(np.ones(2))
    optimizer = oc.SGD([w], fused=False)
    w.grad = np.zeros(2)
    optimizer.zero_grad()
    for _ in range(2):
        w.grad = np.ones(2)
        optimizer.zero_grad()
        assert w.grad is None
    w.grad = np.ones(2)
    optimizer.zero_grad(set_to_none=False)
    assert w.grad.tolist() == [0, 0]


@pytest.mark.parametrize("xp", [np, torch])
def test_views_of_a_flat_buffer_are_not_cut(xp):
    flat = xp.ones(6)
    params = [xp.ones(2), xp.ones(2)]
    params = list(map(oc.Param if xp is np else torch.nn.Parameter, params))
    params[0].grad, params[1].grad = flat[0:4:2], flat[1:4:2]
    oc.SGD(params, fused=False).zero_grad(set_to_none=False)
    assert flat.tolist() == [0, 0, 0, 0, 1, 1]
    flat += 1
    assert [p.grad.tolist() for p in params] == [[1, 1]] * 2


@pytest.mark.parametrize(
    "gradient",
    [
        lambda a, b: a.data,
        lambda a, b: b.data[::-1],
        lambda a, b: b.grad,
        lambda a, b: np.frombuffer(np.ones(2).tobytes()),
        lambda a, b: np.lib.stride_tricks.as_strided(np.ones(1), (2,), (0,)),
        lambda a, b: np.ones(2, int),
        lambda a, b: jax.numpy.ones(2),
    ],
)
def test_memory_that_is_not_the_gradients_own_is_left(gradient):
    a, b = oc.Param(np.ones(2)), oc.Param(np.ones(2), np.ones(2))
    old = a.grad = gradient(a, b)
    oc.SGD([a, b], fused=False).zero_grad(set_to_none=False)
    assert old.tolist() == a.data.tolist() == b.data.tolist() == [1, 1]
    a.grad += 0.5
    assert (a.grad.tolist(), b.grad.tolist()) == ([0.5, 0.5], [0, 0])


def test_a_gradient_that_is_read_as_a_copy_is_assigned():
    class Copying(NeunetParameter):
        grad = property(lambda self: self.g.copy(), lambda self, g: setattr(self, "g", g))

    w = Copying(np.ones(2))
    w.grad = np.ones(2)
    oc.SGD([w], fused=False).zero_grad(set_to_none=False)
    assert w.grad.tolist() == [0, 0]


def test_pytorch_gradients_that_are_sparse_or_have_a_graph_are_replaced():
    a, b = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
    optimizer = oc.SGD([a, b])
    a.grad, b.grad = torch.ones(2).to_sparse(), b * 2
    optimizer.zero_grad(set_to_none=False)
    assert a.grad.to_dense().tolist() == b.grad.tolist() == [0, 0]
    assert a.grad.is_sparse and not b.grad.requires_grad
