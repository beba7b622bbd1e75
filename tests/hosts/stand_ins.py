"""What matters to an optimizer in frameworks that the tests do not install."""

import numpy as np


class NeunetParameter:
    xp = np
    __hash__ = None

    def __init__(self, data):
        self.data, self.grad = data, None

    def __eq__(self, other):
        raise AssertionError("parameters must be told apart by identity")


class NeedleTensor:
    """`.data` is another tensor, without end, and `.grad` does not exist before a backward pass."""

    def __init__(self, array):
        self.cached_data = array

    @property
    def data(self):
        return type(self)(self.cached_data)


def read_needle(tensor):
    grad = getattr(tensor, "grad", None)
    return tensor.cached_data, None if grad is None else grad.cached_data


def write_needle(tensor, array):
    tensor.cached_data = array


class PyDyNetTensor:
    """`backward` adds to `.grad`, which is `None` only for a frozen tensor."""

    def __init__(self, data, requires_grad=True):
        self.data, self.grad = data, np.zeros_like(data) if requires_grad else None

    def backward(self):
        self.grad += 2 * self.data

    def zero_grad(self):
        self.grad[...] = 0.0


class ChainerParameter:
    """It has no data until its first use, and `.grad` raises until it has been cleared."""

    name, data, is_valid = "W", None, False

    @property
    def grad(self):
        if not self.is_valid:
            raise RuntimeError("call cleargrad first")
        return self.gradient

    def cleargrad(self):
        self.gradient, self.is_valid = None, True

    def backward(self):
        if self.data is None:
            self.data = np.ones(2)
        self.gradient = 2 * self.data + (0 if self.grad is None else self.grad)


class ChainerLink:
    def __init__(self, **children):
        vars(self).update(children)

    def params(self, include_uninit=True):
        for _, child in sorted(vars(self).items()):
            yield from child.params() if isinstance(child, ChainerLink) else [child]
