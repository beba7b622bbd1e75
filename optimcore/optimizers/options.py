"""What every optimizer takes besides its rule."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from optimcore.arrays import validation
from optimcore.arrays.namespace import dtype_name
from optimcore.arrays.wording import brief
from optimcore.optimizers.state import codes

LARGEST_WINDOW = 2**63
"""The most for `update_every`, which lets `sys.maxsize` stand for "until `flush`"."""
_NEVER_FULL = 2**52
"""No run fills this window, and a register holds it exactly."""
LOSS_SCALE_LIMIT = 2.0**100
"""A fixed loss scale lies between this and its reciprocal, so that float32 holds both."""


@dataclasses.dataclass
class Options:
    """`Optimizer` describes them."""

    clip_norm: float | None = None
    clip_value: float | None = None
    update_every: int = 1
    loss_scale: float | str | None = None
    skip_nonfinite: bool = False
    check_finite: bool = True
    average_decay: float | None = None
    lazy: bool = False
    state_dtype: Any = None  # Given as a name or a dtype, and kept as a name.
    stochastic_rounding: bool = False
    record_norms: bool = False
    comm: Any = None
    shard: bool = False
    fused: bool | None = None

    def __post_init__(self) -> None:
        if self.clip_norm is not None:
            self.clip_norm = validation.positive("clip_norm", self.clip_norm)
        if self.clip_value is not None:
            self.clip_value = validation.positive("clip_value", self.clip_value)
        window = validation.whole("update_every", self.update_every, 1, LARGEST_WINDOW)
        self.update_every = min(window, _NEVER_FULL)
        if self.loss_scale is not None and not self.scales_dynamically:
            self.loss_scale = validation.real(
                "loss_scale",
                self.loss_scale,
                "'dynamic' or a finite number above 0, from 2**-100 to 2**100",
                lambda x: 1 / LOSS_SCALE_LIMIT <= x <= LOSS_SCALE_LIMIT,
            )
        for name in (field.name for field in dataclasses.fields(self) if field.type is bool):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise TypeError(f"{name} must be True or False, not {brief(getattr(self, name))}")
        if self.state_dtype is not None:
            self.state_dtype = _state_dtype(self.state_dtype)
        if self.shard and self.comm is None:
            raise ValueError("shard=True needs ranks to shard over; pass comm=MPI.COMM_WORLD too")
        if self.average_decay is not None:
            self.average_decay = validation.decay_rate("average_decay", self.average_decay)
        if not isinstance(self.fused, bool | np.bool_ | None):
            raise TypeError(f"fused must be None, True or False, not {brief(self.fused)}")

    @property
    def scales_dynamically(self) -> bool:
        """Whether the loss scale adapts."""
        return isinstance(self.loss_scale, str) and self.loss_scale == "dynamic"

    @property
    def always_skips(self) -> bool:
        """Whether an update with a NaN or an infinity is skipped, whatever the rule."""
        return bool(self.skip_nonfinite) or self.scales_dynamically

    @functools.cached_property
    def skips(self) -> bool:
        """Whether a failed check skips its update, rather than raise."""
        return self.always_skips or (self.loss_scale is not None and bool(self.check_finite))

    def check_line_search(self, groups: int, has_overrides: bool) -> None:
        """Refuse what a rule that evaluates the loss again cannot honour."""
        honoured = ("fused", "average_decay", "check_finite", "record_norms")
        refused = [name for name in self.changed() if name not in honoured]
        refused += ["overrides"] * has_overrides
        if refused or groups > 1:
            raise ValueError(
                "a rule that evaluates the loss again cannot honour "
                f"{', '.join(refused) or 'groups'}"
                ", since its search needs the true gradient of all parameters; leave that out"
            )

    def but_comm(self) -> dict[str, Any]:
        """Return the options that ranks must agree on."""
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.name != "comm"}

    def changed(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}


def _state_dtype(value: Any) -> str:
    name = dtype_name(value) if isinstance(value, Hashable) else None
    if name not in codes.DTYPES:
        raise ValueError(f"state_dtype must be None, 'bfloat16' or 'int8', not {brief(value)}")
    return name


LOCAL = ("lazy", "state_dtype")
"""The options that a group or an override may set for its own parameters."""


def is_local(key: Any, value: Any) -> bool:
    """Whether a group's entry sets such an option. One that 0.1.0 stored may be a mere label."""
    if key == "state_dtype":
        return value is None or (type(value) is str and value in codes.DTYPES)
    return key in LOCAL and type(value) is bool


def checked_local(name: str, value: Any) -> Any:
    """Return the value of such an option, unless it is refused."""
    checked = getattr(Options(**{name: value}), name)
    return checked.item() if isinstance(checked, np.generic) else checked


NAMES = (*(field.name for field in dataclasses.fields(Options)), "buffers", "overrides")
"""The keywords of `Optimizer`, which keeps the last two apart from the step's options."""
