"""Schedulers that ask a function of yours."""

from collections.abc import Callable, Sequence

from optimcore.lr_scheduler import groups
from optimcore.lr_scheduler.base import LRScheduler
from optimcore.lr_scheduler.checks import function
from optimcore.optimizers.optimizer import Optimizer

Factor = Callable[[int], float]


class _ByFunction(LRScheduler):
    _per_group = ("lr_lambdas",)

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        self.lr_lambdas = groups.per_group("lr_lambda", lr_lambda, optimizer, function)
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: list[float]) -> list[float]:
        pairs = zip(rates, self.lr_lambdas, strict=True)
        return [rate * factor(self.last_epoch) for rate, factor in pairs]


class LambdaLR(_ByFunction):
    """Scale the first rate: `lr = initial_lr * lr_lambda(epoch)`.

    Args:
        lr_lambda (Callable | list): A function of the epoch, or one for each group.
    """

    def get_lr(self) -> list[float]:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_ByFunction):
    """Scale the present rate at each epoch after the first: `lr *= lr_lambda(epoch)`.

    The arguments are `LambdaLR`'s.
    """

    _compounds = True

    def get_lr(self) -> list[float]:
        rates = groups.rates(self.optimizer)
        return rates if self._is_initial else self._scaled(rates)
