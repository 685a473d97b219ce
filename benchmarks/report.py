"""Saved results, and the Markdown tables made from them."""

import contextlib
import datetime
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
MARKED_TABLE = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end of table -->)", re.DOTALL)


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def machine() -> dict:
    """The date, hardware and versions to keep beside a measurement."""
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    packages = ["jaxdp", "jax", "jaxlib", "numpy", "scipy"]
    installed = {found.name: found.version for found in importlib.metadata.distributions()}
    return {
        "date": datetime.date.today().isoformat(),
        "processor": name.group(1) if name else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": host_memory(),
        "device": jax.devices()[0].device_kind,
        "system": platform.system(),
        "versions": {"Python": platform.python_version()}
        | {package: installed[package] for package in packages if package in installed},
    }


def succeeded(row: dict) -> bool:
    return "failed" not in row and row.get("correct", True)


def load(path: Path) -> dict | None:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def save(path: Path, record: dict) -> None:
    """Replace the file in one step, so that an interrupted run keeps what it had."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(
        json.dumps(record, indent=1, default=lambda x: x.tolist()) + "\n", encoding="utf-8"
    )
    partial.replace(path)


def provenance(machines: list[dict]) -> str:
    """One sentence for each distinct machine: when, where and with what it measured."""
    hosts: dict[str, dict] = {}
    for host in machines:
        device = "" if host["device"] == "cpu" else f", {host['device']}"
        name = f"{host['cores']} cores of {host['processor']}, {size(host['memory'])}{device}"
        hosts.setdefault(f"{host['date']}, on {name}, {host['system']}", {}).update(
            host["versions"]
        )
    return "\n\n".join(
        f"Measured on {host}, with {', '.join(map(' '.join, versions.items()))}."
        for host, versions in hosts.items()
    )


def table(header: Sequence[str], rows: Iterable[Sequence]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def figures(number: float, digits: int = 2) -> str:
    """A number to at least `digits` significant figures, without an exponent."""
    if number == 0 or not math.isfinite(number):
        return f"{number:g}"
    return f"{number:,.{max(0, digits - 1 - math.floor(math.log10(abs(number))))}f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    return f"{figures(seconds)} s" if seconds >= 0.9995 else f"{figures(1000 * seconds)} ms"


def ratio(factor: float | None) -> str:
    return "–" if factor is None else f"{figures(factor)}×"


def size(num_bytes: float) -> str:
    return (
        f"{figures(num_bytes / 1e9)} GB" if num_bytes >= 1e9 else f"{figures(num_bytes / 1e6)} MB"
    )


@contextlib.contextmanager
def figure_file(path: Path, inches: tuple[float, float]) -> Iterator[Any]:
    """A matplotlib figure, saved at the end."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=inches, layout="constrained")
    yield figure
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def render(suite: ModuleType, rows: list[dict], figures: Path) -> dict[str, str]:
    """Draw a suite's plots, if matplotlib is installed, and return its tables."""
    good = [row for row in rows if succeeded(row)]
    if good and hasattr(suite, "plot") and importlib.util.find_spec("matplotlib"):
        suite.plot(good, figures)
    tables = suite.tables(good)
    if failed := ", ".join(row["name"] for row in rows if not succeeded(row)):
        tables[next(iter(tables))] += f"\n\nFailed, and left out: {failed}."
    return tables


def fill_in(page: Path, tables: dict[str, str], introduction: str = "") -> None:
    """Put each table between its markers. Tables without any get a section, above the method."""
    text = page.read_text(encoding="utf-8")
    if new := [name for name in tables if f"<!-- table: {name} -->" not in text]:
        markers = "".join(f"<!-- table: {name} -->\n<!-- end of table -->\n\n" for name in new)
        before, heading, after = text.partition("## Method\n")
        text = f"{before}## {introduction.strip()}\n\n{markers}{heading}{after}"

    def fill(match: re.Match) -> str:
        start, name, end = match.groups()
        return f"{start}\n{tables[name]}\n\n{end}" if name in tables else match.group()

    page.write_text(MARKED_TABLE.sub(fill, text), encoding="utf-8")
