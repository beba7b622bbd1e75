"""What the reports for the CPU and the GPU share."""

from importlib import metadata


def table(header: list[str], rows: list[list[str]]) -> str:
    """Lay out Markdown that also lines up in a terminal: names to the left, figures right."""
    first, *rest = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in rest)]
    return "\n".join(
        "| " + " | ".join([name.ljust(first), *map(str.rjust, figures, rest)]) + " |"
        for name, *figures in (header, rule, *rows)
    )


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "us") if seconds < 1e-3 else (seconds * 1e3, "ms")
    decimals = 2 if value < 10 else 1 if value < 100 else 0
    return f"{value:,.{decimals}f} {unit}"


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "from source"
