"""Schedulers that raise and lower the rate, and move the momentum the other way."""

import math
from collections.abc import Callable, Sequence

from optimcore.arrays import validation
from optimcore.lr_scheduler import groups
from optimcore.lr_scheduler.base import LRScheduler
from optimcore.lr_scheduler.checks import choice, function
from optimcore.lr_scheduler.cosine import wave
from optimcore.optimizers.optimizer import Optimizer
from optimcore.schedules.piecewise import CURVES

PerGroup = float | Sequence[float]

_LEVELS = ("initial_lr", "max_lr", "min_lr")


class _Cycle(LRScheduler):
    def _take_momenta(
        self, optimizer: Optimizer, cycle: bool, low: PerGroup, high: PerGroup
    ) -> None:
        self.cycle_momentum = bool(cycle)
        self.base_momentums = _numbers("base_momentum", low, optimizer) if cycle else []
        self.max_momentums = _numbers("max_momentum", high, optimizer) if cycle else []
        if cycle:
            rule, key = optimizer._hyperparameters.rule, groups.momentum_key(optimizer)
            # The rule judges both ends now, rather than in the middle of training.
            current = optimizer._hyperparameters.current
            for ends in (self.base_momentums, self.max_momentums):
                for group, (arguments, end) in enumerate(zip(current, ends, strict=True)):
                    value = (end, *arguments[key][1:]) if key == "betas" else end
                    rule.spare(group, {**arguments, key: value})

    def _group_keys(self) -> tuple[str, ...]:
        momentum = (groups.momentum_key(self.optimizer),) if self.cycle_momentum else ()
        return (*super()._group_keys(), *momentum)


def _numbers(name: str, value: PerGroup, optimizer: Optimizer) -> list[float]:
    return groups.per_group(name, value, optimizer, validation.non_negative)


class CyclicLR(_Cycle):
    """Go back and forth in straight lines: `lr = base_lr + (max_lr - base_lr) * height * scale`.

    `height` rises from 0 to 1 and falls again in each cycle. Step it after every update. From
    Smith, 2017, "Cyclical learning rates for training neural networks".

    Args:
        base_lr: The lowest rate, or one for each group.
        max_lr: The rate at a peak of scale 1, or one for each group.
        step_size_up: The length of a rise.
        step_size_down: The length of a fall, if it is another.
        mode: `scale` is 1 for `"triangular"`, halves each cycle for `"triangular2"`, and is
            `gamma**epoch` for `"exp_range"`.
        gamma: See `mode`.
        scale_fn: A function that gives `scale`, in place of `mode`.
        scale_mode: What `scale_fn` is given: the `"cycle"`, from 1, or the `"iterations"`, from 0.
        cycle_momentum: Whether to move the momentum too: `momentum`, `b1` or the first of `betas`.
        base_momentum: The momentum at a peak of the rate, or one for each group.
        max_momentum: The momentum at the lowest rate, or one for each group.
    """

    _per_group = ("_lows", "max_lrs", "base_momentums", "max_momentums")

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._lows = _numbers("base_lr", base_lr, optimizer)
        self.max_lrs = _numbers("max_lr", max_lr, optimizer)
        self.step_size_up: float = validation.real(
            "step_size_up", step_size_up, "a finite number above 0", lambda x: 0 < x < math.inf
        )
        down = step_size_up if step_size_down is None else step_size_down
        self.step_size_down: float = validation.non_negative("step_size_down", down)
        if scale_fn is None:
            choice("mode", mode, ("triangular", "triangular2", "exp_range"))
        self.mode = mode
        self.gamma: float = validation.non_negative("gamma", gamma)
        self._scale_fn = None if scale_fn is None else function("scale_fn", scale_fn)
        self.scale_mode = choice("scale_mode", scale_mode, ("cycle", "iterations"))
        self._take_momenta(optimizer, cycle_momentum, base_momentum, max_momentum)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = list(self._lows)

    def _prepare_groups(self) -> None:
        if self.last_epoch == -1:
            groups.set_rates(self.optimizer, self._lows)
        super()._prepare_groups()

    def _add_groups(self, known: int) -> None:
        super()._add_groups(known)
        self.base_lrs = list(self._lows)

    def _height(self) -> float:
        up, down = self.step_size_up, self.step_size_down
        finished, within = divmod(self.last_epoch, up + down)
        height = within / up if within <= up else (up + down - within) / down
        if self._scale_fn is not None:
            position = int(finished) + 1 if self.scale_mode == "cycle" else self.last_epoch
            return float(height * self._scale_fn(position))
        if self.mode == "exp_range":
            return float(height * self.gamma**self.last_epoch)
        return float(height * 0.5**finished if self.mode == "triangular2" else height)

    def get_lr(self) -> list[float]:
        height = self._height()
        if self.cycle_momentum:
            ends = zip(self.base_momentums, self.max_momentums, strict=True)
            groups.set_momenta(self.optimizer, [high - (high - low) * height for low, high in ends])
        ends = zip(self._lows, self.max_lrs, strict=True)
        return [low + (high - low) * height for low, high in ends]


