"""The quick part of the benchmark's public problems, and the way that they are scored."""

import numpy as np

from benchmarks import problems


def test_minimize_does_as_well_as_scipy_on_the_problems_of_two_variables():
    names = problems.names(most_variables=2)
    assert len(names) >= 60
    figures = problems.summarize(list(map(problems.compare, names)))
    assert [figure.verdict for figure in figures] == ["yes", "yes"], figures


def test_a_solver_that_stops_short_has_not_solved_the_problem():
    outcomes = [
        problems.judge("short", [[9.0, 1.001], [9.0, np.nan, 1.0]]),
        problems.judge("slow", [[9.0, 5.0, 2.0, 1.0], [9.0, 1.000001]]),
    ]
    assert [outcome.solved for outcome in outcomes] == [(False, True), (True, True)]
    figures = problems.summarize(outcomes)
    assert [(figure.value, figure.verdict) for figure in figures] == [(0.5, "no"), (2, "no")]
    ours, theirs = problems.profile(outcomes).axes[0].lines
    assert ours.get_xydata().tolist() == [[1, 0], [2, 0.5], [4, 0.5]]
    assert theirs.get_ydata().tolist() == [1, 1, 1]
