"""The runs that made the files here, by `python -m tests.checkpoints.version_1.record`.

They stand for users' files: if one no longer loads, mend the reader rather than record it again.
"""

import json
from pathlib import Path

import numpy as np

import optimcore as oc
from optimcore import lr_scheduler
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS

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
        saved = optimizer.state_dict()
        lines |= {f"{name} state {key}" for own in saved["state"].values() for key in own}
        lines |= {f"{name} shared {key}" for key in saved["shared"][0]}
    return lines


if __name__ == "__main__":
    outcomes = {}
    for name, make in RUNS.items():
        params, optimizer, scheduler = make(0.5, fused=False)
        train(params, optimizer, scheduler, range(PAUSE))
        oc.save(FOLDER / f"{name}.safetensors", optimizer, EXTRA)
        train(params, optimizer, scheduler, range(PAUSE, END))
        outcomes[name] = outcome(params, optimizer)
    (FOLDER / "outcomes.json").write_text(json.dumps(outcomes) + "\n")
    (FOLDER / "names.txt").write_text("\n".join(sorted(stored_names())) + "\n")
