"""Classes that are registered with JAX are trees here too, and our states are trees there."""

import dataclasses
import sys
from typing import Any, NamedTuple

import equinox as eqx
import flax.nnx
import jax
import numpy as np
import optax
import optree
import pytest

import optimcore as oc
from tests.processes import CHECKOUT, output_of
from tests.rules import problem
from tests.rules.cases import FUNCTIONS, one_of_each


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    bias: Any
    weight: Any
    name: str = dataclasses.field(default="layer", metadata={"static": True})


@flax.struct.dataclass
class Struct:
    bias: Any
    weight: Any


class Module(eqx.Module):
    bias: Any
    weight: Any

    def __call__(self, x):
        return x @ self.weight + self.bias


@jax.tree_util.register_pytree_node_class
class Node:
    def __init__(self, **parts):
        self.parts = dict(sorted(parts.items()))

    def tree_flatten(self):
        return tuple(self.parts.values()), tuple(self.parts)

    @classmethod
    def tree_unflatten(cls, names, values):
        return cls(**dict(zip(names, values, strict=True)))


class Tagged(NamedTuple):
    bias: Any
    weight: Any
    tag: str = "static"


jax.tree_util.register_pytree_node(Tagged, lambda x: (x[:2], x.tag), lambda t, x: Tagged(*x, t))

KINDS = [dict, Record, Struct, Module, Node, Tagged, flax.core.FrozenDict]
each_kind = pytest.mark.parametrize("kind", KINDS[1:], ids=lambda kind: kind.__name__)


def layer(kind, seed=0):
    return kind(**problem.random_tree(seed, "float32", shapes={"bias": (2,), "weight": (3, 2)}))


def trained(library, tx, kind):
    params = layer(kind)
    state = tx.init(params)
    for step in range(3):
        updates, state = tx.update(layer(kind, step + 1), state, params)
        params = library.apply_updates(params, updates)
    return params, state


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    problem.assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs), "float32")


@each_kind
def test_masks_and_labels_may_be_trees_of_that_kind(kind):
    def rule(library):
        mask = kind(bias=False, weight=True)
        parts = {"a": library.adamw(0.1, weight_decay=0.5, mask=mask), "b": library.sgd(0.1, 0.9)}
        # optax would call labels that are a module, so it is given a function.
        labels = kind(bias="b", weight="a")
        partition = library.partition(parts, labels if library is oc else lambda _: labels)
        return library.chain(library.clip_by_global_norm(1.0), partition)

    (ours, state), (theirs, expected) = (trained(x, rule(x), kind) for x in (oc, optax))
    assert_same(ours, theirs)
    problem.assert_close(jax.tree.leaves(state), jax.tree.leaves(expected), "float32")
    assert jax.tree.structure(jax.tree.map(lambda x: x * 1, state)) == jax.tree.structure(state)


def test_a_module_is_a_freeze_mask_and_dimension_numbers():
    def rules(kind):
        frozen = kind(bias=True, weight=False)
        numbers = kind(bias=None, weight=oc.contrib.MuonDimensionNumbers(1, 0))
        return [
            oc.selective_transform(oc.sgd(0.1), freeze_mask=frozen),
            oc.freeze(frozen),
            oc.contrib.muon(0.1, muon_weight_dimension_numbers=numbers),
        ]

    for tx, plain in zip(rules(Module), rules(dict), strict=True):
        assert_same(trained(oc, tx, Module)[0], Module(**trained(oc, plain, dict)[0]))


def test_a_registered_callable_still_makes_a_mask():
    mask = jax.tree_util.Partial(lambda rank, p: oc.tree.map(lambda x: x.ndim == rank, p), 2)
    expected = trained(oc, oc.freeze(Module(bias=False, weight=True)), Module)[0]
    assert_same(trained(oc, oc.freeze(mask), Module)[0], expected)


# Masks, labels and dimension numbers that are dicts fit no other class.
FOR_ANY_TREE = [x for x in FUNCTIONS if "tree" not in str(x) and "dimension_numbers" not in str(x)]


@pytest.mark.parametrize("case", one_of_each(FOR_ANY_TREE), ids=str)
def test_rule_treats_a_registered_class_as_a_dict(case):
    def run(kind):
        tx, params = case.call.make(oc), kind(**problem.parameters("float32", case.shapes))
        state = tx.init(params)
        for step, grads in enumerate(problem.gradients(4, "float32", shapes=case.shapes)):
            grads = kind(**grads)
            updates, state = tx.update(grads, state, params, **case.keywords(params, grads, step))
            params = oc.apply_updates(params, updates)
        assert type(params) is kind
        return jax.tree.leaves((params, state))

    for ours, plain in zip(run(Node), run(dict), strict=True):
        np.testing.assert_array_equal(ours, plain)


