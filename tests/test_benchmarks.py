"""The benchmark harness: its independent answers, its page, and a rehearsal of the GPU command."""

import json
import os
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import __main__ as command, gpu, report
from benchmarks.cases import Case, garnet
from benchmarks.gpu.__main__ import run_lane
from benchmarks.gpu.jobs import Job
from benchmarks.peers import Process
from benchmarks.peers.solvers import solve_all
from benchmarks.race import Options, check, losses_table
from benchmarks.reference import corrected, reference
from benchmarks.timing import in_new_processes
from tests import benchmark_faults as faults

# State 0 pays 1 for ever. State 1 can stay for 0, or move there for -1.
CASE = Case(
    transitions=np.array([[[1.0, 0], [1, 0]], [[0, 1], [1, 0]]]),
    rewards=np.array([[1.0, 1], [0, -1]]),
    discount=0.9,
)
VALUES = np.array([10.0, 8])


def test_the_reference_ignores_a_wrong_guess():
    np.testing.assert_allclose(reference(CASE, np.array([-50, 70])), [VALUES], atol=1e-7)
    finite = replace(CASE, criterion="finite", horizon=3)
    np.testing.assert_allclose(reference(finite, VALUES), [[2.71, 0.71]])
    average = replace(CASE, criterion="average", discount=1.0)
    np.testing.assert_allclose(reference(average, VALUES), [[1]], atol=1e-7)


@pytest.mark.parametrize(
    ("error", "bound", "correct"), [(5e-7, 1e-6, True), (2e-6, 1e-5, False), (5e-7, 2e-7, False)]
)
def test_a_wrong_answer_or_a_false_bound_is_caught(error, bound, correct):
    solution = SimpleNamespace(values=VALUES + error, error_bound=bound)
    assert check(CASE, solution)[1]["correct"] == correct


@pytest.mark.parametrize("peer", ["NumPy by hand", "SciPy by hand"])
def test_the_alternatives_written_by_hand_are_right(peer):
    case = garnet(6, 3, 2, batch_shape=20)
    if peer == "SciPy by hand":
        case = replace(case, transitions=case.transitions[0])
    values = corrected(case, solve_all(case, peer, {"method": ""}))
    np.testing.assert_allclose(values, reference(case, np.zeros((20, 6))), rtol=0, atol=1.1e-6)


def test_only_a_right_and_faster_peer_wins():
    peers = [
        {"peer": "wrong", "seconds": 1, "correct": False},
        {"peer": "missing", "failed": "not installed"},
        {"peer": "right", "seconds": 2, "correct": True},
    ]
    rows = [{"name": f"case {time}", "seconds": time, "peers": peers} for time in (1.5, 4)]
    rows.append({"name": "whole", "parts": [{"label": "part", "seconds": 8, "peers": peers}]})
    assert losses_table(rows).splitlines()[2:] == [
        "| case 4 | 4.0 s | right | 2.0 s | 0.50× |",
        "| part | 8.0 s | right | 2.0 s | 0.25× |",
    ]


def test_a_workload_reports_the_median_and_range_of_its_variants():
    def part(own, by_hand, library):
        times = {"JAX by hand": by_hand, "library": library}
        peers = [{"peer": p, "package": p, "seconds": t, "correct": True} for p, t in times.items()]
        return {"seconds": own, "peers": peers}

    parts = [part(1, 2, 8), part(2, 20, 12), part(4, 12, 40), part(5, 4, 9) | {"script": True}]
    text = command.SUITES["workloads"].tables([{"name": "maze", "parts": parts}])["workloads"]
    assert text.splitlines()[2] == (
        "| maze | 2.0 s | JAX by hand or library | 12 s | 3.0× (2.0× to 6.0×) "
        "| 8.0× (6.0× to 10×), library | 0.80×: 5.0 s against 4.0 s, JAX by hand |"
    )


def test_new_processes_share_a_temporary_cache(monkeypatch):
    monkeypatch.setenv("JAXDP_CACHE", "the user's own")
    (first, _), (second, _) = in_new_processes(partial(os.getenv, "JAXDP_CACHE"), runs=2)
    assert first == second != "the user's own"
    assert not os.path.exists(first)


def test_every_marker_on_the_page_has_a_table():
    page = (report.DOCS / "benchmarks.md").read_text(encoding="utf-8")
    tables = [name for suite in [*command.SUITES.values(), gpu] for name in suite.tables([])]
    assert len(set(tables)) == len(tables)
    markers = {name for _, name, _ in report.MARKED_TABLE.findall(page)}
    assert markers <= {"losses", "machine", *tables}


def test_rows_have_distinct_names():
    names = [name for suite in command.SUITES.values() for name in suite.jobs(Options(quick=True))]
    assert len(set(names)) == len(names)


def test_a_run_fills_in_the_page(monkeypatch, tmp_path):
    monkeypatch.setattr(report, "RESULTS", tmp_path)
    monkeypatch.setattr(report, "DOCS", tmp_path)
    for row in "bellman_backup:dense", "bellman_backup:sparse":  # the second run keeps the first
        monkeypatch.setattr(sys, "argv", ["", "--quick", "--no-peers", "--only", row])
        command.main()

    monkeypatch.setattr(report, "RESULTS", tmp_path / "scratch")
    page = tmp_path / "benchmarks.md"
    page.write_text("before\n<!-- table: functions -->\nstale\n<!-- end of table -->\n## Method\n")
    command.update_docs()
    text = page.read_text(encoding="utf-8")
    assert "| `bellman_backup`, dense |" in text and "| `bellman_backup`, sparse |" in text
    assert "stale" not in text
    assert "## Other solvers" in text and "<!-- table: overheads -->" in text
    assert text.startswith("before") and text.endswith("## Method\n")


def test_a_job_that_raises_crashes_or_hangs_costs_only_itself():
    rows, process = [], Process(sys.executable)
    jobs = [Job(job.__name__, job) for job in (faults.raises, faults.crashes, faults.works)]
    try:
        run_lane(process, jobs, time.monotonic() + 120, rows.append)
        run_lane(
            process, [Job("hangs", faults.hangs), jobs[-1]], time.monotonic() + 0.2, rows.append
        )
    finally:
        process.stop()
    assert [row.get("failed", "").split(":")[0] for row in rows] == [
        "MemoryError",
        "its process died",
        "",
        "no answer in time",
        "no time was left",
    ]


@pytest.mark.slow
def test_the_gpu_command_rehearses_on_a_cpu(python, tmp_path):
    names = ["sweep/local/float64/1000", "batch/16", "graphs/off/batch/16", "check/bellman_backup"]
    only = [f"--only={name}" for name in names]
    with python("-m", "benchmarks.gpu", "--rehearse", "--out", tmp_path, *only) as process:
        output, _ = process.communicate()
    assert process.returncode == 0, output
    assert "left out" not in output
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert [row["name"] for row in rows if row["lane"] == "gpu"] == names
    assert [row["name"] for row in rows if row["lane"] == "cpu"] == names[:2]
    assert "JAX by hand VI" in json.dumps([row for row in rows if row["name"] == "batch/16"])
    assert (tmp_path / "gpu.png").exists()
