"""Coded moments and stochastic rounding give the same bits however they are spread."""

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import pytest

import optimcore as oc
from optimcore.optimizers.state import stored
from tests.distributed.on_ranks.world import COMM, RANK, adam, bits, gradients, parameters, refused

# A last block that is short, a tensor that some rank has none of, and one too small to be coded.
SHAPES = {"weight": (67, 131), "table": (4100,), "bias": (11,)}
SHARDED = {"comm": COMM, "shard": True}


def start(**options):
    params = parameters("bfloat16", 0, SHAPES)
    return params, adam(params, **{"stochastic_rounding": True} | options)


def train(optimizer, calls):
    for call in calls:
        # The same on all ranks, and with few bits, so that their mean is exact.
        grads = gradients(call, "bfloat16", 0, SHAPES) | ({"table": None} if call == 1 else {})
        optimizer.step(oc.tree.map(lambda x: (np.round(x * 8) * 3).astype("float32"), grads))


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_the_bits_are_those_of_one_process(spread, folder, state_dtype):
    (params, optimizer), (expected, alone) = (
        start(state_dtype=state_dtype, **x) for x in (spread, {})
    )
    for each in (optimizer, alone):
        train(each, range(3))
    assert bits(params) == bits(expected)
    oc.save(folder / "ranks", optimizer)
    oc.save(folder / f"alone{RANK}", alone)
    assert (folder / "ranks").read_bytes() == (folder / f"alone{RANK}").read_bytes()


@pytest.mark.parametrize(("saved", "loaded"), [("int8", "int8"), (None, "int8"), ("int8", None)])
def test_other_ranks_resume_as_one_process_does(folder, monkeypatch, saved, loaded):
    monkeypatch.setattr(stored, "PIECE_BYTES", 4000)
    _, first = start(state_dtype=saved, **SHARDED)
    train(first, range(2))
    oc.save(folder / "run", first)
    comm, runs = COMM.Split(RANK == 0), []
    for spread in ({}, SHARDED, {"comm": comm, "shard": True}):
        params, optimizer = start(state_dtype=loaded, **spread)
        oc.load(folder / "run", optimizer)
        train(optimizer, range(2, 4))
        runs.append(bits(params))
    comm.Free()
    assert runs[0] == runs[1] == runs[2]


def test_a_shard_is_converted_reset_and_copied_as_the_whole_is():
    runs = []
    for spread in ({}, SHARDED):
        params, optimizer = start(state_dtype="bfloat16", **spread)
        train(optimizer, [0])
        optimizer.state_dtype = "int8"
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.reset("table")
        train(optimizer, [2, 3])
        runs.append((bits(params), optimizer.state["weight"]["exp_avg"].reshape(-1)))
    assert runs[0][0] == runs[1][0]
    np.testing.assert_array_equal(np.concatenate(COMM.allgather(runs[1][1])), runs[0][1])


def test_shards_that_cut_blocks_refuse_int8():
    params, optimizer = start(**SHARDED)
    with refused(optimizer, params, "shards cut its blocks"):
        optimizer.state_dtype = "int8"


@pytest.mark.parametrize("way", ["state_dtype", "stochastic_rounding", "group", "override"])
def test_ranks_must_agree(way):
    own, params = {"state_dtype": "int8" if RANK else None}, parameters()
    options = {
        "state_dtype": own,
        "stochastic_rounding": {"stochastic_rounding": bool(RANK)},
        "override": {"overrides": {"bias": own}},
    }.get(way, {})
    with pytest.raises(ValueError, match=way):
        adam([{"params": params, **own}] if way == "group" else params, comm=COMM, **options)
