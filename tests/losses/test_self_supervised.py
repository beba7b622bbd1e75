"""NT-Xent and the triplet loss against optax, `jax.grad` and PyTorch."""

import functools

import numpy as np
import pytest
import torch

import optimcore as oc
from tests.losses import driver
from tests.losses.driver import Case

ANCHORS, POSITIVES, NEGATIVES = TRIPLETS = np.random.default_rng(0).normal(size=(3, 6, 4))
LABELS = np.array([7, -1, 7, 3, -1, 7])
ntxent = functools.partial(Case, "ntxent")
triplet = functools.partial(Case, "triplet_margin_loss")
CASES = [
    ntxent(ANCHORS, LABELS),
    triplet(*TRIPLETS),
    ntxent(ANCHORS, LABELS, temperature=0.5),
    ntxent(1e4 * ANCHORS, LABELS, temperature=1e-4, note="huge"),
    ntxent(ANCHORS, 0 * LABELS, note="no negatives"),
    triplet(*TRIPLETS, axis=0, norm_degree=4, margin=0.25, eps=0.1),
    triplet(*(1e4 * TRIPLETS), norm_degree=12, note="huge"),
    triplet(ANCHORS, ANCHORS, NEGATIVES, margin=5.0, note="at the anchor"),
    triplet(ANCHORS[0], POSITIVES[0], NEGATIVES[0], margin=5.0, note="one"),
    triplet(*TRIPLETS, margin=np.arange(6.0)),
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    "check", [driver.check_against_optax, driver.check_libraries, driver.check_16_bit]
)
def test_numbers(check, case):
    check(case)


@pytest.mark.parametrize("case", [*CASES[:2], CASES[4], CASES[7]], ids=str)
def test_under_jax(case):
    driver.check_under_jax(case)


def test_the_length_of_an_embedding_does_not_count_and_zeros_have_no_slope():
    scales = np.array([[0], [1e-200], [1e200], [1], [1], [1]])
    loss = oc.losses.value_and_grad(oc.losses.ntxent)
    value, gradient = loss(scales * ANCHORS, LABELS)
    driver.assert_all_close((value, gradient * scales), loss(np.sign(scales) * ANCHORS, LABELS))
    assert not gradient[0].any()


def test_a_batch_without_positive_pairs_costs_nothing():
    value, gradient = oc.losses.value_and_grad(oc.losses.ntxent)(ANCHORS, np.arange(6))
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("degree", [0.5, 1, 1.5, 2, 3])
def test_any_degree_gives_the_norm_that_torch_takes(degree):
    positives = np.where(np.eye(6, 4) + np.eye(6)[:, -1:], ANCHORS, POSITIVES)
    anchors = torch.tensor(ANCHORS, requires_grad=True)
    losses = torch.nn.functional.triplet_margin_loss(
        anchors, torch.tensor(positives), torch.tensor(NEGATIVES), 4.0, degree, 0, reduction="none"
    )
    losses.mean().backward()
    ours = driver.in_closed_form(
        oc.losses.triplet_margin_loss, ANCHORS, positives, NEGATIVES, -1, degree, 4.0, 0
    )
    driver.assert_all_close(ours, [losses.detach(), losses.mean().item(), anchors.grad])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (ntxent(ANCHORS[0], LABELS), "batch, features"),
        (ntxent(ANCHORS, LABELS[:, None]), "one for each embedding"),
        (ntxent(ANCHORS, LABELS, temperature=0), "temperature must be"),
        (triplet(ANCHORS, POSITIVES[:, :1], NEGATIVES), "positives must have the shape"),
        (triplet(ANCHORS, POSITIVES, NEGATIVES[:, None]), "negatives must have the shape"),
        (triplet(*TRIPLETS, axis=2), "axis must name"),
        (triplet(*TRIPLETS, norm_degree=np.inf), "norm_degree must be"),
        (triplet(*TRIPLETS, margin=np.ones((6, 1))), "margin must have"),
        (triplet(*TRIPLETS, eps=-1), "eps must be"),
    ],
    ids=str,
)
def test_bad_input(case, message):
    with pytest.raises(ValueError, match=message):
        case.call(case.loss)
