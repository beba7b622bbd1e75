"""A rule with side effects, on device arrays."""

import pytest

import optimcore as oc
from tests.cupy_suite.device import cp
from tests.engine.helpers import assert_trees_close, run
from tests.engine.test_faithfulness import rule_of


def test_each_group_runs_once_on_the_callers_stream():
    def unit_step(grads, params):
        streams.append(cp.cuda.get_current_stream())
        return oc.tree.scale(-1 / oc.global_norm(grads), grads)

    a, b, streams = cp.zeros(1), cp.zeros(1), []
    opt = oc.Optimizer([{"params": [a]}, {"params": [b]}], oc.stateless(unit_step), fused=False)
    with cp.cuda.Stream() as stream:
        opt.step([[cp.full(1, 3.0)], [cp.full(1, 4.0)]])
        assert (round(a.item(), 9), round(b.item(), 9)) == (-0.6, -0.8)
    assert streams == [stream, stream]


@pytest.mark.filterwarnings("ignore:running eagerly")
@pytest.mark.parametrize(
    "body",
    [
        "a *= 3; b = xp.asarray(a); b += 1; u = a",
        "u = abs(a); xp.sqrt(u, u)",
        "b = a.reshape(2, 2); a *= 3; u = b.reshape(4)",
        "n = m = g.sum(); n += 1; u = g * m",
        "m = xp.ones(4); a = g * m; m *= 5; u = a + g * m",
        "u = abs(g) ** -0.5 / (1 - 0.9 ** (t + 1))",
    ],
)
def test_writes_in_place_mean_what_they_do_eagerly(body):
    actual, expected = (run(rule_of(body), [(4,)], xp=cp, fused=x)[0] for x in (None, False))
    assert_trees_close(actual, expected)
