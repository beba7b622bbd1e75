"""Short runs in every form that a user may have stored. Each is a dict of what the user holds."""

import functools

import ml_dtypes
import numpy as np

import optimcore as oc
from optimcore import lr_scheduler as schedulers
from optimcore.compat import keras, neunet
from tests.checkpoints.version_1 import user_code
from tests.rules import problem
from tests.rules.case import Call, Function
from tests.rules.cases import CLASSES, FUNCTIONS

BEFORE, AFTER = range(3), range(3, 7)
SHAPES = {"weight": (3, 2), "bias": (2,), "gain": ()}
RATE = oc.warmup_cosine_decay_schedule(0.01, 0.1, 2, 10)
ALL_OPTIONS = {"clip_norm": 1.5, "clip_value": 1.0, "update_every": 2, "loss_scale": "dynamic"}
ALL_OPTIONS |= {"skip_nonfinite": True, "average_decay": 0.9}


def wave(call, shape):
    return np.cos(call + np.arange(np.prod(shape, dtype=int))).reshape(shape)


def weights(shapes=None, dtype="float64"):
    shapes = shapes or SHAPES
    return {name: np.array(wave(len(name), shape), dtype) for name, shape in shapes.items()}


def gradient(call, array, scale=1.0):
    return np.array(scale * (wave(call, np.shape(array)) + array / 2), np.asarray(array).dtype)


def quartic(params):
    loss = sum(((x - 0.5) ** 4).sum() + (x * x).sum() for x in params.values())
    return loss, {name: 4 * (x - 0.5) ** 3 + 2 * x for name, x in params.items()}


def step_on_gradients(run, call, case=None, **keywords):
    """Plain arrays, in a dict or in one dict a group."""
    optimizer, params = run["optimizer"], run["params"]
    grads = oc.tree.map(lambda x: gradient(call, x, optimizer.loss_scale), params)
    if case and case.extra:
        keywords["extra"] = case.extra(params, grads, call)
    optimizer.step(grads, **keywords)


def step_on_objects(run, call):
    for name, param in run["params"].items():
        if name == "lazy" and call == AFTER[1]:
            param.data = np.ones(2)
        if param.data is not None:
            grad = gradient(call, param.data, run["optimizer"].loss_scale)
            param.grad = float(grad) if isinstance(param, user_code.Value) else grad
    run["optimizer"].step()


def step_on_closure(run, call):
    run["optimizer"].step(quartic)


def step_as_keras(run, call):
    """One variable is first met after the pause."""
    variables = list(run["params"].values())[: None if call > AFTER[0] else 2]
    scale = run["optimizer"].loss_scale if call > AFTER[0] else 1.0
    run["optimizer"].apply_gradients((gradient(call, x, scale), x) for x in variables)


def step_with_scheduler(run, call):
    step_on_gradients(run, call)
    is_plateau = isinstance(run["scheduler"], schedulers.ReduceLROnPlateau)
    run["scheduler"].step(*[1.0] * is_plateau)


def step_through_group(run, call):
    run["group"]["lr"] *= 0.5
    step_on_gradients(run, call)


def hessian_product(params, vector):
    return oc.tree.map(lambda x, v: (1 + x * x) * v, params, vector)


class Run:
    """How to make what a user holds, and to step it.

    Attributes:
        before: The calls before it is stored.
        change: What the user does to it after those.
        has_bytecode: Whether a ready transformation of ours is among its arguments.
    """

    def __init__(self, make, step=step_on_gradients, before=BEFORE, change=None, bytecode=False):
        self.make, self.step, self.before, self.change = make, step, before, change
        self.has_bytecode = bytecode

    def paused(self):
        run = self.make()
        self.advance(run, self.before)
        if self.change:
            self.change(run)
        return run

    def advance(self, run, calls):
        for call in calls:
            self.step(run, call)


def on_arrays(kind, *args, shapes=None, dtype="float64", **options):
    def make():
        params = weights(shapes, dtype)
        return {"params": params, "optimizer": kind(params, *args, **{"fused": False} | options)}

    return make


def on_objects(kind, *args, dtypes=("float64",) * 3, lazy=False, **options):
    def make():
        pairs = zip(weights().items(), dtypes, strict=True)
        params = {name: oc.Param(x.astype(dtype), name=name) for (name, x), dtype in pairs}
        params |= {"lazy": oc.Param(None, name="lazy")} if lazy else {}
        listed = [*params.values(), params["bias"]]
        return {"params": params, "optimizer": kind(listed, *args, fused=False, **options)}

    return make


