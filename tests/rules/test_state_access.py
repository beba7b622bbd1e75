"""Parts of a state are found, replaced and mapped as optax does it."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore as oc
from tests.rules import problem
from tests.rules.case import Call
from tests.rules.cases import FUNCTIONS

RULE = Call(
    "chain",
    Call("masked", Call("trace", 0.9), problem.MASK),
    Call("scale_by_adam"),
    Call("scale_by_learning_rate", problem.FALLING_RATE),
)


def state_of(library):
    params = problem.parameters("float32")
    return RULE.make(library).init(params if library is oc else oc.tree.map(jnp.asarray, params))


def in_adam(path, value):
    return path[-1].tuple_name == "ScaleByAdamState"


@pytest.mark.parametrize("key", ["count", "mu", "bias", "TraceState", "absent"])
def test_finds_what_optax_finds(key):
    def paths(library):
        found = library.tree.get_all_with_path(state_of(library), key)
        return sorted([str(step) for step in path] for path, _ in found)

    assert paths(oc) == paths(optax)


def test_get():
    state = state_of(oc)
    assert oc.tree.get(state, "mu") is state[1].mu
    assert oc.tree.get(state, "ScaleByAdamState") is state[1]
    assert oc.tree.get(state, "absent", 7) == 7
    assert oc.tree.get(state, "count", filtering=in_adam) == 0
    path, _ = oc.tree.get_all_with_path(state, "nu")[0]
    assert path[-1] == oc.tree_utils.NamedTupleKey("ScaleByAdamState", "nu")
    with pytest.raises(KeyError, match=r"multiple values for 'count', at \[1\]/ScaleByAdamState"):
        oc.tree.get(state, "count")


@pytest.mark.parametrize(
    ("filtering", "values"),
    [(None, {"count": 5}), (in_adam, {"count": 5}), (None, {"TraceState": 1, "gain": 2})],
)
def test_sets_what_optax_sets(filtering, values):
    state = state_of(oc)
    expected = optax.tree.set(state_of(optax), filtering, **values)
    problem.assert_close(oc.tree.set(state, filtering, **values), expected, "float32")
    problem.assert_close(state, state_of(oc), "float32")


def test_set_reaches_below_a_match_and_keeps_the_order_of_keys():
    state = oc.tree.set({"inner": (oc.ScaleByScheduleState(0), None), "count": 0}, count=5)
    assert list(state.items()) == [("inner", ((5,), None)), ("count", 5)]


def test_set_refuses_an_unknown_name():
    with pytest.raises(KeyError, match="no values called 'cuont'"):
        oc.tree.set(state_of(oc), cuont=1)


def test_map_params_gives_optax_results():
    def mapped(library):
        return library.tree_map_params(
            RULE.make(library), lambda x: x + 1, state_of(library), transform_non_params=lambda x: 7
        )

    problem.assert_close(mapped(oc), mapped(optax), "float32")


def test_map_params_pairs_the_state_with_other_trees():
    names = {name: name for name in problem.SHAPES}
    state = oc.tree.map_params(
        RULE.make(oc).init,
        lambda x, name: name if isinstance(x, np.ndarray) else None,
        state_of(oc),
        names,
        is_leaf=lambda x: isinstance(x, oc.MaskedNode),
    )
    assert state[0].inner_state.trace == {**names, "bias": None}
    assert state[1] == (0, names, names)


def test_map_params_reaches_every_leaf_of_every_rule():
    failures = []
    for case in FUNCTIONS:
        if case.shapes == problem.SHAPES or not case.shapes:
            rule = case.call.make(oc)
            state = rule.init(problem.parameters("float32"))
            try:
                same = oc.tree.map_params(rule, lambda x: x, state)
                assert problem.layout(same) == problem.layout(state)
            except Exception as error:
                failures.append(f"{case}: {error!r}")
    assert not failures, "\n".join(failures)
