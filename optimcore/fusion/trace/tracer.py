"""The symbolic array that a rule is run on, and its array namespace."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import optree

from optimcore.arrays import control
from optimcore.arrays.memory import HOST, Place, place_of
from optimcore.arrays.namespace import ELEMENTWISE, PYTHON_NUMBERS, Symbolic, is_array, on_numbers
from optimcore.fusion.trace import calls, operations
from optimcore.fusion.trace.dtypes import BOOL, FLOAT, INT, NUMBER_TYPES
from optimcore.fusion.trace.graph import LARGEST_EXACT_INTEGER, Graph, Node, Untraceable


class Tracer(Symbolic):
    """Stands for an array or a Python number, and records what is done with it."""

    __slots__ = ("_is_read_only", "graph", "node")
    __array_priority__ = 1000

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph = graph
        self.node = node
        self._is_read_only = False

    def read_only(self) -> "Tracer":
        """Have this tracer refuse to be changed in place, and return it."""
        self._is_read_only = True
        return self

    shape = property(lambda self: self.node.shape or ())
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    dtype = property(operator.attrgetter("node.dtype"))
    device = property(lambda self: self.place.device or "cpu")
    real = property(lambda self: apply("real", self))
    imag = property(lambda self: apply("imag", self))
    T = property(lambda self: apply("transpose", self))
    mT = property(lambda self: apply("swapaxes", self, -1, -2))

    @property
    def place(self) -> Place:
        """Where arrays made beside this one go."""
        return self.node.place or HOST

    @property
    def is_number(self) -> bool:
        return self.node.place is None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Have `isinstance` answer as it would eagerly. C code, such as `math`, is not misled."""
        if self.is_number:
            return NUMBER_TYPES[self.dtype]
        if self.place is not HOST:
            return Tracer  # CuPy's operators would take it for an array of their own.
        return np.ndarray if self.shape else self.dtype.type

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{'' if self.is_number else list(self.shape)}>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return int(self.shape[0])

    def __iter__(self) -> Any:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError("the truth value of an array of several elements is ambiguous")
        return self.graph.decide(apply("any", self).node)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, Tracer) and part.dtype == BOOL for part in parts):
            self.graph.refuse("the shape that a boolean index gives depends on the data")
        return call_python(operator.getitem, self, index)

    def _needs_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.graph.refuse("a traced value was converted to a Python number or a concrete array")

    __float__ = __int__ = __index__ = __complex__ = __round__ = __hash__ = _needs_value
    __array__ = __dlpack__ = item = tolist = get = _needs_value

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        self.graph.refuse("part of an array was assigned to")

    def __array_namespace__(self, api_version: str | None = None) -> "TracingNamespace":
        return _namespace_over(self.place.xp)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs or method == "at":
            self.graph.refuse("a ufunc wrote in place")
        if method != "__call__" or kwargs or ufunc.__name__ not in vars(np):
            return call_python(getattr(ufunc, method), *args, **kwargs)
        # NumPy's own functions turn Python numbers into scalars that have a dtype.
        if all(type(arg) in PYTHON_NUMBERS or getattr(arg, "is_number", False) for arg in args):
            args = tuple(apply("asarray", arg) if isinstance(arg, Tracer) else arg for arg in args)
        return apply(ufunc.__name__, *args)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return apply(name, *args, **kwargs)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        """As an array's method."""
        return apply("astype", self, dtype)

    def reshape(self, *shape: Any) -> Any:
        """As an array's method."""
        return apply("reshape", self, shape[0] if len(shape) == 1 else shape)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"a traced array has no attribute {name!r}")
        return functools.partial(apply, name, self)

    def trace_cond(self, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        # Guards on each parameter's own values would need a plan for every combination.
        if self.node.owner >= 0:
            return control.select(self, if_true(), if_false())
        return if_true() if self else if_false()

    def trace_check(self) -> None:
        self.graph.check(self.node)

    def trace_call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            return call_python(control.call, *map(self.graph.original, (function, *args)))
        except calls.ClosesOverTracer:
            return function(*args)


_METHODS = {"all", "any", "clip", "conj", "copy", "dot", "max", "mean", "min", "prod", "ravel"}
_METHODS |= {"squeeze", "std", "sum", "var"}


def _define_operator(method: str, name: str) -> None:
    def in_place(self: Tracer, other: Any) -> Tracer:
        result: Tracer = apply(name, self, other)
        if self._is_read_only:
            self.graph.refuse("an array that the rule did not compute was changed in place")
        if self.is_number or self.node.shape is None:
            return result
        if self.node.op in ("buffer", "captured", "result"):
            self.graph.refuse("an array that the rule did not compute was changed in place")
        self.node = result.astype(self.dtype).node
        return self

    setattr(Tracer, f"__{method}__", lambda self, *other: apply(name, self, *other))
    if method not in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Tracer, f"__r{method}__", lambda self, other: apply(name, other, self))
        setattr(Tracer, f"__i{method}__", in_place)


