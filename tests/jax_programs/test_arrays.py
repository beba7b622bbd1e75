"""On JAX's arrays, states and updates have the types that `jit`, `scan` and `vmap` need."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optimcore as oc
from tests.rules import problem
from tests.rules.cases import FUNCTIONS, one_of_each

MOST = 2**31 - 1


def types(tree):
    return [(x.shape, x.dtype, x.weak_type) for x in jax.tree.leaves(tree)]


def one_step(tx, grads, params, keywords=lambda *_: {}):
    """The first state, the updates and the next state, as shapes. Nothing is compiled."""

    def run(grads, params):
        state = tx.init(grads if params is None else params)
        return state, *tx.update(grads, state, params, **keywords(params, grads, 0))

    return jax.eval_shape(run, grads, params)


def scheduled(library):
    rate = library.linear_schedule(0.1, 0.01, 8)
    return library.chain(library.clip_by_global_norm(1.0), library.adamw(rate, nesterov=True))


def assert_close(ours, theirs):
    problem.assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs), "float32")


@pytest.mark.parametrize("case", one_of_each(FUNCTIONS), ids=str)
def test_types_are_stable(case):
    shapes = (case.shapes or problem.SHAPES).items()
    dtypes = ["bfloat16", "float32", "float64", "float16"]
    with jax.enable_x64(True):
        params = {
            name: jax.ShapeDtypeStruct(shape, dtypes[i % 4])
            for i, (name, shape) in enumerate(shapes)
        }
        state, updates, new_state = one_step(case.call.make(oc), params, params, case.keywords)
    assert types(new_state) == types(state)
    assert not any(x.weak_type for x in jax.tree.leaves(state))
    assert [x.dtype for x in jax.tree.leaves(updates)] == [x.dtype for x in jax.tree.leaves(params)]


@pytest.mark.parametrize(
    "make",
    [
        scheduled,
        lambda library: library.adamw(0.1, mu_dtype=jnp.float32),
        lambda library: library.masked(library.adamw(0.1, mu_dtype=jnp.float32), True),
        lambda library: library.chain(library.scale_by_lion(), optax.add_decayed_weights(0.1)),
    ],
)
@pytest.mark.parametrize(
    "dtypes", [("bfloat16", "bfloat16"), ("float16", "float32"), ("float32", "bfloat16")]
)
def test_updates_have_the_dtypes_of_optax(make, dtypes):
    grads, params = (jax.ShapeDtypeStruct((3,), dtype) for dtype in dtypes)
    ours, theirs = (one_step(make(library), grads, params)[1] for library in (oc, optax))
    assert ours.dtype == theirs.dtype


def test_a_link_of_another_library_keeps_its_types():
    x = jax.ShapeDtypeStruct((3,), "bfloat16")
    state, _, new_state = one_step(oc.chain(oc.scale_by_adam(), optax.trace(0.9)), x, None)
    assert types(state) == types(new_state)


@jax.enable_x64(True)
def test_init_takes_shapes():
    shapes = {"w": jax.ShapeDtypeStruct((3,), "float32")}
    expected = types(scheduled(optax).init(shapes))
    assert types(scheduled(oc).init(shapes)) == expected
    assert types(jax.eval_shape(scheduled(oc).init, shapes)) == expected


def test_a_step_compiles_once_and_takes_donations():
    tx = oc.MultiSteps(oc.inject_hyperparams(oc.contrib.dog)(0.5), 2)
    step = jax.jit(lambda p, s: tx.update(p, s, p), donate_argnums=1)
    params = jnp.ones(3)
    state = tx.init(params)
    for _ in range(3):
        params, state = step(params, state)
    assert step._cache_size() == 1
    assert tx.has_updated(state).dtype == bool


def test_scan_over_a_stacked_state():
    def run(tx):
        params = jnp.arange(3.0)
        carry = jax.tree.map(lambda x: x[None], (params, tx.init(params)))

        def step(params, state):
            updates, state = tx.update(params, state, params)
            return params + updates, state

        return jax.lax.scan(lambda carry, _: (jax.vmap(step)(*carry), None), carry, length=3)[0]

    assert_close(run(scheduled(oc)), run(scheduled(optax)))


@pytest.mark.parametrize("wrap", [jax.jit, lambda update: update], ids=["jit", "eager"])
def test_counts_saturate(wrap):
    x, tx, peer = jnp.ones(3), scheduled(oc), scheduled(optax)
    update, peer_update = wrap(tx.update), wrap(peer.update)
    for count in (MOST - 2, MOST - 1, MOST):
        ours = update(x, oc.tree.set(tx.init(x), count=jnp.int32(count)), x)
        theirs = peer_update(x, optax.tree.set(peer.init(x), count=jnp.int32(count)), x)
        assert_close(ours, theirs)
        assert ours[1][1][0].count == min(count + 1, MOST)


@pytest.mark.parametrize("dtype", ["uint32", "int32", "uint8"])
def test_safe_increment(dtype):
    most = np.iinfo(dtype).max
    counts = jnp.asarray(np.array([0, most - 1, most], dtype))
    assert jax.jit(oc.safe_increment)(counts).tolist() == [1, most, most]


def test_a_state_with_python_counts_still_steps():
    tx, x = scheduled(oc), jnp.ones(3)
    state = pickle.loads(pickle.dumps(tx.init(np.ones(3, "float32"))))
    assert type(state[1][0].count) is int
    expected, step = tx.update(x, tx.init(x), x), jax.jit(tx.update)
    assert_close(tx.update(x, state, x), expected)
    assert_close(step(x, state, x), expected)
    assert types(step(x, state, x)[1]) == types(jax.eval_shape(lambda s: s, state))


def test_an_eager_schedule_gets_a_python_count():
    tx, x = oc.sgd({0: 0.5, 1: 0.25}.__getitem__), jnp.ones(3)
    assert tx.update(x, tx.update(x, tx.init(x))[1])[0].tolist() == [-0.25] * 3


def test_an_optimizer_keeps_python_counts():
    opt = oc.Optimizer([oc.Param(jnp.ones(3))], oc.adam(0.1))
    opt.step([jnp.ones(3)])
    assert type(oc.tree.get(opt.state, "count")) is int


@pytest.mark.parametrize("key", [MOST, 2**40 + 5, "typed", None])
def test_noise_under_jit(key):
    tx = oc.contrib.dpsgd(1.0, 1.0, 1.0, jax.random.key(3) if key == "typed" else key)
    x = np.ones(3, "float32")
    grads, ours, expected, step = x[None], tx.init(jnp.asarray(x)), tx.init(x), jax.jit(tx.update)
    if key is None:  # Each `init` may draw another secret.
        expected = jax.tree.map(np.asarray, ours)
    for _ in range(2):
        (noisy, ours), (on_host, expected) = step(grads, ours), tx.update(grads, expected)
        assert_close(noisy, on_host)


def quartic(x):
    return jnp.sum((x - jnp.arange(3.0)) ** 4)


def lbfgs_step(library):
    tx, value_and_grad = library.lbfgs(), library.value_and_grad_from_state(quartic)

    def step(x, state):
        value, grad = value_and_grad(x, state=state)
        updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=quartic)
        return x + updates, state

    return step, tx.init(jnp.zeros(3))


def test_lbfgs_takes_value_fn_and_explains_jit():
    step, state = lbfgs_step(oc)
    with pytest.raises(TypeError, match="jit the loss alone"):
        jax.eval_shape(step, jnp.zeros(3), state)
    x, new_state = step(*step(jnp.zeros(3), state))
    peer_step, peer_state = lbfgs_step(optax)
    peer_step = jax.jit(peer_step)
    assert_close(x, peer_step(*peer_step(jnp.zeros(3), peer_state))[0])
    assert types(new_state) == types(state)


@pytest.mark.parametrize("name", ["zoom", "backtracking"])
def test_a_line_search_explains_jit(name):
    tx, x = getattr(oc, f"scale_by_{name}_linesearch")(3), jnp.zeros(3)
    state = tx.init(x)
    with pytest.raises(TypeError, match="jit the loss alone"):
        jax.eval_shape(lambda x: tx.update(x, state, x, value=1.0, grad=x, value_fn=quartic), x)


@pytest.mark.parametrize(
    "name",
    ["l2_loss", "hinge_loss", "softmax_cross_entropy", "sigmoid_focal_loss", "kl_divergence"],
)
def test_numpy_predictions_with_jax_targets(name):
    predictions, targets = np.array([0.5, -1.0, 2.0], "float32"), jnp.array([0.0, 1.0, 0.0])
    ours, theirs = (
        jax.jit(lambda t, library=library: getattr(library.losses, name)(predictions, t))(targets)
        for library in (oc, optax)
    )
    assert_close(ours, theirs)
