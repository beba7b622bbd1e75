from tests.rules.case import Call, Class, Function, Refusal
from tests.rules.problem import FALLING_RATE, MASK

UNUSUAL = {"b1": 0.7, "b2": 0.6, "b3": 0.8, "eps": 1e-2, "eps_root": 1e-3}


def by_the_formula(lr=1e-3, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0, no_prox=False):
    """The class's rule, worked from the whole history of the gradients."""

    def average(values, decay):
        weights = [decay**age for age in reversed(range(len(values)))]
        return sum(w * x for w, x in zip(weights, values, strict=True)) / sum(weights)

    def step(p, gs):
        b1, b2, b3 = betas
        ds = [g - last for g, last in zip(gs, [gs[0], *gs[:-1]], strict=True)]
        n = average([(g + b2 * d) ** 2 for g, d in zip(gs, ds, strict=True)], b3)
        u = (average(gs, b1) + b2 * average(ds, b2)) / (n**0.5 + eps)
        if no_prox:
            return p * (1 - lr * weight_decay) - lr * u - p
        return (p - lr * u) / (1 + lr * weight_decay) - p

    def update(grads, history, params):
        history = [*history, grads]
        return {name: step(p, [g[name] for g in history]) for name, p in params.items()}, history

    return lambda optax: optax.GradientTransformation(lambda params: [], update)


def class_case(**arguments):
    return Class(Call("Adan", **arguments), by_the_formula(**arguments))


CASES = [
    Function(Call("scale_by_adan")),
    Function(Call("scale_by_adan", **UNUSUAL)),
    Function(Call("adan", learning_rate=0.1)),
    Function(Call("adan", learning_rate=FALLING_RATE, **UNUSUAL, weight_decay=0.2, mask=MASK)),
    class_case(),
    class_case(lr=0.05, betas=(0.7, 0.6, 0.8), eps=1e-2, weight_decay=0.5),
    class_case(lr=0.05, weight_decay=0.5, no_prox=True),
    Refusal(Call("Adan", betas=(0.9, 0.99)), "betas must be a tuple of 3 numbers"),
]
