"""Check jaxdp on a GPU, and time it there and on the same machine's CPU, within eight minutes.

Two lanes, "gpu" and "cpu", run at once on separate cores. Each sends its jobs to a worker process,
so a job that raises, crashes or overruns costs only itself. Results are saved after every job.
"""

import argparse
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import gpu as page, report
from benchmarks.gpu.jobs import Job, plan
from benchmarks.peers import PeerError, Process

LONGEST_JOB = 60  # seconds


def worker(lane: str, rehearse: bool) -> Process:
    """The GPU's lane gets a quarter of the cores, for compiling and checking."""
    environment = {"JAX_ENABLE_X64": "1"}
    if lane == "cpu" or rehearse:
        environment["JAX_PLATFORMS"] = "cpu"
    if lane == "gpu" and rehearse:
        environment["JAXDP_SCHEDULE"] = "gpu"
    setup = f"import os; os.environ.update({environment})"
    cores = sorted(os.sched_getaffinity(0))
    if quarter := len(cores) // 4:
        setup += (
            f"; os.sched_setaffinity(0, {cores[:quarter] if lane == 'gpu' else cores[quarter:]})"
        )
    return Process(sys.executable, setup)


def run_lane(process: Process, jobs: list[Job], deadline: float, keep: Callable) -> None:
    """Run the jobs in order until `deadline`, and `keep` a row for each."""
    setup, flags = process.setup, ""
    for job in jobs:
        start = time.monotonic()
        if job.flags != flags:
            process.stop()
            flags, both = job.flags, f"{os.environ.get('XLA_FLAGS', '')} {job.flags}"
            process.setup = f"{setup}\nimport os; os.environ['XLA_FLAGS'] = {both.strip()!r}"
        try:
            if start >= deadline:
                raise PeerError("no time was left")
            row = process.call("run", job.measure, patience=min(deadline - start, LONGEST_JOB))
        except PeerError as error:
            row = {"failed": str(error)}
        keep({**row, "name": job.name, "took": time.monotonic() - start})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--rehearse", action="store_true", help="tiny sizes, with the CPU standing in for the GPU")
    add("--seconds", type=float, default=450, help="when to stop measuring (default: 450)")
    add("--only", action="append", metavar="PREFIX", help="such as check, or workload/maze")
    add("--out", type=Path, help="the folder for gpu.json and gpu.png")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    deadline, rehearse = time.monotonic() + arguments.seconds, arguments.rehearse
    partial_run, wanted = rehearse or arguments.only, tuple(arguments.only or [""])
    out = arguments.out or (report.RESULTS / "scratch" if partial_run else report.RESULTS)
    workers = {lane: worker(lane, rehearse) for lane in ("gpu", "cpu")}
    plans = {x: [job for job in plan(x, rehearse) if job.name.startswith(wanted)] for x in workers}
    if not plans["gpu"]:
        sys.exit("no job's name starts that way; try sweep, batch, workload, graphs or check")
    record: dict = {"rows": []}
    lock = threading.Lock()

    def lane(name: str) -> None:
        def keep(row: dict) -> None:
            with lock:
                record["rows"].append(row | {"lane": name})
                report.save(out / "gpu.json", record)
            outcome = "ok" if report.succeeded(row) else row.get("failed", "wrong answer")
            for peer in row.get("peers", []):
                if not report.succeeded(peer):
                    outcome += f"; left out {peer['peer']}: {peer.get('failed', 'wrong answer')}"
            print(f"{name}: {row['name']}, {row['took']:.0f} s: {outcome}", file=sys.stderr)

        run_lane(workers[name], plans[name], deadline, keep)

    try:
        with ThreadPoolExecutor(2) as pool:
            # Only the workers touch a device: this process would take most of its memory.
            gpu, cpu = pool.map(lambda w: w.call("run", report.machine), workers.values())
            if gpu["device"] == "cpu" and not rehearse:
                sys.exit("JAX finds no GPU here; install jaxdp[cuda], or pass --rehearse")
            record["machine"] = cpu | {"device": gpu["device"]}
            try:
                list(pool.map(lane, workers))
            finally:
                for jobs in plans.values():  # after Ctrl-C, the lanes find nothing more to do
                    jobs.clear()
    finally:
        for process in workers.values():
            process.stop()
    for name, text in report.render(page, record["rows"], out).items():
        print(f"\n### {name}\n\n{text}")
    if rehearse:
        print("\nA rehearsal: every figure above comes from the CPU.")
    sys.exit(not all(map(report.succeeded, record["rows"])))


if __name__ == "__main__":
    main()
