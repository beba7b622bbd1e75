"""By default, a NaN or an infinity is refused by name, and changes nothing."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import optimcore as oc
from tests.optimizer.helpers import floats, refused, stateless, unchanged
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, one_of_each

BAD = [np.nan, np.inf, -np.inf]
SKIPPING = [{"skip_nonfinite": True}, {"loss_scale": 1024}, {"loss_scale": "dynamic"}]


def model(dtype=np.float32, size=3):
    return {"a": np.ones((2, 2), dtype), "b": np.ones(size, dtype)}


def spoiled(bad=np.nan, position=1, **form):
    grads = model(**form)
    grads["b"][position] = bad
    return grads


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clip_norm": 1},
        {"clip_value": 1},
        {"clip_value": 1, "clip_norm": 1, "average_decay": 0.5},
    ],
    ids=str,
)
def test_a_bad_gradient_is_named_and_training_goes_on(fused, options, bad):
    (params, opt), (expected, calm) = (
        (own, oc.AdamW(own, fused=fused, **options)) for own in (model(), model())
    )
    for step in range(3):
        with refused(opt, params, "'b'", f"step {step}", "skip_nonfinite"):
            opt.step(spoiled(bad))
        opt.step(model())
        calm.step(model())
    np.testing.assert_equal(params, expected)
    assert opt.step_info().traces == calm.step_info().traces


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("size", [1, 7, 33, 1000, 200_003])
def test_every_position_is_looked_at(dtype, size):
    params = model(dtype, size)
    opt = oc.SGD(params, fused=True)
    opt.step(model(dtype, size))
    for position in {*range(min(size, 70)), *np.linspace(0, size - 1, 9, dtype=int).tolist()}:
        with pytest.raises(ValueError, match="'b'"):
            opt.step(spoiled(BAD[position % 3], position, dtype=dtype, size=size))
    assert opt.steps == 1


def test_huge_finite_and_strided_gradients(fused):
    w = np.zeros((9, 9), np.float32)
    opt, gradient = oc.SGD(w, 1e-30, fused=fused), np.full((9, 18), np.finfo("f4").max)[:, ::2].T
    opt.step(gradient)
    gradient[8, 3] = np.nan
    with refused(opt, w, "'0'"):
        opt.step(gradient)
    with refused(opt, w, "'0'"):
        opt.step(np.full((9, 9), 1e300))  # It is finite, but not as a float32.


@pytest.mark.parametrize("case", one_of_each(FUNCTIONS + CLASSES), ids=str)
def test_no_rule_lets_a_nan_through(case):
    params = problem.parameters("float32", case.shapes)
    opt = problem.make_optimizer(case, params)
    grads = problem.random_tree(1, "float32", shapes=case.shapes)
    extra = case.keywords(params, grads, 0)
    next(iter(grads.values())).flat[0] = np.nan
    try:
        opt.step(grads, extra=extra)
    except ValueError as error:
        assert "holds a NaN" in str(error)
    assert all(np.isfinite(param).all() for param in params.values())


@pytest.mark.parametrize("convert", [torch.tensor, jnp.asarray])
def test_other_libraries(convert):
    w = oc.Param(convert(floats(1, 2)), convert(floats(0, np.inf)), "w")
    opt = oc.Adam([w])
    with pytest.raises(ValueError, match="'w'"):
        opt.step()
    assert (opt.steps, w.data.tolist(), opt.state[w]["exp_avg"].tolist()) == (0, [1, 2], [0, 0])


@pytest.mark.parametrize("loss", [np.nan, np.float32(np.inf), np.array(np.nan)], ids=repr)
@pytest.mark.parametrize("make", [oc.AdamW, functools.partial(oc.Optimizer, rule=oc.polyak_sgd())])
def test_a_bad_loss(fused, make, loss):
    params = model()
    opt = make(params, fused=fused)
    opt.step(model(), value=1.0)
    with refused(opt, params, "value", "step 1"):
        opt.step(model(), value=loss)
    with refused(opt, params, "value", "step 1"):
        opt.step(lambda params: (loss, model()))
    skipping = make(params, fused=fused, skip_nonfinite=True)
    skipping.step(model(), value=loss)
    assert (skipping.skipped, skipping.steps) == (True, 0)
    assert all(np.isfinite(param).all() for param in params.values())


@pytest.mark.parametrize("bad_call", range(3))
def test_the_bad_window_is_dropped(fused, bad_call):
    params = model()
    opt = oc.SGD(params, 1.0, update_every=3, fused=fused)
    for _ in range(2):
        batches = [
            spoiled() if call == bad_call else {"a": None, "b": floats(9, 9, 9)}
            for call in range(3)
        ]
        opt.step(batches[0])
        opt.step(batches[1])
        with pytest.raises(ValueError, match=r"'b'.*window"):
            opt.step(batches[2])
        for _ in range(3):
            opt.step(model())
    assert (opt.steps, params["b"].tolist()) == (2, [-1, -1, -1])
    opt.step(spoiled())
    with pytest.raises(ValueError, match="'b'"):
        opt.flush()
    with unchanged(opt, params):
        opt.flush()


@pytest.mark.parametrize("options", SKIPPING, ids=str)
def test_these_options_skip_instead(fused, options):
    params = model(np.float16)
    opt = oc.AdamW(params, fused=fused, **options)
    opt.step(spoiled(np.inf, dtype=np.float16))
    assert (opt.skipped, opt.steps) == (True, 0)
    np.testing.assert_equal(params, model(np.float16))
    opt.step(model(np.float16))
    assert (opt.skipped, opt.steps) == (False, 1)


@pytest.mark.parametrize("options", [{}, {"loss_scale": 2.0}], ids=str)
def test_without_the_check_a_nan_is_applied(fused, options):
    params = model()
    oc.AdamW(params, check_finite=False, fused=fused, **options).step(spoiled())
    assert np.isnan(params["b"]).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("rule", "moved"),
    [
        (oc.chain(oc.zero_nans(), oc.sgd(1.0)), [0, 1, 0]),
        (oc.MultiSteps(oc.chain(oc.zero_nans(), oc.sgd(1.0)), 1), [0, 1, 0]),
        (oc.apply_if_finite(oc.sgd(1.0), 5), [1, 1, 1]),
        (oc.MultiSteps(oc.sgd(1.0), 1, should_skip_update_fn=oc.skip_not_finite), [1, 1, 1]),
    ],
    ids=str,
)
def test_a_rule_that_deals_with_nan_is_left_to(fused, rule, moved):
    params = model()
    oc.Optimizer(params, rule, fused=fused).step(spoiled())
    assert params["b"].tolist() == moved


def test_a_library_call_that_chokes_on_the_nan_does_not_hide_its_name(fused):
    params = {"w": np.eye(2)}
    opt = oc.Optimizer(params, stateless(lambda g, p: np.linalg.svd(g)[0]), fused=fused)
    for step in range(2):
        with refused(opt, params, "'w'", f"step {step}"):
            opt.step({"w": np.full((2, 2), np.nan)})
        opt.step({"w": np.eye(2)})


def x_log_x(x):
    with np.errstate(invalid="ignore"):
        return (x * np.log(x)).sum(), np.log(x) + 1


def test_lbfgs_that_leaves_the_domain_changes_nothing():
    x = np.array([3.0])
    opt = oc.LBFGS(x)
    with refused(opt, x, "finite", "line search"):
        opt.step(x_log_x)
    searching = oc.LBFGS(x, line_search_fn="strong_wolfe")
    searching.step(x_log_x)
    np.testing.assert_allclose(x, 1 / np.e, rtol=1e-4)


@pytest.mark.parametrize(
    ("rule", "options", "line"),
    [
        (oc.adamw(0.1), {}, "check_finite: one more read"),
        (oc.adamw(0.1), {"clip_norm": 1.0}, "check_finite: no more reading"),
        (oc.lamb(0.1), {}, "check_finite: no more reading"),
    ],
)
def test_the_check_is_reported_apart(rule, options, line):
    checked, unchecked = (
        oc.Optimizer(model(), rule, check_finite=check, **options) for check in (True, False)
    )
    assert checked.step_info() == unchecked.step_info()
    assert line in checked.explain()
    assert "check_finite" not in unchecked.explain()
