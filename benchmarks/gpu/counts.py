"""Count the kernel launches and host waits of each workload on an H100, without having one.

A full run saves them to benchmarks/results/h100.json, and fills in the table in docs/devices.md.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import jax

import jaxdp
from benchmarks import report
from benchmarks.gpu import h100
from benchmarks.gpu.throughput import Hashed
from benchmarks.suites.workloads import WORKLOADS
from jaxdp import problems

MODELS: dict[str, Callable[[], jaxdp.MDP]] = {
    **{
        name: lambda w=workload: w.make(quick=False).model() for name, workload in WORKLOADS.items()
    },
    "savings": partial(problems.savings, 1000, 100),
    "function-million": Hashed("function", 10**6, outcomes=8).model,
    "function-full-rows": Hashed("function", 10**4).model,
}


def count(mdp: jaxdp.MDP) -> dict:
    """The main loop of `value_iteration`, and that of `solve` with its loop of policy sweeps."""
    row: dict = {"entries": mdp.sweep_entries}
    for solver in jaxdp.value_iteration, jaxdp.solve:
        compiled = h100.compile_solver(partial(solver, mdp))
        row[solver.__name__] = {
            "loops": [loop._asdict() for loop in compiled.loops],
            "temporary_bytes": compiled.temporary_bytes,
            "compile_seconds": compiled.seconds,
        }
    return row


def table(rows: list[dict]) -> str:
    def cells(row: dict) -> list:
        [sweeping], (improving, *inner) = (row[x]["loops"] for x in ("value_iteration", "solve"))
        steps, pairs = sweeping["steps"], inner[-1]["steps"]
        return [
            row["name"],
            f"{sweeping['launches'] / steps:.0f}",
            steps // sweeping["waits"],
            f"{improving['launches']}, {improving['waits']}",
            f"{2 * pairs}, {inner[-1]['launches']}",
            report.size(row["solve"]["temporary_bytes"]),
            report.duration(row["solve"]["compile_seconds"]),
        ]

    header = ["model", "launches a sweep", "sweeps a wait"]
    header += ["`solve`: launches, waits an iteration", "policy sweeps, launches a further wait"]
    return report.table([*header, "temporary memory", "compiling"], map(cells, rows))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.counts", description=__doc__)
    parser.add_argument("--only", action="append", choices=MODELS, help="print just this model")
    only = parser.parse_args().only
    if not h100.is_available():
        sys.exit(h100.MISSING)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    rows = [{"name": name, **count(MODELS[name]())} for name in only or MODELS]
    print(text := table(rows))
    if not only:
        machine = report.machine()
        report.save(report.RESULTS / "h100.json", {"machine": machine, "rows": rows})
        text += "\n\n" + report.provenance([machine]).replace("Measured", "Compiled")
        report.fill_in(report.DOCS / "devices.md", {"h100": text})


if __name__ == "__main__":
    main()
