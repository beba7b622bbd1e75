"""The ranks end where one process would that saw their mean gradient."""

import copy
import pickle

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import pytest
from mpi4py import MPI

import optimcore as oc
from optimcore.arrays import threads
from optimcore.distributed import messages
from tests.distributed.on_ranks.world import (
    COMM,
    LAST,
    RANK,
    SHAPES,
    SIZE,
    Pair,
    Recording,
    adam,
    assert_close,
    assert_same_on_all_ranks,
    bits,
    gradients,
    mean_over_ranks,
    parameters,
)
from tests.test_docs import MPI_PAGE, run_page

OPTIONS = {
    "plain": {},
    "clipped": {"clip_norm": 0.5, "clip_value": 0.7},
    "all": {"update_every": 3, "loss_scale": "dynamic", "clip_norm": 1e-5, "average_decay": 0.5},
}


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("options", OPTIONS)
def test_ranks_equal_one_process(spread, options, dtype):
    pair = Pair(adam, spread, dtype, fused=True, **OPTIONS[options])
    pair.step(times=7)
    pair.optimizer.flush()
    pair.alone.flush()
    pair.check()
    if "clip_norm" in OPTIONS[options]:
        assert pair.optimizer.grad_norm == pytest.approx(pair.alone.grad_norm, rel=1e-6)


def test_the_eager_step_does_too():
    pair = Pair(adam, {"comm": COMM}, fused=False, **OPTIONS["all"])
    pair.step(times=6)
    pair.check()


def test_rank_0_gives_the_start_of_the_parameters_and_of_the_state(spread):
    params = parameters()
    optimizer = adam(params, average_decay=0.9, **spread)
    assert bits(params) == bits(parameters(rank=0))
    with optimizer.averaged():
        assert bits(params) == bits(parameters(rank=0))


def test_the_average_is_swapped_in_whole(spread):
    pair = Pair(adam, spread, average_decay=0.5)
    pair.step(times=3)
    with pair.optimizer.averaged(), pair.alone.averaged():
        pair.check()
    pair.check()


def test_schedule_free_switches_its_mode_on_every_rank(spread):
    pair = Pair(oc.AdamWScheduleFree, spread)
    pair.step(times=3)
    trained = bits(pair.params)
    with pair.optimizer.averaged(), pair.alone.averaged():
        pair.check()
        assert bits(pair.params) != trained
        pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    assert bits(pair.params) == trained
    pair.step(times=2)
    pair.check()


def test_cautious_counts_over_the_whole_tensor(spread):
    pair = Pair(lambda params, **x: oc.Optimizer(params, oc.cautious(oc.adam(0.1)), **x), spread)
    pair.step(times=4)
    pair.check()


def test_a_sum_past_the_range_of_float16_is_finite(spread):
    weight = np.zeros(5, np.float16)
    oc.SGD(weight, lr=0.5, **spread).step(np.full(5, 60000, np.float16))
    assert weight.tolist() == [-30000] * 5


@pytest.mark.parametrize("update_every", [1, 2])
def test_none_is_zero_on_some_ranks_and_missing_on_all(spread, update_every):
    pair = Pair(adam, spread, update_every=update_every)
    for call in range(4):
        grads = pair.gradients() | {"bias": None}
        if call % SIZE == RANK:
            grads = dict.fromkeys(grads)
        pair.step(grads)
    pair.check()
    assert bits(pair.params["bias"]) == bits(parameters(rank=0)["bias"])
    assert pair.optimizer.state["bias"]["step"] == 0


def test_no_gradient_on_any_rank_warns(spread):
    pair = Pair(adam, spread)
    with pytest.warns(RuntimeWarning, match="no gradient") as caught:
        pair.optimizer.step(dict.fromkeys(SHAPES))
    assert caught[0].filename == __file__
    pair.check()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("update_every", [1, 2])
def test_all_skip_together_and_share_the_loss_scale(spread, update_every, bad):
    pair = Pair(adam, spread, loss_scale="dynamic", update_every=update_every)
    grads = pair.gradients()
    if RANK == LAST:
        grads["bias"][0] = bad
    pair.step(grads)
    pair.step(times=update_every - 1)
    assert (pair.optimizer.skipped, pair.optimizer.loss_scale) == (True, 2**14)
    assert bits(pair.params) == bits(parameters(rank=0))
    pair.step(times=update_every)
    assert (pair.optimizer.skipped, pair.optimizer.steps) == (False, 1)
    pair.check()


def test_any_layout_and_dtype_of_gradient_is_taken_and_left_alone(spread):
    pair = Pair(adam, spread, "float32")
    grads = gradients(0)
    grads["weight"] = np.asfortranarray(grads["weight"])
    grads["table"] = np.broadcast_to(np.int8(RANK), SHAPES["table"])
    grads["bias"] = grads["bias"].astype(">f4")[::-1]
    grads["gain"] = 0.5 + RANK
    before = bits(grads)
    pair.step(grads)
    pair.check()
    assert bits(grads) == before


def test_parameters_may_be_strided_read_only_or_rebound(spread):
    pair = Pair(adam, {})
    start = parameters()
    start["weight"] = np.asfortranarray(start["weight"])
    start["bias"].flags.writeable = False
    params = {name: oc.Param(array) for name, array in start.items()}
    optimizer = adam(params, **spread)
    for _ in range(3):
        grads = pair.gradients()
        for name, grad in grads.items():
            params[name].grad = grad
        optimizer.step()
        pair.alone.step(mean_over_ranks(grads))
        params["table"].data = params["table"].data.copy()
    assert_close({name: param.data for name, param in params.items()}, pair.expected)
    assert params["weight"].data is start["weight"]


