"""Whatever form `params` has, each parameter in it is trained, or the form is refused."""

import collections
import copy
import io
import pickle
import types

import joblib
import numpy as np
import pytest

import optimcore as oc
from optimcore.params.nesting import MOST_LEVELS
from tests.optimizer.helpers import assert_close, floats, param


class Named:
    def __init__(self, w):
        self.w = w

    def named_parameters(self):
        yield "w", self.w


class Listed:
    def __init__(self, w):
        self.w = w

    def parameters(self):
        return [self.w]


class Attributes(dict):
    pass


class Copying:
    def __init__(self, data, grad):
        self._data, self._grad = data, grad

    data = property(lambda self: self._data.copy())
    grad = property(lambda self: self._grad.copy(), lambda self, x: setattr(self, "_grad", x))


def nested(leaf, levels):
    for _ in range(levels):
        leaf = [leaf]
    return leaf


def containing_itself(kind):
    tree = kind(w=floats(1))
    tree["left"] = tree["right"] = tree
    return tree


def test_a_model_that_repeats_its_names_is_refused():
    pairs = [(name, param(1)) for name in ("weight", "bias") * 2]
    model = types.SimpleNamespace(named_parameters=lambda: iter(pairs))
    for use in oc.Adam, lambda x: oc.Adam({"net": x}), lambda x: oc.clip_grad_norm_(x, 1.0):
        with pytest.raises(ValueError, match="two parameters are named 'weight'"):
            use(model)


def test_a_position_does_not_take_the_name_of_an_attribute():
    both = [param(1, grad=(1,)), param(2, grad=(1,))]
    model = types.SimpleNamespace(parameters=lambda: both, **{"0": both[0]})
    oc.SGD(model, lr=1.0).step()
    assert [p.data.item() for p in both] == [0, 1]


def test_two_paths_that_spell_one_name(tmp_path):
    optimizer = oc.Adam({"a.b": floats(1), "a": {"b": floats(2)}})
    optimizer.step({"a.b": floats(10), "a": {"b": floats(20)}})
    assert_close(optimizer.state[("a.b",)]["exp_avg"], [1])
    assert_close(optimizer.state["a", "b"]["exp_avg"], [2])
    oc.save(tmp_path / "run", optimizer)
    fresh = {"a": {"b": floats(0)}, "a.b": floats(0)}
    with pytest.raises(ValueError, match="names repeat"):
        oc.load(tmp_path / "run", oc.Adam(collections.OrderedDict(reversed(fresh.items()))))
    oc.load(tmp_path / "run", oc.Adam(fresh))
    assert_close(fresh["a.b"], [0.999])
    assert_close(fresh["a"]["b"], [1.999])


@pytest.mark.parametrize("make", [floats, param])
@pytest.mark.parametrize("hold", [lambda b: b, lambda b: {"dense": [b]}, Named])
def test_weights_under_another_key_of_a_group_are_refused(make, hold):
    group = {"params": make(1), "bias": hold(make(2))}
    for use in lambda: oc.Adam([group]), lambda: oc.Adam(make(3)).add_param_group(group):
        with pytest.raises(ValueError, match="'bias' of group 0"):
            use()


def test_labels_and_arguments_that_are_no_weights_stay_allowed():
    layer = Named(param(1, grad=(1,)))
    oc.SGD([{"params": layer, "layer": layer, "start": floats(1)}], lr=1.0).step()
    assert_close(layer.w.data, [0])
    w = floats(1, 1)
    group = {"params": w, "rates": floats(1, 2), "rows": np.arange(2)}
    rule = lambda rates=None: oc.stateless(lambda grads, params: -rates * grads)  # noqa: E731
    oc.Optimizer([group], rule).step([floats(1, 1)])
    assert_close(w, [0, -1])


def test_a_dict_with_the_key_params_is_a_tree():
    variables = {"params": {"w": floats(1)}, "bias": floats(2)}
    oc.SGD(variables, lr=1.0).step({"params": {"w": floats(1)}, "bias": floats(1)})
    assert (variables["params"]["w"].item(), variables["bias"].item()) == (0, 1)


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: {"net": x}, lambda x: [{"params": x}], lambda x: x.items()]
)
def test_a_mapping_of_copies_is_refused(form, tmp_path):
    np.savez(tmp_path / "a.npz", w=floats(1))
    with np.load(tmp_path / "a.npz") as file, pytest.raises(TypeError, match="new copy"):
        oc.SGD(form(file), lr=1.0)


@pytest.mark.parametrize(
    "copy_of", [np.copy, lambda w: oc.Param(w.copy()), lambda w: Copying(w, w)]
)
def test_a_model_that_hands_out_copies_is_refused(copy_of):
    w = floats(1)
    with pytest.raises(TypeError, match="new copy"):
        oc.SGD(types.SimpleNamespace(parameters=lambda: [copy_of(w)]), lr=1.0)


def test_a_model_that_hands_out_views_is_trained(fused):
    flat = floats(1, 2)
    model = types.SimpleNamespace(parameters=lambda: [flat[:1], flat[1:]])
    oc.SGD(model, lr=1.0, fused=fused).step({"0": floats(1), "1": floats(3)})
    assert_close(flat, [0, -1])


def test_an_iterable_that_can_be_read_only_once():
    w = floats(1)
    items = iter([w])
    once = type("Once", (), {"__iter__": lambda self: items})()
    oc.SGD(once, lr=1.0).step([floats(1)])
    assert_close(w, [0])


