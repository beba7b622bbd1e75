"""Losses and the other tools give NumPy's numbers on CuPy, and leave their results there."""

import numpy as np
import pytest

import optimcore as oc
from tests.cupy_suite.device import cp

SCORES = np.random.default_rng(0).normal(size=(4, 3))
LABELS = np.array([2, 0, 1, 1])
WITH_GRADIENT = oc.losses.value_and_grad

CALLS = {
    "cross-entropy": lambda x: WITH_GRADIENT(oc.softmax_cross_entropy_with_integer_labels)(
        x, LABELS
    ),
    "focal": lambda x: WITH_GRADIENT(oc.sigmoid_focal_loss)(x, SCORES > 0),
    "huber": lambda x: WITH_GRADIENT(oc.huber_loss)(x, 0.5),
    "cosine": lambda x: WITH_GRADIENT(oc.cosine_distance)(x, SCORES[0]),
    "assignment": oc.assignment.hungarian_algorithm,
    "perturbed": lambda x: [oc.perturbations.make_perturbed_fun(lambda y: y.max(), 3).grad(0, x)],
}


@pytest.mark.parametrize("name", CALLS)
def test_as_on_numpy(name):
    for ours, expected in zip(CALLS[name](cp.asarray(SCORES)), CALLS[name](SCORES), strict=True):
        assert isinstance(ours, cp.ndarray)
        np.testing.assert_allclose(ours.get(), expected, rtol=1e-12)


def test_a_label_out_of_range_is_found_on_the_device():
    with pytest.raises(ValueError, match="3 was found"):
        oc.softmax_cross_entropy_with_integer_labels(cp.asarray(SCORES), cp.asarray(LABELS + 1))
