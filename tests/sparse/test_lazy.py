"""A sparse gradient gives its dense form's result. With `lazy`, the other rows rest."""

import functools

import array_api_strict
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optimcore as oc
from tests.sparse.twins import SHAPE, TURNS, Twins, adam, draw, rows, table

BOTH_WAYS = pytest.mark.parametrize("fused", [False, True], ids=["eager", "fused"])


def signed_momentum(learning_rate: float = 0.1):
    def update(grads, state, params=None):
        state = oc.tree.map(lambda g, m: 0.5 * m + g, grads, state)
        return oc.tree.map(lambda m: -learning_rate * m / (1 + abs(m)), state), state

    return oc.GradientTransformation(oc.tree.zeros_like, update)


def of_rule(rule):
    return lambda params, **options: oc.Optimizer(params, rule, **options)


ELEMENTWISE = {
    "AdamW": adam,
    "RMSprop": functools.partial(oc.RMSprop, momentum=0.9, centered=True),
    "lion": of_rule(oc.lion(0.1)),
    "noisy_sgd": of_rule(oc.noisy_sgd(0.1, key=0)),
    "own": of_rule(signed_momentum),
}


@BOTH_WAYS
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_any_number_of_rows_with_one_trace(name, lazy, fused):
    twins = Twins(ELEMENTWISE[name], table(), ["table"] * lazy, lazy=lazy, fused=fused)
    for step, indices in enumerate([[3, 1, 3], [0], [2, 4], [], range(6), [5] * 19]):
        twins.step({"table": rows(indices, seed=step)})
        if step == 1:
            early = twins.sparse.step_info()
    if fused:
        info = twins.sparse.step_info()
        assert (info.traces, info.slow_steps) == (1, early.slow_steps)
        assert info.library_calls == ({} if lazy else {"scattered": 1})


@BOTH_WAYS
@pytest.mark.parametrize("rule", [oc.lamb(0.1), oc.novograd(0.1)], ids=["lamb", "novograd"])
def test_a_rule_may_take_the_norm_of_the_table(rule, fused):
    twins = Twins(of_rule(rule), table(), ["table"], lazy=True, fused=fused)
    for indices in ([3, 1, 3], [0, 1]):
        twins.step({"table": rows(indices)})


def counting_visits():
    def init(params):
        return oc.tree.map(lambda p: np.zeros(len(p), p.dtype), params)

    def update(grads, state, params=None):
        return oc.tree.map(lambda g: -g, grads), oc.tree.map(lambda n: n + 1, state)

    return oc.GradientTransformation(init, update)


@pytest.mark.parametrize(
    "rule",
    [oc.noisy_sgd(0.1, key=0), oc.rprop(0.1), counting_visits()],
    ids=["noise", "rprop", "state of another shape"],
)
def test_tables_of_one_shape_each_keep_to_their_own_rows(rule):
    start = {name: draw(0, SHAPE) for name in ("a", "b", "dense")}
    twins = Twins(of_rule(rule), start, ["a", "b"], lazy=True, fused=True)
    for a, b in [([5, 1], [2]), ([0], [4, 5, 3])]:
        twins.step({"a": rows(a), "b": rows(b), "dense": draw(1, SHAPE)})
    assert twins.sparse.step_info().library_calls == {}


@pytest.mark.parametrize("kind", [oc.SGD, oc.Adagrad])
def test_a_class_is_lazy_unasked_only_while_that_changes_nothing(kind):
    twins = Twins(functools.partial(kind, lr=0.1), table(), fused=True)
    for decay, calls in [(0.0, {}), (0.5, {"scattered": 1}), (0.0, {})]:
        for optimizer in (twins.sparse, twins.dense):
            optimizer.param_groups[0]["weight_decay"] = decay
        twins.step({"table": rows([4, 1])})
        assert twins.sparse.step_info().library_calls == calls


def laid_out(layout, array):
    if layout == "spaced":
        return np.stack([array, array], axis=-1)[..., 0]
    return np.flip(np.flip(array).copy()) if layout == "reversed" else np.array(array, order=layout)


