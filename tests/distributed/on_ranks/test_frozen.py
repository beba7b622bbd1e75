"""Gradual unfreezing and `reset` on several ranks."""

import pytest

from tests.distributed.on_ranks.world import COMM, RANK, SHAPES, Pair, adam


@pytest.mark.parametrize("shard", [False, True])
def test_one_ranks_gradient_unfreezes_on_all_and_reset_agrees(shard):
    pair = Pair(adam, {"comm": COMM, "shard": shard}, average_decay=0.5)
    first, second, *others = SHAPES

    def step(names):
        pair.step({name: x if name in names else None for name, x in pair.gradients().items()})
        pair.check()

    step([first])
    # Even a sharded optimizer, which has state for all, loads what leaves some out.
    pair.optimizer.load_state_dict(pair.alone.state_dict())
    step([first, second] if RANK == 1 else [first])
    frozen = pair.optimizer.state_dict()["optimizer"].get("frozen", [])
    assert frozen == ([] if shard else sorted(others))
    for params in (first, None):
        pair.optimizer.reset(params)
        pair.alone.reset(params)
        step(SHAPES)
