"""MLX's arrays work eagerly, and those of a library that we do not know are refused."""

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import pytest

import optimcore as oc
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, one_of_each

# GaLore's steps turn on the signs of singular vectors, which MLX chooses in another way.
RULES = one_of_each(case for case in FUNCTIONS if "galore" not in case.call.name)
MATRIX = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)


def to_numpy(tree):
    return oc.tree.map(np.asarray, tree)


@pytest.mark.parametrize("case", RULES, ids=str)
def test_rule_on_mlx(case):
    params, state = problem.run_case(case, "float32", mx.array)
    assert all(type(x) is mx.array for x in oc.tree.leaves(params))
    problem.assert_close(to_numpy((params, state)), problem.run_case(case, "float32"), "float32")


@pytest.mark.parametrize("case", one_of_each(CLASSES), ids=str)
def test_class_on_mlx(case):
    ours, expected = (
        problem.run_optimizer(case, "float32", convert, missing=True, fused=False)[0]
        for convert in (mx.array, np.array)
    )
    problem.assert_close(to_numpy(ours), expected, "float32")


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.abs(xp.linalg.svd(x, full_matrices=False)[0]),
        lambda xp, x: xp.abs(xp.linalg.svd(x.T, full_matrices=False)[2]),
        lambda xp, x: xp.linalg.matrix_power(x[:3], 3),
        lambda xp, x: xp.linalg.matrix_norm(x, ord=1, keepdims=True),
        lambda xp, x: xp.linalg.vector_norm(x, axis=(0, 1), ord=1),
        lambda xp, x: xp.linalg.vector_norm(x, axis=-1, keepdims=True),
        lambda xp, x: xp.linalg.vector_norm(x, ord=0),
        lambda xp, x: xp.linalg.vector_norm(x[0, 1]),
        lambda xp, x: oc.projections.projection_simplex(x),
        lambda xp, x: oc.losses.value_and_grad(oc.losses.sparsemax_loss)(x, x > 0),
    ],
)
def test_function_on_mlx(function):
    ours, expected = (function(oc.array_namespace(x), x) for x in (mx.array(MATRIX), MATRIX))
    problem.assert_close(to_numpy(ours), expected, "float32")


def test_an_mlx_model_trains_as_with_its_own_optimizer():
    def trained(make_step):
        mx.random.seed(0)
        model = mlx.nn.Sequential(mlx.nn.Linear(3, 2), mlx.nn.Linear(2, 1))
        step = make_step(model)
        gradient = mlx.nn.value_and_grad(model, lambda x: (model(x) ** 2).mean())
        for _ in range(3):
            step(gradient(mx.array(MATRIX))[1])
        return to_numpy(model.parameters())

    peer = mlx.optimizers.AdamW(0.1, bias_correction=True)
    expected = trained(lambda model: lambda grads: peer.update(model, grads))
    problem.assert_close(trained(lambda model: oc.AdamW(model, lr=0.1).step), expected, "float32")
    with pytest.raises(TypeError, match="pass the model itself"):
        oc.AdamW(mlx.nn.Linear(3, 2).trainable_parameters())


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_checkpoint_of_mlx_arrays(dtype, tmp_path):
    w, grads = oc.Param(mx.ones((4, 3), dtype)), [mx.array(MATRIX, dtype)]
    opt = oc.AdamW([w], lr=0.1, clip_norm=1.0, average_decay=0.9)
    opt.step(grads)
    oc.save(tmp_path / "run", opt)
    opt.step(grads)
    expected = w.data.tolist()
    oc.load(tmp_path / "run", opt)
    assert w.data.tolist() != expected
    opt.step(grads)
    assert w.data.tolist() == expected


class Tensor:
    """Like tinygrad's: it has a shape and arithmetic, and follows no standard."""

    shape, ndim, dtype = (2,), 1, "dtypes.float"

    def __mul__(self, other):
        return self

    __rmul__ = __add__ = __radd__ = __mul__


@pytest.mark.parametrize(
    "use",
    [
        oc.adam(0.1).init,
        oc.global_norm,
        oc.array_namespace,
        lambda x: oc.clip(1.0).update(x, ()),
        lambda x: oc.tree.cast(x, "float16"),
    ],
)
def test_an_unknown_array_is_refused(use):
    with pytest.raises(TypeError, match=r"not a tests\.Tensor; arrays must be of NumPy"):
        use({"w": Tensor()})
