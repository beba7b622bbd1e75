"""Norms stay on the device until they are read, and the range test runs there."""

import numpy as np
import pytest

import optimcore as oc
from tests.cupy_suite.device import counted, cp


@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8", "clip_norm": 1.0}])
def test_norms_are_numpys_and_the_step_reads_nothing_back(options):
    def run(xp):
        rng = np.random.default_rng(0)
        shapes = [(70, 70), (70, 70), *[(6, 5)] * 20]
        params, grads = ([xp.asarray(rng.normal(size=x).astype("f")) for x in shapes] for _ in "pg")
        params[1] = params[1].T
        optimizer = oc.AdamW(params, record_norms=True, check_finite=False, fused=True, **options)
        optimizer.step(grads)
        with counted() as counts:
            optimizer.step([*grads[:-1], None])
        return optimizer, counts

    (optimizer, counts), (on_host, _) = run(cp), run(np)
    assert (counts.to_host, counts.syncs) == (0, 0)
    assert counts.launches <= 12
    with counted() as counts:
        norms = optimizer.norms
    assert counts.to_host <= 1 and list(norms) == list(on_host.norms) and len(norms) == 21
    np.testing.assert_allclose(list(norms.values()), list(on_host.norms.values()), rtol=1e-4)


def test_find_lr():
    def search(xp):
        w = xp.asarray(np.ones(9))
        found = oc.find_lr(oc.SGD(w), lambda w: ((w * w).sum(), 2 * w), steps=20)
        assert w.tolist() == [1] * 9
        return found.losses

    np.testing.assert_allclose(search(cp), search(np))
