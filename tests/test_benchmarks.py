"""The benchmark harness: its independent answers, its page, and a rehearsal of the GPU command."""

import json
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import report
from benchmarks.cases import Case
from benchmarks.gpu.__main__ import run_lane
from benchmarks.gpu.jobs import Job
from benchmarks.peers import Process
from benchmarks.race import Options, check, losses_table
from benchmarks.reference import reference
from tests import benchmark_faults as faults

# State 0 pays 1 for ever. State 1 can stay for 0, or move there for -1.
CASE = Case(
    transitions=np.array([[[1.0, 0], [1, 0]], [[0, 1], [1, 0]]]),
    rewards=np.array([[1.0, 1], [0, -1]]),
    discount=0.9,
)
VALUES = np.array([10.0, 8])


def test_the_reference_ignores_a_wrong_guess():
    np.testing.assert_allclose(reference(CASE, np.array([-50, 70])), [VALUES], atol=1e-8)
    finite = replace(CASE, criterion="finite", horizon=3)
    np.testing.assert_allclose(reference(finite, VALUES), [[2.71, 0.71]])
    average = replace(CASE, criterion="average", discount=1.0)
    np.testing.assert_allclose(reference(average, VALUES), [[1]], atol=1e-8)


@pytest.mark.parametrize(
    ("error", "bound", "correct"), [(5e-7, 1e-6, True), (2e-6, 1e-5, False), (5e-7, 1e-7, False)]
)
def test_a_wrong_answer_or_a_false_bound_is_caught(error, bound, correct):
    solution = SimpleNamespace(values=VALUES + error, error_bound=bound)
    assert check(CASE, solution)[1]["correct"] == correct


def test_only_a_right_and_faster_peer_wins():
    peers = [
        {"peer": "wrong", "solve": 1, "correct": False},
        {"peer": "missing", "failed": "not installed"},
        {"peer": "right", "solve": 2, "correct": True},
    ]
    rows = [{"name": f"case {time}", "solve": time, "peers": peers} for time in (1.5, 4)]
    assert losses_table(rows).splitlines()[2:] == [
        "| case 4 | warm solve | 4.0 s | right | 2.0 s | 0.50× |"
    ]


def test_the_page_has_a_place_for_every_table():
    page = (report.DOCS / "benchmarks.md").read_text(encoding="utf-8")
    tables = {"losses"}
    for suite in [*command.SUITES, "gpu"]:
        tables |= {f"{suite}-machine", *report.suite_module(suite).tables([])}
    assert {name for _, name, _ in report.MARKED_TABLE.findall(page)} == tables


def test_rows_have_distinct_names():
    suites = map(report.suite_module, command.SUITES)
    names = [name for suite in suites for name in suite.jobs(Options(quick=True))]
    assert len(set(names)) == len(names)


def test_a_run_fills_in_the_page(monkeypatch, tmp_path):
    monkeypatch.setattr(report, "RESULTS", tmp_path)
    monkeypatch.setattr(report, "DOCS", tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--quick", "--no-peers", "--only", "q_values:dense"])
    command.main()

    monkeypatch.setattr(report, "RESULTS", tmp_path / "scratch")
    page = tmp_path / "benchmarks.md"
    page.write_text("before\n<!-- table: functions -->\nold\n<!-- end of table -->\nafter")
    command.update_docs()
    text = page.read_text(encoding="utf-8")
    assert "| `q_values` | dense, 16 states" in text
    assert "old" not in text
    assert text.startswith("before") and text.endswith("after")


def test_a_job_that_raises_crashes_or_hangs_costs_only_itself():
    rows, process = [], Process(sys.executable)
    jobs = [Job(job.__name__, 1, job) for job in (faults.raises, faults.crashes, faults.works)]
    try:
        run_lane(process, jobs, time.monotonic() + 120, rows.append)
        run_lane(
            process, [Job("hangs", 1, faults.hangs), jobs[-1]], time.monotonic() + 0.2, rows.append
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
    names = ["check/bellman_backup", "curve/local/float32"]
    names += ["workload/batch-tiny/float64", "baselines/batch-tiny/float64"]
    only = [f"--only={name}" for name in names]
    with python("-m", "benchmarks.gpu", "--rehearse", "--out", tmp_path, *only) as process:
        output, _ = process.communicate()
    assert process.returncode == 0, output
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert [row["name"] for row in rows if row["lane"] == "gpu"] == names
    assert [row["name"] for row in rows if row["lane"] == "cpu"] == names[1:]
    assert "plain JAX VI" in json.dumps([row for row in rows if row["name"] == names[-1]])
    assert "SciPy" in output
    assert (tmp_path / "gpu.png").exists()
