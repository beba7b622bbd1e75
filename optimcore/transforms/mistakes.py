"""Errors for the usual mistakes in writing or making a first rule. Each shows the right form."""

import contextlib
import dataclasses
import importlib
import inspect
import re
import reprlib
import traceback
from collections.abc import Callable, Collection, ItemsView, Iterator, ValuesView
from typing import Any

from optimcore.arrays import pytrees
from optimcore.arrays.namespace import dtype_name, is_array, is_number
from optimcore.arrays.validation import has_axes
from optimcore.arrays.wording import brief, shortened
from optimcore.tree import Tree

_RULE = """A rule looks like this:

    def my_rule(lr):
        def init(params):
            return oc.tree.zeros_like(params)

        def update(grads, state, params=None):
            state = oc.tree.map(lambda m, g: 0.9 * m + g, state, grads)
            return oc.tree.map(lambda m: -lr * m, state), state

        return oc.GradientTransformation(init, update)

    opt = oc.Optimizer(params, my_rule, {"lr": 0.1})"""

CLASS_FORM = """A class of your own looks like this, and does not override step:

    class MySGD(oc.PerParameterOptimizer):
        def __init__(self, params, lr=0.1, **options):
            super().__init__(locals())

        @staticmethod
        def rule(lr):
            def update(g, m, p=None):
                m = 0.9 * m + g
                return -lr * m, m

            return oc.GradientTransformation(oc.tree.zeros_like, update)"""

_FORMULA = """For a formula of one gradient and its parameter, which returns what to add, write:

    opt = oc.Optimizer(params, oc.stateless_with_tree_map(lambda g, p: -0.1 * g))"""

_NEW_VALUES = """A rule may not write into the gradients, the parameters or the state. \
Compute new arrays, and return them; the updates are added to the parameters for you:

    m = 0.9 * m + g             # not m *= 0.9
    g = np.where(g > 1, 1, g)   # not g[g > 1] = 1
    return -lr * m, m           # not p -= lr * m"""

_MAP = """The gradients and the parameters are a {} of arrays. Map over them:

    updates = oc.tree.map(lambda g: -lr * g, grads)   # not -lr * grads
    state = oc.tree.zeros_like(params)                # not np.zeros_like(params)

or wrap the rule in oc.per_leaf(...), which gives it one array at a time."""

_GRADIENTS = {"g", "dw", "dx", "grad", "grads", "gradient", "gradients", "updates"}
_CLASS_KEYWORDS = {"params", "lr", "betas", "momentum", "weight_decay", "amsgrad", "alpha", "etas"}
_CLASS_KEYWORDS |= {"dampening", "lr_decay", "step_sizes", "maximize", "foreach", "fused"}
_ARITY = re.compile(r"takes .*positional argument|missing \d+ required|unexpected keyword")
_AS_ARRAY = re.compile(r"operand|multiply sequence|concatenate|not supported|no attribute|ufunc")


def needs_instance(value: Any) -> bool:
    """Whether `value` is a class whose `update` is a method."""
    update = getattr(value, "update", None) if isinstance(value, type) else None
    return inspect.isfunction(update) and update.__code__.co_varnames[:1] == ("self",)


def not_a_rule(what: str, value: Any) -> TypeError:
    """Return the error for a `value` that is no transformation. `what` says what it must be."""
    found = f"{what}, not {_sketch(value) if _is_container(value) else brief(value)}"
    if hasattr(value, "zero_grad"):
        return TypeError(f"{found}. {_used_alone(value)}")
    if isinstance(value, dict):
        return TypeError(f"{found}. Optimizer takes no defaults, as PyTorch's does. {CLASS_FORM}")
    if callable(value):
        name = getattr(value, "__name__", "factory")
        return TypeError(f"{found}; call it to get one, as in {name}(...)")
    for has, lacks in (("update", "init"), ("init", "update")):
        if callable(getattr(value, has, None)):
            return TypeError(f"{found}, which has no function {lacks}. {_RULE}")
    return TypeError(f"{found}. {_RULE}")


def missing_argument(name: str, source: Any, missing: Collection[str]) -> TypeError:
    """Return the error for a factory's arguments that were not given: it may be no factory."""
    if hasattr(source, "zero_grad"):
        return TypeError(f"{name} is no rule. {_used_alone(source)}")
    if _GRADIENTS.intersection(missing):
        return TypeError(
            f"{name} takes ({', '.join(missing)}), but a function given as the rule is called "
            f"with the hyperparameters, and returns a transformation. {_FORMULA}\n\n{_RULE}"
        )
    first = next(iter(missing))
    return TypeError(
        f"{name} needs {first!r}; give it in hyperparams, as in "
        f"Optimizer(params, {name}, {{{first!r}: ...}})"
    )


def is_model(value: Any) -> bool:
    """Whether `value` lists parameters. Most models can be called, and so pass for schedules."""
    return any(
        callable(getattr(value, x, None)) for x in ("named_parameters", "parameters", "params")
    )


