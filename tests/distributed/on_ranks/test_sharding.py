"""A sharded rule gives the numbers of the whole one, or says why it cannot."""

import tracemalloc

import numpy as np
import pytest

import optimcore as oc
from tests.distributed.on_ranks.world import (
    COMM,
    RANK,
    SIZE,
    Pair,
    adam,
    assert_same_on_all_ranks,
    bits,
    parameters,
    refused,
)
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, one_of_each

SHARDED = {"comm": COMM, "shard": True}
NEED_WHOLE_TENSORS = """adaptive_grad_clip scale_by_factored_rms adafactor scale_by_sm3 sm3
centralize scale_by_lbfgs contrib.scale_by_muon contrib.muon contrib.scale_by_galore
contrib.galore flatten Adafactor Muon MuonAdamW
contrib.scale_by_soap contrib.soap SOAP""".split()  # noqa: SIM905
REFUSALS = dict.fromkeys(NEED_WHOLE_TENSORS, "cannot be sharded exactly, because it needs whole")
REFUSALS["SparseAdam"] = "comm cannot go with SparseAdam"
# Each number of ranks takes its share of the table.
CASES = one_of_each(FUNCTIONS + CLASSES)[SIZE % 2 :: 2]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_rule_is_exact_or_refused(case):
    if reason := REFUSALS.get(case.call.name):
        with pytest.raises(ValueError, match=reason):
            problem.make_optimizer(case, problem.parameters("float64", case.shapes), **SHARDED)
        return
    params, _ = problem.run_optimizer(case, "float64", missing=True, **SHARDED)
    expected, _ = problem.run_optimizer(case, "float64", missing=True, fused=False)
    problem.assert_close(params, expected, "float64")
    assert_same_on_all_ranks(params)


@pytest.mark.parametrize("shard", [False, True])
def test_noise_is_that_of_one_process_and_differs_between_shards(shard):
    def noise(**options):
        params = [np.zeros((SIZE, 5000), np.float32)]
        optimizer = oc.Optimizer(params, oc.add_noise(1.0, 0.0, key=2), fused=True, **options)
        optimizer.step(oc.tree.zeros_like(params))
        return params[0]

    drawn = noise(comm=COMM, shard=shard)
    np.testing.assert_array_equal(drawn, noise())
    np.testing.assert_allclose(np.cov(drawn), np.eye(SIZE), atol=0.07)


def running(rule):
    return lambda params, **options: oc.Optimizer(params, rule, **options)


def of_each_gradient(function):
    return oc.stateless(lambda grads, params: oc.tree.map(function, grads))


def rescaled_twice(g):
    centred = g - g.mean()
    return centred / (np.abs(centred).max() + 1) + 0.1 * g.min() + 0.01 * np.ones_like(g).sum()


OWN_RULES = {
    "reductions of reductions": of_each_gradient(rescaled_twice),
    "a function that kernels lack": of_each_gradient(lambda g: np.arctan2(g, np.sqrt(g * g + 1))),
    "an array of its own": of_each_gradient(lambda g: g * np.arange(g.size).reshape(g.shape)),
    "an element's index": of_each_gradient(lambda g: g * (oc.flat_index(g) & 7)),
    "a broadcast of its own": of_each_gradient(
        lambda g: g * np.arange(np.prod(g.shape[-1:], dtype=int)).reshape(g.shape[-1:])
    ),
    "a test of the shape": of_each_gradient(lambda g: g / g.size if g.ndim == 2 else -g),
    "a branch on a norm": oc.stateless(
        lambda grads, params: grads if oc.global_norm(grads) > 7 else oc.tree.zeros_like(grads)
    ),
    "norms of each tensor": oc.chain(oc.clip_by_global_norm(1.0), oc.lamb(0.1)),
}


@pytest.mark.parametrize("name", OWN_RULES)
@pytest.mark.parametrize(
    "shapes", [{"big": (9, 11), "small": (2,), "gain": ()}, {"fewer than ranks": (1,)}], ids=len
)
def test_a_users_rule_sees_whole_tensors(name, shapes):
    pair = Pair(running(OWN_RULES[name]), SHARDED, shapes=shapes)
    pair.step(times=4)
    pair.check()


def test_sharding_changes_no_bit_of_an_elementwise_rule():
    sharded, whole = Pair(adam, SHARDED, "float32"), Pair(adam, {"comm": COMM}, "float32")
    sharded.step(times=3)
    whole.step(times=3)
    assert bits(sharded.params) == bits(whole.params)


