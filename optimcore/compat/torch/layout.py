"""Translate between our `state_dict` and PyTorch's.

PyTorch's has `"state"`, by each parameter's position, and `"param_groups"`. All else goes under
`"optimcore"`, which PyTorch's classes drop. Inside `"state"` they would hand it back out of date.
"""

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import optree
import torch

from optimcore.compat.torch import lbfgs
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.options import LOCAL
from optimcore.optimizers.rule import is_real
from optimcore.optimizers.state import codes, settings, snapshot
from optimcore.optimizers.state.flat import KEYS_OF_OPTIONS, Address
from optimcore.optimizers.step.function import StepFunction
from optimcore.params import checks
from optimcore.transforms.lbfgs_iterations import lbfgs_rule

_OURS = "optimcore"
_SCALARS = ("step", "eta", "mu", "mu_product")
"""What PyTorch keeps as tensors with no axes, and we as Python numbers."""
_HINTS = ("foreach", "fused", "capturable", "differentiable")
"""The keys of PyTorch's groups that choose among its implementations."""
_OWN_PARTS = {"state": Mapping, "optimizer": Mapping, "shared": list, "groups": list}
_OWN_PARTS |= {"scalars": list, "derived": list}


def _names(optimizer: Optimizer) -> list[list[str]]:
    """Return our names of each group's parameters, in PyTorch's order."""
    parameters = optimizer._stepper.parameters
    return [
        [parameters.names[parameters.position_of(x)] for x in group["params"]]
        for group in optimizer.param_groups
    ]


def to_torch(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Rearrange our `state_dict`."""
    rule, members = optimizer._hyperparameters.rule, _names(optimizer)
    index = {name: i for i, name in enumerate(itertools.chain(*members))}
    saved = optree.tree_map(_without_numpy, saved)
    state, rest = {}, {}
    for name, i in index.items():
        entry = saved["state"][name]
        # PyTorch knows a parameter's first step by its having no state.
        is_new = entry.get("step") == 0
        if not is_new:
            _decode(optimizer, name, entry)
        if theirs := {k: x for k, x in entry.items() if not is_new and k not in KEYS_OF_OPTIONS}:
            state[i] = theirs
        if ours := {key: x for key, x in entry.items() if key not in theirs}:
            rest[i] = ours
    scalars = set()
    for entry in () if rule.is_lazy else state.values():  # `SparseAdam` counts in Python.
        for key in _SCALARS:
            if type(value := entry.get(key)) is (int if key == "step" else float):
                is_narrow = key == "step" and value <= 2**24
                entry[key] = torch.tensor(
                    value, dtype=torch.float32 if is_narrow else torch.float64, device="cpu"
                )
                scalars.add(key)
    groups, derived = [], []
    for group, plain in enumerate(saved.pop("param_groups")):
        plain = {"lr" if key == rule.rate else key: x for key, x in plain.items()}
        more = {k: x for k, x in _derived(optimizer, group).items() if k not in plain}
        labels = optimizer._hyperparameters.labels[group]
        names = optimizer.param_groups[group].get("param_names")
        own = {"params": [index[name] for name in members[group]]}
        groups.append(more | labels | plain | own | ({"param_names": names} if names else {}))
        derived.append(list(more))
    if rule.source is lbfgs_rule:
        state = lbfgs.to_torch(state, saved["shared"][0], groups[0])
    saved["optimizer"]["frozen"] = [index[x] for x in saved["optimizer"].get("frozen", ())]
    saved["groups"] = [[index[name] for name in names] for names in saved["groups"]]
    saved |= {"state": rest, "scalars": sorted(scalars), "derived": derived}
    return {"state": state, "param_groups": groups, _OURS: saved}


def _decode(optimizer: Optimizer, name: str, entry: dict[str, Any]) -> None:
    """Give PyTorch the values of a parameter's moments. Coding them again loses nothing."""
    stepper = optimizer._stepper
    for key, leaf in stepper.state.of_parameter(stepper.parameters.position_of(name)).items():
        if type(leaf) is codes.Coded:
            entry[key] = codes.decode(leaf)
            entry.pop(Address(name, None, key).of_scales().key, None)


def _without_numpy(leaf: Any) -> Any:
    """`torch.load` refuses NumPy's types by default."""
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf)
    return leaf.item() if isinstance(leaf, np.generic) else leaf


