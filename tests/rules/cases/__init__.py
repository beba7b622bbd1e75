"""The table of cases. Each module here lists one family's in `CASES`, and is found by itself.

The table imports neither PyTorch nor JAX, so that a process without them can run it too.
"""

import importlib
import pkgutil

from tests.rules.case import Class, Function, Refusal, Schedule

CASES = [
    case
    for module in pkgutil.iter_modules(__path__)
    for case in importlib.import_module(f"{__name__}.{module.name}").CASES
]
FUNCTIONS = [case for case in CASES if isinstance(case, Function)]
CLASSES = [case for case in CASES if isinstance(case, Class)]
SCHEDULES = [case for case in CASES if isinstance(case, Schedule)]
REFUSALS = [case for case in CASES if isinstance(case, Refusal)]
