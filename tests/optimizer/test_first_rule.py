"""A mistake in a first rule gets an error that shows the right form, and changes nothing."""

import numpy as np
import pytest

import optimcore as oc

pytestmark = pytest.mark.parametrize("fused", [None, False])
RULE = "def update(grads, state, params=None)"


def rule(update, init=oc.tree.zeros_like):
    return oc.GradientTransformation(init, update)


def descent(grads):
    return oc.tree.map(lambda g: -0.1 * g, grads)


def writing_to(position):
    def update(*arguments):
        oc.tree.leaves(arguments[position])[0] *= 0.9
        return descent(arguments[0]), arguments[1]

    return rule(update)


def assigning(grads, state, params):
    oc.tree.leaves(grads)[0][...] = 0
    return grads, state


class Methods:
    def init(self, params):
        return 0

    def update(self, grads, state, params):
        return descent(grads), state


class NoInit:
    update = Methods.update


MISTAKES = [
    *((writing_to(i), ValueError, "m = 0.9 * m + g") for i in range(3)),
    (rule(assigning), ValueError, "np.where"),
    (rule(lambda g, s, p: descent(g)), (TypeError, ValueError), RULE),
    (oc.chain(rule(lambda g, s, p: None), oc.scale(1.0)), TypeError, "not None"),
    (oc.GradientTransformationExtraArgs(lambda p: 0, lambda g, s, p: None), TypeError, RULE),
    (rule(lambda g, s, p: (g, s, p)), TypeError, RULE),
    (rule(lambda g, s, p: (s + 1, descent(g)), lambda p: 0), TypeError, "swap"),
    (rule(lambda g, s, p: (s, descent(g)), lambda p: None), TypeError, "swap"),
    (rule(lambda g, s, p: ({"other": oc.tree.leaves(g)[0]}, s)), ValueError, "like the gradients"),
    (rule(lambda g, s: (g, s)), TypeError, RULE),
    (oc.chain(oc.clip(1.0), rule(lambda g: g)), TypeError, RULE),
    (rule(Methods().update, lambda: 0), TypeError, "init(params)"),
    (oc.stateless_with_tree_map(lambda g: -g), TypeError, "lambda g, p"),
    (NoInit(), TypeError, "no function init"),
    (NoInit, TypeError, "no function init"),
    (lambda p, g: p - g, TypeError, "stateless_with_tree_map"),
    (lambda lr=0.1: (oc.tree.zeros_like, assigning), TypeError, "oc.GradientTransformation("),
    (lambda lr=0.1: oc.adam, TypeError, "adam(...)"),
    (lambda: oc.chain(oc.clip(1.0), Methods), TypeError, "Methods(...)"),
    (lambda: oc.chain(oc.scale_by_adam), TypeError, "scale_by_adam(...)"),
    (oc.adam, TypeError, "{'learning_rate': ...}"),
    (oc.Adam, TypeError, "Adam(params"),
]
TREES = [
    lambda: np.ones(3),
    lambda: {"w": np.ones(3), "b": np.ones(2)},
    lambda: [np.ones(3), np.ones(2)],
]


def check_refused(make, source, kind, advice, fused):
    params, grads, opt = make(), make(), None
    with pytest.raises(kind) as caught:
        opt = oc.Optimizer(params, source, fused=fused)
        opt.step(grads)
    assert advice in str(caught.value)
    assert all((x == 1).all() for x in oc.tree.leaves((params, grads)))
    assert opt is None or opt.steps == 0


@pytest.mark.parametrize(("source", "kind", "advice"), MISTAKES)
def test_a_mistake_shows_the_right_form(source, kind, advice, fused):
    for make in TREES:
        check_refused(make, source, kind, advice, fused)


def test_a_tree_is_not_an_array(fused):
    for make in TREES[1:]:
        check_refused(make, rule(lambda g, s, p: (-0.1 * g, s)), TypeError, "tree.map", fused)
        shaped = rule(assigning, lambda p: np.zeros(p.shape))
        check_refused(make, shaped, AttributeError, "tree.zeros_like", fused)


@pytest.mark.parametrize("base", [oc.Optimizer, oc.PerParameterOptimizer])
def test_a_subclass_written_for_pytorch(base, fused):
    class Mine(base):
        def __init__(self, params, lr=0.1):
            super().__init__(params, {"lr": lr, "fused": fused})

    with pytest.raises(TypeError, match=r"class MySGD\(oc.PerParameterOptimizer\)"):
        Mine([np.ones(2)])


def test_a_rules_own_error_is_left_alone(fused):
    def update(grads, state, params):
        raise KeyError("mine")

    with pytest.raises(KeyError, match=r"^'mine'$"):
        oc.Optimizer(np.ones(2), rule(update), fused=fused).step(np.ones(2))


def test_a_step_that_keeps_its_own_state_as_in_pytorch(fused):
    class Mine(oc.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                self.state[p]["m"] = p.grad

    with pytest.raises(TypeError, match="does not override step"):
        Mine([oc.Param(np.ones(2))], lr=0.1, fused=fused).step()
