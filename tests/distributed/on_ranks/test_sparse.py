"""Each rank lists rows of its own, and the step is that of their dense forms."""

import pytest

from tests.distributed.on_ranks.world import LAST, RANK, Pair, adam, mean_over_ranks, refused
from tests.sparse.twins import SHAPE, dense_form, rows, table


def test_the_result_is_the_dense_one(spread):
    pair = Pair(adam, spread, shapes={"table": SHAPE})
    for step in range(3):
        own = rows([RANK, step, 5][: RANK + step], dtype="float64", seed=RANK)
        pair.optimizer.step({"table": own})
        pair.alone.step(mean_over_ranks({"table": dense_form(own, SHAPE)}))
    pair.check()
    with refused(pair.optimizer, pair.params, "row 6", Exception):
        pair.optimizer.step({"table": rows([6 if RANK == LAST else 0])})


def test_lazy_is_refused(spread):
    with pytest.raises(ValueError, match="comm cannot go with lazy"):
        adam(table(), lazy=True, **spread)
