"""Adam with Nesterov's momentum."""

from typing import Any

from optimcore.transforms import base, masking
from optimcore.transforms.adam import adam, adamw


@base.recorded
def nadam(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
) -> base.GradientTransformationExtraArgs:
    """NAdam: `adam` with the numerator `b1 * m / (1 - b1**(t + 1)) + (1 - b1) * g / (1 - b1**t)`.

    From Dozat, 2016, "Incorporating Nesterov momentum into Adam". The class `NAdam` also warms its
    momentum up, as PyTorch's does. The rate may be a schedule. The other arguments are those of
    `adam`. Without `nesterov`, this is `adam`.
    """
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


@base.recorded
def nadamw(
    learning_rate: base.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: base.ScalarOrSchedule = 1e-4,
    mask: masking.MaskOrFn = None,
    *,
    nesterov: bool = True,
) -> base.GradientTransformationExtraArgs:
    """NAdamW: the step of `nadam`, and beside it `-learning_rate * weight_decay * p`.

    The decay is that of Loshchilov and Hutter, 2019, "Decoupled weight decay regularization". The
    rate may be a schedule. The other arguments are those of `adamw`. Without `nesterov`, this is
    `adamw`.
    """
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
    )
