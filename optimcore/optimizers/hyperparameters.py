"""The hyperparameters of every group: checked, scheduled, and split into dynamic and static."""

import copy
import functools
import inspect
import itertools
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from optimcore.arrays import validation
from optimcore.optimizers import options, upgrade
from optimcore.optimizers.rule import Rule, is_real
from optimcore.optimizers.spelling import letters, near_miss, synonym, unknown_argument
from optimcore.optimizers.static_args import Dynamic, StaticArgs, key_of
from optimcore.transforms import mistakes

upgrade.serve_old_names(__name__, "ParamGroup _Setting")


class Hyperparameters:
    """The arguments of the rule in each group. Changing one group takes no time for the others.

    Attributes:
        given: For each group, its arguments as they were set, schedules included.
        labels: For each group, its keys that are not the rule's, such as a name.
        current: For each group, its arguments with each schedule replaced by its value.
        assigned: For each group, the arguments that were set during the run.
        schedules: For each group that has some, its schedules by name.
        dynamic_args: The dynamic numbers of all groups, for the next step.
        on_static_change: Called before `static_args` changes.
    """

    def __init__(self, rule: Rule, defaults: Mapping[str, Any]) -> None:
        self.rule = rule
        self.given: list[dict[str, Any]] = []
        self.labels: list[dict[str, Any]] = []
        self.current: list[dict[str, Any]] = []
        self.assigned: list[set[str]] = []
        self.schedules: dict[int, dict[str, Any]] = {}
        self.dynamic_args = array("d")
        self.on_static_change: Callable[[], None] | None = None
        self._templates: list[dict[str, Any]] = []
        self._keys: list[dict[str, Any]] = []
        self._positions: dict[tuple[int, str, int], int] = {}  # Of each argument's nth number.
        self.defaults: dict[str, Any] = {}
        for key, value in defaults.items():
            name = self.argument_for(key)
            if name is None and not rule.takes_any_keyword:
                raise unknown_argument(rule.name, key, list(rule.arguments))
            if name and name in self.defaults:
                raise _given_twice(name)
            self.defaults[name or key] = value

    def copy(self) -> "Hyperparameters":
        """Return a copy whose groups can be assigned to, or added to, on trial."""
        twin = copy.copy(self)
        for name in ("given", "labels", "current", "_templates", "_keys"):
            setattr(twin, name, list(map(dict, getattr(self, name))))
        twin.assigned = list(map(set, self.assigned))
        twin.schedules, twin.dynamic_args = dict(self.schedules), self.dynamic_args[:]
        twin.on_static_change, twin._positions = None, dict(self._positions)
        return twin

    @functools.cached_property
    def static_args(self) -> StaticArgs:
        """All but the dynamic numbers. A change calls for a new trace, and perhaps other state."""
        keys, templates = list(map(dict, self._keys)), list(map(dict, self._templates))
        return StaticArgs(self.rule, len(self.dynamic_args), keys, templates)

    def argument_for(self, key: Any) -> str | None:
        """Return the argument that a group's key stands for, or `None` if the key is a label."""
        rule = self.rule
        if key in rule.arguments or (rule.takes_any_keyword and key in self.defaults):
            return str(key)
        if key == "lr" and rule.rate:
            return rule.rate
        if rule.is_ready and key not in ("name", "params"):
            raise ValueError(
                f"{key!r} cannot be read or set, because the rule is a ready transformation; pass "
                "a function and its hyperparameters, as in "
                "Optimizer(params, optimcore.adam, {'learning_rate': 1e-3})"
            )
        if key == "lr":
            raise ValueError(f"{rule.name} has no argument named lr or learning_rate")
        if key in ("clip_norm", "clip_value"):
            raise ValueError(f"{key!r} holds for all groups; pass it to the optimizer itself")
        if isinstance(key, str) and not rule.takes_any_keyword and synonym(key, rule.arguments):
            raise unknown_argument(rule.name, key, list(rule.arguments))
        return None

    def split(
        self, entries: Mapping[str, Any], known_labels: Container[str] = ()
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Sort a group's entries into the rule's arguments and labels, or refuse a key."""
        arguments, labels = {}, {}
        for key, value in entries.items():
            if (name := self.argument_for(key)) is None:
                if isinstance(key, str) and key not in known_labels:
                    self._check_label(key)
                labels[key] = value
            elif name in arguments:
                raise _given_twice(name)
            else:
                arguments[name] = value
        return arguments, labels

    def _check_label(self, key: str) -> None:
        # PyTorch's groups carry `fused` as a hint, which changes no result.
        for option in options.NAMES:
            if letters(key) == letters(option) and option != "fused":
                raise ValueError(
                    f"{option!r} holds for all groups; pass it to the optimizer itself"
                )
        if meant := near_miss(key, [*self.rule.arguments, *self.defaults]):
            raise TypeError(f"{self.rule.name} has no argument {key!r}; did you mean {meant!r}?")

    def add_group(self, overrides: Mapping[str, Any], step: int) -> None:
        """Append a group, which takes the defaults for what it does not override."""
        arguments, labels = self.split(overrides)
        given = self.defaults | arguments
        rule = self.rule
        required = (x for x in rule.arguments if rule.default(x) is inspect.Parameter.empty)
        if missing := [name for name in required if name not in given]:
            raise mistakes.missing_argument(rule.name, rule.source, missing)
        self.append(*self._checked(given, step, len(self.given)), labels)

    def append(
        self, given: dict[str, Any], current: dict[str, Any], labels: dict[str, Any]
    ) -> None:
        """Append a group that has been checked."""
        self._drop_static_args()
        for column in (self.given, self.current, self._templates, self._keys):
            column.append({})
        self.labels.append(labels)
        self.assigned.append(set())
        self._store(len(self.given) - 1, given, current, current)

    def assign(self, changes: Mapping[int, Mapping[str, Any]], step: int) -> None:
        """Set arguments of several groups, or of none if a value is refused."""
        checked = {
            group: self._checked({**self.given[group], **values}, step, group)
            for group, values in changes.items()
        }
        for group, (given, current) in checked.items():
            self._store(group, given, current, [*changes[group], *self.schedules.get(group, ())])
            self.assigned[group].update(changes[group])

    def assign_rate(self, groups: range, value: Any, step: int) -> None:
        """Set the learning rate, which some loops do at every step."""
        name = self.rule.rate or self.argument_for("lr")
        assert name is not None
        if type(value) is float and self.rule.accepts_rate(value):
            for group in groups:
                if type(self.given[group].get(name)) is not float:
                    break
                self.given[group][name] = value
                self.assigned[group].add(name)
                self._set_rate(group, name, value)
            else:
                return
        self.assign({group: {name: value} for group in groups}, step)

    def follow_schedules(self, step: int) -> None:
        """Give the scheduled arguments their values for `step`."""
        last = rate = None
        name = self.rule.rate
        for group, schedules in self.schedules.items():
            if name is None or len(schedules) > 1 or name not in schedules:
                self.assign({group: {} for group in self.schedules}, step)
                return
            if schedules[name] is not last:
                last, rate = schedules[name], validation.scheduled_rate(schedules[name], step)
            self._set_rate(group, name, rate)

    def _set_rate(self, group: int, name: str, rate: Any) -> None:
        self.dynamic_args[self._positions[group, name, 0]] = self.current[group][name] = rate

    def value(self, group: int, name: str) -> Any:
        """Return an argument as it was set, or its default."""
        return self.given[group].get(name, self.rule.default(name))

    def _checked(
        self, given: dict[str, Any], step: int, group: int = 0
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments with plain floats for numbers, and their values at `step`."""
        rule = self.rule
        given = {name: self._plain(name, value) for name, value in given.items()}
        current = dict(given)
        for name, value in given.items():
            if not rule.is_schedule(name, value):
                rule.check_size(name, value)
                if name == rule.rate and value is not None:
                    validation.non_negative(name, value)
            elif name in rule.seeds and name != "learning_rate":  # `rprop` takes one, as in optax.
                raise ValueError(
                    f"{name} only fills the first state of {rule.name}, so a schedule would have "
                    "no effect; give a number"
                )
            elif name == rule.rate:
                current[name] = validation.scheduled_rate(value, step)
            else:
                what = f"the {name} that the schedule gave at step {step}"
                current[name] = validation.real(what, value(step))
        rule.spare(group, current)
        return given, current

    def _plain(self, name: str, value: Any) -> Any:
        if self.rule.needs_flag(name, value):
            return validation.flag(name, value)
        is_tuple = type(value) is tuple or (type(value) is list and "mask" not in name)
        if is_tuple and value and all(map(is_real, value)):
            return tuple(self._plain(name, item) for item in value)
        return validation.as_float(name, value) if self.rule.is_traced(name, value) else value

    def _store(
        self, group: int, given: dict[str, Any], current: dict[str, Any], changed: Iterable[str]
    ) -> None:
        rule = self.rule
        for name in changed:
            value = current[name]
            template = self._template(group, name, value, itertools.count())
            # A rule may keep less state while an argument is 0, as SGD does without momentum.
            key = key_of(template), name != rule.rate and type(value) is float and value == 0
            if key != self._keys[group].get(name):
                self._drop_static_args()
                self._templates[group][name], self._keys[group][name] = template, key
        self.given[group], self.current[group] = given, current
        if schedules := {name: x for name, x in given.items() if rule.is_schedule(name, x)}:
            self.schedules[group] = schedules
        else:
            self.schedules.pop(group, None)

    def _template(self, group: int, name: str, value: Any, nth: Iterator[int]) -> Any:
        """Move an argument's dynamic numbers to `dynamic_args`, and return what is left."""
        if type(value) is tuple:
            return tuple(self._template(group, name, item, nth) for item in value)
        if type(value) is not float or not self.rule.is_traced(name, value):
            return value
        position = self._positions.setdefault((group, name, next(nth)), len(self.dynamic_args))
        if position == len(self.dynamic_args):
            self._drop_static_args()
            self.dynamic_args.append(value)
        self.dynamic_args[position] = value
        return Dynamic(position)

    def _drop_static_args(self) -> None:
        if self.on_static_change:
            self.on_static_change()
        vars(self).pop("static_args", None)


def _given_twice(name: str) -> TypeError:
    return TypeError(f"both 'lr' and {name!r} were given, and they are one argument; keep one")
