"""What an optimizer is pickled as: a versioned record of plain values, and no internals.

Restoring one calls neither the rule nor a schedule, so it does not depend on their code.
"""

import dataclasses
from typing import Any

from optimcore import tree
from optimcore.arrays.memory import is_writable
from optimcore.arrays.namespace import dtype_name
from optimcore.fusion.plan.sharding import Part
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.options import Options
from optimcore.optimizers.overrides import Overrides, Subgroup
from optimcore.optimizers.rule import Rule
from optimcore.optimizers.state.flat import FlatState, OptimizerState, own_copy
from optimcore.optimizers.step.function import StepFunction
from optimcore.optimizers.step.stepper import Stepper
from optimcore.params import checks
from optimcore.params.checks import Spec
from optimcore.params.parameters import Parameters

VERSION = 1

Record = dict[str, Any]


class Witness:
    """Pickled after the arrays, which no lock can cover, to tell if another thread has stepped."""

    def __init__(self, stepper: Stepper, lock: Any) -> None:
        self._stepper, self._lock, self._before = stepper, lock, stepper.state.numbers.tobytes()

    def __reduce__(self) -> Any:
        with self._lock:
            if self._stepper.state.numbers.tobytes() != self._before:
                raise ValueError(
                    "another thread took a step while the optimizer was being copied or pickled; "
                    "use optimcore.save or state_dict(), which make it wait"
                )
        return bool, (True,)


def check_version(record: Record) -> None:
    """Refuse a record that a later release wrote."""
    if record["version"] > VERSION:
        raise ValueError("this optimizer was pickled by a newer optimcore; install that one")


def of_hyperparameters(hyperparameters: Hyperparameters) -> Record:
    """Return the record's entry for the rule's arguments."""
    names = ("defaults", "given", "current", "labels")
    assigned = list(map(sorted, hyperparameters.assigned))
    saved = {name: getattr(hyperparameters, name) for name in names} | {"assigned": assigned}
    if (overrides := hyperparameters.overrides).keys:
        of_name = {name: tuple(subgroup) for name, subgroup in overrides.of_name.items()}
        saved["overrides"] = (
            overrides.keys,
            overrides.given,
            overrides.current,
            overrides.options,
            of_name,
        )
    return saved


def restore_hyperparameters(rule: Rule, saved: Record) -> Hyperparameters:
    """The inverse of `of_hyperparameters`."""
    hyperparameters = Hyperparameters(rule, saved["defaults"])
    for group in zip(saved["given"], saved["current"], saved["labels"], strict=True):
        hyperparameters.append(*group)
    for marks, names in zip(hyperparameters.assigned, saved.get("assigned", ()), strict=False):
        marks.update(names)
    if "overrides" in saved:
        keys, given, current, options, of_name = saved["overrides"]
        of_name = {name: Subgroup(*subgroup) for name, subgroup in of_name.items()}
        hyperparameters.store_overrides(Overrides(keys, given, current, options, of_name))
    return hyperparameters


def of_stepper(stepper: Stepper) -> Record:
    """Return all but the rule. The record shares the stepper's arrays."""
    stepper.keep_written()
    state, parameters = stepper.state, stepper.parameters
    fields = OptimizerState._fields
    return {
        "version": VERSION,
        "params": parameters.as_given,
        "grouped": parameters.grouped,
        "names": parameters.names,
        "ambiguous": parameters.ambiguous,
        "specs": list(map(_described, state.specs)),
        "frozen": sorted(state.frozen),
        "outdated": not stepper.is_up_to_date(),
        "hyperparameters": of_hyperparameters(stepper.hyperparameters),
        "options": stepper.options.changed(),
        "assigned_options": sorted(stepper.assigned_options),
        "state": state.whole()._asdict(),
        "owners": {(fields[path[0]], *path[1:]): i for path, i in state.known_owners.items()},
        "shards": state.cuts
        and (list(map(tuple, state.parts.values())), state.cuts, state.are_parts),
        "spoiled": stepper.spoiled and str(stepper.spoiled),
    }


def restore_state(record: Record, rule: Rule) -> tuple[FlatState, Hyperparameters]:
    """Return the state, which knows its parameters and options, and the hyperparameters."""
    parameters = Parameters(record["params"], record["grouped"])
    parameters.names, parameters.ambiguous = record["names"], record["ambiguous"]
    hyperparameters = restore_hyperparameters(rule, record["hyperparameters"])
    if hyperparameters.overrides.keys:
        hyperparameters.store_overrides(hyperparameters.overrides.matched(parameters))
    static_args = hyperparameters.static_args
    if record["outdated"]:  # The state has yet to follow an assignment, so it must match none.
        static_args = dataclasses.replace(static_args, keys=[])
    function = StepFunction(parameters, static_args, Options(**record["options"]))
    specs = checks.specs_of(checks.checked_parameters(parameters))
    for position, saved in enumerate(record["specs"]):
        # A parameter that has moved since then gets a spec that fits nothing, and so new state.
        if saved != _described(specs[position]):
            specs[position] = saved and Spec(saved[0], None, None)  # type: ignore[arg-type]
    index = OptimizerState._fields.index
    owners = {(index(path[0]), *path[1:]): owner for path, owner in record["owners"].items()}
    whole = OptimizerState(**record["state"])
    added = {}
    if whole.average is not None and whole.average_bias is None:
        # In 0.1.0 the initial weights made up the rest of the average, so it has no bias.
        added["average_bias"] = float(whole.steps == 0)
    if function.options.update_every > 1 and whole.window_weight is None:
        added["window_weight"] = float(whole.pending)
    whole = whole._replace(**added)
    state = FlatState(whole, function, specs, owners, frozenset(record.get("frozen", ())))
    state.arrays = [x if is_writable(x) else own_copy(x) for x in state.arrays]
    if record["shards"]:
        parts, state.cuts, state.are_parts = record["shards"]
        for field in added:
            state.are_parts.insert(len(tree.leaves(whole[: index(field)])), False)
        state.parts = {part[0]: Part(*part) for part in parts}
    return state, hyperparameters


def _described(spec: Spec | None) -> tuple[tuple[int, ...], str, str] | None:
    return spec and (spec.shape, dtype_name(spec.dtype), str(spec.place))
