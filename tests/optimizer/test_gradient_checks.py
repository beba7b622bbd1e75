"""Gradients that are refused, before anything is written, and those that are converted."""

import numpy as np
import pytest

import optimcore as oc
from tests.optimizer.helpers import assert_close, floats, random, refused


def model():
    """The faulty gradient goes to the last parameter, so that a half-made step would show."""
    return {"encoder": {"b": random(3), "w": random(2, 3)}, "head": {"b": random(3)}}


@pytest.fixture(params=[0, 2], ids=["first step", "later step"])
def trained(request, fused):
    """A fused first step traces, and a later one takes a shorter way; both must check."""
    params = model()
    opt = oc.Adam(params, fused=fused)
    for _ in range(request.param):
        opt.step(model())
    return opt, params


@pytest.mark.parametrize("shape", [(3, 1), (1, 3), (1,), (), (4,), (0,)], ids=str)
def test_a_wrong_shape_is_refused(shape, trained):
    opt, params = trained
    grads = model()
    grads["head"]["b"] = random(*shape)
    with refused(opt, params, "head.b", str(shape), "(3,)"):
        opt.step(grads)


@pytest.mark.parametrize("shape", [(3,), (3, 2), (6,)], ids=str)
def test_a_shape_that_broadcasts_or_has_the_same_size_is_refused(shape, trained):
    opt, params = trained
    grads = model()
    grads["encoder"]["w"] = random(*shape)
    with refused(opt, params, "encoder.w", str(shape), "(2, 3)"):
        opt.step(grads)


def test_a_wrong_shape_in_grad_is_refused(fused):
    params = oc.tree.map(lambda array: oc.Param(array, grad=array.copy()), model())
    opt = oc.Adam(params, fused=fused)
    opt.step()
    params["head"]["b"].grad = random(3, 1)
    with refused(opt, params, "head.b", "(3, 1)", "(3,)"):
        opt.step()


@pytest.mark.parametrize(
    ("head", "facts"),
    [
        ({}, ("head", "b")),
        ({"b": random(3), "surplus": random(3)}, ("surplus",)),
        ({"offset": random(3)}, ("offset",)),
        ([random(3)], ("head",)),
        (random(3), ("head",)),
        ({"b": {"deeper": random(3)}}, ("head.b",)),
    ],
    ids=[
        "missing key",
        "extra key",
        "other key",
        "list for dict",
        "leaf for dict",
        "dict for leaf",
    ],
)
def test_a_tree_of_another_structure_is_refused(head, facts, trained):
    opt, params = trained
    with refused(opt, params, *facts):
        opt.step(model() | {"head": head})


@pytest.mark.parametrize("count", [1, 3])
def test_a_list_of_another_length_is_refused(count, fused):
    params = [random(4), random(4)]
    opt = oc.Adam(params, fused=fused)
    opt.step([random(4), random(4)])
    with refused(opt, params, str(count), "2"):
        opt.step([random(4)] * count)


@pytest.mark.parametrize(
    ("gradient", "found"),
    [(np.ones(3, np.complex64), "complex"), ("abc", "str"), (np.ones(3, object), "object")],
    ids=["complex", "string", "objects"],
)
def test_a_gradient_that_is_not_real_numbers_is_refused(gradient, found, trained):
    opt, params = trained
    with refused(opt, params, "head.b", found):
        opt.step(model() | {"head": {"b": gradient}})


def test_plain_arrays_need_their_gradients_passed(trained):
    opt, params = trained
    with refused(opt, params, "grads"):
        opt.step()


def test_a_run_goes_on_after_an_error_as_if_it_had_not_happened(fused):
    params, expected = model(), model()
    opt, undisturbed = oc.Adam(params, fused=fused), oc.Adam(expected, fused=fused)
    for _ in range(2):
        with refused(opt, params, "head.b"):
            opt.step(model() | {"head": {"b": random(4)}})
        opt.step(model())
        undisturbed.step(model())
    np.testing.assert_equal(params, expected)


@pytest.mark.parametrize(("outer", "inner"), [(list, tuple), (tuple, list)])
def test_a_list_and_a_tuple_are_the_same_structure(outer, inner, fused):
    a, b = floats(0), floats(0)
    opt = oc.SGD(outer([a, inner([b])]), lr=1.0, fused=fused)
    for _ in range(2):
        opt.step(inner([floats(1), outer([floats(2)])]))
    assert_close([a, b], [[-2], [-4]])


def test_dict_keys_may_come_in_any_order(fused):
    a, b = floats(0), floats(0)
    opt = oc.SGD({"b": b, "a": a}, lr=1.0, fused=fused)
    opt.step({"b": floats(2), "a": floats(1)})
    opt.step({"a": floats(1), "b": floats(2)})
    assert_close([a, b], [[-2], [-4]])


@pytest.mark.parametrize("gradient_dtype", ["float64", "float32", "float16", "int64", "int8"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_another_real_dtype_is_converted(dtype, gradient_dtype, fused):
    # 100 squared does not fit an int8, so converting after the arithmetic would show.
    values = np.array([100, -2, 3])
    w, expected = oc.Param(np.ones(3, dtype)), np.ones(3, dtype)
    opt, reference = oc.Adam([w], lr=0.1, fused=fused), oc.Adam([expected], lr=0.1, fused=False)
    for step_dtype in (gradient_dtype, dtype, gradient_dtype):
        w.grad = values.astype(step_dtype)
        opt.step()
        reference.step([values.astype(dtype)])
    assert_close(w.data, expected)
    assert w.data.dtype == opt.state[0]["exp_avg_sq"].dtype == dtype


@pytest.mark.parametrize("gradient", [2.0, 2, np.float64(2), np.float32(2)], ids=repr)
def test_a_number_is_a_gradient_for_a_0_d_parameter(gradient, fused):
    w = oc.Param(np.array(1, np.float32), grad=gradient)
    opt = oc.SGD([w], lr=0.25, fused=fused)
    opt.step()
    opt.step([gradient])
    assert isinstance(w.data, np.ndarray)
    np.testing.assert_array_equal(w.data, np.array(0, np.float32), strict=True)
