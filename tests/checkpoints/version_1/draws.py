"""The noise that release 0.1.0 drew for a key and a count.

With it, a resumed run reaches the recorded weights only if its key and its count were restored.
"""

from unittest import mock

import numpy as np

import optimcore as oc
from optimcore.arrays import randomness


def _normal(key, position, count, shape, dtype):
    seed = np.random.SeedSequence(key, spawn_key=[position, count])
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def _draw_like(tree, key, count):
    positions = iter(range(len(oc.tree.leaves(tree))))
    return oc.tree.map(
        lambda x: oc.call(_normal, key, next(positions), count, x.shape, x.dtype), tree
    )


def old_draws():
    """Return a context, or a decorator, under which rules draw that noise."""
    return mock.patch.object(randomness, "draw_like", _draw_like)
