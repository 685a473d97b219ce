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

OVERRUN = 6  # a job is stopped once it has taken this many times its share of the time


def worker(lane: str, rehearse: bool) -> Process:
    """The GPU's lane gets a quarter of the cores, for compiling and checking."""
    environment = {"JAX_PLATFORMS": "cpu"} if lane == "cpu" or rehearse else {}
    if lane == "gpu" and rehearse:
        environment["JAXDP_SCHEDULE"] = "gpu"
    setup = f"import os; os.environ.update({environment})"
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if quarter := len(cores) // 4:
        setup += (
            f"; os.sched_setaffinity(0, {cores[:quarter] if lane == 'gpu' else cores[quarter:]})"
        )
    return Process(sys.executable, setup)


def run_lane(process: Process, jobs: list[Job], deadline: float, keep: Callable) -> None:
    """Run the jobs, sharing out the time until `deadline`, and `keep` a row for each."""
    for index, job in enumerate(jobs):
        start = time.monotonic()
        left = deadline - start
        share = left * job.seconds / sum(later.seconds for later in jobs[index:])
        try:
            if left <= 0:
                raise PeerError("no time was left")
            row = process.call("run", job.measure, share, patience=min(left, OVERRUN * share))
        except PeerError as error:
            row = {"failed": str(error)}
        keep({"name": job.name, "took": time.monotonic() - start, **row})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--rehearse", action="store_true", help="tiny sizes, with the CPU standing in for the GPU")
    add("--seconds", type=float, default=450, help="when to stop measuring (default: 450)")
    add("--only", action="append", metavar="PREFIX", help="such as check, or workload/maze")
    add("--out", type=Path, help="the folder for gpu.json and gpu.png")
    add("--peer-python", action="append", default=[], help="another interpreter that has peers")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    deadline, rehearse = time.monotonic() + arguments.seconds, arguments.rehearse
    partial_run = rehearse or arguments.only
    out = arguments.out or (report.RESULTS / "scratch" if partial_run else report.RESULTS)
    workers = {lane: worker(lane, rehearse) for lane in ("gpu", "cpu")}
    plans = {
        lane: [
            job
            for job in plan(lane, rehearse, tuple(arguments.peer_python))
            if job.name.startswith(tuple(arguments.only or [""]))
        ]
        for lane in workers
    }
    if not plans["gpu"]:
        sys.exit("no job's name starts that way; try check, curve, workload or baselines")
    record: dict = {"rows": []}
    lock = threading.Lock()

    def lane(name: str) -> None:
        def keep(row: dict) -> None:
            with lock:
                record["machine"]["versions"] |= row.pop("versions", {})
                record["rows"].append(row | {"lane": name})
                report.save(out / "gpu.json", record)
            outcome = "ok" if report.succeeded(row) else row.get("failed", "wrong answer")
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
