"""The losses for regression and classification give optax's values and `jax.grad`'s gradients."""

import functools
import inspect

import jax
import numpy as np
import optax
import pytest
import scipy.special
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import optimcore as oc
from tests.losses import driver
from tests.losses.cases import (
    BITS,
    CASES,
    EXAMPLES,
    IMPOSSIBLE,
    INTEGER_LABELS,
    LABELS,
    MASK,
    ONE_HOT,
    PER_CLASS,
    PROBS,
    X,
    Y,
)
from tests.losses.driver import Case, assert_all_close, assert_close, in_closed_form

# One case of each loss, and all those where autodiff could go wrong.
TRACED = [
    case
    for case in CASES
    if case.note or "where" in case.kwargs or sum(case.name == other.name for other in CASES) < 3
]
OPTAX_NAMES = [name for name in dir(optax.losses) if not name.startswith("_")]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_optax(case):
    driver.check_against_optax(case)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_other_libraries_and_dtypes(case):
    driver.check_libraries(case)
    driver.check_16_bit(case)


@pytest.mark.parametrize("case", TRACED, ids=str)
def test_under_jit_and_grad(case):
    driver.check_under_jax(case)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_pytorch_differentiates_the_loss_to_the_same_gradient(case):
    def by_backward(predictions, *args, **kwargs):
        predictions = predictions.clone().requires_grad_()
        case.loss(predictions, *args, **kwargs).mean().backward()
        return predictions.grad

    _, expected = case.call(oc.losses.value_and_grad(case.loss))
    assert_close(case.call(by_backward, torch.asarray), expected)


@pytest.mark.parametrize("name", OPTAX_NAMES)
def test_signature_is_that_of_optax(name):
    def parameters(module):
        return [
            (one.name, one.kind, None if callable(one.default) else (one.default,))
            for one in inspect.signature(getattr(module, name)).parameters.values()
            if one.name != "grad_fn"
        ]

    assert parameters(oc.losses) == parameters(optax.losses)


def test_the_old_name_of_the_generalized_divergence():
    assert oc.losses.convex_kl_divergence is oc.losses.generalized_kl_divergence


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("softmax_cross_entropy", ONE_HOT),
        ("poly_loss_cross_entropy", ONE_HOT),
        ("sigmoid_binary_cross_entropy", ONE_HOT),
        ("sigmoid_focal_loss", ONE_HOT),
        ("sparsemax_loss", ONE_HOT),
        ("hinge_loss", 2 * ONE_HOT - 1),
        ("multiclass_hinge_loss", LABELS),
        ("multiclass_perceptron_loss", LABELS),
        ("kl_divergence", ONE_HOT),
        ("generalized_kl_divergence", ONE_HOT),
    ],
)
def test_minus_infinity_at_a_wrong_class_is_the_limit(name, labels):
    loss = getattr(oc.losses, name)
    expected = in_closed_form(loss, np.maximum(IMPOSSIBLE, -1e4), labels)
    assert_all_close(in_closed_form(loss, IMPOSSIBLE, labels), expected)


def test_a_log_target_of_minus_infinity_is_a_target_of_zero():
    assert_all_close(
        in_closed_form(oc.losses.kl_divergence_with_log_targets, IMPOSSIBLE, IMPOSSIBLE - 1),
        in_closed_form(oc.losses.kl_divergence, IMPOSSIBLE, np.exp(IMPOSSIBLE - 1)),
    )


@pytest.mark.parametrize("name", [INTEGER_LABELS, "multiclass_sparsemax_loss"])
def test_an_impossible_label_has_an_infinite_loss_and_a_finite_gradient(name):
    value, gradient = oc.losses.value_and_grad(getattr(oc.losses, name))([-np.inf, 0, 0], 0)
    assert value == np.inf
    assert_close(gradient, [-1, 0.5, 0.5])


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.kwargs.get("where") is MASK], ids=str
)
@pytest.mark.parametrize("garbage", [np.nan, -np.inf, np.inf])
def test_what_is_masked_may_hold_anything(case, garbage):
    kwargs = case.kwargs | {"axis": -1, "where": MASK}
    args = (X, LABELS) if case.name == INTEGER_LABELS else case.args
    spoilt = [
        np.where(MASK, arg, garbage) if arg.ndim == 3 else np.where(EXAMPLES, arg, -100)
        for arg in args
    ]
    assert_all_close(
        in_closed_form(case.loss, *spoilt, **kwargs), in_closed_form(case.loss, *args, **kwargs)
    )


