"""Run the suites in `benchmarks.suites`, save their rows as JSON and print their tables."""

import argparse
import sys
import time
import traceback
from pathlib import Path

from benchmarks import gpu, report
from benchmarks.peers import Peers
from benchmarks.race import Options, losses_table
from benchmarks.suites import discover

SUITES = discover()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Time jaxdp and its peers, and check every answer."
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)} (default: all)")
    add("--only", action="append", metavar="NAME", help="just this row; other saved rows are kept")
    add("--quick", action="store_true", help="small sizes; saves to results/scratch")
    add("--no-peers", action="store_true", help="jaxdp alone; saves to results/scratch")
    add("--variants", type=int, choices=(1, 2, 3), help="of each workload (3; 1 with --no-peers)")
    add("--peer-python", action="append", default=[], help="another interpreter that has peers")
    add("--list", action="store_true", help="print the names of the rows, and stop")
    add("--update-docs", action="store_true", help="only fill in the docs from saved results")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    return arguments


def run(jobs: dict, names: list[str], options: Options, path: Path) -> list[dict]:
    """Run the named jobs, saving after each. Saved rows of the suite's other jobs are kept."""
    earlier = report.load(path) if len(names) < len(jobs) else None
    rows = {row["name"]: row for row in earlier["rows"]} if earlier else {}
    machine = report.machine()
    machine["versions"] = (earlier["machine"]["versions"] if earlier else {}) | machine["versions"]
    for name in names:
        start = time.perf_counter()
        try:
            rows[name] = {"name": name, **jobs[name]()}
        except Exception as error:
            traceback.print_exc()
            rows[name] = {"name": name, "failed": f"{type(error).__name__}: {error}"}
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
        machine["versions"] |= options.peers.versions if options.peers else {}
        report.save(path, {"machine": machine, "rows": [rows[n] for n in jobs if n in rows]})
    return [rows[name] for name in names]


def update_docs() -> None:
    page, machines, rows = report.DOCS / "benchmarks.md", [], []
    for name, suite in (SUITES | {"gpu": gpu}).items():
        if record := report.load(report.RESULTS / f"{name}.json"):
            tables = report.render(suite, record["rows"], report.DOCS / "figures")
            report.fill_in(page, tables, suite.__doc__)
            machines.append(record["machine"])
            rows += filter(report.succeeded, record["rows"]) if suite is not gpu else []
    if not machines:
        sys.exit("there are no saved results; run `python -m benchmarks` first")
    report.fill_in(page, {"losses": losses_table(rows), "machine": report.provenance(machines)})


def main() -> None:
    arguments = parse_arguments()
    if arguments.update_docs:
        return update_docs()
    peers = None if arguments.no_peers else Peers(arguments.peer_python)
    options = Options(arguments.quick, peers, arguments.variants or (3 if peers else 1))
    selected = {suite: SUITES[suite].jobs(options) for suite in arguments.suites or SUITES}
    if arguments.list:
        return print("\n".join(f"{suite}: {', '.join(jobs)}" for suite, jobs in selected.items()))
    if unknown := set(arguments.only or []).difference(*selected.values()):
        sys.exit(f"no row is called {', '.join(unknown)}; --list prints the names")

    scratch, failures = report.RESULTS / "scratch", []
    folder = scratch if arguments.quick or arguments.no_peers else report.RESULTS
    try:
        for suite, jobs in selected.items():
            if names := [name for name in jobs if name in (arguments.only or jobs)]:
                rows = run(jobs, names, options, folder / f"{suite}.json")
                failures += [row for row in rows if not report.succeeded(row)]
                for name, text in report.render(SUITES[suite], rows, scratch).items():
                    print(f"\n### {name}\n\n{text}", flush=True)
    finally:
        if peers:
            peers.close()
    if failures:
        sys.exit("\n".join(f"{r['name']}: {r.get('failed', 'wrong answer')}" for r in failures))


if __name__ == "__main__":
    main()
