"""Run benchmark suites, save the results as JSON and print them as Markdown tables.

A suite is a module of this package, named in `SUITES`, with two functions:

    jobs(options) -> {name: function that measures, and returns a row: a dictionary fit for JSON}
    tables(rows) -> {table name: Markdown}, from the rows that succeeded, each with its "name"

and optionally `plot(rows, folder)`. A row with `"correct": False` fails the run.
"""

import argparse
import sys
import time
import traceback
from pathlib import Path

from benchmarks import report
from benchmarks.peers import Peers
from benchmarks.race import Options, losses_table
from benchmarks.report import render, succeeded, suite_module

SUITES = [
    "workloads",
    "limits",
    "scaling",
    "horizons",
    "undiscounted",
    "gradients",
    "sweeps",
    "experience",
    "survey",
    "functions",
    "growth",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Time jaxdp and its peers, and check every answer."
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)} (default: all)")
    add("--only", action="append", metavar="NAME", help="just this row; other saved rows are kept")
    add("--quick", action="store_true", help="small sizes; saves to results/scratch")
    add("--no-peers", action="store_true", help="jaxdp alone; saves to results/scratch")
    add("--all-settings", action="store_true", help="the peers' slower settings, and more sizes")
    add("--peer-python", action="append", default=[], help="another interpreter that has peers")
    add("--list", action="store_true", help="print the names of the rows, and stop")
    add(
        "--update-docs",
        action="store_true",
        help="only rewrite the docs' tables from saved results",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    return arguments


def run(suite: str, jobs: dict, options: Options, path: Path, command: str) -> dict:
    """Run some of a suite's jobs, saving after each. Saved rows of the other jobs are kept."""
    order = list(suite_module(suite).jobs(options))
    earlier = report.load(path) if len(jobs) < len(order) else None
    rows = {row["name"]: row for row in earlier["rows"]} if earlier else {}
    commands = list(dict.fromkeys([*(earlier["commands"] if earlier else []), command]))
    record = {"commands": commands, "machine": report.machine()}
    versions = record["machine"]["versions"]
    versions |= (earlier["machine"]["versions"] if earlier else {}) | versions
    for name, job in jobs.items():
        start = time.perf_counter()
        try:
            rows[name] = {"name": name, **job()}
        except Exception as error:
            traceback.print_exc()
            rows[name] = {"name": name, "failed": f"{type(error).__name__}: {error}"}
        rows[name]["took"] = time.perf_counter() - start
        print(f"{suite}: {name} took {rows[name]['took']:.0f} s", file=sys.stderr)
        versions |= options.peers.versions if options.peers else {}
        record["rows"] = [rows[name] for name in order if name in rows]
        report.save(path, record)
    return record


def update_docs() -> None:
    tables, rows = {}, []
    for suite in [*SUITES, "gpu"]:
        if record := report.load(report.RESULTS / f"{suite}.json"):
            tables |= render(suite, record, report.DOCS / "figures")
            rows += filter(succeeded, record["rows"])
            tables["losses"] = losses_table(rows)
    if missing := report.fill_in(report.DOCS / "benchmarks.md", tables):
        print(f"no results for {', '.join(missing)}; those parts of the page are unchanged")


def main() -> None:
    arguments = parse_arguments()
    if arguments.update_docs:
        return update_docs()
    peers = None if arguments.no_peers else Peers(arguments.peer_python)
    options = Options(arguments.quick, arguments.all_settings, peers)
    selected = {suite: suite_module(suite).jobs(options) for suite in arguments.suites or SUITES}
    if arguments.list:
        return print("\n".join(f"{suite}: {', '.join(jobs)}" for suite, jobs in selected.items()))
    if unknown := set(arguments.only or []).difference(*selected.values()):
        sys.exit(f"no row is called {', '.join(unknown)}; --list prints the names")

    scratch = arguments.quick or arguments.no_peers
    folder = report.RESULTS / "scratch" if scratch else report.RESULTS
    switches = [name for name in ("quick", "no_peers", "all_settings") if getattr(arguments, name)]
    failures = []
    try:
        for suite, jobs in selected.items():
            flags = [f"--{name.replace('_', '-')}" for name in switches]
            if arguments.only:
                jobs = {name: job for name, job in jobs.items() if name in arguments.only}
                flags += [f"--only {name}" for name in jobs]
            if not jobs:
                continue
            command = " ".join(["python -m benchmarks", suite, *flags])
            record = run(suite, jobs, options, folder / f"{suite}.json", command)
            rows = [row for row in record["rows"] if row["name"] in jobs]
            failures += [row for row in rows if not succeeded(row)]
            shown = record | {"rows": rows, "commands": [command]}
            for name, text in render(suite, shown, report.RESULTS / "scratch").items():
                print(f"\n### {name}\n\n{text}", flush=True)
    finally:
        if peers:
            peers.close()
    if failures:
        sys.exit("\n".join(f"{r['name']}: {r.get('failed', 'wrong answer')}" for r in failures))


if __name__ == "__main__":
    main()
