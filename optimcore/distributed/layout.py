"""What a rank works out once for its parameters, so that each step need not."""

import functools
from typing import Any

import numpy as np

from optimcore.arrays.memory import HOST
from optimcore.arrays.namespace import Array
from optimcore.distributed import invariants
from optimcore.distributed.buckets import Buckets
from optimcore.distributed.messages import Messages
from optimcore.distributed.ranks import Ranks, Summary
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.state.flat import FlatState
from optimcore.params import checks, sparse


class Layout:
    """It holds for the step function and the `specs` that a state was made for.

    Attributes:
        invariants: What the ranks must agree on, of all that seldom changes.
        arrays: The parameters, as they were last checked in full.
    """

    def __init__(self, state: FlatState, hyperparameters: Hyperparameters, ranks: Ranks) -> None:
        self.function = state.function
        self.specs: list[Any] = state.specs
        self._names, self._cuts = state.parameters.names, state.cuts
        self._messages = Messages(ranks)
        self.invariants = Summary(
            invariants.of_rule(hyperparameters, state.function.options)
            | invariants.of_parameters(self._names, self.specs)
            | {"each parameter's group": state.parameters.group_of, "the shards": self._cuts}
        )
        self.arrays: list[Array] = [None] * len(self.specs)

    @functools.cached_property
    def buckets(self) -> Buckets:
        """The messages of a step."""
        return Buckets(self._messages, self.specs, self._cuts)

    def has_checked(self, data: list[Any]) -> bool:
        """Whether the parameters are still `arrays`, and those still as they were."""
        return all(
            x is before and _is_like(x, spec) and x.flags.writeable
            for x, before, spec in zip(data, self.arrays, self.specs, strict=True)
        )

    def checked_gradients(self, gradients: list[Any]) -> list[Array]:
        """Return them as arrays. One that is just like its parameter needs no closer look."""
        return [
            x if _is_like(x, spec) else sparse.checked_dense(name, x, spec)
            for name, x, spec in zip(self._names, gradients, self.specs, strict=True)
        ]


def _is_like(value: Any, spec: checks.Spec) -> bool:
    shape, dtype, place = spec
    is_numpy = type(value) is np.ndarray and place is HOST
    return bool(is_numpy and value.shape == shape and value.dtype == dtype)
