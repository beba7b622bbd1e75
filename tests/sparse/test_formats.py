"""Other libraries' sparse gradients, and all that meets a gradient outside the step."""

import copy
import functools
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch

import optimcore as oc
from optimcore.compat import neunet
from optimcore.params.sparse_formats import is_sparse

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (invariant checks|... tensor support)")

ROWS, COLUMNS = np.array([4, 1, 4, 4, 1]), np.array([2, 0, 2, 3, 1])
VALUES = np.array([3.0, -2.0, 4.0, -0.5, 1.0])
ONE_HOT = np.eye(4)[COLUMNS] * VALUES[:, None]
DENSE = np.eye(6)[ROWS].T @ ONE_HOT


def of_scipy(kind, name):
    return kind((VALUES.copy(), (ROWS, COLUMNS)), shape=DENSE.shape).asformat(name)


def coo(indices, values, shape=DENSE.shape):
    return torch.sparse_coo_tensor(np.array(indices), values.copy(), shape, check_invariants=True)


FORMATS = {
    "rows": lambda: oc.Rows(ROWS, ONE_HOT.copy()),
    **{
        f"{kind.__name__} as {name}": functools.partial(of_scipy, kind, name)
        for kind in (scipy.sparse.coo_array, scipy.sparse.coo_matrix)
        for name in ("coo", "csr", "csc", "bsr", "dia", "dok", "lil")
    },
    "torch rows": lambda: coo([ROWS], ONE_HOT),
    "torch elements": lambda: coo([ROWS, COLUMNS], VALUES),
    "torch csr": lambda: torch.tensor(DENSE).to_sparse_csr(),
    "torch csc": lambda: torch.tensor(DENSE).to_sparse_csc(),
    "torch bsr": lambda: torch.tensor(DENSE).to_sparse_bsr((1, 2)),
}


@pytest.fixture(params=FORMATS)
def param(request):
    gradient = FORMATS[request.param]()
    xp = torch if torch.is_tensor(gradient) else np
    return oc.Param(xp.zeros(DENSE.shape, dtype=xp.float64), gradient)


def dense(gradient):
    if isinstance(gradient, oc.Rows):
        return np.eye(6)[gradient.indices].T @ gradient.values
    return gradient.to_dense().numpy() if torch.is_tensor(gradient) else gradient.toarray()


def test_a_step_reads_the_rows_and_leaves_the_gradient(param):
    optimizer = oc.SGD([param], lr=1.0)
    optimizer.step()
    optimizer.step([param.grad])
    np.testing.assert_array_equal(param.data, -2 * DENSE)
    np.testing.assert_array_equal(dense(param.grad), DENSE)


def test_only_rows_with_entries_are_listed(param):
    param.data += 1
    oc.SGD([param], lr=1.0, weight_decay=1.0, lazy=True).step()
    np.testing.assert_array_equal(param.data, np.where(DENSE.any(1)[:, None], -DENSE, 1))


@pytest.mark.parametrize("shape", [(6,), (6, 2, 2)])
def test_any_number_of_axes(shape):
    gradient = DENSE[:, 2] if shape == (6,) else DENSE.reshape(shape)
    forms = [torch.tensor(gradient).to_sparse(axes + 1) for axes in range(len(shape))]
    forms += [coo(np.zeros((0, 2), int), np.stack([gradient / 2] * 2), shape)]
    for form in [*forms, scipy.sparse.coo_array(gradient)]:
        w = torch.zeros(shape, dtype=torch.float64) if torch.is_tensor(form) else np.zeros(shape)
        oc.SGD([oc.Param(w, form)], lr=1.0).step()
        np.testing.assert_array_equal(w, -gradient)


@pytest.mark.parametrize("name", ["coo_array as csr", "coo_matrix as dok", "torch rows"])
@pytest.mark.parametrize("shape", [(7, 4), (6, 5), (24,), ()])
def test_another_shape_is_refused(name, shape):
    param = oc.Param((torch if "torch" in name else np).zeros(shape), FORMATS[name]())
    for call in (oc.SGD([param]).step, lambda: oc.clip_grad_norm_([param], 1.0)):
        with pytest.raises(ValueError, match=r"has shape \(6, 4\), but the parameter has shape"):
            call()
    assert not param.data.any()


