"""Train on trial: with a new run in the optimizer's place, and with the model put back after it."""

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import optree

from optimcore.arrays import tensors
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import is_writable
from optimcore.arrays.namespace import is_array
from optimcore.checkpoint.buffers import prepare_load
from optimcore.optimizers import side_effects
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.state.filling import Filling
from optimcore.optimizers.state.flat import LOSS_SCALE, own_copy
from optimcore.params import buffers, checks, clearing, frameworks, sparse_formats
from optimcore.params.parameters import Parameters

T = TypeVar("T")


def check_restorable(parameters: Parameters) -> None:
    """Refuse a model that the first forward pass would change for good."""
    for position, array in enumerate(checks.checked_parameters(parameters)):
        if array is None and not tensors.is_constant(parameters.held(position)):
            raise ValueError(
                f"parameter {parameters.names[position]!r} has no data yet, so it could not be put "
                "back; run one forward pass first"
            )


def on_trial(optimizer: Optimizer, hyperparameters: Hyperparameters, train: Callable[[], T]) -> T:
    """Return `train()`, for which the optimizer has a first state and these hyperparameters.

    Its own state is set aside, and never written to. It skips an update that is not finite.
    """
    own, attributes = optimizer._stepper, dict(vars(optimizer))
    undo = [_weights(own.parameters), _buffers(optimizer._buffers)]
    options = dataclasses.replace(own.options, average_decay=None, skip_nonfinite=True)
    if own.state.evaluates_loss:  # It cannot skip, so the next loss has to tell.
        options = dataclasses.replace(options, skip_nonfinite=False, check_finite=False)

    def put_back() -> None:
        with uninterrupted():
            vars(optimizer).update(attributes)
            for name in vars(optimizer).keys() - attributes:
                del vars(optimizer)[name]
            while undo:
                undo.pop()()

    try:
        with side_effects.undone(own.hyperparameters.rule.source), _forked_generators():
            for parameter in _objects(own.parameters):
                _keep_gradient(parameter, undo)
            trial = optimizer._make_stepper(own.parameters, hyperparameters, options)
            if options.scales_dynamically:
                trial.state.numbers[LOSS_SCALE] = own.loss_scale
            optimizer._stepper = trial
            result = train()
        put_back()
    except BaseException:  # Unlike `finally`, this also covers a signal that precedes `put_back`.
        put_back()
        raise
    return result


def _forked_generators() -> contextlib.AbstractContextManager[Any]:
    """Give PyTorch's generators their states back, since dropout draws from them."""
    if (torch := sys.modules.get("torch")) is None:
        return contextlib.nullcontext()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return torch.random.fork_rng(devices)  # type: ignore[no-any-return]


def _weights(parameters: Parameters) -> Callable[[], None]:
    arrays = enumerate(checks.checked_parameters(parameters))
    kept = {position: own_copy(array) for position, array in arrays if array is not None}
    return lambda: parameters.prepare_write(checks.checked_parameters(parameters), kept)()


def _buffers(trees: Any) -> Callable[[], None]:
    kept = {name: optree.tree_map(own_copy, x.value) for name, x in buffers.by_name(trees).items()}

    def put_back() -> None:
        filling = Filling()
        rebinds = prepare_load(buffers.by_name(trees), kept, filling, contextlib.ExitStack())
        filling.write()
        for rebind in rebinds:
            rebind()

    return put_back


def _objects(parameters: Parameters) -> list[Any]:
    nested = (x.members if type(x) is frameworks.Scalars else [x] for x in parameters.objects or ())
    return [parameter for members in nested for parameter in members]


def _keep_gradient(parameter: Any, undo: list[Callable[[], None]]) -> None:
    """A closure may replace a gradient, or write into it."""
    held, adapter = getattr(parameter, "grad", None), frameworks.registered_adapter(parameter)
    array = adapter.pair(parameter)[1] if adapter else frameworks.unwrapped(held)
    undo.append(functools.partial(_rebind_gradient, parameter, held, array))
    if sparse_formats.is_sparse(array):
        with contextlib.suppress(AttributeError):
            parameter.grad = copy.deepcopy(held)
    elif is_array(array) and is_writable(array):
        undo.append(functools.partial(_write, array, own_copy(array)))


def _write(array: Any, values: Any) -> None:
    with tensors.writing(array):
        array[...] = values


def _rebind_gradient(parameter: Any, held: Any, array: Any) -> None:
    if getattr(parameter, "grad", None) is not held:
        with contextlib.suppress(AttributeError):  # Some frameworks let nobody set it.
            parameter.grad = held
    if adapter := frameworks.registered_adapter(parameter):
        if array is None and adapter.clear:
            adapter.clear(parameter)
    elif array is None and parameter.grad is not None:
        clearing.clear_gradient(parameter)
    elif frameworks.can_write_gradient(parameter) and frameworks.unwrapped(held) is not array:
        frameworks.write_gradient(parameter, array)
