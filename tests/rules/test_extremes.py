"""Every rule at the ends of float32's range, and with dtypes that cannot hold its numbers."""

import inspect
import itertools

import jax
import ml_dtypes
import numpy as np
import pytest

import optimcore as oc
from tests.rules import problem
from tests.rules.case import Call
from tests.rules.cases import CLASSES, FUNCTIONS, one_of_each

HUGE = 1e22
RULES = FUNCTIONS + CLASSES


def gradient(case, size, seed=1, half_dead=False):
    grads = problem.random_tree(seed, "float32", size, case.shapes)
    for grad in grads.values():
        if half_dead and grad.ndim:
            grad[::2] = 0
    return grads


def run(case, gradients, **options):
    """Take steps that must leave all finite, and yield whether each one moved a weight."""
    start, params = (problem.parameters("float32", case.shapes) for _ in range(2))
    optimizer = problem.make_optimizer(case, params, **options)
    for count, grads in enumerate(gradients):
        before = oc.tree.map(np.copy, params)
        extra = case.keywords(params, gradient(case, 1.0), count)
        if "value" in extra:  # A steep loss is a large one.
            extra["value"] = extra["value"] * max(1.0, float(oc.tree.norm(grads)))
        optimizer.step(grads, extra=extra)
        for leaf in oc.tree.leaves((params, optimizer.state_dict()["state"])):
            assert np.isfinite(leaf).all(), f"step {count}"
        yield not oc.tree.allclose(params, before, 0, 0)
        # A step in proportion to the gradient throws weights to where later steps round to nothing.
        for name, param in params.items():
            np.copyto(param, start[name], where=abs(param) > 1e4)


def assert_survives(case, gradients, **options):
    """Rules that remember a huge gradient rightly answer only to another, and some skip those."""
    later = [gradient(case, size, seed) for seed, size in enumerate([1.0, HUGE] * 5)]
    moves = run(case, gradients + later, **options)
    assert any(itertools.islice(moves, len(gradients), None)) or case.call.name == "set_to_zero"


@pytest.mark.parametrize(
    ("case", "fused"),
    [(case, False) for case in RULES] + [(case, True) for case in one_of_each(RULES)],
    ids=str,
)
def test_zero_tiny_half_dead_and_huge_gradients(case, fused):
    sizes = [(0.0, False), (1e-30, False), (1e5, True), (HUGE, True), (HUGE, False), (1.0, False)]
    gradients = [gradient(case, size, seed, dead) for seed, (size, dead) in enumerate(sizes)]
    assert_survives(case, gradients, fused=fused)


@pytest.mark.parametrize("case", RULES, ids=str)
def test_a_huge_first_gradient(case):
    assert_survives(case, [gradient(case, HUGE), gradient(case, 0.0)], fused=False)


def takes(case, name):
    return name in inspect.signature(case.call.function(oc)).parameters


