"""The GPU's schedule, run on the CPU, and the programs that a GPU would be given."""

import math
import re

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import DenseMDP, Status, programs
from jaxdp.runtime import schedules, tuning
from tests import reference
from tests.test_batches import assert_within_bound
from tests.test_long_runs import assert_bound_holds, assert_identical, ring

P, R = reference.random_tables(0, (10,), 8, 3)


@pytest.fixture(autouse=True)
def gpu_schedule(monkeypatch):
    monkeypatch.setenv("JAXDP_SCHEDULE", "gpu")


@pytest.fixture
def calls(monkeypatch):
    """The width, the sweeps and the bytes of each vectorised call."""
    seen, run = [], programs.call

    def spy(function, static, batch, *rest, **options):
        if function is schedules.together:
            sweeps = float(rest[1][0]) if rest[1] else None
            seen.append((math.prod(static[1]), sweeps, sum(leaf.nbytes for leaf in batch.leaves)))
        return run(function, static, batch, *rest, **options)

    monkeypatch.setattr(programs, "call", spy)
    return seen


def test_a_batch_larger_than_the_device_streams_through_it(monkeypatch, calls):
    monkeypatch.setattr(schedules, "free_memory", lambda device: 60_000)
    discount = np.linspace(0.5, 0.99, 9)[:, None]
    mdp = DenseMDP(P, R, discount)
    solution = jaxdp.solve(mdp)
    assert_within_bound(solution, reference.optimal_values(P, R, discount))
    assert len({width for width, *_ in calls}) == 1
    assert max(size for *_, size in calls) < 60_000 / 4
    expected = R + discount[..., None, None] * np.einsum("bsat,dbt->dbsa", P, solution.values)
    np.testing.assert_allclose(jaxdp.q_values(mdp, solution.values), expected)


def test_a_model_larger_than_the_device_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(schedules, "free_memory", lambda device: 1 << 20)
    mdp = DenseMDP(np.full((512, 2, 512), 1 / 512), np.zeros((512, 2)), 0.9)
    with pytest.raises(MemoryError, match=r"512 states needs at least 4 MiB .* has 1 MiB free"):
        jaxdp.solve(mdp)


@pytest.mark.slow
def test_one_slow_member_does_not_hold_up_the_rest(monkeypatch, calls, tmp_path):
    monkeypatch.setattr(tuning, "LAUNCH_ENTRIES", 64)
    discount = np.where(np.arange(64) == 37, 0.999, 0.5)
    solution = jaxdp.value_iteration(ring(discount))
    assert_bound_holds(solution, discount)
    assert solution.iterations[37] > 10_000
    assert sum(sweeps for width, sweeps, _ in calls if width == 64) <= 32
    assert {width for width, *_ in calls} == {64, 8}

    path = tmp_path / "run.npz"
    jaxdp.value_iteration(ring(discount), checkpoint=path, time_limit=0, throw=False)
    assert_identical(jaxdp.value_iteration(ring(discount), checkpoint=path), solution)


def test_several_sweeps_a_check_stop_at_the_same_sweep():
    options = {"theta": 0.01, "max_iterations": [3, 100], "throw": False}
    solution = jaxdp.value_iteration(ring([0.9, 0.9]), **options)
    # Sweep k changes one value by 0.9 ** (k - 1).
    assert solution.iterations.tolist() == [3, 45]
    assert solution.status.tolist() == [Status.MAX_ITERATIONS, Status.CONVERGED]
    np.testing.assert_allclose(solution.values.sum(-1), (1 - 0.9 ** np.array([3, 45])) / 0.1)


def test_float32_members_that_stall_are_solved_again_in_float64():
    discount = np.array([0.5, 0.9, 0.99])
    solution = jaxdp.value_iteration(ring(discount, dtype=np.float32), tol=1e-5)
    assert solution.values.dtype == np.float32
    assert_bound_holds(solution, discount)


def test_shared_dense_dynamics_are_neither_copied_nor_factorised(monkeypatch):
    monkeypatch.delenv("JAXDP_SCHEDULE")
    p, _ = reference.random_tables(1, (), 70, 2, branching=70)
    r = np.random.default_rng(2).random((5, 70, 2))
    mdp = DenseMDP(p, r, 0.95)
    assert_within_bound(jaxdp.policy_iteration(mdp), reference.optimal_values(p, r, 0.95))
    program = jax.jit(jaxdp.policy_iteration).lower(mdp).as_text()
    assert not re.search(r"tensor<5x70x(\d+x)?70x", program)
    assert "getrf" not in program


def test_the_schedules_name_is_checked(monkeypatch):
    monkeypatch.setenv("JAXDP_SCHEDULE", "cuda")
    with pytest.raises(ValueError, match="JAXDP_SCHEDULE"):
        jaxdp.solve(ring(0.9))


SOLVERS = {
    "solve": jaxdp.solve,
    "value_iteration": jaxdp.value_iteration,
    "policy_iteration": jaxdp.policy_iteration,
    "modified_policy_iteration": jaxdp.modified_policy_iteration,
    "q_value_iteration": jaxdp.q_value_iteration,
    "async_value_iteration": jaxdp.async_value_iteration,
    "relative_value_iteration": jaxdp.relative_value_iteration,
    "evaluate_policy": lambda mdp: jaxdp.evaluate_policy(mdp, np.full((8, 3), 1 / 3)),
    "soft_value_iteration": lambda mdp: jaxdp.soft_value_iteration(mdp, 0.1),
    "backward_induction": lambda mdp: jaxdp.backward_induction(mdp, 5),
    "undiscounted": lambda mdp: jaxdp.solve(mdp.replace(discount=1.0)),
}


def lowered_for_cuda(function, *arguments):
    return jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()


def assert_fit_for_a_gpu(program):
    assert "stablehlo.while" in program
    for line in program.splitlines():
        if re.search(r"stablehlo\.(dot|convolution)", line):
            assert "precision = [HIGHEST, HIGHEST]" in line, line
    assert not re.search(r"@\w*callback|stablehlo\.(send|recv|infeed|outfeed)|@lapack", program)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVERS)
def test_every_solver_lowers_for_cuda(name):
    with jax.enable_x64(True):
        assert_fit_for_a_gpu(lowered_for_cuda(SOLVERS[name], DenseMDP(P, R, 0.9)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: DenseMDP(P.astype("f4"), R.astype("f4"), 0.9).to_sparse(),
        lambda: jaxdp.FunctionMDP(lambda s, a, p: ((s + a) % 8, 1.0, p), 8, 3, 0.9, 1.0),
    ],
)
def test_a_slice_of_each_form_lowers_for_cuda(build, monkeypatch):
    class Lowered(Exception):
        pass

    def lower(self, function, members, rows, shared, x64):
        with jax.enable_x64(True):
            raise Lowered(
                lowered_for_cuda(lambda *at: self._run(function, members, *at), rows, shared)
            )

    monkeypatch.setattr(schedules.Schedule, "run", lower)
    with pytest.raises(Lowered) as caught:
        jaxdp.value_iteration(build())
    assert_fit_for_a_gpu(str(caught.value))
