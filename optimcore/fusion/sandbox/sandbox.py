"""Hand a trace the stand-in for each thing that a rule reaches, and refuse what cannot be replayed.

| A rule reads | The trace gets | Each step checks |
|---|---|---|
| An immutable value, or a pure function of a library | Itself | That it is the same |
| An array, or a number that has changed before | An input | Its type, shape and dtype |
| A list, tuple, dict or set | A replica, which must end as it began | Its keys, and each item |
| A function in Python | A clone, with stand-ins for its variables | That its code is the same |
| Anything else | A read-only `StandIn` | Each attribute that was read |
"""

import contextlib
import functools
import operator
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import optree

from optimcore.arrays import tensors
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import is_array
from optimcore.fusion.sandbox import bytecode, contents, library, namespaces
from optimcore.fusion.sandbox.bytecode import Line
from optimcore.fusion.sandbox.guards import MISSING, Guards, Keys, Read, root
from optimcore.fusion.sandbox.inputs import as_input
from optimcore.fusion.sandbox.namespaces import Globals
from optimcore.fusion.sandbox.stand_ins import KEEP_IN_STATE, Access, StandIn, access_of, length
from optimcore.fusion.sandbox.watch import Watch
from optimcore.fusion.trace.calls import ClosesOverTracer
from optimcore.fusion.trace.graph import Graph, Impure, fits_register
from optimcore.fusion.trace.tracer import Tracer

MOST_ITEMS = 10_000
"""A longer container is read item by item."""

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


