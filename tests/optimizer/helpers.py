"""Small pieces that the black-box tests of `Optimizer` share."""

import contextlib
import functools

import numpy as np
import pytest

import optimcore as oc

CLASSES = [
    oc.SGD,
    oc.Momentum,
    oc.Adam,
    oc.AdamW,
    oc.RMSprop,
    oc.Adagrad,
    oc.Adadelta,
    oc.Adamax,
    oc.NAdam,
]

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


def floats(*values):
    return np.array(values, np.float32)


def random(*shape, seed=0):
    return np.array(np.random.default_rng(seed).standard_normal(shape), np.float32)


def param(*values, grad=None):
    return oc.Param(floats(*values), grad=None if grad is None else floats(*grad))


def stateless(function):
    """A rule that turns each gradient into the update `function(gradient, parameter)`."""

    def update(grads, state, params=None):
        return oc.tree.map(function, grads, params), state

    return oc.GradientTransformation(lambda params: (), update)


@contextlib.contextmanager
def unchanged(opt, params):
    """Check that the block changes no parameter, no state and no count."""

    def snapshot():
        arrays = [p.data if isinstance(p, oc.Param) else p for p in oc.tree.leaves(params)]
        return {
            "parameters": [np.array(array) for array in arrays],
            "state": opt.state_dict(),
            "steps": opt.steps,
        }

    before = snapshot()
    yield
    np.testing.assert_equal(snapshot(), before)


@contextlib.contextmanager
def error_naming(*facts):
    """Expect a ValueError or a TypeError whose message holds each of `facts`."""
    with pytest.raises((ValueError, TypeError)) as caught:
        yield
    message = str(caught.value)
    missing = [fact for fact in facts if fact.lower() not in message.lower()]
    assert not missing, f"{missing} not in {message!r}"


@contextlib.contextmanager
def refused(opt, params, *facts):
    """Expect an error that names `facts`, after which nothing has changed."""
    with unchanged(opt, params), error_naming(*facts):
        yield
