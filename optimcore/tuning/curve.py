"""The result of a range test: when it has diverged, the rate that it suggests, and its picture."""

import dataclasses
import functools
import html
import statistics
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Vector: TypeAlias = NDArray[np.float64]

_FIRST, _LAST = 5, 3
"""How many losses stand for the start and for the present, so that no one batch decides."""
_RISE = 3
_MARGIN = 4
"""The least factor between the suggestion and the rate of the lowest loss."""
_ROWS, _BAR = 12, 30


def has_diverged(losses: list[float]) -> bool:
    """Whether the loss has risen by several times its first size, or its fall if that is more."""
    if len(losses) <= _FIRST:
        return False
    first, last = losses[:-_LAST][:_FIRST], losses[-_LAST:]
    size = max(*map(abs, first), max(first) - min(losses))
    return statistics.median(last) > max(first) + _RISE * size


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RangeTest:
    """What `find_lr` found.

    Attributes:
        rates: The rate of each update that was tried.
        losses: The loss that each of those updates started from. All are finite.
        diverged: Whether the test ended because the loss rose or stopped being finite.
    """

    rates: Vector
    losses: Vector
    diverged: bool

    @functools.cached_property
    def _smoothed(self) -> Vector:
        """A running mean that is centred, since one that lags would suggest too high a rate."""
        half, count = len(self.losses) // 25, len(self.losses)
        return np.array([self.losses[max(i - half, 0) : i + half + 1].mean() for i in range(count)])

    @functools.cached_property
    def suggestion(self) -> float | None:
        """A rate to train with, or `None` if the loss fell no more than its noise.

        It is the geometric mean of the rates at which the smoothed loss had made half its fall and
        all of it, but at most a quarter of the second.
        """
        lowest = int(np.argmin(self._smoothed))
        if not lowest:
            return None
        falling = self._smoothed[: lowest + 1]
        top = max(falling[0], np.median(falling))
        bends = np.abs(np.diff(self.losses[: lowest + 1], 2))
        if len(bends) >= _FIRST and top - falling[-1] <= np.median(bends):  # That is noise.
            return None
        halfway = np.flatnonzero(falling >= (top + falling[-1]) / 2)[-1]
        low, high = self.rates[[halfway, lowest]]
        return float(min(np.sqrt(low * high), high / _MARGIN))

    def _limits(self) -> tuple[float, float]:
        """Return the losses worth showing, without the explosion that would flatten the rest."""
        low, lowest = self.losses.min(), int(np.argmin(self._smoothed))
        high = self.losses[: lowest + 1].max() if self.suggestion else self.losses.max()
        room = (high - low) or abs(high) or 1.0
        return low - 0.05 * room, high + 0.3 * room

    def plot(self, ax: Any = None) -> Any:
        """Draw the loss against the rate, on Matplotlib axes or a new figure. Return the axes."""
        if ax is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError("plot() needs Matplotlib: pip install matplotlib") from error
            _, ax = pyplot.subplots(layout="constrained")
        (line,) = ax.plot(self.rates, self.losses, alpha=0.35, label="loss")
        ax.plot(self.rates, self._smoothed, color=line.get_color(), label="smoothed")
        if self.suggestion:
            label = f"suggestion: {self.suggestion:.2g}"
            ax.axvline(self.suggestion, color=line.get_color(), linestyle="--", label=label)
        ax.set(xscale="log", xlabel="learning rate", ylabel="loss", ylim=self._limits())
        ax.legend()
        return ax

    def _summary(self) -> str:
        tried = f"{len(self.rates)} rates from {self.rates[0]:.2g} to {self.rates[-1]:.2g}"
        if self.suggestion:
            end = "then diverged" if self.diverged else "and did not diverge"
            return f"suggestion {self.suggestion:.2g}; tried {tried}, {end}"
        advice = "lower start" if self.diverged else "raise stop"
        return f"no suggestion: the loss did not fall at {tried}; {advice}, or use larger batches"

    def _table(self) -> str:
        shown = set(np.linspace(0, len(self.rates) - 1, _ROWS).round().astype(int).tolist())
        nearest = np.abs(self.rates - self.suggestion).argmin() if self.suggestion else None
        (low, high), lines = self._limits(), [f"{'rate':>8}  {'loss':>10}"]
        for i in sorted(shown if nearest is None else shown | {int(nearest)}):
            bar = "#" * round(_BAR * min((self.losses[i] - low) / (high - low), 1))
            mark = " <- suggestion" * bool(i == nearest)
            lines.append(f"{self.rates[i]:8.1e}  {self.losses[i]:10.4g}  {bar}{mark}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"{self._summary()}\n{self._table()}"

    def _repr_html_(self) -> str:
        return (
            f"<p><b>{html.escape(self._summary())}</b></p><pre>{html.escape(self._table())}</pre>"
        )
