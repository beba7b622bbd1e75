"""Every rule gives NumPy's numbers on the arrays of other libraries, and under `jax.jit`."""

import functools
import sys

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import optimcore as oc
from tests.processes import CHECKOUT, output_of
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, SCHEDULES, one_of_each

CONVERTERS = {
    "numpy": np.array,
    # This device refuses to mix with arrays that were made without regard to it.
    "strict": lambda x: array_api_strict.asarray(x, device=array_api_strict.Device("device1")),
    "torch": torch.tensor,
    "jax": jnp.asarray,
}


@pytest.fixture(params=CONVERTERS)
def convert(request):
    return CONVERTERS[request.param]


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


def to_numpy(tree):
    def converted(leaf):
        if type(leaf).__module__.startswith("array_api_strict"):
            leaf = leaf.to_device(array_api_strict.Device("CPU_DEVICE"))
        return leaf.numpy() if isinstance(leaf, torch.Tensor) else np.asarray(leaf)

    return oc.tree.map(converted, tree)


# Every library is compared with the same runs on NumPy.
functional_on_numpy = functools.cache(problem.run_case)


@functools.cache
def optimizer_on_numpy(case, dtype, missing=False):
    return problem.run_optimizer(case, dtype, missing=missing, fused=False)[0]


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, "float32") for case in FUNCTIONS]
    + [(case, "float64") for case in one_of_each(FUNCTIONS)],
    ids=str,
    indirect=["dtype"],
)
def test_functional(case, convert, dtype):
    params, state = problem.run_case(case, dtype, convert)
    problem.assert_close(to_numpy((params, state)), functional_on_numpy(case, dtype), dtype)

    tx = case.call.make(oc)
    updates, _ = tx.update(params, state, params, **case.keywords(params, params, 0))
    assert problem.layout(updates) == problem.layout(params)
    assert problem.layout(state) == problem.layout(tx.init(params))


@pytest.mark.parametrize("case", one_of_each(FUNCTIONS + CLASSES), ids=str)
def test_through_optimizer(case, convert):
    params, _ = problem.run_optimizer(case, "float32", convert, missing=True, fused=False)
    expected = optimizer_on_numpy(case, "float32", missing=True)
    problem.assert_close(to_numpy(params), expected, "float32")
    assert problem.layout(params) == problem.layout(oc.tree.map(convert, expected))


@pytest.mark.parametrize("case", FUNCTIONS, ids=str)
def test_optimizer_equals_functional(case):
    params, _ = problem.run_optimizer(case, "float64", fused=False)
    expected, _ = functional_on_numpy(case, "float64")
    problem.assert_close(params, expected, "float64")


@pytest.mark.parametrize(
    "case", one_of_each(case for case in FUNCTIONS + CLASSES if case.complex), ids=str
)
def test_complex(case, convert):
    with jax.enable_x64(True):
        params, _ = problem.run_optimizer(case, "complex128", convert, fused=False)
    expected = optimizer_on_numpy(case, "complex128")
    problem.assert_close(to_numpy(params), expected, "complex128")


@pytest.mark.parametrize("case", one_of_each(FUNCTIONS), ids=str)
def test_jit(case):
    result = problem.run_case(case, "float32", jnp.asarray, wrap=jax.jit)
    problem.assert_close(result, functional_on_numpy(case, "float32"), "float32")


@pytest.mark.parametrize("case", SCHEDULES, ids=str)
def test_schedule_under_jit_and_on_many_counts(case):
    schedule = case.call.make(oc)
    expected = [schedule(count) for count in range(case.steps)]
    jitted = jax.jit(schedule)
    problem.assert_close([jitted(count) for count in range(case.steps)], expected, "float32")
    at_once = np.broadcast_to(schedule(np.arange(case.steps)), case.steps)
    problem.assert_close(list(at_once), expected, "float64")


def test_float32_stays_float32_under_jit_with_64_bit_scalars():
    tx = oc.chain(oc.clip_by_global_norm(1.0), oc.lamb(lambda count: jnp.float64(0.1)))
    with jax.enable_x64(True):
        params = oc.tree.map(jnp.asarray, problem.parameters("float32"))
        updates, _ = jax.jit(tx.update)(params, jax.jit(tx.init)(params), params)
    assert problem.layout(updates) == problem.layout(params)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    "spell",
    [str, np.dtype, lambda n: np.dtype(n).type, lambda n: getattr(jnp, n), vars(torch).get],
    ids=["name", "dtype", "scalar type", "jax", "torch"],
)
def test_dtype_argument_in_any_spelling(name, spell, convert):
    tx = oc.scale_by_adam(mu_dtype=spell(name))
    params = oc.tree.map(convert, problem.parameters("float32"))
    # array-api-strict has nothing narrower than float32.
    if type(params["gain"]).__module__.startswith("array_api_strict") and name != "float32":
        with pytest.raises(TypeError, match=f"has no dtype {name}"):
            tx.init(params)
        return
    updates, state = tx.update(params, tx.init(params))
    assert str(state.mu["weight"].dtype).rpartition(".")[2] == name
    assert problem.layout(updates) == problem.layout(state.nu) == problem.layout(params)


@pytest.mark.parametrize(
    ("library", "spelling"),
    [("numpy", "'{}'"), ("torch", "torch.{}")],  # Other spellings of bfloat16 import ml_dtypes.
)
def test_dtype_argument_in_a_process_that_has_not_imported_ml_dtypes(library, spelling):
    names = ["bfloat16", "float16", "float32", "float64"]
    script = f"""
import sys, numpy, {library}, optimcore as oc
assert "ml_dtypes" not in sys.modules
x = numpy.ones(3, "float32")
for dtype in [{", ".join(map(spelling.format, names))}]:
    tx = oc.adam(1e-3, mu_dtype=dtype)
    print(tx.update(x, tx.init(x))[1][0].mu.dtype)
"""
    assert output_of(sys.executable, "-c", script, cwd=CHECKOUT).split() == names


@pytest.mark.parametrize("max_norm", [1.0, 1e-12])
@pytest.mark.parametrize("share_of_range", [1e-18, 0.25])
def test_huge_gradients_are_clipped_to_the_limit(convert, dtype, share_of_range, max_norm):
    huge = np.finfo(dtype).max * share_of_range
    grads = {"huge": convert(np.full(4, huge, dtype)), "small": convert(np.ones((), "float32"))}
    clipped, _ = oc.clip_by_global_norm(max_norm).update(grads, oc.EmptyState())
    np.testing.assert_allclose(to_numpy(clipped["huge"]), max_norm / 2, rtol=1e-6)
    np.testing.assert_allclose(to_numpy(oc.global_norm(grads)), 2 * huge, rtol=1e-6)
    assert problem.layout(clipped) == problem.layout(grads)


@pytest.mark.parametrize(
    "tx", [oc.clip(1.0), oc.clip_by_global_norm(1.0), oc.scale_by_lion(), oc.scale_by_stddev()]
)
def test_nan_is_not_hidden(tx, convert, dtype):
    grads = convert(np.array([np.nan, 2.0, 0.0, -1.0], dtype))
    assert np.isnan(to_numpy(tx.update(grads, tx.init(grads))[0])[0])


def test_a_tensor_that_requires_a_gradient_meets_a_number():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    oc.array_namespace(x).maximum(x, 0.0).sum().backward()
    assert x.grad.tolist() == [0, 1]