def state_bytes(optimizer):
    return sum(getattr(x, "nbytes", 0) for x in oc.tree.leaves(optimizer.state_dict()["state"]))


@pytest.mark.parametrize(
    "make", [adam, running(oc.masked(oc.adam(0.1), lambda p: {k: k == "b" for k in p}))]
)
@pytest.mark.parametrize(
    "shapes",
    [{"a": (300, 300), "b": (50, 7), "c": ()}, {"b": (100,), **{f"w{i}": (2,) for i in range(50)}}],
    ids=["one dominates", "many tiny"],
)
def test_each_rank_holds_its_share_of_the_state(make, shapes):
    pair = Pair(make, SHARDED, "float16", shapes, average_decay=0.5)
    pair.step()  # Until then, the optimizer of one process has no state.
    assert state_bytes(pair.optimizer) == pytest.approx(state_bytes(pair.alone) / SIZE, rel=0.1)


def test_the_whole_state_is_never_made(folder):
    weight, gradient = np.ones((2, 6_000_000), np.float32)
    adam(np.ones(3, np.float32), clip_norm=1.0, **SHARDED).step(np.ones(3, np.float32))
    tracemalloc.start()
    optimizer = oc.Adam(weight, amsgrad=True, clip_norm=1.0, **SHARDED)
    optimizer.step(gradient)
    held, peak = tracemalloc.get_traced_memory()
    # Three moments and the gradient, and a few buckets.
    assert held < 4 * weight.nbytes / SIZE + 12e6
    assert peak < held + weight.nbytes
    tracemalloc.reset_peak()
    oc.save(folder / "run", optimizer)
    assert tracemalloc.get_traced_memory()[1] < held + 0.6 * weight.nbytes
    oc.load(folder / "run", optimizer)
    assert tracemalloc.get_traced_memory()[1] < held + 1.6 * weight.nbytes
    tracemalloc.stop()


def mixing(grads, params):
    return {"a": grads["a"] + grads["b"], "b": grads["b"]}


@pytest.mark.parametrize(
    ("rule", "options", "reason"),
    [
        (oc.MultiSteps(oc.centralize(), 5), {}, "it needs whole tensors, for mean"),
        (oc.centralize(), {"update_every": 3, "skip_nonfinite": True}, "for mean"),
        (oc.stateless(mixing), {}, "combines the elements of different parameters"),
        (of_each_gradient(lambda g: g * float(g.sum())), {}, r"not be traced.*test_sharding\.py"),
        (oc.sgd(0.1), {"fused": False}, "needs the fused kernels"),
    ],
)
def test_a_refusal_comes_at_construction_and_changes_nothing(rule, options, reason):
    shapes = {"a": (3, 4), "b": (3, 4)}
    params = parameters(shapes=shapes)
    with pytest.raises(ValueError, match=f"cannot be sharded exactly.*{reason}"):
        oc.Optimizer(params, rule, **options, **SHARDED)
    assert bits(params) == bits(parameters(shapes=shapes))


def test_a_rule_that_lacks_its_keyword_says_so_itself():
    pair = Pair(running(oc.polyak_sgd()), SHARDED)
    with refused(pair.optimizer, pair.params, "^scale_by_polyak needs the keyword value"):
        pair.optimizer.step(pair.gradients())


def test_a_state_dict_is_one_ranks_shard_and_a_whole_one_loads_too():
    pair = Pair(adam, SHARDED)
    pair.step(times=2)
    own, whole = pair.optimizer.state_dict(), pair.alone.state_dict()
    for saved in (own, whole):
        pair.optimizer = adam(pair.params, **SHARDED)
        pair.optimizer.load_state_dict(saved)
        problem.assert_close(pair.optimizer.state_dict()["state"], own["state"], "float64")
    with refused(pair.optimizer, pair.params, "shard of another rank"):
        pair.optimizer.load_state_dict(COMM.allgather(own)[RANK - 1])
    with refused(pair.alone, pair.expected, "shard of another rank"):
        pair.alone.load_state_dict(own)
    pair.step()
    pair.check()


@pytest.mark.parametrize("shard", [False, True])
def test_an_array_of_rates(shard):
    def population(params, **options):
        return oc.AdamW(params, lr=np.array([[0.1], [0.02], [0.3]]), **options)

    pair = Pair(population, {"comm": COMM, "shard": shard}, shapes={"a": (3, 4), "b": (3, 1)})
    pair.step(times=3)
    pair.check()
