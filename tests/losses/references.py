"""Each loss of one example as its textbook defines it, in mpmath, with no care for rounding."""

import itertools

import numpy as np
from mpmath import mp

exp, log = np.frompyfunc(mp.exp, 1, 1), np.frompyfunc(mp.log, 1, 1)


def softmax(x):
    terms = exp(x)
    return terms / terms.sum()


def sigmoid(x):
    return 1 / (1 + exp(-x))


def cross_entropy(x, y):
    return -y @ log(softmax(x))


def binary_cross_entropy(x, y):
    return -y * log(sigmoid(x)) - (1 - y) * log(sigmoid(-x))


def focal(x, y, gamma=2):
    return (y * sigmoid(-x) + (1 - y) * sigmoid(x)) ** gamma * binary_cross_entropy(x, y)


def cosine(x, y):
    return x @ y / mp.sqrt((x @ x) * (y @ y))


def kl(x, y):
    return sum(p * (log(p) - log_q) for log_q, p in zip(x, y, strict=True) if p)


def generalized_kl(x, y):
    return kl(x, y) + sum(exp(x) - y)


def sparsemax(x, label):
    top = sorted(x, reverse=True)
    threshold = max((sum(top[:k]) - 1) / k for k in range(1, len(x) + 1))
    p = np.maximum(x - threshold, 0)
    return p @ x - x[label] + (1 - p @ p) / 2


def binary_sparsemax(x, y):
    z = -x if y else x
    return 0 if z <= -1 else z if z >= 1 else (z + 1) ** 2 / 4


def ctc(x, _frame_paddings, labels, _label_paddings, log_epsilon):
    probs = [softmax(frame) for frame in x[0]]
    return -log(
        sum(
            mp.fprod(frame[c] for frame, c in zip(probs, path, strict=True))
            for path in itertools.product(range(x.shape[2]), repeat=x.shape[1])
            if [c for c, _ in itertools.groupby(path) if c] == list(labels[0])
        )
    )


def overlaps(p, y):
    return 1 - ((p * y).sum(0) + 1) / ((p + y).sum(0) / 2 + 1)


def dice(x, y):
    return overlaps(np.array([softmax(pixel) for pixel in x[0]]), y[0])


def generalized_dice(x, y):
    weights = 1 / (y[0].sum(0) ** 2 + 1e-7)
    return weights @ dice(x, y) / weights.sum()


def ntxent(x, labels):
    """For three embeddings, of which the first two are the positive pair."""
    near = cosine(x[0], x[1])
    return sum(log(1 + exp((cosine(anchor, x[2]) - near) / 0.07)) for anchor in x[:2]) / 2


def triplet(x, positive, negative, margin=1, eps=1e-6):
    near, far = (mp.sqrt((x - y) @ (x - y) + eps) for y in (positive, negative))
    return max(near - far + margin, 0)


REFERENCES = {
    "squared_error": lambda x, y: (x - y) ** 2,
    "l2_loss": lambda x, y: (x - y) ** 2 / 2,
    "huber_loss": lambda x, y: (x - y) ** 2 / 2 if abs(x - y) < 1 else abs(x - y) - 0.5,
    "log_cosh": lambda x, y: log(mp.cosh(x - y)),
    "cosine_similarity": cosine,
    "cosine_distance": lambda x, y: 1 - cosine(x, y),
    "softmax_cross_entropy": cross_entropy,
    "safe_softmax_cross_entropy": cross_entropy,
    "ranking_softmax_loss": cross_entropy,
    "softmax_cross_entropy_with_integer_labels": lambda x, label: -log(softmax(x)[label]),
    "poly_loss_cross_entropy": lambda x, y: cross_entropy(x, y) + 2 * y @ (1 - softmax(x)),
    "sigmoid_binary_cross_entropy": binary_cross_entropy,
    "sigmoid_focal_loss": focal,
    "hinge_loss": lambda x, y: max(1 - x * y, 0),
    "perceptron_loss": lambda x, y: max(-x * y, 0),
    "sparsemax_loss": binary_sparsemax,
    "multiclass_hinge_loss": lambda x, label: max(x + (np.arange(3) != label)) - x[label],
    "multiclass_perceptron_loss": lambda x, label: max(x) - x[label],
    "multiclass_sparsemax_loss": sparsemax,
    "kl_divergence": kl,
    "kl_divergence_with_log_targets": lambda x, y: kl(x, exp(y)),
    "generalized_kl_divergence": generalized_kl,
    "convex_kl_divergence": generalized_kl,
    "make_fenchel_young_loss": lambda x, y: log(exp(x).sum()) - x @ y,
    "ctc_loss": ctc,
    "ctc_loss_with_forward_probs": ctc,
    "dice_loss": lambda x, y: dice(x, y).sum() / x.shape[-1],
    "binary_dice_loss": lambda x, y: overlaps(sigmoid(x[0]), y[0]),
    "multiclass_generalized_dice_loss": generalized_dice,
    "ntxent": ntxent,
    "triplet_margin_loss": triplet,
}
