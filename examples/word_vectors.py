"""Learn word vectors from Python's own documentation: skip-gram with negative sampling, in NumPy.

A batch uses few rows of the two tables. Their gradients are `oc.Rows`, and the optimizer is lazy,
so a step costs only those rows.

pip install tqdm
python examples/word_vectors.py
python examples/word_vectors.py thread unicode   # other words to look up
"""

import argparse
import os
import re
import sys
import sysconfig
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

# Matrices this small gain little from BLAS's threads, and on a busy machine they lose a lot.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from tqdm import trange

import optimcore as oc

WIDTH, WINDOW = 48, 5
BATCH, NEGATIVES = 512, 32
LEAST_COUNT, COMMON_SHARE = 15, 3e-4
QUERIES = ["file", "socket", "integer", "exception", "lock", "month", "three", "true"]


def read_words():
    """Return the words of the help texts and of the standard library's docstrings."""
    library = Path(sysconfig.get_path("stdlib"))
    packages = set(sys.stdlib_module_names) - {"encodings", "idlelib", "pydoc_data", "turtledemo"}
    paths = [path for name in packages for path in (library / name).rglob("*.py")]
    texts = list(topics.values())
    for path in sorted([*library.glob("*.py"), *paths]):
        texts += path.read_text("utf-8", "replace").split('"""')[1::2]
    return re.findall(r"[a-z]{2,}", " ".join(texts).lower())


def make_pairs(tokens, shares, rng):
    """Return each word with each of its neighbours, after dropping most of the commonest words."""
    tokens = tokens[rng.random(len(tokens)) < np.sqrt(COMMON_SHARE / shares)[tokens]]
    pairs = np.hstack([(tokens[:-gap], tokens[gap:]) for gap in range(1, WINDOW + 1)])
    return np.hstack([pairs, pairs[::-1]]).T


def loss_and_grads(params, words, contexts, negatives):
    """Each word should score high with its context, and low with the negatives, which all share."""
    word = params["words"][words]
    context, negative = params["contexts"][contexts], params["contexts"][negatives]
    near, far = np.einsum("ij,ij->i", word, context)[:, None], word @ negative.T
    near, far = 1 / (1 + np.exp(-near)), 1 / (1 + np.exp(-far))
    weight = 5 / NEGATIVES  # Together they count as word2vec's five.
    loss = -np.log(near + 1e-7).sum() - weight * np.log(1 - far + 1e-7).sum()

    d_near, d_far = (near - 1) / BATCH, weight * far / BATCH
    # A row may be listed many times; the optimizer adds its gradients up.
    return loss / BATCH, {
        "words": oc.Rows(words, d_near * context + d_far @ negative),
        "contexts": oc.Rows(
            np.concatenate([contexts, negatives]), np.vstack([d_near * word, d_far.T @ word])
        ),
    }


def nearest(vectors, index, count=6):
    """Return the rows that have the largest cosine with this one."""
    vectors = vectors - vectors.mean(axis=0)
    cosines = vectors @ vectors[index] / np.linalg.norm(vectors, axis=1)
    return np.argsort(-cosines)[1 : count + 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*", default=QUERIES, help="the words to look up")
    parser.add_argument("--steps", type=int, default=6000)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    text = read_words()
    vocabulary = [word for word, count in Counter(text).most_common() if count >= LEAST_COUNT]
    row_of = {word: row for row, word in enumerate(vocabulary)}
    if unknown := [word for word in args.words if word not in row_of]:
        parser.error(f"too rare in the text, or not in lower case: {', '.join(unknown)}")
    tokens = np.array([row_of[word] for word in text if word in row_of], np.int32)
    shares = np.bincount(tokens) / len(tokens)
    print(f"{len(tokens):,} words, of which {len(vocabulary):,} differ")

    rng = np.random.default_rng(0)
    pairs = make_pairs(tokens, shares, rng)
    noise = rng.choice(len(shares), (args.steps, NEGATIVES), p=shares**0.75 / sum(shares**0.75))
    shape = len(vocabulary), WIDTH
    params = {
        "words": rng.standard_normal(shape, np.float32) / WIDTH,
        "contexts": np.zeros(shape, np.float32),
    }
    opt = oc.Adam(params, lr=oc.linear_schedule(0.02, 0.0, args.steps), lazy=True)

    losses = []
    for step in (bar := trange(args.steps)):
        words, contexts = pairs[rng.integers(len(pairs), size=BATCH)].T
        loss, grads = loss_and_grads(params, words, contexts, noise[step])
        opt.step(grads)
        losses.append(loss)
        if step % 100 == 0:
            bar.set_postfix(loss=f"{np.mean(losses[-100:]):.3f}", refresh=False)

    print(f"loss: {losses[0]:.3f} -> {np.mean(losses[-100:]):.3f}\n")
    for word in args.words:
        print(f"{word:>12}:", *(vocabulary[i] for i in nearest(params["words"], row_of[word])))


if __name__ == "__main__":
    main()
