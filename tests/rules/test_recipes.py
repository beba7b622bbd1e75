"""Transformations and schedules print and pickle as the calls that built them."""

import copy
import functools
import inspect
import pickle
import pickletools
import types
import typing

import jax
import numpy as np
import pytest

import optimcore as oc
from optimcore.transforms.recipes import factory_names, public_name
from tests.rules import problem
from tests.rules.cases import FUNCTIONS, SCHEDULES

PUBLIC = {name: getattr(m, name) for m in (oc.contrib, oc) for name in m.__all__}


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def numbers(tx, case=None):
    return problem.run_functional(tx, 2, "float64", **({"case": case} if case else {}))[0]


def halve(grads, state, params=None):
    return oc.tree.map(lambda g: g / 2, grads), state


class EveryOther(oc.MultiSteps):
    def __init__(self, opt):
        super().__init__(opt, 2)


def test_every_public_factory_is_recorded_and_found_by_its_public_name():
    kinds = (oc.GradientTransformation, oc.GradientTransformationExtraArgs, oc.Schedule)
    functions = [f for f in PUBLIC.values() if inspect.isfunction(f)]
    unloaded = {"OptimizeResult": object}  # `minimize` imports SciPy only when it runs.
    factories = [
        f for f in functions if typing.get_type_hints(f, None, unloaded).get("return") in kinds
    ]
    assert len(factories) > 140
    assert [f.__name__ for f in factories if not hasattr(f, "__wrapped__")] == []
    assert [f.__name__ for f in factories if not public_name(f)] == []


@pytest.mark.parametrize("case", FUNCTIONS, ids=str)
def test_a_transformation_prints_and_pickles_as_built(case):
    tx = case.call.make(oc)
    assert repr(tx).startswith(f"{case.call.function(oc).__name__}(")
    if "<lambda>" in repr(tx):
        with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
            pickle.dumps(tx)
        return
    twin = pickled(tx)
    assert (type(twin), factory_names(twin)) == (type(tx), factory_names(tx))
    np.testing.assert_equal(numbers(twin, case), numbers(tx, case))


@pytest.mark.parametrize("case", SCHEDULES, ids=str)
def test_a_schedule_prints_and_pickles_as_built(case):
    schedule = case.call.make(oc)
    assert repr(schedule).startswith(f"{case.call.function(oc).__name__}(")
    if "<lambda>" not in repr(schedule):
        assert pickled(schedule) == eval(repr(schedule), dict(PUBLIC)) == schedule


NAMES = {
    "chain(clip(1.0), adam(0.1))": "chain(clip, adam)",
    "adamw(linear_schedule(0.1, 0, 10), mu_dtype='float32')": "adamw",
    "prodigy()": "prodigy",
    "masked(mask={'a': True}, inner=sgd(0.1))": "masked(sgd)",
    "partition({'b': sgd(1), 'a': lion(1)}, ['a', 'b'])": "partition(lion, sgd)",
    "named_chain(('first', clip(1)), ('second', scale(-1)))": "named_chain(clip, scale)",
    "MultiSteps(adam(0.1), 2, should_skip_update_fn=skip_not_finite)": "MultiSteps(adam)",
    "inject_hyperparams(adam, 'eps')(learning_rate=0.1)": "inject_hyperparams(adam)",
    "inject_hyperparams(sgd)(WrappedSchedule(noam_schedule(8)))": "inject_hyperparams(sgd)",
    "with_extra_args_support(clip(1.0))": "with_extra_args_support(clip)",
    "chain(GradientTransformation(identity().init, halve))": "chain(GradientTransformation)",
}


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, pickled])
@pytest.mark.parametrize("source", NAMES)
def test_a_copy_prints_as_its_source(source, clone):
    tx = clone(eval(source, {**PUBLIC, **vars(oc.schedules), "halve": halve}))
    assert (repr(tx), factory_names(tx)) == (source, NAMES[source])


