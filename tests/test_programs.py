"""Compiled programs: shared between sizes, bounded in memory, and kept on disk."""

import errno
import gc
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import jaxdp
from jaxdp import program_cache, programs
from jaxdp.transitions.reductions import fused_sum, norm
from tests import reference
from tests.test_batches import counting_compilations

X = np.float32([1, -3, 2])


def test_sizes_and_batch_sizes_share_programs_and_keep_their_answers():
    def check(members, states, actions):
        p, r = reference.random_tables(states, (members,), states, actions, branching=states)
        solution = jaxdp.value_iteration(jaxdp.DenseMDP(p, r, 0.9))
        error = abs(solution.values - reference.optimal_values(p, r, np.full(members, 0.9)))
        assert (error.max(-1) <= solution.error_bound).all()
        assert (solution.policy < actions).all()

    check(13, 9, 3)
    with counting_compilations() as events:
        check(14, 11, 3)
        check(16, 16, 4)
    assert not events


def test_algorithms_with_equal_fields_have_programs_of_their_own():
    mdp = jaxdp.problems.forest()
    assert jaxdp.solve(mdp).values[0] == pytest.approx(26.244)
    assert jaxdp.relative_value_iteration(mdp).gain == pytest.approx(3.24)


def test_old_programs_are_let_go_and_the_users_are_not(monkeypatch):
    class Factor(float):
        pass

    def scaled(factor, x):
        return float(factor) * x

    own, factor = jax.jit(lambda x: x + 1), Factor(7)
    own(X)
    assert programs.call(scaled, (factor,), X)[0] == 7
    held = weakref.ref(factor)
    del factor
    monkeypatch.setattr(
        programs, "_programs", type(programs._programs)([programs._programs.popitem()])
    )
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 2)
    for other in 1.0, 2.0:
        programs.call(scaled, (other,), X)
    gc.collect()
    assert held() is None
    with counting_compilations() as events:
        own(X)
    assert not events


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Calls `norm` as a new process would, and says whether that compiled."""
    monkeypatch.setenv("JAXDP_CACHE", str(tmp_path / "cache"))
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()

    def call(function=norm, x=X, expected=3):
        monkeypatch.setattr(programs, "_programs", type(programs._programs)())
        with counting_compilations() as events:
            assert programs.call(function, (), x) == expected
        return bool(events)

    yield call
    jax.config.update("jax_compilation_cache_dir", before)
    reset_cache()


def entries(tmp_path):
    return sorted((tmp_path / "cache").glob("*"))


def test_a_later_process_loads_a_program_unless_anything_differs(restart, monkeypatch, tmp_path):
    assert restart() and not restart()
    assert (tmp_path / "cache").stat().st_mode & 0o777 == 0o700
    assert restart(x=X[:2]) and restart(fused_sum.fun, expected=0)
    with jax.enable_x64(True):
        assert restart()
    with jax.default_matmul_precision("highest"):
        assert restart()
    for name in "code_digest", "_processor":
        monkeypatch.setattr(program_cache, name, lambda: "another")
        assert restart() and not restart()


def test_a_users_function_is_never_stored(restart, tmp_path):
    assert restart(lambda x: x[0], expected=1)
    assert not entries(tmp_path)


def test_a_function_model_is_found_by_what_it_computes(restart, monkeypatch):
    def value(pay):
        monkeypatch.setattr(programs, "_programs", type(programs._programs)())
        mdp = jaxdp.FunctionMDP(lambda s, a, p: (s, 1.0, pay), 2, 1, 0.5)
        return jaxdp.bellman_backup(mdp, [0, 0])[0]

    assert (value(1.0), value(2.0)) == (1, 2)
    with counting_compilations() as events:
        assert value(1.0) == 1
    assert not events


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-9] + bytes(9)])
def test_a_damaged_entry_is_replaced(restart, tmp_path, damage):
    restart()
    (entry,) = entries(tmp_path)
    entry.write_bytes(damage(entry.read_bytes()))
    assert restart() and not restart()


def test_what_others_can_write_is_not_read(restart, tmp_path):
    restart()
    entries(tmp_path)[0].chmod(0o666)
    assert restart()
    (tmp_path / "cache").chmod(0o777)
    assert restart() and restart()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_only_time(restart, tmp_path, monkeypatch, code):
    def fail(*_):
        raise OSError(code, "no")

    monkeypatch.setattr(Path, "chmod", fail)
    assert restart() and restart()
    assert not list((tmp_path / "cache").iterdir())


def test_the_folder_has_a_size_cap_and_keeps_other_files(restart, tmp_path, monkeypatch):
    restart()
    (tmp_path / "cache" / "notes.txt").write_text("mine")
    monkeypatch.setattr(program_cache, "MOST_BYTES", entries(tmp_path)[0].stat().st_size * 3 // 2)
    assert restart(x=X[:2]) and not restart(x=X[:2])
    assert len(entries(tmp_path)) == 2 and (tmp_path / "cache" / "notes.txt").exists()


def test_the_cache_gives_way_to_the_users_settings(monkeypatch, tmp_path):
    assert program_cache.folder() is None
    monkeypatch.delenv("JAXDP_CACHE")
    monkeypatch.setattr(program_cache.platformdirs, "user_cache_path", lambda _: tmp_path / "own")
    before = jax.config.jax_compilation_cache_dir
    try:
        for directory, expected in (None, tmp_path / "own"), (str(tmp_path), None):
            jax.config.update("jax_compilation_cache_dir", directory)
            assert program_cache.folder() == expected
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


@pytest.mark.slow
def test_many_processes_share_one_folder(python, tmp_path):
    script = "import jaxdp as j; print(j.policy_iteration(j.problems.forest()).values[0].round(3))"
    run = "-c", script
    environment = {"JAXDP_CACHE": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""}
    with (
        python(*run, **environment) as a,
        python(*run, **environment) as b,
        python(*run, **environment) as c,
    ):
        assert [x.communicate()[0].split()[-1] for x in (a, b, c)] == ["26.244"] * 3
    with python(*run, **environment, JAX_LOG_COMPILES="1") as later:
        assert "Compiling jit(alone)" not in (output := later.communicate()[0])
        assert output.split()[-1] == "26.244"
        assert "SIGILL" not in output
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.slow
def test_a_stored_program_serves_a_gradient(restart):
    mdp = jaxdp.DenseMDP(np.ones((1, 2, 1)), np.zeros((1, 2)), 0.9)
    for _ in range(2):
        programs.clear()
        jax.clear_caches()
        with jax.enable_x64(True):
            slope = jax.grad(lambda t: jaxdp.soft_value_iteration(mdp, t).values[0])(1.0)
        assert slope == pytest.approx(10 * np.log(2))  # the entropy of every step
