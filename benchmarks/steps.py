"""Harder cases for one step: other rules, layouts and dtypes."""

import functools
import inspect
import itertools

import ml_dtypes
import numpy as np

import optimcore as oc
from benchmarks import timing
from benchmarks.contestants import (
    ADAMW,
    LR,
    CheckingPyTorch,
    Default,
    NumPyLoop,
    Optax,
    Optimcore,
    PyTorch,
)
from benchmarks.measurement import Measurement, cost, named, speed_up
from benchmarks.workloads import WORKLOADS

CLASSES = "SGD Adam AdamW Adagrad RMSprop Adadelta Adamax NAdam RAdam Rprop ASGD".split()  # noqa: SIM905


def data(name):
    return WORKLOADS[name].weights(), WORKLOADS[name].gradient_sets()


def with_rule(tx):
    return lambda params, **options: oc.Optimizer(params, tx, **options)


def memory(effort):
    weights, gradient_sets = data("gpt-11m")
    ours = Optimcore(weights, gradient_sets)
    timing.check_same_weights([ours])
    allocated = timing.bytes_allocated_by_step(ours)
    share = 100 * allocated / sum(w.nbytes for w in weights)
    yield Measurement("Memory in a step, gpt-11m", f"{allocated:,} B", share, "%", at_most=1)


def check(effort):
    """The default step, against the unchecked one and against a peer that checks too."""
    targets = {"tiny": (0.95, None), "mlp": (0.87, 2.5), "gpt-11m-clipped": (0.97, None)}
    for name, (of_unchecked, of_pytorch) in (targets | {"gpt-124m": (0.82, 1.15)}).items():
        if effort is timing.QUICK and WORKLOADS[name].is_huge:
            continue
        given = *data(name), WORKLOADS[name].clip_norm
        for peer, target in ((Optimcore, of_unchecked), (CheckingPyTorch, of_pytorch)):
            if target:
                case = f"The default against {peer.name}, {name}"
                yield speed_up(case, Default(*given), [peer(*given)], effort, at_least=target)


def textbook_adam(lr=LR, b1=0.9, b2=0.999, eps=1e-8):
    """As a user would copy it from the paper, with all three divisions."""

    def init(params):
        return 0, oc.tree.zeros_like(params), oc.tree.zeros_like(params)

    def update(grads, state, params=None):
        xp, t = oc.array_namespace(grads), state[0] + 1
        m = oc.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state[1], grads)
        v = oc.tree.map(lambda v, g: b2 * v + (1 - b2) * g**2, state[2], grads)
        step = oc.tree.map(
            lambda m, v: -lr * (m / (1 - b1**t)) / (xp.sqrt(v / (1 - b2**t)) + eps), m, v
        )
        return step, (t, m, v)

    return oc.GradientTransformation(init, update)


def own_rule(effort):
    def unasked(params, fused, **options):
        return oc.Optimizer(params, textbook_adam(), **options)

    for name, target in (("tiny", 2), ("mlp", 1.2), ("gpt-11m", 1.2)):
        given = data(name)
        ours = Optimcore(*given, make=unasked)
        built_in = named("built-in", Optimcore(*given, make=with_rule(oc.adam(LR))))
        timing.check_same_weights([ours, built_in])
        yield cost(f"A user's own Adam, {name}", ours, built_in, effort, at_most=target)


