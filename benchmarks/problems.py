"""`minimize` beside SciPy's L-BFGS-B on public test problems: CUTEst's, as S2MPJ translates them.

Evaluations are counted, and nothing is timed. `python -m benchmarks.problems docs/profile.png`
prints each problem's outcome, and draws the performance profile that the docs show.
"""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.optimize
from matplotlib.figure import Figure
from optiprofiler.problem_libs.s2mpj import s2mpj_load, s2mpj_select

import optimcore as oc
from benchmarks.measurement import Measurement

MOST_VARIABLES = 5
MOST_EVALUATIONS = 1000
TOLERANCE = 1e-6
"""The share of the best decrease that a solver may miss (Moré and Wild's test, 2009)."""


@dataclass(frozen=True)
class Outcome:
    """Each pair is ours, and then SciPy's."""

    name: str
    solved: tuple[bool, ...]
    evaluations: tuple[int, ...]


def names(most_variables: int = MOST_VARIABLES) -> list[str]:
    """Every unconstrained or bounded problem that is this small at its default size."""
    return s2mpj_select({"ptype": "ub", "maxdim": most_variables, "oracle": 1})


def values_seen(minimize, problem) -> list[float]:
    """The value at each evaluation, with default tolerances."""
    values = []

    def fun(x):
        if not np.all((problem.xl <= x) & (x <= problem.xu)):
            raise ValueError(f"{problem.name} was evaluated outside its bounds, at {x}")
        with np.errstate(all="ignore"):  # A long trial step may overflow.
            values.append(problem.fun(x))
            return values[-1], problem.grad(x)

    bounds = scipy.optimize.Bounds(problem.xl, problem.xu) if problem.ptype == "b" else None
    options = {"maxfun": MOST_EVALUATIONS}
    minimize(fun, problem.x0, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
    return values[:MOST_EVALUATIONS]  # SciPy finishes its iteration after the limit.


def judge(name: str, runs: Sequence[Sequence[float]]) -> Outcome:
    start, lowest = runs[0][0], [np.nanmin(values) for values in runs]
    best = min(lowest)
    solved = (bool(value <= best + TOLERANCE * (start - best)) for value in lowest)
    return Outcome(name, tuple(solved), tuple(map(len, runs)))


def compare(name: str) -> Outcome:
    problem = s2mpj_load(name)
    solvers = oc.minimize, scipy.optimize.minimize
    return judge(name, [values_seen(minimize, problem) for minimize in solvers])


def summarize(outcomes: Sequence[Outcome]) -> list[Measurement]:
    ours, theirs = np.sum([outcome.solved for outcome in outcomes], axis=0).tolist()
    both = [outcome.evaluations for outcome in outcomes if all(outcome.solved)]
    ratio = statistics.geometric_mean(own / other for own, other in both)
    case = f"minimize, {len(outcomes)} problems of S2MPJ"
    solved, spent = (
        f"{ours}; SciPy {theirs}",
        f"geometric mean over the {len(both)} that both solve",
    )
    return [
        Measurement(f"{case}, solved", solved, ours / theirs, "x as many", at_least=1),
        Measurement(f"{case}, evaluations", spent, ratio, "x as many", at_most=1.1),
    ]


def profile(outcomes: Sequence[Outcome]) -> Figure:
    """Dolan and Moré's performance profile."""
    costs = np.array([np.where(each.solved, each.evaluations, np.inf) for each in outcomes])
    ratios = costs / costs.min(axis=1, keepdims=True)
    factors = np.unique([*ratios[np.isfinite(ratios)], 4])
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, style, own in zip(("optimcore", "SciPy"), ("-", "--"), ratios.T, strict=True):
        axes.step(factors, (own <= factors[:, None]).mean(axis=1), style, where="post", label=label)
    axes.set_title(f"L-BFGS-B on {len(outcomes)} problems of S2MPJ (higher is better)", fontsize=11)
    axes.set(xlabel="Evaluations allowed, over the fewer of the two", ylabel="Share solved")
    axes.set(xlim=(1, factors[-1]), ylim=(0, 1.02))
    axes.legend(loc="lower right")
    return figure


def public_set(effort):
    yield from summarize(list(map(compare, names())))


if __name__ == "__main__":
    (path,) = sys.argv[1:]
    outcomes = list(map(compare, names()))
    print(*outcomes, *summarize(outcomes), sep="\n")
    profile(outcomes).savefig(path, dpi=120)
