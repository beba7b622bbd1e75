"""What the losses and `value_and_grad` accept, and how they refuse the rest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import optimcore as oc
from tests.losses import driver
from tests.losses.cases import CASES, INTEGER_LABELS, LABELS, MASK, ONE_HOT, PROBS, X, Y
from tests.losses.driver import Case, assert_all_close, assert_close, in_closed_form

ELEMENTWISE = [
    "squared_error",
    "l2_loss",
    "huber_loss",
    "log_cosh",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "hinge_loss",
    "perceptron_loss",
    "sparsemax_loss",
]
OVER_VECTORS = [
    "cosine_similarity",
    "cosine_distance",
    "softmax_cross_entropy",
    "safe_softmax_cross_entropy",
    "poly_loss_cross_entropy",
    "kl_divergence",
    "kl_divergence_with_log_targets",
    "generalized_kl_divergence",
]
WITH_INDICES = [
    INTEGER_LABELS,
    "multiclass_hinge_loss",
    "multiclass_perceptron_loss",
    "multiclass_sparsemax_loss",
]


@pytest.mark.parametrize("name", ELEMENTWISE + OVER_VECTORS)
@pytest.mark.parametrize(
    "shapes", [((3,), (3, 1)), ((3, 1), (3,)), ((3, 4), (3, 1)), ((3,), (1,)), ((4,), (3, 4))]
)
def test_accidental_broadcasts(name, shapes):
    with pytest.raises(ValueError, match=r"(labels|targets) must have .*shape.*reshape"):
        getattr(oc.losses, name)(*map(np.ones, shapes))


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_one_number_serves_as_every_target(name):
    loss = getattr(oc.losses, name)
    assert_all_close(in_closed_form(loss, X, 1), in_closed_form(loss, X, np.ones_like(X)))
    assert_close(oc.losses.value_and_grad(loss)(0.5, 1)[0], loss([0.5], [1])[0])


@pytest.mark.parametrize("name", WITH_INDICES)
@pytest.mark.parametrize("library", driver.LIBRARIES)
@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        ([0, 4, 1], ValueError, "from 0 to 3, but 4 was"),
        ([0, -1, 1], ValueError, "from 0 to 3, but -1 was"),
        ([0.0, 1.0, 2.0], TypeError, "integer dtype, not float64"),
        ([True, False, True], TypeError, "integer dtype, not bool"),
        ([[0], [1], [2]], ValueError, r"shape \(3,\).* not \(3, 1\)"),
        ([0], ValueError, r"shape \(3,\).* not \(1,\)"),
    ],
)
def test_bad_class_indices(name, library, labels, error, message):
    with pytest.raises(error, match=f"labels must .*{message}"):
        getattr(oc.losses, name)(driver.LIBRARIES[library](X[0]), labels)


@pytest.mark.parametrize("name", WITH_INDICES)
def test_a_bad_label_under_jax_raises_or_if_traced_gives_nan(name):
    loss, labels = getattr(oc.losses, name), np.array([-1, 0, 4])
    assert np.isnan(Case(name, X[0], labels).jitted(loss)).tolist() == [True, False, True]
    with pytest.raises(ValueError, match="from 0 to 3"):
        loss(jnp.asarray(X[0]), labels)


@pytest.mark.parametrize("name", [*WITH_INDICES, "ctc_loss"])
def test_a_traced_bad_label_has_a_nan_gradient_unless_its_loss_is_dropped(name):
    def loss(x, labels):
        if name != "ctc_loss":
            return getattr(oc.losses, name)(x, labels), closed_form(x, labels)[1]
        args = x[:, None], np.zeros((3, 1)), labels[:, None], np.zeros((3, 1))
        return oc.losses.ctc_loss(*args), closed_form(*args)[1][:, 0]

    def results(x, labels):
        whole = jax.grad(lambda x: loss(x, labels)[0].mean())(x)
        kept = jax.grad(lambda x: jnp.where(labels < 0, 0, loss(x, labels)[0]).mean())(x)
        return *loss(x, labels), whole, kept

    closed_form = oc.losses.value_and_grad(getattr(oc.losses, name))
    x, labels = jnp.asarray(X[0], "float32"), np.array([1, -100, 2])
    expected = np.asarray(loss(x, labels.clip(1))[1])
    for *spoilt, kept in (
        jax.jit(results)(x, labels),
        jax.jit(lambda x: results(x, jnp.array(labels)))(x),
    ):
        for each in spoilt:
            assert np.isnan(each).reshape(3, -1).any(axis=1).tolist() == [False, True, False]
        driver.assert_close(kept, expected * (labels >= 0)[:, None], "float32")


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (Case("hinge_loss", X, ONE_HOT), ValueError, "targets must be -1 or 1"),
        (Case("perceptron_loss", X, ONE_HOT), ValueError, "targets must be -1 or 1"),
        (Case("sparsemax_loss", X, PROBS), ValueError, "labels must be 0 or 1"),
        (Case("sigmoid_binary_cross_entropy", X, -1), ValueError, r"labels must be in \[0, 1\]"),
        (Case("sigmoid_focal_loss", X, np.nan), ValueError, "labels .* nan was found"),
        (Case("sigmoid_focal_loss", X, 1, alpha=2), ValueError, r"alpha must be in \[0, 1\]"),
        (Case("sigmoid_focal_loss", X, 1, gamma=-1), ValueError, "gamma must be finite and 0 or"),
        (Case("softmax_cross_entropy", X, -PROBS), ValueError, "labels must be finite and 0 or"),
        (Case("softmax_cross_entropy", np.eye(3), [0, 1, 1]), ValueError, "with_integer_labels"),
        (Case("softmax_cross_entropy", X, PROBS, where=MASK[0]), ValueError, "to mask examples"),
        (Case("softmax_cross_entropy", X, PROBS, where=PROBS), ValueError, "where must be 0 or 1"),
        (Case("softmax_cross_entropy", X, PROBS, axis=3), ValueError, "axis must name distinct"),
        (Case("softmax_cross_entropy", X, PROBS, axis=(2, -1)), ValueError, "axis must name"),
        (Case("softmax_cross_entropy", X, PROBS, axis=1.0), TypeError, "axis must be an integer"),
        (Case(INTEGER_LABELS, X, LABELS - 9, where=MASK), ValueError, "labels must be class"),
        (Case(INTEGER_LABELS, LABELS, X), TypeError, "logits must have a real floating dtype"),
        (Case("poly_loss_cross_entropy", X, PROBS, epsilon=np.inf), ValueError, "epsilon must"),
        (Case("kl_divergence", X, np.log(PROBS)), ValueError, "targets must be finite and 0 or"),
        (Case("kl_divergence", X, PROBS, where=MASK[..., 0]), ValueError, "where must have"),
        (Case("kl_divergence_with_log_targets", X, X * np.inf), ValueError, "finite or -inf"),
        (Case("cosine_similarity", X, Y, epsilon=-1), ValueError, "epsilon must"),
        (Case("huber_loss", X, delta=-1), ValueError, "delta must"),
        (Case("huber_loss", X, delta="1"), TypeError, "delta must hold real numbers"),
        (Case("squared_error", X, Y[0, 0]), ValueError, "targets must have shape"),
        (Case("l2_loss", X + 1j), TypeError, "not complex128"),
        (Case("l2_loss", {"w": X}), TypeError, "predictions must be an array .* not dict"),
        (Case("l2_loss", X, [[1], [1, 2]]), ValueError, "targets must be rectangular"),
        (Case("l2_loss", X, torch.asarray(Y)), TypeError, "one array library"),
        (Case("smooth_labels", ONE_HOT, 1.5), ValueError, r"alpha must be in \[0, 1\]"),
        (Case("smooth_labels", [0, 3, 1], 0.1), ValueError, r"labels must be in \[0, 1\]"),
        (Case("make_fenchel_young_loss", 1.0), TypeError, "max_fun must be a function"),
        (Case("make_fenchel_young_loss", max, grad_fn=1), TypeError, "grad_fn must be a function"),
    ],
    ids=lambda value: str(value) if isinstance(value, Case) else "",
)
def test_bad_arguments(case, error, message):
    with pytest.raises(error, match=message):
        case.loss(*case.args, **case.kwargs)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("library", driver.LIBRARIES)
def test_lists_serve_for_all_but_the_predictions(case, library):
    args, kwargs = jax.tree.map(
        lambda x: x.tolist() if isinstance(x, np.ndarray) else x, (case.args[1:], case.kwargs)
    )
    predictions = driver.LIBRARIES[library](case.args[0].astype("float32"))
    assert_close(case.loss(predictions, *args, **kwargs), case.call(case.loss), "float32")


def test_narrow_labels_may_have_more_classes_than_their_dtype_holds():
    loss = getattr(oc.losses, INTEGER_LABELS)
    losses = loss(torch.zeros(1, 300, dtype=torch.float64), torch.tensor([255], dtype=torch.uint8))
    assert_close(losses, [np.log(300)])


@pytest.mark.parametrize(
    "logits", [X.astype(jnp.bfloat16), torch.asarray(X).bfloat16()], ids=["numpy", "torch"]
)
def test_bfloat16(logits):
    value, gradient = oc.losses.value_and_grad(oc.losses.softmax_cross_entropy)(logits, PROBS)
    assert (np.asarray(value).dtype, gradient.dtype) == ("float32", logits.dtype)


def test_value_and_grad_takes_keywords_and_partials():
    expected = oc.losses.value_and_grad(oc.losses.huber_loss)(X, Y, delta=0.5)
    partial = oc.losses.value_and_grad(functools.partial(oc.losses.huber_loss, delta=0.5))
    assert_all_close(partial(X, Y), expected)
    assert partial(targets=Y, predictions=X.astype("float16"))[1].dtype == "float16"
    overridden = oc.losses.value_and_grad(functools.partial(oc.losses.huber_loss, delta=9.0))
    assert_all_close(overridden(X, Y, delta=0.5), expected)


@pytest.mark.parametrize(
    "function",
    [
        oc.losses.smooth_labels,
        oc.losses.make_fenchel_young_loss,
        functools.wraps(oc.losses.l2_loss)(lambda x: 2 * oc.losses.l2_loss(x)),
        functools.partial(oc.losses.l2_loss, X),
        "l2_loss",
    ],
)
def test_value_and_grad_refuses_what_is_not_one_of_the_losses(function):
    with pytest.raises(TypeError, match="is not a loss with a known gradient"):
        oc.losses.value_and_grad(function)


@pytest.mark.parametrize("loss", [oc.losses.kl_divergence, oc.losses.make_fenchel_young_loss(max)])
def test_an_empty_batch_has_losses_but_no_mean(loss):
    empty = np.zeros((0, 3))
    assert loss(empty, empty).shape == (0,)
    with pytest.raises(ValueError, match="at least one example"):
        oc.losses.value_and_grad(loss)(empty, empty)


def test_fenchel_young_needs_grad_fn_only_for_its_gradient():
    loss = oc.losses.make_fenchel_young_loss(np.max)
    assert_close(loss(X, ONE_HOT), oc.losses.multiclass_perceptron_loss(X, LABELS))
    with pytest.raises(TypeError, match="grad_fn="):
        oc.losses.value_and_grad(loss)(X, ONE_HOT)


def test_fenchel_young_checks_what_its_functions_return():
    with pytest.raises(ValueError, match=r"result of max_fun must have shape \(\)"):
        oc.losses.make_fenchel_young_loss(np.exp)(X, PROBS)
    loss = oc.losses.make_fenchel_young_loss(np.max, grad_fn=np.argmax)
    with pytest.raises(ValueError, match=r"result of grad_fn must have shape \(4,\)"):
        oc.losses.value_and_grad(loss)(X, PROBS)
