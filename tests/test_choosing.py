"""The figures in docs/choosing.md are what `state_dict` and `step_info` say."""

import re

import numpy as np
import pytest

import optimcore as oc
from tests.processes import CHECKOUT

PAGE = (CHECKOUT / "docs/choosing.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| `(.+?)` \| .+ \| (\S+) \| (.+) \|$", PAGE, re.MULTILINE)
SHAPE = (256, 256)


def make(spelling, params):
    name, _, arguments = spelling.rstrip(")").partition("(")
    rule, keywords = eval(f"oc.{name}"), eval(f"dict({arguments})")
    if isinstance(rule, type):
        return rule(params, **keywords)
    return oc.Optimizer(params, rule, {"learning_rate": 1e-3, **keywords})


def mean_square(params):
    return (params[0] ** 2).mean(), [2 * params[0] / params[0].size]


def figures(spelling):
    params = [np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)]
    opt = make(spelling, params)
    for _ in range(2):
        opt.step(mean_square)
    leaves = oc.tree.leaves(opt.state_dict())
    state = round(sum(getattr(leaf, "nbytes", 0) for leaf in leaves) / params[0].size)
    info = opt.step_info()
    calls = " + calls" if info.library_calls else ""
    return str(state), f"{info.passes}{calls}" if info.fused else "eager"


@pytest.mark.parametrize(("spelling", "state", "passes"), ROWS, ids=[row[0] for row in ROWS])
def test_row(spelling, state, passes):
    assert figures(spelling) == (state, passes)


def test_every_class_has_a_row():
    public = [getattr(oc, name) for name in oc.__all__]
    classes = {c.__name__ for c in public if isinstance(c, type) and issubclass(c, oc.Optimizer)}
    assert classes - {row[0].partition("(")[0] for row in ROWS} == {
        "Optimizer",
        "PerParameterOptimizer",
    }