def test_complex_parameters_match_too():
    weight, expected = np.full(5, RANK + 1j), np.full(5, 1j)
    adam(weight, comm=COMM).step(np.arange(5) * (1j + RANK))
    adam(expected).step(np.arange(5) * (1j + LAST / 2))
    np.testing.assert_allclose(weight, expected, rtol=1e-12)


def test_groups_of_mixed_dtypes_can_be_added_and_their_rates_changed(spread):
    def run(rank, mean, **options):
        first, second = parameters("float32", rank), parameters("float64", rank)
        optimizer = adam([{"params": first}], clip_norm=1.0, **options)
        optimizer.step([mean(gradients(0))])
        optimizer.add_param_group({"params": second, "lr": 0.2})
        optimizer.step([mean(gradients(1)), mean(gradients(2))])
        optimizer.clip_norm = 0.1
        for group in optimizer.param_groups:
            group["lr"] = 0.01
        optimizer.step([mean(gradients(3)), mean(gradients(4))])
        return first, second

    params = run(RANK, lambda grads: grads, **spread)
    assert_close(params, run(0, mean_over_ranks), "float32")
    assert_same_on_all_ranks(params)


def test_a_rule_gets_the_mean_loss(spread):
    pair = Pair(lambda params, **options: oc.Optimizer(params, oc.polyak_sgd(), **options), spread)
    grads = pair.gradients()
    assert pair.optimizer.step(lambda params: (1.0 + RANK, grads)) == 1.0 + RANK
    pair.alone.step(mean_over_ranks(grads), value=1 + LAST / 2)
    pair.check()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on(spread, clone):
    pair = Pair(adam, spread, update_every=2)
    pair.step(times=3)
    pair.params, pair.optimizer = clone((pair.params, pair.optimizer))
    pair.step(times=3)
    pair.check()


def test_a_communicator_may_hold_only_some_ranks(spread):
    comm = COMM.Split(RANK == 0)
    weight = np.full(4, float(RANK))
    oc.SGD(weight, lr=1.0, **spread | {"comm": comm}).step(np.full(4, float(RANK)))
    assert weight.tolist() == [1 - SIZE / 2 if RANK else 0] * 4
    comm.Free()


@pytest.mark.parametrize("check", [True, False])
def test_few_messages_are_sent_and_only_by_the_call_that_applies(spread, check):
    comm, shapes = Recording(), {f"w{i}": (SIZE, 20) for i in range(200)}
    options = {"update_every": 2, "check_finite": check}
    pair = Pair(adam, spread | {"comm": comm}, "float32", shapes, **options)
    comm.calls.clear()
    pair.step()
    assert comm.calls == []
    pair.step()
    # A rank that holds only its part of the sum must hear whether the other parts are finite.
    verdict = ["Allreduce", "Allgather"] if check and spread.get("shard") else []
    expected = ["Allreduce", "Allreduce", "Alltoallv", *verdict, "Alltoallv"]
    assert [name for name, *_ in comm.calls] == expected
    assert comm.bytes_sent() == 8 * (200 * SIZE * 20) * (SIZE - 1) // SIZE
    assert f"over {SIZE} ranks, buckets: 1" in pair.optimizer.explain()
    pair.check()


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("update_every", [1, 2])
@pytest.mark.parametrize("limit", [100, 10_000])
def test_tensors_past_a_bucket_and_past_the_limit_of_a_count(
    spread, dtype, order, update_every, limit, monkeypatch
):
    for name, value in {
        "_USUAL_BYTES": 256,
        "_LEAST_BYTES_A_RANK": 0,
        "_MOST_BYTES": limit,
    }.items():
        monkeypatch.setattr(messages, name, value)
    comm = Recording()
    pair = Pair(adam, spread | {"comm": comm}, dtype, update_every=update_every)
    for call in range(4):
        grads = oc.tree.map(lambda x: np.asarray(x, order=order), pair.gradients())
        pair.step(grads | ({"table": None} if call == RANK else {}))
    pair.check()
    of_tensors = [size for name, size, _ in comm.calls if name in ("Alltoallv", "Bcast")]
    assert 50 < max(of_tensors) <= limit


def test_the_docs_run(folder, monkeypatch):
    run_page(MPI_PAGE, folder, monkeypatch)
    assert (folder / "run.safetensors").exists()


def test_the_ranks_of_a_machine_share_its_cores(monkeypatch):
    monkeypatch.delenv("OPTIMCORE_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "usable_cpus", lambda: set(range(12)))
    adam(parameters(), comm=COMM)
    assert oc.get_num_threads() == 12 // SIZE


@pytest.mark.parametrize("comm", ["world", True, MPI.COMM_NULL])
def test_comm_must_be_a_communicator(comm):
    with pytest.raises(TypeError, match="must be an mpi4py communicator"):
        adam(parameters(), comm=comm)


def test_overrides(spread, tmp_path):
    def rule(lr):
        return oc.chain(oc.clip_by_global_norm(0.5), oc.adam(lr))

    def make(params, **options):
        return oc.Optimizer(params, rule, {"lr": 0.05}, **options)

    overrides = {"t*": {"lr_scale": lambda step: step / 3}, lambda _, x: x.ndim < 2: {"lr": 0.01}}
    pair = Pair(make, spread, overrides=overrides)
    pair.step(times=2)
    path = COMM.bcast(tmp_path / "run")
    oc.save(path, pair.optimizer)
    pair.optimizer = make(pair.params, **spread, overrides=overrides)
    oc.load(path, pair.optimizer)
    pair.step(times=2)
    pair.check()
    if SIZE > 1:
        for other in ({"bias": {"lr_scale": RANK}}, {"bias" if RANK else "gain": {"lr_scale": 2}}):
            with pytest.raises(ValueError, match="override"):
                make(parameters(), **spread, overrides=other)
