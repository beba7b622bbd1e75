"""One figure of a harder case, and the two ways of getting one from contestants."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import timing
from benchmarks.contestants import Timed
from benchmarks.text import duration


@dataclass(frozen=True)
class Measurement:
    case: str
    detail: str
    value: float
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"at least {self.at_least:g}"
        return "" if self.at_most is None else f"at most {self.at_most:g}"

    @property
    def verdict(self) -> str:
        if self.at_least is not None:
            return "yes" if self.value >= self.at_least else "no"
        return "" if self.at_most is None else "yes" if self.value <= self.at_most else "no"


def named(name: str, contestant):
    contestant.name = name
    return contestant


def _medians(contestants: Sequence[Timed], effort: timing.Effort) -> dict[str, float]:
    rounds = timing.time_in_rounds(contestants, effort)
    return {name: statistics.median(seconds) for name, seconds in rounds.items()}


def speed_up(case: str, ours, peers, effort: timing.Effort, at_least=None, same_weights=True):
    """The fastest peer's time over ours."""
    if same_weights:
        timing.check_same_weights([ours, *peers])
    seconds = _medians([ours, *peers], effort)
    own = seconds.pop(ours.name)
    fastest = min(seconds, key=seconds.__getitem__)
    detail = f"{duration(own)}; {fastest} {duration(seconds[fastest])}"
    return Measurement(case, detail, seconds[fastest] / own, "x faster", at_least=at_least)


def cost(case: str, ours, baseline, effort: timing.Effort, at_most: float):
    """Our time over that of an easier case of ours."""
    own, easier = _medians([ours, baseline], effort).values()
    detail = f"{duration(own)}; {baseline.name} {duration(easier)}"
    return Measurement(case, detail, own / easier, "x the time", at_most=at_most)