_OPERATORS = """add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder
pow:pow matmul:matmul and:bitwise_and or:bitwise_or xor:bitwise_xor neg:negative pos:positive
abs:abs invert:bitwise_invert lt:less le:less_equal gt:greater ge:greater_equal eq:equal
ne:not_equal"""
for _pair in _OPERATORS.split():
    _define_operator(*_pair.split(":"))


class TracingNamespace:
    """An array library, whose functions are recorded when they are given a tracer."""

    def __init__(self, library: Any, prefix: str = "") -> None:
        self._library = library
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._library, name)
        if name in ("linalg", "fft"):
            return TracingNamespace(real, f"{name}.")
        if name in ("finfo", "iinfo", "result_type", "can_cast"):
            return lambda *args: real(*(a.dtype if isinstance(a, Tracer) else a for a in args))
        if isinstance(real, type) or not callable(real):
            return real

        def function(*args: Any, **kwargs: Any) -> Any:
            if _first_tracer(args, kwargs) is None:
                return real(*args, **kwargs)
            return apply(self._prefix + name, *args, **kwargs)

        setattr(self, name, function)
        return function


_namespace_over = functools.cache(TracingNamespace)


def _first_tracer(args: Any, kwargs: Any) -> Tracer | None:
    for arg in args:
        if type(arg) is Tracer:
            return arg
    return next((x for x in optree.tree_iter((args, kwargs)) if type(x) is Tracer), None)


def to_node(graph: Graph, value: Any) -> Node:
    """Return the node for a tracer, a number, or an array that the rule holds."""
    if type(value) is Tracer:
        if value.graph is not graph:
            raise Untraceable("the rule kept a value from an earlier step outside its state")
        return value.node
    if type(value) in PYTHON_NUMBERS:
        return graph.constant(value)
    if isinstance(value, np.generic) and operations.in_kernels(value.dtype):
        return operations.cast(graph, graph.constant(value.item()), value.dtype, HOST)
    if isinstance(value, complex | list | tuple | np.generic):
        value = np.asarray(value)
    if not is_array(value):
        raise Untraceable(f"a {type(value).__name__} is neither a number nor an array")
    node = graph.node("captured", (), value.shape, value.dtype, place_of(value), id(value))
    return operations.as_operand(graph, graph.known(node, value))


def call_python(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Record a call that is made again at each step."""
    tracer = _first_tracer(args, kwargs)
    assert tracer is not None
    graph = tracer.graph
    args, kwargs = optree.tree_map(
        lambda x: to_node(graph, x) if type(x) is Tracer else x, (args, kwargs)
    )
    results = calls.record(graph, function, args, kwargs)
    return optree.tree_map(lambda node: Tracer(graph, node), results)


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """Record an array function: inside the kernels if it can be, else as a call to the library."""
    name = _SYNONYMS.get(name, name)
    result = None
    lower = args[0].graph.lowerings.get(name) if args and type(args[0]) is Tracer else None
    if lower is not None and operations.in_kernels(args[0].dtype):
        result = lower(*args, **kwargs)
    if result is None and not kwargs:
        if name in _MIRRORED:
            return apply(_MIRRORED[name], *reversed(args))
        if name in operations.PRIMITIVES:
            result = _primitive(name, args)
    return _library(name, args, kwargs) if result is None else result


_SYNONYMS = {"absolute": "abs", "power": "pow", "conjugate": "conj", "amax": "max", "amin": "min"}
_SYNONYMS |= {"invert": "bitwise_invert"}
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_SHAPED_BY_DATA = ("nonzero", "argwhere", "flatnonzero", "unique", "compress", "extract")
_IN_PLACE = ("copyto", "put", "place", "fill_diagonal")


def _primitive(name: str, args: tuple[Any, ...]) -> Tracer | None:
    if name == "where" and len(args) == 1:
        raise Untraceable("the shape that where(condition) gives depends on the data")
    graph = (args[0] if type(args[0]) is Tracer else _first_tracer(args, {})).graph  # type: ignore[union-attr]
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
    node_or_none = operations.primitive(graph, name, nodes)
    if node_or_none is None:
        return None
    result = Tracer(graph, node_or_none)
    is_product = name == "multiply" and node_or_none.shape is None and node_or_none.dtype == INT
    if is_product and not abs(result.astype(FLOAT)) < LARGEST_EXACT_INTEGER:
        raise Untraceable("a product of integers is too large for a register")
    return result


def _library(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name.startswith(_SHAPED_BY_DATA):
        raise Untraceable(f"the shape that {name} gives depends on the data")
    if name.startswith(_IN_PLACE) or kwargs.get("out") is not None:
        raise Untraceable(f"{name} writes in place")
    leaves = optree.tree_leaves((args, kwargs))
    arrays = [leaf for leaf in leaves if is_array(leaf)]
    if not arrays and name in ELEMENTWISE:
        return call_python(on_numbers, name, *args, **kwargs)
    places = [array.place for array in arrays if type(array) is Tracer]
    xp = (places[0] if places else place_of(arrays[0]) if arrays else HOST).xp
    return call_python(operator.attrgetter(name)(xp), *args, **kwargs)
