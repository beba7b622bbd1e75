"""The hyperparameters of every group, and their split into traced numbers and static values."""

import copy
import inspect
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from optimcore.arrays import validation
from optimcore.optimizers.rule import Rule, is_real, synonym, unknown_argument
from optimcore.transforms.base import GradientTransformation


class _Setting(NamedTuple):
    """Stands for a traced number among a group's arguments."""

    position: int


class Hyperparameters:
    """The arguments of the rule in each group.

    Attributes:
        given: For each group, its arguments as they were set, schedules included.
        notes: For each group, its keys that are not the rule's, such as a name.
        current: For each group, its arguments with each schedule replaced by its value.
        schedules: The group, the name and the schedule of each scheduled argument.
        settings: All traced numbers, for the next step. A change makes a new list.
        templates: For each group, its arguments with placeholders for the settings. A change makes
            a new list, and calls for a new trace and perhaps other state.
    """

    def __init__(self, rule: Rule, defaults: Mapping[str, Any]) -> None:
        self.rule = rule
        self.given: list[dict[str, Any]] = []
        self.notes: list[dict[str, Any]] = []
        self.schedules: list[tuple[int, str, Any]] = []
        self.settings: list[float] = []
        self.templates: list[dict[str, Any]] = []
        self.current: list[dict[str, Any]] = []
        self._zeros: list[list[str]] = []
        self._schedules_more_than_rates = False
        self.defaults = {}
        for key, value in defaults.items():
            name = self.argument_for(key)
            if name is None and not rule.takes_any_keyword:
                raise unknown_argument(rule.name, key, list(rule.arguments))
            self.defaults[name or key] = value

    def copy(self) -> "Hyperparameters":
        """Return a copy whose groups can be assigned to, or added to, on trial."""
        twin = copy.copy(self)
        twin.given, twin.notes, twin.current = [*self.given], [*self.notes], [*self.current]
        return twin

    def argument_for(self, key: Any) -> str | None:
        """Return the argument that a group's key stands for, or `None` if the key is a note."""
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

    def add_group(self, overrides: Mapping[str, Any], step: int) -> None:
        """Append a group, which takes the defaults for what it does not override."""
        given, notes = dict(self.defaults), {}
        for key, value in overrides.items():
            if name := self.argument_for(key):
                given[name] = value
            else:
                notes[key] = value
        for name in self.rule.arguments.keys() - given.keys():
            if self.rule.default(name) is inspect.Parameter.empty:
                raise TypeError(f"{self.rule.name} needs {name!r}; give it in hyperparams")
        given, current = self._checked(given, step)
        self.given.append(given)
        self.notes.append(notes)
        self.current.append(current)
        self._lay_out()

    def assign(self, changes: Mapping[int, Mapping[str, Any]], step: int) -> None:
        """Set arguments of several groups, or of none if a value is refused."""
        checked = {
            group: self._checked({**self.given[group], **values}, step)
            for group, values in changes.items()
        }
        for group, (given, current) in checked.items():
            self.given[group], self.current[group] = given, current
        self._lay_out()

    def assign_rate(self, groups: range, value: Any, step: int) -> None:
        """Set the learning rate, which some loops do at every step."""
        name = self.rule.rate or self.argument_for("lr")
        assert name is not None
        is_class = self.rule.state_keys is not None  # It asks nothing more of its rate.
        if type(value) is not float or self.schedules or not is_class:
            self.assign({group: {name: value} for group in groups}, step)
            return
        validation.non_negative(name, value)
        settings = self.settings.copy()
        for group in groups:
            self.given[group][name] = self.current[group][name] = value
            settings[self.templates[group][name].position] = value
        self.settings = settings

    def follow_schedules(self, step: int) -> None:
        """Give the scheduled arguments their values for `step`."""
        if self._schedules_more_than_rates:
            self.assign({group: {} for group, _, _ in self.schedules}, step)
            return
        settings = self.settings.copy()
        last = rate = None
        for group, name, schedule in self.schedules:
            if schedule is not last:
                last, rate = schedule, validation.scheduled_rate(schedule, step)
            settings[self.templates[group][name].position] = self.current[group][name] = rate  # type: ignore[assignment]
        self.settings = settings

    def value(self, group: int, name: str) -> Any:
        """Return an argument as it was set, or its default."""
        return self.given[group].get(name, self.rule.default(name))

    def build(self, group: int, settings: list[Any]) -> GradientTransformation:
        """Return a group's transformation. `settings` may be tracers."""
        template = self.templates[group]
        return self.rule.build({name: _filled(value, settings) for name, value in template.items()})

    def _checked(self, given: dict[str, Any], step: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments with plain floats for numbers, and their values at `step`."""
        rule = self.rule
        given = {name: self._plain(name, value) for name, value in given.items()}
        current = dict(given)
        for name, value in given.items():
            if not rule.is_schedule(name, value):
                if name == rule.rate and value is not None:
                    validation.non_negative(name, value)
            elif name == rule.rate:
                current[name] = validation.scheduled_rate(value, step)
            else:
                what = f"the {name} that the schedule gave at step {step}"
                current[name] = validation.real(what, value(step))
        rule.build(current)
        return given, current

    def _plain(self, name: str, value: Any) -> Any:
        is_tuple = type(value) is tuple or (type(value) is list and "mask" not in name)
        if is_tuple and value and all(map(is_real, value)):
            return tuple(self._plain(name, item) for item in value)
        return float(value) if self.rule.is_traced(name, value) else value

    def _lay_out(self) -> None:
        settings: list[float] = []

        def placed(name: str, value: Any) -> Any:
            if type(value) is tuple:
                return tuple(placed(name, item) for item in value)
            if type(value) is not float or not self.rule.is_traced(name, value):
                return value
            settings.append(value)
            return _Setting(len(settings) - 1)

        templates = [{n: placed(n, v) for n, v in values.items()} for values in self.current]
        # A rule may keep less state while an argument is 0, as SGD does without momentum.
        zeros = [
            [name for name, value in values.items() if name != self.rule.rate and _is_zero(value)]
            for values in self.current
        ]
        if not (_same(templates, self.templates) and zeros == self._zeros):
            self.templates = templates
        self.settings, self._zeros = settings, zeros
        self.schedules = [
            (group, name, value)
            for group, given in enumerate(self.given)
            for name, value in given.items()
            if self.rule.is_schedule(name, value)
        ]
        self._schedules_more_than_rates = any(
            name != self.rule.rate for _, name, _ in self.schedules
        )


def _filled(value: Any, settings: list[Any]) -> Any:
    if type(value) is _Setting:
        return settings[value.position]
    return tuple(_filled(item, settings) for item in value) if type(value) is tuple else value


def _is_zero(value: Any) -> bool:
    return type(value) is float and value == 0


def _same(a: Any, b: Any) -> bool:
    """Compare static values, among which may be arrays."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, dict):
        return list(a) == list(b) and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, int | float | str) and bool(a == b)


