"""Every rule fuses, and then gives the numbers of its eager run."""

import pytest

from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, one_of_each


@pytest.mark.parametrize("missing", [False, True], ids=["all", "missing"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", FUNCTIONS + CLASSES, ids=str)
def test_fused_equals_eager(case, dtype, missing):
    params, fused = problem.run_optimizer(case, dtype, missing=missing, fused=True)
    expected, eager = problem.run_optimizer(case, dtype, missing=missing, fused=False)
    problem.assert_close(params, expected, dtype)
    problem.assert_close(fused.state_dict()["state"], eager.state_dict()["state"], dtype)
    assert problem.layout(params) == problem.layout(expected)


@pytest.mark.parametrize(
    "case", one_of_each(case for case in FUNCTIONS + CLASSES if case.complex), ids=str
)
def test_complex_parameters_run_in_a_plan_too(case):
    params, _ = problem.run_optimizer(case, "complex128", missing=True, fused=True)
    expected, _ = problem.run_optimizer(case, "complex128", missing=True, fused=False)
    problem.assert_close(params, expected, "complex128")
