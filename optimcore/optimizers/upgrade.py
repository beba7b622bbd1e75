"""Open the pickles of release 0.1.0, which hold an optimizer's internals and name its modules.

Those names resolve to stand-ins, from which the record of `record.py` is built. `import optimcore`
imports this module, so it imports no other of ours.
"""

import collections
import dis
import functools
import itertools
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_GONE = """compat.neunet_rules contrib.arguments contrib.scalars control distributions
    fusion.sharding gradient_clipping hosts linear_algebra memory namespace numerics
    optimizers.attached optimizers.base_class optimizers.parameters optimizers.pickling
    optimizers.runner optimizers.stepper param randomness target_networks threads
    transforms.class_rules transforms.moments transforms.slots transforms.vectors user_functions
    validation"""
_MOVED = {"DiagonalNormal": "optimcore.utilities.distributions"}
_FIELDS = """steps pending skipped skips_in_a_row loss_scale clean_steps grad_norm rule residual
    accumulated seen average"""
_LBFGS_FIELDS = "func_evals n_iter d t prev_grad H_diag num_old old_stps old_dirs ro"


class Old:
    """Stands for any private class or function. An instance has the attributes that it had."""

    fields: tuple[Any, ...]  # Those of a named tuple.

    def __new__(cls, *fields: Any, **keywords: Any) -> "Old":
        self = super().__new__(cls)
        self.fields = fields
        return self

    def __init__(self, *args: Any, **keywords: Any) -> None:
        raise ValueError("this was private to optimcore 0.1.0, and is left only for its pickles")


class _LoneGroup(collections.UserDict[str, Any]):
    """An entry of `param_groups`. It is a plain dict unless its optimizer is unpickled too."""

    @functools.cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        old: Any = self
        saved, index = old._hyperparameters, old._group
        values = {name: argument.default for name, argument in saved.rule.arguments.items()}
        values |= saved.given[index] | saved.notes[index]
        rate = {"lr": values[saved.rule.rate]} if saved.rule.rate else {}
        return {"params": old._owner.parameters.trees[index], **values, **rate}


class _OldLBFGSState(collections.namedtuple("LBFGSState", _LBFGS_FIELDS)):  # type: ignore[misc]
    """Has the fields that a pickled tree structure counts, and builds today's state."""

    def __new__(cls, *fields: Any) -> Any:
        return pkgutil.resolve_name("optimcore.transforms.lbfgs_iterations:LBFGSState")(*fields)


def expired(*args: Any, **keywords: Any) -> NoReturn:
    """Stands for a function of a ready transformation, which was pickled as bytecode."""
    raise ValueError(
        "this transformation was pickled by optimcore 0.1.0 as code, which cannot run here; make "
        "it again, and for an optimizer, call new.load_state_dict(old.state_dict())"
    )


def is_expired(tx: Any) -> bool:
    """Whether a transformation came from such a pickle, and so does not know what it was."""
    members = [tx, *getattr(tx, "__dict__", {}).values()]
    return any(getattr(member, "update", None) is expired for member in members)


_STAND_INS = {
    "Attached": list,
    "LBFGSState": _OldLBFGSState,
    "ParamGroup": _LoneGroup,
    "Whole": collections.namedtuple("Whole", _FIELDS),
    "_rebuilt": lambda *code: expired,
}


def serve_old_names(module_name: str, names: str | None = None) -> None:
    """Let pickles find these names, or any, in a module that no longer has them."""

    def find(name: str) -> Any:
        if name.startswith("__") or (names is not None and name not in names.split()):
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        if name in _MOVED or name in sys.modules["optimcore"].__all__:
            return pkgutil.resolve_name(f"{_MOVED.get(name, 'optimcore')}:{name}")
        return _STAND_INS.get(name, Old)

    vars(sys.modules[module_name])["__getattr__"] = find


