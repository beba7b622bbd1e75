"""Every loss and its gradient in float32 against mpmath, near zero and at the ends of the range."""

import math

import numpy as np
import pytest
import scipy.special
import torch
from mpmath import mp

import optimcore as oc
from tests.losses.driver import Case
from tests.losses.references import REFERENCES

FLOAT32 = np.finfo(np.float32)
# `exp` of a rounded number near -87, the end of its range, is off by as many roundings.
RELATIVE = 100 * float(FLOAT32.eps)
SCALES = [1e-36, 1e-18, 1e-4, 0.3, 4, 18, 40, 1e4, 2e19, 1e38]
NUMBERS = [0, *(sign * x for x in [*SCALES, 0.9999, 80, 3e38] for sign in (1, -1))]
A, B, C = np.array([[1, -0.5, 0.25], [0.3, 0.9, -0.7], [-0.6, 0.2, 0.8]])
VECTORS = [scale * A for scale in SCALES] + [A + 1e6, np.array([1e30, 1e30, 0])]
FIRST, SECOND, _ = np.eye(3)
SOFT = np.array([0.7, 0.3, 0])
PIXELS = np.array([[[1.0, 0], [0, 1]]])


def each(predictions, *targets, **options):
    return [((x, y), options) for x in predictions for y in targets]


def ctc(labels):
    frames = np.array([[[-0.5, 1], [1, 0.25], [0.1, 0.9]]])
    rest = np.zeros((1, 3)), np.array([labels]), np.zeros((1, len(labels)))
    return [((scale * frames, *rest), {"log_epsilon": -math.inf}) for scale in SCALES]


REGRESSION = each(NUMBERS, 0.0, 0.3)
COSINE = each(VECTORS, A, -A, 1e-30 * B, 3e38 * B, A + 1e-3 * B) + each([[1, 1e-9, 0]], FIRST)
SOFTMAX = each(VECTORS, FIRST, SECOND, SOFT) + each([[3e38, -3e38, 0]], FIRST, SECOND)
INDICES = each([*VECTORS, [3e38, -3e38, 0]], 0, 1)
LOGS = [scipy.special.log_softmax(x) for x in VECTORS]
KL = each(LOGS, FIRST, SOFT) + [((x, np.exp(x)), {}) for x in LOGS]
GENERALIZED = KL + each([x for x in VECTORS if x.max() < 80], np.ones(3), 1e-30 * SOFT, 1e30 * SOFT)
DICE = each([scale * (PIXELS - 0.4) for scale in SCALES], PIXELS, 1 - PIXELS)
INPUTS = {
    **dict.fromkeys(["squared_error", "l2_loss", "huber_loss", "log_cosh"], REGRESSION),
    **dict.fromkeys(["cosine_similarity", "cosine_distance"], COSINE),
    "softmax_cross_entropy": SOFTMAX,
    "safe_softmax_cross_entropy": SOFTMAX,
    "ranking_softmax_loss": SOFTMAX,
    "poly_loss_cross_entropy": SOFTMAX,
    "make_fenchel_young_loss": each(VECTORS[:-2], SECOND, SOFT),
    "softmax_cross_entropy_with_integer_labels": INDICES,
    "sigmoid_binary_cross_entropy": each(NUMBERS, 0.0, 1.0, 0.3),
    "sigmoid_focal_loss": each(NUMBERS, 0.0, 1.0, 0.3) + each(NUMBERS, 1.0, gamma=0.5),
    **dict.fromkeys(["hinge_loss", "perceptron_loss"], each(NUMBERS, -1.0, 1.0)),
    "sparsemax_loss": each(NUMBERS, 0.0, 1.0),
    # Beside the margin of 1, the tiniest scores tie, and share the slope.
    "multiclass_hinge_loss": each(VECTORS[2:], 0, 1),
    "multiclass_perceptron_loss": INDICES,
    "multiclass_sparsemax_loss": INDICES + each([[0.9999, 0, -3]], 0),
    "kl_divergence": KL,
    "kl_divergence_with_log_targets": each(LOGS, LOGS[3]) + [((x, x), {}) for x in LOGS],
    **dict.fromkeys(["generalized_kl_divergence", "convex_kl_divergence"], GENERALIZED),
    "ctc_loss": ctc([1, 1]) + ctc([1]),
    "ctc_loss_with_forward_probs": ctc([1, 1]),
    **dict.fromkeys(["dice_loss", "multiclass_generalized_dice_loss"], DICE),
    "binary_dice_loss": each([x[None] for x in VECTORS], np.array([[1.0, 0, 1]]), SECOND[None]),
    "ntxent": each([s * np.array([A, B, C])[:, :2] for s in SCALES], np.array([0, 0, 1]))
    + each([np.array([A, A + B / 9, -A + C])[:, :2]], np.array([0, 0, 1])),
    "triplet_margin_loss": [
        ((scale * A, scale * C, scale * B), options)
        for scale in SCALES
        for options in ({}, {"margin": 0, "eps": 0})
    ],
}