@each_kind
def test_the_toolbox_keeps_the_class(kind):
    def results(x):
        def loss(x):
            return oc.tree.vdot(x, x) / 2 + oc.tree.sum(x), oc.tree.map(lambda x: x + 1, x)

        return [
            oc.projections.projection_simplex(x),
            oc.projections.projection_box(x, oc.tree.zeros_like(x), 0.5),
            oc.tree.random_like(0, x),
            oc.tree.cast(x, "float16"),
            oc.incremental_update(x, oc.tree.ones_like(x), 0.1),
            oc.minimize(loss, x, jac=True).x,
        ]

    assert_same(results(layer(kind)), [kind(**x) for x in results(layer(dict))])


@pytest.mark.parametrize("kind", [Record, Struct, Module, flax.core.FrozenDict])
def test_a_state_is_searched_as_in_optax(kind):
    _, state = trained(oc, oc.sgd(0.1, 0.9), kind)
    holder = kind(bias=state, weight=None)
    for name in ("trace", "bias"):
        assert_same(oc.tree.get(holder, name), optax.tree.get(holder, name))
    assert_same(oc.tree.set(holder, trace=7.0), optax.tree.set(holder, trace=7.0))
    doubled = oc.tree.map_params(oc.sgd(0.1, 0.9), lambda x: 2 * x, state)
    assert_same(doubled, jax.tree.map(lambda x: 2 * x, state))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [Record, Struct, Module, flax.core.FrozenDict])
def test_optimizer_updates_numpy_arrays_within(kind, fused):
    params = layer(kind)
    opt = oc.Optimizer(params, oc.adamw(0.1, mask={"bias": False, "weight": True}), fused=fused)
    for step in range(3):
        opt.step(layer(kind, step + 1))
    tx = optax.adamw(0.1, mask=kind(bias=False, weight=True))
    assert_same(params, trained(optax, tx, kind)[0])


@pytest.mark.parametrize("kind", [Record, Module, flax.core.FrozenDict])
def test_optimizer_asks_for_a_mask_of_dicts(kind):
    tx = oc.adamw(0.1, mask=kind(bias=False, weight=True))
    with pytest.raises(ValueError, match=f"expected a {kind.__name__}.*found a dict"):
        oc.Optimizer(layer(kind), tx)


def test_none_stands_against_an_array():
    full, part = layer(Module), Module(bias=None, weight=np.ones((3, 2), np.float32))
    assert_same(oc.apply_updates(part, full), optax.apply_updates(part, full))
    ours, theirs = (x.add_decayed_weights(0.1) for x in (oc, optax))
    assert_same(*(tx.update(part, tx.init(full), full)[0] for tx in (ours, theirs)))


@pytest.mark.parametrize("name", ["trace", "ema", "adamax", "rmsprop", "adabelief", "radam"])
def test_a_leaf_with_state_may_get_none(name):
    full, part = layer(Module), Module(bias=None, weight=np.ones((3, 2), np.float32))
    ours, theirs = (getattr(x, name)(0.5) for x in (oc, optax))
    assert_same(*(tx.update(part, tx.init(full), full)[0] for tx in (ours, theirs)))


def test_what_cannot_train_is_named():
    with pytest.raises(TypeError, match=r"is a Node, a tree of JAX's.*functional form"):
        oc.Optimizer(layer(Node), oc.sgd(0.1))
    with pytest.raises(TypeError, match="'w' is a Param, a tree of JAX's"):
        oc.Optimizer({"w": flax.nnx.Param(np.ones(2))}, oc.sgd(0.1))
    with pytest.raises(TypeError, match=r"expected an array, not a builtins\.function"):
        oc.adam(0.1).init(Module(bias=layer, weight=np.ones(2)))


def test_a_difference_is_named():
    with pytest.raises(ValueError, match="the Record at 'a' has other static fields"):
        oc.tree.add({"a": Record(1.0, 1.0)}, {"a": Record(1.0, 1.0, "other")})
    with pytest.raises(ValueError, match="label 'c' of 'weight' has no transformation"):
        oc.partition({"a": oc.sgd(0.1)}, Module("a", "c")).init(layer(Module))


def test_a_class_may_be_registered_late_and_stays_a_leaf_for_optree():
    kind = dataclasses.make_dataclass("Late", ["x"])
    value = kind(1.0)
    assert oc.tree.leaves(value) == [value]
    jax.tree_util.register_dataclass(kind)
    assert oc.tree.leaves(value) == [1.0]
    assert optree.tree_leaves(value) == [value]


def test_jax_may_be_imported_late():
    program = """
import sys, optimcore as oc
oc.adam(0.1).init(oc.tree.map(float, [1]))
print("jax" in sys.modules)
import jax
print(oc.tree.leaves(jax.tree_util.Partial(max, 2)))
"""
    assert output_of(sys.executable, "-c", program, cwd=CHECKOUT).split() == ["False", "[2]"]
