"""The symbolic array that a rule is run on, and how its operations are recorded."""

import functools
import inspect
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import optree

from optimcore.arrays import control
from optimcore.arrays.memory import HOST, Place, place_of
from optimcore.arrays.namespace import (
    ELEMENTWISE,
    PYTHON_NUMBERS,
    Symbolic,
    is_array,
    is_number,
    on_numbers,
)
from optimcore.arrays.tensors import is_tensor
from optimcore.fusion.trace import (
    aliases,
    callers,
    calls,
    exactness,
    intrinsics,
    operations,
    tensor_dtype,
)
from optimcore.fusion.trace.dtypes import BOOL, FLOAT, INT, NUMBER_TYPES
from optimcore.fusion.trace.graph import Graph, Node, current_graph
from optimcore.fusion.trace.journal import watching
from optimcore.fusion.trace.namespace import TracingNamespace


class _NeedsGuard(BaseException):
    """A side of a `cond` calls a user's function, which may run only if that side is taken."""


def _of_arrays(getter: Callable[["Tracer"], Any], unlike_a_tensors: str = "") -> Any:
    """Return a property that a user does not find on a Python number."""

    def get(self: "Tracer") -> Any:
        if self.node.place is None and callers.called_by_user():
            raise AttributeError
        if unlike_a_tensors and self.graph.has_tensors and callers.called_by_rule():
            self.graph.refuse_on_tensors(f"the attribute {unlike_a_tensors!r}")
        return getter(self)

    return property(get)