class Sandbox:
    """The stand-ins of one trace.

    Args:
        graph: The trace.
        guards: Where its reads are recorded.
        is_trusted: The user has said that the rule is pure. What would be refused is then done,
            for real and once.
    """

    def __init__(self, graph: Graph, guards: Guards, is_trusted: bool) -> None:
        self.graph, self.guards, self.is_trusted = graph, guards, is_trusted
        self.watch = Watch()
        self._entered: dict[int, tuple[Read, Any]] = {}
        self._originals: dict[int, tuple[Read, Any]] = {}
        self._copies: dict[int, Any] = {}
        self._clones: dict[types.FunctionType, Any] = {}
        self._replicas: dict[Read, Any] = {}
        self._globals: dict[int, Globals] = {}
        self._records: set[type] = set()
        graph.original = self.original
        guards.inputs = set()

    @property
    def has_run_user_code(self) -> bool:
        """Whether anything but the libraries' own functions has been called."""
        return bool(self._clones)

    def enter(self, read: Read, is_ours: bool = False) -> Any:
        """Return what the trace gets for a value. A container that `is_ours` never changes."""
        value, kind = read.value, type(read.value)
        if kind is Tracer or issubclass(kind, StandIn) or self.guards.is_bypassed:
            return value
        if self.graph.has_tensors and not is_ours and library.tells_tensors_from_arrays(value):
            self.graph.refuse_on_tensors(read.name)
        if library.is_immutable(value):
            return self._immutable(read)
        if id(value) not in self._entered:
            stand_in = self._stand_in(read, is_ours)
            self._entered[id(value)] = read, stand_in
            if stand_in is not value and kind is not types.MethodType:
                self._originals[id(stand_in)] = read, stand_in
        first, stand_in = self._entered[id(value)]
        if first is not read and (first.pinned or first.parent is None):
            read.pinned = True
        elif first is not read:
            self.guards.fact(read, _is_same, first)
        return stand_in

    def _immutable(self, read: Read) -> Any:
        changes, value = self.guards.changes, read.value
        is_number = type(value) in (int, float) or is_array(value)
        is_input = read.path in changes.varying and read.path not in changes.concrete
        if is_number and is_input and fits_register(value):
            return self._input(read)
        read.pinned = True
        return value

    def _input(self, read: Read) -> Any:
        self.guards.inputs.add(read.path)
        return as_input(self.graph, read)

    def _stand_in(self, read: Read, is_ours: bool) -> Any:
        value, kind = read.value, type(read.value)
        if self.graph.has_tensors and tensors.is_tensor(value):
            is_usual = tensors.is_viewed(place_of(value)) and not tensors.is_subclass(value)
            if not is_usual or read.path in self.guards.changes.concrete:
                self.graph.refuse_on_tensors(read.name)
            return self._input(read)
        if kind.__name__ == "ndarray" and is_array(value):
            if read.path not in self.guards.changes.concrete:
                return self._input(read)
            self.guards.fact(read, contents.bytes_of)
            return self.watch.replica(read, place_of(value).copy(value, value.dtype))
        if kind is types.MethodType and not (is_ours and library.is_ours(type(value.__self__))):
            function = self.enter(self.guards.read(read, getattr, "__func__", read.name))
            instance = self.enter(self.guards.read(read, getattr, "__self__", "self"))
            return types.MethodType(function, instance)
        if kind in (list, tuple, set, *contents.DICTS) or optree.is_namedtuple_instance(value):
            is_fixed = is_ours or (read.parent is None and isinstance(value, tuple))
            if is_fixed and contents.is_convertible(value):
                return self._with_parts_entered(read, is_ours)
            is_steady = (*read.path, _keys_of(value), None) not in self.guards.changes.varying
            if is_steady and len(value) <= MOST_ITEMS and contents.is_convertible(value):
                return self.replica(read)
            return Access(self, read).stand_in
        if issubclass(kind, functools.partial) and contents.is_convertible(value):
            read.pinned = True
            return self._with_parts_entered(read, is_ours=False)
        if is_ours and (kind in (types.CellType, types.MethodType) or library.is_ours(kind)):
            return self._with_parts_entered(read, is_ours)
        record = value if issubclass(kind, type) else kind
        is_code = issubclass(kind, type | types.ModuleType) or kind is types.FunctionType
        if replacement := namespaces.replacement(self, value):
            read.pinned = True
            return replacement
        if library.is_pure(value):
            read.pinned = True
            return self._with_parts_entered(read, True) if kind is types.FunctionType else value
        if library.is_record(record):
            read.pinned = True
            self._records.add(record)
            return value
        read.pinned |= is_code
        return Access(self, read).stand_in

    def _with_parts_entered(self, read: Read, is_ours: bool) -> Any:
        def enter(part: Any) -> Any:
            return self.enter(root(part, _name_of(part, read.name)), is_ours)

        return contents.converted(read.value, enter, self._copies)

    def replica(self, read: Read) -> Any:
        """Return a plain container of the stand-ins for the items of a container."""
        if read in self._replicas:
            return self._replicas[read]
        value = read.value

        def item(key: Any) -> Any:
            name = f"{read.name}[{key!r}]"
            return self.enter(self.guards.read(read, operator.getitem, key, name))

        if len(value) > MOST_ITEMS:
            self.refuse(f"it goes through all of {read.name}, which is long", "use an array")
            return value
        keys = self.guards.fact(read, _keys_of(value))
        replica: Any
        kind: Any
        if isinstance(value, tuple):
            kind = type(value) if contents.is_convertible(value) else tuple
            replica = tuple.__new__(kind, map(item, range(keys)))
        elif isinstance(value, list):
            replica = list(map(item, range(keys)))
        elif isinstance(value, set):
            replica = {self.enter(root(key, read.name)) for key in keys}
        else:
            kind = type(value) if type(value) in contents.DICTS else dict
            replica = kind({self.enter(root(key, read.name)): item(key) for key in keys})
        self._replicas[read] = self.watch.replica(read, replica)
        return replica

    def clone(self, function: Any, name: str) -> Any:
        """Return a function that runs the code of a user's function on stand-ins."""
        if function not in self._clones:
            start, real = root(function, name), function.__globals__
            code = self.guards.fact(start, getattr, "__code__")
            if not self.is_trusted and (unsafe := bytecode.first_unsafe(code)):
                self.refuse(*unsafe)
            if id(real) not in self._globals:
                self._globals[id(real)] = Globals(self, real)
            if function.__defaults__:
                self.guards.fact(start, getattr, "__defaults__")
            names = {id(part): name or "" for name, part in contents.parts(function) or ()}
            self._clones[function] = contents.function_like(
                function,
                self._globals[id(real)],
                map(self._cell, function.__closure__ or (), code.co_freevars),
                lambda default: self.enter(root(default, names[id(default)])),
            )
        return self._clones[function]

    def _cell(self, cell: types.CellType, name: str) -> types.CellType:
        if id(cell) not in self._entered:
            start, copy = root(cell, name), types.CellType()
            self._entered[id(cell)] = self._originals[id(copy)] = start, copy
            read = self.guards.read(start, contents.cell_value, None, name)
            if read.value is not MISSING:
                copy.cell_contents = self.enter(read)
            self.watch.replica(start, copy)
        return self._entered[id(cell)][1]  # type: ignore[no-any-return]

    def original(self, value: Any) -> Any:
        """Return the real thing for an argument of `call`, which runs outside the sandbox."""
        copies: dict[int, Any] = {}

        def restore(part: Any, is_held: bool = False) -> Any:
            kind = type(part)
            if kind is Tracer and not is_held:
                return part
            if id(part) in self._originals:
                read, _ = self._originals[id(part)]
                read.pinned = True
                return read.value
            if kind is types.FunctionType and type(part.__globals__) is Globals:
                held = functools.partial(restore, is_held=True)
                cells = map(held, part.__closure__ or ())
                return contents.function_like(part, part.__globals__.real, cells, held)
            if contents.is_convertible(part) and not (is_held and kind in (list, set, dict)):
                return contents.converted(part, lambda x: restore(x, is_held), copies)
            # What the trace has made would outlive its step in the function that holds it.
            is_constant = not issubclass(kind, StandIn | Tracer) and (
                library.is_immutable(part) or library.is_pure(part) or isinstance(part, type)
            )
            if issubclass(kind, StandIn) or (is_held and not is_constant):
                raise ClosesOverTracer
            return part

        return restore(value)

    def unwrapped(self, value: Any) -> Any:
        """Return the real thing for a stand-in, and anything else as it is."""
        if type(value) is tuple:
            return tuple(map(self.unwrapped, value))
        if issubclass(type(value), StandIn):
            return access_of(value).value
        is_wrapped = id(value) in self._originals and callable(value)
        return self._originals[id(value)][0].value if is_wrapped else value

    def refuse(self, what: str, remedy: str, line: Line | None = None) -> None:
        """End the trace, unless the rule is trusted."""
        if self.is_trusted:
            return
        stack = traceback.walk_stack(None)
        lines = [Line(f.f_code, number) for f, number in stack if type(f.f_globals) is Globals]
        lines = [line, *lines] if line else lines
        lines.sort(key=lambda line: line.code.co_filename.startswith(_INSTALLED))
        place = f", at {lines[0]}" if lines else ""
        error = Impure(f"{what}{place}; {remedy}")
        self.graph.refusal = self.graph.refusal or error
        raise error

    @contextlib.contextmanager
    def checking(self, structures: list[optree.PyTreeSpec], stale: str | None) -> Iterator[None]:
        """See what a block has done to the replicas, and to trees of these structures.

        `stale` names a variable of the factory's whose value a new build does not have.
        """
        try:
            yield
        finally:
            try:
                self.check_changes()
                if stale:
                    what = f"it keeps {stale} outside its state"
                    self.refuse(what, KEEP_IN_STATE, self._mention(stale.strip("'")))
                if self.has_run_user_code:
                    self._check_records(structures)
            finally:  # The stand-ins refer back here, and that cycle would keep the state alive.
                self.graph.original = lambda value: value
                vars(self).clear()

    def check_changes(self) -> None:
        """Refuse a rule that has changed anything which outlives a step."""
        names = []
        for namespace in self._globals.values():
            for name, value in namespace.assigned().items():
                self.guards.forget((*namespace.read.path, operator.getitem, name))
                names.append(name)
                if self.is_trusted:
                    namespace.real[name] = self.unwrapped(value)
        for name, read, changed in self.watch.changed():
            names.append(name)
            if read:
                self.guards.forget(read.path)
                if self.is_trusted:
                    contents.write_back(read.value, changed, self.unwrapped)
        if names:
            variable = names[0].partition("[")[0].rpartition(".")[2]
            self.refuse(f"it changes {names[0]}", KEEP_IN_STATE, self._mention(variable))

    def _check_records(self, structures: Iterable[optree.PyTreeSpec]) -> None:
        """Refuse the methods of the trees' own classes, which have run outside the sandbox."""
        pending = list(structures)
        while pending:
            structure = pending.pop()
            self._records.add(structure.type or tuple)
            pending += structure.children()
        for kind in self._records:
            for name in library.own_members(kind):
                if (line := self._mention(name)) or name.startswith("__"):
                    what = f"it uses {kind.__name__}.{name}, which is out of a trace's sight"
                    self.refuse(what, "move that out of the class", line)

    def _mention(self, name: str) -> Line | None:
        return bytecode.mention((function.__code__ for function in reversed(self._clones)), name)


def _is_same(value: Any, other: Read) -> bool:
    return value is other.value


def _keys(container: Any, _: Any) -> Keys:
    return Keys(container)


def _keys_of(container: Any) -> Callable[[Any, Any], Any]:
    return length if isinstance(container, list | tuple) else _keys


def _name_of(value: Any, holder: str) -> str:
    is_named = type(value) in (types.FunctionType, types.BuiltinFunctionType, types.MethodType)
    return getattr(value, "__name__", holder) if is_named else holder
