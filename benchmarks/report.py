"""Results as a Markdown table, as JSON and as a chart, with the hardware and the versions."""

import dataclasses
import json
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from threadpoolctl import threadpool_info

from benchmarks.contestants import PEERS, Default, Optimcore
from benchmarks.measurement import Measurement
from benchmarks.text import duration, installed_version, table
from benchmarks.timing import Effort, Result

PACKAGES = ("optimcore", "numpy", "scipy", "llvmlite", "torch", "jax", "optax")
COLUMNS = (*(peer.name for peer in PEERS), Default.name, Optimcore.name)
COLORS = ("#b0b0b0", "#e69f00", "#56b4e9", "#009e73", "#005a3c")


def write(results: Sequence[Result], effort: Effort, folder: Path) -> str:
    """Write adamw.md, adamw.json and adamw.png into `folder`, and return the Markdown."""
    machine = describe_machine()
    text = markdown(results, effort, machine)
    record = {
        "machine": machine,
        "effort": dataclasses.asdict(effort),
        "results": [as_record(result) for result in results],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adamw.md").write_text(text, encoding="utf-8")
    (folder / "adamw.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    chart(results, machine).savefig(folder / "adamw.png", dpi=120)
    return text


def write_cases(figures: Sequence[Measurement], folder: Path) -> str:
    """Write cases.md and cases.json into `folder`, and return the Markdown."""
    rows = [
        [each.case, each.detail, f"{each.value:.2f}{each.unit}", each.target, each.verdict]
        for each in figures
    ]
    text = table(["Case", "Measured", "Figure", "Target", "Met"], rows) + "\n"
    record = {"machine": describe_machine(), "figures": list(map(dataclasses.asdict, figures))}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cases.md").write_text(text, encoding="utf-8")
    (folder / "cases.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    return text


def describe_machine() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = {package: installed_version(package) for package in PACKAGES}
    return {
        "processor": processor_name(),
        "cores": cores,
        "system": f"{platform.system()} {platform.machine()}",
        # OpenBLAS can be set to kernels narrower than the processor's, which halves its speed.
        "blas": [
            f"{pool['internal_api']} for {pool.get('architecture', 'this processor')}"
            for pool in threadpool_info()
            if pool["user_api"] == "blas"
        ],
        "versions": {"Python": platform.python_version(), **versions},
    }


def processor_name() -> str:
    # On Linux, `platform.processor()` gives only the architecture.
    cpuinfo = Path("/proc/cpuinfo")
    match = cpuinfo.exists() and re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.M)
    return match[1] if match else platform.processor() or platform.machine()


def as_record(result: Result) -> dict[str, Any]:
    workload = result.workload
    return {
        "workload": workload.name,
        "tensors": len(workload.shapes),
        "elements": workload.elements,
        "clip_norm": workload.clip_norm,
        "seconds": result.seconds,
        "seconds_by_round": result.rounds,
        "fastest_peer": result.fastest_peer,
        "ratio": result.ratio,
        "default_ratio": result.default_ratio,
        "target_ratio": workload.target_ratio,
        "allocated_bytes": result.allocated_bytes,
        "bytes_per_second": result.bytes_per_second,
        "stream_bytes_per_second": result.stream_bytes_per_second,
    }


def markdown(results: Sequence[Result], effort: Effort, machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    paragraphs = [
        f"One float32 AdamW step, as the median of {effort.rounds} alternating rounds. The ratio "
        "is the fastest peer's time over optimcore's with check_finite=False: no peer checks.",
        time_table(results),
    ]
    if large := [result for result in results if result.stream_bytes_per_second]:
        paragraphs += [
            "Memory traffic, against a kernel that only negates an array in place:",
            bandwidth_table(large),
        ]
    paragraphs.append(f"{hardware(machine)}. {versions}.")
    return "\n\n".join(paragraphs) + "\n"


def time_table(results: Sequence[Result]) -> str:
    rows = [
        [
            result.workload.name,
            *(duration(result.seconds[name]) for name in COLUMNS),
            f"{result.default_ratio:.2f}",
            f"{result.ratio:.2f}",
            f"{result.workload.target_ratio:g}",
            "yes" if result.ratio >= result.workload.target_ratio else "no",
            f"{result.allocated_bytes:,} B",
        ]
        for result in results
    ]
    return table(
        ["Workload", *COLUMNS, "Default's ratio", "Ratio", "Target", "Met", "Our step allocates"],
        rows,
    )


def bandwidth_table(results: Sequence[Result]) -> str:
    rows = [
        [
            result.workload.name,
            f"{result.bytes_per_second / 1e9:.1f} GB/s",
            f"{result.stream_bytes_per_second / 1e9:.1f} GB/s",
            f"{result.bytes_per_second / result.stream_bytes_per_second:.0%}",
        ]
        for result in results
    ]
    return table(["Workload", Optimcore.name, "Streaming", "Share"], rows)


def hardware(machine: dict[str, Any]) -> str:
    return f"{machine['processor']}, {machine['cores']} cores, {machine['system']}"


def chart(results: Sequence[Result], machine: dict[str, Any]) -> Figure:
    """Draw a panel for each workload, since their times are orders of magnitude apart."""
    figure = Figure(figsize=(8, 0.7 + 1.35 * len(results)), layout="constrained")
    figure.suptitle(f"One AdamW step (shorter is better)\n{hardware(machine)}", fontsize=11)
    panels = np.atleast_1d(figure.subplots(len(results)))
    for panel, result in zip(panels, results, strict=True):
        seconds = [result.seconds[name] for name in COLUMNS]
        bars = panel.barh(COLUMNS, seconds, color=COLORS)
        panel.bar_label(bars, [duration(s) for s in seconds], padding=3, fontsize=9)
        ratios = f"{result.ratio:.2f} times the fastest peer, {result.default_ratio:.2f} by default"
        title = f"{result.workload.name}: {ratios}"
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.set(xticks=[], xlim=(0, 1.12 * max(seconds)), frame_on=False)
        panel.tick_params(length=0, labelsize=9)
        panel.invert_yaxis()
    return figure
