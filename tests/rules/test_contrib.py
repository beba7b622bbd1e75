"""What the table cannot drive in `contrib`: real losses, functions as keywords, and noise."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore as oc
from optimcore import contrib
from tests.rules import problem
from tests.rules.case import Call
from tests.rules.cases import contrib_adaptive, contrib_tuning

CURVATURE = oc.tree.map(lambda x: 0.5 + abs(x), problem.random_tree(7, "float64"))
SGD, CLIMB = contrib_tuning.SGD, contrib_tuning.CLIMB


@pytest.fixture(autouse=True)
def optax_in_float64():
    with jax.enable_x64(True):
        yield


def loss(params):
    return sum((CURVATURE[name] * p * p).sum() / 2 for name, p in params.items())


def gradient(params, index=None):
    return {name: CURVATURE[name] * p for name, p in params.items()}


def hessian_times(params, vector):
    return gradient(vector)


def descend(tx, steps, convert=np.asarray, **keywords):
    params = oc.tree.map(convert, problem.parameters("float64"))
    state = tx.init(params)
    for _ in range(steps):
        updates, state = tx.update(gradient(params), state, params, **keywords)
        params = oc.apply_updates(params, updates)
    return params, state


NAMES = {case.call.name for case in contrib_adaptive.CASES + contrib_tuning.CASES}
NAMES |= {*contrib_adaptive.TESTED_ELSEWHERE, "contrib.schedule_free_eval_params"}


@pytest.mark.parametrize("name", sorted(NAMES))
def test_signature_is_that_of_optax(name):
    def arguments(library):
        parameters = inspect.signature(Call(name).function(library)).parameters.values()
        # Two defaults are functions, which only their results can compare.
        return [(p.name, p.kind, p.name.endswith("_fn") or p.default) for p in parameters]

    assert arguments(oc) == arguments(optax)


@pytest.mark.parametrize("name", ["dadapt_adamw", "prodigy"])
def test_estimate_of_the_distance_grows_as_in_optax(name):
    params, state = descend(getattr(contrib, name)(estim_lr0=1e-3), 20)
    expected = descend(getattr(optax.contrib, name)(estim_lr0=1e-3), 20, jnp.asarray)
    assert state.estim_lr > 0.01
    problem.assert_close((params, state), expected, "float64")


def test_mechanize_at_its_defaults_matches_optax():
    call = Call("contrib.mechanize", Call("sgd", 1.0))
    params, _ = descend(call.make(oc), 12)
    problem.assert_close(params, descend(call.make(optax), 12, jnp.asarray)[0], "float64")


@pytest.mark.parametrize(
    "tx",
    [
        contrib.cocob(),
        contrib.dadapt_adamw(),
        contrib.prodigy(),
        contrib.dog(),
        contrib.dowg(),
        contrib.mechanize(oc.sgd(1.0)),
    ],
)
def test_rule_descends_without_a_tuned_rate(tx):
    assert loss(descend(tx, 300)[0]) < 0.01 * loss(problem.parameters("float64"))


@pytest.mark.parametrize(
    "tx",
    [
        contrib.cocob(),
        contrib.dog(),
        contrib.madgrad(0.1),
        contrib.prodigy(),
        contrib.schedule_free_sgd(0.1),
    ],
)
def test_start_is_not_moved_by_updates_in_place(tx):
    params = problem.parameters("float64")
    state = tx.init(params)
    for _ in range(5):
        updates, state = tx.update(gradient(params), state, params)
        for name in params:
            params[name] += updates[name]
    problem.assert_close(params, descend(tx, 5)[0], "float64")


def test_reduce_on_plateau_keeps_the_state_of_optax():
    call, params = Call("contrib.reduce_on_plateau", **contrib_tuning.IMPATIENT), jnp.ones(2)
    ours, theirs = call.make(oc), call.make(optax)
    state, expected, update = ours.init(params), theirs.init(params), jax.jit(theirs.update)
    for value in contrib_tuning.LOSSES * 3:
        _, state = ours.update(params, state, value=value)
        _, expected = update(params, expected, value=value)
        problem.assert_close(state._asdict(), expected._asdict(), "float64")
    assert state.scale == contrib_tuning.IMPATIENT["min_scale"]


def test_schedule_free_eval_params_matches_optax():
    params, state = descend(contrib.schedule_free_adamw(0.1), 6)
    theirs, their_state = descend(optax.contrib.schedule_free_adamw(0.1), 6, jnp.asarray)
    expected = optax.contrib.schedule_free_eval_params(their_state, theirs)
    problem.assert_close(contrib.schedule_free_eval_params(state, params), expected, "float64")
    with pytest.raises(ValueError, match="must be a ScheduleFreeState, not tuple"):
        contrib.schedule_free_eval_params((state,), params)


@pytest.mark.parametrize("reset_state", [True, False])
def test_opaque_sam_matches_optax(reset_state):
    call = Call("contrib.sam", SGD, CLIMB, 3, reset_state, opaque_mode=True)
    expected = descend(call.make(optax), 4, jnp.asarray, grad_fn=gradient)
    problem.assert_close(descend(call.make(oc), 4, grad_fn=gradient), expected, "float64")


def test_sam_without_a_climb_is_its_optimizer():
    params, _ = descend(contrib.sam(SGD.make(oc), CLIMB.make(oc), sync_period=1), 5)
    problem.assert_close(params, descend(SGD.make(oc), 5)[0], "float64")


@pytest.mark.parametrize("options", [{}, {"b2": 0.5, "gamma": 2.0, "update_interval": 2}])
def test_sophia_matches_optax_where_the_estimate_is_exact(options):
    params, state = descend(contrib.sophia(0.1, **options), 12, hvp_fn=hessian_times)
    peer = optax.contrib.sophia(0.1, **options)
    peer = peer._replace(update=jax.jit(peer.update, static_argnames="obj_fn"))
    expected, theirs = descend(peer, 12, jnp.asarray, obj_fn=loss)
    problem.assert_close((params, state[0].nu), (expected, theirs[0].nu), "float64")


def test_sophia_prints_its_win_rate(capsys):
    tx = contrib.sophia(0.1, gamma=1e6, verbose=True, print_win_rate_every_n_steps=2)
    descend(tx, 5, hvp_fn=hessian_times)
    assert capsys.readouterr().out == "Sophia's win rate: 1.0000\n" * 2


@pytest.mark.parametrize(
    ("tx", "extra"),
    [
        (contrib.sophia(0.1, gamma=50.0, update_interval=2), {"hvp_fn": hessian_times}),
        (contrib.sam(SGD.make(oc), CLIMB.make(oc), opaque_mode=True), {"grad_fn": gradient}),
    ],
)
def test_optimizer_passes_functions_on(tx, extra):
    params = problem.parameters("float64")
    optimizer = oc.Optimizer(params, tx, fused=False)
    for _ in range(5):
        optimizer.step(gradient(params), extra=extra)
    problem.assert_close(params, descend(tx, 5, **extra)[0], "float64")


def test_hutchinson_estimator_diag_hessian_is_unbiased():
    hessian, params = np.array([[2.0, 1.0, 0.5], [1.0, -3.0, 1.0], [0.5, 1.0, 4.0]]), np.zeros(3)
    tx = contrib.hutchinson_estimator_diag_hessian(5)
    state, estimates = tx.init(params), []
    for _ in range(1000):
        estimate, state = tx.update(params, state, params, hvp_fn=lambda p, v: hessian @ v)
        estimates.append(estimate)
    np.testing.assert_allclose(np.mean(estimates, axis=0), np.diag(hessian), atol=0.2)


@pytest.mark.parametrize(
    ("tx", "keyword"),
    [
        (contrib.sophia(0.1), "hvp_fn"),
        (contrib.sam(oc.sgd(0.1), oc.sgd(0.1), opaque_mode=True), "grad_fn"),
        (contrib.momo(), "value"),
        (contrib.momo_adam(), "value"),
        (contrib.reduce_on_plateau(), "value"),
    ],
)
def test_missing_keyword_is_named(tx, keyword):
    with pytest.raises(ValueError, match=f"{keyword}="):
        descend(tx, 1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("wrap", [float, np.float64, np.float32, np.asarray])
@pytest.mark.parametrize("rule", [contrib.momo, contrib.reduce_on_plateau])
def test_loss_of_any_type_keeps_float32(rule, wrap, fused):
    params, expected = problem.parameters("float32"), problem.parameters("float32")
    optimizer, tx = oc.Optimizer(params, rule(), fused=fused), rule()
    state = tx.init(expected)
    for grads in problem.gradients(3, "float32"):
        optimizer.step(grads, value=wrap(3.0))
        updates, state = tx.update(grads, state, expected, value=wrap(3.0))
        expected = oc.apply_updates(expected, updates)
    assert problem.layout(state) == problem.layout(tx.init(expected))
    problem.assert_close(params, expected, "float32")


@pytest.mark.parametrize(
    "tx", [contrib.cocob(), contrib.madgrad(0.1), contrib.adopt(0.1), contrib.sophia(0.1)]
)
def test_rule_for_real_numbers_refuses_complex_ones(tx):
    with pytest.raises(TypeError, match="split_real_and_imaginary"):
        tx.init(problem.parameters("complex128"))


@pytest.mark.parametrize(
    "tx",
    [
        contrib.simplified_ademamix(0.02, b1=0.5),
        contrib.dadapt_adamw(),
        contrib.momo(),
        contrib.prodigy(),
    ],
)
def test_complex_parameters_descend(tx):
    params = problem.parameters("complex128")
    start, state = oc.global_norm(params), tx.init(params)
    for _ in range(100):
        updates, state = tx.update(params, state, params, value=oc.global_norm(params) ** 2 / 2)
        params = oc.apply_updates(params, updates)
    assert oc.global_norm(params) < start / 2


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5, "nesterov": True}])
def test_dpsgd_without_noise_matches_optax(options):
    def run(library, convert):
        tx = library.contrib.dpsgd(0.1, 3.0, 0.0, key=0, **options)
        state, steps = tx.init(oc.tree.map(convert, problem.parameters("float64"))), []
        shapes = {name: (5, *shape) for name, shape in problem.SHAPES.items()}
        for grads in problem.gradients(4, "float64", shapes=shapes):
            updates, state = tx.update(oc.tree.map(convert, grads), state)
            steps.append(updates)
        return steps

    problem.assert_close(run(oc, np.asarray), run(optax, jnp.asarray), "float64")


def test_differentially_private_aggregate_adds_fresh_noise_of_the_stated_size():
    tx, grads = contrib.differentially_private_aggregate(2.0, 3.0, 1), np.zeros((4, 20000), "f4")
    start = tx.init(grads[0])
    first, state = tx.update(grads, start)
    second, _ = tx.update(grads, state)
    assert first.dtype == np.float32
    assert first.std() == pytest.approx(2.0 * 3.0 / 4, rel=0.03)
    assert abs(first.mean()) < 0.05
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    np.testing.assert_array_equal(tx.update(grads, start)[0], first)
    with pytest.raises(ValueError, match="no examples"):
        tx.update(grads[:0], start)


def test_dpsgd_is_functional_only():
    tx = contrib.dpsgd(0.1, 1.0, 1.0)
    with pytest.raises((TypeError, ValueError), match="one more axis"):
        oc.Optimizer(problem.parameters("float32"), tx)
