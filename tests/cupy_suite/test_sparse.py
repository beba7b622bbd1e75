"""Sparse gradients on the device."""

import numpy as np
import pytest

import optimcore as oc
from tests.cupy_suite.device import cp
from tests.sparse import twins as shared
from tests.sparse.twins import SHAPE, TURNS, Twins, adam, draw, on_host, rows, table


def upload(array):
    return cp.asarray(array.copy())


@pytest.mark.parametrize(("lazy", "fused"), [(True, True), (False, True), (True, False)])
def test_sparse_dense_and_missing_gradients_take_turns(lazy, fused):
    start = {name: draw(0, SHAPE) for name in TURNS[0]}
    twins = Twins(adam, start, list(start) * lazy, upload, lazy=lazy, fused=fused, clip_norm=1.0)
    for grads in TURNS:
        twins.step(grads)


@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [
        ((9,), "float32", "C"),
        ((5, 2, 3), "float32", "F"),
        ((4, 0), "float32", "C"),
        ((700, 300), "float32", "C"),
        (SHAPE, "float16", "C"),
        (SHAPE, "complex64", "C"),
    ],
)
def test_any_number_of_rows_with_one_trace(shape, dtype, order):
    def convert(array):
        return upload(array.T).T if order == "F" else upload(array)

    twins = Twins(adam, table(shape, dtype), ["table"], convert, lazy=True, fused=True)
    for indices in ([1, 2], [], [3], [[3, 0], [0, 0]], np.arange(shape[0])):
        twins.step({"table": rows(indices, shape, dtype)})
    info = twins.sparse.step_info()
    assert (info.traces, info.slow_steps) == (1, 1)


@pytest.mark.parametrize("name", ["skipping", "array rate"])
def test_options(name):
    options = shared.OPTIONS[name] | {"clip_norm": 0.5}
    assert shared.run_with_options(options, True, True, upload).step_info().library_calls == {}


def test_host_indices_and_values_that_are_a_view_of_the_table():
    twins = Twins(adam, table(), ["table"], upload, lazy=True, fused=True)
    for indices in ([1, 2, 3], np.array([1, 2, 3], np.uint8), upload(np.array([1, 2, 3], "i4"))):
        view = twins.params["table"].data[:3]
        gradient = oc.Rows(np.array([1, 2, 3]), view.get())
        twins.step({"table": gradient}, sent={"table": oc.Rows(indices, view)})


def test_a_bad_gradient_changes_nothing():
    params = oc.tree.map(upload, table())
    optimizer = adam(params, lazy=True, fused=True)
    for gradient, kind, message in shared.bad_gradients(upload):
        optimizer.step({"table": oc.Rows([1], upload(draw(0, (1, 4))))})
        before = on_host((params, optimizer.state_dict()))
        with pytest.raises(kind, match=message):
            optimizer.step({"table": gradient})
        np.testing.assert_equal(on_host((params, optimizer.state_dict())), before)
