"""Cases for four devices, which tests/test_devices.py runs in a process that has them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxdp
from jaxdp import DenseMDP, FunctionMDP, SparseMDP
from jaxdp.runtime import schedules, tuning
from jaxdp.transitions import listing
from tests import reference, test_product, test_transitions
from tests.test_batches import assert_within_bound

DEVICES = jax.devices()
MESH = jax.make_mesh((4,), ("x",))
P, R = reference.random_tables(0, (8,), 12, 3)
OPTIMUM = reference.optimal_values(P, R, 0.9)
# Nine states leave the fourth device with padding alone.
ODD_P, ODD_R = reference.random_tables(1, (), 9, 3)
TERMINAL = np.arange(9) == 7
ODD_OPTIMUM = reference.optimal_values(*reference.effective(ODD_P, ODD_R, TERMINAL), 0.9)


def put(array, *spec, mesh=MESH):
    with jax.enable_x64(True):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))


def ragged():
    """One outcome a row in the table, and the others as overflow."""
    table = DenseMDP(ODD_P, ODD_R, 0.9).to_sparse()
    successors, probabilities = np.asarray(table.successors), table.probabilities
    s, a, k = np.indices((9, 3, 2)).reshape(3, -1)
    overflow = np.stack([s, a, successors[s, a, k + 1], probabilities[s, a, k + 1]], -1)
    first = successors[..., :1], probabilities[..., :1]
    return SparseMDP(*first, ODD_R, 0.9, terminal=TERMINAL, overflow=overflow)


def generated():
    def step(state, action, tables):
        return jnp.arange(9), tables[0][state, action], tables[1][state, action]

    return FunctionMDP(step, 9, 3, 0.9, (ODD_P, ODD_R), terminal=lambda state, _: state == 7)


@pytest.fixture
def placed(monkeypatch):
    """The schedules of the next solve."""
    seen, start = [], schedules.Schedule.__init__
    monkeypatch.setattr(
        schedules.Schedule, "__init__", lambda self, *at: (seen.append(self), start(self, *at))[1]
    )
    return seen


def largest_shards(schedule):
    return max(schedule.batch.leaves, key=lambda leaf: leaf.nbytes).addressable_shards


def addresses(shards):
    return {shard.device: shard.data.unsafe_buffer_pointer() for shard in shards}


@pytest.mark.parametrize(
    "build, solver",
    [
        (lambda: DenseMDP(ODD_P, ODD_R, 0.9, terminal=TERMINAL), jaxdp.solve),
        (ragged, jaxdp.value_iteration),
        (generated, jaxdp.modified_policy_iteration),
    ],
)
def test_uneven_states_in_each_form(build, solver, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_SWEEPS", 5)
    assert_within_bound(solver(build(), devices=DEVICES), ODD_OPTIMUM)


def test_a_new_storage_is_divided_over_its_states():
    slip, pay = test_transitions.SLIPS[0], test_transitions.PAY
    mdp = jaxdp.TableMDP(test_transitions.Ring(test_transitions.TARGETS, slip), pay, 0.9)
    exact = reference.optimal_values(test_transitions.ring_table(slip), pay, 0.9)
    assert_within_bound(jaxdp.solve(mdp, devices=DEVICES), exact)


def test_compressed_rows_are_divided_over_their_entries(monkeypatch, placed):
    monkeypatch.setattr(listing, "_SMALL_TABLE", 0)
    monkeypatch.setattr(listing, "_best_width", lambda lengths, rows: (2, -(-lengths.max() // 2)))
    assert_within_bound(jaxdp.solve(ragged(), devices=DEVICES), ODD_OPTIMUM)
    assert {shard.data.shape for shard in largest_shards(placed[0])} == {(14, 2)}


def test_float32_is_finished_in_float64_over_states():
    mdp = DenseMDP(np.float32(ODD_P), np.float32(ODD_R), 0.99999)
    exact = reference.optimal_values(
        *reference.effective(np.float32(ODD_P), np.float32(ODD_R)), 0.99999
    )
    assert_within_bound(jaxdp.solve(mdp, devices=DEVICES, tol=0.05), exact)


def test_uneven_members_agree_with_one_device(placed):
    mdp = DenseMDP(P[:7], R[:7], 0.9)
    spread = jaxdp.value_iteration(mdp, devices="cpu")
    assert [s.device for s in placed] == DEVICES
    assert [s.batch.size for s in placed] == [1, 2, 2, 2]
    assert_within_bound(spread, OPTIMUM[:7])
    alone = jaxdp.value_iteration(mdp)
    np.testing.assert_array_equal(spread.iterations, alone.iterations)
    np.testing.assert_allclose(spread.values, alone.values, rtol=1e-13)


@jax.enable_x64(True)
def test_sharded_members_are_solved_where_they_lie(placed):
    mdp = DenseMDP(put(P, "x"), R, 0.9)
    solution = jaxdp.value_iteration(mdp)
    assert_within_bound(solution, OPTIMUM)
    assert solution.values.sharding.is_equivalent_to(put(R[..., 0], "x").sharding, 2)
    used = [shard for schedule in placed for shard in largest_shards(schedule)]
    assert addresses(used) == addresses(mdp.transitions.addressable_shards)


@jax.enable_x64(True)
def test_sharded_states_are_solved_where_they_lie(placed):
    mesh = Mesh(np.array(DEVICES[::-1]), ("x",))
    mdp = DenseMDP(put(P[:2], None, "x", mesh=mesh), R[:2], 0.9)
    solution = jaxdp.q_value_iteration(mdp)
    assert_within_bound(solution, OPTIMUM[:2])
    for field in solution.values, solution.policy, solution.q:
        assert field.sharding == NamedSharding(mesh, PartitionSpec(None, "x"))
    assert solution.error_bound.sharding == NamedSharding(mesh, PartitionSpec())
    assert addresses(largest_shards(placed[0])) == addresses(mdp.transitions.addressable_shards)


@jax.enable_x64(True)
def test_inside_jit_members_never_communicate_and_states_exchange_only_vectors():
    def compiled(mdp):
        program = jax.jit(jaxdp.value_iteration).lower(mdp).compile()
        exchange = r"= (.*) (?:all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
        return program(mdp), re.findall(exchange, program.as_text())

    solution, exchanged = compiled(DenseMDP(put(P, "x"), put(R, "x"), 0.9))
    assert_within_bound(solution, OPTIMUM)
    assert not exchanged
    solution, exchanged = compiled(DenseMDP(put(P[0], "x"), put(R[0], "x"), 0.9))
    assert_within_bound(solution, OPTIMUM[0])
    assert exchanged
    assert not re.search(r"\[\d+,", "".join(exchanged))


def test_under_the_callers_mesh():
    with jax.enable_x64(True), jax.set_mesh(MESH):
        assert_within_bound(jaxdp.value_iteration(DenseMDP(put(P, "x"), R, 0.9)), OPTIMUM)
        solution = jaxdp.q_value_iteration(DenseMDP(put(P[0]), R[0], 0.9))
        assert_within_bound(solution, OPTIMUM[0])
        assert solution.values.sharding.mesh == MESH


def test_one_chosen_device():
    mdp = DenseMDP(P[0].astype("f4"), R[0].astype("f4"), 0.9)
    assert jaxdp.value_iteration(mdp, devices=DEVICES[2]).values.devices() == {DEVICES[2]}
    assert jaxdp.value_iteration(jax.device_put(mdp, DEVICES[2])).values.devices() == {DEVICES[2]}


def test_a_checkpoint_resumes_on_other_devices(tmp_path):
    mdp, path = DenseMDP(P[:7], R[:7], 0.9), tmp_path / "run.npz"
    part = jaxdp.value_iteration(mdp, checkpoint=path, time_limit=0, throw=False)
    assert not part.converged.any()
    assert_within_bound(jaxdp.value_iteration(mdp, checkpoint=path, devices=DEVICES), OPTIMUM[:7])


def test_a_storage_with_arrays_that_have_no_state_axis():
    case = test_product.Case()
    solution = jaxdp.async_value_iteration(case.table(), devices=DEVICES)
    assert_within_bound(solution, test_product.optimum(case.rows(), case.rewards))
