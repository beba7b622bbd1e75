"""Every rule fuses, and then gives the numbers of its eager run, at a known cost.

After a change that is meant to alter a cost, `python -m tests.rules.test_fused` records them anew.
"""

import json
from pathlib import Path

import pytest

from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, one_of_each

COSTS_FILE = Path(__file__).with_name("costs.json")
COSTS = json.loads(COSTS_FILE.read_text(encoding="utf-8"))


def cost_of(optimizer):
    """Return the passes, their bytes an element and the library calls of the last step."""
    info = optimizer.step_info()
    return [info.passes, round(info.bytes_per_element), sum(info.library_calls.values())]


@pytest.mark.parametrize(
    ("dtype", "missing"),
    [("float32", False), ("float64", True)],
    ids=["float32", "float64-missing"],
)
@pytest.mark.parametrize("case", FUNCTIONS + CLASSES, ids=str)
def test_fused_equals_eager(case, dtype, missing):
    # By default a rule must also pass the sandbox, or its warning fails the test.
    params, fused = problem.run_optimizer(case, dtype, missing=missing, fused=missing or None)
    expected, eager = problem.run_optimizer(case, dtype, missing=missing, fused=False)
    problem.assert_close(params, expected, dtype)
    problem.assert_close(fused.state_dict()["state"], eager.state_dict()["state"], dtype)
    assert problem.layout(params) == problem.layout(expected)
    if dtype == "float32":
        assert cost_of(fused) == COSTS[str(case)]


@pytest.mark.parametrize(
    "case", one_of_each(case for case in FUNCTIONS + CLASSES if case.complex), ids=str
)
def test_complex_parameters_run_in_a_plan_too(case):
    params, _ = problem.run_optimizer(case, "complex128", missing=True, fused=True)
    expected, _ = problem.run_optimizer(case, "complex128", missing=True, fused=False)
    problem.assert_close(params, expected, "complex128")


if __name__ == "__main__":
    costs = {
        str(case): cost_of(problem.run_optimizer(case, "float32", fused=True)[1])
        for case in FUNCTIONS + CLASSES
    }
    lines = ",\n".join(f"{json.dumps(name)}: {cost}" for name, cost in sorted(costs.items()))
    COSTS_FILE.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