def in_float32(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def exactly(reference, args, options):
    """Return the loss and then its gradient, by central differences, as one row of floats."""

    def at(x):
        return reference(x[()], *(arg[()] for arg in args[1:]), **options)

    step = mp.mpf(2) ** -200
    units = np.eye(args[0].size, dtype=object).reshape(args[0].size, *args[0].shape)
    slopes = [
        (at(np.asarray(args[0] + unit * step)) - at(np.asarray(args[0] - unit * step))) / (2 * step)
        for unit in units
    ]
    return np.array([at(args[0]), *slopes], float)


def precise(array):
    return np.vectorize(mp.mpf, [object])(array.astype(float)) if array.dtype.kind == "f" else array


def sensitivity(reference, args, options, expected):
    """Return how far the results move in all, as each input but a 0 or 1 moves by two roundings."""
    total = np.zeros_like(expected)
    for position, arg in enumerate(args):
        for index in np.ndindex(arg.shape):
            if arg.dtype == object and arg[index] not in (0, 1, -1):
                moved = [each.copy() for each in args]
                moved[position][index] *= 1 + 2 * float(FLOAT32.eps)
                total += abs(exactly(reference, moved, options) - expected)
    return total


def test_no_public_loss_is_missing():
    public = set(oc.losses.__all__) - {"value_and_grad", "smooth_labels"}
    assert set(INPUTS) == set(REFERENCES) == {n for n in public if callable(getattr(oc.losses, n))}


@pytest.mark.parametrize("name", INPUTS)
@mp.workprec(600)
def test_float32_is_as_accurate_as_its_inputs(name):
    loss, reference, wrong = getattr(oc.losses, name), REFERENCES[name], []
    if name == "make_fenchel_young_loss":
        loss = loss(scipy.special.logsumexp, grad_fn=scipy.special.softmax)
    for (predictions, *rest), options in INPUTS[name]:
        given = [np.asarray(predictions, np.float32), *map(in_float32, rest)]
        args = [precise(array) for array in given]
        expected = exactly(reference, args, options)
        overflows = abs(expected) > FLOAT32.max
        with np.errstate(over="ignore" if overflows.any() else "raise"):
            value, gradient = oc.losses.value_and_grad(loss)(*given, **options)
        actual = np.append(value, gradient).astype(float)
        errors = np.where(
            overflows & (actual == np.copysign(np.inf, expected)), 0, actual - expected
        )
        # CTC adds up the probabilities of a label's several alignments, and rounds that sum near 1.
        has_alignments = name == "ctc_loss" and given[2].size == 1
        least = float(FLOAT32.eps if has_alignments else FLOAT32.smallest_normal)
        excess = abs(errors) - RELATIVE * abs(expected) - least
        if not (
            np.all(excess <= 0) or np.all(excess <= sensitivity(reference, args, options, expected))
        ):
            wrong.append(f"{given}, {options}: {actual}, not {expected}")
    assert not wrong, "\n".join(wrong)


rng = np.random.default_rng(0)
ROWS = rng.normal(size=(500, 7)) * np.geomspace(1e-3, 30, 500)[:, None]
LOG_PROBS = scipy.special.log_softmax(ROWS, axis=-1)
BEST = ROWS.argmax(axis=-1)
ONE_HOT = np.eye(7)[BEST]


@pytest.mark.parametrize(
    ("case", "low", "high"),
    [
        (Case("cosine_similarity", np.array([2.0, 3]), np.array([2.0, 3])), 1 - 1e-6, 1),
        (Case("cosine_similarity", ROWS, ROWS), 1 - 1e-6, 1),
        (Case("cosine_similarity", ROWS, -3 * ROWS), -1, -1 + 1e-6),
        (Case("cosine_distance", ROWS, 3 * ROWS), 0, 1e-12),
        (Case("cosine_distance", ROWS, -ROWS), 2 - 1e-6, 2),
        (Case("kl_divergence", LOG_PROBS, np.exp(LOG_PROBS)), 0, 1e-6),
        (Case("kl_divergence_with_log_targets", LOG_PROBS * (1 - 1e-7), LOG_PROBS), 0, 1e-6),
        (Case("generalized_kl_divergence", LOG_PROBS, np.exp(LOG_PROBS)), 0, 1e-12),
        (Case("log_cosh", 1e-7 * ROWS), 0, 1e-9),
        (Case("multiclass_sparsemax_loss", 0.9999 * ONE_HOT + 1e-6 * ROWS, BEST), 0, 1e-6),
        (Case("softmax_cross_entropy_with_integer_labels", ROWS, BEST, where=ROWS < 9), 0, 2),
        (Case("dice_loss", ONE_HOT * (1 + 1e-6), ONE_HOT, apply_softmax=False), 0, 0),
    ],
    ids=str,
)
def test_rounding_takes_no_loss_out_of_its_range(case, low, high):
    def on_torch(predictions, *args, **kwargs):
        losses = case.loss(predictions.requires_grad_(), *args, **kwargs)
        losses.mean().backward()
        predictions.requires_grad_(False)
        return losses.detach().numpy(), predictions.grad

    losses, by_backward = case.call(on_torch, torch.asarray, "float32")
    for each in (losses, case.call(case.loss, dtype="float32"), case.jitted(case.loss, "float32")):
        assert low <= each.min() <= each.max() <= high
    # Holding a loss in its range must not cut its slope.
    _, gradient = case.call(oc.losses.value_and_grad(case.loss), dtype="float32")
    np.testing.assert_allclose(by_backward, gradient, rtol=1e-4, atol=1e-6)
