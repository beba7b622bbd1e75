"""A plan that is traced once for each kind of tensor, against a full trace and the eager step."""

import numpy as np
import pytest

import optimcore as oc
from optimcore.fusion.protocol import ArrayPass
from optimcore.fusion.trace import tracing
from optimcore.optimizers.step import fused
from tests.engine.helpers import assert_trees_close, to_host

MIXED = [((3, 4), "float64"), ((5,), "float64"), ((3, 4), "float32"), ((), "float64")] * 11
EVEN = [((3,), "float64"), ((2, 2), "float64")] * 21


def own_class(formula):
    """A user's class, from `formula(g, count) -> update`."""

    class Own(oc.PerParameterOptimizer):
        def __init__(self, params, lr=0.1, **options):
            super().__init__(locals())

        @staticmethod
        def rule(lr):
            def update(g, state, params=None):
                return -lr * formula(g, state["count"]), {"count": state["count"] + 1}

            return oc.GradientTransformation(lambda p: {"count": 0}, update)

    return Own


def in_groups(params, **options):
    groups = [{"params": dict(list(params.items())[i::2]), "lr": 0.1 + i} for i in range(2)]
    return oc.SGD(groups, momentum=0.9, **options)


def ready(rule):
    return lambda params, **options: oc.Optimizer(params, rule, **options)


def train(make, forms, xp=np, poison=None, **options):
    """Take steps in which gradients are missing, and the last tensor's may be `poison` once."""
    rng = np.random.default_rng(0)
    draws = lambda: [xp.asarray(np.asarray(rng.normal(size=x), dtype)) for x, dtype in forms]  # noqa: E731
    params = {f"p{i:02}": oc.Param(x) for i, x in enumerate(draws())}
    optimizer = make(params, **options)
    for step in range(6):
        for i, (param, grad) in enumerate(zip(params.values(), draws(), strict=True)):
            param.grad = None if step > 1 and (i + step) % 5 == 0 else grad
        if poison and step == 3:
            param.grad = xp.full_like(param.data, poison)
        optimizer.step()
    state = oc.tree.leaves(optimizer._stepper.state.whole())
    return [[param.data for param in params.values()], state], optimizer


def engine(optimizer):
    return optimizer._stepper.cache.entries[0].fused


def work(optimizer):
    """The kernels of each array pass of each segment, with their rows' shapes."""
    return [
        [
            {kernel: sorted(row.shape for row in rows) for kernel, rows in each.rows.items()}
            for each in segment.passes
            if isinstance(each, ArrayPass)
        ]
        for program in engine(optimizer).current.plan.programs.values()
        for segment in program.segments
    ]


def check(make, forms=EVEN, is_repeated=True, tolerance=None, **options):
    ours, optimizer = train(make, forms, **options)
    assert bool(engine(optimizer).kinds) == is_repeated
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "by_kind", lambda *args: None)
        expected, full = train(make, forms, **options)
    assert work(optimizer) == work(full)
    assert optimizer.explain() == full.explain()
    for x, y in zip(*map(oc.tree.leaves, (ours, expected)), strict=True):
        np.testing.assert_array_equal(to_host(x), to_host(y), strict=True)
    assert_trees_close(ours, train(make, forms, **options, fused=False)[0], tolerance)


OPTIONS = {
    "plain": {"forms": MIXED},
    "clipped": {"forms": MIXED, "clip_norm": 1.0, "tolerance": 2e-5},
    "skipping": {"clip_value": 1.0, "clip_norm": 1.0, "skip_nonfinite": True, "poison": np.inf},
    "windows": {"update_every": 2, "average_decay": 0.9, "check_finite": False},
    "16 bits": {
        "forms": [((3,), "float16")] * 20,
        "loss_scale": "dynamic",
        "poison": np.nan,
        "tolerance": 2e-3,
    },
    "overrides": {"overrides": {"p1*": {"weight_decay": 0.0}, "p2*": {"lr_scale": 0.5}}},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_every_option(options):
    check(oc.AdamW, **options)


@pytest.mark.parametrize(
    "make",
    [
        in_groups,
        oc.Adafactor,
        own_class(lambda g, count: g - g.mean(axis=-1, keepdims=True) + g.max(axis=0)),
        own_class(lambda g, count: g / (count + 1)),
        ready(oc.per_leaf(oc.chain(oc.clip_by_global_norm(0.5), oc.sgd(0.1)))),
    ],
    ids=["groups", "factored", "axes", "a user's class", "each leaf's own norm"],
)
def test_rules_that_are_repeated(make):
    check(make, clip_norm=3.0)


def alternating():
    signs = [1.0]

    def update(g, state, params=None):
        signs[0] = 1.0 if signs[0] < 0 else -1.0
        return g * signs[0], state

    return oc.per_leaf(oc.GradientTransformation(lambda p: (), update))


TABLE = np.array(0.5)


@pytest.mark.parametrize(
    "make",
    [
        ready(oc.chain(oc.clip_by_global_norm(0.5), oc.per_leaf(oc.sgd(0.1)))),
        ready(oc.clip_by_global_norm(0.5)),
        ready(oc.per_leaf(oc.add_noise(0.1, 0.5, key=0))),
        own_class(lambda g, count: g * TABLE),
        own_class(lambda g, count: g if count < 100 else -g),
        lambda params, **options: oc.Optimizer(params, alternating, **{"fused": True, **options}),
    ],
    ids=["around per_leaf", "whole tree", "noise", "captured", "own branch", "not pure"],
)
def test_rules_that_are_traced_in_full(make):
    check(make, is_repeated=False)


def test_a_later_branch_that_cannot_be_repeated():
    class Late(oc.PerParameterOptimizer):
        def __init__(self, params, lr=lambda step: 0.1 if step % 4 < 2 else 0.2, **options):
            super().__init__(locals())

        @staticmethod
        def rule(lr):
            def update(g, count, params=None):
                return (g * TABLE if lr > 0.15 else g / (count + 1)), count + 1

            return oc.GradientTransformation(lambda p: 0, update)

    check(Late, is_repeated=False)


def test_any_member_fails_the_check():
    with pytest.raises(ValueError, match="the gradient of 'p41' holds a NaN"):
        train(oc.AdamW, EVEN, poison=np.nan)


def test_any_member_gets_an_error_of_python():
    params = [np.zeros(2) for _ in range(20)]
    optimizer = own_class(lambda g, count: g * (1 / (2 - count)))(params)
    optimizer.step([np.ones(2)] * 20)
    optimizer.step([None] * 19 + [np.ones(2)])
    assert engine(optimizer).kinds
    with pytest.raises(ZeroDivisionError):
        optimizer.step([np.ones(2)] * 20)


def test_the_graph_does_not_grow_with_the_model(monkeypatch):
    traces, trace = [], tracing.trace
    monkeypatch.setattr(
        tracing, "trace", lambda *a, **k: traces.append(trace(*a, **k)) or traces[-1]
    )
    for count in (20, 400):
        params = [np.zeros(2 + i % 2) for i in range(count)]
        oc.AdamW(params, clip_norm=1.0).step(oc.tree.ones_like(params))
    small, large = (traced.graph.size for traced in traces)
    assert small == large