def _derived(optimizer: Optimizer, group: int) -> dict[str, Any]:
    """Return what PyTorch's class needs in a group: its hints, and each schedule's next value."""
    hyperparameters = optimizer._hyperparameters
    rule = hyperparameters.rule
    peer = getattr(torch.optim, rule.name, None)
    known = inspect.signature(peer).parameters if isinstance(peer, type) else {}
    return {key: known[key].default for key in _HINTS if key in known} | {
        "lr" if name == rule.rate else name: float(value)
        for name, schedule in hyperparameters.schedules.get(group, {}).items()
        if is_real(value := schedule(optimizer.steps))
    }


def from_torch(optimizer: Optimizer, saved: Any) -> dict[str, Any]:
    """Return our `state_dict` for one in PyTorch's layout, which is left as it is."""
    _check_outline(saved)
    name_of = _match(optimizer, saved["param_groups"])
    own = saved.get(_OURS)
    snapshot.refuse(
        [
            f"it has state for {i!r}, which is in no group"
            for i in saved["state"]
            if i not in name_of
        ]
    )
    scalars = own["scalars"] if own else _SCALARS
    state = {
        i: {k: _number(k, x) if k in scalars else x for k, x in entry.items() if x is not None}
        for i, entry in saved["state"].items()
    }
    groups = [
        {
            key: x.item() if isinstance(x, torch.Tensor) and not x.ndim else x
            for key, x in group.items()
            if key not in ("params", "param_names", *_HINTS, *(own["derived"][i] if own else ()))
        }
        for i, group in enumerate(saved["param_groups"])
    ]
    shared = [dict(x) for x in own["shared"]] if own else [{} for _ in groups]
    if optimizer._hyperparameters.rule.source is lbfgs_rule:
        parameters = optimizer._stepper.parameters
        tensors = {i: parameters.held(parameters.position_of(x)) for i, x in name_of.items()}
        groups[0] = {"history_size": optimizer.param_groups[0]["history_size"]} | groups[0]
        state = lbfgs.from_torch(state, shared[0], groups[0], tensors)
    if not own:
        by_name = {name_of[i]: entry for i, entry in state.items() if entry}
        return _completed(optimizer, by_name, shared, groups)
    return {key: x for key, x in own.items() if key not in ("scalars", "derived")} | {
        "state": {x: state.get(i, {}) | own["state"].get(i, {}) for i, x in name_of.items()},
        "optimizer": {
            **own["optimizer"],
            "frozen": [name_of.get(i) for i in own["optimizer"].get("frozen", ())],
        },
        "groups": [[name_of.get(i) for i in members] for members in own["groups"]],
        "shared": shared,
        "param_groups": groups,
    }


def _number(key: str, value: Any) -> Any:
    if not is_real(value):
        return value
    return int(value) if key == "step" and float(value).is_integer() else float(value)


def _check_outline(saved: Any) -> None:
    def has(value: Any, parts: Mapping[str, Any]) -> bool:
        return isinstance(value, Mapping) and all(
            isinstance(value.get(name), kind) for name, kind in parts.items()
        )

    if not (
        has(saved, {"state": Mapping, "param_groups": list | tuple})
        and all(has(group, {"params": list | tuple}) for group in saved["param_groups"])
        and all(isinstance(entry, Mapping) for entry in saved["state"].values())
        and (_OURS not in saved or has(saved[_OURS], _OWN_PARTS))
    ):
        raise ValueError("expected a dict from state_dict(), with 'state' and 'param_groups'")
    if _OURS in saved and len(saved[_OURS]["derived"]) != len(saved["param_groups"]):
        raise ValueError(
            f"the saved 'param_groups' are not those that {_OURS!r} describes; after adding or "
            "removing a group, delete that key, which starts the options' state afresh"
        )


