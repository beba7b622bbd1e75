"""An eager step gives what calling the factory once, and stepping by hand, would give."""

import itertools
import threading

import numpy as np
import pytest

import optimcore as oc

SCALE = COUNT = RATE = 1.0
G = np.array([1.0, -2.0])


def counter(lr):
    count = 0

    def update(g, state, params):
        nonlocal count
        count += 1
        return -lr * g / count, state

    return oc.GradientTransformation(lambda p: (), update)


def noisy(lr):
    rng, ticks = np.random.default_rng(0), itertools.count(1)
    return oc.chain(oc.stateless(lambda g, p: rng.normal(size=2) / next(ticks)), oc.scale(lr))


def seeding(lr):
    np.random.seed(0)
    offset = np.random.rand()
    return oc.stateless(lambda g, p: lr * (offset + np.random.randn(2)))


def with_globals(lr):
    global COUNT, RATE
    COUNT, RATE = 0, lr

    def update(g, params):
        global COUNT
        COUNT += 1
        return -RATE * g / COUNT

    return oc.stateless(update)


def behind_a_library_object(lr):
    rates, calls = map(lambda _: lr, itertools.repeat(None)), []  # noqa: C417
    return oc.stateless(lambda g, p: calls.append(g) or next(rates) * len(calls) * g)


def two_bodies(lr):
    calls, unseeded = [], np.random.default_rng()

    def fast(g, params):
        return calls.append(unseeded.random()) or lr * len(calls) * g

    def slow(g, params):
        return calls.append(unseeded.random()) or g * len(calls) * lr

    return oc.stateless(fast if lr > 0.3 else slow)


def local_class(lr):
    class Rule:
        def init(self, params):
            self.seen = []

        def update(self, g, state, params):
            self.seen.append(g)
            return -lr * sum(self.seen), state

    return Rule()


class Momentum:
    def __init__(self, lr, label="a"):
        self.lr, self.label, self.lock = lr, label, threading.Lock()

    def init(self, params):
        self.m, self.start = oc.tree.zeros_like(params), params.copy()

    def update(self, g, state, params):
        self.m *= 0.9
        self.m += g + 0 * self.start
        return -self.lr * self.m, state


def by_hand(factory, rates):
    """These rules are linear in the rate."""
    tx, w = factory(1.0), np.zeros(2)
    state = tx.init(w)
    for rate in rates:
        update, state = tx.update(G, state, w)
        w = w + rate * update
    return w


@pytest.mark.parametrize(
    "factory",
    [
        counter,
        noisy,
        seeding,
        with_globals,
        behind_a_library_object,
        two_bodies,
        local_class,
        Momentum,
    ],
)
@pytest.mark.parametrize("how", ["fixed", "scheduled", "assigned"])
def test_what_the_factory_made_lasts(factory, how):
    rates = [0.5] * 4 if how == "fixed" else [0.5, 0.25, 0.0, 0.125]
    w = np.zeros(2)
    lr = rates.__getitem__ if how == "scheduled" else 0.5
    opt = oc.Optimizer(w, factory, {"lr": lr}, fused=False)
    for step, rate in enumerate(rates):
        if how == "assigned":
            opt.lr, opt.clip_norm = rate, 100.0 if step % 2 else None
            if factory is Momentum:
                opt.param_groups[0]["label"] = str(step)
        opt.step(G)
    np.testing.assert_allclose(w, by_hand(factory, rates))


def test_a_global_that_the_factory_reads_is_followed(monkeypatch):
    w = np.zeros(2)
    opt = oc.Optimizer(w, lambda lr: counter(lr * SCALE), {"lr": 1.0}, fused=False)
    opt.step(G)
    monkeypatch.setitem(globals(), "SCALE", 4.0)
    opt.step(G)
    np.testing.assert_allclose(w, -3 * G)


