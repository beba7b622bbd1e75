from tests.rules.case import Call, Class, Function, Refusal
from tests.rules.problem import FALLING_RATE

UNUSUAL = {"eta_minus": 0.3, "eta_plus": 2.0, "min_step_size": 0.02, "max_step_size": 0.3}


def without_delay(sign, **arguments):
    """optax returns the update before last, and keeps this step's in its state."""

    def peer(optax):
        inner = optax.scale_by_rprop(0.1, **arguments)

        def update(grads, state, params):
            _, state = inner.update(grads, state)
            return optax.tree.scale(sign, state.prev_updates), state

        return optax.GradientTransformation(inner.init, update)

    return peer


def rprop_case(name, sign, **arguments):
    call = Call(name, learning_rate=0.1, **arguments)
    return Function(call, without_delay(sign, **arguments), complex=False)


CASES = [
    Function(Call("scale_by_sign")),
    Function(Call("sign_sgd", learning_rate=FALLING_RATE)),
    Function(Call("signum", learning_rate=0.1)),
    Function(Call("signum", learning_rate=FALLING_RATE, beta=0.5)),
    rprop_case("scale_by_rprop", 1.0),
    rprop_case("scale_by_rprop", 1.0, **UNUSUAL),
    Function(
        Call("rprop", learning_rate=Call("constant_schedule", 0.1)),
        without_delay(-1.0),
        complex=False,
    ),
    rprop_case("rprop", -1.0, **UNUSUAL),
    Class(Call("Rprop")),
    Class(Call("Rprop", lr=0.5, etas=(0.3, 2.0), step_sizes=(0.02, 0.3), maximize=True)),
    Class(Call("Lion"), Call("lion", 1e-4, weight_decay=0.0)),
    Class(
        Call("Lion", lr=0.05, betas=(0.7, 0.8), weight_decay=0.2),
        Call("lion", 0.05, 0.7, 0.8, weight_decay=0.2),
    ),
    Refusal(Call("rprop", 0.1, min_step_size=2.0, max_step_size=1.0), "at least min_step_size"),
    Refusal(Call("scale_by_rprop", 0.1, variant="torch"), "variant must be"),
    Refusal(Call("Rprop", etas=(0.5, 0.9)), r"etas\[1\] must be a finite number above 1"),
    Refusal(Call("Rprop", step_sizes=1.0), "step_sizes must be a tuple of 2 numbers"),
]