def refuse_call_as_class(
    factory: Callable[..., Any], args: tuple[Any, ...], kwargs: Collection[str]
) -> None:
    """Raise if a transformation's factory was given parameters, or the keywords of a class."""
    signature, name = inspect.signature(factory), factory.__name__
    takes = signature.parameters
    if "Transformation" not in str(signature.return_annotation):
        return
    is_open = any(x.kind is x.VAR_KEYWORD for x in takes.values())
    may_be_rates = args and has_axes(args[0]) and set(kwargs) <= set(takes)
    if args and _are_parameters(args[0]) and not may_be_rates:
        problem = "takes no parameters"
    elif not is_open and (odd := sorted(_CLASS_KEYWORDS.intersection(kwargs) - set(takes))):
        problem = f"has no argument {odd[0]!r} (it takes {', '.join(takes) or 'none'})"
    else:
        return
    package = importlib.import_module("optimcore")
    classes = [x for x in package.__all__ if x.lower() == name != x]
    prefix = "oc.contrib" if ".contrib." in factory.__module__ else "oc"
    ways = [f"oc.{x}(params, lr=...)" for x in classes]
    ways.append(f"oc.Optimizer(params, {prefix}.{name}(...))")
    raise TypeError(
        f"{name} makes a transformation, and {problem}; for an optimizer with step(), write "
        f"{', or '.join(ways)}"
    ) from None


def _are_parameters(value: Any) -> bool:
    if isinstance(value, Iterator | ValuesView | ItemsView) or is_model(value):
        return True
    return any(
        hasattr(x, "grad")
        or (is_array(x) and x.ndim > 0 and "float" in dtype_name(x.dtype))
        or (dataclasses.is_dataclass(x) and not callable(x) and not hasattr(x, "update"))
        for x in pytrees.leaves(value)
    )


def not_a_subclass(name: str) -> TypeError:
    """Return the error for a subclass that is written as for PyTorch."""
    return TypeError(
        f"{name} needs a static method `rule`, and an __init__(self, params, ..., **options) that "
        f"calls super().__init__(locals()). {CLASS_FORM}"
    )


def pair(result: Any) -> Any:
    """Return what an `update` returned, if it is two things."""
    if isinstance(result, tuple | list) and len(result) == 2:
        return result
    raise TypeError(f"update must return (updates, state), not {_sketch(result)}. {_RULE}")


def check_result(result: Any, grads: Tree, state: Any) -> None:
    """Refuse a result of `update` that is not updates like `grads`, and then a state."""
    updates, new_state = pair(result)
    if _form(updates) == _form(state) != _form(grads) == _form(new_state):
        raise TypeError(f"update returned (state, updates); swap the two. {_RULE}")
    try:
        leaves = pytrees.structure(grads, lambda x: x is None).flatten_up_to(updates)
    except ValueError:
        leaves = [()]
    if any(isinstance(x, str | dict) or (_is_container(x) and not _are_numbers(x)) for x in leaves):
        raise ValueError(
            f"update must return (updates, state), with updates like the gradients, "
            f"{_sketch(grads)}; it returned {_sketch(result)}. {_RULE}"
        )


@contextlib.contextmanager
def explained(params: Tree) -> Iterator[None]:
    """Add the right form to an error of `init` or `update` that a usual mistake causes."""
    try:
        yield
    except (TypeError, ValueError, AttributeError) as error:
        is_plain = type(error) in (TypeError, ValueError, AttributeError)
        if is_plain and (advice := _advice(error, params)):
            raise type(error)(f"{error}. {advice}") from error
        raise


def _advice(error: Exception, params: Tree) -> str | None:
    text, kind = str(error), type(params).__name__
    modules = [x.f_globals.get("__name__", "") for x, _ in traceback.walk_tb(error.__traceback__)]
    caller = next(
        x
        for x in reversed(modules)
        if not x.startswith(("optree", "optimcore.tree", pytrees.__name__))
    )
    if isinstance(error, ValueError):
        return _NEW_VALUES if "read-only" in text else None
    if caller.startswith("optimcore.") and _ARITY.search(text):
        if caller.endswith(".stateless"):
            return _FORMULA
        return f"The calls are init(params) and update(grads, state, params). {_RULE}"
    names_it = re.search(rf"\b{kind}\b", text) or "multiply sequence" in text
    if _is_container(params) and names_it and _AS_ARRAY.search(text):
        return _MAP.format(kind)
    return None


def _used_alone(optimizer: Any) -> str:
    name = getattr(optimizer, "__name__", type(optimizer).__name__)
    return (
        f"An optimizer is used by itself, as in opt = {name}(params, lr=0.1); the rules have "
        "lower-case names, as in oc.Optimizer(params, oc.adam(0.1))"
    )


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list | tuple)


def _are_numbers(values: Any) -> bool:
    return bool(leaves := pytrees.leaves(values)) and all(map(is_number, leaves))


def _form(tree: Tree) -> Any:
    leaves, structure = pytrees.flatten(tree)
    return structure, [tuple(getattr(leaf, "shape", ())) for leaf in leaves]


class _Word(str):
    __repr__ = str.__str__


def _sketch(tree: Tree) -> str:
    words = pytrees.map(lambda x: _Word("array") if is_array(x) else x, tree)
    return shortened(reprlib.repr(words))