class ParamGroup(MutableMapping[str, Any]):
    """One entry of `param_groups`: a dict whose assignments are checked and take effect."""

    def __init__(self, owner: Any, group: int) -> None:
        self._owner = owner
        self._hyperparameters: Hyperparameters = owner.hyperparameters
        self._group = group

    def __getitem__(self, key: str) -> Any:
        hyperparameters = self._hyperparameters
        if key == "params":
            return self._owner.parameters.trees[self._group]
        name = hyperparameters.rule.rate if key == "lr" else key
        if name in hyperparameters.rule.arguments or name in hyperparameters.given[self._group]:
            return hyperparameters.value(self._group, name)
        return hyperparameters.notes[self._group][key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            groups = range(self._group, self._group + 1)
            self._hyperparameters.assign_rate(groups, value, self._owner.steps)
        else:
            self.update({key: value})

    def update(self, other: Any = (), /, **keywords: Any) -> None:
        """Set several keys, or none if one is refused."""
        hyperparameters = self._hyperparameters
        values = dict(other, **keywords)
        if "params" in values:
            raise ValueError("a group's parameters cannot be replaced; make a new optimizer")
        names = {key: hyperparameters.argument_for(key) for key in values}
        if arguments := {name: values[key] for key, name in names.items() if name}:
            hyperparameters.assign({self._group: arguments}, self._owner.steps)
        hyperparameters.notes[self._group] |= {k: values[k] for k in values if not names[k]}

    def __delitem__(self, key: str) -> None:
        if key in self and key not in self._hyperparameters.notes[self._group]:
            raise ValueError(f"{key!r} cannot be removed from a group")
        del self._hyperparameters.notes[self._group][key]

    def __iter__(self) -> Iterator[str]:
        hyperparameters = self._hyperparameters
        given, notes = hyperparameters.given[self._group], hyperparameters.notes[self._group]
        return iter({"params": None, **hyperparameters.rule.arguments, **given, **notes})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))
