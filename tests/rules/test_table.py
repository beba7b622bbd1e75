"""The table of cases is complete, and needs no peer to be read."""

import inspect
import subprocess
import sys
from pathlib import Path

import optimcore as oc
from tests.rules.cases import CLASSES, FUNCTIONS, SCHEDULES

RULE_TYPES = (oc.GradientTransformation, oc.GradientTransformationExtraArgs, oc.Schedule)
NOT_RULES = {"Optimizer", "with_extra_args_support"}


def is_rule(value):
    if inspect.isfunction(value):
        return inspect.signature(value).return_annotation in RULE_TYPES
    return type(value) is type and issubclass(value, oc.Optimizer)


def test_every_public_rule_has_an_entry():
    rules = {name for name in oc.__all__ if is_rule(getattr(oc, name))} - NOT_RULES
    assert rules == {case.call.name for case in FUNCTIONS + CLASSES + SCHEDULES}


def test_table_imports_no_peer():
    script = "import sys, tests.rules.cases; print({'torch', 'jax', 'optax'} & set(sys.modules))"
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True
    )
    assert output.strip() == "set()"