def classes(effort):
    import torch

    # There are 33 comparisons of up to four contestants.
    effort = timing.Effort(effort.rounds // 2 + 1, 0.05, 0.02, effort.timed_seconds / 3, 2)
    for name, kind in itertools.product(("mlp", "many", "gpt-11m"), CLASSES):
        given, theirs = data(name), getattr(torch.optim, kind)
        arguments = {"lr": LR, "momentum": 0.9} if kind == "SGD" else {"lr": LR}
        forms = {"for-loop": {"foreach": False}, "foreach": {"foreach": True}}
        if has_fused := "fused" in inspect.signature(theirs).parameters:
            forms["fused"] = {"fused": True}
        ours = Optimcore(*given, make=functools.partial(getattr(oc, kind), **arguments))
        peers = [
            named(
                f"PyTorch {form}",
                PyTorch(*given, make=functools.partial(theirs, **arguments, **how)),
            )
            for form, how in forms.items()
        ]
        yield speed_up(f"{kind}, {name}", ours, peers, effort, at_least=1 if has_fused else 2)


def functions(effort):
    import optax

    given = data("gpt-11m")
    for name, target in (("lamb", 1.3), ("lion", 1.3), ("adafactor", 3)):
        # Lion's sign turns a rounding difference into a whole step, so its steps are kept small.
        rate = LR / 1000 if name == "lion" else LR
        ours = Optimcore(*given, make=with_rule(getattr(oc, name)(rate)))
        peer = Optax(*given, tx=getattr(optax, name)(rate))
        yield speed_up(f"{name}, gpt-11m", ours, [peer], effort, at_least=target)
    # The two draw different noise.
    ours = Optimcore(*given, make=with_rule(oc.noisy_sgd(LR, key=0)))
    peer = Optax(*given, tx=optax.noisy_sgd(LR, key=0))
    yield speed_up("noisy_sgd, gpt-11m", ours, [peer], effort, at_least=3, same_weights=False)


def axes(effort):
    """Rules that reduce along axes and broadcast, against one that does neither."""
    given = data("gpt-11m")
    for name, make in (
        ("Adafactor", oc.Adafactor),
        ("sm3", with_rule(oc.sm3(LR))),
        ("Unit-wise clipping", with_rule(oc.chain(oc.adaptive_grad_clip(0.01), oc.adamw(LR)))),
    ):
        ours, adamw = Optimcore(*given, make=make), named("our AdamW", Optimcore(*given))
        yield speed_up(f"{name}, gpt-11m", ours, [adamw], effort, at_least=0.6, same_weights=False)


def transposed(effort):
    weights, gradient_sets = data("gpt-11m")
    ours = Optimcore(weights, [list(map(np.asfortranarray, grads)) for grads in gradient_sets])
    contiguous = named("contiguous", Optimcore(weights, gradient_sets))
    timing.check_same_weights([ours, contiguous])
    yield cost("Transposed gradients, gpt-11m", ours, contiguous, effort, at_most=2)


def traces_of(contestant):
    return contestant.optimizer.step_info().traces


def missing(effort):
    weights, gradient_sets = data("many")
    rng = np.random.default_rng(2)
    halves = [[g if rng.random() < 0.5 else None for g in grads] for grads in gradient_sets * 20]
    ours = Optimcore(weights, halves)
    timing.check_same_weights([ours])
    traces = traces_of(ours)
    # The loop has one count for all, so its weights differ.
    case, loop = "Half of the gradients missing, many", NumPyLoop(weights, halves)
    yield speed_up(case, ours, [loop], effort, at_least=10, same_weights=False)
    if traces_of(ours) != traces:
        raise RuntimeError("missing gradients caused a new trace")


def frozen(effort):
    weights, gradient_sets = data("gpt-11m")
    last_only = [[None] * (len(grads) - 1) + grads[-1:] for grads in gradient_sets]
    ours, peer = Optimcore(weights, last_only), PyTorch(weights, last_only)
    yield speed_up("All but one tensor frozen, gpt-11m", ours, [peer], effort, at_least=1)
    if ours.optimizer.step_info().state_bytes != 2 * weights[-1].nbytes:
        raise RuntimeError("frozen parameters have state")


class SettingTheRate(Optimcore):
    def __init__(self, *given):
        super().__init__(*given)
        self.rates = itertools.cycle([LR, LR * 0.9999])

    def step(self):
        self.optimizer.lr = next(self.rates)
        self.optimizer.step()


def new_rate(effort):
    """The peers keep a constant rate, which only favours them."""
    given = data("tiny")
    schedule = oc.cosine_decay_schedule(LR, 10**7)
    scheduled = Optimcore(*given, make=functools.partial(oc.AdamW, **{**ADAMW, "lr": schedule}))
    for case, ours in (
        ("A schedule, tiny", scheduled),
        ("lr set at each step, tiny", SettingTheRate(*given)),
    ):
        traces = traces_of(ours)
        peers = [peer(*given) for peer in (NumPyLoop, PyTorch, Optax)]
        yield speed_up(case, ours, peers, effort, at_least=3)
        if traces_of(ours) != traces:
            raise RuntimeError("a new rate caused a new trace")


def overrides(effort):
    """Fine-tuning: 14 layer-wise scales of a schedule, and no decay on vectors."""
    given = data("gpt-11m")
    count, schedule = len(given[0]), oc.cosine_decay_schedule(LR, 10**7)
    make = functools.partial(oc.AdamW, **{**ADAMW, "lr": schedule})
    layers = {
        lambda name, _, layer=layer: int(name) * 14 // count == layer: {"lr_scale": 0.9**layer}
        for layer in range(14)
    }
    vectors = {lambda _, array: array.ndim < 2: {"weight_decay": 0}}
    ours = Optimcore(*given, make=functools.partial(make, overrides=layers | vectors))
    plain, traces = named("no overrides", Optimcore(*given, make=make)), traces_of(ours)
    yield cost("Layer-wise overrides, gpt-11m", ours, plain, effort, at_most=1.1)
    if traces_of(ours) != traces:
        raise RuntimeError("a new rate caused a new trace")


def sixteen_bits(effort):
    weights, gradient_sets = data("gpt-11m")
    make = functools.partial(oc.AdamW, **ADAMW, loss_scale=1024.0, skip_nonfinite=True)
    wide = named("float32", Optimcore(weights, gradient_sets, 1.0))
    for dtype in map(np.dtype, (ml_dtypes.bfloat16, np.float16)):
        scaled = [[(1024 * g).astype(dtype) for g in grads] for grads in gradient_sets]
        ours = Optimcore([w.astype(dtype) for w in weights], scaled, 1.0, make=make)
        yield cost(
            f"{dtype}, scaled, checked and clipped, gpt-11m", ours, wide, effort, at_most=1.3
        )
        if ours.optimizer.step_info().passes != 2 or ours.optimizer.skipped:
            raise RuntimeError(f"this was not the two-pass step:\n{ours.optimizer.explain()}")
