"""The ranking loss against optax and `jax.grad`, under each reduction."""

import functools

import array_api_strict
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optimcore as oc
from tests.losses import driver
from tests.losses.driver import Case

rng = np.random.default_rng(0)
LOGITS, LABELS, WEIGHTS = rng.normal(size=(3, 4)), rng.integers(0, 3, (3, 4)), rng.random((3, 4))
WHERE = np.array([[1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 1, 1]], bool)
ranking = functools.partial(Case, "ranking_softmax_loss")
CASES = [
    ranking(LOGITS, LABELS),
    ranking(LOGITS[0], LABELS[0], note="one list"),
    ranking(1e4 * LOGITS, LABELS, note="huge"),
    ranking(LOGITS, LABELS, where=WHERE, weights=WEIGHTS),
    ranking(LOGITS, LABELS, where=WHERE & False, note="nothing"),
    ranking(LOGITS, LABELS, where=WHERE, reduce_fn=None, note="none"),
    ranking(LOGITS, LABELS, where=WHERE, weights=WEIGHTS[:, :1], reduce_fn=jnp.sum, note="sum"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    "check", [driver.check_against_optax, driver.check_libraries, driver.check_16_bit]
)
def test_numbers(check, case):
    check(case)


def in_closed_form(*args, **kwargs):
    return driver.in_closed_form(oc.losses.ranking_softmax_loss, *args, **kwargs)


def test_under_jax():
    driver.check_under_jax(CASES[3])


@pytest.mark.parametrize("name", ["mean", "sum"])
def test_each_library_has_its_own_reductions(name):
    peer = functools.partial(driver.by_autodiff, optax.losses.ranking_softmax_loss)
    expected = ranking(LOGITS, LABELS, where=WHERE, reduce_fn=getattr(jnp, name)).jitted(peer)
    for xp in (np, array_api_strict, torch):
        case = ranking(LOGITS, LABELS, where=WHERE, reduce_fn=getattr(xp, name))
        driver.assert_all_close(case.call(in_closed_form, xp.asarray), expected)


def test_another_reduction_has_a_value_but_no_gradient():
    def mean(losses, where):
        return np.min(losses[where])

    loss = functools.partial(oc.losses.ranking_softmax_loss, where=WHERE)
    assert loss(LOGITS, LABELS, reduce_fn=mean) == loss(LOGITS, LABELS, reduce_fn=None)[::2].min()
    with pytest.raises(TypeError, match=r"derivative of reduce_fn.*np\.mean"):
        oc.losses.value_and_grad(loss)(LOGITS, LABELS, reduce_fn=mean)


def test_masked_items_may_hold_anything():
    logits, labels, weights = (np.where(WHERE, x, np.nan) for x in (LOGITS, LABELS, WEIGHTS))
    spoilt = in_closed_form(logits, labels, where=WHERE, weights=weights)
    driver.assert_all_close(spoilt, CASES[3].call(in_closed_form))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": 1.0}, ValueError, "at least one item"),
        ({"labels": LABELS[:, :1]}, ValueError, "labels must have the shape"),
        ({"where": WHERE[..., None]}, ValueError, "where must have the shape"),
        ({"weights": WEIGHTS[..., None]}, ValueError, "weights must have the shape"),
        ({"reduce_fn": "mean"}, TypeError, "reduce_fn must be a function"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        oc.losses.ranking_softmax_loss(**{"logits": LOGITS, "labels": LABELS} | change)