def in_groups(kind, *args, **options):
    def make():
        params = [weights(), {"head": wave(9, (2,))}]
        groups = [{"params": params[0], "name": "body"}, {"params": params[1], "lr": 0.03}]
        optimizer = kind(groups, *args, fused=False, **options)
        return {"group": optimizer.param_groups[0], "params": params, "optimizer": optimizer}

    return make


def with_added_group():
    run = on_arrays(oc.Adam, 0.1)()
    run["params"] = [run["params"], {"head": wave(9, (2,))}]
    run["optimizer"].add_param_group({"params": run["params"][1], "betas": (0.5, 0.6)})
    return run


def on_scalars():
    params = {name: user_code.Value(data) for name, data in zip("abc", (1, -2.0, 0.5), strict=True)}
    return {"params": params, "optimizer": oc.Adam(params, 0.1, fused=False)}


def in_model():
    model = user_code.Model(weights())
    return {"params": model.tensors, "optimizer": model.optimizer}


def subclassed():
    params = weights()
    return {"optimizer": user_code.CountingAdam(params, "mine"), "params": params}


def on_one_rank(kind, *args, **options):
    def make():
        from mpi4py import MPI

        return kind(*args, comm=MPI.COMM_WORLD, **options)()

    return make


def as_keras(kind, *args, **options):
    return lambda: {"optimizer": kind(*args, **options), "params": weights()}


def scheduled(make_scheduler):
    def make():
        run = in_groups(oc.SGD, 0.1, momentum=0.9)()
        return {"scheduler": make_scheduler(run["optimizer"]), **run}

    return Run(make, step_with_scheduler)


def assign(run):
    optimizer = run["optimizer"]
    optimizer.clip_norm = 0.7
    for group in optimizer.param_groups:
        group["lr"] = 0.02
    optimizer.param_groups[0].update(weight_decay=0.3, note=[1, "a"])


def set_momentum(value):
    """The state has yet to follow this assignment when it is pickled."""
    return lambda run: run["optimizer"].param_groups[0].update(momentum=value)


def empty_the_list(run):
    """Empty the caller's own list, which the run has no other reference to."""
    run["optimizer"]._stepper.parameters.trees[0].clear()


def assign_as_keras(run):
    optimizer = run["optimizer"]
    optimizer.iterations, optimizer.momentum, optimizer.clipvalue = 5, 0.0, 0.5


def from_table(case):
    def make():
        params = weights(case.shapes)
        return {"params": params, "optimizer": problem.make_optimizer(case, params, fused=False)}

    has_rule = any(hasattr(x, "init") for x in case.call.keywords(oc).values())
    is_ready = isinstance(case, Function) and bool(case.call.args)
    return Run(make, functools.partial(step_on_gradients, case=case), bytecode=is_ready or has_rule)


def two_schedulers(optimizer):
    return [schedulers.LinearLR(optimizer, 0.5, 1.0, 4), schedulers.ExponentialLR(optimizer, 0.8)]


SCHEDULERS = {
    "ConstantLR": (0.5, 5),
    "CosineAnnealingLR": (6,),
    "CosineAnnealingWarmRestarts": (2, 2),
    "CyclicLR": (0.01, 0.2, 2),
    "ExponentialLR": (0.8,),
    "LambdaLR": (user_code.fading,),
    "LinearLR": (0.2, 1.0, 5),
    "MultiStepLR": ([2, 5],),
    "MultiplicativeLR": (oc.linear_schedule(1.0, 0.5, 8),),
    "OneCycleLR": (0.2, 10),
    "PolynomialLR": (8, 2.0),
    "ReduceLROnPlateau": ("min", 0.5, 1),
    "StepLR": (2, 0.5),
}
HALVES = ("float16", ml_dtypes.bfloat16, "float32")
READY = oc.chain(oc.clip_by_global_norm(1.0), oc.add_noise(0.1, 0.5, 7), oc.adamw(RATE))
OWN_RULE = oc.GradientTransformation(user_code.no_state, user_code.halve)

