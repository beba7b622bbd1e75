"""A rule with side effects, on device arrays."""

import optimcore as oc
from tests.cupy_suite.device import cp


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
