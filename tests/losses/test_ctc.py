"""CTC against optax, `jax.grad` and PyTorch."""

import math

import numpy as np
import optax
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optimcore as oc
from tests.losses import driver
from tests.losses.driver import Case

LOGITS = np.random.default_rng(0).normal(size=(4, 6, 5))
# Rows: repeats; padding that repeats the last label; no labels; a gap among the frames.
FRAME_PADDINGS = np.array([[0.0] * 6, [0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 0, 0]])
LABELS = np.array([[1, 1, 2], [3, 2, 2], [-1, 99, 0], [2, 3, 2]])
LABEL_PADDINGS = np.array([[0.0, 0, 0], [0, 0, 1], [1, 1, 1], [0, 0, 0]])
BATCH = LOGITS, FRAME_PADDINGS, LABELS, LABEL_PADDINGS
# Too few frames for the repeats; too few for the labels; none and no labels; none.
FEW_FRAMES = np.arange(6) >= np.array([[3], [1], [0], [0]])
INFEASIBLE = LOGITS, FEW_FRAMES.astype(float), LABELS, LABEL_PADDINGS
CASES = [
    Case("ctc_loss", *BATCH),
    Case("ctc_loss", *BATCH, blank_id=4, log_epsilon=-3.0),
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    "check", [driver.check_against_optax, driver.check_libraries, driver.check_16_bit]
)
def test_numbers(check, case):
    check(case)


def in_closed_form(*args, **kwargs):
    return driver.in_closed_form(oc.losses.ctc_loss, *args, **kwargs)


def by_torch(logits, frame_paddings, labels, label_paddings, blank_id=0):
    logits = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    lengths = [torch.tensor((x == 0).sum(axis=1)) for x in (frame_paddings, label_paddings)]
    log_probs = logits.log_softmax(-1).transpose(0, 1)
    losses = torch.nn.functional.ctc_loss(
        log_probs, torch.tensor(labels), *lengths, blank=blank_id, reduction="none"
    )
    losses.mean().backward()
    return losses.detach().numpy(), losses.mean().item(), logits.grad.numpy()


def test_under_jax():
    driver.check_under_jax(Case("ctc_loss", LOGITS[:, :4], FRAME_PADDINGS[:, :4] * 0, *BATCH[2:]))


def test_infeasible_labels_cost_what_they_do_in_optax_but_have_no_slope():
    case = Case("ctc_loss", *INFEASIBLE)
    losses, _, gradient = in_closed_form(*INFEASIBLE)
    driver.assert_close(losses, case.jitted(optax.losses.ctc_loss))
    assert not gradient.any()


@pytest.mark.parametrize("log_epsilon", [-1e5, -math.inf])
def test_a_repeat_needs_a_frame_for_its_blank(log_epsilon):
    logits = torch.tensor(LOGITS[:3, :2], requires_grad=True)
    rest = np.zeros((3, 2)), np.array([[1, 1], [1, 2], [1, 1]]), np.array([[0, 0], [0, 0], [0, 1]])
    expected = by_torch(LOGITS[:3, :2], *rest)[2]
    expected[0] = 0
    driver.assert_close(in_closed_form(LOGITS[:3, :2], *rest, log_epsilon=log_epsilon)[2], expected)
    oc.losses.ctc_loss(logits, *rest, log_epsilon=log_epsilon).mean().backward()
    assert not logits.grad[0].any()


def test_probability_above_one_is_clamped_as_in_optax():
    case = Case("ctc_loss", LOGITS + 5 * np.eye(5)[0], *BATCH[1:], log_epsilon=-0.125)
    assert 0 in case.call(case.loss)
    driver.check_against_optax(case)


def test_exact_loss_of_infeasible_labels_is_infinite_and_has_no_slope():
    losses, _, gradient = in_closed_form(*INFEASIBLE, log_epsilon=-math.inf)
    assert losses.tolist() == [math.inf, math.inf, 0, math.inf]
    assert not gradient.any()


