"""The constructors' `**options`, as editors and type checkers see them."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict

if sys.version_info >= (3, 11):
    from typing import Unpack as Unpack
elif TYPE_CHECKING:
    from typing_extensions import Unpack as Unpack
else:
    Unpack = defaultdict(lambda: Any)  # Python 3.10 has none, so `Unpack[...]` gives `Any`.


class CommonKeywords(TypedDict, total=False):
    """The options that the Keras drop-in takes too."""

    update_every: int
    loss_scale: float | str | None
    skip_nonfinite: bool
    check_finite: bool
    average_decay: float | None
    lazy: bool
    state_dtype: Any
    stochastic_rounding: bool
    record_norms: bool
    comm: Any
    shard: bool
    fused: bool | None
    # Narrower types would refuse a dict that was built beforehand, whose own type is inferred.
    overrides: Mapping[Any, Any] | None


class OptionKeywords(CommonKeywords, total=False):
    """The options of `Optimizer`, for a subclass's `**options: Unpack[OptionKeywords]`."""

    clip_norm: float | None
    clip_value: float | None
    buffers: Any


class KeywordsButForeach(OptionKeywords, total=False):
    """For a class that takes `foreach` by position, as PyTorch's does."""

    capturable: bool
    differentiable: bool


class ClassKeywords(KeywordsButForeach, total=False):
    """The options, and the keywords of PyTorch that `PerParameterOptimizer` ignores."""

    foreach: bool | None
