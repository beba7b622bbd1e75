"""Reductions that cover every parameter group, although each group runs a rule of its own.

They are collectives, as `psum` is under `vmap`. A group's rule is stopped at a reduction of its
whole tree. When all groups have stopped, the reduction is computed once, over all their trees, and
the rules run again with its result known. Rules are pure, and a trace merges what they repeat.
A user's rule may not be pure, so an eager step pauses it there instead.
"""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from optimcore.arrays import control, pytrees, randomness
from optimcore.arrays.context import setting
from optimcore.tree import core
from optimcore.tree.core import Tree, leaves
from optimcore.tree.turns import Turns

T = TypeVar("T")
_Reduction = TypeVar("_Reduction", bound=Callable[..., Any])

_Site: TypeAlias = tuple[Any, ...]
_Key: TypeAlias = tuple[_Site, int]
"""Which reduction it is, in any group: where it is called from, and how often it was before."""


class _Waiting(BaseException):
    """Stops a rule at a reduction. It is no `Exception`, which the rule might catch."""

    def __init__(self, key: _Key, function: Callable[[list[Any]], list[Any]], given: Any) -> None:
        self.key, self.function, self.given = key, function, given


@dataclass
class _Run:
    """One run of one group's rule: the results that are known, and its calls from each site."""

    results: dict[_Key, Any]
    pause: Callable[[_Waiting], None] | None = None
    calls: dict[_Site, list[Tree]] = field(default_factory=dict)


class Pausing(NamedTuple):
    """Asks that each group's rule run once, in a thread that pauses at the reductions.

    Attributes:
        setting: Makes what each thread runs within, such as the caller's device.
        before_repeating: Called if the rules must run again after all. It may raise.
    """

    setting: Callable[[], contextlib.AbstractContextManager[Any]]
    before_repeating: Callable[[], None]


class _Scope(NamedTuple):
    """The part of a group that the running rule was given, and whether that is as one vector."""

    run: _Run
    whole: Tree
    is_flat: bool = False


_scope = ContextVar[_Scope | None]("scope", default=None)

reductions_seen = ContextVar[list[Tree] | None]("reductions_seen", default=None)
"""If set, it collects the trees that are reduced outside any `map`."""


whole_groups = ContextVar[dict[int, Tree] | None]("whole_groups", default=None)
"""Under `overrides`, by the `id` of the share that a rule is given, its group's parameters."""

unmarked = ContextVar[Callable[[Tree], Tree] | None]("unmarked", default=None)
"""While `init` is probed with marker nodes around the parameters, what takes those off."""


def narrowed(whole: Tree, is_flat: bool = False) -> contextlib.AbstractContextManager[None]:
    """Within this block, `whole` stands for the group. With `None`, no reduction spans groups."""
    if (scope := _scope.get()) is None:
        return contextlib.nullcontext()
    return setting(_scope, None if whole is None else _Scope(scope.run, whole, is_flat))


def completed(tree: Tree) -> Tree:
    """Return what a mask's function gets for `tree`: its whole group, and as plain arrays."""
    scope, wholes, plain = _scope.get(), whole_groups.get(), unmarked.get()
    if scope and wholes and pytrees.structure(tree) == pytrees.structure(scope.whole):
        tree = wholes.get(id(scope.whole), tree)
    return plain(tree) if plain else tree


def run_groups(
    rule: Callable[[int], T], trees: Sequence[Tree], pausing: Pausing | None = None
) -> list[T]:
    """Return `rule(group)` for each group, whose parameters are `trees[group]`."""
    if len(trees) == 1:
        return [rule(0)]
    starts = [0]
    for tree in trees:
        starts.append(starts[-1] + len(leaves(tree)))
    paused: dict[int, Turns] = {}

    def run(group: int, results: dict[_Key, Any], pause: Any = None) -> T | _Waiting:
        scope = _Scope(_Run(results, pause), trees[group])
        try:
            with setting(_scope, scope), setting(randomness.first_position, starts[group]):
                return rule(group)
        except _Waiting as stop:
            return stop.with_traceback(None)

    def resume(group: int, results: dict[_Key, Any]) -> Any:
        if pausing is None:
            return run(group, results)
        if group not in paused:
            paused[group] = Turns(functools.partial(run, group, results), pausing.setting)
        return paused[group].resume()

    members: dict[_Key, set[int]] = collections.defaultdict(set)
    while True:
        try:
            if (done := _in_step(resume, len(trees), members)) is not None:
                return done
        finally:
            while paused:
                paused.popitem()[1].close()
        if pausing:
            pausing.before_repeating()


