"""A user's own classes and functions. The recorded pickles name them, so they must stay here."""

import sys

import optimcore as oc
from optimcore.compat import keras


class Value:
    """A scalar parameter, as in micrograd."""

    def __init__(self, data):
        self.data, self.grad = data, 0


class Model:
    """It holds its optimizer, and its parameters hold it, so its pickle has cycles."""

    def __init__(self, arrays):
        self.tensors = {name: Tensor(array, self) for name, array in arrays.items()}
        self.optimizer = oc.Adam(self.tensors, 0.1, fused=False)


class Tensor:
    def __init__(self, data, model):
        self.model, self.data, self.grad = model, data, None


class CountingAdam(oc.AdamW):
    def __init__(self, params, label):
        super().__init__(params, 0.1, fused=False)
        self.label, self._calls = label, 0

    def step(self, grads=None):
        self._calls += 1
        self.lr = 0.1 / self._calls
        super().step(grads)


class LoggingSGD(oc.SGD):
    """It keeps a file out of its pickle in the usual way, without `super()`."""

    def __init__(self, params, **options):
        super().__init__(params, 0.1, 0.9, **options)
        self.log = sys.stderr

    def __getstate__(self):
        return {name: value for name, value in self.__dict__.items() if name != "log"}

    def __setstate__(self, state):
        self.__dict__.update(state, log=sys.stderr)


class KerasMomentum(keras.OptimizerV2):
    def __init__(self):
        super().__init__("Heavy", clipvalue=0.8)
        self._set_hyper("learning_rate", 0.1)
        self._set_hyper("friction", 0.7)
        self.label = "heavy ball"

    def _create_slots(self, var_list):
        self.total = self.add_weight("total")
        for var in var_list:
            self.add_slot(var, "velocity", "ones")

    def _resource_apply_dense(self, grad, var):
        velocity = self.get_slot(var, "velocity")
        velocity[...] = self.friction * velocity + grad
        self.total += 1
        var -= self._decayed_lr() * velocity / self.total


def fading(step):
    return 0.9**step


def polled_rate():
    return 0.05


def no_state(params):
    return ()


def halve(grads, state, params=None):
    return oc.tree.map(lambda grad: -grad / 2, grads), state


def clipped_adam(learning_rate, limit=0.5):
    return oc.chain(oc.clip(limit), oc.adam(learning_rate))
