"""A trace models exactly what the rule does, or the step is eager."""

import copy
import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings

import optimcore as oc
from optimcore.fusion.trace import tracing
from optimcore.fusion.trace.graph import Untraceable
from tests.engine import fuzzing
from tests.engine.helpers import assert_fuses_to_eager, assert_trees_close, run


def rule_of(body):
    """A rule whose `body` sets `u` from `g`, `p`, the count `t` and the temporary `a`."""
    scope = {"np": np, "oc": oc, "copy": copy}
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    exec(f"def formula(xp, g, p, t):\n    a = g * 0.5\n{lines}    return u", scope)
    formula = scope["formula"]

    def update(grads, count, params):
        xp = oc.array_namespace(grads)
        return [formula(xp, g, p, count) for g, p in zip(grads, params, strict=True)], count + 1

    return oc.GradientTransformation(lambda params: 0, update)


FUSES = [
    "a *= 3; a -= p; u = a",
    "u = g.copy(); u *= 2",
    "u = copy.copy(a); a *= 2",
    "b = xp.asarray(a); b += 1; u = a",
    "n = xp.linalg.norm(a.ravel()); a /= n; u = a",
    "u = xp.arctan(a); u *= 2; a += 1; u += a",
    "n = m = g.sum(); n += 1; u = g * n * m",
    "n = a[0]; a *= 2; u = a * n",
    "u = g * (2 if hasattr(t, 'shape') or hasattr(t, '__len__') or hasattr(g, 'get') else 3)",
    "u = g * ~(t > 0) * +(t > 1)",
    "u = g * xp.sum(g * 9, dtype=np.int64) + g.max(initial=1) + g.sum(where=g > 0)",
    "u = xp.reshape(xp.reshape(g, (2, 2), order='F'), (4,))",
    "u = g * 0.1 / (1 - 0.9 ** (t + 1)) * (7 // (t + 1))",
    "u = oc.cond(g[0] * t != 0, lambda: g * (1 / t), lambda: p)",
]
IS_EAGER = [
    "np.clip(a, -0.1, 0.1, out=a); u = a",
    "a.clip(-0.1, 0.1, a); u = a",
    "u = xp.log(a); np.nan_to_num(u, copy=False)",
    "u = abs(a); xp.sqrt(u, u)",
    "u = np.zeros(4); xp.add(a, 1, u)",
    "a.sort(); u = a",
    "a.fill(2); u = a",
    "b = a.reshape(2, 2); a *= 3; u = b.ravel()",
    "b = a[::-1]; b += 1; u = a",
    "b = a.T; a += 1; u = b",
    "b = a.real; b += 1; u = a + 0; a *= 2; u = b",
    "b = a.astype(a.dtype, copy=False); b += 1; u = a",
    "n = m = xp.zeros_like(g.sum()); n += 1; u = g * m",
    "b = oc.cond(g[0] > 0, lambda: a, lambda: -a); a *= 2; u = b",
    "oc.cond(g[0] > 0, lambda: a.__imul__(2), lambda: a); u = a",
    "oc.call(lambda x: x.sort(), a); u = a",
    "m = np.ones(4); a = g * m; m *= 5; u = a + g * m",
    "m = np.ones(4); u = g * (g @ m); m *= 5",
    "u = g * len(f'{g[0]:.2f}')",
    "u = g * getattr(g, 'nbytes', 1)",
    "u = g * xp.random.default_rng(0).random()",
    "u = g * len([1, 2] * t)",
    "u = g * np.shares_memory(a, a[1:])",
    "try: u = g * float(g[0]); except Exception: u = g",
    "try: u = g * len(np.linalg.inv(t * np.eye(1))); except np.linalg.LinAlgError: u = g",
]


@pytest.mark.parametrize("body", FUSES)
def test_what_is_modelled_fuses(body):
    assert_fuses_to_eager(rule_of(body), [(4,)] * 2)


@pytest.mark.parametrize("body", IS_EAGER)
def test_what_is_not_modelled_is_eager(body):
    with pytest.warns(RuntimeWarning, match="running eagerly"):
        params, _ = run(rule_of(body), [(4,)] * 2)
    assert_trees_close(params, run(rule_of(body), [(4,)] * 2, fused=False)[0])


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("u = g * xp.sum(g, axis=1)", np.exceptions.AxisError),
        ("u = g[:]; u *= 2", ValueError),
        ("u = oc.call(lambda x: x.__imul__(2), g)", ValueError),
        ("u = (g > 0).astype(int); u += 0.5", TypeError),
        ("u = xp.clip(g, 0, 1, unknown=2)", TypeError),
    ],
)
def test_a_mistake_gets_the_eager_error(body, error):
    params, gradient = [np.ones(4)], np.ones(4)
    with pytest.raises(error):
        oc.Optimizer(params, rule_of(body)).step([gradient])
    assert params[0].tolist() == gradient.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("formula", "bad", "error"),
    [
        (lambda x: 0.1 / (1 - 0.9**x), 0, ZeroDivisionError),
        (lambda x: 5 // x, 0, ZeroDivisionError),
        (lambda x: 5.0 % x, 0, ZeroDivisionError),
        (lambda x: x**-1.5, 0, ZeroDivisionError),
        (lambda x: 10.0**x, 400, OverflowError),
    ],
)
def test_an_error_of_python_numbers_costs_one_step(formula, bad, error):
    def update(grads, state, params, *, x):
        return [g * formula(x) for g in grads], state

    params = [np.zeros(2) for _ in range(3)]
    optimizer = oc.Optimizer(params, oc.GradientTransformationExtraArgs(lambda _: (), update))
    for steps in (0, 1):
        with pytest.raises(error):
            optimizer.step([np.ones(2)] * 3, extra={"x": bad})
        assert params[0].tolist() == [steps * formula(2)] * 2
        optimizer.step([np.ones(2)] * 3, extra={"x": 2})
    info = optimizer.step_info()
    assert (info.fused, info.traces) == (True, 1)


