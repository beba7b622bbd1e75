"""Temporarily swap the moving average of the weights into the model."""

import contextlib
from collections.abc import Callable, Iterator

from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.namespace import Array
from optimcore.optimizers.state.flat import own_copy
from optimcore.optimizers.step.stepper import Stepper
from optimcore.params import checks


@contextlib.contextmanager
def swapped_in(stepper: Stepper, announce: Callable[[bool], None]) -> Iterator[None]:
    """Hold the average in the parameters. `announce` is told whether they do, at each swap."""
    parameters = stepper.parameters
    if stepper.options.average_decay is None:
        raise ValueError("there is no average; make the optimizer with average_decay=0.999, say")
    average = stepper.whole_average()
    trained = list(map(own_copy, checks.checked_parameters(parameters)))

    def swap_in(values: list[Array], is_averaged: bool) -> None:
        with uninterrupted():
            arrays = checks.checked_parameters(parameters)
            for position, (array, value) in enumerate(zip(arrays, values, strict=True)):
                if value is not None:
                    parameters.write(position, array, own_copy(value, like=array))
            announce(is_averaged)

    try:
        swap_in(average, True)
        yield
    finally:
        swap_in(trained, False)
