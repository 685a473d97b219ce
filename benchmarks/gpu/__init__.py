"""The tables and the plot of `python -m benchmarks.gpu`."""

from pathlib import Path

import numpy as np

from benchmarks.race import against_peer
from benchmarks.report import duration, figure_file, ratio, size, table

COLOURS = {"gpu": "tab:green", "cpu": "tab:blue"}


def _of_kind(kind: str, rows: list[dict]) -> dict[tuple[str, ...], dict[str, dict]]:
    """For jobs named "kind/name/dtype": `{(name, dtype): {lane: row}}`."""
    found: dict = {}
    for row in sorted(rows, key=lambda row: row["lane"] != "gpu"):
        first, *key = row["name"].split("/")
        if first == kind:
            found.setdefault(tuple(key), {})[row["lane"]] = row
    return found


def _baseline(point: dict) -> dict | None:
    return point["baseline"] if point.get("baseline", {}).get("correct") else None


def _curves(rows: list[dict]) -> str:
    cells = []
    for (_, dtype), lanes in _of_kind("curve", rows).items():
        for lane, row in lanes.items():
            point = row["points"][-1]
            other = _baseline(point)
            largest = f"{point['size']:,} {row['varied']}"
            cells.append([row["label"], dtype, lane.upper(), largest, duration(point["seconds"])])
            speed = point["bytes"] / point["seconds"]
            peak = max(speed, row["bandwidth"])  # the sweep is itself a measurement of it
            cells[-1].append(f"{speed / peak:.0%} of {size(peak)}/s" if speed else "–")
            cells[-1].append(f"{other['name']}, {duration(other['seconds'])}" if other else "–")
    return table(["model", "type", "on", "largest", "its sweep", "bandwidth", "baseline"], cells)


def _workloads(rows: list[dict]) -> str:
    cells, baselines = [], _of_kind("baselines", rows)
    for key, lanes in _of_kind("workload", rows).items():
        gpu, cpu = (lanes.get(lane, {}).get("solve") for lane in COLOURS)
        peers = [
            peer | {"peer": f"{peer['peer']}, on the {lane.upper()}"}
            for lane, row in baselines.get(key, {}).items()
            for peer in row["peers"]
        ]
        cells.append([*key, duration(gpu), duration(cpu), ratio(gpu and cpu and cpu / gpu)])
        cells[-1] += against_peer({"solve": gpu, "peers": peers if gpu else []}, "solve")
        cells[-1].append(duration(lanes.get("gpu", {}).get("from_arrays")))
    header = ["workload", "type", "GPU", "CPU", "CPU ÷ GPU", "best baseline", "its time", "÷ GPU"]
    return table([*header, "GPU, from host arrays"], cells)


def tables(rows: list[dict]) -> dict[str, str]:
    checks = f"Checks passed in the GPU's lane: {len(_of_kind('check', rows))}."
    picture = "![The CPU against the GPU](figures/gpu.png)"
    return {"gpu": "\n\n".join([checks, _workloads(rows), _curves(rows), picture])}


def plot(rows: list[dict], folder: Path) -> None:
    curves, workloads = _of_kind("curve", rows), _of_kind("workload", rows)
    with figure_file(folder / "gpu.png", (14, 8)) as figure:
        *others, last = figure.subplots(2, 3).flat
        panels = dict(zip(dict.fromkeys(name for name, _ in curves), others, strict=False))
        for (name, dtype), lanes in curves.items():
            for lane, row in lanes.items():
                panels[name].set(title=row["label"], xlabel=row["varied"], ylabel="seconds a sweep")
                style = "o-" if dtype == "float64" else "s--"
                label = f"{lane.upper()}, {dtype}"
                points = np.array([[p["size"], p["seconds"]] for p in row["points"]])
                panels[name].loglog(*points.T, style, color=COLOURS[lane], label=label)
                panels[name].legend(fontsize="small")
        for position, lanes in enumerate(workloads.values()):
            for lane, row in lanes.items():
                last.semilogx(row["solve"], position, "o", color=COLOURS[lane])
        last.set_yticks(range(len(workloads)), [", ".join(key) for key in workloads], size="small")
        last.set(title="workloads (green: GPU, blue: CPU)", xlabel="seconds a solve")
        last.invert_yaxis()
        last.grid(True, alpha=0.3)
