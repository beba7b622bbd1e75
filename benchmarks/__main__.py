"""Time optimcore's AdamW step beside NumPy, PyTorch and optax, and then the harder cases.

Run it on an idle machine: with one core busy, PyTorch's threads can take many times as long.
"""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.workloads import WORKLOADS

CASES = {
    "start-up": "scaling:start_up",
    "growth": "scaling:growth",
    "bookkeeping": "bookkeeping:growth",
    "check": "steps:check",
    "memory": "steps:memory",
    "own-rule": "steps:own_rule",
    "classes": "steps:classes",
    "functions": "steps:functions",
    "axes": "steps:axes",
    "muon": "matrices_muon:against_pytorch",
    "transposed": "steps:transposed",
    "missing": "steps:missing",
    "frozen": "steps:frozen",
    "new-rate": "steps:new_rate",
    "overrides": "steps:overrides",
    "16-bit": "steps:sixteen_bits",
    "norms": "norms:recording",
    "small-state": "small_state:speed",
    "state-error": "accuracy:adams_updates",
    "state-loss": "accuracy:final_losses",
    "sparse": "sparse:lazy_adam",
    "tensors": "tensors:adamw",
    "cross-entropy": "toolbox:cross_entropy",
    "clipping": "toolbox:clipping",
    "population": "toolbox:population",
    "soap": "matrices_soap:against_pytorch_optimizer",
    "lbfgs": "lbfgs:against_pytorch",
    "minimize": "minimizing:own_time",
    "problems": "problems:public_set",
    "ranks": "ranks:on_two_ranks",
    "training": "training:whole_steps",
}
"""Each is a function that takes an `Effort` and yields `Measurement`s."""


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="workload",
        help=f"any of {', '.join(WORKLOADS | CASES)} (default: all; gpt-124m takes gigabytes)",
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
        if name not in WORKLOADS | CASES:
            parser.error(f"no workload is called {name!r}; see --help")
    arguments.workloads = arguments.workloads or [
        *(
            name
            for name, workload in WORKLOADS.items()
            if not (arguments.quick and workload.is_huge)
        ),
        *CASES,
    ]
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    # These import Matplotlib and optimcore, which `--help` should not wait for.
    from benchmarks import report, timing

    effort = timing.QUICK if arguments.quick else timing.FULL
    results, figures, texts = [], [], {}
    for name in arguments.workloads:
        print(f"{name}...", file=sys.stderr, flush=True)
        # Written as it goes, so that running out of memory on a large model loses nothing.
        if name in WORKLOADS:
            results.append(timing.measure(WORKLOADS[name], effort))
            texts["adamw"] = report.write(results, effort, arguments.output)
        else:
            figures += pkgutil.resolve_name(f"benchmarks.{CASES[name]}")(effort)
            texts["cases"] = report.write_cases(figures, arguments.output)
    print("", *texts.values(), sep="\n")
    print(f"Wrote the tables, the JSON and the chart to {arguments.output}", file=sys.stderr)


if __name__ == "__main__":
    main()
