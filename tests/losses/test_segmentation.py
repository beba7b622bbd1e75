"""Dice losses against optax and `jax.grad`."""

import functools

import jax
import numpy as np
import optax
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import optimcore as oc
from tests.losses import driver
from tests.losses.driver import Case

rng = np.random.default_rng(0)
LOGITS, TARGETS = rng.normal(size=(2, 4, 5, 3)), np.eye(3)[rng.integers(0, 3, (2, 4, 5))]
PROBS, WEIGHTS = scipy.special.softmax(LOGITS, axis=-1), np.array([0.5, 2.0, 1.25])
SCORES, MASK = LOGITS[..., 0], TARGETS[..., 0]
dice = functools.partial(Case, "dice_loss")
binary = functools.partial(Case, "binary_dice_loss")
generalized = functools.partial(Case, "multiclass_generalized_dice_loss")
CASES = [
    dice(LOGITS, TARGETS, class_weights=WEIGHTS, ignore_background=True, alpha=0.2, beta=0.9),
    generalized(LOGITS, TARGETS, smooth=0.1, ignore_background=True),
    binary(SCORES, MASK, smooth=0.1),
    dice(LOGITS, TARGETS),
    dice(LOGITS, TARGETS, smooth=WEIGHTS, alpha=WEIGHTS / 2, beta=1 - WEIGHTS / 2),
    dice(1e4 * LOGITS, TARGETS, note="huge"),
    dice(LOGITS, PROBS[::-1], smooth=0.0, reduction="sum"),
    dice(LOGITS, TARGETS, reduction="none", ignore_background=True, axis=(0, -2)),
    dice(LOGITS, TARGETS, axis=-1),
    dice(LOGITS, TARGETS, reduction="none", axis=(0, 1, 2, 3)),
    dice(LOGITS[0, 0], TARGETS[0, 0], note="no pixel axes"),
    dice(SCORES, MASK[..., None], ignore_background=True),
    binary(1e4 * SCORES[..., None], MASK, note="huge"),
    generalized(LOGITS, TARGETS * [1, 1, 0], note="absent class"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    "check", [driver.check_against_optax, driver.check_libraries, driver.check_16_bit]
)
def test_numbers(check, case):
    check(case)


@pytest.mark.parametrize("case", CASES[:3], ids=str)
def test_under_jax(case):
    driver.check_under_jax(case)


@pytest.mark.parametrize("make", [dice, generalized])
def test_probabilities_as_predictions(make):
    case = make(PROBS, TARGETS, apply_softmax=False)

    def peer(*args, **kwargs):
        # optax's check of the sums cannot be traced, and they are right here.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax.numpy, "allclose", lambda *_, **__: True)
            return getattr(optax.losses, case.name)(*args, **kwargs)

    driver.check_against_optax(case, peer)
    driver.check_libraries(case)
    assert case.call(case.loss, dtype="float16").dtype == "float32"


def test_binary_probabilities_as_predictions():
    def peer(probs, targets, apply_sigmoid):
        return optax.losses.binary_dice_loss(jax.scipy.special.logit(probs), targets)

    driver.check_against_optax(binary(PROBS[..., 0], MASK, apply_sigmoid=False), peer)


def test_an_empty_region_predicted_empty_costs_nothing_without_smoothing():
    value, gradient = oc.losses.value_and_grad(oc.losses.binary_dice_loss)(
        np.full((2, 3), -1e4), np.zeros((2, 3)), smooth=0
    )
    assert value == 0
    assert not gradient.any()


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=4).map(tuple),
    st.sampled_from(["float16", "float32", "float64"]),
    st.sampled_from([dice, binary, generalized]),
)
def test_gradient_is_like_the_predictions(shape, dtype, make):
    _, gradient = oc.losses.value_and_grad(make().loss)(np.ones(shape, dtype), np.ones(shape, bool))
    assert (gradient.shape, gradient.dtype) == (shape, dtype)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (dice(1.0, 1.0), "batch, ..., classes"),
        (dice(LOGITS, TARGETS.argmax(-1)), "one-hot"),
        (dice(LOGITS, TARGETS[:1]), "targets must have shape"),
        (dice(LOGITS, 255 * TARGETS), r"in \[0, 1\], but 255"),
        (dice(LOGITS, TARGETS, class_weights=WEIGHTS[:1]), "one for each class"),
        (dice(LOGITS, TARGETS, class_weights=WEIGHTS, axis=-1), "leave out the last axis"),
        (dice(LOGITS, TARGETS, axis=4), "axis must name"),
        (dice(LOGITS, TARGETS, reduction="max"), "reduction must be"),
        (dice(LOGITS, TARGETS, smooth=-1), "smooth must be"),
        (dice(PROBS / 2, TARGETS, apply_softmax=False), "sum over the classes"),
        (binary(SCORES, MASK, apply_sigmoid=False), "must be probabilities"),
        (binary(SCORES, MASK[..., :1]), "targets must have shape"),
        (generalized(SCORES, MASK[..., None]), "targets must have shape"),
    ],
    ids=str,
)
def test_bad_input(case, message):
    with pytest.raises(ValueError, match=message):
        case.call(case.loss)
