"""An optimizer's parameters as one flat, named list, and how they are read and written."""

import contextlib
import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, MappingView
from types import MappingProxyType
from typing import Any

import numpy as np
import optree

from optimcore.arrays import mlx_compat, pytrees, tensors
from optimcore.arrays.memory import extent, is_writable, native_dtype, overlaps, place_of
from optimcore.arrays.namespace import Array, is_array, library_of
from optimcore.params import frameworks, records
from optimcore.params.forms import Path, as_tree, checked_tree, dotted, match, path_of
from optimcore.params.frameworks import Scalars, is_parameter
from optimcore.params.param import Param
from optimcore.tree import Tree
from optimcore.tree.differences import sketch


class Parameters:
    """The distinct parameters of all groups, in a fixed order.

    Attributes:
        sources: What the parameters are read from, one a group. For plain arrays it is the
            caller's own container or model, so that they may be replaced there.
        grouped: Whether `grads` has one entry a group.
        objects: The parameter objects, or `None` for plain arrays.
        names: Each parameter's name.
        paths: Its path in its group's tree.
        group_of: Its group.
        scalars: The objects that stand for many Python numbers, to be stored after a change.
        are_tensors: Whether all the objects are PyTorch's tensors.
        ambiguous: Whether the names rest on an order that may differ in another process.
    """

    def __init__(self, sources: list[Any], grouped: bool, will_write: bool = True) -> None:
        trees = list(map(checked_tree, sources))
        self._trees, self.grouped = trees, grouped
        self.ambiguous = False
        trees = list(map(_with_scalars_joined, trees))
        self.scalars = [tree for tree in trees if type(tree) is Scalars]
        self.names: list[str] = []
        self.paths: list[Path] = []
        self.group_of: list[int] = []
        self._structures = [optree.tree_structure(tree) for tree in trees]
        self._listed: list[int] = []  # For each leaf of the trees, the parameter that it is.
        self._accessors: list[optree.PyTreeAccessor] = []
        self._by_id: dict[int, int] = {}
        self._taken: dict[str, int] = {}
        distinct: list[Any] = []
        position_of: dict[int, int] = {}
        for group, tree in enumerate(trees):
            accessors, leaves, _ = optree.tree_flatten_with_accessor(tree)
            offset = len(self._listed)
            for accessor, leaf in zip(accessors, leaves, strict=True):
                position = position_of.get(id(leaf)) if is_parameter(leaf) else None
                if position is None:
                    position_of[id(leaf)] = position = len(distinct)
                    distinct.append(leaf)
                    self._add(leaf, accessor, group, offset)
                elif self.group_of[position] != group:
                    raise ValueError(
                        f"parameter {self.names[position]!r} is in groups "
                        f"{self.group_of[position]} and {group}; keep it in one"
                    )
                self._listed.append(position)
        members = [id(member) for scalars in self.scalars for member in scalars.members]
        if len(set(members)) < len(members):
            raise ValueError("a scalar parameter is in two groups; keep it in one")
        self.ambiguous &= len(distinct) > 1
        self.objects = distinct if self._are_objects(distinct) else None
        self.sources = self._trees if self.objects else sources
        self._converts = any(map(operator.is_not, self.sources, self._trees))
        self._first_trees = optree.tree_map(lambda x: x, self._trees) if self.objects else None
        self._adapters = [
            frameworks.registered_adapter(x)
            or (frameworks.TENSOR if tensors.is_tensor(x) else None)
            for x in distinct
        ]
        self.are_tensors = all(adapter is frameworks.TENSOR for adapter in self._adapters)
        self._untrainable = [i for i, x in enumerate(distinct) if frameworks.tensor_data(x) is None]
        self._are_params = all(type(leaf) is Param for leaf in distinct)
        self._any_registered = any(self._adapters)
        self._records = [x if records.holds_records(x) else None for x in sources]
        is_converted = self._converts or self._records[0] is not None
        self._is_simple = not (grouped or is_converted) and len(distinct) == len(self._listed)
        self._flatten = self._structures[0].flatten_up_to
        if will_write:
            self._refuse_copies(sources)

    @property
    def trees(self) -> list[Tree]:
        """What the caller gave, as one tree a group."""
        return list(map(as_tree, self.sources)) if self._converts else self._trees

    @property
    def for_closure(self) -> Any:
        """What a closure is called with: the trees, but a dataclass as itself."""
        trees = [x if y is None else y for x, y in zip(self.trees, self._records, strict=True)]
        return trees if self.grouped else trees[0]

    @property
    def as_given(self) -> list[Any]:
        """What makes these parameters again, for a pickle.

        Objects are not read from the caller's containers at each step, so for them it is a copy of
        those. So it is for the views of a dict, which cannot be pickled.
        """
        return self._first_trees or [
            as_tree(x) if isinstance(x, MappingView | MappingProxyType) else x for x in self.sources
        ]

    def _refuse_copies(self, sources: list[Any]) -> None:
        """Read everything twice. What is in other memory the second time is not the model's own."""
        if any(isinstance(library_of(x), mlx_compat.Library) for x in optree.tree_leaves(sources)):
            raise TypeError(
                "an MLX model replaces its arrays whenever it is differentiated, so training these "
                "might change nothing; pass the model itself, or wrap each array in optimcore.Param"
            )
        data = self.data()
        if self.objects and not self.scalars and any(map(operator.is_not, sources, self._trees)):
            again = Parameters(sources, self.grouped, will_write=False).data()
        else:
            again = self.data()
        for name, first, second in zip(self.names, data, again, strict=True):
            if is_fresh_copy(first, second):
                raise TypeError(
                    f"parameter {name!r} is a new copy each time it is read, so training it would "
                    "change nothing; pass arrays that you keep, as in dict(np.load(path)), or say "
                    "how to write it with optimcore.register_parameter_type, whose read function "
                    "must mark a copy read-only"
                )

    def _add(self, leaf: Any, accessor: optree.PyTreeAccessor, group: int, offset: int) -> None:
        path = path_of(accessor)
        is_listed = bool(path) and type(accessor[-1]) is optree.SequenceEntry
        may_move = is_listed and frameworks.has_unstable_order(leaf)
        by_position = not path or (
            type(path[0]) is int and not isinstance(self._trees[group], dict)
        )
        own_name = getattr(leaf, "name", None) if is_parameter(leaf) else None
        own_name = own_name if isinstance(own_name, str) and (is_listed or not path) else None
        if not by_position:
            self.ambiguous |= may_move
            name = dotted(path)
        elif own_name and own_name not in self._taken:
            name = own_name
        else:
            # A framework that repeats its names may list them in any order, as DeZero does.
            repeats = bool(own_name) and not isinstance(leaf, Param | Scalars)
            self.ambiguous |= may_move or (repeats and is_listed)
            # Positions run on through the groups, as PyTorch's do.
            name = dotted((offset + (path[0] if path else 0), *path[1:]))
            if own_name and type(leaf) is Scalars:
                name = own_name
        if name in self._taken and not by_position:
            # Two paths spell one name. Only in sorted order is it sure which of them keeps it.
            other = self._taken[name]
            is_sorted = list(map(str, self.paths[other])) <= list(map(str, path))
            self.ambiguous |= self.group_of[other] == group and not is_sorted
        while name in self._taken:
            name = f"{group}.{name}"
        self._taken[name] = len(self.names)
        self.names.append(name)
        self.paths.append(path)
        self._accessors.append(accessor)
        self.group_of.append(group)

    def _are_objects(self, leaves: list[Any]) -> bool:
        if not leaves:
            raise ValueError(
                "there are no parameters to optimize; if params is a generator, it may already "
                "be used up"
            )
        objects = list(map(is_parameter, leaves))
        for name, leaf, is_object in zip(self.names, leaves, objects, strict=True):
            if isinstance(leaf, set | frozenset):
                raise TypeError(f"{name!r} in params is a set, which has no order; use a list")
            if not is_object and pytrees.is_node(leaf):
                raise TypeError(
                    f"parameter {name!r} is a {type(leaf).__name__}, a tree of JAX's, which cannot "
                    "change in place; use the functional form: tx.init, tx.update and apply_updates"
                )
            if not is_object and not is_array(leaf):
                raise TypeError(
                    f"parameter {name!r} is a {type(leaf).__name__}, which cannot change in place; "
                    "pass an array, or wrap it in optimcore.Param; if it is a framework's own, say "
                    "how to read it with optimcore.register_parameter_type"
                )
        if any(objects) and not all(objects):
            raise TypeError(
                f"parameter {self.names[objects.index(False)]!r} is a plain array, but "
                f"{self.names[objects.index(True)]!r} has .data and .grad; wrap the plain arrays "
                "in optimcore.Param"
            )
        return objects[0]

    def read(self, grads: Tree) -> list[Any]:
        """Return what every parameter holds now, and then every gradient, all unchecked."""
        objects = self.objects
        if grads is not None:
            if self.scalars:
                raise TypeError("scalar parameters take their gradients from .grad; call step()")
            return self.data() + self._leaves(grads, "grads")
        if objects is None:
            raise TypeError(
                "plain arrays have no .grad; call step(grads), or wrap them in optimcore.Param"
            )
        if self._any_registered:
            if self.are_tensors:
                return self.data() + [tensor.grad for tensor in objects]
            pairs = [
                adapter.pair(p) if adapter else tuple(_unwrapped([p.data, p.grad]))
                for adapter, p in zip(self._adapters, objects, strict=True)
            ]
            return [data for data, _ in pairs] + [grad for _, grad in pairs]
        values = [p.data for p in objects]
        for parameter in objects:  # For a small model, a second comprehension costs more.
            values.append(parameter.grad)
        return values if self._are_params else _unwrapped(values)

    def data(self) -> list[Any]:
        """Return what every parameter holds now, unchecked."""
        if self.objects is None:
            if self._is_simple:
                return self._leaves(self._trees[0], "params")
            return self._merge(self._flatten_groups(self.trees, "params"))
        if self._any_registered:
            if self.are_tensors:
                data = self.objects.copy()
                for position in self._untrainable:
                    data[position] = frameworks.tensor_data(data[position])
                return data
            return self.read(None)[: len(self.objects)]
        return _unwrapped([parameter.data for parameter in self.objects])

    def held(self, position: int) -> Any:
        """Return one parameter's object, or the plain array that its container holds now."""
        if self.objects:
            return self.objects[position]
        source = self.sources[self.group_of[position]]
        return self._accessors[position](as_tree(source) if self._converts else source)

    def data_of(self, position: int) -> Any:
        """As `data`, for one parameter."""
        held = self.held(position)
        if adapter := self._adapters[position]:
            return adapter.pair(held)[0]
        return frameworks.unwrapped(held.data) if self.objects else held

    def position_of(self, key: Any) -> int:
        """Find a parameter by its name, its path, its position or itself, or raise `KeyError`."""
        if isinstance(key, str | int | tuple):
            position = self._by_name.get(dotted(key if isinstance(key, tuple) else (key,)))
            if position is not None and self.paths[position] != key:
                position = self._by_path.get(key, position)  # Another path may spell the same name.
            if position is None and isinstance(key, int) and 0 <= key < len(self.names):
                position = key
        elif (position := self._by_id.get(id(key))) is None or self.held(position) is not key:
            # The caller may have put another array in the container.
            self._by_id = {id(x): i for i, x in enumerate(self.objects or self.data())}
            position = self._by_id.get(id(key))
        if position is None:
            raise KeyError(key)
        return position

    @functools.cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    @functools.cached_property
    def _by_path(self) -> dict[Any, int]:
        return {path: position for position, path in reversed(list(enumerate(self.paths)))}

    def prepare_write(
        self, arrays: list[Array] | dict[int, Array], values: dict[int, Array]
    ) -> Callable[[], None]:
        """Return a function that writes `values` by position, and that cannot run out of memory."""
        ready = dict(values)
        for position, new in values.items():
            array = arrays[position]
            if (
                not is_writable(array)
                or new.dtype != array.dtype
                or place_of(new) != place_of(array)
            ):
                ready[position] = place_of(array).copy(new, native_dtype(array))

        def write() -> None:
            for position, new in ready.items():
                self.write(position, arrays[position], new)

        return write

    def write(self, position: int, array: Array, new: Array) -> None:
        """Give a parameter new values: in its `array` if that can change, else `new` itself."""
        parameter = self.objects[position] if self.objects else None
        if (
            parameter is not None
            and type(parameter) is not Scalars
            and not self._adapters[position]
        ):
            # A line search writes several times, and an earlier write may have rebound it.
            current = frameworks.unwrapped(parameter.data)
            array = current if type(current) is np.ndarray else array
        if not is_writable(array):
            frameworks.write_data(parameter, new)
            return
        with tensors.writing(array):
            array[...] = new
        if type(parameter) is Scalars:
            parameter.store()

    def as_trees(self, values: list[Any]) -> list[Tree]:
        """Arrange one value a parameter as one tree a group. A repeated object gets `None`."""
        if len(values) != len(self._listed):
            remaining = dict(enumerate(values))
            values = [remaining.pop(position, None) for position in self._listed]
        leaves = iter(values)
        return [x.unflatten(itertools.islice(leaves, x.num_leaves)) for x in self._structures]

    def from_trees(self, trees: list[Tree]) -> list[Any]:
        """The inverse of `as_trees`."""
        return self._merge(self._flatten_groups(trees, "the updates"))

    def _leaves(self, tree: Tree, what: str) -> list[Any]:
        if self._is_simple:
            try:
                return self._flatten(tree)  # type: ignore[no-any-return]
            except (ValueError, RecursionError):  # optree's message shows the whole tree.
                pass
        if not self.grouped:
            tree = [tree]
        elif not isinstance(tree, list | tuple) or len(tree) != len(self.sources):
            raise ValueError(
                f"grads must be a list with one entry for each of the {len(self.sources)} groups, "
                f"not {sketch(tree)}"
            )
        return self._merge(self._flatten_groups(tree, what))

    def _flatten_groups(self, trees: Iterable[Tree], what: str) -> list[Any]:
        leaves: list[Any] = []
        for structure, tree, given in zip(self._structures, trees, self._records, strict=True):
            if given is None:  # For a dataclass, optree would print every array at every step.
                with contextlib.suppress(ValueError, RecursionError):
                    leaves += structure.flatten_up_to(tree)
                    continue
            leaves += match(structure, tree, what, (), given)
        return leaves

    def _merge(self, leaves: list[Any]) -> list[Any]:
        if len(leaves) == len(self.names):
            return leaves
        merged: list[Any] = [None] * len(self.names)
        for position, leaf in zip(self._listed, leaves, strict=True):
            if merged[position] is None:
                merged[position] = leaf
            elif leaf is not None and leaf is not merged[position]:
                raise ValueError(
                    f"parameter {self.names[position]!r} is listed twice and got two gradients; "
                    "pass their sum in one place and None in the other"
                )
        return merged


def is_fresh_copy(first: Any, second: Any) -> bool:
    """Whether two readings of one writable array show that a change to it would be lost."""
    if first is second or not (is_writable(first) and is_array(second)):
        return False
    if isinstance(first, np.memmap) and first.mode in ("r+", "w+"):  # Two maps of one file.
        return False
    return extent(first) is not None and not any(overlaps([first, second]))


def _unwrapped(values: list[Any]) -> list[Any]:
    return [x if type(x) is np.ndarray or x is None else frameworks.unwrapped(x) for x in values]


def _with_scalars_joined(tree: Tree) -> Tree:
    leaves = optree.tree_leaves(tree)
    if len(leaves) < 2 or not all(map(Scalars.can_hold, leaves)):
        return tree
    # The members' names decide their order in the vector, so a checkpoint must see them differ.
    paths = optree.tree_paths(tree)
    name = None
    if any(type(key) is not int for path in paths for key in path):
        name = f"scalars-{zlib.crc32(repr(list(map(dotted, paths))).encode()):08x}"
    return Scalars(list({id(leaf): leaf for leaf in leaves}.values()), name)