RUNS = {
    **{f"table/{case}": from_table(case) for case in CLASSES + FUNCTIONS},
    "fused class": Run(on_arrays(oc.AdamW, RATE, dtype="float32", fused=True, clip_norm=1.0)),
    "fused function": Run(on_arrays(oc.Optimizer, oc.adamw, {"lr": RATE}, fused=None)),
    "fused ready": Run(on_arrays(oc.Optimizer, READY, fused=None), bytecode=True),
    "never stepped class": Run(on_arrays(oc.Adam, 0.1, **ALL_OPTIONS), before=()),
    "never stepped function": Run(on_arrays(oc.Optimizer, oc.lion, {"lr": 0.1}), before=()),
    "never stepped ready": Run(on_arrays(oc.Optimizer, READY), before=(), bytecode=True),
    "options of a class": Run(on_arrays(oc.AdamW, RATE, **ALL_OPTIONS)),
    "options of a function": Run(in_groups(oc.Optimizer, oc.lamb, {"lr": RATE}, **ALL_OPTIONS)),
    "options of a ready rule": Run(on_arrays(oc.Optimizer, READY, **ALL_OPTIONS), bytecode=True),
    "ready on objects": Run(on_objects(oc.Optimizer, READY), step_on_objects, bytecode=True),
    "user's rule": Run(on_arrays(oc.Optimizer, OWN_RULE)),
    "user's function": Run(on_arrays(oc.Optimizer, user_code.clipped_adam, {"lr": 0.1})),
    "partial": Run(on_arrays(oc.Optimizer, functools.partial(oc.adam, b1=0.5), {"lr": 0.1})),
    "user's schedule": Run(on_arrays(oc.SGD, 0.1, weight_decay=user_code.fading)),
    "MultiSteps": Run(on_arrays(oc.Optimizer, oc.MultiSteps(oc.adam(0.1), 2)), bytecode=True),
    "LBFGS": Run(on_arrays(oc.LBFGS, 0.3, 1, history_size=2), step_on_closure),
    "lbfgs": Run(on_arrays(oc.Optimizer, oc.lbfgs, {"memory_size": 2}), step_on_closure),
    "ready lbfgs": Run(on_arrays(oc.Optimizer, oc.lbfgs()), step_on_closure, bytecode=True),
    "sophia": Run(
        on_arrays(oc.Optimizer, oc.contrib.sophia, {"lr": 0.1, "update_interval": 2}),
        functools.partial(step_on_gradients, extra={"hvp_fn": hessian_product}),
    ),
    "16 bits": Run(on_objects(oc.AdamW, 0.01, dtypes=HALVES, average_decay=0.5), step_on_objects),
    "complex": Run(on_arrays(oc.Adam, 0.1, dtype="complex128")),
    "Params": Run(on_objects(oc.Adam, 0.1, lazy=True), step_on_objects),
    "list emptied": Run(on_objects(oc.Adam, 0.1), step_on_objects, change=empty_the_list),
    "scalars": Run(on_scalars, step_on_objects),
    "model": Run(in_model, step_on_objects),
    "subclass": Run(subclassed),
    "own __setstate__": Run(in_groups(user_code.LoggingSGD), step_through_group),
    "held group": Run(in_groups(oc.Adam, 0.1), step_through_group),
    "added group": Run(with_added_group),
    "assigned": Run(in_groups(oc.AdamW, RATE), change=assign),
    "momentum assigned": Run(on_arrays(oc.SGD, 0.1), change=set_momentum(0.9)),
    "momentum removed": Run(on_arrays(oc.SGD, 0.1, 0.9), change=set_momentum(0.0)),
    **{
        f"neunet/{name}": Run(on_objects(getattr(neunet, name)), step_on_objects)
        for name in neunet.__all__
        if name != "AdamW"  # Version 1 had none.
    },
    "keras/Adam": Run(as_keras(keras.Adam, RATE, amsgrad=True, clipnorm=1.0), step_as_keras),
    "keras/SGD": Run(
        as_keras(keras.SGD, 0.1, 0.9, decay=0.1, fused=False), step_as_keras, change=assign_as_keras
    ),
    "keras/RMSprop": Run(
        as_keras(keras.RMSprop, user_code.polled_rate, momentum=0.5, update_every=2, fused=False),
        step_as_keras,
    ),
    "keras/unbuilt": Run(
        as_keras(keras.SGD, 0.1, 0.9, fused=False), step_as_keras, (), assign_as_keras
    ),
    "keras/subclass": Run(as_keras(user_code.KerasMomentum), step_as_keras),
    "keras/unbuilt subclass": Run(as_keras(user_code.KerasMomentum), step_as_keras, ()),
    **{
        f"scheduler/{name}": scheduled(
            lambda optimizer, name=name: getattr(schedulers, name)(optimizer, *SCHEDULERS[name])
        )
        for name in SCHEDULERS
    },
    "scheduler/SequentialLR": scheduled(
        lambda optimizer: schedulers.SequentialLR(optimizer, two_schedulers(optimizer), [4])
    ),
    "scheduler/ChainedScheduler": scheduled(
        lambda optimizer: schedulers.ChainedScheduler(two_schedulers(optimizer))
    ),
    "mpi/comm": Run(on_one_rank(on_arrays, oc.Adam, 0.1, **ALL_OPTIONS)),
    "mpi/shard": Run(on_one_rank(on_arrays, oc.Adam, 0.1, shard=True, fused=None, **ALL_OPTIONS)),
    "mpi/keras": Run(on_one_rank(as_keras, keras.Adam, 0.1, fused=False), step_as_keras),
}