class OldModules:
    """The last finder of `sys.meta_path`, and its loader, for the modules that are gone."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        module = name.removeprefix("optimcore.")
        if module == name or (module not in _GONE.split() and ".class_rules." not in module):
            return None
        frame: Any = sys._getframe(1)
        while frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_NAME":
            return None  # An import statement fails; an unpickler calls `__import__`.
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        serve_old_names(module.__name__)


def attributes(optimizer: Any, old: dict[str, Any], group_class: type) -> dict[str, Any]:
    """Return a built optimizer's attributes. Its record waits for `record_of`."""
    for index, group in enumerate(old["_groups"]):
        group.__class__, group.__dict__ = group_class, {"optimizer": optimizer, "index": index}
    dropped = ("_groups", "_hyperparameters", "_needs_care", "_schedulers", "_stepper")
    record = {"version": 0, "stepper": old["_stepper"], "schedulers": old["_schedulers"]}
    return {name: x for name, x in old.items() if name not in dropped} | {
        "_optimizer_record": record
    }


def record_of(stepper: Any) -> dict[str, Any]:
    """Return version 1 of the record."""
    state, parameters, hyperparameters = stepper.state, stepper.parameters, stepper.hyperparameters
    arrays, numbers, others = map(iter, (state.arrays, state.numbers.tolist(), state.others))
    leaves = [
        kind(next(numbers)) if kind in (bool, int, float) else next(arrays if kind else others)
        for kind in state.kinds
    ]
    whole = state.structure.unflatten(leaves)
    owners = state.known_owners | dict(zip(state.paths, state.owners, strict=True))
    cuts, spoiled = vars(state).get("cuts"), vars(stepper).get("_spoiled")
    return {
        "version": 1,
        "rule": None if hyperparameters.rule.source is Old else hyperparameters.rule.source,
        "params": _trees(parameters),
        "grouped": parameters.grouped,
        "names": parameters.names,
        "ambiguous": parameters.ambiguous,
        "specs": [],
        "outdated": stepper.templates is not hyperparameters.templates,
        "hyperparameters": _arguments(hyperparameters),
        "options": vars(stepper.options),
        "state": whole._asdict(),
        "owners": {(whole._fields[path[0]], *path[1:]): i for path, i in owners.items()},
        "shards": cuts and ([part.fields for part in state.parts.values()], cuts, state.are_parts),
        "spoiled": spoiled and str(spoiled),
    }


def keras_attributes(optimizer: Any, old: dict[str, Any], group_class: type) -> dict[str, Any]:
    """As `attributes`, built or not, with version 1 of the record that Keras's classes add."""
    arguments, own = _arguments(old["_hyperparameters"]), old["_own"]
    if old["_variables"]:
        schedulers = [None if x is own else x for x in old["_schedulers"]]
        old = attributes(optimizer, old | {"_schedulers": schedulers}, group_class)
    names = ("name", "variables", "first_iterations", "with_slots")
    record = {name: old.pop(f"_{name}") for name in names} | {"version": 1, "subclass": vars(own)}
    record |= {"options": vars(old.pop("_first_options")), "hyperparameters": arguments}
    ranks = vars(old.pop("_aggregator")) if "_aggregator" in old else {}
    record |= {"comm": ranks["ranks"].comm if ranks else None, "shared": ranks.get("_shared")}
    dropped = ("_hyperparameters", "_indexed", "_own", "_positions", "_ranks")
    return {name: x for name, x in old.items() if name not in dropped} | {"_keras_record": record}


def _arguments(hyperparameters: Any) -> dict[str, Any]:
    saved = {name: vars(hyperparameters)[name] for name in ("defaults", "given", "current")}
    return saved | {"labels": hyperparameters.notes}


def _trees(parameters: Any) -> list[Any]:
    """Objects were taken from the caller's containers once, and those may have changed since."""
    if not parameters.objects or parameters.scalars:
        return list(parameters.trees)
    leaves = (parameters.objects[position] for position in parameters._listed)
    return [x.unflatten(itertools.islice(leaves, x.num_leaves)) for x in parameters._structures]
