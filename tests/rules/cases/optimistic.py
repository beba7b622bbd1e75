import warnings

from tests.rules.case import Call, Function, Refusal
from tests.rules.problem import FALLING_RATE

UNUSUAL = {"b1": 0.7, "b2": 0.8, "eps": 1e-2, "eps_root": 1e-3, "nesterov": False}


def deprecated_case(**arguments):
    call = Call("optimistic_adam", **arguments)

    def peer(optax):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return call.make(optax)

    return Function(call, peer)


CASES = [
    Function(Call("scale_by_optimistic_gradient")),
    Function(Call("scale_by_optimistic_gradient", alpha=0.3, beta=0.6)),
    Function(Call("optimistic_gradient_descent", learning_rate=0.1)),
    Function(Call("optimistic_gradient_descent", learning_rate=FALLING_RATE, alpha=0.3, beta=0.6)),
    Function(Call("optimistic_adam_v2", learning_rate=0.1)),
    Function(
        Call("optimistic_adam_v2", learning_rate=FALLING_RATE, alpha=0.3, beta=0.6, **UNUSUAL)
    ),
    deprecated_case(learning_rate=0.1),
    deprecated_case(learning_rate=0.1, optimism=0.03, **UNUSUAL),
    Refusal(Call("optimistic_adam", FALLING_RATE), "use optimistic_adam_v2"),
]
