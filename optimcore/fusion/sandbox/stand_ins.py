"""A read-only stand-in for any object, class, module or function. Each read of it is guarded."""

import functools
import inspect
import operator
import types
from typing import TYPE_CHECKING, Any

from optimcore.fusion.sandbox import library
from optimcore.fusion.sandbox.guards import MISSING, Read, root

if TYPE_CHECKING:
    from optimcore.fusion.sandbox.sandbox import Sandbox

KEEP_IN_STATE = "keep what changes in the state that update returns"

_NOT_FORWARDED = """class class_getitem del delattr get getattr getattribute init init_subclass new
set setattr subclasshook"""
_HARMLESS = {"__instancecheck__", "__subclasscheck__", "__or__", "__ror__", "__repr__", "__str__"}
"""What may be asked of a real class."""

_CONTAINERS = (dict, list, tuple, set, types.MappingProxyType)


class StandIn:
    """The base of the stand-ins' classes, which have the special methods of what they stand for."""

    __slots__ = ("_access",)

    def __getattribute__(self, name: str) -> Any:
        return access_of(self).attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        access_of(self).change(name, setattr, value)

    def __delattr__(self, name: str) -> None:
        access_of(self).change(name, delattr)


def access_of(stand_in: StandIn) -> "Access":
    """Return what lies behind a stand-in."""
    return object.__getattribute__(stand_in, "_access")  # type: ignore[no-any-return]


@functools.cache
def _class_with(names: frozenset[str]) -> type[StandIn]:
    def forwarding(name: str) -> Any:
        return lambda self, /, *args, **kwargs: access_of(self).special(name, args, kwargs)

    return type("StandIn", (StandIn,), {"__slots__": (), **{x: forwarding(x) for x in names}})


def _special_methods(kind: type) -> frozenset[str]:
    found = {name: member for base in kind.__mro__[::-1] for name, member in vars(base).items()}
    return frozenset(
        name
        for name, member in found.items()
        if name.startswith("__") and name.endswith("__") and callable(member)
        if name[2:-2] not in _NOT_FORWARDED.split()
    )


def _static(value: Any, name: str) -> Any:
    """Find an attribute without running any code."""
    return inspect.getattr_static(value, name, MISSING)


