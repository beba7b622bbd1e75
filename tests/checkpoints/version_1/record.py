"""Make the files here, by `python -m tests.checkpoints.version_1.record`, with release 0.1.0.

With the argument `records`, and release 0.2.0, it makes the pickles that hold a record instead.
They stand for users' files: if one no longer loads, mend the reader rather than record it again.
"""

import functools
import inspect
import io
import json
import lzma
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

import optimcore as oc
from optimcore import lr_scheduler
from tests.checkpoints.version_1 import runs, user_code
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, SCHEDULES, one_of_each

FOLDER = Path(__file__).parent
PAUSE, END = 7, 14
EXTRA = {"epoch": 3, "best": float("inf"), "shape": (2, 3), "order": np.array([2, 0, 1])}


def class_run(start, fused):
    params = {"weight": np.full((2, 3), start, "float32"), "bias": np.full(3, start, "float16")}
    options = {"clip_norm": 1.5, "clip_value": 1.0, "average_decay": 0.9, "skip_nonfinite": True}
    optimizer = oc.AdamW(params, update_every=2, loss_scale="dynamic", fused=fused, **options)
    return params, optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)


def chain_run(start, fused):
    params = {"weight": np.full((2, 3), start), "bias": np.full(3, start)}
    rate = oc.scale_by_learning_rate(oc.linear_schedule(0.1, 0.01, END))
    rule = oc.chain(
        oc.clip_by_global_norm(1.5), oc.add_noise(0.1, 0.5, 7), oc.scale_by_adam(), rate
    )
    return params, oc.Optimizer(params, rule, fused=fused), None


RUNS = {"class": class_run, "chain": chain_run}


def train(params, optimizer, scheduler, calls):
    for call in calls:
        scale = np.inf if call == 3 and scheduler else optimizer.loss_scale
        waves = {n: np.cos(call + np.arange(p.size)).reshape(p.shape) for n, p in params.items()}
        optimizer.step({name: scale * wave for name, wave in waves.items()})
        if scheduler:
            scheduler.step()


def outcome(params, optimizer):
    values = {name: param.tolist() for name, param in params.items()}
    if optimizer.loss_scale > 1:
        with optimizer.averaged():
            values["average"] = params["weight"].tolist()
    return values | {"steps": optimizer.steps, "loss_scale": optimizer.loss_scale}


def stored_names():
    """Return a line for each key that a rule of the catalogue stores."""
    lines = set()
    optimizers = [
        (case.call.name, problem.make_optimizer(case, problem.parameters("float32", case.shapes)))
        for case in FUNCTIONS + CLASSES
    ]
    optimizers.append(("LBFGS", oc.LBFGS(np.ones(2), history_size=2)))
    optimizers.append(("lbfgs", oc.Optimizer(np.ones(2), oc.lbfgs(memory_size=2))))
    for name, optimizer in optimizers:
        if "frozen" in optimizer.state_dict()["optimizer"]:  # Its first gradients bring its state.
            optimizer.fused = False
            optimizer.step(oc.tree.ones_like(optimizer._stepper.parameters.trees[0]))
        saved = optimizer.state_dict()
        lines |= {f"{name} state {key}" for own in saved["state"].values() for key in own}
        lines |= {f"{name} shared {key}" for key in saved["shared"][0]}
    return lines


def stored_run(spec):
    run = spec.paused()
    try:
        stored = {"pickle": pickle.dumps(run)}
    except (AttributeError, pickle.PicklingError):  # An argument is a lambda.
        stored = {}
    if b"tests.rules" in stored.get("pickle", b""):  # The table's functions are free to move.
        stored = {}
    stored["before"] = runs.observe(run)
    if "state_dict" in stored["before"]:
        stored["state_dict"] = run["optimizer"].state_dict()
        with tempfile.TemporaryDirectory() as folder:
            oc.save(Path(folder, "run"), run["optimizer"])
            stored["checkpoint"] = Path(folder, "run").read_bytes()
    spec.advance(run, runs.AFTER)
    return stored | {"after": runs.observe(run)}


def stored_state(case):
    held = runs.advance_state(case, *runs.first_state(case), runs.BEFORE)
    stored = {"pickle": pickle.dumps(held), "before": runs.plain(held)}
    return stored | {"after": runs.plain(runs.advance_state(case, *held, runs.AFTER)[0])}


class WithoutTheTable(pickle.Pickler):
    """The table's own functions are free to move, so a user's function takes their place."""

    def reducer_override(self, value):
        if inspect.isfunction(value) and value.__module__.startswith("tests.rules"):
            return functools.partial, (user_code.fading,)
        return NotImplemented


def stored_rule(case):
    """The ready transformation, and the defaults that an `Optimizer` of its function holds."""
    file, signature = io.BytesIO(), inspect.signature(case.call.function(oc))
    try:
        WithoutTheTable(file).dump((runs.transformation(case), signature))
    except AttributeError:  # That release could not pickle every transformation.
        return pickle.dumps((None, signature))
    return file.getvalue()


def stored_schedule(schedule):
    return {"pickle": pickle.dumps(schedule), "values": list(map(schedule, range(25)))}


def archive():
    """Return all that is stored. But for the bytes under "pickle", it names nothing of ours."""
    table = {f"table/{case}" for case in one_of_each(CLASSES + FUNCTIONS)}
    names = [name for name in runs.RUNS if name in table or not name.startswith("table/")]
    groups = runs.in_groups(oc.Optimizer, oc.adam, {"lr": 0.1})()
    return {
        "runs": {name: stored_run(runs.RUNS[name]) for name in names},
        "states": {name: stored_state(case) for name, case in runs.RULES.items()},
        "transformations": {name: stored_rule(case) for name, case in runs.RULES.items()},
        "Param": pickle.dumps(oc.Param([1.0, 2.0], np.ones(2), "w"), protocol=2),
        "param_groups": pickle.dumps(groups["optimizer"].param_groups),
        "schedules": {str(case): stored_schedule(case.call.make(oc)) for case in SCHEDULES},
    }


NEW_PICKLES = ["16 bits", "held group", "lbfgs", "model", "momentum assigned", "scalars"]
NEW_PICKLES += ["keras/RMSprop", "keras/subclass", "keras/unbuilt", "neunet/Adam", "subclass"]
NEW_PICKLES += ["options of a function", "options of a ready rule", "scheduler/SequentialLR"]


def new_pickle(name):
    return pickle.dumps(runs.RUNS[name].paused())


if __name__ == "__main__" and sys.argv[1:] == ["records"]:
    records = {name: new_pickle(name) for name in NEW_PICKLES}
    (FOLDER / "records.xz").write_bytes(lzma.compress(pickle.dumps(records)))
elif __name__ == "__main__":
    outcomes = {}
    for name, make in RUNS.items():
        params, optimizer, scheduler = make(0.5, fused=False)
        train(params, optimizer, scheduler, range(PAUSE))
        oc.save(FOLDER / f"{name}.safetensors", optimizer, EXTRA)
        train(params, optimizer, scheduler, range(PAUSE, END))
        outcomes[name] = outcome(params, optimizer)
    (FOLDER / "outcomes.json").write_text(json.dumps(outcomes) + "\n")
    (FOLDER / "archive.xz").write_bytes(lzma.compress(pickle.dumps(archive())))
    (FOLDER / "names.txt").write_text("\n".join(sorted(stored_names())) + "\n")
