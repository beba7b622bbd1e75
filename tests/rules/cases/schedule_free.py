from tests.rules.case import Call, Class, Refusal


def by_the_formula(
    lr=0.0025, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, warmup_steps=0, r=0, weight_lr_power=2
):
    """The class's rule, with the average taken over the whole history of `z`."""
    b1, b2 = betas

    def rate(t):
        return lr * min(1, t / max(warmup_steps, 1))

    def step(p, g, v, zs):
        t = len(zs)
        v = b2 * v + (1 - b2) * g**2
        zs = [*zs, zs[-1] - rate(t) * (g / ((v / (1 - b2**t)) ** 0.5 + eps) + weight_decay * p)]
        weights = [k**r * rate(k) ** weight_lr_power for k in range(1, t + 1)]
        x = sum(w * z for w, z in zip(weights, zs[1:], strict=True)) / sum(weights)
        return b1 * x + (1 - b1) * zs[-1] - p, (v, zs)

    def init(params):
        return {name: (0 * p, [p + 0]) for name, p in params.items()}

    def update(grads, state, params):
        results = {name: step(p, grads[name], *state[name]) for name, p in params.items()}
        return tuple({name: pair[i] for name, pair in results.items()} for i in (0, 1))

    return lambda optax: optax.GradientTransformation(init, update)


def case(**arguments):
    return Class(Call("AdamWScheduleFree", **arguments), by_the_formula(**arguments))


CASES = [
    case(),
    case(lr=0.05, betas=(0.7, 0.6), weight_decay=0.5, warmup_steps=4, r=0.5, weight_lr_power=1.0),
    Refusal(Call("AdamWScheduleFree", betas=(0.0, 0.99)), r"betas\[0\]"),
    Refusal(Call("AdamWScheduleFree", warmup_steps=-1), "warmup_steps"),
    Refusal(Call("AdamWScheduleFree", average_decay=0.9), "an average of its own"),
]
