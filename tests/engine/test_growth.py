"""Work that must grow no faster than the model or the rule. It is counted, not timed."""

import itertools

import numpy as np
import pytest

import optimcore as oc
from optimcore.arrays.memory import overlaps
from optimcore_numpy.executable import NumpyBackend


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "cut",
    [
        lambda a: [a[:, i] for i in range(120)],
        lambda a: [a[::-1, i : i + 2] for i in range(0, 120, 2)],
        lambda a: [a[r::2, i] for r in range(2) for i in range(120)],
        lambda a: [a[r : r + 3, i : i + 4].T for r in (0, 3) for i in range(0, 120, 4)],
    ],
    ids=["columns", "reversed bands", "alternate rows", "blocks"],
)
def test_interleaved_views_are_not_compared_in_pairs_or_copied(cut, fused, monkeypatch):
    compared, exact = [], np.shares_memory
    monkeypatch.setattr(np, "shares_memory", lambda *pair: compared.append(1) or exact(*pair))
    weights, grads = np.zeros((6, 120)), np.arange(720.0).reshape(6, 120)
    optimizer = oc.SGD(cut(weights), lr=1.0, fused=fused)
    for _ in range(4):
        optimizer.step(cut(grads))
    np.testing.assert_array_equal(weights, -4 * grads)
    assert not compared
    assert not fused or optimizer.step_info().slow_steps == 1


def test_overlaps_are_those_that_numpy_finds():
    rng, whole = np.random.default_rng(0), np.zeros((5, 6, 7), np.float32)

    def view():
        starts = [rng.integers(n) for n in whole.shape]
        return whole[tuple(slice(i, None, rng.choice([-3, -1, 1, 2, 9, 9])) for i in starts)]

    for _ in range(300):
        views = [view() for _ in range(5)]
        pairs = itertools.combinations(range(5), 2)
        expected = [(i, j) for i, j in pairs if np.shares_memory(views[i], views[j])]
        assert sorted(overlaps(views)) == expected


def test_a_view_that_comes_to_overlap_within_its_extent_is_refused():
    memory = np.zeros(8)
    a, b = oc.Param(memory[:6].reshape(2, 3)[:, ::2]), oc.Param(memory[1:2])
    a.grad, b.grad = np.ones((2, 2)), np.ones(1)
    optimizer = oc.SGD([a, b], lr=1.0, fused=True)
    optimizer.step()
    optimizer.step()
    a.data = memory.reshape(2, 4)[:, :2]
    with pytest.raises(ValueError, match="overlap"):
        optimizer.step()
    assert memory.tolist() == [-2, -2, -2, -2, 0, -2, 0, 0]


def test_a_long_chain_of_reductions_needs_no_more_code_than_a_shorter_one(monkeypatch):
    programs, compile = [], NumpyBackend.compile
    monkeypatch.setattr(NumpyBackend, "compile", lambda s, p: programs.append(p) or compile(s, p))

    def trained(length, fused):
        weights = [np.zeros(5), np.zeros((2, 3))]
        clips = (oc.clip_by_global_norm(2 - i / length) for i in range(length))
        optimizer = oc.Optimizer(weights, oc.chain(*clips, oc.sgd(1.0)), fused=fused)
        optimizer.step([np.arange(5.0), np.ones((2, 3))])
        optimizer.step([None, np.ones((2, 3))])
        return np.concatenate(weights, axis=None)

    def operations(length):
        np.testing.assert_allclose(trained(length, True), trained(length, False), rtol=1e-12)
        passes = [work for segment in programs[-1].segments for work in segment.passes]
        kernels = {kernel for work in passes for kernel in getattr(work, "rows", ())}
        return sum(len(kernel.operations) for kernel in kernels)

    assert operations(200) == operations(40)