@pytest.mark.parametrize("position", [[[6], [0]], [[1], [-1]], [[1], [4]]])
def test_an_entry_outside_a_tensor_is_refused(position):
    gradient = torch.sparse_coo_tensor(position, [1.0], (6, 4), check_invariants=False)
    with pytest.raises(IndexError, match="has an entry at"):
        oc.SGD([oc.Param(w := torch.zeros(6, 4), gradient)]).step()
    assert not w.any()


def test_a_matrix_of_integers_is_clipped_for_a_16_bit_table():
    param = oc.Param(np.zeros((2, 1), np.float16), scipy.sparse.csr_array([[0], [2]]))
    oc.clip_grad_value_([param], 0.5)
    oc.SGD([param], lr=1.0).step()
    assert param.data.tolist() == [[0], [-0.5]]


def test_a_framework_may_wrap_a_matrix():
    class Tensor:
        def __init__(self, data, grad=None):
            self.data, self.grad = data, grad

        def zero_grad(self):
            self.grad = None

    w = Tensor(np.zeros(DENSE.shape), Tensor(scipy.sparse.csr_array(DENSE)))
    optimizer = oc.SGD([w], lr=1.0)
    oc.clip_grad_value_([w], 1.5)
    optimizer.step()
    np.testing.assert_array_equal(w.data, -DENSE.clip(-1.5, 1.5))
    for gradient in (w.grad, FORMATS["rows"]()):
        w.grad = gradient
        optimizer.zero_grad()
        assert w.grad is None


@pytest.mark.parametrize("name", ["coo", "csr", "csc"])
def test_no_array_has_the_size_of_the_table(name):
    shape = (100_000, 4)
    matrix = scipy.sparse.coo_array((VALUES, (ROWS, COLUMNS)), shape=shape).asformat(name)
    param = oc.Param(np.zeros(shape), matrix)
    optimizer = oc.SparseAdam([param], fused=True)
    for _ in range(2):
        optimizer.step()
    tracemalloc.start()
    try:
        optimizer.step()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < shape[0]


@pytest.mark.parametrize("order", [2, 1, "inf"])
def test_clipping_by_norm_is_that_of_the_dense_form(param, order):
    bias = oc.Param(param.data[0] * 1, param.data[0] + 2)
    theirs = [torch.zeros(x.shape, dtype=torch.float64) for x in (DENSE, DENSE[0])]
    theirs[0].grad, theirs[1].grad = torch.tensor(DENSE), theirs[1] + 2
    given, norm = param.grad, oc.clip_grad_norm_([param, bias], 1.5, order)
    assert norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(theirs, 1.5, order)), 1e-12)
    np.testing.assert_allclose(dense(param.grad), theirs[0].grad, rtol=1e-12)
    np.testing.assert_allclose(bias.grad, theirs[1].grad, rtol=1e-12)
    np.testing.assert_array_equal(dense(given), DENSE)


def test_clipping_by_value_adds_repeats_first(param):
    oc.clip_grad_value_([param], 1.5)
    np.testing.assert_array_equal(dense(param.grad), DENSE.clip(-1.5, 1.5))


def test_clipping_with_a_bad_row_changes_nothing():
    bias, w = oc.Param(np.zeros(2), np.ones(2)), oc.Param(np.zeros((4, 4)), FORMATS["rows"]())
    with pytest.raises(IndexError, match="lists row 4"):
        oc.clip_grad_norm_([bias, w], 0.1)
    assert bias.grad.tolist() == [1, 1]


def test_clipping_scales_shared_values_once():
    values = np.ones((2, 2))
    a, b = oc.Param(np.zeros((2, 2)), values), oc.Param(np.zeros((6, 2)), oc.Rows([0, 3], values))
    oc.clip_grad_norm_([a, b], 0.5, "inf")
    np.testing.assert_allclose([a.grad, b.grad.values], 0.5, rtol=1e-5)


