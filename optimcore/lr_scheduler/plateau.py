"""The scheduler that watches a metric."""

import math
from collections.abc import Sequence
from typing import Any

from optimcore.arrays import validation
from optimcore.arrays.namespace import is_array
from optimcore.lr_scheduler import groups
from optimcore.lr_scheduler.base import LRScheduler
from optimcore.lr_scheduler.checks import choice
from optimcore.optimizers.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """When a metric has stopped improving, set `lr = max(lr * factor, min_lr)`.

    Args:
        mode: Whether the metric should reach a `"min"` or a `"max"`.
        factor: What a reduction multiplies the rate by.
        patience: The number of epochs without improvement that pass without a reduction.
        threshold: The least change from the best value that counts as an improvement.
        threshold_mode: `"rel"` if `threshold` is a share of the best value's size, or else `"abs"`.
        cooldown: The number of epochs after a reduction that do not count against `patience`.
        min_lr: The lowest rate, or one for each group.
        eps: A reduction of no more than this is not made.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self.optimizer = optimizer
        self.mode = choice("mode", mode, ("min", "max"))
        self.factor: float = validation.decay_rate("factor", factor)
        self.patience = validation.whole("patience", patience)
        self.threshold: float = validation.non_negative("threshold", threshold)
        self.threshold_mode = choice("threshold_mode", threshold_mode, ("rel", "abs"))
        self.cooldown = validation.whole("cooldown", cooldown)
        self.min_lrs = groups.per_group("min_lr", min_lr, optimizer, validation.non_negative)
        self.default_min_lr = None if isinstance(min_lr, list | tuple) else self.min_lrs[0]
        self.eps: float = validation.non_negative("eps", eps)
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = groups.rates(optimizer)
        self._attach()

    @property
    def in_cooldown(self) -> bool:
        """Whether the last reduction is too recent for bad epochs to count."""
        return self.cooldown_counter > 0

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        """Take note of an epoch's result, and reduce the rates if it is time.

        Args:
            metrics: The metric: a number, or an array or tensor with one element. NaN is no
                improvement.
            epoch: What to set `last_epoch` to, if not to one more.
        """
        value = _number(metrics)
        with self._all_or_nothing():
            rates = groups.rates(self.optimizer)
            self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
            self.num_bad_epochs += 1
            if self._improves(value):
                self.best, self.num_bad_epochs = value, 0
            if self.in_cooldown:
                self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
            if self.num_bad_epochs > self.patience:
                self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
                rates = self._reduced(rates)
            self._set_rates(rates)

    def _improves(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        if self.threshold_mode == "rel" and math.isfinite(self.best):
            bar = self.best * (1 + margin if self.best > 0 else 1 - margin)
        else:
            bar = self.best + margin
        return value < bar if self.mode == "min" else value > bar

    def _reduced(self, rates: list[float]) -> list[float]:
        if self.default_min_lr is not None and len(self.min_lrs) != len(rates):
            self.min_lrs = [self.default_min_lr] * len(rates)
        floors = groups.per_group("min_lr", self.min_lrs, self.optimizer, validation.non_negative)
        lower = [max(rate * self.factor, floor) for rate, floor in zip(rates, floors, strict=True)]
        return [new if old - new > self.eps else old for old, new in zip(rates, lower, strict=True)]


def _number(metric: Any) -> float:
    if not is_array(metric):
        metric = getattr(metric, "data", metric)  # A framework's own tensor.
    if is_array(metric) and math.prod(metric.shape) == 1 and hasattr(metric, "item"):
        metric = metric.item()
    return float(validation.real("metrics", metric, "one number", lambda _: True))
