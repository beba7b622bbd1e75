"""Whole programs of Flax and Equinox give optax's numbers with `oc` in its place."""

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import optimcore as oc
from tests.rules import problem

X, Y = np.random.default_rng(0).standard_normal((2, 8, 3)).astype(np.float32)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


def rule(library):
    def labels(params):
        return jax.tree.map(lambda x: "matrix" if x.ndim == 2 else "vector", params)

    rate = library.warmup_cosine_decay_schedule(0.01, 0.1, 2, 10)
    parts = {
        "matrix": library.adamw(rate, weight_decay=0.1, mask=matrices),
        "vector": library.inject_hyperparams(library.sgd)(0.1, momentum=0.9),
    }
    inner = library.chain(library.clip_by_global_norm(1.0), library.partition(parts, labels))
    return library.MultiSteps(inner, 2)


def linen_start(library):
    model = linen.Dense(3)
    params = flax.core.freeze(model.init(jax.random.key(0), X))
    return TrainState.create(apply_fn=model.apply, params=params, tx=rule(library))


@jax.jit
def linen_step(state):
    grads = jax.grad(lambda p: jnp.mean((state.apply_fn(p, X) - Y) ** 2))(state.params)
    return state.apply_gradients(grads=grads)


def with_linen(library):
    state = linen_start(library)
    for _ in range(6):
        state = linen_step(state)
    return state.params


def with_nnx(library):
    model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, rule(library), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: library.l2_loss(m(X), Y).mean())(model))

    for _ in range(6):
        step(model, optimizer)
    return nnx.state(model)


def with_equinox(library):
    model, tx = eqx.nn.MLP(3, 3, 3, 1, key=jax.random.key(0)), rule(library)
    state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, tx, state):
        grads = eqx.filter_grad(lambda m: library.l2_loss(jax.vmap(m)(X), Y).mean())(model)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    for _ in range(6):
        model, state = step(model, tx, state)
    return eqx.filter(model, eqx.is_array)


@pytest.mark.parametrize("program", [with_linen, with_nnx, with_equinox])
def test_program_gives_optaxs_numbers(program):
    ours, theirs = program(oc), program(optax)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    problem.assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs), "float32")


def test_checkpoints_resume_a_run(tmp_path):
    start = linen_start(oc)
    state = linen_step(linen_step(linen_step(start)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "run", start)
    by_flax = flax.serialization.from_bytes(start, flax.serialization.to_bytes(state))
    for loaded in (by_orbax, by_flax):
        jax.tree.map(np.testing.assert_array_equal, linen_step(loaded), linen_step(state))


def test_a_checkpoint_of_optax_loads():
    theirs = linen_step(linen_step(linen_step(linen_start(optax))))
    ours = flax.serialization.from_bytes(linen_start(oc), flax.serialization.to_bytes(theirs))
    found, expected = (jax.tree.leaves(linen_step(x).params) for x in (ours, theirs))
    problem.assert_close(found, expected, "float32")


def test_a_transformation_is_a_static_argument_and_a_tree():
    tx = oc.adam(0.1)
    for twin in (jax.tree.map(lambda x: x, tx), eqx.combine(*eqx.partition(tx, eqx.is_array))):
        assert twin == tx and hash(twin) == hash(tx) and repr(twin) == "adam(0.1)"
    assert tx != oc.adam(0.2)
    state = jax.jit(lambda tx, x: tx.init(x), static_argnums=0)(tx, X)
    assert state[0].mu.shape == X.shape


def test_rules_of_both_libraries_chain_and_get_their_keywords():
    def updates(tx):
        return tx.update(X, tx.init(X), X, value=1.0)[0]

    expected = updates(optax.chain(optax.clip(1.0), optax.polyak_sgd()))
    marked = optax.GradientTransformationExtraArgs(*oc.polyak_sgd())
    for tx in (oc.chain(oc.clip(1.0), optax.polyak_sgd()), optax.chain(oc.clip(1.0), marked)):
        problem.assert_close(updates(tx), expected, "float32")