def mapping(kind):
    return lambda w: (held := kind({"w": w}), held, lambda g: {"w": g})


def model(kind):
    return lambda w: (held := kind(w), vars(held), lambda g: {"w": g})


LIVE = {
    "UserDict": mapping(collections.UserDict),
    "ChainMap": mapping(collections.ChainMap),
    "subclass of dict": mapping(Attributes),
    "named_parameters": model(Named),
    "parameters": model(Listed),
    "proxy": lambda w: (types.MappingProxyType(held := {"w": w}), held, lambda g: {"w": g}),
    "items": lambda w: ((held := {"w": w}).items(), held, lambda g: {"w": g}),
    "values": lambda w: ((held := {"w": w}).values(), held, lambda g: [g]),
    "nested": lambda w: ([held := collections.UserDict(w=w)], held, lambda g: [{"w": g}]),
    "group": lambda w: ([{"params": (held := Named(w))}], vars(held), lambda g: [{"w": g}]),
    "beside a model": lambda w: (
        held := {"w": w, "net": Named(floats(0))},
        held,
        lambda g: {"w": g, "net": None},
    ),
}


@pytest.mark.parametrize("form", LIVE)
def test_a_replaced_array_is_the_one_that_trains(form, fused):
    params, held, grads = LIVE[form](old := floats(1))
    optimizer = oc.SGD(params, lr=1.0, momentum=0.5, fused=fused)
    optimizer.step(grads(floats(1)))
    held["w"] = floats(10)
    optimizer.step(grads(floats(1)))
    assert (old.item(), held["w"].item()) == (0, 8.5)
    assert_close(optimizer.state[held["w"]]["momentum_buffer"], [1.5])
    assert pickle.loads(pickle.dumps(optimizer)).steps == 2


def test_pairs_stay_live_when_a_group_is_added_and_a_closure_gets_a_dict():
    pairs = [("w", floats(1))]
    optimizer = oc.SGD(pairs, lr=1.0)
    optimizer.add_param_group({"params": floats(0)})
    pairs[0] = "w", floats(10)
    optimizer.step(lambda params: (0.0, [{"w": params[0]["w"] / 2}, None]))
    assert_close(pairs[0][1], [5])


def through_joblib(value):
    joblib.dump(value, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("clone", [copy.deepcopy, through_joblib])
def test_a_copied_optimizer_follows_its_copied_model(clone):
    original = Named(floats(1))
    twin, optimizer = clone((original, oc.SGD(original, lr=1.0)))
    optimizer.step({"w": floats(1)})
    assert (original.w.item(), twin.w.item()) == (1, 0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: containing_itself(dict), "contains itself"),
        (lambda: containing_itself(collections.UserDict), "contains itself"),
        (lambda: nested(floats(1), MOST_LEVELS + 1), "100 levels"),
        (lambda: nested(floats(1), 5000), "100 levels"),
    ],
)
def test_trees_without_an_end(make, words, tmp_path):
    optimizer = oc.Optimizer({"v": floats(1)}, oc.sgd(1.0))
    for use in (
        oc.Adam,
        lambda tree: oc.Adam([{"params": tree}]),
        lambda tree: oc.clip_grad_norm_(tree, 1.0),
        lambda tree: optimizer.step({"v": floats(1)}, extra={"tree": tree}),
        lambda tree: oc.save(tmp_path / "run", optimizer, tree),
    ):
        with pytest.raises(ValueError, match=words):
            use(make())
    for grads in make(), {"v": make()}, {"u": make()}:
        with pytest.raises((ValueError, TypeError), match="structure"):
            optimizer.step(grads)
    assert optimizer.steps == 0
    assert not list(tmp_path.iterdir())


def test_the_deepest_tree_trains_and_resumes(fused, tmp_path):
    w = floats(1)
    optimizer = oc.SGD(nested(w, MOST_LEVELS), lr=1.0, momentum=0.5, fused=fused)
    optimizer.step(nested(floats(1), MOST_LEVELS))
    assert_close(w, [0])
    oc.save(tmp_path / "run", optimizer, nested(7, MOST_LEVELS))
    assert oc.load(tmp_path / "run", copy.deepcopy(optimizer)) == nested(7, MOST_LEVELS)


@pytest.mark.parametrize(
    "form",
    [
        lambda a, b: [{"params": [a], "lr": 0.1}, {"params": iter([b])}],
        lambda a, b: oc.SGD([{"params": [a]}, {"params": [b]}], lr=0.1).param_groups,
        lambda a, b: {"net": Named(a), "rest": collections.UserDict(b=b)},
        lambda a, b: {"a": a, "b": b}.items(),
    ],
)
def test_clipping_and_clearing_take_every_form(form):
    a, b = param(0, grad=(3,)), param(0, grad=(4,))
    assert oc.clip_grad_norm_(form(a, b), 1.0) == 5
    assert [a.grad.item(), b.grad.item()] == pytest.approx([0.6, 0.8])
    oc.SGD(form(a, b), lr=0.1).zero_grad()
    assert a.grad is b.grad is None


def test_a_gradient_that_is_handed_out_as_a_copy_is_clipped():
    parameter = Copying(floats(0), floats(5))
    oc.clip_grad_value_([parameter], 1.0)
    assert_close(parameter.grad, [1])
