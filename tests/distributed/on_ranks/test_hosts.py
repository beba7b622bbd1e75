"""Other frameworks' parameters, and other libraries' arrays, on several ranks."""

import array_api_strict
import numpy as np
import pytest
import torch
from micrograd.engine import Value

import optimcore as oc
from optimcore.compat import keras
from tests.distributed.on_ranks.world import (
    COMM,
    LAST,
    RANK,
    Pair,
    adam,
    assert_close,
    assert_same_on_all_ranks,
    mean_over_ranks,
    parameters,
)
from tests.hosts.dezero_run import dezero


@pytest.mark.parametrize("convert", [torch.asarray, array_api_strict.asarray])
def test_other_libraries_go_through_the_host(convert, folder):
    pair = Pair(adam, {}, update_every=2)
    params = oc.tree.map(convert, parameters())
    optimizer = adam(params, comm=COMM, update_every=2)
    for _ in range(4):
        grads = pair.gradients() | ({"bias": None} if RANK else {})
        optimizer.step(oc.tree.map(convert, grads))
        pair.alone.step(mean_over_ranks(grads))
        oc.save(folder / "run", optimizer)
    assert_close(params, pair.expected)
    with pytest.raises(ValueError, match="only NumPy's and CuPy's fuse"):
        adam(params, comm=COMM, shard=True)


def test_micrograds_numbers(spread):
    values = [Value(float(RANK + i)) for i in range(5)]
    optimizer = oc.SGD(values, lr=1.0, **spread)
    assert [value.data for value in values] == [0, 1, 2, 3, 4]
    (RANK * sum(values)).backward()
    optimizer.step()
    assert [value.data for value in values] == [i - LAST / 2 for i in range(5)]


def dezero_model():
    np.random.seed(RANK)
    model = dezero.models.MLP((3, 3, 3))
    return model, lambda: dezero.functions.sum(model(np.full((2, 3), 1.0 + RANK)))


def weights_of(model):
    return [layer.W.data for layer in model.layers]


def test_dezero_needs_its_model_and_a_forward_pass(spread):
    model, loss = dezero_model()
    with pytest.raises(ValueError, match="run one forward pass"):
        adam(model, **spread)
    loss().backward()
    with pytest.raises(ValueError, match="give the optimizer the model itself"):
        adam(model.params(), **spread)
    adam(model, **spread).step()
    assert_same_on_all_ranks(weights_of(model))


def test_keras_takes_dezeros_order_from_the_model():
    model, loss = dezero_model()
    loss()
    optimizer = keras.SGD(0.1, comm=COMM)
    with pytest.raises(ValueError, match="give the optimizer the model itself"):
        optimizer.minimize(loss, list(model.params()))
    optimizer.build(model)
    optimizer.minimize(loss, list(model.params())[:: -1 if RANK else 1])
    assert_same_on_all_ranks(weights_of(model))