class OneCycleLR(_Cycle):
    """Rise from `max_lr / div_factor` to `max_lr`, then fall almost to 0.

    Step it after every update. From Smith and Topin, 2019, "Super-convergence: very fast training
    of neural networks using large learning rates".

    Args:
        max_lr: The highest rate, or one for each group.
        total_steps: The length of the cycle. A step beyond it is an error.
        epochs: With `steps_per_epoch`, another way to give `total_steps`.
        steps_per_epoch: See `epochs`.
        pct_start: The share of the cycle in which the rate rises.
        anneal_strategy: `"cos"` for half cosine waves, or `"linear"` for straight lines.
        cycle_momentum: Whether to move the momentum too: `momentum`, `b1` or the first of `betas`.
        base_momentum: The momentum at the highest rate, or one for each group.
        max_momentum: The momentum at both ends, or one for each group.
        div_factor: The highest rate divided by the first.
        final_div_factor: The first rate divided by the last.
        three_phase: Whether to return to the first rate as fast as it rose, as the paper does,
            before the last fall.
    """

    _per_group = ("max_lrs", "base_momentums", "max_momentums")

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self.max_lrs = _numbers("max_lr", max_lr, optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or both epochs and steps_per_epoch")
            per_epoch = validation.whole("steps_per_epoch", steps_per_epoch, 1)
            total_steps = validation.whole("epochs", epochs, 1) * per_epoch
        self.total_steps = validation.whole("total_steps", total_steps, 1)
        self.pct_start: float = validation.fraction("pct_start", pct_start)
        self.anneal_strategy = choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
        self.div_factor: float = validation.positive("div_factor", div_factor)
        self.final_div_factor: float = validation.positive("final_div_factor", final_div_factor)
        self.three_phase = bool(three_phase)
        self._take_momenta(optimizer, cycle_momentum, base_momentum, max_momentum)
        super().__init__(optimizer, last_epoch)

    def _group_keys(self) -> tuple[str, ...]:
        return (*super()._group_keys(), "max_lr", "min_lr")

    def _prepare_groups(self) -> None:
        for group, peak in zip(self.optimizer.param_groups, self.max_lrs, strict=True):
            if self.last_epoch < 0 or not all(key in group for key in _LEVELS):
                group.update(self._levels(peak))

    def _add_groups(self, known: int) -> None:
        for index, group in enumerate(self.optimizer.param_groups[known:], known):
            group.update(self._levels(group.get("max_lr", self.max_lrs[index])))
        super()._add_groups(known)

    def _levels(self, peak: float) -> dict[str, float]:
        first = peak / self.div_factor
        return dict(zip(_LEVELS, (first, peak, first / self.final_div_factor), strict=True))

    def _between(self, first: float, peak: float, last: float) -> float:
        """Return the present value of something that passes through these three."""
        rise = self.pct_start * self.total_steps - 1
        knots = [(0.0, first), (rise, peak), (2 * rise, first), (self.total_steps - 1.0, last)]
        if not self.three_phase:
            del knots[2]
        while len(knots) > 2 and self.last_epoch > knots[1][0]:
            del knots[0]
        (begin, start), (finish, end) = knots[:2]
        if finish <= begin:
            return end
        if self.anneal_strategy == "cos":
            return wave(start, end, finish - begin, self.last_epoch - begin)
        return float(CURVES["linear"](start, end, finish - begin)(self.last_epoch - begin))

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(
                f"OneCycleLR was stepped {self.last_epoch} times, but total_steps is "
                f"{self.total_steps}"
            )
        if self.cycle_momentum:
            ends = zip(self.base_momentums, self.max_momentums, strict=True)
            groups.set_momenta(self.optimizer, [self._between(hi, lo, hi) for lo, hi in ends])
        return [self._between(*(g[key] for key in _LEVELS)) for g in self.optimizer.param_groups]
