from tests.rules.case import Call, Function, Refusal
from tests.rules.problem import FALLING_RATE

CASES = [
    Function(Call("add_noise", eta=0.3, gamma=1.0, key=7), random=True),
    Function(Call("noisy_sgd", learning_rate=0.1), random=True),
    Function(
        Call("noisy_sgd", learning_rate=FALLING_RATE, eta=0.5, gamma=0.0, seed=3), random=True
    ),
    Refusal(Call("add_noise", 0.1, 0.5, 1, seed=2), "either key or seed"),
]
