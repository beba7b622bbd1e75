"""The hyperparameters of every group: checked, scheduled, and split into dynamic and static."""

import copy
import dataclasses
import functools
import inspect
import itertools
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from optimcore.arrays import validation
from optimcore.arrays.memory import place_of
from optimcore.optimizers import options, upgrade
from optimcore.optimizers.overrides import LR_SCALE, Overrides, Subgroup, entries_of, merged
from optimcore.optimizers.rule import Rule, is_real
from optimcore.optimizers.spelling import letters, near_miss, synonym, unknown_argument
from optimcore.optimizers.static_args import (
    Dynamic,
    DynamicArray,
    DynamicArrays,
    Scaled,
    StaticArgs,
    key_of,
)
from optimcore.params.parameters import Parameters
from optimcore.transforms import mistakes

upgrade.serve_old_names(__name__, "ParamGroup _Setting")

_OVERRIDES = -1
"""The key in `schedules` that is there while some override has one."""


class Hyperparameters:
    """The arguments of the rule in each group. Changing one group takes no time for the others.

    Attributes:
        given: For each group, its arguments as they were set, schedules included.
        labels: For each group, its keys that are not the rule's, such as a name.
        current: For each group, its arguments with each schedule replaced by its value.
        assigned: For each group, the arguments that were set during the run.
        schedules: For each group that has some, its schedules by name.
        overrides: The arguments that replace a group's for some of its parameters.
        dynamic_args: The dynamic numbers of all groups and overrides, for the next step.
        arrays: The arrays that stand in the place of such numbers.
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
        self.arrays = DynamicArrays()
        self.on_static_change: Callable[[], None] | None = None
        self.overrides = Overrides()
        # These three are by group, and have the override at position `i` under `~i`.
        self._templates: dict[int, dict[str, Any]] = {}
        self._keys: dict[int, dict[str, Any]] = {}
        self._positions: dict[tuple[int, str, int], int] = {}  # Of each argument's nth number.
        self.defaults: dict[str, Any] = {}
        for key, value in defaults.items():
            name = self.argument_for(key)
            if name is None and not rule.takes_any_keyword:
                raise unknown_argument(rule.name, key, list(rule.arguments))
            if name and name in self.defaults:
                raise _given_twice(name)
            self.defaults[name or key] = value

    def copy(self, rule: Rule | None = None) -> "Hyperparameters":
        """Return a copy to assign to, or add to, on trial; perhaps for a twin of the rule."""
        twin = copy.copy(self)
        twin.rule = rule or self.rule
        for name in ("given", "labels", "current"):
            setattr(twin, name, list(map(dict, getattr(self, name))))
        for name in ("_templates", "_keys"):
            setattr(twin, name, {i: dict(x) for i, x in getattr(self, name).items()})
        twin.assigned = list(map(set, self.assigned))
        twin.schedules, twin.dynamic_args = dict(self.schedules), self.dynamic_args[:]
        twin.on_static_change, twin._positions = None, dict(self._positions)
        twin.arrays = DynamicArrays(self.arrays)
        if self.arrays or rule:
            twin._drop_static_args()
        return twin

    @functools.cached_property
    def static_args(self) -> StaticArgs:
        """All but the dynamic numbers. A change calls for a new trace, and perhaps other state."""
        rule, overrides = self.rule, self.overrides
        subgroups = overrides.subgroups or tuple(map(Subgroup, range(len(self.given))))

        def of_each(column: dict[int, dict[str, Any]]) -> list[dict[str, Any]]:
            of_overrides = [column[~i] for i in range(len(overrides.keys))]
            return [column[x.group] | merged(of_overrides, x) for x in subgroups]

        keys, templates = of_each(self._keys), of_each(self._templates)
        for subgroup, template in zip(subgroups, templates, strict=True):
            if rule.rate and LR_SCALE in merged(overrides.given, subgroup):
                rate = template.get(rule.rate, rule.default(rule.rate))
                template[rule.rate] = Scaled(rate, template.pop(LR_SCALE))
        count = len(self.dynamic_args)
        local = [self.options_of(x.group) | merged(overrides.options, x) for x in subgroups]
        division = subgroups, overrides.splits
        return StaticArgs(
            rule, count, keys, templates, *division, self.arrays, local, overrides.of_name
        )

    def options_of(self, group: int) -> dict[str, Any]:
        """Return the labels of a group that are options."""
        return {key: x for key, x in self.labels[group].items() if options.is_local(key, x)}

    def set_labels(self, group: int, labels: dict[str, Any]) -> None:
        """Replace all of a group's labels, and with them its options."""
        before, self.labels[group] = self.options_of(group), labels
        if changed := before.items() ^ self.options_of(group).items():
            self.assigned[group].update(name for name, _ in changed)
            self._drop_static_args()

    def _options_in(self, entries: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the entries of an override that are options, checked."""
        own = {*self.rule.arguments, *self.defaults}
        names = [name for name in options.LOCAL if name in entries and name not in own]
        return {name: options.checked_local(name, entries[name]) for name in names}

    def argument_for(self, key: Any) -> str | None:
        """Return the argument that a group's key stands for, or `None` if the key is a label."""
        rule = self.rule
        if key in rule.arguments or (rule.takes_any_keyword and key in self.defaults):
            return str(key)
        if key == "lr" and rule.rate:
            return rule.rate
        if rule.is_ready and key not in ("name", "params", *options.LOCAL):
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
                if key in options.LOCAL:
                    value = options.checked_local(key, value)
                elif isinstance(key, str) and key not in known_labels:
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
            if letters(key) == letters(option) and option not in ("fused", *options.LOCAL):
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
        self.given.append({})
        self.current.append({})
        self.labels.append(labels)
        self.assigned.append(set())
        self._store(len(self.given) - 1, given, current, current)

    def set_overrides(self, option: Any) -> None:
        """Check and take the option `overrides`, which `match` then applies."""
        if option is not None and (entries := entries_of(option, self.rule, self.defaults)):
            local = tuple(map(self._options_in, entries))
            pairs = zip(entries, local, strict=True)
            entries = [{k: x for k, x in entry.items() if k not in own} for entry, own in pairs]
            given, current = zip(*(self._evaluated(x, 0, True) for x in entries), strict=True)
            self.store_overrides(Overrides(tuple(option), given, current, local))

    def store_overrides(self, overrides: Overrides) -> None:
        """Take overrides that have been checked."""
        self._drop_static_args()
        for position, current in enumerate(overrides.current):
            self._store_numbers(~position, current, current)
        if overrides.schedules():
            self.schedules[_OVERRIDES] = {}
        self.overrides = overrides

    def match(self, parameters: Parameters) -> None:
        """Apply the overrides to the parameters that are new."""
        if self.overrides.keys:
            overrides = self.overrides.matched(parameters)
            for subgroup in overrides.subgroups:
                self._check_rule(subgroup.group, self.arguments(subgroup, overrides))
            self.store_overrides(overrides)

    def arguments(
        self,
        subgroup: Subgroup,
        overrides: Overrides | None = None,
        current: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Return a subgroup's arguments, as they are or with other overrides or group's values."""
        own = merged((overrides or self.overrides).current, subgroup)
        scale, name = own.pop(LR_SCALE, None), self.rule.rate
        values = (self.current[subgroup.group] if current is None else current) | own
        if name and scale is not None:
            rate = values.get(name, self.rule.default(name))
            if not (is_real(rate) or self.rule.is_dynamic_array(name, rate)):
                raise ValueError(f"lr_scale has no rate to multiply, since {name} is {rate!r}")
            values[name] = rate * scale
        return values

    def _check_rule(self, group: int, arguments: dict[str, Any]) -> None:
        if name := self.rule.rate:
            self.rule.check_size(name, arguments.get(name))
        self.rule.spare(group, arguments)

    def _check_subgroups(self, overrides: Overrides, group: int, current: dict[str, Any]) -> None:
        """Have the rule judge each mix of arguments. One check serves all that differ by scale."""
        checked: list[Any] = [{}]
        for subgroup in overrides.subgroups:
            if subgroup.group == group:
                arguments = self.arguments(subgroup, overrides, current)
                own = merged(overrides.current, subgroup)
                mix = {name: id(x) for name, x in own.items() if name != LR_SCALE}
                if mix not in checked:
                    checked.append(mix)
                    self._check_rule(group, arguments)

    def follow_overrides(self, step: int) -> None:
        """Give the scheduled arguments of the overrides their values for `step`."""
        old = self.overrides
        current = tuple(map(dict, old.current))
        changed = []
        for position, name, schedule in old.schedules():
            value, last = self._scheduled(name, schedule, step, True), current[position][name]
            if not type(value) is type(last) is float or value != last:
                current[position][name] = value
                changed.append((position, name))
        if not changed:
            return
        overrides = dataclasses.replace(old, current=current)
        if any(
            name not in (LR_SCALE, self.rule.rate) or type(current[position][name]) is not float
            for position, name in changed
        ):
            for group, values in enumerate(self.current):
                self._check_subgroups(overrides, group, values)
        for position, name in changed:
            self._store_numbers(~position, current[position], [name])
        self.overrides = overrides

    def by_parameter(self, name: str, parameters: Parameters, step: int) -> dict[str, Any]:
        """Return a numeric argument at `step`, by parameter. The rate includes its `lr_scale`."""
        overrides = self.overrides

        def now(name: str, value: Any) -> Any:
            return self._scheduled(name, value, step, True) if callable(value) else value

        @functools.cache
        def value_for(subgroup: Subgroup) -> Any:
            own = merged(overrides.given, subgroup)
            value = now(name, own.get(name, self.value(subgroup.group, name)))
            is_scaled = name == self.rule.rate and LR_SCALE in own
            return value * now(LR_SCALE, own[LR_SCALE]) if is_scaled else value

        pairs = zip(parameters.names, parameters.group_of, strict=True)
        return {x: value_for(overrides.of_name.get(x, Subgroup(group))) for x, group in pairs}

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
                if group == _OVERRIDES:
                    self.follow_overrides(step)
                else:
                    self.assign({group: {}}, step)
                continue
            if schedules[name] is not last:
                last, rate = schedules[name], validation.scheduled_rate(schedules[name], step, True)
            if type(rate) is type(self.current[group][name]) is float:
                self._set_rate(group, name, rate)
            else:
                current = self.current[group] | {name: rate}
                self._check_rule(group, current)
                self._store_numbers(group, current, [name])
                self.current[group] = current

    def _set_rate(self, group: int, name: str, rate: Any) -> None:
        self.dynamic_args[self._positions[group, name, 0]] = self.current[group][name] = rate

    def value(self, group: int, name: str) -> Any:
        """Return an argument as it was set, or its default."""
        return self.given[group].get(name, self.rule.default(name))

    def _checked(
        self, given: dict[str, Any], step: int, group: int = 0
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """As `_evaluated`, for all of a group's arguments, which the rule then judges."""
        given, current = self._evaluated(given, step)
        self.rule.spare(group, current)
        self._check_subgroups(self.overrides, group, current)
        return given, current

    def _evaluated(
        self, given: dict[str, Any], step: int, is_override: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments with plain floats for numbers, and their values at `step`."""
        rule = self.rule
        given = {name: self._plain(name, value) for name, value in given.items()}
        current = dict(given)
        for name, value in given.items():
            is_scale = is_override and name == LR_SCALE
            if is_scale and not callable(value):
                given[name] = current[name] = float(validation.non_negative(name, value))
            elif not (is_scale or rule.is_schedule(name, value)):
                rule.check_size(name, value)
                if name == rule.rate and value is not None:
                    validation.non_negative(name, value, each=True)
            # `rprop` takes a schedule for its rate, as in optax.
            elif (rule.rate if is_scale else name) in rule.seeds and name != "learning_rate":
                raise ValueError(
                    f"{name} only fills the first state of {rule.name}, so a schedule would have "
                    "no effect; give a number"
                )
            else:
                current[name] = self._scheduled(name, value, step, is_override)
        return given, current

    def _scheduled(self, name: str, schedule: Any, step: int, is_override: bool) -> Any:
        if name == self.rule.rate:
            return validation.scheduled_rate(schedule, step, each=True)
        what = f"the {name} that the schedule gave at step {step}"
        if is_override and name == LR_SCALE:
            return validation.non_negative(what, schedule(step))
        return validation.real(what, schedule(step), each=True)

    def _plain(self, name: str, value: Any) -> Any:
        if self.rule.needs_flag(name, value):
            return validation.flag(name, value)
        is_tuple = type(value) is tuple or (type(value) is list and "mask" not in name)
        is_array = functools.partial(self.rule.is_dynamic_array, name)
        if is_tuple and value and all(is_real(item) or is_array(item) for item in value):
            return tuple(self._plain(name, item) for item in value)
        return validation.as_float(name, value) if self.rule.is_traced(name, value) else value

    def _store(
        self, group: int, given: dict[str, Any], current: dict[str, Any], changed: Iterable[str]
    ) -> None:
        rule = self.rule
        self._store_numbers(group, current, changed)
        self.given[group], self.current[group] = given, current
        if schedules := {name: x for name, x in given.items() if rule.is_schedule(name, x)}:
            self.schedules[group] = schedules
        else:
            self.schedules.pop(group, None)

    def _store_numbers(self, group: int, current: dict[str, Any], changed: Iterable[str]) -> None:
        templates, keys = self._templates.setdefault(group, {}), self._keys.setdefault(group, {})
        for name in changed:
            value = current[name]
            template = self._template(group, name, value, itertools.count())
            # A rule may keep less state while an argument is 0, as SGD does without momentum.
            is_rate = name == self.rule.rate or (group < 0 and name == LR_SCALE)
            key = key_of(template), not is_rate and type(value) is float and value == 0
            if key != keys.get(name):
                self._drop_static_args()
                templates[name], keys[name] = template, key

    def _template(self, group: int, name: str, value: Any, nth: Iterator[int]) -> Any:
        """Move an argument's dynamic numbers to `dynamic_args`, and return what is left."""
        if type(value) is tuple:
            return tuple(self._template(group, name, item, nth) for item in value)
        if type(value) is not float or not self.rule.is_traced(name, value):
            if not self.rule.is_dynamic_array(name, value):
                return value
            key = group, name, next(nth)
            self.arrays[key] = value
            return DynamicArray(key, (tuple(value.shape), str(value.dtype), place_of(value)))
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
