from unittest import mock

from tests.rules.case import Call, Class, Function, Refusal
from tests.rules.problem import FALLING_RATE, MASK

# No 0-d parameter, which optax's sm3 cannot take.
SHAPES = {"kernel": (5, 2, 3), "weight": (7, 11), "bias": (11,)}


def power_decay(count, exponent):
    return 1 - (count + 1.0) ** -exponent


def in_float64(call, **options):
    """optax's default `decay_rate_fn` rounds to float32, so the peer is made with an exact one."""

    def peer(optax):
        function = optax.scale_by_factored_rms
        with mock.patch.object(
            function, "__defaults__", (*function.__defaults__[:-1], power_decay)
        ):
            return call.make(optax)

    return Function(call, peer, **options)


CASES = [
    in_float64(Call("scale_by_factored_rms")),
    Function(
        Call(
            "scale_by_factored_rms",
            decay_rate=0.5,
            step_offset=-2,
            min_dim_size_to_factor=3,
            epsilon=1e-2,
            decay_rate_fn=power_decay,
        ),
        shapes=SHAPES,
    ),
    in_float64(Call("adafactor", learning_rate=0.1)),
    in_float64(
        Call(
            "adafactor",
            factored=False,
            min_dim_size_to_factor=2,
            multiply_by_parameter_scale=False,
            clipping_threshold=None,
        )
    ),
    in_float64(
        Call(
            "adafactor",
            learning_rate=FALLING_RATE,
            min_dim_size_to_factor=4,
            decay_rate=0.5,
            decay_offset=-2,
            clipping_threshold=0.7,
            momentum=0.5,
            dtype_momentum=None,
            weight_decay_rate=0.02,
            eps=1e-2,
            weight_decay_mask=MASK,
        )
    ),
    Function(Call("scale_by_sm3"), shapes=SHAPES, complex=False),
    Function(Call("scale_by_sm3", b1=0.5, b2=0.8, eps=1e-2), shapes=SHAPES, complex=False),
    Function(Call("sm3", learning_rate=0.1), shapes=SHAPES, complex=False),
    Function(Call("sm3", learning_rate=0.1, momentum=0.5, eps=1e-2), shapes=SHAPES, complex=False),
    Class(Call("Adafactor"), complex=False),
    Class(
        Call(
            "Adafactor",
            lr=0.4,
            beta2_decay=-0.5,
            eps=(0.9, 1.1),
            d=1.2,
            weight_decay=0.1,
            maximize=True,
        ),
        shapes=SHAPES,
        complex=False,
    ),
    Refusal(Call("scale_by_factored_rms", decay_rate_fn=0.8), "decay_rate_fn must be a function"),
    Refusal(Call("Adafactor", beta2_decay=0.8), "beta2_decay must be a finite number, 0 or less"),
    Refusal(Call("Adafactor", eps=1e-8), "eps must be a tuple of 2 numbers"),
    Refusal(Call("Adafactor", d=0.5), "d must be a number, 1 or more"),
]