def _of_class(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def _item_or_missing(mapping: Any, key: Any) -> Any:
    return (dict if isinstance(mapping, dict) else type(mapping)).get(mapping, key, MISSING)


def length(container: Any, _: Any = None) -> int:
    """`len`, as a getter."""
    return len(container)


class Access:
    """The reads and calls that a stand-in passes on.

    Attributes:
        read: Where the real object is.
        is_local: The trace itself made the object, so it may be changed, and holds only stand-ins.
    """

    def __init__(self, sandbox: "Sandbox", read: Read, is_local: bool = False) -> None:
        self.sandbox, self.read, self.value, self.is_local = sandbox, read, read.value, is_local
        self.stand_in = object.__new__(_class_with(_special_methods(type(read.value))))
        object.__setattr__(self.stand_in, "_access", self)

    def attribute(self, name: str) -> Any:
        """Return the stand-in for an attribute."""
        sandbox, value, kind = self.sandbox, self.value, type(self.value)
        path = f"{self.read.name}.{name}"
        if name == "__class__":
            return kind
        if name == "__signature__" and callable(value):
            return inspect.signature(value)
        if kind is types.ModuleType and library.is_pure_module(value.__name__):
            return sandbox.enter(root(getattr(value, name), path), is_ours=True)
        found = _static(value, name)
        if found is MISSING:
            if not self.is_local:
                sandbox.guards.fact(self.read, _static, name)
            if _of_class(kind, "__getattr__") is not MISSING:
                return self.special("__getattr__", (name,), {})
            if _static(value, "__getattr__") is MISSING or isinstance(value, type):
                raise AttributeError(f"{self.read.name} has no attribute {name!r}")
        if found is _of_class(kind, name) and type(found) is property:
            member = self._member(kind, name)
            return sandbox.enter(sandbox.guards.read(member, getattr, "fget", path))(self.stand_in)
        if getattr(found, "__objclass__", None) in _CONTAINERS and callable(found):
            return functools.partial(self._of_container, found.__name__)
        hooks = _of_class(type(found), "__get__"), _of_class(kind, "__getattribute__")
        if found is MISSING or types.FunctionType in map(type, hooks):
            sandbox.refuse(f"it reads {path}, which runs hidden code", "use a plain attribute")
            return getattr(value, name)
        if not self.is_local:
            return sandbox.enter(sandbox.guards.read(self.read, getattr, name, path))
        if found is _of_class(kind, name) and not inspect.isdatadescriptor(found):
            return self.bound(kind, name)
        return getattr(value, name)

    def _member(self, kind: type, name: str) -> Read:
        start = root(kind, kind.__name__)
        return self.sandbox.guards.read(start, getattr, name, f"{self.read.name}.{name}")

    def bound(self, kind: type, name: str) -> Any:
        """Return an attribute of a class as the object would give it."""
        member = self.sandbox.enter(self._member(kind, name))
        is_method = type(_of_class(kind, name)) is types.FunctionType
        return types.MethodType(member, self.stand_in) if is_method else member

    def change(self, name: str, function: Any, *value: Any) -> None:
        """Assign to an attribute or delete it, which only the trace's own objects allow."""
        hook = _of_class(type(self.value), f"__{function.__name__}__")
        if not self.is_local or type(hook) is types.FunctionType:
            for get in (getattr, _static):
                self.sandbox.guards.forget((*self.read.path, get, name))
            self.sandbox.refuse(f"it changes {self.read.name}.{name}", KEEP_IN_STATE)
        function(self.value, name, *value)

    def special(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a special method."""
        sandbox, value, kind = self.sandbox, self.value, type(self.value)
        found = _of_class(kind, name)
        if isinstance(value, type) and name in _HARMLESS:
            return found(value, *map(sandbox.unwrapped, args))
        if name == "__call__" and kind is types.FunctionType:
            return sandbox.clone(value, self.read.name)(*args, **kwargs)
        if found is vars(type)["__call__"] and value.__new__ is object.__new__:
            return self._construct(args, kwargs)
        if type(found) is types.FunctionType and name != "__exit__":  # It could hide an error.
            return self.bound(kind, name)(*args, **kwargs)
        if getattr(found, "__objclass__", None) in _CONTAINERS:
            return self._of_container(found.__name__, *args, **kwargs)
        if name in ("__eq__", "__ne__", "__hash__") and _of_class(kind, "__eq__") is object.__eq__:
            self.read.pinned = True
            return getattr(object, name)(self.stand_in, *args)
        self._refuse_use(name)
        return found(value, *map(sandbox.unwrapped, args), **kwargs)

    def _refuse_use(self, method: str) -> None:
        name = self.read.name
        origin = getattr(self.value, "__self__", self.value)
        if "random" in f"{name} {type(origin).__module__} {getattr(origin, '__module__', '')}":
            what = f"it draws from {name}"
            remedy = "use tree.random_like(key, grads, count=count), with a count in the state"
        else:
            what = f"it {'calls' if method == '__call__' else 'uses'} {name}"
            what += ", which is not known to be pure"
            remedy = "do that outside the rule, and pass any result in extra="
        self.sandbox.refuse(what, remedy)

    def _construct(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        made = Access(self.sandbox, root(object.__new__(self.value), "self"), is_local=True)
        if args or kwargs or self.value.__init__ is not object.__init__:
            made.bound(self.value, "__init__")(*args, **kwargs)
        return made.stand_in

    def _of_container(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run a method of dict or list, reading as little as it needs."""
        sandbox, value = self.sandbox, self.value
        if name == "__len__":
            return sandbox.guards.fact(self.read, length)
        key = args[0] if args else MISSING
        if name in ("__getitem__", "get", "__contains__") and type(key) in (int, str):
            path = f"{self.read.name}[{key!r}]"
            if isinstance(value, dict | types.MappingProxyType):
                item = sandbox.guards.read(self.read, _item_or_missing, key, path)
                if name == "__contains__":
                    return item.value is not MISSING
                if item.value is not MISSING:
                    return sandbox.enter(item)
                if name == "get":
                    return args[1] if args[1:] else None
                if hasattr(value, "__missing__"):
                    sandbox.refuse(f"it changes {self.read.name}", KEEP_IN_STATE)
                    return value[key]
            elif name == "__getitem__":
                return sandbox.enter(sandbox.guards.read(self.read, operator.getitem, key, path))
        return getattr(sandbox.replica(self.read), name)(*args, **kwargs)