@pytest.mark.parametrize("eps", [0.0, 1e-50])
@pytest.mark.parametrize(
    "case", [x for x in FUNCTIONS + CLASSES if takes(x, "eps") and not x.call.args], ids=str
)
def test_an_epsilon_that_float32_cannot_hold(case, eps):
    eps = (eps, 1e-3) if case.call.name == "Adafactor" else eps
    call = Call(case.call.name, **{**case.call.kwargs, "eps": eps})
    case = type(case)(call, shapes=case.shapes, extra=case.extra)
    assert len(list(run(case, [gradient(case, x) for x in (0, 0, 1e-30, 1)], fused=False))) == 4


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("skip_nonfinite", [False, True])
def test_adam_steps_on_a_huge_gradient_as_it_does_in_float64(fused, skip_nonfinite):
    narrow, wide = np.zeros(3, "float32"), np.zeros(3)
    for weight in (narrow, wide):
        optimizer = oc.Adam(weight, 0.1, fused=fused, skip_nonfinite=skip_nonfinite)
        for grad in ([HUGE, -1e38, 1], [1, 1, 1], [1, 1, 1]):
            optimizer.step(np.array(grad, weight.dtype))
    np.testing.assert_allclose(narrow, wide, rtol=1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_the_bound_hides_neither_nan_nor_infinity(fused):
    weight = np.zeros(3, "float32")
    with np.errstate(invalid="ignore"):
        oc.AdamW(weight, fused=fused, check_finite=False).step(np.float32([np.nan, np.inf, 1]))
    assert np.isnan(weight).tolist() == [True, True, False]


def test_sums_of_squares_stay_finite_through_many_huge_gradients():
    grads = np.full(3, HUGE, "float32")
    for tx in (oc.adagrad(0.1), oc.sm3(0.1), oc.contrib.madgrad(0.1), oc.contrib.dog()):
        state = tx.init(params := np.ones(3, "float32"))
        for _ in range(300):
            updates, state = tx.update(grads, state, params)
        assert all(np.isfinite(leaf).all() for leaf in oc.tree.leaves(state))
        assert (updates < 0).all()


@pytest.mark.parametrize("fused", [False, True])
def test_adafactor_with_dead_rows_and_columns(fused):
    for size in (1e5, HUGE):
        weight, grad = np.ones((128, 128), "float32"), np.full((128, 128), size, "float32")
        grad[::2] = grad[:, 0] = 0
        oc.Optimizer(weight, oc.adafactor(0.1), fused=fused).step(grad)
        assert ((weight < 1) == (grad > 0)).all()
        assert (weight[grad == 0] == 1).all()


@pytest.mark.parametrize("preconditioning", ["frobenius", "spectral", "aol", "schatten"])
def test_muon_ignores_the_size_of_the_gradient(preconditioning):
    tx = oc.contrib.scale_by_muon(eps=0.0, preconditioning=preconditioning)
    grad = problem.parameters("float32")["weight"]
    # The Gram matrix's norm has a floor, as in optax.
    sizes = [1e20, 1e35] + [1e-30] * (preconditioning in ("frobenius", "spectral"))
    expected, *others = (tx.update(size * grad, tx.init(grad))[0] for size in [1, *sizes])
    for update in others:
        np.testing.assert_allclose(update, expected, atol=2e-5)


def test_the_loss_scale_stays_usable_after_many_bad_batches():
    weight = np.zeros(1, "float16")
    optimizer = oc.SGD(weight, 1.0, loss_scale="dynamic", fused=False)
    with pytest.warns(RuntimeWarning, match="in a row were skipped"):
        for grad in [np.nan] * 45 + [0.01] * 100:
            optimizer.step(np.float16([grad * optimizer.loss_scale]))
    assert weight[0] == pytest.approx(-1, rel=1e-3)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_average_refuses_steps_that_it_would_lose(dtype):
    new, old = np.full(2, 2, dtype), np.ones(2, dtype)
    with pytest.raises(ValueError, match="keep it in float32"):
        oc.incremental_update(new, old, 1e-4)
    np.testing.assert_array_equal(
        oc.incremental_update(new, old, 0.5), np.full(2, 1.5, dtype), strict=True
    )
    np.testing.assert_allclose(oc.incremental_update(new, old.astype("float32"), 1e-4), 1.0001)


def test_integers_are_never_truncated():
    whole = np.array([3, 4])
    for tx in (oc.sgd(0.1), oc.sgd(0.1, 0.9), oc.adam(0.1)):
        with pytest.raises(ValueError, match="would truncate its update"):
            oc.apply_updates(whole, tx.update(whole, tx.init(whole))[0])
    np.testing.assert_array_equal(oc.apply_updates(whole, np.zeros(2)), whole, strict=True)
    np.testing.assert_allclose(oc.per_example_global_norm_clip([whole[None]], 1)[0], [[0.6, 0.8]])
    np.testing.assert_allclose(oc.clip_by_global_norm(1).update(whole, None)[0], [0.6, 0.8])


@pytest.mark.parametrize(
    "case",
    one_of_each(x for x in FUNCTIONS if x.extra is None),
    ids=str,
)
def test_integer_arrays_give_the_updates_of_floats(case):
    tx = case.call.make(oc)
    whole = [
        oc.tree.cast(problem.random_tree(i, "float32", 5, case.shapes), "int64") for i in (0, 1)
    ]
    results = []
    for params, grads in (whole, oc.tree.cast(whole, "float64")):
        results.append(tx.update(grads, tx.update(grads, tx.init(params), params)[1], params)[0])
    problem.assert_close(*results, "float32")


def test_every_dtype_argument_refuses_integers():
    found = set()
    for case in FUNCTIONS:
        bound = inspect.signature(case.call.function(oc)).parameters
        for name in (x for x in list(bound)[len(case.call.args) :] if "dtype" in x):
            found.add(name)
            given = {name: np.int8} | ({"momentum": 0.9} if "momentum" in bound else {})
            with pytest.raises(ValueError, match="must be a floating dtype"):
                case.call.make(oc, **given).init(problem.parameters("float32", case.shapes))
    assert found >= {"mu_dtype", "accumulator_dtype", "state_dtype", "dtype_momentum"}
    with pytest.raises(ValueError, match="hyperparam_dtype must be a floating dtype"):
        oc.inject_hyperparams(oc.sgd, hyperparam_dtype=np.int8)(0.1)


@pytest.mark.parametrize("clip", [oc.clip_grad_norm_, oc.clip_grad_value_])
def test_clipping_refuses_a_used_up_generator(clip):
    param = oc.Param(np.zeros(1))
    param.grad = np.array([4.0])
    for params in ((p for p in [param]), filter(None, [param])):
        clip(params, 1.0)
        with pytest.raises(ValueError, match="used up"):
            clip(params, 1.0)
    clip((p for p in []), 1.0)
    assert param.grad == pytest.approx(1.0, rel=1e-5)


@pytest.mark.parametrize(
    "case",
    [
        x
        for x in one_of_each(FUNCTIONS + CLASSES)
        if any(n in x.call.name.lower() for n in ("adafactor", "muon", "sm3"))
    ],
    ids=str,
)
@pytest.mark.parametrize("narrow", ["float16", "int64"])
def test_a_first_gradient_of_another_dtype_fuses(case, narrow):
    results = []
    for fused in (True, False):
        params = problem.parameters("float32", case.shapes)
        optimizer = problem.make_optimizer(case, params, fused=fused)
        for dtype in (narrow, "float32"):
            optimizer.step(problem.random_tree(1, dtype, 5, case.shapes))
            assert optimizer.step_info().fused == fused
        results.append(params)
    problem.assert_close(*results, "float32")


@pytest.mark.parametrize("b2", [0.999, 0.9999, 0.99999])
def test_radam_rectifies_at_the_same_step_under_jit(b2):
    tx, grad = oc.radam(1.0, b2=b2), np.ones(1, "float32")
    eager = jitted = tx.init(grad)
    with jax.enable_x64(False):
        update = jax.jit(tx.update)
        for _ in range(8):
            (expected, eager), (actual, jitted) = tx.update(grad, eager), update(grad, jitted)
            # The bias correction has float32's error under jit, as in optax.
            np.testing.assert_allclose(actual, expected, rtol=1e-7 / (1 - b2))


@pytest.mark.parametrize(
    "schedule",
    [
        oc.constant_schedule(1e-3),
        oc.warmup_cosine_decay_schedule(0.0, 1e-3, 1234, 5000),
        lambda step: [1e-4, 1e-3][step],
    ],
)
def test_muon_adamw_takes_its_base_rate_from_the_peak_of_a_schedule(schedule):
    assert oc.MuonAdamW(np.ones(2), schedule).param_groups[0]["base_lr"] == pytest.approx(
        1e-3, rel=1e-12
    )


def test_muon_adamw_leaves_row_and_column_biases_to_adamw_unless_loading_format_1():
    def make(**options):
        params = {"w": np.ones((2, 3)), "row": np.ones((1, 3)), "column": np.ones((3, 1))}
        optimizer = oc.MuonAdamW(params, fused=False, **options)
        optimizer.step(oc.tree.ones_like(params))
        return optimizer

    def with_muon(optimizer):
        return {name for name, state in optimizer.state.items() if "momentum_buffer" in state}

    optimizer, saved = make(), make(min_side=0).state_dict()
    assert with_muon(optimizer) == {"w"}
    del saved["settings"], saved["param_groups"][0]["min_side"]
    optimizer.load_state_dict(saved)
    assert with_muon(optimizer) == {"w", "row", "column"}
