"""Schedulers made of other schedulers."""

import bisect
from collections.abc import Sequence

from optimcore.arrays import validation
from optimcore.arrays.wording import brief
from optimcore.lr_scheduler import groups, resuming
from optimcore.lr_scheduler.base import LRScheduler
from optimcore.lr_scheduler.plateau import ReduceLROnPlateau
from optimcore.optimizers.optimizer import Optimizer


class _Combination(LRScheduler):
    def _take(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        name = type(self).__name__
        self._schedulers = list(schedulers)
        if not self._schedulers:
            raise ValueError(f"{name} needs at least one scheduler")
        for index, member in enumerate(self._schedulers):
            if not isinstance(member, LRScheduler):
                raise TypeError(f"schedulers[{index}] must be an LRScheduler, not {brief(member)}")
            if isinstance(member, ReduceLROnPlateau):
                raise ValueError(f"{name} has no metric for ReduceLROnPlateau; step that yourself")
            optimizer = member.optimizer if optimizer is None else optimizer
            if member.optimizer is not optimizer:
                raise ValueError(f"schedulers[{index}] belongs to another optimizer")
        self.optimizer = self._schedulers[0].optimizer
        self._last_lr = groups.rates(self.optimizer)
        self._step_count = 0

    def _attach(self) -> None:
        for member in self._family():
            member._is_new = False  # One warning of an early step is enough.
        self._is_new = not any(member._resumed_from for member in self._family())
        super()._attach()

    def _family(self) -> list[LRScheduler]:
        return [self, *(member for child in self._schedulers for member in child._family())]

    def _group_keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(key for s in self._schedulers for key in s._group_keys()))

    def _advance(self, epoch: float | None) -> None:
        if epoch is None:
            self._step_members()
        elif epoch == 0:  # Its turn has come in a SequentialLR.
            self._start()
        else:
            raise ValueError(f"{type(self).__name__} cannot go to an epoch; call step() without")
        self._last_lr = groups.rates(self.optimizer)

    def _start(self) -> None:
        """Return to the first rates, and take the first step of the members that begin at once."""
        groups.set_rates(self.optimizer, groups.first_rates(self.optimizer))
        for member in self._first_members():
            member._initial_step()

    def _first_members(self) -> list[LRScheduler]:
        raise NotImplementedError

    def _step_members(self) -> None:
        raise NotImplementedError


class SequentialLR(_Combination):
    """Follow several schedulers in turn. Each begins at its own epoch 0.

    Args:
        optimizer: The optimizer of all the schedulers.
        schedulers: The schedulers.
        milestones: The epochs at which the second and the later ones take over, in order.
        last_epoch: The last epoch that is over. The schedulers need not be given it.
    """

    _compounds = True

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._take(schedulers, optimizer)
        self._milestones = [validation.whole("a milestone", epoch) for epoch in milestones]
        if len(self._milestones) != len(self._schedulers) - 1:
            raise ValueError(
                "milestones must have one entry between each two schedulers, "
                f"not {len(self._milestones)} for {len(self._schedulers)} schedulers"
            )
        if self._milestones != sorted(self._milestones):
            raise ValueError(f"milestones must be in increasing order, not {self._milestones}")
        self.last_epoch = validation.whole("last_epoch", last_epoch, -1) + 1
        with self._all_or_nothing():
            for member in self._family():
                member._is_new, member._resumed_from = False, None
                if not isinstance(member, _Combination):
                    # It took its first step when it was made, which is too early for most.
                    member.last_epoch -= 1
            if last_epoch >= 0:
                resuming.resume(self, groups.first_rates(optimizer))
            else:
                self._advance(0)
            self._attach()

    def _rewind(self) -> None:
        for member in self._family():
            if not isinstance(member, ChainedScheduler):
                member.last_epoch = 0 if isinstance(member, SequentialLR) else -1
        self._advance(0)

    def _first_members(self) -> list[LRScheduler]:
        return [self._schedulers[bisect.bisect_right(self._milestones, 0)]]

    def _step_members(self) -> None:
        self.last_epoch += 1
        member = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            member._notice_groups()
            member._advance(0)
        else:
            member.step()


class ChainedScheduler(_Combination):
    """Step several schedulers at each epoch, each working on the rate that the last one left.

    Args:
        schedulers: The schedulers, in order.
        optimizer: Their optimizer, which need not be given.
    """

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        self._take(schedulers, optimizer)
        self._attach()

    def _first_members(self) -> list[LRScheduler]:
        return self._schedulers

    def _step_members(self) -> None:
        for member in self._schedulers:
            member.step()