def _in_step(
    resume: Callable[[int, dict[_Key, Any]], Any], count: int, members: dict[_Key, set[int]]
) -> list[Any] | None:
    """Run the groups to their ends. Give up if one comes late to a reduction, and add it to its
    `members`, so that the next try waits for it."""
    results: list[dict[_Key, Any]] = [{} for _ in range(count)]
    waiting: dict[_Key, dict[int, _Waiting]] = {}
    done: list[Any] = [None] * count
    ready, reduced = list(range(count)), set[_Key]()
    while True:
        for group in ready:
            done[group] = stop = resume(group, results[group])
            if isinstance(stop, _Waiting):
                waiting.setdefault(stop.key, {})[group] = stop
                members[stop.key].add(group)
        if not waiting:
            return done
        if reduced.intersection(waiting):
            return None
        key = next((key for key in waiting if members[key] == waiting[key].keys()), None)
        if key is None:
            raise ValueError(
                "the groups' rules reduce over their parameters in different orders, so the sums "
                "cannot cover them all; give each group an optimizer of its own"
            )
        stops = waiting.pop(key)
        ready = sorted(stops)
        shares = stops[ready[0]].function([stops[group].given for group in ready])
        for group, share in zip(ready, shares, strict=True):
            results[group][key] = share
        reduced.add(key)


def jointly(function: Callable[[list[Any]], list[T]], tree: Tree, given: Any) -> T:
    """Return this group's entry of `function([given, ...])`, which gets one entry a group.

    Unless `tree` is like all of this group's parameters, the list has only this group's.
    """
    scope, seen = _scope.get(), reductions_seen.get()
    if scope is None and seen is None:
        return function([given])[0]
    site, callers = _callers()
    is_mapped = core.map.__code__ in callers
    if seen is not None and not is_mapped:
        seen.append(tree)
    if scope is None or not _is_whole(tree, scope, is_mapped):
        with setting(_scope, None), setting(reductions_seen, None):
            return function([given])[0]
    if control.call.__code__ in callers:
        raise ValueError(
            "a reduction inside call() cannot cover several parameter groups; "
            "compute it outside, and pass its result"
        )
    # A rule may repeat one reduction for each of its leaves, and groups differ in their number.
    earlier = scope.run.calls.setdefault(site, [])
    if not (is_mapped and earlier and earlier[-1] is tree):
        earlier.append(tree)
    key = site, len(earlier)
    if key not in scope.run.results:
        if scope.run.pause is None:
            raise _Waiting(key, function, given)
        scope.run.pause(_Waiting(key, function, given))
    return cast(T, scope.run.results[key])


def spans_groups(reduction: _Reduction) -> _Reduction:
    """Decorate a function of one tree, so that within a rule it gets the trees of all groups."""

    def for_each(trees: list[Tree]) -> list[Any]:
        return [reduction(trees if len(trees) > 1 else trees[0])] * len(trees)

    @functools.wraps(reduction)
    def spanning(*args: Any, **kwargs: Any) -> Any:
        if _scope.get() is None and reductions_seen.get() is None:
            return reduction(*args, **kwargs)
        [tree] = *args, *kwargs.values()
        return jointly(for_each, tree, tree)

    return cast(_Reduction, spanning)


def _callers() -> tuple[_Site, list[Any]]:
    """Return the calls since the innermost `update`, and the code of all calls within the rule."""
    frame, site, callers = inspect.currentframe(), [], []
    is_within = True
    while frame and frame.f_code is not run_groups.__code__:
        callers.append(frame.f_code)
        if is_within:
            site.append((frame.f_code, frame.f_lasti))
            is_within = frame.f_code.co_name not in ("init", "update")
        frame = frame.f_back
    return tuple(site), callers


def _is_whole(tree: Tree, scope: _Scope, is_mapped: bool) -> bool:
    """Whether `tree` stands for all of the group, rather than for one leaf or a subtree."""
    found, whole = pytrees.structure(tree), pytrees.structure(scope.whole)
    if scope.is_flat or (found == whole and not whole.is_leaf()):
        return True
    if is_mapped or (found.is_leaf() and not whole.is_leaf()):
        return False
    return bool(found.num_leaves >= whole.num_leaves)
