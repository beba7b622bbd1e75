"""What is peculiar to MyGrad, neunet, PyTorch, JAX, HIPS autograd and `Param`."""

import autograd
import jax
import mygrad
import numpy as np
import pytest
import torch

import optimcore as oc
from tests.hosts.frameworks import Neunet, PyTorch


@pytest.mark.parametrize("fused", [True, False])
def test_mygrad_data_that_a_graph_has_locked_is_rebound(fused):
    w = mygrad.tensor([1.0, 2.0])
    optimizer = oc.SGD([w], lr=0.5, fused=fused)
    graph, locked = w * w, w.data
    assert not locked.flags.writeable
    optimizer.step([np.ones(2)])
    assert (locked.tolist(), w.data.tolist()) == ([1, 2], [0.5, 1.5])
    assert not locked.flags.writeable
    assert graph.creator is not None


def test_mygrad_line_search_when_a_lock_ends_between_trials():
    w = mygrad.tensor([1.0, 2.0])
    optimizer = oc.LBFGS([w], max_iter=5, line_search_fn="strong_wolfe")
    graphs = []

    def closure():
        loss = ((w - 5) ** 2 * [1, 3]).sum()
        loss.backward()
        graphs[:] = [mygrad.multiply(w.data, mygrad.tensor(2.0))]
        return loss

    optimizer.step(closure)
    assert w.data == pytest.approx([5, 5], abs=1e-3)


def test_mygrad_gradient_that_cannot_be_replaced_is_refused_before_any_change():
    a, b = mygrad.tensor([1.0]), mygrad.tensor([1.0])
    (3 * a + 4 * b).backward()
    b.grad.flags.writeable = False
    with pytest.raises(TypeError, match=r"'1' is read-only.*clip_norm"):
        oc.clip_grad_norm_([a, b], 1.0)
    assert (a.grad[0], b.grad[0]) == (3, 4)


def test_neunet_transposed_and_missing_gradients():
    run = Neunet(0)
    optimizer = oc.AdamW(run.given, weight_decay=0.5, fused=True)
    run.backward()
    assert not run.parameters[0].grad.flags.c_contiguous
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [1, 0, 1]
    assert run.unused.data.tolist() == [1] * 4


def test_pytorch_follows_its_own_optimizer_and_keeps_no_history():
    ours, theirs = PyTorch(0), PyTorch(0)
    optimizer = oc.AdamW(ours.given, lr=0.1)
    reference = torch.optim.AdamW(theirs.parameters, lr=0.1, foreach=False)
    addresses = [p.data_ptr() for p in ours.parameters]
    for _ in range(5):
        ours.step(optimizer)
        theirs.step(reference)
    np.testing.assert_allclose(ours.values(), theirs.values(), rtol=1e-12)
    assert [p.data_ptr() for p in ours.parameters] == addresses
    assert all(p.is_leaf and p.requires_grad for p in ours.parameters)
    assert not optimizer.state["weight"]["exp_avg"].requires_grad


def test_plain_jax_arrays_are_pointed_to_param():
    with pytest.raises(TypeError, match=r"optimcore\.Param"):
        oc.Adam([jax.numpy.ones(2)])


@pytest.mark.parametrize("grad", [autograd.grad, jax.grad])
def test_complex_gradients_descend_once_conjugated(grad):
    def loss(z):
        return (abs(z - 1j) ** 2).sum()

    z = np.array([2 + 3j], np.complex64)
    tensor = torch.tensor(z, requires_grad=True)
    loss(tensor).backward()
    gradient = np.conj(np.asarray(grad(loss)(z)))
    assert gradient == pytest.approx(tensor.grad.numpy())
    oc.SGD([z], lr=0.5, fused=True).step([gradient])
    assert z == pytest.approx([1j], abs=1e-6)


def test_param_xp_follows_data():
    array = np.ones(2)
    parameter = oc.Param(array)
    assert parameter.data is array
    assert parameter.xp is np
    parameter.data = jax.numpy.ones(2)
    assert parameter.xp is jax.numpy
    for parameter.data in None, 2.0:
        assert parameter.xp is np


@pytest.mark.parametrize("data", [2, 2.0, [1, 2]])
def test_param_makes_an_array_of_numbers(data):
    array = oc.Param(data).data
    assert (type(array), array.dtype, array.tolist()) == (np.ndarray, np.float64, data)
