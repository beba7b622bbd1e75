"""Every rank holds the whole state, and takes the same step with the ranks' mean gradient."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from optimcore import tree
from optimcore.distributed import facts
from optimcore.distributed.buckets import Buckets
from optimcore.distributed.messages import Messages
from optimcore.distributed.ranks import Ranks, SpoiledWindow, Summary
from optimcore.interrupts import uninterrupted
from optimcore.memory import HOST, numpy_dtype, place_of, to_numpy
from optimcore.namespace import Array, dtype_name, is_array
from optimcore.optimizers import checks
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.options import Options
from optimcore.optimizers.parameters import Parameters
from optimcore.optimizers.rule import is_real
from optimcore.optimizers.runner import Runner
from optimcore.optimizers.state import PENDING, State
from optimcore.optimizers.stepper import NO_GRADIENT, Inspected, Stepper
from optimcore.optimizers.stored import Stored


class Layout:
    """What is worked out once for a stepper's parameters and state."""

    def __init__(self, stepper: "ReplicatedStepper") -> None:
        self.specs: list[Any] = stepper.specs
        self._messages, state = Messages(stepper.ranks), stepper.state
        self._cuts = state.cuts
        self.facts = Summary(
            facts.of_rule(stepper.hyperparameters, stepper.options)
            | facts.of_parameters(stepper.parameters.names, self.specs)
            | {"each parameter's group": stepper.parameters.group_of, "the shards": state.cuts}
        )
        self.arrays: list[Array] = []

    @functools.cached_property
    def buckets(self) -> Buckets:
        """The messages of a step."""
        return Buckets(self._messages, self.specs, self._cuts)


