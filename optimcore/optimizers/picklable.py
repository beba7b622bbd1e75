"""How an optimizer is copied and pickled. `record.py` says what as."""

import copyreg
import functools
import weakref
from typing import Any

from optimcore.optimizers import record, upgrade
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.locking import synchronized
from optimcore.optimizers.param_groups import ParamGroup
from optimcore.optimizers.step.stepper import Stepper

_INTERNALS = (
    "_buffers",
    "_stepper",
    "_groups",
    "_scheduler_references",
    "_ranks",
    "_busy",
    "_lock",
    "_loans",
)
"""The attributes that a pickle leaves out. Those of a subclass go in as they are."""


class Picklable:
    """The base of `Optimizer` that swaps its internals for a record, and back."""

    _buffers: Any = None
    _optimizer_record: record.Record
    _scheduler_references: list[weakref.ref[Any]]
    # `Optimizer` has these.
    _lock: Any
    _connect: Any
    _describe: Any
    _make_stepper: Any
    _refuse_while_averaged: Any

    @property
    def _hyperparameters(self) -> Hyperparameters:
        return self._stepper.hyperparameters

    @property
    def _schedulers(self) -> list[Any]:
        """The schedulers made for this optimizer, in order, while anyone else holds them."""
        return [held for ref in self._scheduler_references if (held := ref()) is not None]

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        if "_optimizer_record" in vars(self):
            self._stepper  # noqa: B018  Rebuild it now, so that the two share it.
        vars(twin).update(vars(self), _lock=self._lock)
        return twin

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Let a subclass's `__setstate__` just fill `__dict__`, as most do."""
        super().__init_subclass__(**keywords)
        if own := vars(cls).get("__setstate__"):

            def __setstate__(self: Picklable, state: Any) -> None:
                own(self, state)
                self._read_record()

            cls.__setstate__ = __setstate__  # type: ignore[method-assign]

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_lock", "_loans")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._read_record()

    @synchronized
    def __reduce__(self) -> tuple[Any, ...]:
        # The copy would have the average for its weights, and no block to leave.
        self._refuse_while_averaged("copy or pickle")
        return copyreg.__newobj__, (type(self),), self._with_record(self.__getstate__())  # type: ignore[attr-defined]

    def _with_record(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the attributes with a record in place of the internals."""
        source = self._hyperparameters.rule.source
        saved = record.of_stepper(self._stepper) | {
            "rule": None if source is self._class_rule() else source,
            "schedulers": self._schedulers,
            "buffers": self._buffers,
            "whole": record.Witness(self._stepper, self._lock),
        }
        own = {name: value for name, value in attributes.items() if name not in _INTERNALS}
        return own | {"_optimizer_record": saved}

    def _read_record(self) -> None:
        """Restore all that need not wait for `_stepper`. A second call does nothing."""
        if "_hyperparameters" in vars(self):  # Only a pickle of 0.1.0 has that attribute.
            self.__dict__ = upgrade.attributes(self, vars(self), ParamGroup)
        if "schedulers" in (saved := vars(self).get("_optimizer_record", {})):
            record.check_version(saved)
            self._scheduler_references = list(map(weakref.ref, saved.pop("schedulers")))
            self._buffers = saved.get("buffers")
            self._connect(saved.get("options", {}).get("comm"))

    def _class_rule(self) -> Any:
        """Return the rule that comes with the class, and which a pickle therefore leaves out."""
        return getattr(type(self), "rule", None)

    def _is_built(self) -> bool:
        """Whether there is a stepper, or a record to make one from."""
        return "_stepper" in vars(self) or "_optimizer_record" in vars(self)

    def _argument_names(self) -> list[str]:
        """Return the rule's arguments, without rebuilding an unpickled optimizer."""
        if "_stepper" in vars(self):
            hyperparameters = self._hyperparameters
            return [*hyperparameters.rule.arguments, *hyperparameters.defaults]
        source = vars(self).get("_optimizer_record", {}).get("rule") or self._class_rule()
        return list(self._describe(source).arguments) if source else []

    @functools.cached_property
    def _stepper(self) -> Stepper:
        """Rebuild an unpickled optimizer at its first use: till then its model may be half made."""
        saved = self._optimizer_record
        if saved["version"] == 0:
            saved = upgrade.record_of(saved["stepper"])
        rule = self._describe(saved["rule"] or self._class_rule())
        state, hyperparameters = record.restore_state(saved, rule)
        stepper: Stepper = self._make_stepper(
            state.parameters, hyperparameters, state.function.options, state
        )
        stepper.spoiled = saved["spoiled"] and RuntimeError(saved["spoiled"])
        stepper.assigned_options = set(saved.get("assigned_options", ()))
        del self._optimizer_record
        return stepper
