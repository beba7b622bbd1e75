"""Library calls that are skipped, and that are batched."""

import numpy as np
import pytest

import optimcore as oc
from tests.engine.helpers import assert_fuses_to_eager, assert_trees_close, leafwise, run


@pytest.fixture
def decomposed(monkeypatch):
    """The shape of each array that `eigh` is given."""
    shapes, real = [], np.linalg.eigh

    def eigh(x):
        shapes.append(x.shape)
        return real(x)

    eigh.__module__ = real.__module__
    monkeypatch.setattr(np.linalg, "eigh", eigh)
    return shapes


def refreshing(choose):
    """Every third step of a tensor takes new eigenvalues."""

    def update(g, state, p=None):
        xp, (count, values) = oc.array_namespace(g), state
        values = choose(xp, count % 3 == 0, lambda: xp.linalg.eigh(g @ g.T)[0], values)
        return -0.01 * g * values, (count + 1, values)

    return oc.per_leaf(oc.GradientTransformation(lambda p: (0, np.zeros(len(p))), update))


def by_cond(xp, due, new, old):
    return oc.cond(due, new, lambda: old)


CHOICES = [
    by_cond,
    lambda xp, due, new, old: oc.cond(xp.logical_not(due), lambda: old, new),
    lambda xp, due, new, old: xp.where(due, new(), old),
]


@pytest.mark.parametrize("choose", CHOICES)
def test_a_call_that_is_not_selected_is_skipped(choose, decomposed):
    shapes = [(2, 2), (3, 3), (4, 4)]
    assert_fuses_to_eager(refreshing(choose), shapes, steps=7)
    params, opt = run(refreshing(choose), shapes, steps=1, fused=True)
    decomposed.clear()
    for _ in range(9):
        opt.step(params)
    assert sorted(decomposed) == sorted(shapes * 3)
    assert opt.step_info().traces == 1


def test_a_batch_leaves_out_the_members_that_are_not_due(decomposed):
    def trained(fused):
        rng = np.random.default_rng(0)
        params, opt = run(refreshing(by_cond), [(3, 3)] * 4, steps=1, fused=fused)
        decomposed.clear()
        for step in range(12):
            grads = list(rng.normal(size=(4, 3, 3)))
            opt.step([None if step == i < 2 else g for i, g in enumerate(grads)])
        return params, opt.state, sum(np.prod(x[:-2]) for x in decomposed), set(decomposed)

    fused, eager = trained(True), trained(False)
    assert_trees_close(fused[:2], eager[:2])
    assert fused[2:] == (2 * 3 + 2 * 4, {(2, 3, 3)})


def test_a_condition_on_the_data_skips_too(decomposed):
    rule = leafwise(
        lambda xp, g, p, m: (oc.cond(xp.sum(g) > 0, lambda: xp.linalg.eigh(g)[1], lambda: g), m)
    )
    _, opt = run(rule, [(2, 2), (3, 3)], fused=True)
    decomposed.clear()
    opt.step([np.ones((2, 2)), -np.ones((3, 3))])
    assert decomposed == [(2, 2)]
    assert_fuses_to_eager(rule, [(2, 2), (3, 3), (3, 3)], steps=8)


def test_a_value_that_leaks_from_a_side_is_always_computed():
    def formula(xp, g, p, m):
        made = []

        def product():
            if not made:
                made.append(g @ g)
            return made[0]

        return oc.cond(xp.sum(g) > 0, product, lambda: -g) + product(), m

    assert_fuses_to_eager(leafwise(formula), [(3, 3)] * 2, steps=8)


def test_a_users_call_runs_only_in_the_side_that_is_taken():
    seen = []

    def rate(count):
        seen.append(count)
        return 0.1

    def update(g, count, p=None):
        return oc.cond(count % 3 == 1, lambda: oc.call(rate, count) * g, lambda: -g), count + 1

    rule = oc.per_leaf(oc.GradientTransformation(lambda p: 0, update))
    _, opt = run(rule, [(3,)] * 2, steps=6)
    assert opt.step_info().fused
    assert seen == [1, 1, 4, 4]
    assert_fuses_to_eager(rule, steps=6)


def newton_schulz(xp, g, p, m):
    x = m = 0.9 * m + g
    for _ in range(2):
        x = 0.1 * x - 0.01 * (x @ x.T) @ x
    q, r = xp.linalg.qr(x)
    return q @ r, m


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_equal_calls_are_batched(dtype):
    def calls(shapes):
        opt = assert_fuses_to_eager(leafwise(newton_schulz), shapes, dtype)
        return {name: opt.step_info().library_calls[name] for name in ("matmul", "qr")}

    assert calls([(4, 3), (3, 3)] * 5) == calls([(4, 3), (3, 3)]) == {"matmul": 10, "qr": 2}


def test_a_vector_is_no_stack():
    rule = leafwise(lambda xp, g, p, m: (g * (g @ p) * 0.01, m))
    assert assert_fuses_to_eager(rule, [(3,)] * 3).step_info().library_calls == {"matmul": 3}


def test_large_calls_stay_apart_on_the_host():
    rule = leafwise(lambda xp, g, p, m: (g @ p * 0.001, m))
    assert assert_fuses_to_eager(rule, [(200, 200)] * 3).step_info().library_calls == {"matmul": 3}


def test_a_batch_does_not_reorder_a_users_calls():
    def order(fused):
        seen = []

        def noted(name, x):
            seen.append(name)
            return 0.5 * x

        def update(grads, state, params):
            first, second = grads
            a = first @ first
            b, c = oc.call(noted, "b", first), oc.call(noted, "c", second)
            return [a + b, c @ c], state

        run(oc.GradientTransformation(lambda params: (), update), [(3, 3)] * 2, fused=fused)
        return seen

    assert order(True) == order(False) == ["b", "c"] * 3
