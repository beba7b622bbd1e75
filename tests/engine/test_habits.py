"""Whatever habits a rule's author has, the result is the eager one: fused, or with a warning."""

import math
import warnings

import numpy as np
import pytest

import optimcore as oc
from tests.engine.helpers import assert_trees_close, run

HABITS = {
    "math of the count": lambda g, p, t: g / math.sqrt(t),
    "numpy of the count": lambda g, p, t: g * np.sqrt(t) * np.minimum(t, 2) * np.power(0.9, t),
    "builtin min and max": lambda g, p, t: g * min(t, 2) / max(t, 2.5),
    "builtin sum and abs": lambda g, p, t: sum([g, abs(p)]) * abs(-t),
    "a list by the count": lambda g, p, t: g * [0.1, 0.2, 0.3, 0.4][t],
    "a dict by the count": lambda g, p, t: g * {1: 0.5}.get(t, 0.1),
    "an array by the count": lambda g, p, t: g * np.linspace(0, 1, 5)[t],
    "a loop over the count": lambda g, p, t: sum(g for _ in range(t)),
    "membership": lambda g, p, t: g if t in (1, 3) else -g,
    "integer powers": lambda g, p, t: g * t**2 / 2**t * (-1) ** t,
    "divmod": lambda g, p, t: g * divmod(t, 2)[1] + t // 2.0,
    "round and int": lambda g, p, t: g * round(t / 2) * int(t / 2),
    "shifts": lambda g, p, t: g * (1 << t) * (t >> 1),
    "bool arithmetic": lambda g, p, t: g * ((t > 1) + (t > 2)) * (not t > 2),
    "numpy norm": lambda g, p, t: g / np.linalg.norm(g) / np.linalg.norm(p, ord=1),
    "numpy clip": lambda g, p, t: (
        np.clip(g, -0.1, 0.1) + p.clip(0, None) + np.clip(g, a_min=0, a_max=1)
    ),
    "numpy where": lambda g, p, t: np.where(g > 0, 1.0, -1.0) + np.where(t > 1, g, p),
    "positional axes": lambda g, p, t: g.sum(0) + np.mean(p, 1, keepdims=True) + g.max(1)[:, None],
    "positional dtype": lambda g, p, t: g * np.sum(g, None, np.float64),
    "statistics": lambda g, p, t: (g - g.mean()) / g.std() + np.median(p) + np.var(p),
    "flat products": lambda g, p, t: g * np.dot(g.ravel(), p.flatten()) / np.vdot(p, p),
    "einsum and outer": lambda g, p, t: (
        np.einsum("ij,ij->i", g, p)[:, None] + np.outer(g[:, 0], p[0])
    ),
    "masked assignment": lambda g, p, t: _with_negatives_zeroed(g.copy()),
    "a mask as index": lambda g, p, t: g * g[g > 0].mean(),
    "float of a norm": lambda g, p, t: g / float((g**2).sum()),
    "item": lambda g, p, t: g * g.max().item(),
    "out": lambda g, p, t: np.multiply(g, 2, out=np.empty(g.shape, g.dtype)),
    "in place on a constant": lambda g, p, t: _added_to(np.ones(g.shape, g.dtype), g),
    "in place on a sum": lambda g, p, t: g * _added_to(g.sum(), 1),
    "nan_to_num": lambda g, p, t: np.nan_to_num(np.sqrt(g)),
    "like functions": lambda g, p, t: (
        np.zeros_like(g) + np.full_like(p, t) + np.ones_like(g, dtype=int)
    ),
    "attributes": lambda g, p, t: g * g.itemsize / len(g) * g.dtype.type(0.5) * g.transpose().T,
    "finfo": lambda g, p, t: g + np.finfo(g.dtype).eps,
    "allclose": lambda g, p, t: p if np.allclose(g, 0) else g,
    "isinstance": lambda g, p, t: g * (2 if isinstance(t, int) else 3),
    "isinstance of an array": lambda g, p, t: g if isinstance(g, np.ndarray) else -g,
    "isscalar": lambda g, p, t: g * (2 if np.isscalar(t) else 3),
    "logic": lambda g, p, t: g * ((g > 0) ^ (p > 0)) * np.logical_and(g, p),
    "a complex detour": lambda g, p, t: np.fft.ifft(np.fft.fft(g) * 0.5).real + (g * 1j).imag,
    "heaviside and sign": lambda g, p, t: np.heaviside(g, 0.5) * np.sign(t - 2) * np.copysign(1, p),
}


def _with_negatives_zeroed(x):
    x[x < 0] = 0
    return x


def _added_to(x, y):
    x += y
    return x


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", HABITS)
def test_the_result_is_the_eager_one(name, dtype):
    def update(grads, count, params):
        steps = [0.1 * HABITS[name](g, p, count + 1) for g, p in zip(grads, params, strict=True)]
        return steps, count + 1

    rule, shapes = oc.GradientTransformation(lambda params: 0, update), [(4, 5), (3, 3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        params, optimizer = run(rule, shapes, dtype)
    assert_trees_close(params, run(rule, shapes, dtype, fused=False)[0])
    assert len(caught) == (not optimizer.step_info().fused)
