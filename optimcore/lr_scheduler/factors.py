"""Schedulers that multiply the present rate, and so combine with each other."""

import bisect
from collections.abc import Iterable

from optimcore.arrays import validation
from optimcore.lr_scheduler import groups
from optimcore.lr_scheduler.base import LRScheduler
from optimcore.optimizers.optimizer import Optimizer
from optimcore.schedules.exponential import Exponential
from optimcore.schedules.polynomial import linear_schedule, polynomial_schedule


class _Factor(LRScheduler):
    """Each step multiplies the rates by `_change`, which comes to `_share` of the first rates."""

    _compounds = True

    def _change(self, epoch: int) -> float:
        raise NotImplementedError

    def _share(self, epoch: float) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        is_resuming = self._is_initial and self.last_epoch > 0
        change = 1.0 if is_resuming else self._change(self.last_epoch)
        return [rate * change for rate in groups.rates(self.optimizer)]

    def _get_closed_form_lr(self) -> list[float]:
        share = self._share(self.last_epoch)
        return [rate * share for rate in self.base_lrs]


class StepLR(_Factor):
    """Decay in even jumps: `lr = initial_lr * gamma**(epoch // step_size)`.

    Args:
        step_size: The number of epochs between two jumps.
        gamma: The factor of each jump.
    """

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size = validation.whole("step_size", step_size, 1)
        self.gamma: float = validation.non_negative("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma if epoch > 0 and epoch % self.step_size == 0 else 1.0

    def _share(self, epoch: float) -> float:
        return float(Exponential(1.0, self.step_size, self.gamma, staircase=True)(epoch))


class MultiStepLR(_Factor):
    """Decay in jumps at chosen epochs: `lr = initial_lr * gamma**(milestones reached)`.

    Args:
        milestones: The epochs. One that is listed twice counts twice.
        gamma: The factor of each jump.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones = sorted(validation.whole("a milestone", epoch) for epoch in milestones)
        self.gamma: float = validation.non_negative("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma ** self.milestones.count(epoch)

    def _share(self, epoch: float) -> float:
        return self.gamma ** bisect.bisect_right(self.milestones, epoch)


class ExponentialLR(_Factor):
    """Decay at every epoch: `lr = initial_lr * gamma**epoch`.

    Args:
        gamma: The factor.
    """

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma: float = validation.non_negative("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        return 1.0 if self._is_initial else self.gamma

    def _share(self, epoch: float) -> float:
        return float(Exponential(1.0, 1.0, self.gamma)(epoch))


class ConstantLR(_Factor):
    """Begin with `lr = initial_lr * factor`, and later return to `initial_lr`.

    Args:
        factor: The share of the rate to begin with.
        total_iters: The epoch at which the whole rate returns.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1.0 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.factor: float = validation.fraction("factor", factor)
        self.total_iters = validation.whole("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.factor == 0 and 0 < self.last_epoch == self.total_iters:
            return self._get_closed_form_lr()  # No factor brings a rate back from 0.
        return super().get_lr()

    def _change(self, epoch: int) -> float:
        if epoch == 0:
            return self.factor
        return 1 / self.factor if epoch == self.total_iters else 1.0

    def _share(self, epoch: float) -> float:
        return self.factor if epoch < self.total_iters else 1.0


class LinearLR(_Factor):
    """Go in a straight line from `initial_lr * start_factor` to `initial_lr * end_factor`.

    Args:
        start_factor: The share of the rate at epoch 0.
        end_factor: The share at the end.
        total_iters: The epoch at which the line ends.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1.0 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor: float = validation.real(
            "start_factor", start_factor, "a number in (0, 1]", lambda x: 0 < x <= 1
        )
        self.end_factor: float = validation.fraction("end_factor", end_factor)
        self.total_iters = validation.whole("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        if epoch == 0:
            return self.start_factor
        if epoch > self.total_iters:
            return 1.0
        return self._share(epoch) / self._share(epoch - 1)

    def _share(self, epoch: float) -> float:
        # Measured from the start, so that a tiny `start_factor` is not lost in rounding.
        done = linear_schedule(0.0, 1.0, self.total_iters)(epoch)
        return float(self.start_factor * (1 - done) + self.end_factor * done)


class PolynomialLR(_Factor):
    """Decay to 0: `lr = initial_lr * (1 - epoch / total_iters)**power`.

    Args:
        total_iters: The epoch at which the rate reaches 0.
        power: The exponent.
    """

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters = validation.whole("total_iters", total_iters)
        self.power: float = validation.non_negative("power", power)
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        if self._is_initial or epoch > self.total_iters:
            return 1.0
        left = self.total_iters - epoch
        return float((left / (left + 1)) ** self.power)

    def _share(self, epoch: float) -> float:
        return float(polynomial_schedule(1.0, 0.0, self.power, self.total_iters)(epoch))
