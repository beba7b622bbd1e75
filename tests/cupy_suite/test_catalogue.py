"""Every rule of the rules' table gives, fused on CuPy, the numbers of its eager run on NumPy."""

import pytest

import optimcore as oc
from tests.cupy_suite.device import IS_REAL, cp
from tests.engine.helpers import to_host
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, one_of_each

CASES = FUNCTIONS + CLASSES


def assert_equals_numpy(case, dtype, fused):
    params, optimizer = problem.run_optimizer(case, dtype, cp.asarray, missing=True, fused=fused)
    expected, reference = problem.run_optimizer(case, dtype, missing=True, fused=False)
    assert all(isinstance(param, cp.ndarray) for param in params.values())
    actual = oc.tree.map(to_host, (params, optimizer.state_dict()["state"]))
    problem.assert_close(actual, (expected, reference.state_dict()["state"]), dtype)


# The stand-in pays for g++ and NVRTC at each case, so it takes one of each rule.
@pytest.mark.parametrize("case", CASES if IS_REAL else one_of_each(CASES), ids=str)
def test_fused(case):
    assert_equals_numpy(case, "float64", fused=True)


@pytest.mark.parametrize("case", one_of_each(CLASSES), ids=str)
@pytest.mark.parametrize("fused", [True, False])
def test_float32(case, fused):
    assert_equals_numpy(case, "float32", fused)
