"""One small regression in each framework, behind one interface."""

import random

import autograd
import autograd.numpy as anp
import jax
import micrograd.nn
import mygrad
import numpy as np
import torch

import optimcore as oc
from tests.hosts import stand_ins
from tests.hosts.dezero_run import X, Y, dezero


def weights(seed):
    rng = np.random.default_rng(seed)
    return {"w": rng.normal(size=(3, 3)), "b": rng.normal(size=3)}


def slopes(w, b):
    """The loss and its gradients, worked by hand. That of `w` is in Fortran order."""
    error = X @ w + b - Y
    return (error**2).mean(), (error.T @ X).T * (2 / error.size), error.sum(0) * (2 / error.size)


class Run:
    """`given` goes to the optimizer, and `backward` fills the gradients and returns the loss."""

    fused = True
    cleared = None

    def step(self, optimizer):
        loss = self.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def values(self):
        return np.concatenate([np.ravel(np.asarray(p.data)) for p in self.parameters])

    def gradients(self):
        return np.concatenate([np.ravel(self.gradient(p)) for p in self.parameters])

    def gradient(self, parameter):
        return np.asarray(parameter.grad)


class DeZero(Run):
    def __init__(self, seed):
        np.random.seed(seed)
        self.given = dezero.models.MLP((8, 3), activation=dezero.functions.tanh)
        self.given(X)
        self.parameters = [p for layer in self.given.layers for p in (layer.W, layer.b)]

    def backward(self):
        loss = dezero.functions.mean_squared_error(self.given(X), Y)
        loss.backward()
        return float(loss.data)

    def gradient(self, parameter):
        return parameter.grad.data


class MyGrad(Run):
    def __init__(self, seed):
        self.given = self.parameters = [mygrad.tensor(x) for x in weights(seed).values()]

    def backward(self):
        w, b = self.parameters
        loss = ((X @ w + b - Y) ** 2).mean()
        loss.backward()
        return loss.item()


class Micrograd(Run):
    cleared = 0

    def __init__(self, seed):
        random.seed(seed)
        self.given = micrograd.nn.MLP(3, [3])
        self.parameters = self.given.parameters()

    def backward(self):
        pairs = zip(X.tolist(), Y.tolist(), strict=True)
        errors = [p - t for x, y in pairs for p, t in zip(self.given(x), y, strict=True)]
        terms = [error**2 / len(errors) for error in errors]
        # One at a time: in one graph, micrograd adds up in the order of the objects' addresses.
        for term in terms:
            term.backward()
        return sum(term.data for term in terms)


class PyTorch(Run):
    fused = None

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.given = torch.nn.Linear(3, 3, dtype=torch.float64)
        self.parameters = list(self.given.parameters())

    def backward(self):
        loss = ((self.given(torch.tensor(X)) - torch.tensor(Y)) ** 2).mean()
        loss.backward()
        return loss.item()


class Jax(Run):
    fused = None
    differentiate = staticmethod(
        jax.jit(jax.value_and_grad(lambda w, b: ((X @ w + b - Y) ** 2).mean(), (0, 1)))
    )

    def __init__(self, seed):
        arrays = [jax.numpy.asarray(x) for x in weights(seed).values()]
        self.given = self.parameters = list(map(oc.Param, arrays))

    def backward(self):
        w, b = self.parameters
        loss, (w.grad, b.grad) = self.differentiate(w.data, b.data)
        return float(loss)


class Neunet(Run):
    def __init__(self, seed):
        w, b = self.parameters = list(map(stand_ins.NeunetParameter, weights(seed).values()))
        self.unused = stand_ins.NeunetParameter(np.ones(4))
        self.given = [w, self.unused, b, w]

    def backward(self):
        w, b = self.parameters
        w.data, b.data = w.data.copy(), b.data.copy()
        loss, w.grad, b.grad = slopes(w.data, b.data)
        return loss


class Needle(Run):
    class Parameter(stand_ins.NeedleTensor):
        pass

    oc.register_parameter_type(Parameter, stand_ins.read_needle, stand_ins.write_needle)

    def __init__(self, seed):
        self.given = self.parameters = list(map(self.Parameter, weights(seed).values()))

    def backward(self):
        w, b = self.parameters
        loss, *gradients = slopes(w.cached_data, b.cached_data)
        w.grad, b.grad = map(stand_ins.NeedleTensor, gradients)
        return loss

    def values(self):
        return np.concatenate([p.cached_data.ravel() for p in self.parameters])

    def gradient(self, parameter):
        return parameter.grad.cached_data


class Autograd(Run):
    def __init__(self, seed):
        self.given = weights(seed)

    def backward(self):
        loss, self.grads = autograd.value_and_grad(
            lambda p: anp.mean((anp.dot(X, p["w"]) + p["b"] - Y) ** 2)
        )(self.given)
        return loss

    def step(self, optimizer):
        loss = self.backward()
        optimizer.step(self.grads)
        return loss

    def values(self):
        return np.concatenate([x.ravel() for x in self.given.values()])

    def gradients(self):
        return np.concatenate([self.grads[name].ravel() for name in self.given])


WITH_GRAD = [DeZero, MyGrad, Micrograd, PyTorch, Jax, Neunet, Needle]
ALL = [*WITH_GRAD, Autograd]
