from tests.rules.case import Call, Refusal, Schedule

RISE = Call("linear_schedule", 0.0, 1.0, 4)
FALL = Call("cosine_decay_schedule", 0.8, 10)

CASES = [
    Schedule(Call("constant_schedule", value=0.3)),
    Schedule(Call("linear_schedule", init_value=1.0, end_value=0.1, transition_steps=10)),
    Schedule(Call("linear_schedule", 0, 1, 7.5, transition_begin=5)),
    Schedule(Call("linear_schedule", 0.0, 0.5, 0), peer=Call("constant_schedule", 0.5)),
    Schedule(
        Call(
            "polynomial_schedule",
            init_value=1.0,
            end_value=0.1,
            power=0.5,
            transition_steps=10,
            transition_begin=3,
        )
    ),
    Schedule(Call("cosine_decay_schedule", init_value=0.5, decay_steps=20)),
    Schedule(Call("cosine_decay_schedule", 0.5, 20, alpha=0.1, exponent=2.5)),
    Schedule(Call("cosine_decay_schedule", 0.5, 0, 0.1), peer=Call("constant_schedule", 0.05)),
    Schedule(
        Call(
            "warmup_cosine_decay_schedule",
            init_value=0.0,
            peak_value=0.5,
            warmup_steps=5,
            decay_steps=20,
        )
    ),
    Schedule(Call("warmup_cosine_decay_schedule", 0.1, 0.5, 5, 20, end_value=0.05, exponent=2.0)),
    Schedule(Call("warmup_cosine_decay_schedule", 0.0, 0.5, 0, 20)),
    Schedule(Call("join_schedules", [RISE, FALL, RISE], [6, 13])),
    Refusal(Call("warmup_cosine_decay_schedule", 0, 1, 10, 5), "at least warmup_steps"),
    Refusal(Call("join_schedules", [RISE, FALL], [3, 6]), "not 2 for 2 schedules"),
    Refusal(Call("join_schedules", [RISE, FALL, RISE], [6, 3]), "in increasing order"),
    Refusal(Call("join_schedules", [RISE, 0.1], [3]), "use constant_schedule"),
]
