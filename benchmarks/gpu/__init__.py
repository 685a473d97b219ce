"""The tables and the plot of `python -m benchmarks.gpu`."""

from pathlib import Path

from benchmarks.race import against_peer
from benchmarks.report import duration, figure_file, ratio, size, table


def _of_kind(kind: str, rows: list[dict]) -> dict[str, dict[str, dict]]:
    """For the jobs named "kind/name": `{name: {lane: row}}`."""
    found: dict = {}
    for row in sorted(rows, key=lambda row: row["lane"] != "gpu"):
        first, _, name = row["name"].partition("/")
        if first == kind:
            found.setdefault(name, {})[row["lane"]] = row
    return found


def _compared(lanes: dict[str, dict]) -> list[str]:
    """The GPU against jaxdp on the CPU, and against the best baseline on either."""
    gpu, cpu = (lanes.get(lane, {}).get("seconds") or None for lane in ("gpu", "cpu"))
    peers = [
        peer | {"peer": f"{peer['peer']}, {lane.upper()}"}
        for lane, row in lanes.items()
        for peer in row["peers"]
    ]
    best = against_peer({"seconds": gpu, "peers": peers if gpu else []})
    return [duration(gpu), duration(cpu), ratio(gpu and cpu and cpu / gpu), *best]


COMPARED = ["GPU", "CPU", "CPU ÷ GPU", "best baseline", "its time", "÷ GPU"]


def _sweeps(rows: list[dict]) -> str:
    cells = []
    for name, lanes in _of_kind("sweep", rows).items():
        (model, dtype, states), gpu, share = name.split("/"), lanes.get("gpu", {}), "–"
        if gpu.get("bytes") and gpu["seconds"]:
            share = f"{gpu['bytes'] / gpu['seconds'] / gpu['bandwidth']:.0%}"
            share += f" of {size(gpu['bandwidth'])}/s"
        cells.append([model, f"{int(states):,}", dtype, *_compared(lanes), share])
    return table(["one sweep", "states", "type", *COMPARED, "the GPU's bandwidth"], cells)


def _solves(kind: str, heading: str, rows: list[dict]) -> str:
    cells = [
        [name, *_compared(lanes)]
        + [duration(lanes.get("gpu", {}).get(part)) for part in ("transfer", "from_arrays")]
        for name, lanes in _of_kind(kind, rows).items()
    ]
    return table([heading, *COMPARED, "transfer to the GPU", "GPU, from host arrays"], cells)


def _graphs(rows: list[dict]) -> str:
    times = {row["name"]: row.get("seconds") for row in rows if row["lane"] == "gpu"}
    names = dict.fromkeys(name.partition("/")[2] for name in _of_kind("graphs", rows))
    prefixes = "graphs/off/", "", "graphs/on/"
    cells = [[name, *(duration(times.get(x + name)) for x in prefixes)] for name in names]
    return table(["CUDA graphs", "off", "XLA's default", "loops too"], cells)


def tables(rows: list[dict]) -> dict[str, str]:
    parts = [
        _sweeps(rows),
        _solves("batch", "`value_iteration`, members", rows),
        _solves("workload", "`solve`", rows),
        _graphs(rows),
        f"Other checks passed on the GPU: {len(_of_kind('check', rows))}.",
        "![The CPU against the GPU](figures/gpu.png)",
    ]
    return {"gpu": "\n\n".join(parts)}


def plot(rows: list[dict], folder: Path) -> None:
    curves: dict[tuple[str, str], list[tuple[int, float]]] = {}
    for row in rows:
        series, _, count = row["name"].rpartition("/")
        if series == "batch" or (series.startswith("sweep/") and series.endswith("/float32")):
            curves.setdefault((series, row["lane"]), []).append((int(count), row["seconds"]))
    with figure_file(folder / "gpu.png", (11, 4.5)) as figure:
        sweeps, batches = figure.subplots(1, 2)
        sweeps.set(title="one sweep, float32", xlabel="states", ylabel="seconds")
        batches.set(title="value iteration on a batch", xlabel="members", ylabel="seconds")
        colours = sorted({series for series, _ in curves})
        for (series, lane), points in sorted(curves.items()):
            axes, style = batches if series == "batch" else sweeps, "o-" if lane == "gpu" else "s:"
            label = ", ".join([*series.split("/")[1:2], lane.upper()])
            colour = f"C{colours.index(series)}"
            axes.loglog(*zip(*points, strict=True), style, color=colour, label=label)
            axes.legend(fontsize="small")
