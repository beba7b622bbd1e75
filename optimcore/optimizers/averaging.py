"""Temporarily swap an average of the weights into the model."""

import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from optimcore.arrays.interrupts import Deliver, Interception, uninterrupted
from optimcore.arrays.namespace import Array
from optimcore.optimizers.state.flat import own_copy
from optimcore.params import checks

if TYPE_CHECKING:
    from optimcore.optimizers.optimizer import Optimizer

BLOCK = (
    "inside `with optimizer.averaged()`, where the parameters hold the average; leave that block "
    "first"
)


Swaps = tuple[Callable[[], None], Callable[[], None]]
"""The functions that put an average in place, and that take it out again."""


class Averaged:
    """The context manager of `Optimizer.averaged`. `prepare` checks, allocates and gives the swaps.

    A signal can arrive before the first statement of `__exit__`, where no `try` covers it. So
    signals are intercepted for the whole block, and held back within these two methods.
    """

    def __init__(self, optimizer: "Optimizer", prepare: Callable[[], Swaps]) -> None:
        self._lock, self._prepare = optimizer._lock, prepare
        self._swap_out: Callable[[], None] | None = None

    def __enter__(self) -> None:
        self._signals = Interception(self._intercept)
        with self._lock:
            swap_in, swap_out = self._prepare()
            try:
                self._signals.start()
                swap_in()
                self._swap_out = swap_out
                self._signals.deliver_held()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *error: Any) -> None:
        try:
            if self._swap_out:
                with self._lock:
                    self._swap_out()
                self._swap_out = None
        finally:
            self._signals.stop()

    def _intercept(self, deliver: Deliver, frame: FrameType | None) -> None:
        methods = (Averaged.__enter__.__code__, Averaged.__exit__.__code__)
        self._signals.held.append(deliver)
        if not any(caller.f_code in methods for caller, _ in traceback.walk_stack(frame)):
            self._signals.deliver_held()


def of_moving_average(optimizer: "Optimizer") -> Swaps:
    """Return the swaps for the average of `average_decay`."""
    optimizer._refuse_while_busy("averaged")
    stepper = optimizer._stepper
    if stepper.options.average_decay is None:
        raise ValueError("there is no average; make the optimizer with average_decay=0.999, say")
    arrays = checks.checked_parameters(stepper.parameters)
    average = stepper.of_own_state(lambda weights, own: own.get("average", weights), arrays)
    moved = {i: x for i, x in enumerate(average) if x is not arrays[i]}
    trained = {i: own_copy(x) for i, x in enumerate(arrays) if x is not None}
    return partial(write, optimizer, moved, BLOCK), partial(write, optimizer, trained, None)


def write(optimizer: "Optimizer", weights: dict[int, Array], busy: str | None) -> None:
    """Give the parameters at these positions new values, and say why a step must wait, if so."""
    parameters = optimizer._stepper.parameters
    commit = parameters.prepare_write(checks.checked_parameters(parameters), weights)
    with uninterrupted():
        commit()
        optimizer._busy = busy
