"""An optimizer on sparse gradients, beside an eager one that is given their dense forms."""

import ml_dtypes
import numpy as np

import optimcore as oc
from optimcore.arrays.memory import to_numpy

SHAPE = (6, 4)


def adam(params, **options):
    return oc.AdamW(params, **{"lr": 0.1, "weight_decay": 0.1} | options)


def table(shape=SHAPE, dtype="float32"):
    return {"table": draw(0, shape, dtype)}


def draw(seed, shape, dtype="float32"):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return np.array(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


def rows(indices, shape=SHAPE, dtype="float32", seed=1):
    indices = np.asarray(indices, getattr(indices, "dtype", np.int64))
    return oc.Rows(indices, draw(seed, (*indices.shape, *shape[1:]), dtype))


def dense_form(gradient, shape):
    if not isinstance(gradient, oc.Rows):
        return gradient
    dense = np.zeros(shape, np.float32 if gradient.values.itemsize < 4 else gradient.values.dtype)
    np.add.at(dense, gradient.indices.astype(np.int64), gradient.values)
    return dense


def on_host(tree):
    return oc.tree.map(lambda x: np.array(to_numpy(x)) if hasattr(x, "shape") else x, tree)


class Twins:
    """`make(params, **options)` makes each. The parameters named in `resting` must be lazy."""

    def __init__(self, make, start, resting=(), convert=np.array, **options):
        self.resting, self.convert = resting, convert
        self.params = {name: oc.Param(convert(x)) for name, x in start.items()}
        self.dense_params = {name: oc.Param(x.copy()) for name, x in start.items()}
        moved = {name: convert(x) for name, x in options.items() if isinstance(x, np.ndarray)}
        self.sparse = make(self.params, **options | moved)
        self.dense = make(self.dense_params, **options | {"fused": False, "lazy": False})

    def values(self):
        return on_host({name: param.data for name, param in self.params.items()})

    def _sent(self, gradient):
        if isinstance(gradient, oc.Rows):
            return oc.Rows(self.convert(gradient.indices), self.convert(gradient.values))
        return None if gradient is None else self.convert(gradient)

    def step(self, grads, extra=None, sent=None):
        """Step both from the same state. Resting rows keep their bits, and all else agrees."""
        before, state_before = self.values(), on_host(self.sparse.state_dict()["state"])
        for name, gradient in grads.items():
            self.params[name].grad = (sent or {}).get(name) or self._sent(gradient)
            self.dense_params[name].grad = dense_form(gradient, before[name].shape)
        self.sparse.step(extra=extra)
        self.dense.step(extra=extra)
        saved, after = on_host(self.sparse.state_dict()), self.values()
        expected = self.dense.state_dict()["state"]
        assert (self.sparse.steps, self.sparse.skipped) == (self.dense.steps, self.dense.skipped)
        assert saved["state"].keys() == expected.keys()
        for name, now in after.items():
            rests = np.zeros(now.shape[:1], bool)
            if name in self.resting and isinstance(grads[name], oc.Rows):
                rests = ~np.isin(np.arange(len(now)), grads[name].indices)
            _compare(now, before[name], self.dense_params[name].data, rests)
            self.dense_params[name].data[...] = now
            for key, leaf in saved["state"].get(name, {}).items():
                old = state_before.get(name, {}).get(key)
                _compare(leaf, old, expected[name][key], rests)
        self.dense.load_state_dict(saved)


def _compare(actual, before, dense, rests):
    if np.shape(actual)[:1] == rests.shape and rests.any():
        if before is not None:
            assert actual[rests].tobytes() == before[rests].tobytes()
        actual, dense = actual[~rests], dense[~rests]
    # Fused and eager steps round differently, by which a 16-bit number may move to its neighbour.
    bits = ml_dtypes.finfo(actual.dtype).bits if np.ndim(actual) else 32
    rtol, atol = {16: (2**-7, 1e-5), 32: (1e-4, 1e-5), 64: (1e-9, 1e-11)}[bits]
    actual, dense = (np.asarray(x, complex) for x in (actual, dense))
    np.testing.assert_allclose(actual, dense, rtol=rtol, atol=atol, equal_nan=False)


_DENSE = draw(2, SHAPE)
TURNS = [
    {"a": rows([3, 1, 3]), "b": None, "frozen": None},
    {"a": rows([0]), "b": rows([2, 5]), "frozen": None},
    {"a": _DENSE, "b": rows([4]), "frozen": None},
    {"a": None, "b": rows([]), "frozen": None},
    {"a": rows([2, 4]), "b": None, "frozen": None},
    {"a": rows([5]), "b": _DENSE, "frozen": None},
]

OPTIONS = {
    "clip_norm": {"clip_norm": 0.5},
    "clip_value": {"clip_value": 0.3, "clip_norm": 0.5},
    "unchecked": {"check_finite": False, "loss_scale": 8.0},
    "skipping": {"loss_scale": "dynamic"},
    "schedule": {"lr": oc.linear_schedule(0.1, 0.01, 4)},
    "array rate": {"lr": np.linspace(0.1, 0.2, 24, dtype=np.float32).reshape(SHAPE)},
    "rate by row": {"lr": np.linspace(0.1, 0.2, 6, dtype=np.float32)[:, None]},
    "rate by column": {"lr": np.linspace(0.1, 0.2, 4, dtype=np.float32)},
}


def run_with_options(options, lazy, fused, convert=np.array):
    """Train a table beside a dense parameter, and return the optimizer."""
    start = table() | {"dense": draw(1, SHAPE)}
    twins = Twins(adam, start, ["table"] * lazy, convert, lazy=lazy, fused=fused, **options)
    for step, indices in enumerate([[3, 1, 3], [0, 1], list(range(6)), [2]]):
        gradient = rows(indices, seed=step)
        if is_bad := step == 1 and options.get("loss_scale") == "dynamic":
            gradient.values[1, 2] = np.inf
        twins.step({"table": gradient, "dense": _DENSE})
        assert twins.sparse.skipped == is_bad
        if "clip_norm" in options:
            norms = float(twins.sparse.grad_norm), float(twins.dense.grad_norm)
            np.testing.assert_allclose(*norms, rtol=1e-5)
    return twins.sparse


def bad_gradients(convert=np.array):
    """Return gradients for a table of `SHAPE`, each with its error and a part of the message."""

    def bad(indices, values=None):
        indices = np.array(indices)
        values = np.ones((*indices.shape, 4), np.float32) if values is None else values
        return oc.Rows(convert(indices), convert(values))

    return [
        (bad([1, 6]), IndexError, "row 6"),
        (bad([6]), IndexError, "row 6"),
        (bad([-1, 2]), IndexError, "row -1"),
        (bad([[1, 1], [2**40, 0]]), IndexError, f"row {2**40}"),
        (bad(np.array([1, 2**64 - 1], np.uint64)), IndexError, f"row {2**64 - 1}"),
        (bad([1.0]), TypeError, "integers"),
        (bad([True] * 6), TypeError, "integers"),
        (bad([1, 2], np.ones((3, 4), np.float32)), ValueError, "shape"),
        (bad([1, 2], np.ones((2, 1), np.float32)), ValueError, "shape"),
        (bad([1], np.ones((1, 4), np.complex64)), (TypeError, ValueError), "complex"),
        (bad([1], np.full((1, 4), np.nan, np.float32)), ValueError, "NaN"),
        (bad([1, 1], np.full((2, 4), 3e38, np.float32)), ValueError, "infinity"),
        (oc.Rows([1], [[1.0] * 4]), TypeError, "array"),
        (oc.Rows([[1], [2, 3]], convert(np.ones((3, 4)))), TypeError, "integers"),
        (oc.Rows(slice(2), convert(np.ones((2, 4)))), TypeError, "integers"),
    ]
