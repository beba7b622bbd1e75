"""Draw several optimizers' paths down Rosenbrock's valley, and the shapes of the schedules.

Run it with `python examples/paths_and_schedules.py`, after `pip install ".[examples]"`.
"""

import numpy as np
from matplotlib.figure import Figure

import optimcore as oc

START, MINIMUM = (-1.2, 1.8), (1.0, 1.0)
STEPS = 1000
OUTPUT = "paths_and_schedules.png"

OPTIMIZERS = {
    "SGD": lambda p: oc.SGD(p, lr=0.004),
    "SGD, momentum": lambda p: oc.SGD(p, lr=0.002, momentum=0.9),
    "RMSprop": lambda p: oc.RMSprop(p, lr=oc.linear_schedule(0.02, 0.0, STEPS)),
    "Adam": lambda p: oc.Adam(p, lr=0.2),
    "lion": lambda p: oc.Optimizer(p, oc.lion(oc.cosine_decay_schedule(0.02, STEPS))),
}

CYCLE = {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 20}
SCHEDULES = {
    "warmup_cosine_decay_schedule": oc.warmup_cosine_decay_schedule(0.0, 1.0, 100, STEPS),
    "exponential_decay": oc.exponential_decay(1.0, 200, 0.5),
    "piecewise_constant_schedule": oc.piecewise_constant_schedule(1.0, {400: 0.5, 750: 0.2}),
    "polynomial_schedule": oc.polynomial_schedule(1.0, 0.1, 2, 600, transition_begin=200),
    "linear_onecycle_schedule": oc.linear_onecycle_schedule(STEPS, 1.0),
    "cosine_onecycle_schedule": oc.cosine_onecycle_schedule(STEPS, 1.0),
    "sgdr_schedule": oc.sgdr_schedule([{**CYCLE, "decay_steps": n} for n in (150, 300, 550)]),
    "noam_schedule": oc.noam_schedule(64, warmup_steps=100, factor=80),
}
SCHEDULERS = {
    "CyclicLR": lambda opt: oc.lr_scheduler.CyclicLR(opt, 0.1, 1.0, 125, mode="triangular2"),
    "CosineAnnealingLR": lambda opt: oc.lr_scheduler.CosineAnnealingLR(opt, 600),
}


def valley(x, y):
    """Rosenbrock's function, with walls a fifth as steep as usual."""
    return (1 - x) ** 2 + 20 * (y - x**2) ** 2


def slope(x, y):
    return np.array([2 * (x - 1) - 80 * x * (y - x**2), 40 * (y - x**2)])


def path_of(make):
    point = np.array(START)
    optimizer, path = make([point]), [point.copy()]
    for _ in range(STEPS):
        optimizer.step([slope(*point)])
        path.append(point.copy())
    return np.array(path)


def rates_of(make):
    optimizer = oc.SGD([np.zeros(1)], lr=1.0)
    scheduler, rates = make(optimizer), []
    for _ in range(STEPS):
        rates.append(optimizer.lr)
        optimizer.step([np.zeros(1)])
        scheduler.step()
    return rates


def draw_paths(axes):
    x, y = np.meshgrid(np.linspace(-1.8, 1.6, 300), np.linspace(-0.6, 2.2, 300))
    axes.contour(x, y, valley(x, y), np.geomspace(0.05, 200, 12), colors="0.85", linewidths=0.7)
    for name, make in OPTIMIZERS.items():
        path = path_of(make)
        print(f"{name:14} loss {valley(*START):.1f} -> {valley(*path[-1]):.1e}")
        axes.plot(*path.T, label=name, linewidth=1.2, marker="o", markevery=[-1])
    axes.plot(*START, "ks", label="start")
    axes.plot(*MINIMUM, "k+", markersize=16, label="minimum")
    axes.set(title=f"{STEPS} steps down Rosenbrock's valley", xlabel="x", ylabel="y")
    axes.legend(loc="upper center")


def draw_schedules(figure):
    curves = {name: schedule(np.arange(STEPS)) for name, schedule in SCHEDULES.items()}
    curves |= {f"lr_scheduler.{name}": rates_of(make) for name, make in SCHEDULERS.items()}
    grid = figure.subplots(len(curves) // 2, 2, sharex=True, sharey=True)
    for axes, (name, rates) in zip(grid.flat, curves.items(), strict=True):
        axes.plot(rates)
        axes.set_title(name, fontsize="medium")
    figure.supxlabel("step", fontsize="medium")
    figure.supylabel("learning rate", fontsize="medium")


def main():
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    left, right = figure.subfigures(1, 2)
    draw_paths(left.subplots())
    draw_schedules(right)
    figure.savefig(OUTPUT, dpi=110)
    print(f"Saved {OUTPUT}")


if __name__ == "__main__":
    main()
