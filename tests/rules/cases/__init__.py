"""The table of cases. Each module here lists one family's in `CASES`, and is found by itself.

The table imports neither PyTorch nor JAX, so that a process without them can run it too.
"""

import importlib
import pkgutil

from tests.rules.case import Class, Function, Refusal, Schedule

_FAMILIES = [
    importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
]
CASES = [case for family in _FAMILIES for case in getattr(family, "CASES", [])]
TESTED_ELSEWHERE = {
    name: file
    for family in _FAMILIES
    for name, file in getattr(family, "TESTED_ELSEWHERE", {}).items()
}
"""What the table cannot drive, and the file that tests it."""
FUNCTIONS = [case for case in CASES if isinstance(case, Function)]
CLASSES = [case for case in CASES if isinstance(case, Class)]
SCHEDULES = [case for case in CASES if isinstance(case, Schedule)]
REFUSALS = [case for case in CASES if isinstance(case, Refusal)]


def one_of_each(cases):
    """The last entry of each rule, for tests that are slow and do not turn on its arguments."""
    by_rule = {str(case) if case.call.name == "chain" else case.call.name: case for case in cases}
    return list(by_rule.values())
