from tests.rules.case import Call, Function, Refusal
from tests.rules.problem import FALLING_RATE, MASK

CASES = [
    Function(Call("identity")),
    Function(Call("scale", step_size=-0.3)),
    Function(Call("scale_by_schedule", Call("linear_schedule", -0.5, 0.5, 7))),
    Function(Call("scale_by_learning_rate")),
    Function(Call("scale_by_learning_rate", learning_rate=0.1, flip_sign=False)),
    Function(Call("scale_by_learning_rate", FALLING_RATE, flip_sign=False)),
    Function(Call("scale_by_learning_rate", Call("warmup_cosine_decay_schedule", 0, 0.1, 3, 10))),
    Function(Call("add_decayed_weights")),
    Function(Call("add_decayed_weights", weight_decay=0.1, mask=MASK)),
    Function(Call("add_decayed_weights", FALLING_RATE)),
    Refusal(Call("scale_by_schedule", 0.1), "step_size_fn must be a function"),
]