def test_a_label_whose_class_is_masked_counts_for_nothing_as_when_one_hot():
    assert (MASK.any(axis=-1) & ~(MASK * ONE_HOT).any(axis=-1)).any()
    assert_all_close(
        in_closed_form(getattr(oc.losses, INTEGER_LABELS), X, LABELS, where=MASK),
        in_closed_form(oc.losses.softmax_cross_entropy, X, ONE_HOT, where=MASK),
    )


def test_a_vector_of_zeros_has_no_similarity():
    results = in_closed_form(oc.losses.cosine_similarity, np.zeros(3), np.ones(3))
    assert_all_close(results, (0.0, 0.0, np.zeros(3)))


def test_sparsemax_takes_any_number_of_batch_axes():
    loss = oc.losses.multiclass_sparsemax_loss
    assert_close(loss(X, LABELS), loss(X.reshape(6, 4), LABELS.ravel()).reshape(2, 3))


@pytest.mark.parametrize(
    "case",
    [
        Case("smooth_labels", ONE_HOT, 0.1),
        Case("smooth_labels", PROBS, PER_CLASS, axis=1),
        Case("smooth_labels", ONE_HOT, 0.2, axis=(0, 2), where=BITS == 1),
        Case("smooth_labels", ONE_HOT, 0.2, axis=None, note="all"),
    ],
    ids=str,
)
def test_smooth_labels(case):
    expected = case.jitted(optax.losses.smooth_labels)
    assert_close(case.jitted(case.loss), expected)
    for convert in driver.LIBRARIES.values():
        assert_close(case.call(case.loss, convert, "float32"), expected, "float32")


def test_smoothing_counts_the_classes_of_a_mask_that_broadcasts():
    smoothed = oc.losses.smooth_labels(ONE_HOT, 0.2, where=EXAMPLES[..., None])
    assert_close(smoothed[EXAMPLES], oc.losses.smooth_labels(ONE_HOT, 0.2)[EXAMPLES])
    assert np.isfinite(smoothed).all()


def test_fenchel_young_matches_optax():
    case = Case("", X, PROBS)
    peer = optax.losses.make_fenchel_young_loss(jax.nn.logsumexp)
    expected = case.jitted(functools.partial(driver.by_autodiff, peer))
    make = oc.losses.make_fenchel_young_loss
    on_numpy = make(scipy.special.logsumexp, grad_fn=scipy.special.softmax)
    assert_all_close(in_closed_form(on_numpy, X, PROBS), expected)
    on_jax = make(jax.nn.logsumexp, grad_fn=jax.nn.softmax)
    assert_all_close(case.jitted(functools.partial(in_closed_form, on_jax)), expected)
    assert_all_close(case.jitted(functools.partial(driver.by_autodiff, on_jax)), expected)


@pytest.mark.parametrize("library", driver.LIBRARIES)
def test_fenchel_young_passes_on_further_arguments(library):
    loss = oc.losses.make_fenchel_young_loss(
        lambda x, a, *, b: a * b * oc.array_namespace(x).sum(x * x) / 2,
        grad_fn=lambda x, a, *, b: a * b * x,
    )
    case = Case("", X, Y, 2.0, b=0.5)
    actual = case.call(
        functools.partial(in_closed_form, loss), driver.LIBRARIES[library], "float32"
    )
    losses = np.sum(X * (X / 2 - Y), axis=-1)
    assert_all_close(actual, (losses, losses.mean(), (X - Y) / 6), "float32")


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(array_shapes(max_dims=4, max_side=3), st.sampled_from(["f2", "f4", "f8"]), st.data())
def test_integer_labels_are_one_hot_labels_for_any_shape_and_axis(shape, dtype, data):
    rng = np.random.default_rng(0)
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    logits = rng.normal(size=shape).astype(dtype)
    labels = np.argmax(rng.normal(size=shape), axis=axis).astype("uint8")
    one_hot = np.moveaxis(np.eye(shape[axis])[labels], -1, axis)
    actual = in_closed_form(getattr(oc.losses, INTEGER_LABELS), logits, labels, axis)
    expected = in_closed_form(oc.losses.softmax_cross_entropy, logits, one_hot, axis)
    assert (actual[2].shape, actual[2].dtype) == (shape, dtype)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=10 * np.finfo(dtype).eps, strict=True)
