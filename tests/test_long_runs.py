"""Slices, time limits, progress, checkpoints and Ctrl-C."""

import os
import shutil
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import SparseMDP, Status, programs
from jaxdp.runtime import tuning, watch
from jaxdp.runtime.checkpoint import fingerprint
from tests.test_batches import counting_compilations
from tests.test_storage import FIXTURES

STATES = 8
BATCH = np.linspace(0.9, 0.99, 24)
NEVER = 1 - 1e-9  # takes billions of sweeps


def ring(discount, pay=1.0, dtype=np.float64):
    """A cycle that pays in one state. It never mixes, so the error falls by γ a sweep."""
    successors = (np.arange(STATES) + 1).reshape(-1, 1, 1) % STATES
    rewards = np.where(np.arange(STATES) == 0, pay, 0)[:, None].astype(dtype)
    return SparseMDP(successors, np.ones(successors.shape, dtype), rewards, discount)


def assert_bound_holds(solution, discount):
    discount = np.asarray(discount, np.longdouble)[..., None]
    exact = discount ** (-np.arange(STATES) % STATES) / (1 - discount**STATES)
    error = abs(np.asarray(solution.values) - exact).max(-1)
    assert (error <= np.asarray(solution.error_bound)).all()


def assert_identical(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(tuning, "MOST_SWEEPS", 50)


@pytest.mark.slow
@pytest.mark.parametrize("discount", [0.99, BATCH])
def test_the_length_of_slices_changes_nothing(discount, monkeypatch):
    whole = jaxdp.value_iteration(ring(discount))
    assert_bound_holds(whole, discount)
    monkeypatch.setattr(tuning, "MOST_SWEEPS", 50)
    assert_identical(jaxdp.value_iteration(ring(discount)), whole)
    monkeypatch.setattr(tuning, "MOST_SWEEPS", 7)
    with counting_compilations() as events:
        assert_identical(jaxdp.value_iteration(ring(discount)), whole)
    assert not events


def test_a_time_limit_gives_the_result_so_far():
    with pytest.warns(RuntimeWarning, match="raise time_limit"):
        solution = jaxdp.value_iteration(ring(NEVER), time_limit=0.05)
    assert solution.status == Status.TIME_LIMIT
    assert solution.iterations > 0
    assert np.isfinite(solution.error_bound)
    assert_bound_holds(solution, NEVER)


def test_slow_members_do_not_use_up_the_time_of_the_others(short_slices):
    discount = np.where(np.arange(24) < 12, NEVER, 0.5)
    jaxdp.value_iteration(ring(BATCH), time_limit=600)  # so that compiling takes none of it
    solution = jaxdp.value_iteration(ring(discount), time_limit=1, throw=False)
    assert (solution.status == np.where(discount == NEVER, Status.TIME_LIMIT, 0)).all()
    assert_bound_holds(solution, discount)


def test_members_that_never_started_claim_nothing():
    solution = jaxdp.value_iteration(ring(BATCH), time_limit=0, throw=False)
    assert (solution.status == Status.TIME_LIMIT).all()
    assert not solution.converged.any()
    assert (np.isinf(solution.error_bound) == (solution.iterations == 0)).all()
    assert_bound_holds(solution, BATCH)


@pytest.mark.parametrize("discount", [0.99, BATCH])
def test_a_run_resumes_where_it_stopped(discount, tmp_path):
    path, mdp = tmp_path / "run.npz", ring(discount)
    spent = [
        jaxdp.value_iteration(mdp, time_limit=0, checkpoint=path, throw=False).iterations.sum()
        for _ in range(3)
    ]
    assert spent[0] <= spent[1] < spent[2]
    whole = jaxdp.value_iteration(mdp)
    assert_identical(jaxdp.value_iteration(mdp, checkpoint=path), whole)
    assert_identical(jaxdp.value_iteration(mdp, checkpoint=path, time_limit=0), whole)


@pytest.mark.slow
def test_the_float64_retry_of_a_float32_solve_resumes_too(tmp_path):
    mdp, path = ring(0.9, dtype=np.float32), tmp_path / "run.npz"
    whole = jaxdp.value_iteration(mdp, tol=1e-6)
    for _ in range(1000):
        part = jaxdp.value_iteration(mdp, tol=1e-6, time_limit=0, checkpoint=path, throw=False)
        assert part.status == Status.TIME_LIMIT
        assert_bound_holds(part, 0.9)
        if "paused_widened" in np.load(path):
            break
    assert part.error_bound < 1e-3  # not that of the retry's first sweep
    assert_identical(jaxdp.value_iteration(mdp, tol=1e-6, checkpoint=path), whole)


@pytest.mark.parametrize(
    "other",
    [
        lambda **at: jaxdp.value_iteration(ring(0.9, pay=2), **at),
        lambda **at: jaxdp.value_iteration(ring(0.91), **at),
        lambda **at: jaxdp.value_iteration(ring(0.9), tol=1e-3, **at),
        lambda **at: jaxdp.value_iteration(ring([0.9]), **at),
        lambda **at: jaxdp.policy_iteration(ring(0.9), **at),
    ],
)
def test_another_jobs_checkpoint_is_refused_and_kept(other, tmp_path):
    path = tmp_path / "run.npz"
    jaxdp.value_iteration(ring(0.9), checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="another model, solver or settings"):
        other(checkpoint=path)
    assert path.read_bytes() == before


def test_a_foreign_file_is_refused_and_kept(tmp_path):
    (path := tmp_path / "thesis.txt").write_text("Chapter 1")
    with pytest.raises(ValueError, match="not a jaxdp file"):
        jaxdp.value_iteration(ring(0.9), checkpoint=path)
    assert path.read_text() == "Chapter 1"
    with pytest.raises(FileNotFoundError, match="no directory"):
        jaxdp.value_iteration(ring(NEVER), checkpoint=tmp_path / "missing" / "run.npz")


def test_functions_are_told_apart_by_what_they_close_over():
    def model(pay):
        table = np.arange(4.0) * pay
        return jaxdp.FunctionMDP(lambda s, a, _: (s, 1.0, jnp.asarray(table)[s]), 4, 1, 0.9)

    assert fingerprint(model(1)) == fingerprint(model(1)) != fingerprint(model(1 + 1e-12))


# Slices are slowed down, so that the run outlasts the test's patience on any machine.
KILLED = """
import sys, time, jaxdp
from jaxdp.runtime import driver, tuning
from tests.test_long_runs import BATCH, ring
tuning.MOST_SWEEPS, quick = 20, driver.Driver._slice
driver.Driver._slice = lambda *at: time.sleep(0.1) or quick(*at)
jaxdp.value_iteration(ring(BATCH), checkpoint=sys.argv[1])
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(python, tmp_path):
    path = tmp_path / "run.npz"

    def has_paused_members():
        if not path.exists():
            return False
        with np.load(path) as saved:
            return any(name.startswith("paused") for name in saved)

    with python("-c", KILLED, path) as process:
        while not has_paused_members():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        process.kill()
        assert process.wait() != 0
    resumed = jaxdp.value_iteration(ring(BATCH), checkpoint=path)
    assert_identical(resumed, jaxdp.value_iteration(ring(BATCH)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("discount", [NEVER, np.full(24, NEVER)])
def test_ctrl_c_ends_the_run_and_saves_it(discount, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "SLICE_SECONDS", 0.05)
    path, options = tmp_path / "run.npz", {"max_iterations": 2**31 - 1}
    mdp = ring(discount)
    jaxdp.value_iteration(mdp, time_limit=0, checkpoint=path, throw=False, **options)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.7, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            jaxdp.value_iteration(mdp, checkpoint=path, **options)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    with np.load(path) as saved:
        assert saved["iterations"].max() > 1


def test_the_bar_shows_the_bound_or_the_members_done(capsys, short_slices):
    jaxdp.value_iteration(ring(0.99), progress=True)
    assert "error ≤" in capsys.readouterr().err
    jaxdp.value_iteration(ring(BATCH), progress=True)
    assert "24/24" in capsys.readouterr().err


@pytest.mark.parametrize(
    "long, terminal, asked, shown",
    [
        (True, True, None, True),
        (True, True, False, False),
        (True, False, None, False),
        (False, True, None, False),
    ],
)
def test_the_bar_appears_by_itself_when_long_and_interactive(
    long, terminal, asked, shown, capsys, monkeypatch, short_slices
):
    monkeypatch.setattr(watch, "_LONG_SECONDS", -1 if long else np.inf)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    jaxdp.value_iteration(ring(0.99), progress=asked)
    assert bool(capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    "option", [{"time_limit": -1}, {"time_limit": "1h"}, {"progress": "yes"}, {"checkpoint": True}]
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        jaxdp.value_iteration(ring(0.9), **option)


def test_host_options_are_refused_under_jit():
    with pytest.raises(ValueError, match="time_limit does not work under jit"):
        jax.jit(lambda mdp: jaxdp.value_iteration(mdp, time_limit=1))(ring(0.9))


def test_large_members_are_solved_where_they_lie(monkeypatch):
    rows = np.random.default_rng(0).random((3, 384, 2, 384))
    mdp = jaxdp.DenseMDP(rows / rows.sum(-1, keepdims=True), np.ones((384, 2)), 0.5)
    tables, run = [], programs.call

    def spy(function, static, batch, *rest):
        tables.append(batch.mdp.transitions)
        return run(function, static, batch, *rest)

    monkeypatch.setattr(programs, "call", spy)
    np.testing.assert_allclose(jaxdp.value_iteration(mdp, devices=jax.devices("cpu")[0]).values, 2)
    assert [np.shares_memory(table, mdp.transitions) for table in tables] == [True] * 3


def stored_runs():
    """Their probabilities are exact in binary, so every machine builds the same bits."""
    states = np.arange(40)
    ahead = np.stack([(states + 1) % 40, (states + 3) % 40], -1)[:, None]
    successors, rewards = np.concatenate([ahead, ahead[::-1]], 1), states[:, None] % [5, 7] / 4
    halves = np.full(successors.shape, 0.5)
    sparse = SparseMDP(successors, halves, rewards, 0.9375)
    halves[0, 0] = 0.25
    longer = [[0, 0, 7, 0.25], [0, 0, 9, 0.25]]
    return {
        "batch": sparse.to_dense().replace(discount=[0.5, 0.9375]),
        "uneven": SparseMDP(successors, halves, rewards, 0.9375, overflow=longer),
    }


@pytest.mark.parametrize("name", ["batch", "uneven"])
def test_a_checkpoint_of_format_1_resumes(name, tmp_path):
    path = shutil.copy(FIXTURES / f"checkpoint_{name}_v1.npz", tmp_path)
    mdp = stored_runs()[name]
    resumed = jaxdp.solve(mdp, checkpoint=path)
    np.testing.assert_allclose(resumed.values, jaxdp.value_iteration(mdp).values, atol=2e-6)
