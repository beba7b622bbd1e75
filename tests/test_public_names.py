"""The public names are a promise, so none comes or goes by accident."""

import importlib
import inspect
import re
from pathlib import Path

import optax
import pytest
import torch

import optimcore as oc

LISTING = Path(__file__).with_name("public_names.txt").read_text()
PINNED = {module: names.split() for module, names in re.findall(r"\[(\S+)\]([^[]*)", LISTING)}

# These serve JAX's own machinery.
LEFT_OUT = {"scale_gradient", "microbatch", "unwrap_random_key_data", "tree_unwrap_random_key_data"}


def names_in(module):
    public = (name for name in dir(module) if not name.startswith("_"))
    return {name for name in public if not inspect.ismodule(getattr(module, name))}


@pytest.mark.parametrize("name", PINNED)
def test_public_names_are_these(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PINNED[name]
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize("name", PINNED)
def test_public_functions_and_classes_are_documented(name):
    public = [getattr(importlib.import_module(name), member) for member in PINNED[name]]
    defined = [value for value in public if inspect.isfunction(value) or type(value) is type]
    assert [value.__name__ for value in defined if not value.__doc__] == []


@pytest.mark.parametrize("name", PINNED)
def test_dir_lists_the_names_and_no_other_is_made_up(name):
    module = importlib.import_module(name)
    assert set(PINNED[name]) <= set(dir(module))
    with pytest.raises(AttributeError, match="no_such_name"):
        _ = module.no_such_name


MODULES_OF_OPTAX = """assignment contrib losses perturbations projections schedules second_order
transforms tree tree_utils""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", ["", *MODULES_OF_OPTAX])
def test_every_name_of_optax_is_here(name):
    ours, theirs = (getattr(oc, name), getattr(optax, name)) if name else (oc, optax)
    assert names_in(theirs) - LEFT_OUT - set(ours.__all__) == set()


@pytest.mark.parametrize(
    "name", ["assignment", "losses", "perturbations", "projections", "second_order"]
)
def test_the_toolbox_has_the_signatures_of_optax(name):
    def outline(function):
        parameters = inspect.signature(function).parameters.values()
        is_plain = (int, float, str, type(None))
        return [
            (p.name, p.kind, p.default if isinstance(p.default, is_plain) else ...)
            for p in parameters
        ]

    for member in names_in(getattr(optax, name)):
        ours, theirs = (outline(getattr(getattr(library, name), member)) for library in (oc, optax))
        assert ours[: len(theirs)] == theirs, member
        assert all(kind is inspect.Parameter.KEYWORD_ONLY for _, kind, _ in ours[len(theirs) :])


def test_every_optimizer_and_scheduler_of_pytorch_is_here():
    classes = {name for name in torch.optim.__all__ if inspect.isclass(getattr(torch.optim, name))}
    assert classes <= set(oc.__all__)
    assert set(torch.optim.lr_scheduler.__all__) == set(oc.lr_scheduler.__all__)
