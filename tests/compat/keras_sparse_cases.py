"""Runs with sparse gradients, written once for tf-keras and optimcore. Only `ops` differs."""

import numpy as np

# The indices of each step. Row 5 is never listed.
DISTINCT = [[3, 0], [1], [4, 0, 2], [], [2, 3], [1, 4]]
REPEATED = [[3, 0, 3], [1], [4, 0, 4, 4, 2], [], [2, 3], [1, 1]]
WIDE = {"learning_rate": 0.125, "epsilon": 0.5}

PLAIN = {
    "adam": ("Adam", WIDE),
    "adam_amsgrad": ("Adam", {**WIDE, "beta_2": 0.5, "amsgrad": True}),
    "sgd": ("SGD", {"decay": 0.5}),
    "sgd_momentum": ("SGD", {"momentum": 0.75, "decay": 0.5}),
    "sgd_nesterov": ("SGD", {"momentum": 0.75, "nesterov": True}),
    "rmsprop": ("RMSprop", WIDE),
    "rmsprop_centered": ("RMSprop", {**WIDE, "centered": True}),
    "rmsprop_momentum": ("RMSprop", {**WIDE, "momentum": 0.5}),
    "rmsprop_both": ("RMSprop", {**WIDE, "momentum": 0.5, "centered": True}),
    "clip_value": ("Adam", {**WIDE, "clipvalue": 0.5}),
    "clip_norm": ("SGD", {"momentum": 0.75, "clipvalue": 0.75, "clipnorm": 0.75}),
    "clip_global": ("RMSprop", {**WIDE, "momentum": 0.5, "global_clipnorm": 1.0}),
}


def wave(seed, *shape):
    return np.sin(7.0 * seed + 2 * np.arange(np.prod(shape))).reshape(shape)


def start():
    """Return a table and a bias."""
    return [wave(0, 6, 2), wave(0.5, 3)]


def train(optimizer, variables, rows, case="", steps=range(6), tensor=lambda x: x):
    """tf-keras clips before it adds up repeated rows, so the cases that clip repeat none."""
    for step in steps:
        indices = np.array((DISTINCT if case.startswith("clip") else REPEATED)[step], np.int64)
        grads = [rows(indices, wave(step + 1, len(indices), 2)), tensor(wave(step + 1.5, 3))]
        optimizer.apply_gradients(zip(grads, variables, strict=True))
    return variables


def subclasses(keras, ops):
    """Return a function for each case, which makes its optimizer."""

    def halved(pairs):
        return [
            (ops.rows(g.indices, g.values / 2) if hasattr(g, "indices") else g * 3, v)
            for g, v in pairs
        ]

    class Own(keras.Optimizer):
        def __init__(self):
            super().__init__("Own")
            self._set_hyper("learning_rate", 0.25)

        def _create_slots(self, var_list):
            for var in var_list:
                self.add_slot(var, "m", "ones")

        def _resource_apply_dense(self, grad, var):
            return ops.assign(var, ops.read(var) - grad)

        def _resource_apply_sparse(self, grad, var, indices, apply_state):
            m = self._resource_scatter_add(self.get_slot(var, "m"), indices, grad * grad)
            step = apply_state[ops.key(var)]["lr_t"] * grad / ops.gather(m, indices)
            return self._resource_scatter_update(var, indices, ops.gather(var, indices) - step)

    class Repeating(Own):
        def _resource_apply_sparse_duplicate_indices(self, grad, var, indices, **kwargs):
            return self._resource_scatter_add(var, indices, -kwargs["apply_state"]["rate"] * grad)

        def _prepare(self, var_list):
            return {"rate": 0.5}

    def decaying(base):
        class Decaying(base):
            def _resource_apply_dense(self, grad, var, apply_state=None):
                ops.assign(var, ops.read(var) * 0.75)
                return super()._resource_apply_dense(grad, var, apply_state=apply_state)

            def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
                ops.assign(var, ops.read(var) * 0.5)
                return super()._resource_apply_sparse(grad, var, indices, apply_state=apply_state)

        return Decaying

    class Doubling(keras.Adam):
        def _resource_apply_sparse(self, grad, var, indices):
            return super()._resource_apply_sparse(2 * grad, var, indices)

    functions = {"gradient_aggregator": halved, "gradient_transformers": [halved]}
    return {
        "own": Own,
        "own_repeating": Repeating,
        "decaying_adam": lambda: decaying(keras.Adam)(**WIDE),
        "decaying_sgd": lambda: decaying(keras.SGD)(0.125, 0.5),
        "sparse_hook_alone": lambda: Doubling(**WIDE),
        "functions": lambda: keras.SGD(0.125, 0.5, **functions),
    }
