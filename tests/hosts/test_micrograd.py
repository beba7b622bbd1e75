"""micrograd: thousands of Python numbers, as one vector."""

import copy

import numpy as np
import pytest
from micrograd.engine import Value
from micrograd.nn import MLP

import optimcore as oc


def test_thousands_of_scalars_are_one_tensor_and_come_back_as_floats():
    model = MLP(2, [50, 50, 1])
    optimizer = oc.Adam(model.parameters(), fused=True)
    assert type(model.layers[0].neurons[0].b.data) is int
    model([1.0, -2.0]).backward()
    optimizer.step()
    assert "1 tensors, 2,751 elements" in repr(optimizer)
    assert {type(p.data) for p in model.parameters()} == {float}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("number", [int, float, np.float32, np.float64])
def test_any_kind_of_number(count, number):
    values = [Value(np.float64(1)), Value(1), Value(1.0)][:count]
    sum(value * number(4) for value in values).backward()
    optimizer = oc.SGD(values + values[:1], lr=0.25, fused=True)
    oc.clip_grad_value_(values, 2)
    optimizer.step()
    optimizer.zero_grad()
    assert [(type(v.data), v.data, v.grad) for v in values] == [(float, 0.5, 0)] * count


def test_groups_and_edits_between_steps():
    values = [Value(1.0) for _ in range(4)]
    groups = [{"params": values[:2]}, {"params": values[2:], "lr": 0.5}]
    optimizer = oc.SGD(groups, lr=0.25, fused=True)
    sum(values).backward()
    optimizer.step()
    values[0].data = 10
    optimizer.step()
    assert [value.data for value in values] == [9.75, 0.5, 0.0, 0.0]


def test_a_gradient_of_none_changes_nothing():
    values = [Value(1.0), Value(2.0)]
    optimizer = oc.SGD(values, lr=1.0)
    values[0].grad, values[1].grad = 1.0, None
    with pytest.raises(TypeError, match="must stay a number"):
        optimizer.step()
    assert [value.data for value in values] == [1.0, 2.0]


def test_a_vector_in_another_order_is_not_loaded(tmp_path):
    model = MLP(2, [2])
    oc.save(tmp_path / "run", oc.Adam(model))
    for other in model.parameters(), MLP(1, [3]):
        with pytest.raises(ValueError, match="does not fit"):
            oc.load(tmp_path / "run", oc.Adam(other))


def test_named_scalars_are_matched_by_name(tmp_path):
    oc.save(tmp_path / "run", oc.Adam({"a": Value(1.0), "b": Value(2.0)}))
    values = {"b": Value(0), "a": Value(0)}
    oc.load(tmp_path / "run", oc.Adam(values))
    assert (values["a"].data, values["b"].data) == (1.0, 2.0)


def test_a_copy_trains_its_own_values():
    values = [Value(1.0), Value(2.0)]
    copies, optimizer = copy.deepcopy((values, oc.SGD(values, lr=1.0, fused=True)))
    sum(copies).backward()
    optimizer.step()
    assert [value.data for value in values + copies] == [1.0, 2.0, 0.0, 1.0]
