"""Parameter groups: each has its own hyperparameters and its own copy of the rule."""

import pytest

import optimcore as oc
from tests.optimizer.helpers import assert_close, error_naming, floats, param, refused


def test_a_group_overrides_the_defaults(fused):
    a, b, c = (param(1, grad=(1,)) for _ in range(3))
    groups = [{"params": [a]}, {"params": [b], "lr": 0.5}, {"params": [c], "weight_decay": 2.0}]
    opt = oc.SGD(groups, lr=0.1, fused=fused)
    opt.step()
    assert_close([a.data, b.data, c.data], [[0.9], [0.5], [0.7]])
    assert [group["lr"] for group in opt.param_groups] == [0.1, 0.5, 0.1]


def test_groups_may_differ_in_an_argument_that_is_not_a_number(fused):
    down, up = param(0, grad=(1,)), param(0, grad=(1,))
    oc.SGD([{"params": [down]}, {"params": [up], "maximize": True}], lr=1.0, fused=fused).step()
    assert_close([down.data, up.data], [[-1], [1]])


def test_a_group_takes_the_same_forms_as_params(fused):
    a, b, c = (param(1, grad=(1,)) for _ in range(3))
    groups = [{"params": a}, {"params": iter([b])}, {"params": [("c", c)]}]
    oc.SGD(groups, lr=1.0, fused=fused).step()
    assert_close([a.data, b.data, c.data], [[0], [0], [0]])


def test_grads_has_one_entry_a_group(fused):
    w, b = floats(1, 2), floats(3)
    opt = oc.SGD([{"params": {"w": w}}, {"params": [b], "lr": 2.0}], lr=1.0, fused=fused)
    opt.step([{"w": floats(1, 1)}, [floats(1)]])
    assert_close(w, [0, 1])
    assert_close(b, [1])


def test_grads_for_too_few_groups_are_refused(fused):
    w, b = floats(1, 2), floats(3)
    opt = oc.Adam([{"params": [w]}, {"params": [b]}], fused=fused)
    with refused(opt, [w, b], "group"):
        opt.step([[floats(1, 1)]])


def test_a_norm_in_the_rule_spans_the_groups(fused):
    a, b = param(0, grad=(3,)), param(0, grad=(4,))
    oc.Optimizer(
        [{"params": [a]}, {"params": [b]}], oc.clip_by_global_norm(1.0), fused=fused
    ).step()
    assert_close([a.data, b.data], [[0.6], [0.8]])


def test_clip_norm_spans_the_groups(fused):
    a, b = param(0, grad=(3,)), param(0, grad=(4,))
    opt = oc.SGD([{"params": [a]}, {"params": [b]}], lr=1.0, clip_norm=1.0, fused=fused)
    opt.step()
    assert_close([a.data, b.data], [[-0.6], [-0.8]])
    assert opt.grad_norm == pytest.approx(5)


def test_a_group_overrides_the_hyperparameters_of_a_function(fused):
    a, b = param(0, grad=(1,)), param(0, grad=(1,))
    groups = [{"params": [a]}, {"params": [b], "learning_rate": 2.0}]
    oc.Optimizer(groups, oc.sgd, {"learning_rate": 0.5}, fused=fused).step()
    assert_close([a.data, b.data], [[-0.5], [-2]])


def test_a_ready_transformation_has_nothing_to_override(fused):
    with error_naming("function", "hyperparam"):
        oc.Optimizer([{"params": [param(1)], "lr": 0.5}], oc.sgd(0.1), fused=fused)


def test_one_object_in_two_groups_is_refused(fused):
    shared = param(1)
    with error_naming("embedding", "group"):
        oc.Adam([{"params": {"embedding": shared}}, {"params": {"head": shared}}], fused=fused)


@pytest.mark.parametrize(
    ("key", "value", "ours"),
    [("learning_rate", 0.1, "lr"), ("epsilon", 1e-7, "eps"), ("b1", 0.8, "betas")],
)
def test_a_key_from_another_library_is_refused_with_our_name(key, value, ours, fused):
    with pytest.raises((ValueError, TypeError), match=rf"(?s){key}.*\b{ours}\b"):
        oc.Adam([{"params": [param(1)], key: value}], fused=fused)


def test_other_keys_are_kept(fused):
    w = param(1, grad=(1,))
    opt = oc.SGD([{"params": [w], "name": "head"}], lr=1.0, fused=fused)
    opt.param_groups[0]["initial_lr"] = 1.0
    opt.step()
    assert (opt.param_groups[0]["name"], opt.param_groups[0]["initial_lr"]) == ("head", 1.0)
    assert_close(w.data, [0])


def test_a_bad_value_in_a_group_is_refused(fused):
    with error_naming("lr", "-0.5"):
        oc.Adam([{"params": [param(1)]}, {"params": [param(2)], "lr": -0.5}], fused=fused)
