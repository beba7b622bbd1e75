"""The table of cases is complete, and needs no peer to be read."""

import ast
import inspect
import operator
import subprocess
import sys
from pathlib import Path

import optimcore as oc
from tests.rules.cases import CLASSES, FUNCTIONS, SCHEDULES, TESTED_ELSEWHERE

RULE_TYPES = (oc.GradientTransformation, oc.GradientTransformationExtraArgs, oc.Schedule)
NOT_RULES = {"Optimizer", "PerParameterOptimizer", "with_extra_args_support"}


def is_rule(value):
    if inspect.isfunction(value):
        return inspect.signature(value).return_annotation in RULE_TYPES
    return type(value) is type and issubclass(value, oc.Optimizer)


def test_every_public_rule_has_an_entry():
    public = {name: getattr(oc, name) for name in oc.__all__}
    public |= {f"contrib.{name}": getattr(oc.contrib, name) for name in oc.contrib.__all__}
    entries = {case.call.name for case in FUNCTIONS + CLASSES + SCHEDULES} | set(TESTED_ELSEWHERE)
    # By identity, so that one entry serves all the names of a rule.
    covered = [operator.attrgetter(name)(oc) for name in entries | NOT_RULES]
    assert [name for name, value in public.items() if is_rule(value) and value not in covered] == []


def names_used(source):
    """The attributes that the code reads, and its whole strings, by which `Call` names a rule."""
    nodes = list(ast.walk(ast.parse(source)))
    strings = {node.value for node in nodes if isinstance(node, ast.Constant)}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {str(string).removeprefix("contrib.") for string in strings}


def test_a_mention_is_not_a_use():
    source = 'def test_nnls():\n    "As nnls does."\n    oc.scale_by_lbfgs(Call("sgd"))  # oc.nnls'
    assert names_used(source) & {"nnls", "lbfgs", "scale_by_lbfgs", "sgd"} == {
        "scale_by_lbfgs",
        "sgd",
    }


def test_rules_outside_the_table_are_used_in_their_test_files():
    files = set(TESTED_ELSEWHERE.values())
    used = {file: names_used(Path(__file__).with_name(file).read_text()) for file in files}
    for name, file in TESTED_ELSEWHERE.items():
        assert name.removeprefix("contrib.") in used[file], name


def test_table_imports_no_peer():
    script = "import sys, tests.rules.cases; print({'torch', 'jax', 'optax'} & set(sys.modules))"
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True
    )
    assert output.strip() == "set()"
