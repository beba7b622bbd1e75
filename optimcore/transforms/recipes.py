"""The call that built a transformation or a schedule, by which it prints and pickles."""

import contextvars
import functools
import importlib
import inspect
import pkgutil
import sys
import typing
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, MappingView
from types import FunctionType, MappingProxyType, MethodType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from optimcore.arrays.namespace import dtype_name
from optimcore.transforms import jax_types, mistakes

_Factory = TypeVar("_Factory", bound=Callable[..., Any])

_PUBLIC_MODULES = ("optimcore", "optimcore.contrib")
_IMMUTABLE = frozenset({float, int, bool, str, type(None)})
_SEQUENCES = ("chain", "named_chain", "with_extra_args_support")
"""These leave JAX's types to each link, so that a user's link gets what optax would give it."""

_inner_calls = contextvars.ContextVar[list[tuple[Any, ...]] | None]("inner_calls", default=None)
"""Set while a factory runs. Only the outermost call is recorded; listing the others costs less."""


class Recipe:
    """A call of a public factory. It prints as that call, and unpickles as the call's result.

    Attributes:
        factory: A function or class; or the recipe of one, as in `inject_hyperparams(adam)(0.1)`.
        args: The positional arguments, as given.
        kwargs: The keyword arguments, as given.
    """

    __slots__ = ("args", "factory", "kwargs")

    def __init__(self, factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.factory, self.args, self.kwargs = factory, args, kwargs

    def __repr__(self) -> str:
        secret = _secret_arguments(self.factory)

        def shown(name: int | str, value: Any) -> str:
            return "<hidden>" if name in secret and value is not None else describe(value)

        parts = [shown(position, value) for position, value in enumerate(self.args)]
        parts += [f"{name}={shown(name, value)}" for name, value in self.kwargs.items()]
        return f"{describe(self.factory)}({', '.join(parts)})"

    def __reduce__(self) -> tuple[Any, ...]:
        kwargs = {name: _by_public_name(value) for name, value in self.kwargs.items()}
        args = tuple(map(_by_public_name, self.args))
        return rebuild, (public_name(self.factory) or self.factory, args, kwargs)

    def asks_for_wide_state(self) -> bool:
        """Whether an argument such as `mu_dtype`, here or in an inner rule, has 32 bits or more."""
        factory = _in_order(self.factory)[0] if isinstance(self.factory, Recipe) else self.factory
        given = inspect.signature(factory).bind(*self.args, **self.kwargs).arguments
        dtypes = {dtype_name(x) for name, x in given.items() if name.endswith("dtype")}
        inner = (recipe_of(tx) for tx in _rules_within(list(given.values())))
        return bool(dtypes & {"float32", "float64"}) or any(
            recipe and recipe.asks_for_wide_state() for recipe in inner
        )


def _secret_arguments(factory: Any) -> tuple[int | str, ...]:
    """Return the names and positions of the arguments that must not be printed."""
    if isinstance(factory, Recipe):  # The first argument is the inner factory.
        factory = _in_order(factory)[0]
    if not getattr(getattr(factory, "func", factory), "has_secret_key", False):
        return ()
    return "key", "seed", list(inspect.signature(factory).parameters).index("key")


def rebuild(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a factory, which may be given by its public name. Users' pickles name this function."""
    return (pkgutil.resolve_name(factory) if type(factory) is str else factory)(*args, **kwargs)


def public_name(value: Any) -> str | None:
    """Return the name that users import a function or class of ours by, as `optimcore:adam`."""
    if isinstance(value, FunctionType | type):
        name = value.__name__
        for module in _PUBLIC_MODULES:
            if getattr(importlib.import_module(module), name, None) is value:
                return f"{module}:{name}"
    return None


class _PublicName(NamedTuple):
    """Stands for an argument such as `adam` in a pickle, which would else name its file."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


def _by_public_name(value: Any) -> Any:
    return _PublicName(name) if (name := public_name(value)) else value


class _Member(functools.partial[Any]):
    """A recorded transformation's `init` or `update`, with JAX's types for JAX's arrays.

    The recipe lives here and not on the tuple, so each function pickles in any transformation.
    """

    __slots__ = ("__name__", "recipe")
    __name__: str
    recipe: Recipe

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (
            "jax" not in sys.modules
            or (args and jax_types.starts_with_numpy(args[0]))
            or getattr(self.recipe.factory, "__name__", "") in _SEQUENCES
        ):
            return self.func(*args, **kwargs)
        if self.__name__ == "init":
            return jax_types.init(self.func, *args, **kwargs)
        return jax_types.update(self.func, self.recipe.asks_for_wide_state, *args, **kwargs)

    def __repr__(self) -> str:
        return f"{self.recipe!r}.{self.__name__}"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.recipe, self.__name__)

    def __deepcopy__(self, memo: Any = None) -> "_Member":
        return self  # As for any function.

    __copy__ = __deepcopy__


class Recorded:
    """A base for objects that keep their recipe, for as long as their attributes stay as built."""

    __slots__ = ("_record",)  # Not in `vars`, which a scheduler's `state_dict` saves.

    def __repr__(self) -> str:
        return repr(recipe_of(self) or Recipe(type(self), (), vars(self)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        recipe = recipe_of(self)
        return recipe.__reduce__() if recipe else super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __copy__(self) -> Any:
        twin, recipe = object.__new__(type(self)), recipe_of(self)
        vars(twin).update(vars(self))
        return _with_recipe(twin, recipe) if recipe else twin


def recorded(factory: _Factory) -> _Factory:
    """Decorate a public factory, or a `Recorded` class, so that its results keep their recipe."""
    if not isinstance(factory, type):
        return typing.cast(_Factory, _recording(factory))
    kind: Any = factory
    initialize = kind.__init__

    @functools.wraps(initialize)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if type(self) is kind:  # A user's subclass has other arguments.
            _with_recipe(self, Recipe(kind, args, kwargs))

    kind.__init__ = __init__
    return factory


def unrecorded(function: _Factory) -> _Factory:
    """Decorate a function that builds rules at every step, and never prints or pickles them."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        token = _inner_calls.set([])
        try:
            return function(*args, **kwargs)
        finally:
            _inner_calls.reset(token)

    return typing.cast(_Factory, wrapper)


def _recording(factory: Callable[..., Any], origin: Recipe | None = None) -> Callable[..., Any]:
    hints = getattr(factory, "__annotations__", {}).values()
    kinds = [typing.get_origin(each) for hint in hints for each in (hint, *typing.get_args(hint))]
    takes_iterators = Iterable in kinds
    takes_rate = "learning_rate" in getattr(factory, "__annotations__", ())

    @functools.wraps(factory)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (calls := _inner_calls.get()) is not None:
            built = factory(*args, **kwargs)
            calls.append((built, factory, args, kwargs))
            return built
        if not _IMMUTABLE.issuperset(map(type, args)):
            if takes_rate and mistakes.is_model(args[0]):
                mistakes.refuse_call_as_class(factory, args, kwargs)
            args = _snapshot(args, takes_iterators)
        if kwargs and not _IMMUTABLE.issuperset(map(type, kwargs.values())):
            kwargs = _snapshot(kwargs, takes_iterators)
        token = _inner_calls.set([])
        try:
            built = factory(*args, **kwargs)
        except (TypeError, ValueError):
            mistakes.refuse_call_as_class(factory, args, kwargs)
            raise
        finally:
            _inner_calls.reset(token)
        if built is next(iter(args or kwargs.values()), None):
            return built  # `with_extra_args_support` had nothing to add.
        return _with_recipe(built, Recipe(origin or wrapper, args, kwargs))

    return wrapper


def _snapshot(value: Any, takes_iterators: bool) -> Any:
    """Copy the containers in an argument, so that the caller's later changes do not reach it."""
    kind = type(value)
    if kind in (tuple, list, set):
        return kind([_snapshot(item, takes_iterators) for item in value])
    if kind is MappingProxyType:  # It cannot be pickled.
        return _snapshot(dict(value), takes_iterators)
    if kind in (dict, OrderedDict):
        return kind({key: _snapshot(item, takes_iterators) for key, item in value.items()})
    if kind is np.ndarray and value.ndim == 0:
        return value.copy()
    if takes_iterators and isinstance(value, Iterator | MappingView):
        return _snapshot(list(typing.cast(Any, value)), takes_iterators)
    return value


def _with_recipe(built: Any, recipe: Recipe) -> Any:
    if isinstance(built, tuple):
        init, update = _Member(built[0]), _Member(built[1])
        init.__name__, update.__name__ = "init", "update"
        init.recipe = update.recipe = recipe
        return tuple.__new__(type(built), (init, update))
    if isinstance(built, Recorded):
        object.__setattr__(built, "_record", (recipe, _attributes(built)))
        return built
    return _recording(built, recipe)  # A factory, from `inject_hyperparams`.


def _attributes(value: Recorded) -> dict[str, Any]:
    # A dataclass lists its fields. Calling `vars` on a schedule would slow each later read of one.
    names = getattr(value, "__match_args__", None) or vars(value)
    return {name: getattr(value, name) for name in names}


def recipe_of(value: Any) -> Recipe | None:
    """Return the call that built `value`, if it is a transformation or a schedule of ours."""
    if isinstance(value, Recorded):
        recipe, attributes = getattr(value, "_record", (None, None))
        return recipe if attributes == _attributes(value) else None
    if isinstance(value, tuple) and getattr(value, "_fields", None) == ("init", "update"):
        first, second = map(owner_of, value)
        if first and first is second and [f.__name__ for f in value] == ["init", "update"]:
            return first
    return None


def call_that_built(tx: Any) -> Recipe | None:
    """As `recipe_of`, but also for what the factory that is now running has built."""
    calls = reversed(_inner_calls.get() or ())
    return recipe_of(tx) or next((Recipe(*call) for built, *call in calls if built is tx), None)


def owner_of(function: Any) -> Recipe | None:
    """Return the recipe of the transformation whose `init` or `update` this is."""
    if type(function) is MethodType:
        return recipe_of(function.__self__)
    return function.recipe if type(function) is _Member else None


def describe(value: Any) -> str:
    """Return `repr(value)`, but give functions and classes by name, without their addresses."""
    if recipe := owner_of(value):
        return f"{recipe!r}.{value.__name__}"
    if isinstance(value, FunctionType | type):
        return value.__name__
    if type(value) is functools.partial and _secret_arguments(value.func):
        return f"partial({describe(value.func)}, <hidden>)"
    return repr(value)


def factory_names(tx: Any) -> str:
    """Return which transformations `tx` is made of, without their numbers, schedules or masks.

    `chain(clip(1.0), adam(0.1))` gives `"chain(clip, adam)"`. A transformation that no factory of
    ours built gives the name of its class.
    """
    return _names(recipe_of(tx) or type(tx))


def _names(recipe: Any) -> str:
    if not isinstance(recipe, Recipe):
        return str(getattr(recipe, "__name__", type(recipe).__name__))
    if isinstance(recipe.factory, Recipe):  # The first argument is the inner factory.
        inner = next(iter(_in_order(recipe.factory)))
        name, parts = _names(recipe.factory.factory), [_names(getattr(inner, "func", inner))]
        parts += _names_within([recipe.args, recipe.kwargs])
    else:
        name, parts = _names(recipe.factory), _names_within(_in_order(recipe))
    return f"{name}({', '.join(parts)})" if parts else name


def _in_order(recipe: Recipe) -> list[Any]:
    bound = inspect.signature(recipe.factory).bind(*recipe.args, **recipe.kwargs)
    return list(bound.arguments.values())


def _names_within(value: Any) -> list[str]:
    return [factory_names(tx) for tx in _rules_within(value)]


def _rules_within(value: Any) -> list[Any]:
    if hasattr(value, "init") and hasattr(value, "update") and not callable(value):
        return [value]
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=repr)]
    items = value if isinstance(value, list | tuple) else ()
    return [tx for item in items for tx in _rules_within(item)]
