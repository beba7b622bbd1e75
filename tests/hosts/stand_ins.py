"""What matters to an optimizer in two frameworks that are not on PyPI."""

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
