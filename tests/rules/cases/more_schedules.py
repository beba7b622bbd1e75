from tests.rules.case import Call, Refusal, Schedule

RISE = Call("linear_schedule", 0.1, 1.0, 4)
FALL = Call("cosine_decay_schedule", 0.8, 10)
SCALES = {12: 3.0, 5: 0.1, 20: 0.0}
CYCLES = [
    {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 2, "decay_steps": 8},
    {"init_value": 0.1, "peak_value": 0.5, "warmup_steps": 0, "decay_steps": 5, "end_value": 0.1},
    {"init_value": 0.0, "peak_value": 0.2, "warmup_steps": 3, "decay_steps": 9, "exponent": 2.0},
]


def noam(size, warmup, factor):
    def schedule(count):
        t = count + 1
        return factor * size**-0.5 * min(t**-0.5, t * warmup**-1.5)

    return lambda optax: schedule


def composed(combine):
    def make(optax):
        rise, fall = RISE.make(optax), FALL.make(optax)
        return lambda count: combine(rise(count), fall(count))

    return make


CASES = [
    Schedule(Call("exponential_decay", init_value=0.5, transition_steps=4, decay_rate=0.7)),
    Schedule(Call("exponential_decay", 0.5, 3, 0.5, 4, staircase=True, end_value=0.02)),
    Schedule(Call("exponential_decay", 0.5, 3, 1.5, end_value=2.0)),
    Schedule(Call("exponential_decay", 0.5, 0, 0.5)),
    Schedule(Call("exponential_decay", 0.5, 3, 0.0)),
    Schedule(
        Call(
            "warmup_exponential_decay_schedule",
            init_value=0.0,
            peak_value=0.5,
            warmup_steps=5,
            transition_steps=4,
            decay_rate=0.5,
        )
    ),
    Schedule(Call("warmup_exponential_decay_schedule", 0.1, 0.5, 3, 2, 0.5, 4, True, 0.01)),
    Schedule(Call("piecewise_constant_schedule", init_value=0.5)),
    Schedule(Call("piecewise_constant_schedule", 0.5, {0: 0.5, **SCALES})),
    Schedule(Call("piecewise_interpolate_schedule", "linear", 0.5, SCALES)),
    Schedule(Call("piecewise_interpolate_schedule", "cosine", 0.5, {0: 0.5, **SCALES})),
    Schedule(Call("linear_onecycle_schedule", transition_steps=20, peak_value=0.5)),
    Schedule(Call("linear_onecycle_schedule", 21, 0.5, 0.2, 0.6, 5.0, 10.0)),
    Schedule(Call("cosine_onecycle_schedule", transition_steps=20, peak_value=0.5)),
    Schedule(Call("cosine_onecycle_schedule", 21, 0.5, 0.0, 5.0, 10.0)),
    Schedule(
        Call("cosine_onecycle_schedule", 0, 0.5, 0.3, 5.0, 10.0), Call("constant_schedule", 0.01)
    ),
    Schedule(Call("sgdr_schedule", CYCLES)),
    Schedule(Call("warmup_constant_schedule", init_value=0.1, peak_value=0.5, warmup_steps=6)),
    Schedule(Call("warmup_constant_schedule", 0.1, 0.5, 0), Call("constant_schedule", 0.5)),
    Schedule(Call("noam_schedule", model_size=512), noam(512, 4000, 1.0)),
    Schedule(Call("noam_schedule", 64, 8, factor=2.0), noam(64, 8, 2.0)),
    Schedule(Call("noam_schedule", 64, 0), noam(64, 1, 1.0)),
    Schedule(Call("compose_schedules", [RISE, FALL]), composed(lambda a, b: a * b)),
    Schedule(Call("compose_schedules", [RISE, FALL], "sum"), composed(lambda a, b: a + b)),
    Schedule(Call("compose_schedules", [RISE, FALL], "mean"), composed(lambda a, b: (a + b) / 2)),
    Refusal(Call("piecewise_constant_schedule", 1.0, {3: -0.5}), r"scales\[3\] must be"),
    Refusal(Call("piecewise_constant_schedule", 1.0, [3, 6]), "dict of steps to factors"),
    Refusal(Call("piecewise_interpolate_schedule", "cos", 1.0), "'linear' or 'cosine'"),
    Refusal(Call("linear_onecycle_schedule", 10, 1.0, 0.5, 0.4), "between pct_start"),
    Refusal(Call("sgdr_schedule", CYCLES[0]), "a dict for each cycle"),
    Refusal(Call("compose_schedules", []), "one or more schedules"),
    Refusal(Call("compose_schedules", [RISE, 0.1]), "use constant_schedule"),
    Refusal(Call("compose_schedules", [RISE], "max"), "'product', 'sum' or 'mean'"),
]
