"""What the table cannot say of SOAP: its peer as it is, and gradients that have no good basis."""

import inspect

import numpy as np
import pytest
import pytorch_optimizer
import torch

import optimcore as oc
from optimcore.arrays.householder import orthonormalized
from tests.rules import problem

SHAPES = {"tall": (9, 3), "twin": (9, 3), "kernel": (4, 1, 3, 2), "bias": (5,)}


def run(grads, dtype="float32", shapes=SHAPES, convert=np.asarray, **options):
    params = oc.tree.map(convert, problem.parameters(dtype, shapes))
    optimizer = oc.SOAP(params, **{"precondition_frequency": 2, **options})
    for step in grads:
        optimizer.step(oc.tree.map(convert, step))
    return params, optimizer


def draws(steps, dtype="float32", shapes=SHAPES):
    return [problem.random_tree(seed + 1, dtype, shapes=shapes) for seed in range(steps)]


def assert_orthogonal(optimizer):
    for state in optimizer.state.values():
        for basis in (x for key, x in state.items() if key.startswith("basis")):
            np.testing.assert_allclose(basis.T @ basis, np.eye(len(basis)), atol=1e-5)


@pytest.mark.parametrize("maximize", [False, True])
def test_float32_follows_pytorch_optimizer(maximize):
    shapes = {"square": (12, 12), "kernel": (4, 5, 3, 3), "bias": (7,)}
    grads, start = draws(25, shapes=shapes), problem.parameters("float32", shapes)
    params, _ = run(grads, shapes=shapes, precondition_frequency=10, maximize=maximize)
    tensors = oc.tree.map(torch.tensor, start)
    peer = pytorch_optimizer.SOAP(tensors.values(), maximize=maximize)
    for step in grads:
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(step[name])
        peer.step()
    for name, tensor in tensors.items():
        np.testing.assert_allclose(params[name], tensor.numpy(), rtol=0, atol=1e-5)


def test_defaults_are_the_peers():
    ours, theirs = (inspect.signature(x).parameters for x in (oc.SOAP, pytorch_optimizer.SOAP))
    for name in ours.keys() - {"options"}:
        assert ours[name].default == theirs[name.replace("precond_", "precondition_")].default
    assert oc.SOAP([np.ones(2)], shampoo_beta=-1).param_groups[0]["shampoo_beta"] is None


def test_which_axes_are_rotated():
    shapes = {"long": (9, 3), "kernel": (4, 1, 3), "bias": (5,), "gain": (), "empty": (0, 3)}
    _, optimizer = run(draws(3, shapes=shapes), shapes=shapes, max_precond_dim=8)
    bases = {name: [key for key in x if "basis" in key] for name, x in optimizer.state.items()}
    rotated = {name: keys for name, keys in bases.items() if keys}
    assert rotated == {"long": ["basis_1"], "kernel": ["basis_0", "basis_2"]}


def test_a_first_factor_of_low_rank_gives_one_basis_whatever_the_rounding():
    shapes = {"tall": (24, 8)}
    grads = draws(25, "float64", shapes)
    grads[0]["tall"][[0, 5]] = 0
    options = {"dtype": "float64", "shapes": shapes, "precondition_frequency": 10}
    noise = np.random.default_rng(0).normal
    noisy = oc.tree.map(lambda g: g * (1 + 1e-12 * noise(size=g.shape)), grads)
    expected, _ = run(grads, **options)
    for params, _ in (run(noisy, **options), run(grads, convert=torch.tensor, **options)):
        np.testing.assert_allclose(np.asarray(params["tall"]), expected["tall"], rtol=0, atol=1e-9)
    _, optimizer = run(grads[:1], **options)
    assert (optimizer.state["tall"]["basis_0"][:, -2:] == np.eye(24)[:, [0, 5]]).all()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("kind", ["zero", "tiny", "huge", "rank 1", "one row", "vanishing"])
