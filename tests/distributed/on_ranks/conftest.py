"""Every rank runs every test. One that fails or takes too long ends the whole job."""

import faulthandler
import sys

import pytest

from tests.distributed.on_ranks.world import COMM

SECONDS_A_TEST = 120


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
