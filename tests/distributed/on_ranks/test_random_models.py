"""Any shapes, dtypes and sizes of bucket."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import optimcore as oc
from optimcore.distributed import messages
from tests.distributed.on_ranks.world import (
    COMM,
    RANK,
    assert_close,
    assert_same_on_all_ranks,
    gradients,
    mean_over_ranks,
    parameters,
)

TENSORS = st.tuples(
    array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=7),
    st.sampled_from(["float32", "float64"]),
    st.sampled_from("CF"),
)


def drawn_by_rank_0(**strategies):
    """Ranks that drew or shrank on their own could end up in different examples."""
    examples = []

    @settings(max_examples=25, derandomize=True, database=None, deadline=None)
    @given(st.fixed_dictionaries(strategies))
    def collect(example):
        examples.append(example)

    if RANK == 0:
        collect()
    return COMM.bcast(examples)


def test_ranks_equal_one_process():
    for example in drawn_by_rank_0(
        tensors=st.lists(TENSORS, min_size=1, max_size=6),
        bucket_bytes=st.integers(24, 600),
        shard=st.booleans(),
        update_every=st.integers(1, 2),
    ):
        compare(**example)


def compare(tensors, bucket_bytes, shard, update_every):
    shapes = {str(i): shape for i, (shape, _, _) in enumerate(tensors)}

    def laid_out(tree):
        pairs = zip(tree.items(), tensors, strict=True)
        return {name: np.array(x, dtype, order=order) for (name, x), (_, dtype, order) in pairs}

    params, expected = (laid_out(parameters(rank=rank, shapes=shapes)) for rank in (RANK, 0))
    options = {"clip_norm": 1.0, "update_every": update_every}
    alone = oc.LAMB(expected, lr=0.1, fused=False, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(messages, "_USUAL_BYTES", bucket_bytes)
        patch.setattr(messages, "_LEAST_BYTES_A_RANK", 0)
        optimizer = oc.LAMB(params, lr=0.1, comm=COMM, shard=shard, **options)
        for call in range(2):
            grads = laid_out(gradients(call, shapes=shapes))
            optimizer.step(grads)
            alone.step(mean_over_ranks(grads))
    assert_same_on_all_ranks(params)
    assert_close(params, expected, "float32")
