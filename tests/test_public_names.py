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


@pytest.mark.parametrize("name", ["", "contrib", "schedules", "transforms", "tree", "tree_utils"])
def test_every_name_of_optax_is_here(name):
    ours, theirs = (getattr(oc, name), getattr(optax, name)) if name else (oc, optax)
    wanted = names_in(theirs) - names_in(optax.losses) - LEFT_OUT
    assert wanted - set(ours.__all__) == set()


def test_every_optimizer_and_scheduler_of_pytorch_is_here():
    classes = {name for name in torch.optim.__all__ if inspect.isclass(getattr(torch.optim, name))}
    assert classes - set(oc.__all__) == {"SparseAdam"}
    assert set(torch.optim.lr_scheduler.__all__) == set(oc.lr_scheduler.__all__)
