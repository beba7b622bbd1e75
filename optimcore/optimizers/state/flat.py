"""All that an optimizer remembers: its storage, its names, and the parameter each part is for."""

import collections
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import optree

from optimcore.arrays.bits import block_count
from optimcore.arrays.cuda import readable
from optimcore.arrays.memory import native_dtype, place_of
from optimcore.arrays.namespace import PYTHON_NUMBERS, is_array
from optimcore.fusion.plan.sharding import Part
from optimcore.fusion.trace.graph import SHARED, fits_register
from optimcore.optimizers.state.codes import Coded
from optimcore.params.checks import Spec, spec_of
from optimcore.params.forms import Path, dotted, path_of

if TYPE_CHECKING:
    from optimcore.optimizers.step.function import StepFunction

NO_NORM = -1.0

_IN_SUBGROUP = " @ "
"""Stands between the key of a shared leaf and the label of its subgroup."""


class OptimizerState(NamedTuple):
    """The state of an optimizer. What an option needs is `None` while that option is off.

    The last six fields have one entry a group: the rule's state, or a tree like the parameters.

    Attributes:
        steps: The number of updates applied.
        pending: The number of micro-batches in the window.
        skipped: Whether the last call skipped an update.
        skips_in_a_row: The number of updates skipped since one was applied.
        loss_scale: The dynamic loss scale.
        clean_steps: The number of updates since it changed.
        average_bias: The product of the average's decays so far; 1 before the first update.
        window_weight: The sum of the weights of the window's micro-batches.
        grad_norm: The last norm of the gradients, or `NO_NORM`.
        rule: The state of the transformation.
        residual: What rounding took from the 16-bit parameters.
        accumulated: The sum of the window's gradients, each times its weight.
        seen: Whether the window has had a gradient, without which that sum is stale.
        average: The moving average of the parameters.
        recorded_norms: The `Norms` of the last update. They are a report, and are not saved.
    """

    steps: Any = 0
    pending: Any = 0
    skipped: Any = False
    skips_in_a_row: Any = 0
    loss_scale: Any = None
    clean_steps: Any = None
    average_bias: Any = None
    window_weight: Any = None
    grad_norm: Any = None
    rule: Any = None
    residual: Any = None
    accumulated: Any = None
    seen: Any = None
    average: Any = None
    recorded_norms: Any = None

    def emptied(self) -> "OptimizerState":
        """Return the state with no micro-batch in its window."""
        weight = None if self.window_weight is None else 0.0
        unseen = optree.tree_map(lambda _: False, self.seen)
        return self._replace(pending=0, window_weight=weight, seen=unseen)


KEYS_OF_OPTIONS = ("residual", "accumulated", "seen", "average")
"""What the options keep for each parameter, beside the keys of the rule."""

STEPS, PENDING, SKIPPED, SKIPS_IN_A_ROW, LOSS_SCALE = range(5)
"""Where those are among a state's numbers, for the loops that read them at every step."""

_WINDOW_WEIGHT = (OptimizerState._fields.index("window_weight"),)
"""Its path. Only numbers come before it, so its place among the leaves is that among them too."""

_RECORDED_NORMS = OptimizerState._fields.index("recorded_norms")


class Address(NamedTuple):
    """A name for a leaf of the state that does not depend on the order of the parameters.

    Attributes:
        parameter: The name of the parameter whose own state it is, or `None`.
        group: If it is shared within a group, that group.
        key: Its name among those.
    """

    parameter: str | None
    group: int | None
    key: str

    def of_group(self) -> "Address":
        """Return the address that a subgroup's shared leaf would have without overrides."""
        return self._replace(key=self.key.partition(_IN_SUBGROUP)[0])

    def of_scales(self) -> "Address":
        """Return the address of the scales, given that of a moment's 8-bit codes."""
        key, *label = self.key.partition(_IN_SUBGROUP)
        return self._replace(key="".join([key, ".scales", *label]))


def shared_out(values: dict[Address, Any], wanted: list[Address]) -> dict[Address, Any]:
    """Give each subgroup that `values` does not know its group's shared state, such as a count."""
    known = {address.of_group(): x for address, x in values.items()}
    sources = {x: x.of_group() for x in wanted if _IN_SUBGROUP in x.key and x not in values}
    kept = {address: x for address, x in values.items() if address not in sources.values()}
    return kept | {address: known[x] for address, x in sources.items() if x in known}


