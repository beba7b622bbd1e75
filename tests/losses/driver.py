"""What every loss is checked for. A family's tests list `Case`s and pass them to these checks."""

import functools

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import optimcore as oc

LIBRARIES = {
    "numpy": np.asarray,
    "strict": array_api_strict.asarray,
    "torch": torch.asarray,
}
TOLERANCE = {"float64": 1e-10, "float32": 2e-5}


class Case:
    """A call of a loss, by name, with float64 NumPy arrays; `note` tells it from its siblings."""

    def __init__(self, name, *args, note="", **kwargs):
        self.name, self.args, self.note, self.kwargs = name, args, note, kwargs

    def __str__(self):
        return "-".join(filter(None, [self.name, *self.kwargs, self.note]))

    @property
    def loss(self):
        return getattr(oc.losses, self.name)

    def call(self, function, convert=np.asarray, dtype="float64"):
        """Call `function` on converted copies of the arrays, and see that it changes none."""

        def prepare(value):
            if not isinstance(value, np.ndarray):
                return value
            return convert(value.astype(dtype if value.dtype.kind == "f" else value.dtype))

        args, kwargs = jax.tree.map(prepare, (self.args, self.kwargs))
        result = function(*args, **kwargs)
        for given, original in zip(
            jax.tree.leaves((args, kwargs)), jax.tree.leaves((self.args, self.kwargs)), strict=True
        ):
            np.testing.assert_array_equal(np.asarray(given), np.asarray(prepare(original)))
        return result

    def jitted(self, function, dtype="float64"):
        """Return `function(loss's arguments)` under `jax.jit`, with every array traced."""
        leaves, structure = jax.tree.flatten((self.args, self.kwargs))
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)}

        def traced(arrays):
            args, kwargs = structure.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
            return function(*args, **kwargs)

        with jax.enable_x64(dtype == "float64"):
            return jax.tree.map(np.asarray, jax.jit(traced)(arrays))


def assert_close(actual, expected, dtype="float64"):
    actual, tolerance = np.asarray(actual), TOLERANCE[dtype]
    assert (actual.shape, actual.dtype) == (np.shape(expected), dtype)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def by_autodiff(loss, *args, **kwargs):
    """Return the losses, their mean, and `jax.grad` of the mean."""

    def mean(predictions):
        losses = loss(predictions, *args[1:], **kwargs)
        return jnp.mean(losses), losses

    (value, losses), gradient = jax.value_and_grad(mean, has_aux=True)(args[0])
    return losses, value, gradient


def in_closed_form(loss, *args, **kwargs):
    """Return the same three from `oc.losses.value_and_grad`."""
    return loss(*args, **kwargs), *oc.losses.value_and_grad(loss)(*args, **kwargs)


def assert_all_close(actual, expected, dtype="float64"):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, dtype)


def check_against_optax(case, peer=None):
    """On NumPy, the values are optax's and the gradient is `jax.grad` of optax's mean."""
    expected = case.jitted(functools.partial(by_autodiff, peer or getattr(optax.losses, case.name)))
    assert_all_close(case.call(functools.partial(in_closed_form, case.loss)), expected)


def check_libraries(case):
    """In float32, each library gives NumPy's float64 numbers, in its own float32 arrays."""
    ours = functools.partial(in_closed_form, case.loss)
    expected = case.call(ours)
    for convert in LIBRARIES.values():
        actual = case.call(ours, convert, "float32")
        assert_all_close(actual, expected, "float32")
        assert type(actual[2]) is type(convert(np.zeros(1)))


def check_under_jax(case):
    """With every array traced, the closed form and `jax.grad` of our loss give NumPy's numbers."""

    def both(*args, **kwargs):
        return in_closed_form(case.loss, *args, **kwargs), by_autodiff(case.loss, *args, **kwargs)

    expected = case.call(functools.partial(in_closed_form, case.loss))
    for actual in case.jitted(both):
        assert_all_close(actual, expected)


def check_16_bit(case):
    """float16 computes as float32 does on the same numbers, and only the gradient is rounded."""

    def widened(array):
        return array.astype("float32") if array.dtype == "float16" else array

    ours = functools.partial(in_closed_form, case.loss)
    losses, _, gradient = case.call(ours, dtype="float16")
    wide_losses, _, wide_gradient = case.call(ours, widened, "float16")
    np.testing.assert_array_equal(losses, wide_losses, strict=True)
    np.testing.assert_array_equal(gradient, wide_gradient.astype("float16"), strict=True)
