"""What the table cannot say of Muon and GaLore, whose peers work in lower precision."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optimcore as oc
from tests.rules import problem
from tests.rules.case import Call
from tests.rules.cases.muon import MATRICES, UNUSUAL_CLASS
from tests.rules.test_parity import arguments, field_paths


@pytest.mark.parametrize(
    "options", [{}, {**UNUSUAL_CLASS, "adjust_lr_fn": "match_rms_adamw", "eps": 10.0}], ids=str
)
def test_class_follows_the_bfloat16_iteration_of_pytorch(options):
    start = problem.parameters("float64", MATRICES)
    params, tensors = oc.tree.map(np.array, start), oc.tree.map(torch.tensor, start)
    ours, theirs = oc.Muon(params, **options), torch.optim.Muon(tensors.values(), **options)
    for grads in problem.gradients(8, "float64", missing=True, shapes=MATRICES):
        ours.step(grads)
        for name, grad in oc.tree.map(torch.tensor, grads).items():
            tensors[name].grad = grad
        theirs.step()
    for name, tensor in tensors.items():
        error = np.linalg.norm(params[name] - tensor.numpy())
        assert error < 0.03 * np.linalg.norm(params[name] - start[name])
        expected = oc.tree.map(torch.Tensor.numpy, theirs.state[tensor])
        assert set(ours.state[name]) == set(expected)
        problem.assert_close(ours.state[name], expected, "float64")


def test_class_has_the_arguments_of_pytorch():
    assert arguments(oc.Muon, False) == arguments(torch.optim.Muon, False)


@pytest.mark.parametrize("fused", [False, True])
def test_a_new_rate_scales_both_rules(fused):
    def move(factor):
        params = oc.tree.zeros_like(problem.parameters("float64"))
        optimizer = oc.MuonAdamW(params, lr=0.1, fused=fused)
        optimizer.lr *= factor
        optimizer.step(problem.parameters("float64"))
        assert set(optimizer.state["bias"]) == {"step", "exp_avg", "exp_avg_sq"}
        return params

    problem.assert_close(move(0.5), oc.tree.map(lambda x: x / 2, move(1.0)), "float64")


@pytest.mark.parametrize(
    "call",
    [
        Call("contrib.muon", 0.1, preconditioning="schatten"),
        Call("contrib.galore", 0.1, rank=3, update_proj_gap=3),
    ],
    ids=str,
)
def test_matches_optax_in_float32_with_its_state(call):
    ours = problem.run_functional(call.make(oc), 5, "float32")
    theirs = problem.run_functional(call.make(optax), 5, "float32", jnp.asarray)
    assert field_paths(ours) == field_paths(theirs)
    problem.assert_close(ours, theirs, "float32")


@pytest.mark.parametrize(
    "tx", [oc.contrib.galore(0.1), oc.contrib.muon(0.1, preconditioning="spectral")]
)
def test_nan_passes_through_a_decomposition_and_an_empty_matrix_is_kept(tx):
    params = {"full": np.ones((3, 2)), "empty": np.ones((0, 2))}
    updates, _ = tx.update(oc.tree.map(lambda x: x * np.nan, params), tx.init(params), params)
    assert np.isnan(updates["full"]).all()
    assert updates["empty"].shape == (0, 2)


@pytest.mark.parametrize(
    ("axes", "message"), [((0, -3), "distinct axes"), ((0, 3), "does not fit"), ((0, 1), "every")]
)
def test_axes_that_do_not_fit_are_refused(axes, message):
    tx = oc.contrib.galore(0.1, weight_dimension_numbers=oc.contrib.GaLoreDimensionNumbers(*axes))
    with pytest.raises(ValueError, match=message):
        tx.init(np.ones((2, 3, 4)))