def values_of(params):
    def value(param):
        data = param if isinstance(param, np.ndarray) else param.data
        return None if data is None else np.array(data)

    return oc.tree.map(value, params)


def plain(value):
    """Return `value` as built-in containers and arrays."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if hasattr(value, "_fields"):
        return {"class": type(value).__name__, **plain(value._asdict())}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return np.array(value) if isinstance(value, np.ndarray) else value


def observe(run):
    """Return all that a user can see of a run, as plain values."""
    optimizer = run["optimizer"]
    seen = {"weights": values_of(run["params"]), "class": type(optimizer).__name__}
    seen["label"] = getattr(optimizer, "label", None)
    if isinstance(optimizer, keras.OptimizerV2):
        seen |= {"slots": optimizer.get_weights(), "iterations": optimizer.iterations}
        seen |= {"rate": optimizer._decayed_lr(), "clipvalue": optimizer.clipvalue}
        if not seen["slots"]:
            return seen
    seen |= {"state_dict": optimizer.state_dict(), "clip_norm": optimizer.clip_norm}
    seen["notes"] = [[group.get("name"), group.get("note")] for group in optimizer.param_groups]
    if "scheduler" in run:
        seen["scheduler"] = run["scheduler"].state_dict()
    return plain(seen)


def with_loss(params, grads, step):
    return {"value": quartic(params)[0], "grad": grads, "value_and_grad_fn": quartic}


RULES = {
    str(case): case
    for case in [
        *FUNCTIONS,
        Function(Call("lbfgs", memory_size=2), extra=with_loss),
        Function(
            Call("lbfgs", linesearch=Call("scale_by_backtracking_linesearch", 9)), extra=with_loss
        ),
        Function(Call("contrib.sophia", 0.1), extra=lambda *_: {"hvp_fn": hessian_product}),
        Function(Call("contrib.dpsgd", 0.1, 1.0, 0.5, 3, 0.9)),
        Function(Call("lookahead", Call("adam", 0.1), 2, 0.5)),
        Function(Call("measure_with_ema", oc.tree.ones_like, 0.9)),
        Function(Call("inject_hyperparams", oc.adamw)),
    ]
}
"""The rules whose states in the functional form are stored."""


def transformation(case):
    made = case.call.make(oc)
    return made(RATE) if case.call.name == "inject_hyperparams" else made


def first_state(case):
    params = weights(case.shapes)
    if case.call.name == "lookahead":
        params = oc.LookaheadParams.init_synced(params)
    return params, transformation(case).init(params)


def advance_state(case, params, state, calls):
    tx = transformation(case)
    for call in calls:
        fast = getattr(params, "fast", params)
        grads = oc.tree.map(functools.partial(gradient, call), fast)
        grads = quartic(params)[1] if case.extra is with_loss else grads
        if case.call.name == "contrib.dpsgd":
            grads = oc.tree.map(lambda grad: np.stack([grad, 2 * grad]), grads)
        updates, state = tx.update(grads, state, params, **case.keywords(params, grads, call))
        params = oc.apply_updates(params, updates)
    return params, state