@pytest.mark.filterwarnings("ignore:running eagerly")
@pytest.mark.parametrize("kind", [int, np.array, lambda n: np.full(3, n)])
@pytest.mark.parametrize("start", [2**53 - 2, 2**60 + 1])
def test_large_integers_stay_exact(kind, start):
    rule = oc.GradientTransformation(lambda _: kind(start), lambda g, n, p: (g, n + 1))
    assert np.all(run(rule, [(2,)], steps=5)[1].state == start + 5)


@pytest.mark.parametrize(
    "text",
    """wide*wide large+three i8.sum() i8.max() f4**-0.5 f8**0.5 low**0.5 (low+0)**0.5 n8//n0
    negative**rate three**minus i4+wide xp.add(yes,yes) np.clip(rate,0,1)*f4 xp.power(rate,2)*f4
    three*1j xp.asarray(infinite,dtype=int) (-large)%(large-1) xp.ceil(mask)
    xp.vdot(mask,mask) f4**rate s8**rate large<<three three>>minus minus>>70 yes^no True&yes
    (large+1)|1 (-large)^(large+1) n8<<60 n4<<three n4>>wide i4&wide ~n8 yes<<yes
    True^mask""".split(),  # noqa: SIM905
)
def test_corners_of_arithmetic(text):
    fuzzing.assert_same_outcome(text)


def test_any_expression_has_the_eager_outcome():
    were_fused = []

    @settings(max_examples=250, derandomize=True, deadline=None, database=None)
    @given(fuzzing.expressions())
    def check(text):
        were_fused.append(fuzzing.assert_same_outcome(text))

    check()
    assert np.mean(were_fused) > 0.5


def test_a_refusal_that_was_swallowed_ends_the_trace():
    def function(arrays, present, numbers):
        with pytest.raises(Untraceable):
            float(numbers[0])
        return arrays, numbers

    with pytest.raises(Untraceable, match="converted to a Python number"):
        tracing.trace(tracing.Signature(function, [], [(int, -1)]), [], [0], ())


CALLS = {
    "of the count": lambda draw, g, t: g * oc.call(draw, t),
    "of nothing": lambda draw, g, t: g * oc.call(draw),
    "of a tree": lambda draw, g, t: g * oc.call(draw, [g]),
    "unused": lambda draw, g, t: (oc.call(draw, t), g)[1],
    "in order": lambda draw, g, t: g * oc.call(draw, g.sum()) + oc.call(draw, t),
    "before a branch": lambda draw, g, t: g * (x if (x := oc.call(draw, t)) % 3 < 1 else -x),
    "before a refusal": lambda draw, g, t: g * oc.call(draw, t) * (float(t) if t > 2 else 1),
    "that changes its kind": lambda draw, g, t: g * oc.call(lambda t: draw() > 3 or 0.5, t),
    "in a cond": lambda draw, g, t: oc.cond(g[0] > 0, lambda: g * oc.call(draw, t), lambda: g),
}


@pytest.mark.parametrize("name", [*CALLS, "schedule"])
def test_a_function_given_to_call_runs_once_a_step(name):
    def outcome(fused):
        numbers = itertools.count(1.0)

        def draw(*args):
            return next(numbers)

        def update(grads, count, params):
            return [CALLS[name](draw, g, count) for g in grads], count + 1

        rule = oc.GradientTransformation(lambda params: 0, update)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "running eagerly")
            params, optimizer = run(
                rule if name in CALLS else oc.sgd(draw), [(3,)] * 2, steps=6, fused=fused
            )
        return params, next(numbers), optimizer.step_info().fused

    *actual, is_fused = outcome(None)
    assert_trees_close(actual, outcome(False)[:2])
    assert is_fused == (name not in ("before a refusal", "that changes its kind"))


def test_call_is_given_the_users_own_list():
    rates = [3.0, 2.0, 1.0]
    rule = oc.stateless(lambda grads, params: [oc.call(list.pop, rates) * g for g in grads])
    params = [np.zeros(1)]
    optimizer = oc.Optimizer(params, rule)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "running eagerly")
        for _ in range(3):
            optimizer.step([np.ones(1)])
    assert (params[0].tolist(), rates) == ([6.0], [])
