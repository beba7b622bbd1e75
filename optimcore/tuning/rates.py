"""One rate for a whole optimizer, whose groups and overrides keep their ratios."""

import dataclasses
from typing import Any

from optimcore.arrays import validation
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.rule import Rule

_STEPS_AHEAD = (0, *(2**power for power in range(21)))
"""Where a schedule that is still 0 is asked for its ratios."""


class Dial:
    """Sets the rates in `hyperparameters`, a copy of those given, which runs `rule`."""

    def __init__(self, given: Hyperparameters, rule: Rule, step: int) -> None:
        if rule.rate is None:
            why = "is a ready transformation" if rule.is_ready else "has no lr or learning_rate"
            raise ValueError(
                f"find_lr has no rate to set, because the rule {why}; pass a function and its "
                "hyperparameters, as in Optimizer(params, optimcore.adam, {'learning_rate': 1e-3})"
            )
        self._name = name = rule.rate
        groups, overrides = range(len(given.given)), given.overrides.given
        own = {position: x[name] for position, x in enumerate(overrides) if name in x}
        rates = [given.value(group, name) for group in groups]
        if not any(callable(x) or _at(x, step) for x in rates):  # A scheduler's warm-up.
            rates = [labels.get("initial_lr", 0.0) for labels in given.labels]
        step = next(
            (
                step + n
                for n in _STEPS_AHEAD
                if all(_at(x, step + n) for x in filter(callable, rates))
            ),
            step,
        )
        values = [_at(x, step) for x in rates]
        values = values if any(values) else [1.0] * len(values)
        unit = next(filter(None, values))
        self._of_groups = [value / unit for value in values]
        self._of_overrides = {position: _at(x, step) / unit for position, x in own.items()}
        self.hyperparameters = given.copy(rule)

    def turn_to(self, rate: float) -> None:
        """Give this rate to the first group that had one other than 0."""
        hyperparameters, name = self.hyperparameters, self._name
        if self._of_overrides:
            overrides = hyperparameters.overrides
            given, current = (tuple(map(dict, x)) for x in (overrides.given, overrides.current))
            for position, ratio in self._of_overrides.items():
                given[position][name] = current[position][name] = rate * ratio
            hyperparameters.store_overrides(
                dataclasses.replace(overrides, given=given, current=current)
            )
        for group, ratio in enumerate(self._of_groups):
            hyperparameters.assign_rate(range(group, group + 1), rate * ratio, 0)


def _at(rate: Any, step: int) -> float:
    value = validation.scheduled_rate(rate, step, each=True) if callable(rate) else rate
    if validation.has_axes(value):
        raise ValueError("find_lr tries one rate at a time, so the rate cannot be an array")
    return 0.0 if value is None else float(value)