def test_a_value_that_both_the_run_and_an_assignment_change_is_refused():
    def decaying(lr):
        def update(g, params):
            nonlocal lr
            lr /= 2
            return -lr * g

        return oc.stateless(update)

    w = np.zeros(2)
    opt = oc.Optimizer(w, decaying, {"lr": 1.0}, fused=False)
    opt.step(G)
    opt.lr = 3.0
    with pytest.raises(ValueError, match="'lr' has changed during the run"):
        opt.step(G)
    opt.lr = 1.0
    opt.step(G)
    np.testing.assert_allclose(w, -0.75 * G)


def test_a_ready_rule_sees_one_init_on_the_first_weights():
    class Recording(Momentum):
        def init(self, params):
            super().init(params)
            calls.append(params.copy())

    calls, w, tx = [], np.zeros(2), Recording(1.0)
    opt = oc.Optimizer(w, tx, fused=False)
    w[:] = 5
    opt.step(G)
    opt.average_decay = 0.9
    opt.step(G)
    np.testing.assert_array_equal([*calls, tx.start], np.full((2, 2), 5))
    np.testing.assert_allclose(w, 5 - 2.9 * G)


def test_what_init_keeps_is_not_lost_to_a_trace():
    class Sized:
        size = 1

        def init(self, params):
            self.size = params.size

        def update(self, g, state, params):
            return -g / self.size, state

    w = np.zeros(2)
    with pytest.warns(RuntimeWarning, match="running eagerly.*'size'"):
        oc.Optimizer(w, Sized).step(G)
    np.testing.assert_allclose(w, -G / 2)


def test_each_group_has_its_own_instance_and_an_added_one_disturbs_none():
    a, b = np.zeros(2), np.zeros(2)
    opt = oc.Optimizer([{"params": a}], Momentum, {"lr": 1.0}, fused=False)
    opt.step([G])
    opt.add_param_group({"params": b})
    opt.step([G, G])
    np.testing.assert_allclose([a, b], [-2.9 * G, -G])


def test_update_runs_once_a_group_around_reductions():
    def normalized(grads, params):
        calls.append(len(calls))
        if fails and len(calls) % 2 == 0:
            raise KeyError("mine")
        return oc.tree.scale(oc.tree.sum(grads) / oc.global_norm(grads), grads)

    a, b, calls, fails, threads = np.zeros(1), np.zeros(1), [], False, threading.active_count()
    opt = oc.Optimizer([{"params": [a]}, {"params": [b]}], oc.stateless(normalized), fused=False)
    grads = [[np.array([3.0])], [np.array([4.0])]]
    opt.step(grads)
    assert calls == [0, 1]
    fails = True
    with pytest.raises(KeyError, match="mine"):
        opt.step(grads)
    np.testing.assert_allclose([a[0], b[0]], [4.2, 5.6])
    assert threading.active_count() == threads


def test_side_effects_are_refused_where_update_would_run_twice():
    def factory(twice=False):
        def update(grads, params):
            calls.append(twice)
            total = oc.tree.sum(grads) if twice else 1
            return oc.tree.scale(total / oc.global_norm(grads), grads)

        return oc.stateless(update)

    calls, groups = [], [{"params": [np.zeros(2)], "twice": flag} for flag in (False, True)]
    with pytest.raises(ValueError, match="run twice"):
        oc.Optimizer(groups, factory, fused=False).step([[G], [G]])
    assert calls == []


@pytest.mark.parametrize("fused", [None, False])
def test_an_array_that_is_edited_and_assigned_again_takes_effect(fused):
    w, mask = np.zeros(2), np.array([1.0, 0.0])
    opt = oc.Optimizer(
        w, lambda mask: oc.stateless(lambda g, p: g * mask), {"mask": mask}, fused=fused
    )
    for _ in range(2):
        opt.step(G)
    mask[:] = 0, 1
    opt.param_groups[0]["mask"] = mask
    opt.step(G)
    np.testing.assert_allclose(w, [2, -2])
