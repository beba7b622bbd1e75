"""Every rank runs every test. One that fails or takes too long ends the whole job."""

import faulthandler
import sys

import pytest

from tests.distributed.on_ranks.world import COMM

SECONDS_A_TEST = 120
ON_TWO_RANKS_ONLY = ("test_cupy.py", "test_hosts.py")


def pytest_collection_modifyitems(items):
    """Share each cross product between even and odd numbers of ranks, as a chessboard's colours.

    So every value of every argument still meets both. One rank, or one argument, gets them all.
    """
    seen = {}

    def is_ours(item):
        arguments = item.callspec.params if hasattr(item, "callspec") else {}
        marks = [mark.args[0] for mark in item.iter_markers("parametrize")]
        axes = len(marks) + ("spread" in arguments)
        if axes < 2 or COMM.size == 1 or item.path.name in ON_TWO_RANKS_ONLY:
            return True
        colour = COMM.size + arguments.get("spread", 0)
        for names in marks:
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            values = seen.setdefault((item.function, *names), {})
            colour += values.setdefault(tuple(id(arguments[name]) for name in names), len(values))
        return colour % 2 == 0

    items[:] = filter(is_ours, items)


@pytest.fixture(autouse=True)
def time_limit():
    faulthandler.dump_traceback_later(SECONDS_A_TEST, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def pytest_runtest_logreport(report):
    if report.failed:  # The other ranks may be waiting for this one.
        print(
            f"rank {COMM.rank}: {report.nodeid}\n{report.longrepr}", file=sys.__stderr__, flush=True
        )
        COMM.Abort(1)


@pytest.fixture
def folder(tmp_path):
    """One folder for all ranks."""
    yield COMM.bcast(tmp_path)
    COMM.Barrier()


@pytest.fixture(params=[False, True], ids=["replicated", "sharded"])
def spread(request):
    """The options that spread an optimizer over the ranks."""
    return {"comm": COMM, "shard": request.param}
