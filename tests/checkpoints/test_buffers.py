"""What a model keeps beside its parameters comes back too."""

import copy
import pickle

import numpy as np
import pytest
import torch

import optimcore as oc


def network(seed, batches=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    model.append(torch.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    for _ in range(batches):
        model(100 * torch.randn(8, 3))
    return model


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def with_added_group(model):
    optimizer = oc.Adam(model[0])
    optimizer.add_param_group({"params": model[1]})
    optimizer.add_param_group({"params": model[2].bias})
    return optimizer


FORMS = {
    "model": oc.Adam,
    "tree": lambda model: oc.Adam({"net": model}),
    "groups": lambda model: oc.Adam({"params": x} for x in (model[0], model[1], model[2].bias)),
    "added group": with_added_group,
    "given model": lambda model: oc.Adam(model.parameters(), buffers=model),
    "given pairs": lambda model: oc.Adam(model.parameters(), buffers=model.named_buffers()),
}


@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("form", FORMS)
def test_batch_norm_statistics_come_back(form, clone, path):
    trained, fresh = network(0, batches=5), network(1)
    oc.save(path, FORMS[form](trained))
    fresh, optimizer = clone((fresh, FORMS[form](fresh)))
    oc.load(path, optimizer)
    assert_same(fresh, trained)
    assert b"buffers/2.weight" not in path.read_bytes()


def test_a_refused_load_leaves_the_statistics(path):
    oc.save(path, oc.Adam(network(0, batches=5)))
    model = network(1)
    with pytest.raises(ValueError, match="rule Adam"):
        oc.load(path, oc.SGD(model, 0.1))
    assert_same(model, network(1))


def test_a_tree_is_restored_in_place(path):
    mean, count = np.zeros((2, 3)).T, oc.Param(np.broadcast_to(0, (2,)))
    saved = {"mean": np.arange(6.0).reshape(3, 2), "more": [np.array([4, 5])]}
    oc.save(path, oc.Adam(np.ones(2), buffers=saved))
    oc.load(path, oc.Adam(np.ones(2), buffers={"mean": mean, "more": [count]}))
    np.testing.assert_equal({"mean": mean, "more": [count.data]}, saved)


def test_a_file_without_buffers_loads(path):
    oc.save(path, oc.Adam(np.ones(2)))
    weights, mean = np.zeros(2), np.full(2, 3.0)
    oc.load(path, oc.Adam(weights, buffers=[mean]))
    assert (weights[0], mean[0]) == (1, 3)


@pytest.mark.parametrize(
    ("buffers", "message"),
    [
        (None, "'mean' is extra"),
        ({"mean": np.zeros(3)}, r"'mean' has shape \(2,\).*shape \(3,\)"),
        ({"mean": np.zeros(2), "more": np.zeros(2)}, "'more' is missing"),
    ],
)
def test_other_buffers_are_refused(buffers, message, path):
    oc.save(path, oc.Adam(np.ones(2), buffers={"mean": np.ones(2)}))
    with pytest.raises(ValueError, match=message):
        oc.load(path, oc.Adam(weights := np.zeros(2), buffers=buffers))
    assert not any(x.any() for x in oc.tree.leaves([weights, buffers]))


@pytest.mark.parametrize("buffer", [1.0, np.broadcast_to(1.0, (2,))])
def test_a_buffer_that_cannot_change_is_refused(buffer):
    with pytest.raises(TypeError, match=r"buffer 'mean' .* cannot be restored in place"):
        oc.Adam(np.ones(2), buffers={"mean": buffer})
