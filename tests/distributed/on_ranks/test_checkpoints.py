"""One file serves any number of ranks."""

import errno
import os
import zlib

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import pytest

import optimcore as oc
from optimcore.optimizers.state import stored
from tests.distributed.on_ranks.world import (
    COMM,
    LAST,
    RANK,
    SIZE,
    Pair,
    adam,
    assert_close,
    bits,
    gradients,
    parameters,
    refused,
)

OPTIONS = {"update_every": 3, "loss_scale": "dynamic", "average_decay": 0.5, "clip_norm": 1e-4}


@pytest.fixture(autouse=True)
def tensors_take_several_pieces(monkeypatch):
    monkeypatch.setattr(stored, "PIECE_BYTES", 256)


def test_the_file_is_that_of_one_process(spread, folder):
    params, expected = parameters(), parameters(rank=0)
    optimizer, alone = adam(params, average_decay=0.5, **spread), adam(expected, average_decay=0.5)
    # The mean of these is exact.
    grads = oc.tree.map(lambda x: np.asarray(np.round(x * 4)), gradients(0, rank=0))
    optimizer.step(grads)
    alone.step(grads)
    oc.save(folder / "ranks", optimizer, extra={"rank": RANK, "data": np.arange(3)})
    oc.save(folder / f"alone{RANK}", alone, extra={"rank": 0, "data": np.arange(3)})
    assert (folder / "ranks").read_bytes() == (folder / f"alone{RANK}").read_bytes()


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_resuming_between_windows_is_exact(spread, folder, dtype):
    pair = Pair(adam, spread, dtype, **OPTIONS)
    scheduler = oc.lr_scheduler.ExponentialLR(pair.optimizer, 0.5)
    pair.step(times=3)
    scheduler.step()
    oc.save(folder / "run", pair.optimizer, extra={"data": np.arange(100)})
    params = parameters(dtype)
    resumed = adam(params, **OPTIONS, **spread)
    scheduler = oc.lr_scheduler.ExponentialLR(resumed, 0.5)
    # Only rank 0 needs to see the file.
    extra = oc.load(folder / ("elsewhere" if RANK else "run"), resumed)
    assert (extra["data"].tolist(), scheduler.last_epoch) == ([*range(100)], 1)
    for _ in range(3):
        grads = pair.gradients()
        pair.step(grads)
        resumed.step(grads)
    assert bits((params, resumed.state_dict())) == bits((pair.params, pair.optimizer.state_dict()))


@pytest.mark.parametrize("resume_sharded", [False, True])
def test_other_ranks_resume_in_mid_window(spread, folder, resume_sharded):
    pair = Pair(adam, spread, **OPTIONS)
    pair.step(times=3)
    pair.step(pair.gradients() | {"table": None} | ({} if RANK == LAST else {"bias": None}))
    oc.save(folder / "run", pair.optimizer)
    # Of three ranks, two go on together and one alone.
    comm, params = COMM.Split(RANK == 0), parameters()
    resumed = adam(params, **OPTIONS, comm=comm, shard=resume_sharded)
    single_params = parameters()
    single = adam(single_params, **OPTIONS)
    oc.load(folder / "run", resumed)
    oc.load(folder / "run", single)
    for call in range(5):
        grads = gradients(call, rank=SIZE) | ({"table": None} if call < 2 else {})
        pair.step(grads)
        resumed.step(grads)
        single.step(grads)
    pair.check()
    assert_close((params, single_params), (pair.expected, pair.expected))
    comm.Free()


def test_a_full_disk_raises_on_all_and_keeps_the_old_file(spread, folder, monkeypatch):
    pair = Pair(adam, spread, **OPTIONS)
    oc.save(folder / "run", pair.optimizer)
    before, calls, crc32 = (folder / "run").read_bytes(), [], zlib.crc32
    pair.step(times=4)

    def filling_up(data, *running):
        calls.extend(running)
        if len(calls) == 20 and running:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return crc32(data, *running)

    monkeypatch.setattr(zlib, "crc32", filling_up)
    with pytest.raises(OSError, match="No space") as caught:
        oc.save(folder / "run", pair.optimizer)
    assert caught.value.errno == errno.ENOSPC
    assert [path.read_bytes() for path in folder.iterdir()] == [before]
    pair.step(times=2)
    pair.check()


def test_other_failures_raise_on_all(spread, folder):
    pair = Pair(adam, spread, update_every=3)
    optimizer, path = pair.optimizer, folder / "run"
    with refused(optimizer, pair.params, "No such directory", FileNotFoundError):
        oc.save(folder / "missing" / "run", optimizer)
    with refused(optimizer, pair.params, "a checkpoint cannot hold"):
        oc.save(path, optimizer, extra=object())
    with refused(optimizer, pair.params, "takes a path"):
        oc.save(None if RANK == LAST else path, optimizer)
    with refused(optimizer, pair.params, "No such file", FileNotFoundError):
        oc.load(path, optimizer)
    oc.save(path, optimizer)

    optimizer.step(pair.gradients() | ({"bias": "x"} if RANK == LAST else {}))
    with refused(optimizer, pair.params, "a micro-batch of this window failed"):
        oc.save(path, optimizer)
    oc.load(path, optimizer)
    pair.step(times=3)
    pair.check()

    if RANK == LAST:
        scheduler = oc.lr_scheduler.ExponentialLR(optimizer, 0.5)  # noqa: F841
    with refused(optimizer, pair.params, "has the schedulers"):
        oc.load(path, optimizer)
    if RANK == 0:
        path.write_bytes(path.read_bytes()[:-9])
    with refused(optimizer, pair.params, "not a whole safetensors file"):
        oc.load(path, optimizer)


def test_a_file_of_other_shapes_is_described_by_whole_shapes(spread, folder):
    oc.save(folder / "run", adam({"w": np.ones((2, 3))}, **spread))
    params = {"w": np.ones((3, 2))}
    optimizer = adam(params, **spread)
    with refused(optimizer, params, r"has shape \(2, 3\).* must have shape \(3, 2\)"):
        oc.load(folder / "run", optimizer)


def test_buffers_and_assignments_come_back_and_nans_replace_nothing(spread, folder):
    def start():
        params, mean = parameters(), np.full(100, RANK + 1.0)
        return params, mean, adam(params, buffers={"mean": mean}, **spread)

    params, mean, optimizer = start()
    optimizer.clip_norm = 0.5
    optimizer.step(gradients(0))
    oc.save(folder / "run", optimizer)
    mean[0] = np.nan
    with refused(optimizer, params, "'buffers/mean' holds a NaN"):
        oc.save(folder / "run", optimizer)

    resumed_params, mean, resumed = start()
    mean[:] = 0
    oc.load(folder / "run", resumed)
    assert (mean == 1).all()
    for each in (optimizer, resumed):
        each.step(gradients(1))
    assert bits([resumed_params, resumed.state_dict()]) == bits([params, optimizer.state_dict()])
