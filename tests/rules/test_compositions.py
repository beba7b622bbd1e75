"""Random chains of the table's rules, in nested wrappers, agree between fused and eager."""

from functools import cache

import numpy as np
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import optimcore as oc
from tests.rules import problem
from tests.rules.case import Call
from tests.rules.cases import FUNCTIONS
from tests.rules.cases.wrappers import Named, growing, not_every_third

NAMES = list(problem.SHAPES)
CALLS = sorted((case.call for case in FUNCTIONS if not (case.extra or case.shapes)), key=str)


@cache
def takes_a_bare_vector(call):
    """Whether `flatten` and `per_leaf` can hold it, as they cannot a mask by name."""
    tx, vector = call.make(oc), np.ones(3)
    try:
        tx.update(vector, tx.init(vector), vector)
    except (ValueError, TypeError, AttributeError):
        return False
    return True


def calls(name, *arguments):
    return st.builds(Call, st.just(name), *arguments)


def chains(rules):
    return st.lists(rules, min_size=2, max_size=3).map(lambda links: Call("chain", *links))


def by_name(values):
    return st.fixed_dictionaries(dict.fromkeys(NAMES, values))


def wrappers(rules):
    skips = st.sampled_from([None, Named("skip_large_updates", max_squared_norm=250.0)])
    windows = st.sampled_from([2, 3, growing])
    return st.one_of(
        chains(rules),
        calls("named_chain", st.tuples(st.just("z"), rules), st.tuples(st.just("a"), rules)),
        calls("masked", rules, by_name(st.booleans())),
        calls("partition", st.fixed_dictionaries({0: rules, 1: rules}), by_name(st.integers(0, 1))),
        calls("conditionally_mask", rules, st.just(not_every_third)),
        calls("conditionally_transform", rules, st.just(not_every_third)),
        calls("apply_if_finite", rules, st.just(1)),
        calls("MultiSteps", rules, windows, st.booleans(), skips, st.none()),
    )


plain = st.sampled_from(CALLS)
on_vectors = plain.filter(takes_a_bare_vector)
leaves = st.one_of(plain, calls("flatten", on_vectors), calls("per_leaf", on_vectors))
compositions = wrappers(st.recursive(leaves, wrappers, max_leaves=2))
presences = st.lists(st.sets(st.sampled_from(NAMES), min_size=1), min_size=6, max_size=6)


def run(call, presences, fused):
    params = problem.parameters("float64")
    optimizer = oc.Optimizer(params, call.make(oc), fused=fused)
    for grads, present in zip(problem.gradients(6, "float64"), presences, strict=True):
        optimizer.step({name: grads[name] if name in present else None for name in NAMES})
    return params, optimizer.state_dict()["state"]


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(compositions, presences)
def test_fused_equals_eager(call, presences):
    with np.errstate(all="ignore"):
        expected = run(call, presences, fused=False)
    # Some chains are nonsense, and diverge.
    assume(all(np.isfinite(leaf).all() for leaf in oc.tree.leaves(expected)))
    result = run(call, presences, fused=True)
    problem.assert_close(result, expected, "float64")
    assert problem.layout(result) == problem.layout(expected), str(call)
