"""Calls of the losses for regression and classification, which between them use each argument."""

import numpy as np
from scipy.special import log_softmax, softmax

from tests.losses.driver import Case

rng = np.random.default_rng(0)
SHAPE = (2, 3, 4)
X, Y = 2 * rng.normal(size=(2, *SHAPE))
LARGE = 1e4 * np.sign(X) + np.round(4 * Y) / 4  # Exact in float32.
WHOLE = np.round(X / 2)  # Lands on the kinks, and ties the classes.
PROBS = softmax(Y, axis=-1)
WEIGHTS = PROBS * (rng.random(SHAPE) < 0.7)  # With zeros, and no sum of 1.
LABELS = rng.integers(4, size=SHAPE[:2])
ONE_HOT = np.eye(4)[LABELS]
BITS = rng.integers(2, size=SHAPE)
SIGNS = 2 * BITS - 1
PER_CLASS = np.array([0.0, 0.25, 0.5, 1.0])
EXAMPLES = np.array([[True, False, True], [True, True, False]])
MASK = (rng.random(SHAPE) < 0.7) & EXAMPLES[..., None]
IMPOSSIBLE = np.where((ONE_HOT == 0) & (BITS == 0), -np.inf, X)  # Never at a label.
INTEGER_LABELS = "softmax_cross_entropy_with_integer_labels"

REGRESSION = [
    Case("squared_error", X, Y),
    Case("l2_loss", X, Y),
    Case("l2_loss", X, note="no-targets"),
    Case("huber_loss", X, Y),
    Case("huber_loss", WHOLE, 0.0, note="kinks"),
    Case("huber_loss", X, Y[0, 0], delta=PER_CLASS),
    Case("log_cosh", X, Y),
    Case("log_cosh", LARGE, note="large"),
    Case("cosine_similarity", X, Y),
    Case("cosine_similarity", X, Y, axis=(0, 2), where=MASK | (BITS == 1)),
    Case("cosine_similarity", WHOLE, Y[0, 0], epsilon=2.0, note="kinks"),
    Case("cosine_distance", X, Y, epsilon=9.0, axis=0, where=MASK),
    Case("cosine_distance", X, Y, axis=None),
]
SOFTMAX = [
    Case("softmax_cross_entropy", X, WEIGHTS),
    Case("softmax_cross_entropy", LARGE, PROBS[0, 0], note="large"),
    Case("softmax_cross_entropy", X, PROBS, axis=(0, 2), where=MASK),
    Case("softmax_cross_entropy", X, ONE_HOT, where=EXAMPLES),
    Case("softmax_cross_entropy", X, PROBS, axis=None),
    Case("safe_softmax_cross_entropy", IMPOSSIBLE, ONE_HOT),
    Case(INTEGER_LABELS, X, LABELS),
    Case(INTEGER_LABELS, LARGE, LABELS, note="large"),
    Case(INTEGER_LABELS, IMPOSSIBLE, LABELS, note="impossible"),
    Case(INTEGER_LABELS, X, np.argmax(MASK * PROBS, axis=-1), where=MASK),
    Case(INTEGER_LABELS, X, BITS[:, 0] + 1, axis=1, where=BITS[:, 1] == 1),
    Case(
        INTEGER_LABELS,
        X,
        np.argmax((MASK * PROBS).transpose(1, 2, 0).reshape(3, 8), axis=1),
        axis=(2, 0),
        where=MASK,
        note="two-axes",
    ),
    Case("poly_loss_cross_entropy", LARGE, ONE_HOT, note="large"),
    Case("poly_loss_cross_entropy", X, WEIGHTS, epsilon=-0.5, axis=(0, 2), where=MASK),
    Case("poly_loss_cross_entropy", X, PROBS, epsilon=Y[:, 0], axis=1),
]
SIGMOID = [
    Case("sigmoid_binary_cross_entropy", WHOLE, PROBS),
    Case("sigmoid_binary_cross_entropy", LARGE, BITS == 1, note="large"),
    Case("sigmoid_focal_loss", X, WEIGHTS),
    Case("sigmoid_focal_loss", LARGE, BITS, alpha=0.25, gamma=0.5, note="large"),
    Case("sigmoid_focal_loss", WHOLE, BITS, alpha=PER_CLASS, gamma=3 * PER_CLASS),
]
MARGINS = [
    Case(name, scores, labels, note=note)
    for name, labels in {
        "hinge_loss": SIGNS,
        "perceptron_loss": SIGNS,
        "sparsemax_loss": BITS,
        "multiclass_hinge_loss": LABELS,
        "multiclass_perceptron_loss": LABELS,
    }.items()
    for note, scores in {"": X, "kinks": WHOLE}.items()
] + [
    Case("multiclass_sparsemax_loss", scores.reshape(6, 4), LABELS.ravel(), note=note)
    for note, scores in {
        "": X / 4,
        "kinks": WHOLE,
        "large": LARGE,
        "impossible": IMPOSSIBLE,
    }.items()
]
DIVERGENCES = [
    Case("kl_divergence", log_softmax(X, axis=-1), WEIGHTS),
    Case("kl_divergence", X, PROBS, axis=(0, 1), where=PER_CLASS > 0),
    Case("kl_divergence_with_log_targets", X, Y, axis=1, where=MASK),
    Case("generalized_kl_divergence", X, WEIGHTS, axis=None, where=MASK),
]
CASES = REGRESSION + SOFTMAX + SIGMOID + MARGINS + DIVERGENCES
