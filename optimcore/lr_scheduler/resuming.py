"""The rates of a scheduler that is made with a `last_epoch`.

Schedulers that work on the present rate compound, so those that were made for the same epoch are
replayed together from epoch 0.
"""

import math
from typing import Any

from optimcore.lr_scheduler import groups


def resume(scheduler: Any, found: list[float]) -> None:
    """Bring the rates to the scheduler's epoch, given what they were before it was made.

    A rate that is neither the first nor that of the epoch before is left: it is already right, or
    the user or another scheduler has changed it.
    """
    if not type(scheduler).get_lr.__module__.startswith("optimcore."):
        return  # A user's own formula may count its calls.
    optimizer, epoch, own = scheduler.optimizer, scheduler.last_epoch, scheduler._family()
    earlier = [
        other
        for other in optimizer._schedulers
        if getattr(other, "_resumed_from", None) and other.last_epoch == epoch and other not in own
    ]
    if earlier and len(own) == 1 and len(earlier[-1]._resumed_from) == len(found):
        found = earlier[-1]._resumed_from
    if scheduler._compounds:
        present, firsts = groups.rates(optimizer), groups.first_rates(optimizer)
        before, after = _replay([*earlier, scheduler], epoch)
        rows = zip(found, present, firsts, before, after, strict=True)
        scheduler._set_rates(
            [
                known[-1] if any(math.isclose(rate, x) for x in known) else kept
                for rate, kept, *known in rows
            ]
        )
    scheduler._resumed_from = found


def _replay(schedulers: list[Any], epoch: int) -> tuple[list[float], list[float]]:
    """Step from the start to `epoch`, and return the rates of the epoch before, and its own."""
    optimizer = schedulers[0].optimizer
    groups.set_rates(optimizer, groups.first_rates(optimizer))
    for scheduler in schedulers:
        scheduler._rewind()
    for _ in range(epoch):
        before = groups.rates(optimizer)
        for scheduler in schedulers:
            scheduler._advance(None)
    return before, groups.rates(optimizer)
