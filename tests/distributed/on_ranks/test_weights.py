"""Each rank's gradients count by their `weight`."""

import numpy as np
import pytest

import optimcore as oc
from tests.distributed.on_ranks.world import (
    COMM,
    LAST,
    RANK,
    SIZE,
    assert_close,
    assert_same_on_all_ranks,
    bits,
    refused,
)


@pytest.mark.parametrize("window", [1, 2])
def test_the_mean_is_over_all_tokens(spread, window, folder):
    def start():
        return oc.SGD(w, 1.0, update_every=window, loss_scale=4, **spread)

    w, expected, tokens = np.zeros(5), np.zeros(5), []
    optimizer = start()
    # The last rank is at times without tokens, or alone in giving a weight.
    for call, last in enumerate([7, 0, 0, 2, 5, 1, 3]):
        count = last if RANK == LAST else 1 if call in (4, 5) else RANK + call + 1
        rows = np.random.default_rng([call, RANK]).normal(size=(count, 5))
        grad = 4 * rows.mean(axis=0) if count else np.full(5, np.nan)
        given = bits(grad)
        optimizer.step(grad, value=grad[0], weight=None if count == 1 else count)
        assert bits(grad) == given
        tokens += COMM.allgather(rows)
        if call == 2:
            oc.save(folder / "run", optimizer)
            assert bits(list(oc.read(folder / "run").params.values())) == bits(w)
            oc.load(folder / "run", optimizer := start())
        if call == 6:
            optimizer.flush()
        if call == 6 or (call + 1) % window == 0:
            expected -= np.concatenate(tokens).mean(axis=0)
            tokens.clear()
            assert_close(w, expected)
    assert_same_on_all_ranks(w)

    before = bits((w, optimizer.state_dict()))
    for _ in range(window):
        optimizer.step(np.full(5, np.nan), value=np.nan, weight=0)
    assert bits((w, optimizer.state_dict())) == before


def test_the_loss_is_weighted_and_a_bad_weight_stops_all(spread):
    def update(updates, state, params=None, *, value):
        return value * updates, state

    w, rule = np.zeros(5), oc.GradientTransformationExtraArgs(lambda params: (), update)
    optimizer = oc.Optimizer(w, rule, **spread)
    optimizer.step(np.ones(5), value=RANK + 1.0 if RANK else np.nan, weight=RANK)
    assert_close(w, np.full(5, np.average(np.arange(SIZE) + 1, weights=range(SIZE))))
    with refused(optimizer, w, "weight must be"):
        optimizer.step(np.ones(5), value=1.0, weight=-1 if RANK == LAST else 1)
