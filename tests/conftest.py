"""With `CI=true` a skipped test fails, so that a missing oracle cannot pass for a green run."""

import functools
import gc
import importlib.metadata
import os
import sys

import pytest

# Each core has a worker, so a library's idle threads would spin at the other's expense.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "0")

# JAX compiles thousands of tiny programs here, and optimizing them would be most of the run.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

# XLA's older code generator compiles them sooner. XLA aborts on a flag that it does not know, so
# these are only for a release known to have them.
IS_KNOWN_JAX = any(
    found.version.startswith("0.10.") for found in importlib.metadata.distributions(name="jaxlib")
)
if IS_KNOWN_JAX:
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )


@pytest.fixture(scope="session", autouse=True)
def one_mlir_context():
    """JAX makes a new one for each program, which is a quarter of a tiny one's compilation."""
    if IS_KNOWN_JAX and (mlir := sys.modules.get("jax._src.interpreters.mlir")):
        mlir.make_ir_context = functools.cache(mlir.make_ir_context)


def fail_if_skipped_in_ci(report):
    expected_failure = hasattr(report, "wasxfail")
    if report.skipped and not expected_failure and os.environ.get("CI") == "true":
        _path, _line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped when CI=true. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported and collected lives to the end, so the garbage collector may ignore it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


# The longest first. Those on JAX share a process, and so what it has compiled.
IN_OTHER_PROCESSES = ["cupy", "mpi", "processes", "examples", "typing", "packaging", "pickles"]
ON_JAX = ["libraries", "parity", "linesearch", "muon", "linear_algebra", "clipping", "projections"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Give each of two workers long tests to start with, so that both end on short ones.

    Work stealing deals each a half of the list, and one that runs out takes from the other's end.
    """

    def of_files(names):
        return [item for name in names for item in items if item.path.name == f"test_{name}.py"]

    first, second = of_files(IN_OTHER_PROCESSES), of_files(ON_JAX)
    placed = {*first, *second}
    rest = [item for item in items if item not in placed]
    middle = max(len(items) // 2 - len(first), 0)
    items[:] = first + rest[:middle] + second + rest[middle:]