class ReplicatedStepper(Stepper):
    """Micro-batches stay on their rank. The call that applies them checks, agrees, sums and steps.

    All that can fail on one rank alone comes before the agreement, and all that changes after it.
    """

    def __init__(
        self,
        ranks: Ranks,
        parameters: Parameters,
        hyperparameters: Hyperparameters,
        options: Options,
    ) -> None:
        self.ranks = ranks
        self._layout: Layout | None = None
        self._spoiled: Exception | None = None
        # Micro-batches come in the parameters' dtype and shape, and sums may not.
        self._micro_batches = Runner()
        with ranks.together("the constructor") as known:
            super().__init__(parameters, hyperparameters, options)
            known |= self._vetted()
        ranks.share_cpus()
        del self.state  # It may have been made from this rank's own parameters.
        take_first_ranks(ranks, parameters, range(len(parameters.names)))
        super().__init__(parameters, hyperparameters, options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_layout": None}

    def reconfigure(self, **parts: Any) -> None:
        """As `Stepper.reconfigure`. New parameters are rank 0's, and make the call collective."""
        if "parameters" in parts:
            with self.ranks.together("add_param_group") as known:
                known |= self._reconfigured(parts)._vetted()
            parameters = parts["parameters"]
            new = range(len(self.parameters.names), len(parameters.names))
            take_first_ranks(self.ranks, parameters, new)
        super().reconfigure(**parts)

    def state_for(
        self, arrays: list[Array], hyperparameters: Hyperparameters, old: State | None
    ) -> State:
        """As `Stepper.state_for`."""
        refuse_unmatched(self.parameters, arrays)
        return super().state_for(arrays, hyperparameters, old)

    def _vetted(self) -> dict[str, Any]:
        """Refuse a rule that cannot be spread over ranks, and return `facts`."""
        return self.facts()

    def facts(self) -> dict[str, Any]:
        """Return what must be the same on every rank."""
        return {
            "the number of steps": self.steps,
            "the number of micro-batches": int(self.state.numbers[PENDING]),
            "the loss scale": self.loss_scale,
            "layout": self.layout().facts,
            **facts.of_settings(self.hyperparameters),
        }

    def layout(self) -> Layout:
        """Return the layout for the parameters as they were last inspected."""
        if self._layout is None or self._layout.specs is not self.specs:
            self._layout = Layout(self)
        return self._layout

    def _is_micro_batch(self) -> bool:
        return bool(self.state.numbers[PENDING] + 1 < self.options.update_every)

    def fail(self, error: Exception) -> None:
        """Raise on all ranks, now or, since they do not listen before, at the window's end."""
        if self._is_micro_batch():
            self._spoiled = self._spoiled or error
            self.state.numbers[PENDING] += 1
        else:
            self._agree({}, error)

    def _agree(self, known: dict[str, Any], error: Exception | None) -> None:
        if self._spoiled:
            error = SpoiledWindow(f"a micro-batch failed, and its window is lost: {self._spoiled}")
            error.__cause__ = self._spoiled
        try:
            self.ranks.agree(known, error)
        except SpoiledWindow:
            self._empty_window()
            raise

    def _empty_window(self) -> None:
        state = self.state
        whole = state.whole()._replace(pending=0)
        emptied = whole._replace(seen=tree.map(lambda _: False, whole.seen))
        state.numbers[:], self._spoiled = state.split(tree.leaves(emptied))[1], None

    def restore(self, loaded: Inspected) -> None:
        """As `Stepper.restore`."""
        self._spoiled = None
        super().restore(loaded)

    def step(self, values: list[Any], extra: dict[str, Any] | None, is_batch: bool = True) -> None:
        """As `Stepper.step`."""
        if is_batch and self._is_micro_batch():
            try:
                self._micro_batches.step(self, values, None, True)
            except Exception as error:
                self.fail(error)
            return

        known: dict[str, Any] = {"the call": "step" if is_batch else "flush"}
        extra, data = dict(extra or {}), values[: len(values) // 2]
        try:
            gradients = self._checked(data, values[len(data) :])
            known |= self.facts() | _facts_of_keywords(extra)
            loss = [float(extra["value"])] if "value" in extra else []
        except Exception as error:
            self._agree(known, error)
        self._agree(known, None)

        earlier = self._window()
        held = zip(gradients, earlier or gradients, strict=True)
        totals = self.ranks.total([x is not None or y is not None for x, y in held] + loss).tolist()
        if loss:
            extra["value"] = totals.pop() / self.ranks.size
        if not any(totals):
            if is_batch:
                warnings.warn(NO_GRADIENT, RuntimeWarning, stacklevel=3)
            self._empty_window()
            return
        sums = self.layout().buckets.sum(gradients, earlier, self.loss_scale)
        self._apply(
            data, [x if n else None for x, n in zip(sums, totals, strict=True)], extra, is_batch
        )

    def _apply(
        self, data: list[Any], sums: list[Array], extra: dict[str, Any], is_batch: bool
    ) -> None:
        self.runner.step(self, data + sums, extra, is_batch)

    def _checked(self, data: list[Any], gradients: list[Any]) -> list[Array]:
        """Check all that a step would, without the cost of that while it is all as before."""
        layout = self._layout
        is_as_before = (
            layout is not None
            and layout.specs is self.specs
            and self.templates is self.hyperparameters.templates
            and len(layout.arrays) == len(data)
            and all(
                x is before
                and type(x) is np.ndarray
                and x.flags.writeable
                and x.shape == shape
                and x.dtype == dtype
                for x, before, (shape, dtype, _) in zip(
                    data, layout.arrays, layout.specs, strict=True
                )
            )
        )
        if not is_as_before:
            inspected = self.inspect(data)
            self.adopt(inspected)
            self.layout().arrays = inspected.arrays
        return checked_gradients(self.parameters.names, gradients, self.specs)

    def _window(self) -> list[Array] | None:
        """Return this rank's sum for each parameter, or `None` where it has had no gradient."""
        if not self.state.numbers[PENDING]:
            return None
        whole = self.state.whole()
        sums, seen = map(self.parameters.from_trees, (whole.accumulated, whole.seen))
        return [total if counts else None for total, counts in zip(sums, seen, strict=True)]

    def ready_to_save(self) -> dict[str, Any]:
        """As `Stepper.ready_to_save`."""
        if self._spoiled:
            raise ValueError(f"a micro-batch of this window failed: {self._spoiled}")
        return super().ready_to_save() | self.facts()

    def whole_state(self) -> State:
        """As `Stepper.whole_state`, with the ranks' mean for a window. Reads are collective."""
        state, as_trees = self.state, self.parameters.as_trees
        if (window := self._window()) is None:
            return state
        seen = self.ranks.total([total is not None for total in window]) > 0
        whole = state.whole()
        means = map(self._mean, self.parameters.from_trees(whole.accumulated), window)
        whole = whole._replace(accumulated=as_trees(list(means)), seen=as_trees(seen.tolist()))
        return state.holding(tree.leaves(whole))

    def _mean(self, like: Array, total: Array) -> Stored:
        dtype = numpy_dtype(dtype_name(like.dtype))

        def read(start: int, stop: int) -> Array:
            own, summed = np.zeros((2, stop - start), dtype)
            if total is not None:
                own[...] = to_numpy(place_of(total).xp.reshape(total, (-1,))[start:stop])
            self.ranks.comm.Reduce(own, summed)
            return summed / self.ranks.size

        return Stored(tuple(like.shape), dtype, read)

    def explain(self, source: bool) -> str:
        """As `Stepper.explain`."""
        first, newline, rest = self._explain_step(source).partition("\n")
        how = "sharded" if self.options.shard else "replicated"
        buckets = len(self.layout().buckets)
        return f"{first}\n{how} over {self.ranks.size} ranks, buckets: {buckets}{newline}{rest}"

    def _explain_step(self, source: bool) -> str:
        return super().explain(source)


def checked_gradients(names: list[str], gradients: list[Any], specs: list[Any]) -> list[Array]:
    """Return the gradients as arrays. One that is just like its parameter needs no closer look."""
    return [
        x
        if type(x) is np.ndarray and spec[2] is HOST and x.shape == spec[0] and x.dtype == spec[1]
        else checks.checked_gradient(name, x, spec)
        for name, x, spec in zip(names, gradients, specs, strict=True)
    ]


def refuse_unmatched(parameters: Parameters, arrays: list[Any]) -> None:
    """Refuse parameters that cannot be matched with those of the other ranks."""
    if parameters.ambiguous:
        raise ValueError(
            "comm cannot tell these parameters apart: their names repeat, and their order may "
            "differ between ranks; give the optimizer the model itself, or a dict of them"
        )
    for name, array in zip(parameters.names, arrays, strict=True):
        if array is None:
            raise ValueError(
                f"parameter {name!r} has no data yet, so the ranks cannot start from the same "
                "weights; run one forward pass before making the optimizer"
            )


def take_first_ranks(ranks: Ranks, parameters: Parameters, positions: Iterable[int]) -> None:
    """Overwrite the parameters at these positions with those of rank 0."""
    messages = Messages(ranks)
    arrays = checks.checked_parameters(parameters, parameters.data())
    with uninterrupted():
        for position in positions:
            array = arrays[position]
            values = HOST.copy(array, numpy_dtype(dtype_name(array.dtype)))
            messages.broadcast(values.reshape(-1))
            if ranks.rank:
                place = place_of(array)
                parameters.write(position, array, values if place is HOST else place.copy(values))


def _facts_of_keywords(extra: dict[str, Any]) -> dict[str, Any]:
    """The loss is averaged. Any other keyword must be the same, or the ranks would drift apart."""
    if "value" in extra and not is_real(value := extra["value"]):
        found = f"an array of shape {value.shape}" if is_array(value) else repr(value)
        raise TypeError(f"value must be one real number, to be averaged over ranks, not {found}")
    if any(map(callable, tree.leaves(extra))):
        raise TypeError(
            "with comm, extra cannot hold a function: each rank would evaluate its own, and they "
            "would drift apart"
        )
    return {
        f"the keyword {k!r}": "given" if k == "value" else facts.plain(v) for k, v in extra.items()
    }
