"""Sparse gradients with each option, and the ways to ask for `lazy`."""

import copy
import pickle

import numpy as np
import pytest

import optimcore as oc
from tests.sparse.twins import OPTIONS, SHAPE, Twins, adam, draw, rows, run_with_options, table

BOTH_WAYS = pytest.mark.parametrize("fused", [False, True], ids=["eager", "fused"])


def two_tables():
    return {"a": draw(0, SHAPE), "b": draw(1, SHAPE)}


def resting(optimizer, params):
    """Take a step, and return the tables whose other rows stayed."""
    before = copy.deepcopy(params)
    grads = {name: rows([1]) for name in params}
    optimizer.step(list(grads.values()) if len(optimizer.param_groups) > 1 else grads)
    return [name for name in params if (params[name][0] == before[name][0]).all()]


def in_groups(params, **keys):
    return [{"params": params["a"], **keys}, {"params": params["b"]}]


@BOTH_WAYS
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(name, lazy, fused):
    optimizer = run_with_options(OPTIONS[name], lazy, fused)
    if fused and lazy and not name.startswith("rate by"):  # A broadcast costs the whole table.
        assert optimizer.step_info().library_calls == {}


@BOTH_WAYS
def test_accumulation_gives_the_dense_result(fused):
    twins = Twins(oc.Adagrad, table(), update_every=2, fused=fused)
    for indices in ([3, 1, 3], [0], [2], [2, 5]):
        twins.step({"table": rows(indices)})
    assert twins.sparse.steps == 2


@BOTH_WAYS
def test_the_average_moves_in_all_rows(fused):
    weights, history = draw(0, SHAPE), []
    optimizer = adam({"table": weights}, lazy=True, average_decay=0.5, fused=fused)
    for indices in ([3, 1], [0], [2]):
        optimizer.step({"table": rows(indices)})
        history.append(weights.copy())
    average = optimizer.state_dict()["state"]["table"]["average"]
    np.testing.assert_allclose(average, np.average(history, 0, [1, 2, 4]), atol=1e-6)


@BOTH_WAYS
def test_groups_and_overrides_win_over_the_option(fused):
    params = two_tables()
    assert resting(adam(in_groups(params, lazy=True), fused=fused), params) == ["a"]
    assert resting(adam(in_groups(params, lazy=False), lazy=True, fused=fused), params) == ["b"]
    overrides = {"*": {"lazy": True, "lr": 0.2}, "a": {"lazy": False}}
    assert resting(adam(params, overrides=overrides, fused=fused), params) == ["b"]
    ready = oc.adamw(0.1, weight_decay=0.1)
    optimizer = oc.Optimizer(params, ready, overrides={"b": {"lazy": True}}, fused=fused)
    assert resting(optimizer, params) == ["b"]
    assert resting(oc.Optimizer(in_groups(params, lazy=True), ready, fused=fused), params) == ["a"]


def test_an_added_group_may_be_lazy():
    params = two_tables()
    optimizer = adam([{"params": params["a"]}])
    optimizer.step([rows([1])])
    optimizer.add_param_group({"params": params["b"], "lazy": True})
    assert resting(optimizer, params) == ["b"]


def test_assignments_take_effect_and_are_saved():
    params = two_tables()
    optimizer = adam(in_groups(params, lazy=False))

    def check(expected):
        fresh = adam(in_groups(params, lazy=False))
        fresh.load_state_dict(optimizer.state_dict())
        for each in (optimizer, optimizer, fresh):
            assert resting(each, params) == expected

    check([])
    assert "lazy" not in repr(adam(params))
    optimizer.lazy = True
    assert "lazy=True" in repr(optimizer)
    check(["b"])
    optimizer.param_groups[1]["lazy"] = False
    check([])
    del optimizer.param_groups[0]["lazy"]
    check(["a"])


@pytest.mark.parametrize("way", ["option", "group", "override"])
def test_copies_and_checkpoints_go_on_bit_for_bit(way, tmp_path):
    def make(params):
        if way == "group":
            return adam(in_groups(params, lazy=True)), params
        options = {"lazy": True} if way == "option" else {"overrides": {"a": {"lazy": True}}}
        return adam(params, **options), params

    first, loaded = make(two_tables()), make(two_tables())
    resting(*first)
    oc.save(tmp_path / "run", first[0])
    oc.load(tmp_path / "run", loaded[0])
    for other in [first, loaded, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]:
        assert "a" in resting(*other)
        np.testing.assert_equal(other[1], first[1])


def test_a_group_refuses_a_lazy_that_is_no_flag():
    params = two_tables()
    with pytest.raises(TypeError, match="lazy must be True or False"):
        adam(in_groups(params, lazy="thawed later"))
    optimizer = adam(in_groups(params, lazy=np.True_))
    with pytest.raises(TypeError, match="lazy must be True or False"):
        optimizer.param_groups[0]["lazy"] = 3
    assert resting(optimizer, params) == ["a"]


def halving(learning_rate: float = 1.0, lazy: bool = False):
    return oc.chain(oc.add_decayed_weights(1.0), oc.sgd(learning_rate * (0.5 if lazy else 1.0)))


class Halving(oc.PerParameterOptimizer):
    rule = staticmethod(halving)

    def __init__(self, params, learning_rate=1.0, lazy=False, **options):
        super().__init__(locals())
        self.lazy = lazy


@pytest.mark.parametrize("way", ["keyword", "group", "override", "class", "attribute"])
def test_a_rule_keeps_its_own_argument_named_lazy(way):
    weights = np.ones(SHAPE)
    if way == "group":
        optimizer = oc.Optimizer([{"params": weights, "lazy": True}], halving)
    elif way == "override":
        optimizer = oc.Optimizer([weights], halving, overrides={"*": {"lazy": True}})
    elif way == "keyword":
        optimizer = oc.Optimizer([weights], halving, {"lazy": True})
    else:
        optimizer = Halving([weights], lazy=way == "class")
        if way == "attribute":
            optimizer.lazy = True
    optimizer.step([rows([1])])
    assert weights[0, 0] == 0.5