def test_a_pickle_names_no_file_of_a_factory():
    inner = oc.inject_hyperparams(oc.contrib.prodigy)(oc.cosine_decay_schedule(1.0, 10))
    tx = oc.MultiSteps(oc.chain(oc.clip(1.0), inner), 2, True, oc.skip_not_finite)
    texts = {str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(tx))}
    files = {text for text in texts if text.startswith("optimcore.") and ":" not in text}
    assert files == {"optimcore.transforms.base", "optimcore.transforms.recipes"}


@pytest.mark.parametrize(
    "tx",
    [
        oc.GradientTransformation(oc.trace(0.9).init, halve),
        oc.GradientTransformation(*oc.adam(0.1)),
        oc.adam(0.1)._replace(update=halve),
        oc.with_extra_args_support(oc.GradientTransformation(oc.identity().init, halve)),
        oc.MultiSteps(oc.trace(0.9), 2).gradient_transformation(),
        oc.MultiSteps(oc.trace(0.9), 2).inner_opt,
        EveryOther(oc.trace(0.9)),
        oc.inject_hyperparams(functools.partial(oc.sgd, nesterov=True))(0.1, 0.9),
        oc.inject_hyperparams(oc.adam, static_args=iter(["b1"]))(0.1),
        oc.sgd(oc.compose_schedules(oc.constant_schedule(x) for x in (0.5, 0.2))),
        oc.sgd(oc.compose_schedules({"a": oc.constant_schedule(0.5)}.values())),
        oc.sgd(oc.piecewise_constant_schedule(1.0, types.MappingProxyType({1: 0.5}))),
    ],
    ids=factory_names,
)
def test_parts_and_unusual_arguments_pickle(tx):
    assert type(pickled(tx)) is type(tx)
    np.testing.assert_equal(numbers(pickled(tx)), numbers(tx))


def test_replacing_a_function_drops_the_recipe():
    tx = oc.clip(1.0)
    assert repr(tx._replace(update=halve)) == "GradientTransformation(clip(1.0).init, halve)"
    mixed = tx._replace(update=oc.clip(2.0).update)
    assert repr(mixed) == "GradientTransformation(clip(1.0).init, clip(2.0).update)"


def test_wrapping_leaves_the_inner_rule_as_it_was():
    tx = oc.adam(0.1)
    assert oc.with_extra_args_support(tx) is oc.with_extra_args_support(tx=tx) is tx
    assert repr(oc.projected(tx, halve)) == "projected(adam(0.1), halve)"
    assert repr(tx) == "adam(0.1)"


def test_later_changes_to_an_argument_reach_neither_the_rule_nor_its_recipe():
    mask, factor = {"a": [True, False]}, np.array(2.0)
    tx = oc.masked(oc.scale(factor), mask)
    mask["a"][1], factor[()] = True, 3.0
    grads = {"a": [1.0, 1.0]}
    for each in (tx, pickled(tx)):
        assert each.update(grads, each.init(grads))[0] == {"a": [2.0, 1.0]}


def test_a_schedule_that_a_scheduler_has_loaded_into_keeps_the_loaded_values():
    def scheduler(value):
        return oc.lr_scheduler.LambdaLR(oc.SGD([np.ones(1)], 1.0), oc.constant_schedule(value))

    target = scheduler(0.5)
    target.load_state_dict(scheduler(0.25).state_dict())
    assert pickled(target.lr_lambdas[0])(0) == 0.25


def test_a_refused_call_does_not_stop_later_ones_being_recorded():
    with pytest.raises(ValueError, match="b1"):
        oc.adam(0.1, b1=2.0)
    assert repr(oc.adam(0.1)) == "adam(0.1)"


def test_a_transformation_is_a_static_argument_of_jit():
    @functools.partial(jax.jit, static_argnums=0)
    def step(tx, x):
        init, update = tx
        return update(x, init(x))[0]

    assert step(oc.sgd(0.5), np.ones(2, "float32")).tolist() == [-0.5, -0.5]
