"""The forms that `params` may take, and the names that parameters get."""

from types import SimpleNamespace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import optimcore as oc
from tests.optimizer.helpers import assert_close, error_naming, floats, param, random, unchanged


class Layer(NamedTuple):
    w: object
    b: object


class Model:
    def __init__(self, w, b):
        self.w, self.b = w, b

    def named_parameters(self):
        return iter([("w", self.w), ("b", self.b)])


TREES = {
    "list": lambda w, b: [w, b],
    "tuple": lambda w, b: (w, b),
    "dict": lambda w, b: {"w": w, "b": b},
    "named tuple": Layer,
    "nested": lambda w, b: {"encoder": {"w": w}, "heads": [(b,)]},
}
OTHER_FORMS = {
    "generator": lambda w, b: (p for p in (w, b)),
    "dict values": lambda w, b: {"w": w, "b": b}.values(),
    "pairs": lambda w, b: [("w", w), ("b", b)],
    "iterator of pairs": lambda w, b: zip("wb", (w, b), strict=True),
    "groups": lambda w, b: [{"params": [w]}, {"params": [b]}],
    "model": Model,
}
FORMS = TREES | OTHER_FORMS


@pytest.mark.parametrize("form", FORMS)
def test_parameter_objects(form, fused):
    w, b = param(1, 2, grad=(2, 4)), param(3, grad=(-2,))
    oc.SGD(FORMS[form](w, b), lr=0.5, fused=fused).step()
    assert_close(w.data, [0, 0])
    assert_close(b.data, [4])


@pytest.mark.parametrize("form", TREES)
def test_plain_arrays_are_updated_in_place(form, fused):
    w, b = floats(1, 2), floats(3)
    opt = oc.SGD(TREES[form](w, b), lr=0.5, fused=fused)
    opt.step(TREES[form](floats(2, 4), floats(-2)))
    assert_close(w, [0, 0])
    assert_close(b, [4])


@pytest.mark.parametrize(
    ("form", "name_of_w", "name_of_b"),
    [
        ("list", "0", "1"),
        ("dict", "w", "b"),
        ("named tuple", "w", "b"),
        ("nested", "encoder.w", "heads.0.0"),
        ("generator", "0", "1"),
        ("pairs", "w", "b"),
        ("model", "w", "b"),
    ],
)
def test_a_name_is_a_path_in_the_tree(form, name_of_w, name_of_b, fused):
    w, b = param(1, 2, grad=(10, 20)), param(3, grad=(30,))
    opt = oc.Adam(FORMS[form](w, b), fused=fused)
    opt.step()
    assert_close(opt.state[name_of_w]["exp_avg"], [1, 2])
    assert_close(opt.state[name_of_b]["exp_avg"], [3])


def test_any_object_with_data_and_grad_is_a_parameter(fused):
    w = SimpleNamespace(data=floats(1, 2), grad=floats(1, 1))  # Unhashable, as some hosts' are.
    oc.SGD([w], lr=1.0, fused=fused).step()
    assert_close(w.data, [0, 1])


def test_gradients_passed_to_step_take_the_place_of_grad(fused):
    w = param(1, 2, grad=(100, 100))
    oc.SGD({"w": w}, lr=1.0, fused=fused).step({"w": floats(1, 1)})
    assert_close(w.data, [0, 1])


def test_data_is_read_again_at_each_step(fused):
    w = param(1, 2, grad=(1, 1))
    opt = oc.SGD([w], lr=1.0, fused=fused)
    opt.step()
    old, w.data = w.data, floats(10, 20)
    opt.step()
    assert_close(w.data, [9, 19])
    assert_close(old, [0, 1])


def test_plain_arrays_are_read_again_from_their_container(fused):
    params, grads = {"layer": [floats(1, 2)]}, {"layer": [floats(1, 1)]}
    opt = oc.SGD(params, lr=1.0, fused=fused)
    opt.step(grads)
    old, params["layer"][0] = params["layer"][0], floats(10, 20)
    opt.step(grads)
    assert_close(params["layer"][0], [9, 19])
    assert_close(old, [0, 1])


def test_data_rebound_to_another_shape_is_refused(fused):
    params = {"bias": param(1, grad=(1,)), "weight": param(1, 2, grad=(1, 1))}
    opt = oc.Adam(params, fused=fused)
    opt.step()
    weight, data = params["weight"], params["weight"].data
    with unchanged(opt, params):
        weight.data, weight.grad = floats(1, 2, 3), floats(1, 1, 1)
        with error_naming("weight", "(3,)", "(2,)"):
            opt.step()
        weight.data = data


@pytest.mark.parametrize("empty", [[], {}, iter([])], ids=["list", "dict", "used-up generator"])
def test_no_parameters_is_refused_with_the_likely_cause(empty, fused):
    with error_naming("generator"):
        oc.Adam(empty, fused=fused)