def test_awkward_gradients_take_bounded_steps(kind, dtype, fused):
    info = np.finfo(dtype)

    def awkward(g, step):
        rows = np.arange(len(g)).reshape(-1, *[1] * (g.ndim - 1))
        return {
            "zero": 0 * g,
            "tiny": np.sign(g) * info.smallest_subnormal,
            "huge": np.sign(g) * info.max,
            "rank 1": np.ones_like(g),
            "one row": g * (rows == step % 3),
            "vanishing": np.sign(g) * (rows == step) * (info.max if step < 3 else 0),
        }[kind].astype(dtype)

    grads = [{k: awkward(g, step) for k, g in x.items()} for step, x in enumerate(draws(7))]
    params, optimizer = run(grads, dtype, lr=1e-3, eps=0.0, fused=fused)
    for name, start in problem.parameters(dtype, SHAPES).items():
        # No rotated element steps by over 10 times the rate, and rotating keeps the norm.
        assert np.sqrt(np.mean((params[name] - start) ** 2)) < 6 * 10 * 1e-3
        assert all(np.isfinite(x).all() for x in optimizer.state[name].values())
    assert_orthogonal(optimizer)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("step", "value"), [(0, np.nan), (2, np.inf)])
def test_an_unchecked_nan_spoils_only_its_own_parameter(step, value, fused):
    grads = draws(5)
    expected, _ = run(grads, fused=fused)
    grads[step]["tall"][0, 0] = value
    params, _ = run(grads, check_finite=False, fused=fused)
    assert np.isnan(params.pop("tall")).any()
    assert all((x == expected[name]).all() for name, x in params.items())


def test_complex_parameters_are_refused():
    with pytest.raises(TypeError, match="SOAP needs real parameters"):
        oc.SOAP([np.ones((2, 2), np.complex64)])


def test_batched_tensors_refresh_on_their_own_counts_and_resume_exactly(tmp_path):
    grads = draws(9, "float64")
    grads[0]["twin"] = grads[3]["kernel"] = None
    options = {"dtype": "float64", "precondition_frequency": 4}
    expected, _ = run(grads, fused=True, **options)
    problem.assert_close(expected, run(grads, fused=False, **options)[0], "float64")
    oc.save(tmp_path / "run.safetensors", run(grads[:3], fused=True, **options)[1])
    params, resumed = run([], fused=True, **options)
    oc.load(tmp_path / "run.safetensors", resumed)
    for step in grads[3:]:
        resumed.step(step)
    assert all((x == expected[name]).all() for name, x in params.items())


def test_a_frozen_matrix_has_no_factors():
    shapes = {"frozen": (300, 300), "w": (3, 3)}
    _, optimizer = run([{**x, "frozen": None} for x in draws(2, shapes=shapes)], shapes=shapes)
    assert sum(getattr(x, "nbytes", 0) for x in oc.tree.leaves(optimizer.state_dict())) < 10_000


def test_an_axis_that_is_taken_in_during_a_run_starts_unrotated():
    grads = draws(4)
    expected, _ = run(grads, max_precond_dim=4, precondition_frequency=10)
    params, optimizer = run(grads[:2], max_precond_dim=4, precondition_frequency=10)
    optimizer.param_groups[0]["max_precond_dim"] = 9
    for step in grads[2:]:
        optimizer.step(step)
    problem.assert_close(params, expected, "float32")
    assert optimizer.state["tall"]["factor_0"].any()


@pytest.mark.parametrize(("state_dtype", "error"), [("bfloat16", 0.02), ("int8", 0.2)])
def test_small_state_codes_only_adams_moments(state_dtype, error):
    shapes = {"w": (64, 64)}
    grads, start = draws(12, shapes=shapes), problem.parameters("float32", shapes)["w"]
    expected, full = run(grads, shapes=shapes)
    params, small = run(grads, shapes=shapes, state_dtype=state_dtype)
    distance = np.linalg.norm(params["w"] - expected["w"]) / np.linalg.norm(expected["w"] - start)
    assert 0 < distance < error
    for key in ("factor_0", "basis_1"):
        np.testing.assert_allclose(small.state["w"][key], full.state["w"][key], atol=1e-4)


def test_blocked_qr_equals_numpys():
    x = np.random.default_rng(0).normal(size=(2, 300, 300))
    x[1, :, 100:] = 0
    np.testing.assert_allclose(orthonormalized(x), np.linalg.qr(x)[0], atol=1e-10)
