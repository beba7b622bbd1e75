"""What is refused, before anything is written."""

import numpy as np
import pytest

import optimcore as oc
from tests.optimizer.helpers import error_naming, refused, unchanged
from tests.sparse.twins import SHAPE, adam, bad_gradients, draw, rows, table

BAD = bad_gradients()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_bad_gradient_changes_nothing(good_steps, lazy, fused):
    params = {"first": draw(0, SHAPE), **table()}
    optimizer, good = adam(params, lazy=lazy, fused=fused), {name: rows([1]) for name in params}
    for gradient, kind, message in BAD:
        for _ in range(good_steps):
            optimizer.step(good)
        with unchanged(optimizer, params), pytest.raises(kind, match=message) as caught:
            optimizer.step(good | {"table": gradient})
        assert "'table'" in str(caught.value)


def test_indices_that_are_edited_are_checked_again():
    params, gradient = table(), rows([1, 2])
    optimizer = adam(params, lazy=True, check_finite=False)
    for _ in range(2):
        optimizer.step({"table": gradient})
    gradient.indices[1] = 6
    with unchanged(optimizer, params), pytest.raises(IndexError, match="row 6"):
        optimizer.step({"table": gradient})


def test_a_scalar_has_no_rows():
    params = [np.array(1.0)]
    with refused(optimizer := adam(params), params, "0-d"):
        optimizer.step([oc.Rows([0], np.ones(1))])


def test_lazy_must_be_a_flag():
    with error_naming("lazy", "True or False"):
        adam(table(), lazy="yes")
    with error_naming("lazy", "True or False"):
        adam(table(), overrides={"table": {"lazy": "yes"}})
    with error_naming("lazy", "True or False"):
        oc.Optimizer([{"params": table(), "lazy": "yes"}], oc.adam(0.1))


def test_accumulation_cannot_be_lazy():
    params = table()
    for options in ({"lazy": True}, {"overrides": {"table": {"lazy": True}}}):
        with error_naming("update_every", "lazy"):
            adam(params, update_every=2, **options)
    with refused(optimizer := adam(params, lazy=True), params, "update_every", "lazy"):
        optimizer.update_every = 2
    with refused(optimizer := adam(params, update_every=2), params, "update_every", "lazy"):
        optimizer.lazy = True
    with refused(optimizer, params, "update_every", "lazy"):
        optimizer.param_groups[0].update(lazy=True, lr=3.0)
    with refused(optimizer, params, "update_every", "lazy"):
        optimizer.add_param_group({"params": draw(0, SHAPE), "lazy": True})


@pytest.mark.parametrize(
    "rule",
    [
        oc.adafactor(0.1, min_dim_size_to_factor=2),
        oc.sm3(0.1),
        oc.flatten(oc.adam(0.1)),
        oc.lbfgs(),
        oc.apply_every(2),
    ],
    ids=["adafactor", "sm3", "flatten", "lbfgs", "apply_every"],
)
def test_a_rule_that_cannot_leave_rows_alone(rule):
    params = table()
    with error_naming("lazy"):
        oc.Optimizer(params, rule, lazy=True).step({"table": rows([1])})
    np.testing.assert_equal(params, table())
