"""Keras's way with several ranks: each call may sum its gradients before anything else."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from optimcore.arrays.memory import place_of, to_numpy
from optimcore.arrays.namespace import Array
from optimcore.arrays.sparse import Rows
from optimcore.compat.keras import gradients, rows
from optimcore.compat.keras.configuration import Configurable
from optimcore.distributed import invariants
from optimcore.distributed.buckets import Buckets
from optimcore.distributed.messages import Messages
from optimcore.distributed.ranks import Ranks
from optimcore.distributed.start import refuse_unmatched, take_first_ranks
from optimcore.params import sparse
from optimcore.params.parameters import Parameters


class Aggregator:
    """Sums gradients over the ranks. At its first sum, a variable takes rank 0's value.

    Attributes:
        shared: The variables that have taken it.
        listed: All variables of a step with hooks, which see only those with a gradient.
    """

    def __init__(self, comm: Any, shared: list[Any]) -> None:
        self.ranks = Ranks(comm)
        self.shared = shared
        self.listed: list[Any] = []
        self._buckets: tuple[list[Any], Buckets] | None = None

    def summed(self, optimizer: Configurable, pairs: Iterable[Any]) -> list[tuple[Array, Any]]:
        """Return the pairs with their sums. A gradient is `None` only if it is on every rank."""
        ranks = self.ranks
        with ranks.together("apply_gradients") as known:
            optimizer._refuse_while_averaged("apply_gradients")
            grads, parameters = _in_common_order(optimizer, *gradients.paired(pairs))
            specs = gradients.checked_specs(parameters)
            refuse_unmatched(parameters, specs)
            grads = list(map(sparse.checked, parameters.names, grads, specs))
            hyperparameters, count = optimizer._hyperparameters, optimizer._count()
            hyperparameters.follow_schedules(count)
            known |= invariants.of_parameters(parameters.names, specs) | {"iterations": count}
            known |= invariants.of_rule(hyperparameters, optimizer._options())
            known |= invariants.of_dynamic_args(hyperparameters)
            variables, shared = parameters.trees[0], set(map(id, self.shared))
            new = [i for i, variable in enumerate(variables) if id(variable) not in shared]
            known["the positions of the new variables"] = new
        flags = [grad is not None for grad in grads] + [type(grad) is Rows for grad in grads]
        present, are_sparse = np.split(ranks.total(flags), 2)
        if new and present.any():
            ranks.share_cpus()
            take_first_ranks(ranks, parameters, new)
            self.shared += [variables[position] for position in new]
        if self._buckets is None or self._buckets[0] != specs:
            self._buckets = specs, Buckets(Messages(ranks), specs, [])
        sums = list(self._buckets[1].sum(list(map(rows.dense, grads, variables)), None, 1.0))
        for position in np.flatnonzero((are_sparse == present) & (present > 0)):
            sums[position] = self._listed_anywhere(grads[position], sums[position])
        return [(x if n else None, v) for x, n, v in zip(sums, present, variables, strict=True)]

    def _listed_anywhere(self, own: Rows | None, total: Array) -> Rows:
        """Return the rows of a sum that some rank has listed, which a lazy step needs to know."""
        is_listed = np.zeros(total.shape[0], bool)
        if own is not None:
            is_listed[to_numpy(own.indices)] = True
        place = place_of(total)
        indices = place.copy(np.flatnonzero(self.ranks.total(is_listed)))
        with place.activated():
            return Rows(indices, place.xp.take(total, indices, axis=0))


def _in_common_order(
    optimizer: Configurable, grads: list[Array], variables: list[Any]
) -> tuple[list[Array], Parameters]:
    """Where the listed order may differ between ranks, take that of a model given to `build`."""
    parameters = Parameters([variables], grouped=False)
    if (
        parameters.ambiguous
        and optimizer._variables
        and not optimizer._stepper.parameters.ambiguous
    ):
        by_id = dict(zip(map(id, variables), grads, strict=True))
        known = [variable for variable in optimizer._variables if id(variable) in by_id]
        if len(known) == len(variables):
            grads, parameters = [by_id[id(x)] for x in known], Parameters([known], grouped=False)
            parameters.ambiguous = False
    return grads, parameters
