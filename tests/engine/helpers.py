"""Run one rule fused and eagerly, on the same numbers."""

import numpy as np

import optimcore as oc

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}


def to_host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def assert_trees_close(actual, expected, tolerance=None):
    for ours, theirs in zip(oc.tree.leaves(actual), oc.tree.leaves(expected), strict=True):
        assert type(ours) is type(theirs)
        ours, theirs = to_host(ours), to_host(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        limit = TOLERANCES.get(ours.real.dtype.name, 0) if tolerance is None else tolerance
        wide = np.complex128 if ours.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(ours.astype(wide), theirs.astype(wide), rtol=limit, atol=limit)


def leafwise(formula):
    """A rule from `formula(xp, g, p, m) -> (update, m)`, with one slot `m` and a count."""

    def init(params):
        return {"count": 0, "m": oc.tree.zeros_like(params)}

    def update(grads, state, params=None):
        xp = oc.array_namespace(grads)
        results = [formula(xp, *leaves) for leaves in zip(grads, params, state["m"], strict=True)]
        updates, slots = map(list, zip(*results, strict=True))
        return updates, {"count": state["count"] + 1, "m": slots}

    return oc.GradientTransformation(init, update)


def run(rule, shapes, dtype="float64", steps=3, xp=np, **options):
    rng = np.random.default_rng(0)

    def draw():
        return [xp.asarray(rng.normal(size=shape).astype(dtype)) for shape in shapes]

    params = draw()
    optimizer = oc.Optimizer(params, rule, **options)
    for _ in range(steps):
        optimizer.step(draw())
    return params, optimizer


def assert_fuses_to_eager(rule, shapes=((5, 7), (19,), ()), dtype="float64", **options):
    """Return the fused optimizer, once it has given the eager one's numbers."""
    params, fused = run(rule, shapes, dtype, fused=True, **options)
    expected, eager = run(rule, shapes, dtype, fused=False, **options)
    tolerance = TOLERANCES[np.dtype(dtype).name]
    assert_trees_close((params, fused.state), (expected, eager.state), tolerance)
    return fused