@BOTH_WAYS
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    shape=st.sampled_from([(9,), (1,), (1, 5), (7, 1), (5, 2, 3), (40, 67), (0, 3), (4, 0)]),
    dtype=st.sampled_from(["float32", "float64", "float16", ml_dtypes.bfloat16, "complex64"]),
    layout=st.sampled_from(["C", "F", "spaced", "reversed"]),
    index_dtype=st.sampled_from(["int64", "int8", "uint8", "uint64", ">i4"]),
    index_shapes=st.lists(
        st.sampled_from([(), (0,), (3,), (2, 3), (2, 0), (50,)]), min_size=2, max_size=3
    ),
    lazy=st.sampled_from([True, True, False]),
)
def test_shapes_strides_and_dtypes(shape, dtype, layout, index_dtype, index_shapes, lazy, fused):
    def convert(array):
        return laid_out(layout, array)

    start = table(shape, dtype)
    twins = Twins(adam, start, ["table"] * lazy, convert, lazy=lazy, fused=fused, clip_norm=2.0)
    for step, index_shape in enumerate(index_shapes):
        rng = np.random.default_rng(step)
        indices = rng.integers(shape[0], size=index_shape) if shape[0] else np.zeros(0)
        twins.step({"table": rows(indices.astype(index_dtype), shape, dtype, step)})


@BOTH_WAYS
@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_dense_and_missing_gradients_take_turns(lazy, fused):
    start = {name: draw(0, SHAPE) for name in TURNS[0]}
    twins = Twins(adam, start, list(start) * lazy, lazy=lazy, fused=fused, clip_norm=1.0)
    for grads in TURNS:
        twins.step(grads)
    before = twins.sparse.step_info()
    for grads in TURNS[-4:]:
        twins.step(grads)
    assert twins.sparse.step_info().traces == before.traces


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("convert", [torch.tensor, jnp.array, array_api_strict.asarray])
def test_other_libraries(convert, lazy):
    twins = Twins(adam, table(), ["table"] * lazy, lambda x: convert(x.copy()), lazy=lazy)
    for indices in ([3, 1, 3], [], [[0, 2], [2, 5]]):
        twins.step({"table": rows(indices)})
    gradient = rows([4, 0])
    twins.step({"table": gradient}, sent={"table": oc.Rows([4, 0], convert(gradient.values))})


def test_the_thread_count_changes_no_bit():
    def trained(threads):
        oc.set_num_threads(threads)
        weights = draw(0, (4000, 130))
        optimizer = adam(weights, lazy=True, clip_norm=1.0, fused=True)
        for step in range(2):
            indices = np.random.default_rng(step).integers(4000, size=3000)
            optimizer.step(rows(indices, weights.shape))
        return weights.tobytes(), optimizer.grad_norm

    usual = oc.get_num_threads()
    try:
        assert trained(1) == trained(3)
    finally:
        oc.set_num_threads(usual)


@BOTH_WAYS
def test_the_values_may_be_a_view_of_the_table(fused):
    twins, indices = Twins(adam, table(), ["table"], lazy=True, fused=fused), np.array([1, 2, 3])
    for _ in range(3):
        view = twins.params["table"].data[:3]
        twins.step({"table": oc.Rows(indices, view.copy())}, sent={"table": oc.Rows(indices, view)})


def test_the_gradient_is_left_as_it_was():
    gradient = rows([3, 1, 3, 3])
    adam(draw(0, SHAPE), lazy=True).step(gradient)
    np.testing.assert_equal(vars(gradient), vars(rows([3, 1, 3, 3])))


def test_a_table_may_change_its_dtype_and_its_library():
    param = oc.Param(np.zeros(SHAPE, np.float32))
    optimizer = oc.SGD([param], lr=1.0)
    for convert in (np.array, np.array, np.float64, torch.tensor):
        param.data = convert(param.data)
        param.grad = oc.Rows([2], convert(np.ones((1, 4), np.float32)))
        optimizer.step()
    assert param.data[:, 0].tolist() == [0, 0, -4, 0, 0, 0]