class Tracer(Symbolic):
    """Stands for an array or a Python number, and records what is done with it.

    A change in place gives it a new node. The tracers that may share its memory lose theirs, and
    refuse to be used again.
    """

    __slots__ = ("__weakref__", "_is_read_only", "_made_by", "_sharers", "graph", "node")
    __array_priority__ = 1000

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph = graph
        self.node = node
        self._is_read_only = False
        self._made_by = ""
        self._sharers: list[weakref.ref[Tracer]] | None = None

    def read_only(self) -> "Tracer":
        """Have this tracer refuse to be changed in place, and return it."""
        self._is_read_only = True
        return self

    shape = _of_arrays(lambda self: self.node.shape or ())
    ndim = _of_arrays(lambda self: len(self.shape))
    size = _of_arrays(lambda self: math.prod(self.shape), unlike_a_tensors="size")
    itemsize = _of_arrays(operator.attrgetter("node.dtype.itemsize"))
    device = _of_arrays(lambda self: self.place.device or "cpu", unlike_a_tensors="device")
    T = _of_arrays(lambda self: apply("transpose", self))
    mT = _of_arrays(lambda self: apply("swapaxes", self, -1, -2))
    real = property(lambda self: apply("real", self))
    imag = property(lambda self: apply("imag", self))

    @property
    def dtype(self) -> Any:
        """As an array's. A user does not find it on a Python number."""
        node, has_tensors = self.node, self.graph.has_tensors
        if (node.place is None or has_tensors) and callers.called_by_user():
            if node.place is None:
                raise AttributeError
            return tensor_dtype.TensorDtype(self.graph, node.dtype)
        return node.dtype

    @property
    def place(self) -> Place:
        """Where arrays made beside this one go."""
        return self.node.place or HOST

    @property
    def is_number(self) -> bool:
        return self.node.place is None

    @property
    def is_immutable(self) -> bool:
        """Whether it is known to be a number or a NumPy scalar, and not a 0-d array."""
        is_scalar = self.node.shape is None and self.place is HOST
        return self.is_number or (is_scalar and aliases.gives_scalar(self._made_by))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Have `isinstance` answer as it would eagerly. C code, such as `math`, is not misled."""
        if self.is_number:
            return NUMBER_TYPES[self.dtype]
        if self.graph.has_tensors and callers.called_by_user():
            self.graph.refuse_on_tensors("the type of an array")
        if self.place is not HOST:
            return Tracer  # CuPy's operators would take it for an array of their own.
        return np.ndarray if self.shape else self.dtype.type

    def __repr__(self, specification: str = "") -> str:
        if current_graph.get() is self.graph and callers.issued_by_user():
            self.graph.refuse("a traced value was turned into text")
        return f"<traced {self.dtype}{'' if self.is_number else list(self.shape)}>"

    __format__ = __repr__

    def _length(self) -> int:
        if self.shape:
            return int(self.shape[0])
        if callers.issued_by_user():  # A 0-d array has the method, and a scalar has not.
            self.graph.refuse("a 0-d value has no length")
        raise TypeError("len() of a 0-d array")

    __len__ = _of_arrays(lambda self: self._length().__int__)
    __iter__ = _of_arrays(lambda self: map(self.__getitem__, range(self._length())).__iter__)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError("the truth value of an array of several elements is ambiguous")
        return self.graph.decide(apply("any", self).node)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, Tracer) and part.dtype == BOOL for part in parts):
            self.graph.refuse("the shape that a boolean index gives depends on the data")
        steps = [part.step for part in parts if type(part) is slice and type(part.step) is int]
        if min(steps, default=1) < 0 and callers.called_by_user():
            self.graph.refuse_on_tensors("a negative step")
        if any(part is None for part in parts) and all(map(_takes_all, parts)):
            shape = np.broadcast_to(False, self.shape)[index].shape
            if (added := _fused("reshape", (self, shape), {})) is not None:
                return _sharing(added, self)
        result = call_python(operator.getitem, self, index)
        if result.shape or self.place is not HOST or any(part is ... for part in parts):
            return _sharing(result, self)
        result._made_by = "max"  # An element is a scalar, as a reduction is.
        return result

    def _needs_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.graph.refuse("a traced value was converted to a Python number or a concrete array")

    __float__ = __int__ = __index__ = __complex__ = __round__ = __hash__ = _needs_value
    __array__ = __dlpack__ = __trunc__ = __contains__ = __reduce_ex__ = _needs_value

    def __copy__(self, memo: Any = None) -> Any:
        return self if self.is_number else apply("copy", self)

    __deepcopy__ = __copy__

    def __divmod__(self, other: Any) -> Any:
        return _operate("floordiv", self, other), _operate("mod", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _operate("floordiv", other, self), _operate("mod", other, self)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        self.graph.refuse("part of an array was assigned to")

    def __array_namespace__(self, api_version: str | None = None) -> TracingNamespace:
        return _namespace_over(self.place.xp)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs or method == "at":
            self.graph.refuse("a ufunc wrote in place")
        if method != "__call__" or kwargs or ufunc is not vars(np).get(name := ufunc.__name__):
            return call_python(getattr(ufunc, method), *args, **kwargs)
        return _record(name, ufunc, args, kwargs, True)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return _record(name, self._needs_value, args, kwargs, True)

    def __getattr__(self, name: str) -> Any:
        if name == "node":
            self.graph.refuse("an array was used after a change in place to one that it may alias")
        by_user = callers.called_by_user()
        if by_user and not self.is_number:
            self.graph.refuse_on_tensors(f"the attribute {name!r}")
        kind = NUMBER_TYPES[self.dtype] if self.is_number else self.place.xp.ndarray
        if name in _METHODS and not (by_user and self.is_number):
            return functools.partial(_METHODS[name], self)
        if by_user and not name.startswith("_") and hasattr(kind, name):
            if name in ("item", "tolist", "get"):
                self._needs_value()
            self.graph.refuse(f"the attribute {name!r} cannot be traced")
        raise AttributeError(f"a traced {kind.__name__} has no attribute {name!r}")

    def trace_cond(self, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        # Guards on each parameter's own values would need a plan for every combination.
        if self.node.owner < 0 or self.size != 1:
            return if_true() if self else if_false()
        graph, holds, sides = self.graph, apply("any", self), []
        graph.predicates.add(holds.node)
        try:
            for condition, side in ((holds, if_true), (apply("logical_not", holds), if_false)):
                graph.branches.append((condition.node, graph.size))
                try:
                    sides.append(side())
                finally:
                    graph.branches.pop()
        except _NeedsGuard:
            return if_true() if self else if_false()
        return optree.tree_map(
            lambda a, b: a if a is b else _sharing(control.select(holds, a, b), a, b), *sides
        )

    def trace(self, name: str, *args: Any) -> Any:
        return Tracer(self.graph, intrinsics.BY_NAME[name](self.graph, self.node, *args))

    def trace_check(self) -> None:
        self.graph.check(self.node)

    def trace_call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return _trace_call(self.graph, function, args)

    def _change(self, result: "Tracer") -> "Tracer":
        """Finish an operator such as `+=`, whose value is `result`."""
        graph, is_scalar = self.graph, self.node.shape is None
        if self.is_immutable:
            return result
        if self._is_read_only:
            graph.refuse("an array that the rule did not compute was changed in place")
        if graph.branches and self.node.index <= graph.branches[-1][1]:
            graph.refuse("one side of a cond changed an array in place")
        # Whether a 0-d value is an array, which keeps its dtype, or a scalar is not known here.
        casting: Any = "no" if is_scalar else "same_kind"
        if result.shape != self.shape or not np.can_cast(result.dtype, self.dtype, casting):
            graph.refuse("the result of an operation in place does not fit its array")
        node = apply("astype", result, self.dtype).node
        changed = Tracer(graph, node) if is_scalar else self
        for reference in self._sharers or [weakref.ref(self)]:
            if (sharer := reference()) is not None:
                sharer.node = node  # It may have lost its own already.
                del sharer.node
        changed.node = node
        return changed


def _takes_all(part: Any) -> bool:
    if type(part) is slice:
        return part.start is None and part.stop is None and part.step is None
    return part is None or part is ...


def _sharing(result: Any, *sources: Any) -> Any:
    """Note that the arrays in `result` may be views of those in `sources`, and return it."""
    views = [x for x in optree.tree_leaves(result) if type(x) is Tracer and not x.is_number]
    bases = [x for x in optree.tree_leaves(sources) if is_array(x)]
    if not views or not bases:
        return result
    tracers = [x for x in (*bases, *views) if type(x) is Tracer]
    is_writable = all(type(x) is Tracer and not x._is_read_only for x in bases)
    for view in views:
        if not is_writable and not any(view is base for base in bases):
            view.read_only()
    # What views an input cannot change, nor can the input.
    if any(not x._is_read_only for x in tracers):
        group = {id(r()): r for x in tracers for r in x._sharers or [weakref.ref(x)]}
        sharers = list(group.values())
        for reference in sharers:
            if (sharer := reference()) is not None:
                sharer._sharers = sharers
    return result


def _as_tuple(args: tuple[Any, ...]) -> Any:
    return args[0] if len(args) == 1 else args


_PLAIN_METHODS = """all any argmax argmin astype clip copy cumsum dot max mean min prod ravel round
squeeze std sum swapaxes trace var"""
_METHODS: dict[str, Callable[..., Any]] = {
    **{name: lambda *a, _name=name, **k: apply(_name, *a, **k) for name in _PLAIN_METHODS.split()},
    "conj": lambda x: _sharing(apply("conj", x), x),
    "flatten": lambda x: apply("copy", apply("ravel", x)),
    "reshape": lambda x, *shape, **options: apply("reshape", x, _as_tuple(shape), **options),
    "transpose": lambda x, *axes: apply("transpose", x, _as_tuple(axes) if axes else None),
}

_OPERATOR_NAMES = """add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide
mod:remainder pow:pow matmul:matmul and:bitwise_and or:bitwise_or xor:bitwise_xor neg:negative
pos:positive abs:abs invert:bitwise_invert lt:less le:less_equal gt:greater ge:greater_equal
eq:equal ne:not_equal lshift:bitwise_left_shift rshift:bitwise_right_shift"""
_OPERATORS = dict(pair.split(":") for pair in _OPERATOR_NAMES.split())


def _operate(method: str, *args: Any) -> Any:
    """Record an operator, which on Python numbers is not the array function of its name."""
    name = _OPERATORS[method]
    for arg in args:
        if arg.node.shape is not None if type(arg) is Tracer else type(arg) is np.ndarray:
            return apply(name, *args)
    graph = _graph_of(args, {})
    if any(type(arg) in (list, tuple) for arg in args):
        graph.refuse("a list or tuple is combined with a traced scalar")
    if not all(is_number(arg) or type(arg) is complex for arg in args):
        return apply(name, *args)
    if complex not in map(type, args):
        nodes = [to_node(graph, arg) for arg in args]
        is_float = any(node.dtype == FLOAT for node in nodes)
        if method in ("truediv", "floordiv", "mod") and callers.issued_by_user():
            exactness.is_nonzero(graph, nodes[1])
        if method == "pow" and is_float and callers.issued_by_user():
            return Tracer(graph, exactness.python_power(graph, *nodes))
        if method == "invert":
            return -1 - args[0] if not is_float else graph.refuse("a float cannot be inverted")
        if method == "pos" and not is_float:
            return args[0] + 0
        # Python's integers do not wrap, and a negative shift raises.
        is_exact = name not in operations.SHIFTS or (
            method == "rshift" and type(args[1]) is int and args[1] >= 0
        )
        if is_exact and (result := _fused(name, args, {})) is not None:
            return result
    return call_python(getattr(operator, f"__{method}__"), *args)


def _define_operator(method: str) -> None:
    if method in ("neg", "pos", "abs", "invert"):
        setattr(Tracer, f"__{method}__", lambda self: _operate(method, self))
        return
    setattr(Tracer, f"__{method}__", lambda self, other: _operate(method, self, other))
    if method not in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Tracer, f"__r{method}__", lambda self, other: _operate(method, other, self))
        setattr(Tracer, f"__i{method}__", lambda self, x: self._change(_operate(method, self, x)))


for _method in _OPERATORS:
    _define_operator(_method)


def _record(name: str, real: Any, args: Any, kwargs: Any, makes_scalars: bool) -> Any:
    """Record a function of the library, or call it if nothing that it is given is traced."""
    if (graph := current_graph.get()) and graph.has_tensors:
        args = tuple(map(tensor_dtype.unwrapped, args))
        kwargs = {key: tensor_dtype.unwrapped(x) for key, x in kwargs.items()}
    if _first_tracer(args, kwargs) is None:
        return real(*args, **kwargs)
    # NumPy's own functions turn Python numbers into scalars that have a dtype.
    makes_scalars = makes_scalars and name not in ("real", "imag", "asarray", "array")
    if makes_scalars and not any(map(is_array, optree.tree_leaves((args, kwargs)))):
        args = [apply("asarray", arg) if type(arg) is Tracer else arg for arg in args]
    return apply(name, *args, **kwargs)


def _untraced(value: Any) -> Any:
    if type(value) is not Tracer:
        return tensor_dtype.unwrapped(value)
    return NUMBER_TYPES[value.dtype]() if value.is_number else value.dtype


@functools.cache
def _namespace_over(library: Any) -> TracingNamespace:
    return TracingNamespace(library, _record, _untraced)


def _first_tracer(args: Any, kwargs: Any) -> Tracer | None:
    for arg in args:
        if type(arg) is Tracer:
            return arg
    return next((x for x in optree.tree_iter((args, kwargs)) if type(x) is Tracer), None)


def _graph_of(args: Any, kwargs: Any) -> Graph:
    tracer = _first_tracer(args, kwargs)
    assert tracer is not None
    return tracer.graph


def to_node(graph: Graph, value: Any) -> Node:
    """Return the node for a tracer, a number, or an array that the rule holds."""
    if type(value) is Tracer:
        if value.graph is not graph:
            graph.refuse("the rule kept a value from an earlier step outside its state")
        return value.node
    if type(value) in PYTHON_NUMBERS:
        return graph.constant(value)
    if isinstance(value, np.generic) and operations.in_kernels(value.dtype):
        return operations.cast(graph, graph.constant(value.item()), value.dtype, HOST)
    if isinstance(value, complex | list | tuple | np.generic):
        value = np.asarray(value)
    if not is_array(value) or isinstance(value, np.matrix) or hasattr(value, "mask"):
        graph.refuse(f"a {type(value).__name__} is neither a number nor a plain array")
    if is_tensor(value):
        graph.refuse("a tensor came into the rule out of a trace's sight")
    graph.hold(value)
    node = graph.node("captured", (), value.shape, value.dtype, place_of(value), id(value))
    operand = operations.as_operand(graph, graph.known(node, value))
    exactness.fits_register(graph, operand)
    return operand


def call_python(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Record a call that is made again at each step."""
    return _call(_graph_of(args, kwargs), function, args, kwargs)


