"""Users' programs as text, each run twice in fresh globals: by default, and with `fused=False`."""

import textwrap
import warnings
from types import SimpleNamespace

import numpy as np

import optimcore as oc

PRELUDE = """
import collections, dataclasses, enum, functools, itertools, math, os, random, time, types, typing
import numpy as np
import optimcore as oc

np.random.seed(0)
random.seed(0)
rule = hyperparams = None

def between(step):
    pass

def by_leaf(function):
    return oc.stateless(lambda grads, params: oc.tree.map(function, grads))
"""


def run(text, fused, steps=6, filename="<program>", xp=np, **options):
    """The text defines `rule`, or `step(g)` for one leaf. `between(step)` runs after each step."""
    names = {"__name__": "program"}
    exec(PRELUDE, names)
    exec(compile(textwrap.dedent(text), filename, "exec"), names)
    rule = names["rule"] or eval("by_leaf(lambda g: step(g))", names)
    params = {"a": xp.zeros(4), "b": xp.ones(4)}
    rng, history = np.random.default_rng(1), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        opt = oc.Optimizer(params, rule, names["hyperparams"], fused=fused, **options)
        for step in range(steps):
            try:
                opt.step({name: xp.asarray(rng.normal(size=4)) for name in params})
                history.append([x.tolist() for x in params.values()])
            except Exception as error:
                history.append(type(error))
            names["between"](step)
    messages = [str(warning.message) for warning in caught]
    return SimpleNamespace(history=history, opt=opt, warnings=messages, names=names)


def run_both(text, **options):
    """Check that the default gives eager's numbers and errors, and return its run."""
    eager, default = run(text, False, **options), run(text, None, **options)
    for found, expected in zip(default.history, eager.history, strict=True):
        if isinstance(expected, type) or isinstance(found, type):
            assert found is expected
        else:
            np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14)
    assert len(default.warnings) <= 1
    return default
