"""On sparse gradients, the classes give the numbers and the state of `torch.optim`."""

import pickle

import numpy as np
import pytest
import torch

import optimcore as oc

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

INDICES = [[5, 1, 5, 0, 5], [], [2], [6, 3, 3, 1], [1, 2, 6, 0, 4, 5, 3]]
CALLS = [
    ("SparseAdam", {}),
    ("SparseAdam", {"lr": 0.1, "betas": (0.7, 0.8), "eps": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.3, "initial_accumulator_value": 0.5, "eps": 0.1}),
]


def table():
    return np.random.default_rng(0).normal(size=(7, 3))


def gradients():
    rng = np.random.default_rng(1)
    return [oc.Rows(np.array(x, np.int64), rng.normal(size=(len(x), 3))) for x in INDICES]


def step_theirs(optimizer, rows):
    (param,) = optimizer.param_groups[0]["params"]
    indices, values = torch.tensor(rows.indices)[None], torch.tensor(rows.values)
    param.grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=True)
    optimizer.step()


def assert_close(found, expected):
    np.testing.assert_allclose(found, torch.as_tensor(expected).to_dense(), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("name", "keywords"), CALLS, ids=str)
def test_numbers_and_state(name, keywords, fused):
    w, expected = table(), torch.tensor(table())
    ours = getattr(oc, name)([w], **keywords, fused=fused)
    theirs = getattr(torch.optim, name)([expected], **keywords)
    for rows in gradients():
        ours.step([rows])
        step_theirs(theirs, rows)
        assert_close(w, expected)
        assert set(ours.state[0]) == set(theirs.state[expected])
        for key, value in theirs.state[expected].items():
            assert_close(ours.state[0][key], value)
    if fused:
        assert bool(ours.step_info().library_calls) == ("momentum" in keywords)


@pytest.mark.parametrize("fused", [False, True])
def test_sparse_adam_takes_a_dense_gradient_as_all_rows(fused):
    w, expected = table(), torch.tensor(table())
    ours = oc.SparseAdam([w], eps=0.1, fused=fused)
    theirs = torch.optim.SparseAdam([expected], eps=0.1)
    for rows in gradients():
        ours.step([rows])
        step_theirs(theirs, rows)
        ours.step([table()])
        step_theirs(theirs, oc.Rows(np.arange(7), table()))
    assert_close(w, expected)


def test_sparse_adam_resumes_from_a_state_dict_and_from_a_pickle():
    expected = torch.tensor(table())
    theirs = torch.optim.SparseAdam([expected], lr=0.1, eps=0.1)
    first, _, second, third, _ = gradients()
    earlier = oc.SparseAdam([w := table()], lr=0.1, eps=0.1)
    earlier.step([first])
    ours = oc.SparseAdam([w])
    ours.load_state_dict(earlier.state_dict())
    ours.step([second])
    w, ours = pickle.loads(pickle.dumps((w, ours)))
    ours.step([third])
    for rows in (first, second, third):
        step_theirs(theirs, rows)
    assert ours.lazy
    assert_close(w, expected)


def test_sparse_adam_is_always_lazy():
    for params, options in [
        ([table()], {"lazy": False}),
        ([{"params": [table()], "lazy": True}], {"lazy": False}),
        ([{"params": [table()], "lazy": False}], {}),
        ({"w": table()}, {"overrides": {"w": {"lazy": False}}}),
    ]:
        with pytest.raises(ValueError, match="SparseAdam is always lazy"):
            oc.SparseAdam(params, **options)
    optimizer = oc.SparseAdam([{"params": [w := table()]}], lazy=True)
    with pytest.raises(ValueError, match="always lazy"):
        optimizer.lazy = False
    with pytest.raises(ValueError, match="always lazy"):
        optimizer.add_param_group({"params": [table()], "lazy": False})
    with pytest.raises(ValueError, match="always lazy"):
        optimizer.param_groups[0]["lazy"] = False
    optimizer.step([[oc.Rows([1], np.ones((1, 3)))]])
    before = w.copy()
    optimizer.step([[oc.Rows([2], np.ones((1, 3)))]])
    assert np.flatnonzero((w != before).any(1)).tolist() == [2]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("name", "keywords"), [CALLS[1], CALLS[3], CALLS[6]], ids=str)
def test_an_embedding_trains_as_it_does_in_pytorch(name, keywords, set_to_none):
    def trained(library):
        weight = torch.tensor(table())
        model = torch.nn.Embedding.from_pretrained(weight, False, padding_idx=0, sparse=True)
        optimizer = getattr(library, name)(model.parameters(), **keywords)
        for indices in INDICES:
            optimizer.zero_grad(set_to_none=set_to_none)
            for _ in range(2):
                model(torch.tensor(indices, dtype=torch.int64)).sin().sum().backward()
            assert model.weight.grad.is_sparse
            optimizer.step()
        return model.weight.detach()

    assert_close(trained(oc), trained(torch.optim))
