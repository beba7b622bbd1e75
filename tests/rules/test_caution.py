import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pytorch_optimizer import AdamP

import optimcore as oc


def test_masking_the_direction_gives_the_cautious_adamw_of_pytorch_optimizer():
    rng = np.random.default_rng(0)
    ours = [rng.normal(size=size) for size in (7, 300)]
    theirs = [torch.tensor(x, requires_grad=True) for x in ours]
    # On vectors AdamP is AdamW.
    peer = AdamP(theirs, lr=0.1, weight_decay=0.3, weight_decouple=True, eps=1e-30, cautious=True)

    def one_more_kept(u, param):
        """The peer adds 1 to the count that it divides by, in place of a floor."""
        kept = oc.array_namespace(u).sum(u != 0)
        return u * kept / (kept + 1)

    rule = oc.chain(
        oc.cautious(oc.scale_by_adam(eps=1e-30)),
        oc.stateless_with_tree_map(one_more_kept),
        oc.add_decayed_weights(0.3),
        oc.scale_by_learning_rate(0.1),
    )
    opt = oc.Optimizer(ours, rule, fused=True)
    for _ in range(20):
        grads = [rng.normal(size=x.shape) for x in ours]
        for param, grad in zip(theirs, grads, strict=True):
            param.grad = torch.tensor(grad)
        peer.step()
        opt.step(grads)
    for x, y in zip(ours, theirs, strict=True):
        assert_allclose(x, y.detach(), rtol=1e-11)


def direction(learning_rate):
    return oc.chain(oc.cautious(oc.trace(0.9)), oc.scale_by_learning_rate(learning_rate))


def whole(learning_rate):
    return oc.cautious(oc.sgd(learning_rate, 0.9))


def chained(learning_rate):
    links = oc.clip(9.0), oc.trace(0.9), oc.scale_by_learning_rate(learning_rate)
    return oc.cautious(oc.chain(*links))


@pytest.mark.parametrize("factory", [direction, whole, chained])
@pytest.mark.parametrize("is_ready", [True, False])
def test_it_goes_downhill_in_either_convention(factory, is_ready):
    w = np.zeros(4)
    rule = (factory(1.0),) if is_ready else (factory, {"learning_rate": 1.0})
    opt = oc.Optimizer([w], *rule)
    opt.step([np.ones(4)])
    opt.step([np.array([0.1, 0.1, -0.1, 0.0])])
    assert_allclose(w, [-3, -3, -1, -1])
    assert opt.step_info().fused


@pytest.mark.parametrize(
    "inner",
    [
        oc.scale(-0.1),
        oc.chain(oc.scale(-1.0), oc.adam(0.1)),
        oc.stateless(lambda updates, params: updates),
        oc.adam(0.1)._replace(update=oc.scale_by_adam().update),
    ],
)
def test_an_unknown_convention_is_not_guessed(inner):
    with pytest.raises(TypeError, match="negated=True"):
        oc.cautious(inner)


def test_the_share_has_a_floor_and_tiny_values_keep_their_sign():
    tx = oc.cautious(oc.identity())
    grad = np.zeros(4000, np.float32)
    assert_array_equal(tx.update(grad, tx.init(grad))[0], 0)
    grad[0] = 1e-30
    assert_allclose(tx.update(grad, tx.init(grad))[0], 1000 * grad, rtol=1e-6)


def test_a_factory_may_wrap_a_rule_that_was_built_before():
    inner, w = oc.chain(oc.clip(9.0), oc.trace(0.9)), np.zeros(2)
    opt = oc.Optimizer([w], lambda: oc.chain(oc.cautious(inner), oc.scale(-1.0)))
    opt.step([np.ones(2)])
    assert_allclose(w, -1)
    assert opt.step_info().fused
