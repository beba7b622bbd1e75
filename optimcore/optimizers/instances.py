"""Keep the rule that a user's factory made, since it may remember things outside its state.

A factory is run again at each eager step, for its arguments and the globals that it reads may have
changed. The instance that has been stepping stays. It takes over what differs between the new
build and an unused twin from the last one, as in a three-way merge.
"""

import dis
import functools
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from optimcore.optimizers import objects
from optimcore.optimizers.objects import ABSENT, alike
from optimcore.optimizers.side_effects import RandomStates

Build = Callable[[Mapping[str, Any]], Any]


@dataclass
class _Instance:
    used: Any
    twin: Any
    random: RandomStates | None
    """If the factory draws from a global generator or seeds it, the states that it first met."""


class Instances:
    """One optimizer's instance of the rule for each group.

    Attributes:
        started: The groups whose instance has had its `init`.
        first_writes: While those calls may have to be made again, for other weights: a checksum of
            the weights, and what the calls wrote outside the state.
    """

    def __init__(self, factory: Any) -> None:
        self._factory = factory
        self._kept: dict[int, _Instance] = {}
        self._last_stored: dict[str, Any] = {}
        self.started: set[int] = set()
        self.first_writes: dict[int, tuple[int, Any]] = {}

    @functools.cached_property
    def _may_seed(self) -> bool:
        """Seeding again with the same number shows no change, so the name has to tell."""
        functions = filter(objects.is_users, objects.functions_in(self._factory))
        return any("seed" in objects.global_names(x.__code__) for x in functions)

    @functools.cached_property
    def _stored(self) -> dict[str, dict[str, Any]]:
        """The globals that the factory's own body assigns, each with its module's variables."""
        body = getattr(self._factory, "func", self._factory)
        body = body.__init__ if isinstance(body, type) else body  # type: ignore[misc]
        code = dis.get_instructions(body) if hasattr(body, "__code__") else ()
        return {x.argval: body.__globals__ for x in code if x.opname == "STORE_GLOBAL"}

    def spare(self, build: Build, group: int, arguments: Mapping[str, Any]) -> Any:
        """Return a new instance. Only a group's first draws random numbers or resets a global."""
        if group not in self._kept:
            before, used = RandomStates(), build(arguments)
            self._last_stored = self._globals()
            random = before if before.moved() or self._may_seed else None
            self._kept[group] = _Instance(used, self._again(build, arguments, random), random)
        return self._again(build, arguments, self._kept[group].random)

    def _globals(self) -> dict[str, Any]:
        return {name: scope[name] for name, scope in self._stored.items() if name in scope}

    def _again(
        self, build: Build, arguments: Mapping[str, Any], random: RandomStates | None
    ) -> Any:
        now, before = random and RandomStates(), self._globals()
        try:
            if random:
                random.restore()
            return build(arguments)
        finally:
            if now:
                now.restore()
            stored = self._globals()
            for name, value in before.items():
                if alike(stored.get(name), self._last_stored.get(name)):
                    self._stored[name][name] = value
            self._last_stored = stored

    def current(self, build: Build, group: int, arguments: Mapping[str, Any]) -> Any:
        """Return the group's own instance, brought in line with these arguments."""
        twin = self.spare(build, group, arguments)
        kept = self._kept[group]
        if alike(twin, kept.twin):
            return kept.used
        new = self.spare(build, group, arguments)
        if not alike(kept.used, kept.twin):
            merge = _Merge()
            new = merge.of(kept.used, kept.twin, new, twin, "the rule")
            for write in merge.writes:
                objects.put(*write)
        kept.used, kept.twin = new, twin
        return new

    def unlike_new(self) -> str | None:
        """Name a variable in which an instance differs from a new build, such as a trace makes."""
        unlike = (x for x in self._kept.values() if not alike(x.used, x.twin))
        return next((_difference(x.used, x.twin) for x in unlike), None)


def _difference(a: Any, b: Any) -> str:
    name, seen = "the rule", set()
    while (ours := objects.parts(a)) and (theirs := objects.parts(b)) is not None:
        seen.add(id(a))
        pairs = ((key, x, theirs.get(key, ABSENT)) for key, x in ours.items() if id(x) not in seen)
        if (found := next((x for x in pairs if not alike(*x[1:])), None)) is None:
            break
        key, a, b = found
        name = _named(key, name)
    return name


def _named(key: Any, outer: str) -> str:
    return repr(key) if isinstance(key, str) and not key.startswith(("__", "cell_")) else outer


class _Merge:
    """Collects the writes that give a used instance the values of a new one."""

    def __init__(self) -> None:
        self.writes: list[tuple[Any, Any, Any]] = []
        self._merged: dict[int, Any] = {}

    def of(self, used: Any, old: Any, new: Any, twin: Any, name: str) -> Any:
        """Return what stands in the place of `used`. `old` is its twin, and `twin` is `new`'s."""
        if id(used) in self._merged:
            return self._merged[id(used)]
        if alike(old, new):
            return used
        versions = used, old, new, twin
        found = [objects.parts(x) for x in versions]
        parts = [x for x in found if x is not None]
        is_one_kind = len(set(map(objects.kind_of, versions))) == 1
        are_functions = all(type(x) is types.FunctionType for x in versions)
        is_shared = new is twin or used is old  # An argument or a global is not the rule's to edit.
        if len(parts) == 4 and not is_shared:
            if is_one_kind and (isinstance(used, dict) or len(set(map(len, parts))) == 1):
                return self._by_parts(used, parts, name)
            if are_functions:
                return self._with_new_code(used, new, parts)
        elif is_one_kind and not parts and not alike(new, twin):
            return used  # It differs at each build, as an unseeded generator does.
        if alike(used, old):
            return new
        raise ValueError(
            f"{name} has changed during the run, and a new value of a hyperparameter, or of a "
            "global that the factory reads, would replace it; nothing was changed. Put that value "
            "back, or keep what changes in the rule's state: init returns it, and update returns "
            "the next one"
        )

    def _with_new_code(self, used: Any, new: Any, parts: list[dict[Any, Any]]) -> Any:
        """Return the function `new`, with the variables of `used` that have the same names."""
        self._merged[id(used)] = new
        cells = tuple(
            self.of(*(x.get(name, ABSENT) for x in parts), name=repr(name))  # type: ignore[misc]
            for name in new.__code__.co_freevars
        )
        merged = types.FunctionType(new.__code__, new.__globals__, None, new.__defaults__, cells)
        merged.__kwdefaults__ = new.__kwdefaults__
        self._merged[id(used)] = merged
        return merged

    def _by_parts(self, used: Any, parts: list[dict[Any, Any]], name: str) -> Any:
        self._merged[id(used)] = used
        changes = {}
        for key in parts[1] | parts[2]:
            own, *others = (x.get(key, ABSENT) for x in parts)
            merged = self.of(own, *others, _named(key, name))  # type: ignore[call-arg]
            if merged is not own:
                changes[key] = merged
        if objects.can_put(used):
            self.writes += [(used, key, value) for key, value in changes.items()]
        elif changes:
            self._merged[id(used)] = _remade(used, parts[0] | changes)
        return self._merged[id(used)]


def _remade(old: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(old, tuple):
        return tuple.__new__(type(old), parts.values())
    if isinstance(old, types.MethodType):
        return types.MethodType(parts["__func__"], parts["__self__"])
    return functools.partial(parts["func"], *parts["args"], **parts["keywords"])
