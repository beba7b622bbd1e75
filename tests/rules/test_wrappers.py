"""What the table cannot show of the wrappers: bad gradients, other shapes, and edits of state."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore as oc
from tests.rules import problem
from tests.rules.test_libraries import CONVERTERS, to_numpy


@pytest.fixture(autouse=True)
def optax_in_float64():
    with jax.enable_x64(True):
        yield


def spoiled(steps, bad_steps, bad=np.nan):
    for step, grads in enumerate(problem.gradients(steps, "float64")):
        if step in bad_steps:
            grads["bias"][3] = bad
        yield grads


def run(tx, gradients, convert=np.asarray, wrap=lambda params: params):
    params = wrap(oc.tree.map(convert, problem.parameters("float64")))
    state = tx.init(params)
    for grads in gradients:
        updates, state = tx.update(oc.tree.map(convert, grads), state, params)
        params = oc.apply_updates(params, updates)
    return params, state


def jitted(tx):
    return oc.GradientTransformation(tx.init, jax.jit(tx.update))


GUARDS = {
    "zero_nans": lambda lib: lib.chain(lib.zero_nans(), lib.adam(0.1)),
    "apply_if_finite": lambda lib: lib.apply_if_finite(lib.adam(0.1), 2),
    "skip_not_finite": lambda lib: lib.MultiSteps(lib.adam(0.1), 2, True, lib.skip_not_finite),
}


@pytest.mark.parametrize("name", GUARDS)
def test_nan_is_handled_as_in_optax(name):
    gradients, tx = partial(spoiled, 9, {1, 2, 5, 8}), GUARDS[name](oc)
    expected = run(jitted(GUARDS[name](optax)), gradients(), jnp.asarray)
    problem.assert_close(run(tx, gradients()), expected, "float64")
    problem.assert_close(run(jitted(tx), gradients(), jnp.asarray), expected, "float64")
    params = problem.parameters("float64")
    optimizer = oc.Optimizer(params, tx, fused=True)
    for grads in gradients():
        optimizer.step(grads)
    problem.assert_close((params, optimizer.state), expected, "float64")


@pytest.mark.parametrize("name", GUARDS)
@pytest.mark.parametrize("wrap", [oc.chain, oc.per_leaf])
def test_guard_on_a_single_array_fuses(name, wrap):
    results = []
    for fused in (True, False):
        params = problem.parameters("float64")["bias"]
        optimizer = oc.Optimizer(params, wrap(GUARDS[name](oc)), fused=fused)
        for grads in spoiled(5, {1}):
            optimizer.step(grads["bias"])
        results.append((params, optimizer.state))
    problem.assert_close(*results, "float64")
    assert problem.layout(results[0]) == problem.layout(results[1])


def test_apply_if_finite_gives_up_in_the_end():
    tx = oc.apply_if_finite(oc.sgd(0.1), 2)
    assert np.isfinite(run(tx, spoiled(2, {0, 1}, np.inf))[0]["bias"]).all()
    assert np.isinf(run(tx, spoiled(3, {0, 1, 2}, np.inf))[0]["bias"][3])


@pytest.mark.parametrize("tx", [oc.apply_every(2), oc.MultiSteps(oc.identity(), 2, False)])
def test_nan_ends_with_its_window(tx):
    state, seen = tx.init(np.zeros(())), []
    for value in (np.nan, 1.0, 2.0, 3.0):
        update, state = tx.update(np.array(value), state)
        seen.append(update)
    np.testing.assert_array_equal(seen, [0.0, np.nan, 0.0, 5.0])


def test_missing_gradient_does_not_repeat_a_window():
    params = [np.zeros(()), np.zeros(())]
    optimizer = oc.Optimizer(params, oc.apply_every(2))
    for first in (1.0, 2.0, None, 4.0):
        optimizer.step([first, 0.0])
    assert params[0] == 7.0


def test_multi_steps_keeps_imaginary_parts():
    weight = np.zeros((), complex)
    optimizer = oc.Optimizer(weight, oc.MultiSteps(oc.sgd(1.0), 2), fused=True)
    for gradient in (2j, 4 + 0j):
        optimizer.step(np.array(gradient))
    assert weight == -2 - 1j


def test_multi_steps_tells_when_it_has_updated():
    tx = oc.MultiSteps(oc.sgd(0.1), 3)
    states = [run(tx.gradient_transformation(), spoiled(n, ()))[1] for n in range(5)]
    assert [tx.has_updated(state) for state in states] == [False, False, False, True, False]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: oc.MultiSteps(oc.sgd(0.1), 0), "every_k_schedule must be a whole number"),
        (lambda: oc.MultiSteps(oc.sgd(0.1), lambda n: 1.5), "window length .* at step 0"),
        (lambda: oc.MultiSteps(oc.sgd(0.1), 2, True, lambda *_: (1.0, ())), "boolean scalar"),
        (lambda: oc.partition({"a": oc.sgd(0.1)}, "b"), "label 'b' .* has no transformation"),
        (lambda: oc.partition({"a": oc.sgd(0.1)}, {"x": "a"}), "param_labels must be a tree like"),
        (lambda: oc.lookahead(oc.sgd(0.1), 2, 0.5), "LookaheadParams.init_synced"),
    ],
)
def test_misuse_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(make(), spoiled(1, ()))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "tx",
    [
        oc.partition({0: oc.sgd(1.0), 1: oc.flatten(oc.adam(0.1))}, {"a": 0, "b": 1, "c": 1}),
        oc.partition({1: oc.sgd(1.0)}, lambda params: oc.tree.map(lambda p: p.ndim, params)),
        oc.selective_transform(oc.sgd(1.0), freeze_mask={"a": False, "b": True, "c": False}),
        oc.chain(oc.sgd(1.0), oc.masked(oc.apply_if_finite(oc.zero_nans(), 1), False)),
    ],
)
def test_labels_and_masks_allow_tied_and_unfilled_parameters(tx, fused):
    tied = oc.Param(np.ones(2))
    optimizer = oc.Optimizer({"a": tied, "b": tied, "c": oc.Param(None)}, tx, fused=fused)
    tied.grad = np.ones(2)
    optimizer.step()
    np.testing.assert_array_equal(tied.data, 0.0)


@pytest.mark.parametrize("reset_state", [False, True])
def test_lookahead_matches_optax(reset_state):
    def result(lib, convert, wrap=lambda tx: tx):
        tx = wrap(lib.lookahead(lib.adam(0.1), 3, 0.4, reset_state))
        return run(tx, spoiled(8, ()), convert, lib.LookaheadParams.init_synced)

    expected = result(optax, jnp.asarray)
    problem.assert_close(result(oc, jnp.asarray, jitted), expected, "float64")
    for convert in CONVERTERS.values():
        problem.assert_close(to_numpy(result(oc, convert)), expected, "float64")


def test_optimizer_refuses_lookahead():
    with pytest.raises((ValueError, TypeError), match="two sets of weights"):
        oc.Optimizer(problem.parameters("float32"), oc.lookahead(oc.sgd(0.1), 2, 0.5))


def test_measure_with_ema_without_the_correction():
    def state(lib, convert):
        smooth = lib.measure_with_ema(lambda g: g["weight"].max(), 0.8, debias=False)
        return run(lib.monitor({"peak": smooth}), spoiled(4, ()), convert)[1]

    problem.assert_close(state(oc, np.asarray), state(optax, jnp.asarray), "float64")


def test_injected_value_can_be_set():
    tx = oc.inject_hyperparams(oc.adamw)(1, mask=problem.matrices, mu_dtype=np.float32)
    params = problem.parameters("float32")
    state = tx.init(params)
    assert set(state.hyperparams) == {
        "learning_rate",
        "b1",
        "b2",
        "eps",
        "eps_root",
        "weight_decay",
    }
    state.hyperparams["learning_rate"] = 0.0
    assert not tx.update(params, state, params)[0]["weight"].any()
    state.hyperparams["learning_rate"] = -1.0
    with pytest.raises(ValueError, match="learning_rate must be"):
        tx.update(params, state, params)
    state.hyperparams["lr"] = 0.1
    with pytest.raises(ValueError, match=r"may hold .* not \['lr'\]"):
        tx.update(params, state, params)


class InverseOfTotalLoss:
    def init(self):
        return 1.0

    def update(self, state, *, value=0.0, **unused):
        return state + value

    def __call__(self, state, **unused):
        return 1 / state


@pytest.mark.parametrize("fused", [True, False])
def test_stateful_schedule_follows_keywords_in_the_given_dtype(fused):
    assert isinstance(InverseOfTotalLoss(), oc.schedules.StatefulSchedule)
    tx = oc.inject_stateful_hyperparams(oc.sgd, hyperparam_dtype=np.float16)(InverseOfTotalLoss())
    weight = np.zeros(())
    optimizer = oc.Optimizer(weight, tx, fused=fused)
    for _ in range(2):
        optimizer.step(np.ones(()), value=2.0)
    assert weight == -1 - float(np.float16(1 / 3))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_noise_has_the_stated_variance_and_is_new_at_each_step(dtype):
    tx, grads = oc.add_noise(4.0, 2.0, key=1), [np.ones(40_000, dtype)] * 2
    state, draws = tx.init(grads), []
    for step in (1, 2, 3):
        noisy, state = tx.update(grads, state)
        draws += [(leaf - 1) * step / 2 for leaf in noisy]
    np.testing.assert_allclose(np.mean(draws, axis=1), 0, atol=0.03)
    np.testing.assert_allclose(np.cov(draws), np.eye(6), atol=0.03)
