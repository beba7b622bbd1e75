"""Time optimcore's AdamW step beside a NumPy loop, fused PyTorch and jitted optax.

Run it on an idle machine: with one core busy, PyTorch's threads can take many times as long.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.workloads import WORKLOADS


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="workload",
        help=f"any of {', '.join(WORKLOADS)} (default: all; gpt-124m takes about 12 GB of memory)",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="rough figures: fewer and shorter rounds, and gpt-124m only if it is named",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(__file__).parent / "results",
        metavar="FOLDER",
        help="where the table, the JSON and the chart go (default: benchmarks/results)",
    )
    arguments = parser.parse_args(argv)
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"no workload is called {name!r}; choose from {', '.join(WORKLOADS)}")
    arguments.workloads = arguments.workloads or [
        name for name, workload in WORKLOADS.items() if not (arguments.quick and workload.is_huge)
    ]
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    # These import Matplotlib and optimcore, which `--help` should not wait for.
    from benchmarks import report, timing

    effort = timing.QUICK if arguments.quick else timing.FULL
    results = []
    for name in arguments.workloads:
        print(f"{name}: ", end="", file=sys.stderr, flush=True)
        results.append(timing.measure(WORKLOADS[name], effort))
        print(f"ratio {results[-1].ratio:.2f}", file=sys.stderr)
        # Written as it goes, so that running out of memory on a large model loses nothing.
        text = report.write(results, effort, arguments.output)
    print(f"\n{text}")
    print(f"Wrote the table, the JSON and the chart to {arguments.output}", file=sys.stderr)


if __name__ == "__main__":
    main()
