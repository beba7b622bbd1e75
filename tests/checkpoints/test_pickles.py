"""Pickles outlast a release: those of 0.1.0 open in any process, and new ones name no internals."""

import copy
import importlib
import io
import lzma
import pickle
import sys

import numpy as np
import pytest

import optimcore as oc
from optimcore.compat import keras, neunet
from tests.checkpoints.version_1 import record, resume, runs
from tests.checkpoints.version_1.draws import old_draws
from tests.checkpoints.version_1.resume import ARCHIVE, assert_holds
from tests.processes import CHECKOUT, output_of

RUNS = ARCHIVE["runs"]
RECORDS = pickle.loads(lzma.decompress((record.FOLDER / "records.xz").read_bytes()))
PICKLED = [name for name in RUNS if "pickle" in RUNS[name] and not name.startswith("mpi/")]

PRIVATE_NAMES = {
    "optimcore.compat.keras.configuration._Polled",
    "optimcore.optimizers.param_groups.ParamGroup",
    "optimcore.transforms.recipes.rebuild",
}
"""Moving one of these, or a public name or a state's class, takes an entry in `upgrade.py`."""

OPEN_FIRST = """
import pickle, sys
{}
with open(sys.argv[1], "rb") as file:
    held = pickle.load(file)
from tests.checkpoints.version_1 import resume
resume.from_unpickled(sys.argv[2], held)
"""


@pytest.mark.parametrize(
    ("name", "imports"),
    [
        ("16 bits", ""),
        ("held group", ""),
        ("keras/subclass", ""),
        ("mpi/shard", ""),
        ("options of a ready rule", "import optimcore"),
        ("scheduler/SequentialLR", "from optimcore import *"),
    ],
)
def test_an_old_pickle_opens_in_a_fresh_process(name, imports, tmp_path):
    (tmp_path / "run").write_bytes(RUNS[name]["pickle"])
    code = OPEN_FIRST.format(imports)
    output_of(sys.executable, "-W", "error", "-c", code, tmp_path / "run", name, cwd=CHECKOUT)


def test_runs_with_a_communicator_resume():
    code = """
import pickle
from tests.checkpoints.version_1 import record, resume
for name in "mpi/comm", "mpi/shard", "mpi/keras":
    stored = resume.ARCHIVE["runs"][name]
    for read in resume.READERS.values():
        read(name, stored)
    resume.assert_resumes(name, pickle.loads(record.new_pickle(name)), stored, False)
"""
    output_of(sys.executable, "-W", "error", "-c", code, cwd=CHECKOUT)


def test_every_old_transformation_opens_and_says_that_it_cannot_run():
    """Each names the private functions that it captured, which an optimizer's pickle does too."""
    opened = {name: pickle.loads(data)[0] for name, data in ARCHIVE["transformations"].items()}
    with pytest.raises(ValueError, match="make it again"):
        opened["contrib.sophia(0.1)"].update(np.ones(2), None)


def test_an_old_param_opens():
    param = pickle.loads(ARCHIVE["Param"])
    assert (type(param), param.name) == (oc.Param, "w")
    np.testing.assert_equal([param.data, param.grad], [[1, 2], [1, 1]])


def test_old_groups_open_without_their_optimizer():
    first, second = pickle.loads(ARCHIVE["param_groups"])
    assert (first["name"], first["b1"], first["lr"], second["lr"]) == ("body", 0.9, 0.1, 0.03)
    np.testing.assert_equal(first["params"], runs.weights())


def test_old_modules_cannot_be_imported():
    code = "try:\n from optimcore.param import Param\nexcept ModuleNotFoundError as e:\n print(e)"
    assert "optimcore.param" in output_of(sys.executable, "-c", code, cwd=CHECKOUT)


@pytest.mark.parametrize("name", ["options of a class", "held group", "keras/subclass", "scalars"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_old_pickle_can_be_stored_again_unused(name, clone):
    resume.from_unpickled(name, clone(pickle.loads(RUNS[name]["pickle"])))


@pytest.mark.parametrize("name", record.NEW_PICKLES)
def test_the_first_version_of_the_record_resumes(name):
    run = pickle.loads(RECORDS[name])
    assert_holds(runs.observe(run), RUNS[name]["before"], rounding=1e-10)
    resume.assert_resumes(name, run, RUNS[name])


def is_meant_to_last(value):
    if isinstance(value, type) and issubclass(value, tuple):  # A rule's state.
        return not value.__module__.startswith(("optimcore.optimizers", "optimcore.fusion"))
    if value.__module__.startswith("optimcore.schedules"):
        return True
    modules = (oc, oc.contrib, oc.lr_scheduler, keras, neunet)
    return any(getattr(module, value.__name__, None) is value for module in modules)


class PublicNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        value = getattr(importlib.import_module(module), name)
        if module.startswith(("optimcore", "optree")) and f"{module}.{name}" not in PRIVATE_NAMES:
            assert is_meant_to_last(value), f"the pickle names {module}.{name}"
        return value


@pytest.mark.parametrize("name", PICKLED)
@old_draws()
def test_a_new_pickle_names_no_internals_and_resumes(name):
    run = PublicNamesOnly(io.BytesIO(record.new_pickle(name))).load()
    if "scale_by_muon" in name and "aol" in name:
        # Over all seven steps, one ulp in its first weights grows to 3e-10, so only a run with the
        # same roundings can be its reference.
        unbroken = runs.RUNS[name].paused()
        for each in (run, unbroken):
            runs.RUNS[name].advance(each, runs.AFTER)
        assert_holds(runs.observe(run), runs.observe(unbroken))
    else:
        resume.assert_resumes(name, run, RUNS[name], began_in_that_release=False)


@pytest.mark.parametrize("optimizer", [oc.SGD(np.ones(2)), keras.SGD()], ids=["SGD", "keras"])
def test_a_record_of_a_later_release_is_refused(optimizer):
    state = optimizer.__reduce__()[2]
    (state.get("_optimizer_record") or state["_keras_record"])["version"] += 1
    with pytest.raises(ValueError, match="newer optimcore"):
        object.__new__(type(optimizer)).__setstate__(state)
