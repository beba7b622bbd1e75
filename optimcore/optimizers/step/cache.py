"""The cache of compiled steps, and the one key that says whether a step is valid."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from optimcore.fusion.sandbox.guards import Guards
from optimcore.optimizers.step.function import StepFunction
from optimcore.params.checks import Spec

if TYPE_CHECKING:
    from optimcore.optimizers.step.fused import CompiledStep

Entry: TypeAlias = "CompiledStep | EagerStep"
_MOST_ENTRIES = 4


class StepKey(NamedTuple):
    """All that a trace depends on, but for what a user's code reads, which its entry guards.

    The first three change only with the state.

    Attributes:
        function: The parameters' tree, the rule, its static arguments and the options.
        params: Each parameter's shape, dtype and place, or `None` if it has no data yet.
        state: The form of the state.
        gradient_dtypes: The dtype in which each gradient is read.
        extras: The form of the step's keywords.
        sparse: The positions of the gradients that are sparse.
    """

    function: StepFunction
    params: list[Spec | None]
    state: Any
    gradient_dtypes: list[Any]
    extras: Any
    sparse: tuple[int, ...] = ()


class EagerStep(NamedTuple):
    """The entry of a step that could not be traced."""

    key: StepKey
    guards: Guards
    reason: str
    traces: int = 0


class StepCache:
    """The last few steps, the most recently used first. Keys hold lists, so they are not hashed."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._evicted_traces = 0

    def get(self, key: StepKey) -> "Entry | None":
        """Return the entry for `key` whose guards hold, if there is one."""
        return next((x for x in self.entries if x.key == key and x.guards.hold()), None)

    def put(self, entry: Entry) -> None:
        """Make `entry` the most recent, in place of any other that has its guards."""
        others = [x for x in self.entries if x is not entry]
        kept = [x for x in others if x.guards is not entry.guards][: _MOST_ENTRIES - 1]
        self._evicted_traces += sum(x.traces for x in others) - sum(x.traces for x in kept)
        self.entries = [entry, *kept]

    @property
    def traces(self) -> int:
        """The number of plans traced so far."""
        return self._evicted_traces + sum(entry.traces for entry in self.entries)
