"""The key of differentially private noise cannot be guessed, and is not shown."""

import functools
import pickle

import numpy as np
import pytest

import optimcore as oc
from optimcore.contrib import differentially_private_aggregate, dpsgd

PARAMS, GRADS, KEY = np.zeros(50), np.zeros((2, 50)), 987654321


def test_each_run_without_a_key_has_its_own_noise_and_resumes_it():
    tx = dpsgd(0.1, 1.0, 1.0)
    known = dpsgd(0.1, 1.0, 1.0, key=0)
    states = [tx.init(PARAMS), tx.init(PARAMS), known.init(PARAMS)]
    noises = [tx.update(GRADS, state)[0] for state in states]
    assert len({noise[0] for noise in noises}) == 3
    assert oc.tree.get(states[0], "rng_key").nbytes == 16
    resumed, _ = dpsgd(0.1, 1.0, 1.0).update(GRADS, pickle.loads(pickle.dumps(states[0])))
    np.testing.assert_array_equal(resumed, noises[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: dpsgd(0.1, 1.0, 1.0, KEY),
        lambda: oc.chain(differentially_private_aggregate(1.0, 1.0, seed=KEY)),
        lambda: oc.inject_hyperparams(dpsgd)(0.1, 1.0, 1.0, key=KEY),
        lambda: oc.inject_hyperparams(functools.partial(dpsgd, key=KEY))(0.1, 1.0, 1.0),
    ],
)
def test_a_given_key_is_not_printed(make):
    assert "<hidden>" in repr(make())
    assert str(KEY) not in repr(make()) + repr(make().update)


@pytest.mark.parametrize("keys", [{"key": KEY, "seed": KEY}, {"key": -KEY}, {"seed": str(KEY)}])
def test_an_error_does_not_show_the_key(keys):
    with pytest.raises((TypeError, ValueError), match=r"key|seed") as caught:
        dpsgd(0.1, 1.0, 1.0, **keys)
    assert str(KEY) not in str(caught.value)
