"""`Rows` against what tf-keras itself gave for `IndexedSlices`, and the option `lazy`."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

import optimcore as oc
from optimcore.compat import keras
from tests.compat.keras_sparse_cases import PLAIN, start, subclasses, train
from tests.compat.test_keras_hooks import OPS, RECORDED, Variable
from tests.compat.test_keras_numbers import one_by_one

GATHERING = {"rows": oc.Rows, "gather": lambda x, i: (x.data if type(x) is Variable else x)[i]}
SUBCLASSES = subclasses(keras, SimpleNamespace(**vars(OPS), **GATHERING))
WAYS = {"eager": {"fused": False}, "hooks": {"gradient_transformers": [list]}}


def dense(indices, values):
    table = np.zeros((6, 2))
    np.add.at(table, indices, values)
    return table


def outcome(opt, rows=oc.Rows):
    return train(opt, start(), rows) + opt.get_weights()


def assert_close(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, np.array(expected), rtol=1e-12, atol=1e-15, strict=True)


def recorded(case):
    return RECORDED[f"sparse/{case}"]["variables"] + RECORDED[f"sparse/{case}"]["weights"]


@pytest.mark.parametrize("case", PLAIN)
@pytest.mark.parametrize("way", ["fused", "eager", "subclass"])
def test_variables_and_weights_are_those_of_keras(case, way):
    name, arguments = PLAIN[case]
    kind = one_by_one(getattr(keras, name)) if way == "subclass" else getattr(keras, name)
    opt = kind(**arguments, fused=way == "fused")
    assert_close(train(opt, start(), oc.Rows, case) + opt.get_weights(), recorded(case))
    if way == "fused" and opt.lazy:
        assert opt.step_info().library_calls == {}


@pytest.mark.parametrize("case", SUBCLASSES)
def test_hooks_give_what_they_give_in_keras(case):
    opt = SUBCLASSES[case]()
    variables = train(opt, list(map(Variable, start())), oc.Rows)
    assert_close([x.data for x in variables] + opt.get_weights(), recorded(case))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("clip", ["clipvalue", "clipnorm", "global_clipnorm"])
def test_without_lazy_and_with_repeated_rows_the_result_is_the_dense_one(way, clip):
    ours, plain = (keras.SGD(0.1, 0.5, lazy=False, **{clip: 0.5}, **WAYS[way]) for _ in range(2))
    assert_close(outcome(ours), outcome(plain, dense))


@pytest.mark.parametrize("asked", [{"lazy": True, **x} for x in WAYS.values()] + [{}])
def test_adam_can_be_lazy(asked):
    opt, table = keras.Adam(**asked or {"overrides": {"0": {"lazy": True}}}), np.ones((3, 2))
    opt.apply_gradients([(oc.Rows([0], np.ones((1, 2))), table)])
    before = [x[0].copy() for x in (table, *opt.weights[1:])]
    opt.apply_gradients([(oc.Rows([1], np.ones((1, 2))), table)])
    np.testing.assert_equal([x[0] for x in (table, *opt.weights[1:])], before)
    assert (table[:2] < 1).all()


def test_lazy_confines_a_subclasss_sparse_step():
    opt = SUBCLASSES["decaying_adam"]()
    opt.lazy = True
    table, _ = train(opt, list(map(Variable, start())), oc.Rows)
    assert (table.data == start()[0]).all(axis=1).tolist() == [False] * 5 + [True]


def test_the_default_gives_way_to_update_every(tmp_path):
    ours, plain = (keras.SGD(0.1, 0.5, update_every=2, fused=False) for _ in range(2))
    assert_close(outcome(ours), outcome(plain, dense))
    assigned, resumed = (keras.SGD(0.1, 0.5, fused=False) for _ in range(2))
    outcome(assigned)
    assigned.update_every = 2
    oc.save(tmp_path / "run", assigned)
    train(resumed, start(), dense)
    oc.load(tmp_path / "run", resumed)
    assert (assigned.lazy, resumed.lazy, resumed.update_every) == (False, False, 2)
    resumed.update_every = 1
    assert resumed.lazy
    with pytest.raises(ValueError, match="update_every cannot go with lazy"):
        assigned.lazy = True
    with pytest.raises(ValueError, match="update_every cannot go with lazy"):
        keras.SGD(lazy=True, update_every=2)


@pytest.mark.parametrize("lazy", [None, False, True])
@pytest.mark.parametrize("kind", [keras.Adam, keras.RMSprop])
def test_lazy_survives_configs_pickles_and_checkpoints(kind, lazy, tmp_path):
    arguments = {"fused": False} | ({"momentum": 0.5} if kind is keras.RMSprop else {})
    opt = kind(**arguments, **{} if lazy is None else {"lazy": lazy})
    assert opt.get_config().get("lazy") is lazy
    copies = [kind.from_config(opt.get_config()), pickle.loads(pickle.dumps(opt))]
    expected = outcome(opt)
    assert opt.get_config().get("lazy") is lazy
    for other in copies:
        np.testing.assert_equal(outcome(other), expected)

    first, loaded = kind(**arguments), kind(fused=False)
    first.build(variables := start())
    if lazy is not None:
        first.lazy = lazy
    train(first, variables, oc.Rows, steps=range(3))
    oc.save(tmp_path / "run", first)
    loaded.build(fresh := start())
    oc.load(tmp_path / "run", loaded)
    for other, own in [(loaded, fresh), pickle.loads(pickle.dumps((first, variables)))]:
        train(other, own, oc.Rows, steps=range(3, 6))
        np.testing.assert_equal(own + other.get_weights(), expected)
        assert other.get_config().get("lazy") is lazy


@pytest.mark.parametrize("call", ["minimize", "get_updates", "step", "closure"])
def test_rows_are_read_from_grad(call):
    opt, variables = keras.SGD(momentum=0.75, decay=0.5, fused=False), list(map(Variable, start()))
    opt.build(variables)

    def apply_gradients(pairs):
        def backward():
            for grad, variable in pairs:
                variable.grad = grad

        if call == "step":
            backward()
            opt.step()
        elif call == "closure":
            opt.step(backward)
        else:
            getattr(opt, call)(SimpleNamespace(backward=backward), variables)

    train(SimpleNamespace(apply_gradients=apply_gradients), variables, oc.Rows)
    assert_close([x.data for x in variables] + opt.get_weights(), recorded("sgd_momentum"))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("rows", "constraint", "error", "words"),
    [
        (oc.Rows([6], np.ones((1, 2))), None, IndexError, "lists row 6"),
        (oc.Rows([1], np.ones((1, 3))), None, ValueError, "have shape"),
        (oc.Rows([1], np.full((1, 2), np.nan)), None, ValueError, "NaN"),
        (oc.Rows([1], np.ones((1, 2))), np.abs, RuntimeError, "constraint"),
    ],
)
def test_a_refused_step_changes_nothing(way, rows, constraint, error, words):
    opt, (table, bias) = keras.SGD(0.1, 0.5, **WAYS[way]), map(Variable, start())
    train(opt, [table, bias], oc.Rows, steps=range(1))
    before, table.constraint = [table.data.copy(), bias.data.copy(), *opt.get_weights()], constraint
    with pytest.raises(error, match=words):
        opt.apply_gradients([(np.ones(3), bias), (rows, table)])
    np.testing.assert_equal([table.data, bias.data, *opt.get_weights()], before)


def test_a_sparse_hook_leaves_dense_steps_their_options():
    opt, variables = type(SUBCLASSES["sparse_hook_alone"]())(average_decay=0.5), start()
    train(opt, variables, dense, steps=range(1))
    with pytest.raises(ValueError, match="its own _resource_apply_sparse"):
        train(opt, variables, oc.Rows)
    with pytest.raises(TypeError, match="pass over hooks"):
        opt.step([oc.Rows([0], np.ones((1, 2))), np.ones(3)])
    assert opt.iterations == 1


def test_a_subclass_with_only_a_dense_hook_gets_the_dense_form():
    class Shrinking(keras.OptimizerV2):
        def _resource_apply_dense(self, grad, var):
            var -= 0.1 * (grad + var)

    assert_close(outcome(Shrinking("rows")), outcome(Shrinking("dense"), dense))


@pytest.mark.parametrize("way", WAYS)
def test_a_scipy_matrix_counts_as_its_rows(way):
    opt = keras.SGD(momentum=0.75, decay=0.5, **WAYS[way])
    found = outcome(opt, lambda *rows: scipy.sparse.csr_array(dense(*rows)))
    assert_close(found, recorded("sgd_momentum"))
