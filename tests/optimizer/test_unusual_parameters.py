"""Empty, 0-d and complex parameters, and gradients that are all zero. A warning fails a test."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optimcore as oc
from tests.optimizer.helpers import CLASSES, assert_close, floats, random


@pytest.mark.parametrize("kind", CLASSES)
def test_empty_and_0_d_parameters_step_like_any_other(kind, fused):
    params = {"empty": random(0, 3), "scalar": np.array(2, np.float32), "vector": floats(2)}
    opt = kind(params, lr=0.1, clip_norm=1.0, fused=fused)
    for _ in range(2):
        opt.step(oc.tree.map(np.ones_like, params))
    assert params["vector"][0] < 2
    assert_close(params["scalar"], params["vector"][0])
    assert opt.grad_norm == pytest.approx(np.sqrt(2))


def test_nothing_but_an_empty_parameter(fused):
    opt = oc.Optimizer([random(0)], oc.lamb(0.1), clip_norm=1.0, fused=fused)
    opt.step([random(0)])
    assert (opt.steps, opt.grad_norm) == (1, 0.0)


@pytest.mark.parametrize("kind", CLASSES)
def test_zero_gradients_under_clipping_move_nothing(kind, fused):
    w = np.zeros(5, np.float32)
    opt = kind([w], clip_norm=1.0, fused=fused)
    opt.step([np.zeros_like(w)])
    np.testing.assert_array_equal(w, 0)
    assert opt.grad_norm == 0


def test_zero_gradients_under_a_trust_ratio_move_nothing(fused):
    def make():
        return [np.zeros(5, np.float32), random(5), random(), random(0)]

    params = make()
    rule = oc.chain(oc.clip_by_global_norm(1.0), oc.lamb(0.1))
    oc.Optimizer(params, rule, fused=fused).step([np.zeros_like(p) for p in params])
    np.testing.assert_equal(params, make())


def complex_random(seed):
    return random(7, seed=seed) + 1j * random(7, seed=seed + 100)


# Kernels are for real numbers, so a complex step may fall back, with a warning that it did.
@pytest.mark.filterwarnings("ignore:(?is).*eager")
@pytest.mark.parametrize("fused", [False, None])
class TestComplexParameters:
    @pytest.mark.parametrize("kind", [kind for kind in CLASSES if kind is not oc.Momentum])
    def test_classes_match_pytorch(self, kind, fused):
        w, expected = complex_random(0), torch.nn.Parameter(torch.tensor(complex_random(0)))
        arguments = {"lr": 0.1, "weight_decay": 0.1}
        opt = kind([w], fused=fused, **arguments)
        oracle = getattr(torch.optim, kind.__name__)([expected], foreach=False, **arguments)
        for step in range(1, 4):
            opt.step([complex_random(step)])
            expected.grad = torch.tensor(complex_random(step))
            oracle.step()
        assert_close(w, expected.detach().numpy())

    @pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "lion", "lamb"])
    def test_functions_match_optax(self, name, fused):
        w, expected = complex_random(0), jnp.asarray(complex_random(0))
        opt = oc.Optimizer([w], getattr(oc, name)(0.1), clip_norm=1.0, fused=fused)
        oracle = optax.chain(optax.clip_by_global_norm(1.0), getattr(optax, name)(0.1))
        state = oracle.init(expected)
        for step in range(1, 4):
            opt.step([complex_random(step)])
            updates, state = oracle.update(jnp.asarray(complex_random(step)), state, expected)
            expected = optax.apply_updates(expected, updates)
        # optax corrects Adam's bias in float32, which costs it two digits.
        assert_close(w, np.asarray(expected), atol=2e-5)
