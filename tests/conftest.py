"""With `CI=true` a skipped test fails, so that a missing oracle cannot pass for a green run."""

import importlib.metadata
import os

import pytest

# JAX compiles thousands of tiny programs here, and optimizing them would be most of the run.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

# XLA's older code generator compiles them sooner. XLA aborts on a flag that it does not know, so
# these are only for a release known to have them.
if any(
    found.version.startswith("0.10.") for found in importlib.metadata.distributions(name="jaxlib")
):
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )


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


def pytest_collection_modifyitems(items):
    """Start the CuPy suite first: its longest part would otherwise run alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_cupy.py")
