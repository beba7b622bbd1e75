"""Schedulers that follow a cosine wave."""

import math

from optimcore.arrays import validation
from optimcore.lr_scheduler import groups
from optimcore.lr_scheduler.base import LRScheduler
from optimcore.optimizers.optimizer import Optimizer
from optimcore.schedules.cosine import CosineDecay


def wave(start: float, end: float, length: float, epoch: float) -> float:
    """Go from `start` to `end` in `length` epochs as `cosine_decay_schedule` does, then back."""
    from_crest = abs(math.remainder(epoch, 2 * length))
    return float(CosineDecay(start, end, float(length), 1.0)(from_crest))


class CosineAnnealingLR(LRScheduler):
    """Decay as `lr = eta_min + (initial_lr - eta_min) * (1 + cos(pi * epoch / T_max)) / 2`.

    Each step works from the present rate, and past `T_max` the rate rises again. From Loshchilov
    and Hutter, 2017, "SGDR: stochastic gradient descent with warm restarts".

    Args:
        T_max: The epoch at which the rate is lowest.
        eta_min: The lowest rate.
    """

    _compounds = True

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max: float = validation.real(
            "T_max", T_max, "a finite number above 0", lambda x: 0 < x < math.inf
        )
        self.eta_min: float = validation.non_negative("eta_min", eta_min)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        rates, low = groups.rates(self.optimizer), self.eta_min
        if self._is_initial:
            return rates
        before, now = (wave(1.0, 0.0, self.T_max, self.last_epoch - ago) for ago in (1, 0))
        if before == 0:  # No factor leads out of the trough.
            pairs = zip(rates, self.base_lrs, strict=True)
            return [rate + (base - low) * now for rate, base in pairs]
        return [low + (rate - low) * (now / before) for rate in rates]

    def _add_groups(self, known: int) -> None:
        super()._add_groups(known)
        if self.last_epoch >= self.T_max:  # The factors of a rise would take it far above its rate.
            rates = groups.rates(self.optimizer)[:known] + self._get_closed_form_lr()[known:]
            groups.set_rates(self.optimizer, rates)

    def _get_closed_form_lr(self) -> list[float]:
        return [wave(base, self.eta_min, self.T_max, self.last_epoch) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Decay as `lr = eta_min + (initial_lr - eta_min) * (1 + cos(pi * T_cur / T_i)) / 2`, anew.

    `T_cur` counts the epochs since the last restart, and `T_i` is the length of this cycle. `step`
    also takes a fractional epoch. From Loshchilov and Hutter, 2017, "SGDR: stochastic gradient
    descent with warm restarts".

    Args:
        T_0: The length of the first cycle.
        T_mult: The length of a cycle divided by that of the one before.
        eta_min: The lowest rate.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_0 = self.T_i = validation.whole("T_0", T_0, 1)
        self.T_mult = validation.whole("T_mult", T_mult, 1)
        self.eta_min: float = validation.non_negative("eta_min", eta_min)
        self.T_cur: float = validation.whole("last_epoch", last_epoch, -1)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [wave(base, self.eta_min, self.T_i, self.T_cur) for base in self.base_lrs]

    def _advance(self, epoch: float | None) -> None:
        if epoch is None and self.last_epoch >= 0 and not self._is_initial:
            self.last_epoch += 1
            self.T_cur += 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        else:
            self._go_to(self.last_epoch + 1 if epoch is None else epoch)
        self._set_rates(self.get_lr())

    def _go_to(self, epoch: float) -> None:
        self.last_epoch = math.floor(epoch)
        self.T_cur, self.T_i = epoch % self.T_0 if self.T_mult == 1 else epoch, self.T_0
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
