"""Assignments to an optimizer's attributes: each takes effect, raises, or is the user's own."""

import dataclasses
import sys
from collections.abc import Collection
from types import FrameType
from typing import Any

from optimcore.optimizers import param_groups
from optimcore.optimizers.options import LOCAL, NAMES, Options
from optimcore.optimizers.read_only import ReadOnlyMapping
from optimcore.optimizers.spelling import letters, near_miss
from optimcore.optimizers.state.flat import PENDING

_USUAL_NAMES = """learning_rate momentum nesterov weight_decay betas beta1 beta2 beta_1 beta_2 b1 b2
    eps epsilon clipnorm clipvalue global_clipnorm"""
"""What other libraries let one assign, and nobody means as a label."""

_RULES_FIRST = (*LOCAL, "stochastic_rounding", "record_norms")
"""The options whose attribute is the rule's, if that has an argument of the name."""

_ORDINARY_WORDS = ("update_every", "average_decay", "fused", "comm", "shard", *_RULES_FIRST)
"""The options whose names a subclass's constructor may take for attributes of its own."""

_WANT_PYTORCH_CLASSES = ("accelerate.accelerator", "torch.optim.lr_scheduler")


class Option:
    """Reads an option. Having no `__set__`, it gives way to a subclass's own attribute."""

    def __init__(self, description: str) -> None:
        self.__doc__ = description

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        return self if optimizer is None else getattr(optimizer._options(), self._name)


class _DefaultValues(ReadOnlyMapping, dict[str, Any]):
    refusal = "defaults cannot be edited; assign to a group's keys, or give add_param_group its own"


class Defaults:
    """The constructor's hyperparameters, which a group takes unless it has its own."""

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        rule, given = optimizer._hyperparameters.rule, optimizer._hyperparameters.defaults
        declared = {
            name: x.default for name, x in rule.arguments.items() if x.default is not x.empty
        }
        values = declared | given
        return _DefaultValues(({"lr": values[rule.rate]} if rule.rate in values else {}) | values)


def hidden_from_pytorch(refusal: str) -> property:
    """Return a `__class__` that raises where only PyTorch's own classes will do.

    accelerate's `prepare` hands back untouched whatever `isinstance` does not recognize, and the
    run goes on wrongly. That failing `isinstance` reads `__class__`, and is all that we see of it.
    """

    def read(self: Any) -> type:
        caller = sys._getframe().f_back
        if caller and caller.f_globals.get("__name__") in _WANT_PYTORCH_CLASSES:
            raise TypeError(f"optimcore's {type(self).__name__} {refusal}")
        return type(self)

    return property(read, vars(object)["__class__"].__set__)


def assign_option(optimizer: Any, name: str, value: Any) -> None:
    """Change an option from the next step on, or say why it cannot change."""
    with optimizer._lock:
        old: Options = optimizer._options()
        if name in ("comm", "shard"):
            if value is not getattr(old, name):
                raise ValueError(
                    f"{name} cannot change; call optimcore.save, make an optimizer with the new "
                    f"{name}, and call optimcore.load"
                )
            return
        options = dataclasses.replace(old, **{name: value})
        if options.shard and name == "fused" and value is not None and not value:
            raise ValueError("fused cannot be False with shard=True, which has no eager step")
        optimizer._set_options(options, name)


def check_timing(optimizer: Any, options: Options, name: str) -> None:
    """Refuse a new value of an option at a time when it would spoil what is under way."""
    stepper = optimizer._stepper
    if name == "average_decay":
        optimizer._refuse_while_busy("the setter of average_decay")
    pending = int(stepper.state.numbers[PENDING])
    if pending and name in ("update_every", "loss_scale") and options != stepper.options:
        raise ValueError(
            f"{name} cannot change while the window holds {pending} of "
            f"{stepper.options.update_every} micro-batches; call flush() first"
        )


def intercept(optimizer: Any, name: str, value: Any) -> bool:
    """Give an assignment its effect, or raise. Return whether to store the attribute as well."""
    declared = getattr(type(optimizer), name, intercept)
    if isinstance(declared, Option):
        may_be_argument = name in _RULES_FIRST and optimizer._is_built()
        if not (may_be_argument and name in optimizer._argument_names()):
            return _intercept_option(optimizer, name, value)
        if name == "state_dtype" and optimizer._options().state_dtype:
            raise TypeError(
                "state_dtype is both an option in use and an argument of this rule; assign to a "
                "group's key for the argument, or make a new optimizer for the option"
            )
        declared = intercept
    if declared is not intercept or _assigning_method(optimizer) is not None:
        return True
    arguments = optimizer._argument_names()
    if name in arguments and optimizer._is_built():
        _intercept_argument(optimizer, name, value)
    elif name not in vars(optimizer):
        _refuse_misspelling(optimizer, name, arguments)
    return True


def _intercept_option(optimizer: Any, name: str, value: Any) -> bool:
    is_stored = name in vars(optimizer)
    if (method := _assigning_method(optimizer)) and not optimizer._is_built():
        return True
    current = getattr(optimizer._options(), name)
    if is_stored and not param_groups.same(vars(optimizer)[name], current):
        return True
    if method == "__init__" and name in _ORDINARY_WORDS:
        return True
    assign_option(optimizer, name, value)
    return is_stored


def _intercept_argument(optimizer: Any, name: str, value: Any) -> None:
    """An attribute that repeats an argument keeps in step with it. Any other is the user's own."""
    with optimizer._lock:
        held = vars(optimizer).get(name, value)
        if all(param_groups.same(held, group[name]) for group in optimizer.param_groups):
            if not param_groups.same(held, value):
                param_groups.assign_to_all(optimizer._stepper, name, value)
        elif name not in vars(optimizer):
            raise _no_effect(optimizer, name, name)


def _refuse_misspelling(optimizer: Any, name: str, arguments: Collection[str]) -> None:
    option = next((x for x in NAMES if letters(x) == letters(name)), None)
    if (meant := option or near_miss(name, arguments)) or name in _USUAL_NAMES.split():
        raise _no_effect(optimizer, name, meant)


def _no_effect(optimizer: Any, name: str, meant: str | None) -> TypeError:
    if meant is None:
        advice = "its rule shows no such hyperparameter"
    elif meant in ("buffers", "overrides"):
        advice = f"pass {meant} to the constructor"
    elif meant in ("lr", "learning_rate") or (
        meant in NAMES and meant not in optimizer._argument_names()
    ):
        advice = f"assign to {meant if meant in NAMES else 'lr'!r}"
    else:
        advice = f"write `for group in opt.param_groups: group[{meant!r}] = ...`"
    return TypeError(f"assigning {name!r} has no effect on {type(optimizer).__name__}; {advice}")


def _assigning_method(optimizer: Any) -> str | None:
    """Return the name of the optimizer's own method that is assigning, if one is."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_globals is globals() or frame.f_code.co_name == "__setattr__"):
        frame = frame.f_back
    if frame is None or not (code := frame.f_code).co_argcount:
        return None
    is_method = code.co_varnames[0] == "self" and frame.f_locals.get("self") is optimizer
    return code.co_name if is_method else None
