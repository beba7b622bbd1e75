"""What a checkpoint holds: how it is taken from an optimizer, and put back."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.namespace import Array, dtype_name
from optimcore.checkpoint import buffers, documents, tensor_file
from optimcore.lr_scheduler import arguments
from optimcore.lr_scheduler.base import LRScheduler
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.state import snapshot
from optimcore.optimizers.state.filling import Filling
from optimcore.optimizers.state.flat import FlatState
from optimcore.optimizers.state.stored import Stored
from optimcore.params import checks
from optimcore.params.buffers import by_name

_FORMAT, _VERSION = "optimcore", snapshot.VERSION
_SECTIONS: dict[str, type] = {"params": dict, **snapshot.PARTS, "schedulers": list, "extra": object}
_SINCE_VERSION_2: dict[str, type] = {"settings": dict, "buffers": dict}


def encode(
    optimizer: Optimizer, state: FlatState, extra: Any
) -> tuple[dict[str, Array], dict[str, str]]:
    """Return the tensors and the metadata of a file."""
    parameters = optimizer._stepper.parameters
    arrays = checks.checked_parameters(parameters)
    sections = {
        "params": dict(zip(parameters.names, arrays, strict=True)),
        **snapshot.state_dict(optimizer._stepper, state, keep=lambda leaf: leaf),
        "buffers": {name: buffer.value for name, buffer in by_name(optimizer._buffers).items()},
        "schedulers": list(map(_entry, optimizer._schedulers)),
        "extra": extra,
    }
    tensors: dict[str, Array] = {}
    metadata = {"format": _FORMAT, "version": str(sections.pop("version"))}
    for name, section in sections.items():
        metadata[name] = json.dumps(documents.encode(section, name, tensors))
    return tensors, metadata


def _entry(scheduler: Any) -> dict[str, Any]:
    entry = {"class": type(scheduler).__name__, "state": scheduler.state_dict()}
    made_with = getattr(scheduler, "_made_with", None)
    return entry | {"arguments": made_with} if made_with else entry


def restore(
    optimizer: Optimizer, saved: dict[str, Any], checking: contextlib.AbstractContextManager[Any]
) -> Any:
    """Load what `read` returned, and return its `extra`. What can be refused runs in `checking`."""
    extra, schedulers = documents.map_stored(Stored.whole, (saved["extra"], saved["schedulers"]))
    stepper, filling = optimizer._stepper, Filling()
    with uninterrupted():
        with contextlib.ExitStack() as undo:
            with checking:
                _check_parameters(optimizer, saved["params"])
                _check_schedulers(optimizer._schedulers, schedulers)
                # A model may rebind its weights as it loads, so they are looked up afterwards.
                own = by_name(optimizer._buffers)
                finish = buffers.prepare_load(own, saved.get("buffers", {}), filling, undo)
                arrays = _prepare_parameters(optimizer, saved["params"], filling, finish)
                commit = snapshot.prepare_load(stepper, saved, arrays, filling)
                marks = list(map(set, stepper.hyperparameters.assigned))
                undo.callback(setattr, stepper.hyperparameters, "assigned", marks)
                # Only a scheduler can tell whether a position suits it, so it is loaded on trial.
                for scheduler, entry in zip(optimizer._schedulers, schedulers, strict=True):
                    undo.callback(scheduler.load_state_dict, scheduler.state_dict())
                    scheduler.load_state_dict(entry.get("state"))
            undo.pop_all()
        commit()
        for call in finish:
            call()
    return extra


def read(path: Any, file: tensor_file.Reader, lazily: bool = False) -> dict[str, Any]:
    """Check a file, and return its sections, with their arrays unread.

    With `lazily`, a tensor is checked only when it is read whole.
    """
    version = file.metadata.get("version", "")
    if file.metadata.get("format") != _FORMAT or not version.isdecimal():
        raise ValueError(f"{path} is not a checkpoint; load a file that optimcore.save wrote")
    if int(version) > _VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this optimcore reads up to {_VERSION}; "
            "install a newer one"
        )
    kinds = _SECTIONS | (_SINCE_VERSION_2 if int(version) > 1 else {})
    with reporting_damage(path):
        file.verify_metadata()
        saved = {name: documents.decode(json.loads(file.metadata[name]), file) for name in kinds}
        for name, kind in kinds.items():
            if not isinstance(saved[name], kind):
                raise ValueError(f"its {name!r} is not a {kind.__name__}")
        (file.verify_on_reading if lazily else file.verify_tensors)()
    return saved


@contextlib.contextmanager
def reporting_damage(path: Any) -> Iterator[None]:
    """Blame the file for an error in taking its contents apart."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error}); load an earlier checkpoint") from None


def _check_parameters(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    parameters = optimizer._stepper.parameters
    arrays = checks.checked_parameters(parameters)
    names = set(parameters.names)
    found = [f"parameter {name!r} is extra" for name in saved if name not in names]
    for name, array in zip(parameters.names, arrays, strict=True):
        stored = saved.get(name)
        if name not in saved or (stored is None and array is not None):
            found.append(f"parameter {name!r} is missing")
        elif stored is not None and not (isinstance(stored, Stored) and checks.is_floating(stored)):
            found.append(f"parameter {name!r} is not an array of floats")
        elif array is not None and _form(stored) != _form(array):
            found.append(f"parameter {name!r} has {_form(stored)}, and must have {_form(array)}")
    snapshot.refuse(found)


def _prepare_parameters(
    optimizer: Optimizer, saved: dict[str, Any], filling: Filling, finish: list[Callable[[], None]]
) -> list[Array]:
    """Add to `filling`, and to the calls that follow it. Return an array like each new one."""
    parameters = optimizer._stepper.parameters
    arrays = list(checks.checked_parameters(parameters))
    place = snapshot.place_of_first(arrays)
    for position, (name, array) in enumerate(zip(parameters.names, list(arrays), strict=True)):
        if array is not None:
            new = filling.add(array, saved[name])
        elif saved[name] is not None:
            arrays[position] = new = place.copy(saved[name].whole())
        else:
            continue
        if new is not array:
            finish.append(functools.partial(parameters.write, position, array, new))
    finish += [vector.store for vector in parameters.scalars]
    return arrays


def _form(array: Any) -> str:
    """A parameter of another dtype would lose digits, or its rounding residual."""
    return f"shape {tuple(array.shape)} and dtype {dtype_name(array.dtype)}"


def _check_schedulers(schedulers: list[Any], saved: list[Any]) -> None:
    ours = [type(scheduler).__name__ for scheduler in schedulers]
    theirs = [entry.get("class") if isinstance(entry, dict) else None for entry in saved]
    if ours != theirs:
        snapshot.refuse([f"it has the schedulers {theirs}, and this optimizer has {ours}"])
    for scheduler, entry in zip(schedulers, saved, strict=True):
        if isinstance(scheduler, LRScheduler):  # A Keras subclass's state is listed too.
            for found in arguments.differences(scheduler, entry):
                raise ValueError(f"the checkpoint does not fit this optimizer: {found}")
