from tests.rules.case import Call, Function
from tests.rules.problem import FALLING_RATE, matrices

CASES = [
    Function(Call("scale_by_trust_ratio", trust_coefficient=0.1)),
    Function(Call("scale_by_trust_ratio", min_norm=0.5, trust_coefficient=0.1, eps=0.1)),
    Function(Call("scale_by_trust_ratio"), steps=2),
    Function(Call("lamb", learning_rate=0.1)),
    Function(
        Call(
            "lamb",
            learning_rate=FALLING_RATE,
            b1=0.7,
            b2=0.8,
            eps=1e-2,
            eps_root=1e-3,
            weight_decay=0.2,
            mask=matrices,
        )
    ),
]
