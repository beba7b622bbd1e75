"""CuPy's arrays cross between ranks. On the stand-in, any MPI can read the device's memory."""

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import pytest

import optimcore as oc
from optimcore.distributed import messages, mpi
from tests.cupy_suite.device import IS_REAL, counted, cp
from tests.distributed.on_ranks.world import (
    RANK,
    Pair,
    Recording,
    adam,
    assert_close,
    assert_same_on_all_ranks,
    mean_over_ranks,
    parameters,
)

SHAPES = {"weight": (7, 11), "bias": (11,), "gain": ()}


@pytest.mark.parametrize("is_direct", [False, True] if not IS_REAL else [mpi.reads_device_memory()])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ranks_equal_one_process_on_numpy(spread, dtype, is_direct, folder, monkeypatch):
    monkeypatch.setenv("OPTIMCORE_CUDA_AWARE_MPI", str(int(is_direct)))
    monkeypatch.setattr(messages, "_USUAL_BYTES", 256)
    monkeypatch.setattr(messages, "_LEAST_BYTES_A_RANK", 0)
    options, comm = {"clip_norm": 1.0, "update_every": 2}, Recording()
    pair = Pair(adam, {}, dtype, SHAPES, **options)
    params = oc.tree.map(cp.asarray, parameters(dtype, shapes=SHAPES))
    optimizer = adam(params, **spread | {"comm": comm}, **options, fused=True)
    for call in range(4):
        grads = pair.gradients() | ({"bias": None} if RANK else {})
        optimizer.step(oc.tree.map(cp.asarray, grads))
        pair.alone.step(mean_over_ranks(grads))
        if call == 2:
            oc.save(folder / "run", optimizer)
            oc.load(folder / "run", optimizer)
    on_host = oc.tree.map(cp.asnumpy, params)
    assert_close(on_host, pair.expected, dtype)
    assert_same_on_all_ranks(on_host)
    sent = {type(args[0][0]) for name, _, args in comm.calls if name == "Alltoallv"}
    assert sent == {cp.ndarray if is_direct else np.ndarray}


def test_a_staged_bucket_takes_one_pinned_copy_each_way(spread, monkeypatch):
    monkeypatch.setenv("OPTIMCORE_CUDA_AWARE_MPI", "0")
    weight, comm = cp.asarray(np.zeros(600, np.float32)), Recording()
    optimizer = oc.SGD(weight, lr=1.0, check_finite=False, **spread | {"comm": comm}, fused=True)
    gradient = cp.asarray(np.ones(600, np.float32))
    optimizer.step(gradient)
    with counted() as counts:
        optimizer.step(gradient)
    assert weight.get().tolist() == [-2] * 600
    # A sharded step also gathers the new parameters, and each step uploads its own table.
    buckets = 2 if spread.get("shard") else 1
    assert IS_REAL or (counts.to_host, counts.to_device) == (buckets, buckets + 1)
    for sent in (args[0][0] for name, _, args in comm.calls if name == "Alltoallv"):
        assert isinstance(sent.base.base.obj, cp.cuda.PinnedMemoryPointer)


def test_mpi_itself_is_asked_unless_the_variable_says(monkeypatch):
    monkeypatch.delenv("OPTIMCORE_CUDA_AWARE_MPI", raising=False)
    assert IS_REAL or not mpi.reads_device_memory()
    monkeypatch.setenv("OPTIMCORE_CUDA_AWARE_MPI", "yes")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        mpi.reads_device_memory()