def kind_of(leaf: Any) -> Any:
    """Return a number's type if a register can hold it, `np.ndarray` for any array, or `None`."""
    if type(leaf) in PYTHON_NUMBERS:
        return type(leaf) if fits_register(leaf) else None
    return np.ndarray if is_array(leaf) else None


def _marked_nodes(state: Any) -> Iterator[Any]:
    """Yield the parts of a rule's state that tell what it needs, through any wrappers."""

    def is_marked(node: Any) -> bool:
        return node is not state and (
            hasattr(node, "functional_only")
            or hasattr(node, "evaluates_loss")
            or hasattr(node, "handles_nonfinite")
        )

    for node in filter(is_marked, optree.tree_leaves(state, is_marked)):
        yield node
        yield from _marked_nodes(node)


class FlatState:
    """An `OptimizerState` as arrays, numbers and other leaves. It takes the arrays over.

    Attributes:
        function: The step that it was made for.
        specs: The parameters that it was made for.
        frozen: The positions of those that it leaves out, until their first gradient.
        owners: For each leaf, the position of the parameter whose own state it is, or `SHARED`.
        evaluates_loss: Whether the rule tries other points, and so needs the closure.
        handles_nonfinite: Whether the rule deals with a NaN in its gradients itself.
        parts: If it is sharded, what this process updates of each parameter, by position.
        cuts: Then, for each parameter, where each process's part starts, and where the last ends.
        are_parts: For each leaf, whether it holds only that part.
    """

    def __init__(
        self,
        whole: OptimizerState,
        function: "StepFunction",
        specs: list[Spec | None],
        known_owners: dict[Path, int],
        frozen: frozenset[int] = frozenset(),
    ) -> None:
        self.paths, leaves, self.structure = optree.tree_flatten_with_path(whole)
        self.function, self.specs, self.known_owners = function, specs, known_owners
        self.parameters, self.frozen = function.parameters, frozen
        self.owners = [
            known_owners[path] if path in known_owners else self._guess_owner(i, leaves)
            for i, path in enumerate(self.paths)
        ]
        marked = list(_marked_nodes(whole.rule))
        for node in marked:
            if reason := getattr(node, "functional_only", None):
                raise ValueError(
                    f"Optimizer cannot run this rule ({reason}); call its init and update yourself"
                )
        self.evaluates_loss = any(getattr(node, "evaluates_loss", False) for node in marked)
        if self.evaluates_loss:
            has_overrides = any(x.matched for x in function.static_args.subgroups)
            function.options.check_line_search(len(self.parameters.trees), has_overrides)
        self.handles_nonfinite = any(getattr(node, "handles_nonfinite", False) for node in marked)
        self.parts: dict[int, Part] = {}
        self.cuts: list[list[int]] = []
        self.are_parts = [False] * len(leaves)
        self._hold(leaves)

    def _hold(self, leaves: list[Any]) -> None:
        self.kinds = list(map(kind_of, leaves))
        self.arrays, numbers, self.others = self.split(leaves)
        self.numbers = np.array(numbers, np.float64)
        for stale in ("form", "_slots"):
            vars(self).pop(stale, None)

    @functools.cached_property
    def form(self) -> Any:
        """All about the state that a trace depends on."""
        others = [x if isinstance(x, str | int) else id(x) for x in self.others]
        return self.structure, self.kinds, list(map(spec_of, self.arrays)), others, self.frozen

    def trained(self, values: list[Any]) -> list[Any]:
        """Return one value a parameter, with `None` in place of a frozen one's."""
        return [None if i in self.frozen else value for i, value in enumerate(values)]

    @property
    def trained_specs(self) -> list[Spec | None]:
        """The parameters that a step works on."""
        return self.trained(self.specs)

    @functools.cached_property
    def codes_of_scales(self) -> dict[int, int]:
        """Among the leaves, the position of each moment's 8-bit codes, by that of their scales."""
        return {i: i - 1 for i in sorted(self._coded) if self.paths[i][-1]}

    def share_of(self, leaf: int) -> tuple[tuple[int, ...], Part]:
        """Given the position of one of `are_parts`, return the whole array's shape and its part."""
        spec, part = self.specs[self.owners[leaf]], self.parts[self.owners[leaf]]
        assert spec is not None
        if leaf in self.codes_of_scales:
            return (block_count(spec.shape),), part.blocks()
        return spec.shape, part

    def without_arrays(self) -> "FlatState":
        """Return a state that can split and join leaves as this one does, and holds no memory."""
        state = copy.copy(self)
        state.arrays = []
        return state

    def holding(self, leaves: list[Any]) -> "FlatState":
        """Return a state of the same structure that takes `leaves` over."""
        state = copy.copy(self)
        state._hold(leaves)
        return state

    def _guess_owner(self, position: int, leaves: list[Any]) -> int:
        """Take an array for a parameter's own if it has its shape, and its path ends alike."""
        path, leaf = (
            self._named_paths[position],
            leaves[self.codes_of_scales.get(position, position)],
        )
        for start in range(2, len(path) + 1):
            owner = self._by_path.get((path[1], *path[start:]))
            if owner is not None:
                spec = self.specs[owner]
                if path[0] != "rule" or getattr(leaf, "shape", None) == (spec and spec.shape):
                    return owner
        return SHARED

    @functools.cached_property
    def _coded(self) -> frozenset[int]:
        """The positions of the leaves that are a moment's codes, or its scales."""
        accessors = enumerate(self.structure.accessors())
        return frozenset(i for i, accessor in accessors if accessor[-1].type is Coded)

    @functools.cached_property
    def _named_paths(self) -> list[Path]:
        """The paths that the rule sees, which end at a moment however that is stored."""
        paths = enumerate(map(path_of, self.structure.accessors()))
        return [path[:-1] if i in self._coded else path for i, path in paths]

    @functools.cached_property
    def _by_path(self) -> dict[Path, int]:
        pairs = zip(self.parameters.group_of, self.parameters.paths, strict=True)
        return {(group, *path): position for position, (group, path) in enumerate(pairs)}

    @functools.cached_property
    def addresses(self) -> list[Address]:
        """The name of each leaf. A moment's codes have the moment's."""
        addresses = enumerate(map(self._address, self._named_paths, self.owners))
        return [x.of_scales() if i in self.codes_of_scales else x for i, x in addresses]

    def _address(self, path: Path, owner: int) -> Address:
        field, group, *rest = path if len(path) > 1 else (*path, None)
        is_split = field == "rule" and group in self.function.static_args.splits
        label = f"{_IN_SUBGROUP}{rest.pop(0)}" if is_split else ""
        if owner != SHARED:
            own = list(self.parameters.paths[owner])
            starts = (i for i in range(len(rest), -1, -1) if rest[i : i + len(own)] == own)
            if (start := next(starts, None)) is not None:
                del rest[start : start + len(own)]
        if field != "rule":
            key = dotted((field, *rest))
        elif (state_keys := self.function.static_args.rule.state_keys) is not None:
            key = state_keys.get(str(rest[-1]), str(rest[-1]))
        else:
            key = dotted(tuple(rest))
        if field == "rule" and key in KEYS_OF_OPTIONS:
            key = f"rule.{key}"
        if owner == SHARED:
            return Address(None, group, key + label)
        return Address(self.parameters.names[owner], None, key)

    def split(self, leaves: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Sort values, one a leaf, into those of the arrays, of the numbers and of the rest."""
        arrays: list[Any] = []
        numbers: list[Any] = []
        others: list[Any] = []
        for leaf, kind in zip(leaves, self.kinds, strict=True):
            (arrays if kind is np.ndarray else numbers if kind else others).append(leaf)
        return arrays, numbers, others

    def join(
        self, arrays: Iterable[Any], numbers: Iterable[Any], others: Iterable[Any]
    ) -> list[Any]:
        """The inverse of `split`."""
        sources = {np.ndarray: iter(arrays), None: iter(others)}
        rest = iter(numbers)
        return [next(sources.get(kind, rest)) for kind in self.kinds]

    def leaves(self) -> list[Any]:
        """Return the leaves as they are now. The arrays are the live ones."""
        leaves = self.join(self.arrays, self.numbers.tolist(), self.others)
        pairs = zip(leaves, self.kinds, strict=True)
        return [kind(leaf) if kind in PYTHON_NUMBERS else leaf for leaf, kind in pairs]

    @functools.cached_property
    def _slots(self) -> dict[int, dict[str, tuple[Any, Any]]]:
        """By owner and key, each leaf's kind and its position among the leaves stored like it."""
        slots: dict[int, dict[str, tuple[Any, Any]]] = collections.defaultdict(dict)
        places = self.join(*(range(len(x)) for x in (self.arrays, self.numbers, self.others)))
        entries = zip(self.owners, self.addresses, self.kinds, places, strict=True)
        for i, (owner, address, kind, place) in enumerate(entries):
            if self.is_norm(i):
                continue
            if i not in self._coded:
                slots[owner][address.key] = kind, place
            elif i not in self.codes_of_scales:
                slots[owner][address.key] = (
                    Coded,
                    slice(place, place + 1 + (i + 1 in self.codes_of_scales)),
                )
        return slots

    def of_parameter(self, position: int) -> dict[str, Any]:
        """Return one parameter's own leaves by key, in a time that the others do not add to.

        A moment's codes and scales come as one `Coded`.
        """

        def leaf(kind: Any, place: Any) -> Any:
            if kind is Coded:
                return Coded(*self.arrays[place])
            stores = {np.ndarray: self.arrays, None: self.others}
            return stores[kind][place] if kind in stores else kind(self.numbers[place])

        return {key: leaf(*slot) for key, slot in self._slots[position].items()}

    def is_coded(self, position: int) -> bool:
        """Whether a leaf is a moment's codes, or its scales."""
        return position in self._coded

    def is_norm(self, position: int) -> bool:
        """Whether a leaf is one of the recorded norms."""
        return bool(self.paths[position][0] == _RECORDED_NORMS)

    def whole(self, leaves: list[Any] | None = None) -> OptimizerState:
        """Return the state as a tree, or a tree like it of other leaves."""
        return self.structure.unflatten(self.leaves() if leaves is None else leaves)  # type: ignore[no-any-return]

    def grad_norm(self) -> float | None:
        """Return the last norm. This is the only place where it is read from its device."""
        if (OptimizerState._fields.index("grad_norm"),) not in self.paths[
            : len(OptimizerState._fields)
        ]:
            return None
        norm = float(readable(self.arrays[0]))
        return None if norm == NO_NORM else norm

    def window(self) -> list[Any] | None:
        """Unless it is empty, return each parameter's sum, or `None` if it has had no gradient."""
        if not self.numbers[PENDING]:
            return None
        whole = self.whole()
        totals, seen = map(self.parameters.from_trees, (whole.accumulated, whole.seen))
        return [total if counts else None for total, counts in zip(totals, seen, strict=True)]

    def window_weight(self) -> float:
        """Return the sum of the weights of the window's micro-batches."""
        if not self.numbers[PENDING]:
            return 0.0
        return float(self.numbers[self.paths.index(_WINDOW_WEIGHT)])

    def drop_window(self) -> None:
        """Forget the micro-batches since the last update."""
        emptied: Any = self.whole().emptied()
        self.numbers[:] = self.split(optree.tree_leaves(emptied))[1]

    def keep_absent(
        self, new: OptimizerState, old: OptimizerState, choose: Callable[[int, Any, Any], Any]
    ) -> OptimizerState:
        """Replace each leaf that a parameter owns by `choose(owner, new leaf, old leaf)`."""
        leaves, structure = optree.tree_flatten(new)
        before = list(zip(self.owners, optree.tree_leaves(old), strict=True))
        if structure != self.structure:
            by_path = dict(zip(self.paths, before, strict=True))
            before = [by_path.get(path, (SHARED, None)) for path in structure.paths()]
        return structure.unflatten(  # type: ignore[no-any-return]
            leaf if owner == SHARED or leaf is old_leaf else choose(owner, leaf, old_leaf)
            for leaf, (owner, old_leaf) in zip(leaves, before, strict=True)
        )


def own_copy(leaf: Any, like: Any = None) -> Any:
    """Return a leaf that shares memory with nothing, in the dtype and place of the array `like`."""
    if not is_array(like):
        if not is_array(leaf):
            return leaf
        like = leaf
    return place_of(like).copy(leaf, native_dtype(like))