def _match(optimizer: Optimizer, groups: list[Any]) -> dict[Any, str]:
    """Return our name for each saved position, in the saved order."""
    members = _names(optimizer)
    theirs, ours = [len(group["params"]) for group in groups], list(map(len, members))
    if theirs != ours:
        snapshot.refuse([f"its groups have {theirs} parameters, and this optimizer's have {ours}"])
    name_of: dict[Any, str] = {}
    for saved, group, names in zip(groups, optimizer.param_groups, members, strict=True):
        by_label = dict(zip(group.get("param_names", ()), names, strict=False))
        if by_label and sorted(saved.get("param_names", ())) == sorted(by_label):
            names = [by_label[label] for label in saved["param_names"]]
        name_of |= zip(saved["params"], names, strict=True)
    return name_of


def _completed(
    optimizer: Optimizer,
    state: dict[str, dict[str, Any]],
    shared: list[dict[str, Any]],
    groups: list[dict[str, Any]],
) -> dict[str, Any]:
    """Return our `state_dict` for what PyTorch saved. The options' state starts afresh."""
    stepper = optimizer._stepper
    counts = [x["step"] for x in state.values() if type(x.get("step")) is int]
    # PyTorch's SGD has no count, and without momentum no state to show that it has stepped.
    is_sgd = stepper.hyperparameters.rule.name == "SGD"
    if (state or is_sgd) and not counts and stepper.hyperparameters.schedules:
        snapshot.refuse(["it does not count its steps, which this optimizer's schedule needs"])
    _refuse_other_class(optimizer, groups)
    steps = max(counts, default=int(bool(state)))
    present = settings.param_groups(stepper.hyperparameters)
    groups = [ours | theirs for ours, theirs in zip(present, groups, strict=True)]
    try:
        outline = {"param_groups": groups, "optimizer": {"steps": steps}}
        hyperparameters, options = settings.loaded(stepper, outline)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"a saved hyperparameter is not valid: {error}") from error
    names, arrays = stepper.parameters.names, checks.checked_parameters(stepper.parameters)
    function = StepFunction(stepper.parameters, hyperparameters.static_args, options)
    unsaved = [i for i, name in enumerate(names) if name not in state]
    first = stepper._state_without(unsaved, function, hyperparameters.dynamic_args, arrays)
    result = snapshot.state_dict(stepper, first, keep=lambda leaf: leaf)
    for name, entry in state.items():
        fresh = result["state"][name]
        # Our SGD counts only to know its first step.
        count = {"step": 1} if is_sgd and "step" in fresh else {}
        if "momentum_buffer" not in fresh:  # PyTorch keeps it after the momentum has fallen to 0.
            entry.pop("momentum_buffer", None)
        result["state"][name] = {k: fresh[k] for k in KEYS_OF_OPTIONS if k in fresh} | count | entry
    if state:  # A first count would be wrong beside the saved moments, so none is made up.
        result["shared"] = shared
    result["optimizer"]["steps"] = steps
    del result["settings"]
    return result | {"param_groups": groups}


def _refuse_other_class(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """PyTorch does not save the name of its class, but another's arguments give it away."""
    peers = (x for x in vars(torch.optim).values() if isinstance(x, type))
    arguments = {name for peer in peers for name in inspect.signature(peer).parameters}
    snapshot.refuse(
        [
            f"group {i} has {key!r}, which is an argument of another class"
            for i, (theirs, ours) in enumerate(zip(groups, optimizer.param_groups, strict=True))
            for key in theirs
            if key in arguments and key not in ours
        ]
    )


def restore_labels(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Take the labels that are not numbers too, such as a group's name, as PyTorch does."""
    hyperparameters = optimizer._hyperparameters
    rule = hyperparameters.rule
    for i, group in enumerate(saved["param_groups"]):
        taken = {"params", "param_names", "lr", *_HINTS, *LOCAL, *rule.arguments}
        taken.update(hyperparameters.given[i])
        labels = {key: x for key, x in group.items() if key not in taken}
        hyperparameters.set_labels(i, hyperparameters.labels[i] | labels)