def _call(
    graph: Graph, function: Callable[..., Any], args: Any, kwargs: Any, is_kept: Any = None
) -> Any:
    args, kwargs = optree.tree_map(
        lambda x: to_node(graph, x) if type(x) is Tracer else x, (args, kwargs), is_leaf=is_kept
    )

    def traced(node: Node) -> Tracer:
        if node.place and node.dtype == INT and callers.issued_by_user():
            exactness.fits_register(graph, node)
        return Tracer(graph, node)

    return optree.tree_map(traced, calls.record(graph, function, args, kwargs, is_kept))


def _trace_call(graph: Graph, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        given = tuple(map(graph.original, (function, *args)))
        if graph.branches and callers.issued_by_user():
            raise _NeedsGuard
        # A list or dict from outside the rule is passed itself, since it may change between steps.
        pairs = zip(given[1:], args, strict=True)
        kept = {id(x) for x, arg in pairs if x is not arg and _first_tracer((x,), {}) is None}
        result = _call(graph, control.call, given, {}, (lambda x: id(x) in kept) if kept else None)
    except calls.ClosesOverTracer:
        return function(*args)
    if callers.is_pure(given[0]):
        return _sharing(result, args)
    # The function may keep what it returns.
    return optree.tree_map(Tracer.read_only, _sharing(result, args))


def watch_call(graph: Graph, function: Callable[..., Any], *args: Any) -> Any:
    """Record a `call` that has no tracer among its arguments, or has them only within trees."""
    if callers.is_pure(function):
        with watching(None):
            return function(*args)
    return _trace_call(graph, function, args)


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """Record an array function: inside the kernels if it can be, else as a call to the library."""
    name = _SYNONYMS.get(name, name)
    if name == "clip" and len(args) == 1 and kwargs.keys() == {"a_min", "a_max"}:
        args, kwargs = (*args, kwargs["a_min"], kwargs["a_max"]), {}
    if (kwargs or len(args) > 1) and aliases.writes(name, args, kwargs):
        _graph_of(args, kwargs).refuse(f"{name} may write in place")
    # On Python's booleans, NumPy's arithmetic is not Python's.
    is_odd = name in _ARITHMETIC and all(map(is_number, args)) and any(map(_is_bool, args))
    result = None if is_odd else _fused(name, args, kwargs)
    if result is None:
        result = _library(name, args, kwargs)
    if type(result) is Tracer and aliases.allocates(name):
        if not result.is_number:
            result._made_by = name
        return result
    if name == "astype" and kwargs.get("copy", True):
        return result
    if name.startswith(("broadcast", "diag", "linalg.diag", "imag", "lib.")):
        result = optree.tree_map(Tracer.read_only, result)
    return _sharing(result, args, kwargs)


_SYNONYMS = {"absolute": "abs", "power": "pow", "conjugate": "conj", "amax": "max", "amin": "min"}
_SYNONYMS |= {name: f"bitwise_{name}" for name in ("invert", "left_shift", "right_shift")}
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_SHAPED_BY_DATA = ("nonzero", "argwhere", "flatnonzero", "unique", "compress", "extract")
_ARITHMETIC = {name for name in ELEMENTWISE if not name.startswith(("logical", "where", "is"))}
_ARITHMETIC -= {"equal", "not_equal", "less", "less_equal", *_MIRRORED}


def _is_bool(number: Any) -> bool:
    return isinstance(number, bool)


def _fused(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record a function inside the kernels, or return `None` if they cannot hold this use of it."""
    result = None
    lower = args[0].graph.lowerings.get(name) if args and type(args[0]) is Tracer else None
    if lower and operations.in_kernels(args[0].node.dtype) and _takes(lower, len(args), *kwargs):
        result = lower(*args, **kwargs)
    if result is None and not kwargs:
        if name in _MIRRORED:
            return _fused(_MIRRORED[name], args[::-1], {})
        if name in operations.PRIMITIVES:
            result = _primitive(name, args)
    return result


@functools.cache
def _takes(function: Callable[..., Any], count: int, *keywords: str) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _primitive(name: str, args: tuple[Any, ...]) -> Tracer | None:
    graph = _graph_of(args, {})
    if name == "where" and len(args) != 3:
        graph.refuse("the shape that where(condition) gives depends on the data")
    if any(type(arg) is complex for arg in args):  # As a node it would be an array on the host.
        return None
    nodes, shape, shapes_differ = [], None, False
    for arg in args:
        node = arg.node if type(arg) is Tracer and arg.graph is graph else to_node(graph, arg)
        nodes.append(node)
        if node.shape is not None and node.shape != shape:
            shapes_differ = shape is not None
            shape = node.shape if shape is None else np.broadcast_shapes(shape, node.shape)
    for position, node in enumerate(nodes) if shapes_differ else ():
        if node.shape is not None and node.shape != shape:
            nodes[position] = apply("broadcast_to", Tracer(graph, node), shape).node
    made = operations.primitive(graph, name, nodes)
    if made is None:
        return None
    if made.dtype == INT and made.shape is None:
        may_grow = name in ("add", "subtract") or name in operations.BITWISE
        if name == "multiply" or (may_grow and callers.issued_by_user()):
            exactness.fits_register(graph, made)
    elif made.args[-1].dtype == np.int32 and callers.issued_by_user():
        for node in nodes:
            if node.place is None and node.dtype == INT:
                exactness.fits_int32(graph, node)
    return Tracer(graph, made)


def _library(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name.startswith(_SHAPED_BY_DATA):
        _graph_of(args, kwargs).refuse(f"the shape that {name} gives depends on the data")
    if "share" in name:
        _graph_of(args, kwargs).refuse(f"{name} asks about memory, which a trace does not have")
    leaves = optree.tree_leaves((args, kwargs))
    arrays = [leaf for leaf in leaves if is_array(leaf)]
    if not arrays and name in ELEMENTWISE:
        return call_python(on_numbers, name, *args, **kwargs)
    places = [array.place for array in arrays if type(array) is Tracer]
    if name == "where" and places and type(flag := args[0]) is Tracer and flag.is_number:
        # CuPy takes no Python number for the condition.
        args = (
            Tracer(flag.graph, operations.cast(flag.graph, flag.node, BOOL, places[0])),
            *args[1:],
        )
    xp = (places[0] if places else place_of(arrays[0]) if arrays else HOST).xp
    return call_python(operator.attrgetter(name)(xp), *args, **kwargs)
