from tests.rules.case import Call, Class

CASES = [
    Class(Call("ASGD")),
    Class(Call("ASGD", lr=0.1, lambd=0.3, alpha=0.5, t0=3, weight_decay=0.2, maximize=True)),
]
