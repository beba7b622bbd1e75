"""What all schedulers have in common."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from optimcore.arrays import validation
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.wording import brief
from optimcore.lr_scheduler import arguments, groups, resuming, saving
from optimcore.optimizers.attributes import hidden_from_pytorch
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.state.flat import PENDING

_TOO_EARLY = (
    "Detected call of `lr_scheduler.step()` before `optimizer.step()`. Call them in the opposite "
    "order, or the first rate of the schedule is never used"
)


class LRScheduler:
    """The base of the schedulers. A subclass defines `get_lr`.

    Making a scheduler sets the rates for epoch 0, and each `step` sets those for the next. An epoch
    is whatever lies between two calls: a pass over the data, or one update.

    Attributes:
        optimizer: The optimizer.
        base_lrs: Each group's `"initial_lr"`: its rate when it first met a scheduler.
        last_epoch: The epoch that the present rates are for.
    """

    __class__ = hidden_from_pytorch(
        "is not one of PyTorch's schedulers, so accelerate would neither pace nor save it; use "
        "torch.optim.lr_scheduler, on an optimizer of optimcore.compat.torch"
    )
    _is_initial = False
    _made_with: dict[str, Any] | None = None
    _compounds = False
    """Whether a step works on the present rates, rather than on the first."""
    _per_group: tuple[str, ...] = ()
    """The attributes that hold an argument for each group."""
    _is_new = False
    """Whether it begins a run, and has been neither stepped, loaded nor combined."""
    _resumed_from: list[float] | None = None
    """From a start at a `last_epoch` until the next step, the rates that were found then."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        """These arguments mean the same in every scheduler that takes them.

        Args:
            optimizer: An optimizer whose learning rate is a number.
            last_epoch: The last epoch that is over: the rates become those of the next. Unless it
                is -1, each group needs `"initial_lr"`.
        """
        found = groups.rates(optimizer)
        self.optimizer = optimizer
        self.last_epoch: Any = validation.whole("last_epoch", last_epoch, -1)
        with self._all_or_nothing():
            self._prepare_groups()
            self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
            self._initial_step()
            if last_epoch >= 0:
                resuming.resume(self, found)
            self._is_new = last_epoch == -1
            self._attach()

    def _attach(self) -> None:
        """Have the optimizer's checkpoints include this scheduler, which is now made."""
        self._made_with = arguments.of(self)
        with self.optimizer._lock:
            self.optimizer._attach(self)

    def get_lr(self) -> list[float]:
        """Compute each group's rate for `last_epoch`. To read the rates, use `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def get_last_lr(self) -> list[float]:
        """Return each group's rate as this scheduler last left it."""
        return list(self._last_lr)

    def step(self, epoch: float | None = None) -> None:
        """Set the rates for the next epoch. After an error, nothing has changed.

        Args:
            epoch: Go to this epoch instead, by the closed formula where there is one. That ignores
                other schedulers and your own changes of the rate.
        """
        if epoch is not None:
            validation.non_negative("epoch", epoch)
        groups.rates(self.optimizer)
        if self._is_new and epoch is None and not _has_been_stepped(self.optimizer):
            warnings.warn(_TOO_EARLY, UserWarning, stacklevel=2)
        with self._all_or_nothing():
            self._is_new, self._resumed_from = False, None
            self._step_count += 1
            self._notice_groups()
            self._advance(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position, the arguments and the groups' present rates, as JSON values.

        Functions are not saved, but the plain attributes of a callable object are.
        """
        name = type(self).__name__
        with self.optimizer._lock:
            state = {k: saving.to_json(f"{name}.{k}", x) for k, x in self._attributes().items()}
            held = [
                {key: value for key, value in group.items() if not callable(value)}
                for group in groups.read(self.optimizer, self._group_keys())
            ]
        return {
            **state,
            "scheduler_class": name,
            "param_groups": saving.to_json("param_groups", held),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Return to a saved position, and give the optimizer the rates that it had then.

        So it does not matter whether the optimizer's own state is loaded before or after this
        scheduler is made or loaded. If anything does not fit, nothing is loaded.
        """
        self._check_outline(state_dict)
        saved = {key: x for key, x in state_dict.items() if key not in _NOT_ATTRIBUTES}
        with self._all_or_nothing():
            for group, values in zip(
                self.optimizer.param_groups, state_dict["param_groups"], strict=True
            ):
                # A schedule stays, and a value that is already right does not count as assigned.
                now = {key: group.get(key) for key in values}
                now = {k: saving.to_json(k, x) for k, x in now.items() if not callable(x)}
                group.update({key: values[key] for key in now if values[key] != now[key]})
            self._is_new, self._resumed_from = False, None
            for key, value in saved.items():
                if key in self._per_group and isinstance(value, list):
                    # One of the two runs may not have stepped since a group was added.
                    vars(self)[key] = groups.resized(key, vars(self)[key], len(value))
                vars(self)[key] = saving.from_json(key, value, vars(self).get(key))

    def _check_outline(self, saved: Any) -> None:
        name, count = type(self).__name__, len(self.optimizer.param_groups)
        if not isinstance(saved, Mapping) or not isinstance(saved.get("param_groups"), list):
            raise ValueError(f"expected a dict from {name}.state_dict(), with 'param_groups'")
        if saved.get("scheduler_class") != name:
            raise ValueError(f"the state is for {saved.get('scheduler_class')}, not for {name}")
        if len(saved["param_groups"]) != count:
            raise ValueError(
                f"the saved state has {len(saved['param_groups'])} groups, "
                f"and the optimizer has {count}"
            )
        epoch = saved.get("last_epoch")
        if isinstance(epoch, int | float) and not -math.inf < epoch < 2**53:
            raise ValueError(f"the saved last_epoch must be a finite number, not {brief(epoch)}")
        if missing := [key for key in self._attributes() if key not in saved]:
            raise ValueError(f"the saved state of {name} lacks {', '.join(missing)}")

    def _attributes(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in _NOT_ATTRIBUTES}

    def _group_keys(self) -> tuple[str, ...]:
        """Return the keys of a group that this scheduler writes."""
        return ("lr", "initial_lr")

    def _family(self) -> list["LRScheduler"]:
        """Return this scheduler and all those that it steps."""
        return [self]

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A save from another thread or a signal handler finds the block done, or not begun."""
        with self.optimizer._lock, uninterrupted():
            keys = self._group_keys()
            held = groups.read(self.optimizer, keys)
            marks = list(map(set, self.optimizer._hyperparameters.assigned))
            attributes = [(vars(member), dict(vars(member))) for member in self._family()]
            try:
                yield
            except BaseException:
                for now, before in attributes:
                    now.clear()
                    now.update(before)
                groups.write(self.optimizer, keys, held)
                self.optimizer._hyperparameters.assigned = marks
                raise

    def _prepare_groups(self) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            if self.last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise ValueError(
                    f"last_epoch={self.last_epoch} needs an 'initial_lr' in group {index}; set "
                    "it, or leave out last_epoch and resume with the scheduler's load_state_dict"
                )

    def _notice_groups(self) -> None:
        """Take in the groups that were added since the last step."""
        present = self.optimizer.param_groups
        known = len(getattr(self, "_last_lr", present))
        if known < len(present):
            for key in self._per_group:
                vars(self)[key] = groups.resized(key, vars(self)[key], len(present))
            self._add_groups(known)

    def _add_groups(self, known: int) -> None:
        """Schedule the groups after the first `known`."""
        firsts = [g.setdefault("initial_lr", g["lr"]) for g in self.optimizer.param_groups]
        if hasattr(self, "base_lrs"):
            self.base_lrs = [*self.base_lrs, *firsts[len(self.base_lrs) :]]

    def _rewind(self) -> None:
        """Take the step to epoch 0 again."""
        self.last_epoch = -1
        resumed_from = self._resumed_from
        self._initial_step()
        self._resumed_from = resumed_from

    def _initial_step(self) -> None:
        self._step_count = 0
        self._is_initial = True
        try:
            self.step()
        finally:
            self._is_initial = False

    def _advance(self, epoch: float | None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def _get_closed_form_lr(self) -> list[float]:
        return self.get_lr()

    def _set_rates(self, values: list[float]) -> None:
        groups.set_rates(self.optimizer, list(values))
        self._last_lr = groups.rates(self.optimizer)


def _has_been_stepped(optimizer: Optimizer) -> bool:
    """Whether `step` was called, even if it only accumulated, or skipped its update."""
    return bool(optimizer.steps or optimizer.skipped or optimizer._stepper.state.numbers[PENDING])


_NOT_ATTRIBUTES = {"optimizer", "scheduler_class", "param_groups"}
_NOT_ATTRIBUTES |= {"_is_initial", "_is_new", "_made_with", "_resumed_from"}
