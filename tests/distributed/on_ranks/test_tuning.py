"""Every rank gets the norms, and the range test, of one process with their mean gradient."""

import numpy as np
import pytest

import optimcore as oc
from tests.distributed.on_ranks.world import RANK, SIZE, Pair, adam, bits, parameters


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_norms(spread, folder, dtype):
    pair = Pair(adam, spread, dtype, record_norms=True, clip_norm=1.0)
    pair.step()
    pair.step(pair.gradients() | {"bias": None})
    ours, expected = pair.optimizer.norms, pair.alone.norms
    assert list(ours) == list(expected) and "bias" not in ours
    np.testing.assert_allclose(list(ours.values()), list(expected.values()), rtol=1e-4)
    oc.save(folder / "run", pair.optimizer)
    oc.load(folder / "run", pair.optimizer)
    assert not pair.optimizer.norms


def test_find_lr(spread):
    def towards(targets):
        def closure(params):
            loss = np.mean([sum(((x - t) ** 2).sum() for x in params.values()) for t in targets])
            return loss, oc.tree.map(lambda x: 2 * (x - np.mean(targets)), params)

        return closure

    params = parameters()
    optimizer = oc.SGD(params, update_every=2, **spread)
    before = bits(params)
    found = oc.find_lr(optimizer, towards([RANK]), stop=1e3, steps=40)
    expected = oc.find_lr(oc.SGD(parameters(rank=0)), towards(range(SIZE)), stop=1e3, steps=40)
    assert found.diverged and bits(params) == before and optimizer.steps == 0
    np.testing.assert_allclose(found.losses, expected.losses)
