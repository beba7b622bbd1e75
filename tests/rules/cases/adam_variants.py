from tests.rules.case import Call, Class, Function, Refusal
from tests.rules.problem import FALLING_RATE, MASK, matrices

UNUSUAL = {"b1": 0.7, "b2": 0.8, "eps": 1e-2, "eps_root": 1e-3}
UNUSUAL_CLASS = {"lr": 0.05, "betas": (0.7, 0.8), "eps": 1e-2, "weight_decay": 0.1}


def cautious_adamw(optax):
    adam = optax.scale_by_adam(0.7, 0.8, 1e-2)

    def update(grads, state, params):
        steps, state = adam.update(grads, state)
        decay = {name: 0.1 * p * ((p >= 0) == (state.mu[name] >= 0)) for name, p in params.items()}
        return {name: -0.05 * (steps[name] + decay[name]) for name in params}, state

    return optax.GradientTransformation(adam.init, update)


CASES = [
    Function(Call("nadam", learning_rate=0.1)),
    Function(Call("nadam", learning_rate=FALLING_RATE, **UNUSUAL, nesterov=False)),
    Function(Call("nadamw", learning_rate=0.1)),
    Function(Call("nadamw", learning_rate=0.1, **UNUSUAL, weight_decay=0.2, mask=MASK)),
    Function(Call("adamaxw", learning_rate=0.1)),
    Function(
        Call("adamaxw", learning_rate=0.1, b1=0.7, b2=0.8, eps=1e-2, weight_decay=0.2, mask=MASK)
    ),
    Function(Call("scale_by_belief")),
    Function(Call("scale_by_belief", **UNUSUAL)),
    Function(Call("adabelief", learning_rate=0.1)),
    Function(
        Call(
            "adabelief",
            learning_rate=0.1,
            **UNUSUAL,
            weight_decay=0.2,
            weight_decay_mask=matrices,
            nesterov=True,
        )
    ),
    Function(Call("scale_by_yogi")),
    Function(Call("scale_by_yogi", **UNUSUAL, initial_accumulator_value=0.5)),
    Function(Call("yogi", learning_rate=0.1)),
    Function(Call("yogi", learning_rate=FALLING_RATE, b1=0.7, b2=0.8, eps=1e-2)),
    Function(Call("scale_by_radam")),
    Function(Call("scale_by_radam", b2=0.0)),
    Function(Call("radam", learning_rate=0.1)),
    Function(Call("radam", learning_rate=FALLING_RATE, **UNUSUAL, threshold=4.0, nesterov=True)),
    Class(Call("RAdam")),
    Class(Call("RAdam", **UNUSUAL_CLASS, maximize=True)),
    Class(Call("RAdam", **UNUSUAL_CLASS, decoupled_weight_decay=True)),
    Class(Call("SparseAdam")),
    Class(Call("SparseAdam", lr=0.05, betas=(0.7, 0.8), eps=1e-2, maximize=True)),
    Class(Call("AdamW", **UNUSUAL_CLASS, cautious_weight_decay=True), cautious_adamw),
    Refusal(Call("radam", 0.1, threshold=3.0), "threshold must be a number, 4 or more"),
    Refusal(Call("Adam", cautious_weight_decay=True), "needs decoupled_weight_decay=True"),
]
