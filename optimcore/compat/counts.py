"""The one count of steps that the drop-ins let a user assign."""

from optimcore.optimizers.step.stepper import Stepper

COUNTS = ("steps", "iterations", "count", "t")


def write_count(stepper: Stepper, count: int) -> None:
    """Set the optimizer's count, and those that its rule keeps for all parameters."""
    state = stepper.current_state()
    leaves = [
        count if address.parameter is None and address.of_group().key in COUNTS else leaf
        for address, leaf in zip(state.addresses, state.leaves(), strict=True)
    ]
    state.numbers[:] = state.split(leaves)[1]
