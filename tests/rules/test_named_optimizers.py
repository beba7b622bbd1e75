"""What the table cannot show about the named optimizers: departures, odd shapes, changing rates."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optimcore as oc
from tests.rules import problem

FACTORED = oc.adafactor(0.1, min_dim_size_to_factor=0)


def test_adafactor_is_within_float32_rounding_of_optax_as_it_comes():
    arguments = {"learning_rate": 0.1, "min_dim_size_to_factor": 4, "momentum": 0.5}
    expected = problem.run_functional(optax.adafactor(**arguments), 12, "float32", jnp.asarray)
    actual = problem.run_functional(oc.adafactor(**arguments), 12, "float32")
    problem.assert_close(actual, expected, "float32")


def test_adafactor_takes_a_row_and_a_column_of_zeros():
    grads = np.array([[0, 0], [0, 1]], "float32")
    updates, _ = FACTORED.update(grads, FACTORED.init(grads), grads)
    np.testing.assert_array_equal(np.sign(updates), -grads)


def test_adafactor_waits_for_its_offset():
    tx, grads = oc.scale_by_factored_rms(step_offset=5), np.array([2.0, -3.0])
    np.testing.assert_allclose(tx.update(grads, tx.init(grads))[0], [1, -1])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "rule",
    [FACTORED, oc.sm3(0.1), oc.centralize(), None],
    ids=["adafactor", "sm3", "centralize", "Adafactor"],
)
def test_rules_that_reduce_along_axes_take_empty_matrices(rule, fused):
    params = [np.ones(shape, "float32") for shape in [(0, 3), (3, 0), (0, 2, 3), ()]]
    optimizer = (
        oc.Optimizer(params, rule, fused=fused) if rule else oc.Adafactor(params, fused=fused)
    )
    optimizer.step(oc.tree.map(np.ones_like, params))
    assert all(np.isfinite(x).all() for x in oc.tree.leaves(optimizer.state_dict()["state"]))


def test_sm3_takes_a_schedule_and_treats_a_0_d_parameter_as_one_element():
    params = {"scalar": np.array(2.0), "vector": np.array([2.0])}
    optimizer = oc.Optimizer(params, oc.sm3(lambda count: 0.1 / (1 + count)), fused=True)
    for _ in range(3):
        optimizer.step(params)
    assert params["scalar"] == pytest.approx(params["vector"][0])
    assert params["scalar"] < 2


def test_rprop_moves_at_its_first_step_even_under_a_warm_up():
    tx, grads = oc.rprop(oc.linear_schedule(0.0, 0.1, 10)), np.array([2.0, -3.0])
    np.testing.assert_array_equal(tx.update(grads, tx.init(grads))[0], [-1e-6, 1e-6])


@pytest.mark.parametrize(
    "make",
    [
        oc.sm3(0.1).init,
        oc.rprop(0.1).init,
        oc.scale_by_distance_over_gradients().init,
        oc.Adafactor,
    ],
    ids=["sm3", "rprop", "distance", "Adafactor"],
)
def test_rules_without_a_complex_form_say_so(make):
    with pytest.raises(TypeError, match="needs real parameters, not complex128"):
        make(problem.parameters("complex128"))


@pytest.mark.parametrize(
    "tx", [oc.adan(0.1), oc.optimistic_gradient_descent(0.1), oc.scale_by_distance_over_gradients()]
)
def test_state_shares_no_memory_with_the_callers_arrays(tx):
    x = np.ones(3, "float32")
    _, state = tx.update(x, tx.init(x), x)
    assert not any(np.shares_memory(leaf, x) for leaf in oc.tree.leaves(state))


@pytest.mark.parametrize("tx", [oc.rprop(0.1), oc.signum(0.1), oc.sm3(0.1), oc.yogi(0.1), FACTORED])
def test_nan_reaches_the_update(tx):
    grads = np.array([[np.nan, 1.0], [0.0, 2.0]])
    assert np.isnan(tx.update(grads, tx.init(grads), np.ones((2, 2)))[0][0, 0])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["ASGD", "Adafactor"])
def test_a_changing_rate_acts_when_pytorchs_does(name, fused):
    params = problem.parameters("float32")
    tensors = oc.tree.map(torch.tensor, params)
    ours = getattr(oc, name)(params, fused=fused)
    theirs = getattr(torch.optim, name)(tensors.values())
    for step, grads in enumerate(problem.gradients(8, "float32", missing=True)):
        ours.lr = theirs.param_groups[0]["lr"] = 0.2 / (1 + step)
        for key, grad in oc.tree.map(torch.tensor, grads).items():
            tensors[key].grad = grad
        ours.step(grads)
        theirs.step()
    problem.assert_close(params, oc.tree.map(torch.Tensor.numpy, tensors), "float32")


@pytest.mark.parametrize("name", ["RAdam", "Rprop", "ASGD", "Adafactor", "Lion", "LAMB", "Adan"])
def test_class_resumes_exactly(name):
    params, (*earlier, last) = problem.parameters("float32"), problem.gradients(8, "float32")
    first = getattr(oc, name)(params, fused=False)
    for grads in earlier:
        first.step(grads)
    copies = oc.tree.map(np.copy, params)
    second = getattr(oc, name)(copies, fused=False)
    second.load_state_dict(first.state_dict())
    first.step(last)
    second.step(last)
    np.testing.assert_equal(copies, params)
    assert second.state["weight"]["step"] == 8
