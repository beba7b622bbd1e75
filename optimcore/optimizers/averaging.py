"""Temporarily swap the moving average of the weights into the model."""

import traceback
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


class Averaged:
    """The context manager of `Optimizer.averaged`.

    A signal can arrive before the first statement of `__exit__`, where no `try` covers it. So
    signals are intercepted for the whole block, and held back within these two methods.
    """

    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer = optimizer
        self._trained: list[Array] = []

    def __enter__(self) -> None:
        optimizer = self._optimizer
        self._signals = Interception(self._intercept)
        with optimizer._lock:
            optimizer._refuse_while_busy("averaged")
            stepper = optimizer._stepper
            if stepper.options.average_decay is None:
                raise ValueError(
                    "there is no average; make the optimizer with average_decay=0.999, say"
                )
            average, parameters = stepper.whole_average(), stepper.parameters
            trained = list(map(own_copy, checks.checked_parameters(parameters)))
            try:
                self._signals.start()
                self._swap_in(average, BLOCK)
                self._trained = trained
                self._signals.deliver_held()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *error: Any) -> None:
        try:
            if self._trained:
                with self._optimizer._lock:
                    self._swap_in(self._trained, None)
                self._trained = []
        finally:
            self._signals.stop()

    def _intercept(self, deliver: Deliver, frame: FrameType | None) -> None:
        methods = (Averaged.__enter__.__code__, Averaged.__exit__.__code__)
        self._signals.held.append(deliver)
        if not any(caller.f_code in methods for caller, _ in traceback.walk_stack(frame)):
            self._signals.deliver_held()

    def _swap_in(self, values: list[Array], busy: str | None) -> None:
        parameters = self._optimizer._stepper.parameters
        arrays = checks.checked_parameters(parameters)
        changed = {i: value for i, value in enumerate(values) if value is not None}
        write = parameters.prepare_write(arrays, changed)
        with uninterrupted():
            write()
            self._optimizer._busy = busy
