"""Functions give optax's numbers and classes give PyTorch's, in float64."""

import inspect
import operator
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import optree
import pytest
import torch

import optimcore as oc
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, SCHEDULES

TORCH_CLASSES = [case for case in CLASSES if case.peer is None]


@pytest.fixture(autouse=True)
def peers_in_float64():
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    with jax.enable_x64(True):
        yield
    torch.set_default_dtype(default_dtype)


def interpreted_control_flow():
    """Otherwise each `lax.cond` and loop of the peer is compiled anew at every step.

    All else stays jitted: that dispatches faster, and reuses what other tests have compiled.
    """
    names = ["cond", "fori_loop", "scan", "switch", "while_loop"]
    return mock.patch.multiple(
        jax.lax, **{n: jax.disable_jit()(getattr(jax.lax, n)) for n in names}
    )


def run_optax(case, dtype):
    peer = case.make_peer(optax)

    def init(params):
        # optax's schedules divide an int32 count in float32, even in JAX's 64-bit mode.
        state = peer.init(params)
        return jax.tree.map(lambda x: x.astype("int64") if x.dtype == "int32" else x, state)

    tx = optax.GradientTransformation(init, peer.update)
    with interpreted_control_flow():
        return problem.run_functional(tx, case.steps, dtype, jnp.asarray, optax.apply_updates, case)


def every_row(grad):
    indices = torch.arange(len(grad))[None] if grad.ndim else torch.zeros((0, 1), dtype=int)
    values = grad if grad.ndim else grad[None]
    return torch.sparse_coo_tensor(indices, values, grad.shape, check_invariants=True)


def run_torch(case, dtype, missing):
    params = oc.tree.map(torch.tensor, problem.parameters(dtype, case.shapes))
    is_sparse = case.call.name == "SparseAdam"  # PyTorch's takes no dense gradient.
    optimizer = case.call.make(torch.optim, params.values())
    for grads in problem.gradients(case.steps, dtype, missing, case.shapes):
        for name, grad in oc.tree.map(torch.tensor, grads).items():
            params[name].grad = every_row(grad) if is_sparse and grad is not None else grad
        optimizer.step()
    return params, {name: optimizer.state[param] for name, param in params.items()}


def field_paths(state):
    return [accessor.codify("state") for accessor in optree.tree_accessors(state)]


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, "float64") for case in FUNCTIONS if not case.random]
    + [(case, "complex128") for case in FUNCTIONS if case.complex and not case.random],
    ids=str,
)
def test_function_matches_optax(case, dtype):
    params, state = problem.run_case(case, dtype)
    expected_params, expected_state = run_optax(case, dtype)
    problem.assert_close(params, expected_params, dtype)
    if case.peer is None:
        assert field_paths(state) == field_paths(expected_state)
        problem.assert_close(state, expected_state, dtype)


@pytest.mark.parametrize("case", SCHEDULES, ids=str)
def test_schedule_matches_optax(case):
    schedule, expected = case.call.make(oc), case.make_peer(optax)
    values = [schedule(count) for count in range(case.steps)]
    assert all(type(value) is float for value in values)
    counts = jnp.arange(case.steps, dtype=jnp.int64)
    problem.assert_close(values, [expected(count) for count in counts], "float64")


@pytest.mark.parametrize(
    ("case", "dtype", "missing"),
    [(case, "float64", missing) for case in TORCH_CLASSES for missing in (False, True)]
    # PyTorch's SparseAdam refuses complex parameters.
    + [
        (case, "complex128", True)
        for case in TORCH_CLASSES
        if case.complex and case.call.name != "SparseAdam"
    ],
    ids=str,
)
def test_class_matches_pytorch(case, dtype, missing):
    params, optimizer = problem.run_optimizer(case, dtype, missing=missing, fused=False)
    expected_params, expected_states = run_torch(case, dtype, missing)
    problem.assert_close(params, oc.tree.map(torch.Tensor.numpy, expected_params), dtype)
    for name, expected in expected_states.items():
        state = optimizer.state[name]
        assert set(state) == {*expected, *case.extra_keys}
        for key, value in expected.items():
            problem.assert_close(state[key], torch.as_tensor(value).numpy(), dtype)


@pytest.mark.parametrize("case", [case for case in CLASSES if case.peer is not None], ids=str)
def test_class_without_a_twin_matches_optax(case):
    params, _ = problem.run_optimizer(case, "float64", fused=False)
    problem.assert_close(params, run_optax(case, "float64")[0], "float64")


def arguments(function, keyword_only):
    return [
        # A default that is a function is each library's own.
        (parameter.name, None if parameter.name.endswith("_fn") else parameter.default)
        for parameter in inspect.signature(function).parameters.values()
        if (parameter.kind is parameter.KEYWORD_ONLY) == keyword_only
        and parameter.kind is not parameter.VAR_KEYWORD
    ]


OPTAX_NAMES = {*dir(optax), *(f"contrib.{name}" for name in dir(optax.contrib))}


@pytest.mark.parametrize(
    "name", sorted({case.call.name for case in FUNCTIONS + SCHEDULES} & OPTAX_NAMES)
)
def test_function_has_the_signature_of_optax(name):
    ours, theirs = map(operator.attrgetter(name), (oc, optax))
    assert arguments(ours, keyword_only=False) == arguments(theirs, keyword_only=False)
    assert set(arguments(ours, keyword_only=True)) >= set(arguments(theirs, keyword_only=True))


@pytest.mark.parametrize("name", sorted({case.call.name for case in TORCH_CLASSES}))
def test_class_takes_every_argument_of_pytorch(name):
    ours, theirs = getattr(oc, name), getattr(torch.optim, name)
    assert arguments(ours, keyword_only=False) == arguments(theirs, keyword_only=False)
    ours(problem.parameters("float64")["weight"], **dict(arguments(theirs, keyword_only=True)))