@pytest.mark.parametrize("batch", [BATCH, INFEASIBLE])
def test_forward_probs(batch):
    case = Case("ctc_loss_with_forward_probs", *batch)
    expected = case.jitted(optax.losses.ctc_loss_with_forward_probs)
    for convert in driver.LIBRARIES.values():
        driver.assert_all_close(case.call(case.loss, convert), expected)
    driver.assert_all_close(oc.losses.value_and_grad(case.loss)(*batch), in_closed_form(*batch)[1:])


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 3), st.integers(0, 4), st.integers(2, 5), st.integers(0, 999))
def test_matches_torch(batch, length, classes, seed):
    rng = np.random.default_rng(seed)
    blank_id, frames = int(rng.integers(classes)), 2 * length + 1
    lengths = rng.integers(0, length + 1, size=(batch, 1))
    arrays = (
        3 * rng.normal(size=(batch, frames, classes)),
        np.arange(frames) >= rng.integers(np.maximum(2 * lengths - 1, 1), frames + 1),
        (blank_id + rng.integers(1, classes, size=(batch, length))) % classes,
        np.arange(length) >= lengths,
    )
    expected = by_torch(*arrays, blank_id)
    for same_blank in (blank_id, blank_id - classes):
        driver.assert_all_close(in_closed_form(*arrays, blank_id=same_blank), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("frames", "log_epsilon"), [(5, -1e5), (60, -math.inf)])
def test_huge_logits_match_torch(dtype, frames, log_epsilon):
    logits = np.random.default_rng(1).uniform(-1e4, 1e4, size=(4, frames, 5)).astype(dtype)
    arrays = logits, np.zeros((4, frames)), LABELS.clip(1, 4), LABEL_PADDINGS
    ours = in_closed_form(*arrays, log_epsilon=log_epsilon)
    driver.assert_all_close(ours, by_torch(*arrays), dtype)


def test_padded_frames_may_hold_anything():
    logits = np.where(FRAME_PADDINGS[..., None] == 1, [np.nan, np.inf, -np.inf, 0, 0], LOGITS)
    driver.assert_all_close(in_closed_form(logits, *BATCH[1:]), in_closed_form(*BATCH))


def test_a_class_can_be_ruled_out():
    low, lowest = (np.where(np.arange(5) == 0, fill, LOGITS) for fill in (-1e4, -np.inf))
    arrays = FRAME_PADDINGS, np.array([[1, 2, 3]] * 4), np.zeros((4, 3))
    driver.assert_all_close(in_closed_form(lowest, *arrays), in_closed_form(low, *arrays))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": LOGITS[0]}, ValueError, "batch, frames, classes"),
        ({"logits": LOGITS[:, :0]}, ValueError, "at least one frame"),
        ({"logit_paddings": FRAME_PADDINGS[:1]}, ValueError, "logit_paddings must have shape"),
        ({"logit_paddings": FRAME_PADDINGS / 2}, ValueError, "logit_paddings must be 0 or 1"),
        ({"labels": LABELS[:1]}, ValueError, "a row for each sequence"),
        ({"labels": LABELS * 1.0}, TypeError, "integer"),
        ({"labels": LABELS + 2}, ValueError, "from 0 to 4, but 5"),
        ({"labels": -LABELS}, ValueError, "from 0 to 4, but -1"),
        ({"label_paddings": LABEL_PADDINGS[:, :1]}, ValueError, "label_paddings must have shape"),
        ({"label_paddings": LABEL_PADDINGS[:, ::-1]}, ValueError, "pad on the right"),
        ({"blank_id": 2}, ValueError, "other than blank_id"),
        ({"blank_id": 5}, ValueError, "blank_id must be below 5"),
        ({"log_epsilon": 1e-5}, ValueError, "log_epsilon must be below 0"),
    ],
)
def test_bad_input(change, error, message):
    arrays = dict(zip(["logits", "logit_paddings", "labels", "label_paddings"], BATCH, strict=True))
    with pytest.raises(error, match=message):
        oc.losses.ctc_loss(**arrays | change)