def test_one_bare_array_is_one_parameter(fused):
    w, grad = np.zeros((3, 2), np.float32), random(3, 2)
    opt = oc.Adam(w, lr=0.5, fused=fused)
    opt.step(grad)
    assert_close(w, -0.5 * np.sign(grad))
    assert opt.state[0]["exp_avg"].shape == (3, 2)


def test_one_bare_parameter_is_one_parameter(fused):
    w = oc.Param(np.zeros((3, 2), np.float32), grad=random(3, 2))
    oc.SGD(w, lr=1.0, fused=fused).step()
    assert_close(w.data, -w.grad)


def test_a_set_is_refused_because_it_has_no_order(fused):
    with error_naming("set", "order"):
        oc.Adam({param(1), param(2)}, fused=fused)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", "bool"])
@pytest.mark.parametrize("wrap", [np.asarray, oc.Param], ids=["array", "Param"])
def test_an_integer_or_boolean_parameter_is_refused(wrap, dtype, fused):
    with error_naming("counts", dtype, "float"):
        oc.Adam({"counts": wrap(np.ones(3, dtype)), "weight": wrap(floats(1))}, fused=fused)


def test_tied_weights_are_updated_once(fused):
    tied, other = param(1, 2, grad=(1, 1)), param(5, grad=(1,))
    oc.SGD([tied, other, tied], lr=1.0, fused=fused).step()
    assert_close(tied.data, [0, 1])
    assert_close(other.data, [4])


def test_tied_weights_count_once_in_the_norm(fused):
    tied = param(0, 0, grad=(3, 4))
    opt = oc.SGD({"embedding": tied, "head": tied}, lr=1.0, clip_norm=1.0, fused=fused)
    opt.step()
    assert opt.grad_norm == pytest.approx(5)
    assert_close(tied.data, [-0.6, -0.8])


@pytest.mark.parametrize(
    ("left", "right"),
    [(np.s_[:4], np.s_[3:7]), (np.s_[:], np.s_[::-1]), (np.s_[::2], np.s_[::4])],
    ids=["by one element", "reversed", "strided"],
)
def test_plain_arrays_that_overlap_are_refused(left, right, fused):
    buffer = random(8)
    with error_naming("left", "right"):
        oc.SGD({"left": buffer[left], "right": buffer[right]}, lr=1.0, fused=fused)


def test_plain_arrays_that_come_to_overlap_are_refused(fused):
    params = {"left": random(4), "right": random(4)}
    grads = {"left": random(4), "right": random(4)}
    opt = oc.Adam(params, fused=fused)
    opt.step(grads)
    right = params["right"]
    with unchanged(opt, params):
        params["right"] = params["left"][:]
        with error_naming("left", "right"):
            opt.step(grads)
        params["right"] = right


@pytest.mark.parametrize(
    ("left", "right"),
    [(np.s_[:4], np.s_[4:]), (np.s_[::2], np.s_[1::2])],
    ids=["adjacent", "interleaved"],
)
def test_disjoint_views_of_one_buffer_are_distinct_parameters(left, right, fused):
    buffer, grad = np.zeros(8, np.float32), random(8)
    oc.SGD([buffer[left], buffer[right]], lr=1.0, fused=fused).step([grad[left], grad[right]])
    assert_close(buffer, -grad)


@pytest.mark.parametrize(
    "make",
    [lambda: 1.5, lambda: np.float32(1.5), lambda: jnp.ones(3)],
    ids=["float", "NumPy scalar", "JAX array"],
)
def test_what_cannot_change_in_place_is_refused_with_the_way_out(make, fused):
    with error_naming("temperature", "Param"):
        oc.SGD({"temperature": make()}, lr=1.0, fused=fused)


def test_a_number_in_a_param_is_updated(fused):
    temperature = oc.Param(1.5, grad=0.5)
    oc.SGD([temperature], lr=1.0, fused=fused).step()
    assert_close(temperature.data, 1.0)


def test_a_read_only_plain_array_is_refused(fused):
    weight = floats(1, 2)
    weight.flags.writeable = False
    with error_naming("weight", "read-only"):
        oc.SGD({"weight": weight}, lr=1.0, fused=fused)


def test_a_plain_array_that_becomes_read_only_is_refused(fused):
    params = {"bias": floats(1), "weight": floats(1, 2)}
    grads = {"bias": floats(1), "weight": floats(1, 1)}
    opt = oc.Adam(params, fused=fused)
    opt.step(grads)
    with unchanged(opt, params):
        params["weight"].flags.writeable = False
        with error_naming("weight", "read-only"):
            opt.step(grads)
        params["weight"].flags.writeable = True