def test_a_zeroed_gradient_stays_sparse_and_lists_no_row(param):
    given, optimizer = param.grad, oc.SparseAdam([param])
    optimizer.step()
    before = copy.deepcopy(param.data)
    optimizer.zero_grad(set_to_none=False)
    assert is_sparse(param.grad) and type(param.grad) is type(given)
    assert oc.clip_grad_norm_([param], 1.0) == oc.clip_grad_norm_([param], 1.0, "inf") == 0
    oc.clip_grad_value_([param], 1.0)
    optimizer.step()
    np.testing.assert_array_equal(param.data, before)
    np.testing.assert_array_equal(dense(given), DENSE)


@pytest.mark.parametrize("name", neunet.__all__)
def test_neunet_gives_the_result_of_the_dense_form(name):
    def trained(form):
        param = oc.Param(np.ones(DENSE.shape), form(oc.Rows([0], np.ones((1, 4)))))
        optimizer = getattr(neunet, name)([param], fused=name in ("SGD", "Adagrad"))
        for _ in range(2):
            optimizer.step()
            assert not optimizer.step_info().library_calls
            optimizer.zero_grad(set_to_none=False)
            param.grad += form(FORMATS["rows"]())
        return param.data

    np.testing.assert_allclose(trained(lambda rows: rows), trained(dense), rtol=1e-14)


@pytest.mark.parametrize(
    "form",
    [lambda g: oc.Rows([4, 1, 4], g[[4, 1, 4]] * [[0.5], [1], [0.5]]), scipy.sparse.csr_array],
)
def test_line_searches_and_minimize_give_the_result_of_the_dense_form(form):
    def solved(form):
        def loss(w):
            error = (w - DENSE) * DENSE.any(1)[:, None]
            return np.cosh(error / 4).sum(), form(np.sinh(error / 4) / 4)

        w = np.ones(DENSE.shape)
        oc.LBFGS(w, max_iter=4, line_search_fn="strong_wolfe").step(loss)
        return w, oc.minimize(loss, np.ones(DENSE.shape), jac=True).x

    np.testing.assert_array_equal(solved(form), solved(np.asarray))


def test_rows_add_and_scale():
    rows = FORMATS["rows"]()
    square = oc.Rows(np.array([[0, 1], [1, 5]], np.uint64), np.ones((2, 2, 4), np.float32))
    total = sum([rows, square, oc.Rows([], np.zeros((0, 4)))])
    np.testing.assert_array_equal(dense(total), DENSE + np.c_[[1, 2, 0, 0, 0, 1]])
    for twice in (rows * 2, 2.0 * rows, np.float32(2) * rows, rows * np.array(2), rows / 0.5):
        np.testing.assert_array_equal(dense(twice), 2 * DENSE)
    np.testing.assert_array_equal(dense(pickle.loads(pickle.dumps(rows))), DENSE)
    with pytest.raises(ValueError, match=r"shape \(4,\) in numpy cannot be added"):
        rows + oc.Rows([0], np.ones((1, 3)))
    with pytest.raises(ValueError, match="whose shape starts with"):
        rows + oc.Rows([0, 1], np.ones((1, 4)))
    with pytest.raises(TypeError, match="must be integers"):
        rows + oc.Rows([0.5], np.ones((1, 4)))


def updated(tx, gradient):
    return oc.apply_updates(DENSE, tx.update(gradient, tx.init(DENSE), DENSE)[0])


@pytest.mark.parametrize(
    "use",
    [
        *(functools.partial(updated, rule(0.1)) for rule in (oc.sgd, oc.adam, oc.lars, oc.lion)),
        functools.partial(updated, oc.clip_by_global_norm(1.0)),
        functools.partial(updated, oc.zero_nans()),
        *(oc.tree.norm, oc.tree.sum, oc.tree.zeros_like, np.asarray, DENSE.copy().__iadd__),
        lambda rows: rows + 1,
        lambda rows: rows * ONE_HOT,
        lambda rows: ONE_HOT * rows,
    ],
)
def test_what_needs_an_array_names_the_optimizer(use):
    with pytest.raises((TypeError, AttributeError), match="an Optimizer's step takes"):
        use(FORMATS["rows"]())
