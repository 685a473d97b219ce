"""Building dense and sparse models: what is accepted, what it means, and what is refused."""

import copy
import os
import pickle
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from jaxdp import DenseMDP, SparseMDP, StateGrid, stack

S, A, K = 5, 2, 3
RNG = np.random.default_rng(0)
SUCCESSORS = RNG.integers(S, size=(S, A, K))
PROBABILITIES = RNG.dirichlet(np.ones(K), (S, A))
TRANSITIONS = np.einsum("sak,sakt->sat", PROBABILITIES, np.eye(S)[SUCCESSORS])
REWARDS = RNG.normal(size=(S, A))
VALUES = RNG.normal(size=S)
Q = REWARDS + 0.9 * TRANSITIONS @ VALUES
LAST = np.arange(S) == S - 1


def dense(**changes):
    return DenseMDP(**{"transitions": TRANSITIONS, "rewards": REWARDS, "discount": 0.9, **changes})


def sparse(**changes):
    table = {"successors": SUCCESSORS, "probabilities": PROBABILITIES}
    return SparseMDP(**{**table, "rewards": REWARDS, "discount": 0.9, **changes})


def ragged(**changes):
    """`sparse`, with the last outcome of each row of state 1 moved out of the table."""
    extra = [[1, a, SUCCESSORS[1, a, -1], PROBABILITIES[1, a, -1]] for a in (1, 0)]
    table = {"probabilities": edited(PROBABILITIES, np.s_[1, :, -1], 0), "overflow": extra}
    return sparse(**{**table, **changes})


def edited(array, index, value):
    array = array.astype(np.result_type(array, np.asarray(value)))
    array[index] = value
    return array


@jax.jit
def _lookahead(mdp, values):
    process = mdp.process()
    values = process.zero_terminal(values.astype(mdp.dtype))
    return process.map_blocks(lambda block: block.lookahead(values, process.constants.discount))


def lookahead(mdp, values=VALUES):
    with jax.enable_x64(True):
        return np.asarray(_lookahead(mdp, values))


def assert_same(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other)
    for mine, theirs in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        assert_array_equal(np.asarray(mine), np.asarray(theirs), strict=True)


FORMS = pytest.mark.parametrize("make", [dense, sparse, ragged])


@FORMS
def test_forms_and_conversions_agree(make):
    mdp = make()
    assert (mdp.num_states, mdp.num_actions, mdp.batch_shape) == (S, A, ())
    assert "states=5, actions=2, discount=0.9, float64" in repr(mdp)
    assert_allclose(mdp.to_dense().transitions, TRANSITIONS, rtol=1e-15)
    for form in mdp, mdp.to_dense(), mdp.to_dense().to_sparse():
        assert_allclose(lookahead(form), Q, rtol=1e-14)


def test_reward_forms():
    assert_allclose(
        lookahead(sparse(rewards=VALUES, reward_per="state")), Q - REWARDS + VALUES[:, None]
    )
    paid = np.arange(S * A * K).reshape(S, A, K) - 9.0
    mdp = sparse(rewards=paid, reward_per="transition")
    for form in mdp, mdp.to_dense(), mdp.to_dense().to_sparse():
        assert_allclose(lookahead(form), Q - REWARDS + (PROBABILITIES * paid).sum(-1))
    assert mdp.outcome_rewards(*np.array([[1], [0], [2]])).tolist() == [paid[1, 0, 2]]


def test_rewards_of_impossible_transitions_are_ignored():
    paid = np.where(TRANSITIONS > 0, REWARDS[..., None], np.nan)
    assert_allclose(lookahead(dense(rewards=paid, reward_per="transition")), Q)
    paid[2, 1, SUCCESSORS[2, 1, 0]] = np.nan
    with pytest.raises(ValueError, match="rewards at state 2, action 1 is nan"):
        dense(rewards=paid, reward_per="transition")


def test_ignored_rows_may_hold_anything_until_they_come_into_use():
    transitions = edited(edited(TRANSITIONS, -1, np.nan), (0, 1), 7)
    feasible = edited(np.ones((S, A), bool), (0, 1), False)
    rewards = edited(edited(REWARDS, -1, np.nan), (0, 1), 100)
    expected = REWARDS + 0.9 * TRANSITIONS @ (VALUES * ~LAST)
    expected[-1], expected[0, 1] = 0, -np.inf
    mdp = dense(transitions=transitions, rewards=rewards, terminal=LAST, feasible=feasible)
    assert_allclose(lookahead(mdp), expected)
    forbidding = mdp.replace(feasible=None, rewards=edited(REWARDS, (0, 1), -np.inf))
    assert_allclose(lookahead(forbidding), expected)
    for changed in mdp, mdp.to_sparse(), mdp.replace(episodic=True):
        with pytest.raises(ValueError, match="state 0, action 1 is now in use"):
            changed.replace(feasible=None)
    with pytest.raises(ValueError, match="state 4, action 0 is now in use"):
        mdp.replace(terminal=None, episodic=True)


def test_padding_may_name_any_successor_until_it_is_given_a_probability():
    successors = np.concatenate([SUCCESSORS, np.full((S, A, 1), -1)], -1)
    probabilities = np.concatenate([PROBABILITIES, np.zeros((S, A, 1))], -1)
    mdp = sparse(successors=successors, probabilities=probabilities)
    assert_allclose(lookahead(mdp), Q)
    assert mdp.successors.min() == -1
    for model in mdp, SparseMDP(**mdp.arguments()):
        with pytest.raises(ValueError, match="state 0, action 0 lists -1"):
            model.replace(probabilities=probabilities[..., ::-1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float32_thirds_count_as_one(dtype):
    thirds = np.full((S, A, K), 1 / 3, np.float32).astype(dtype)
    mdp = sparse(probabilities=thirds, rewards=REWARDS.astype(dtype))
    assert mdp.dtype == dtype
    with jax.enable_x64(True):
        assert_allclose(mdp.widened().transition_storage.outcomes()[1], 1 / 3, rtol=1e-15)


def test_a_small_leak_is_believed_only_if_episodic():
    leaking = TRANSITIONS * (1 - 1e-9)
    assert_allclose(dense(transitions=leaking).transitions, TRANSITIONS, rtol=1e-15)
    mdp = dense(transitions=edited(leaking, 0, TRANSITIONS[0]), episodic=True)
    assert_array_equal(mdp.transitions[1:], leaking[1:])
    assert_array_equal(mdp.process().table.leaks.any(1), np.arange(S) > 0)


def test_precision_follows_the_arrays():
    narrow = {"transitions": np.float32(TRANSITIONS), "rewards": np.float32(REWARDS)}
    mdp = dense(**narrow, discount=np.float64(0.99999))
    assert mdp.dtype == np.float32
    assert isinstance(mdp.transitions, jax.Array)
    with jax.enable_x64(True):
        assert 1 - float(mdp.widened().discount) == pytest.approx(1e-5, rel=1e-7)
    wide = mdp.replace(rewards=REWARDS)
    assert wide.transitions.dtype == wide.rewards.dtype == np.float64
    assert_allclose(wide.transitions.sum(-1), 1, rtol=1e-15)
    assert dense().replace(rewards=narrow["rewards"]).dtype == np.float64


def test_a_traced_replace_keeps_all_digits_of_the_discount():
    mdp = dense(transitions=np.float32(TRANSITIONS), rewards=np.float32(REWARDS), discount=0.99999)
    assert_same(jax.jit(lambda mdp: mdp.replace(rewards=mdp.rewards))(mdp), mdp)


@pytest.mark.filterwarnings("error")
def test_traced_float32_rewards_narrow_a_traced_float64_model():
    replaced = jax.jit(lambda mdp, rewards: mdp.replace(rewards=rewards))
    assert_allclose(lookahead(replaced(sparse(), np.float32(REWARDS))), Q, rtol=1e-5)


def test_a_ragged_model_widens():
    table = np.float32(edited(PROBABILITIES, np.s_[1, :, -1], 0))
    mdp = ragged(probabilities=table, rewards=np.float32(REWARDS))
    with jax.enable_x64(True):
        wide = jax.jit(lambda mdp: mdp.widened().to_dense())(mdp)
        assert_allclose(wide.transitions.sum(-1), 1, rtol=1e-15)
        assert_allclose(wide.transitions, TRANSITIONS, rtol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(x.dtype.newbyteorder()),
    ],
)
def test_layouts(convert):
    assert_same(dense(transitions=convert(TRANSITIONS), rewards=convert(REWARDS)), dense())
    assert_same(
        sparse(successors=convert(SUCCESSORS), probabilities=convert(PROBABILITIES)), sparse()
    )


def test_number_types():
    for dtype in np.uint8, np.int64, np.uint64, np.float64:
        assert_same(sparse(successors=SUCCESSORS.astype(dtype)), sparse())
    moves = np.eye(S, dtype=int)[SUCCESSORS[..., 0]]
    clean = dense(transitions=moves * 1.0, rewards=np.ones((S, A)), discount=1.0, terminal=LAST)
    for transitions in moves, moves > 0:
        assert_same(DenseMDP(transitions, np.ones((S, A), int), 1, terminal=LAST * 1), clean)


def test_the_model_and_the_callers_arrays_are_independent():
    given = {"transitions": TRANSITIONS * (1 + 1e-8), "rewards": REWARDS.copy()}
    given.update(terminal=np.zeros(S, bool), discount=np.array(0.9))
    before = copy.deepcopy(given)
    mdp = dense(**given)
    for name, array in given.items():
        assert_array_equal(array, before[name])
        array[...] = 1
    assert_same(mdp, dense(**before))
    with pytest.raises(AttributeError, match="immutable"):
        mdp.rewards = REWARDS
    with pytest.raises(ValueError, match="read-only"):
        mdp.rewards[0] = 1


SQUARE = np.full((2, 2, 2), 0.5)
BATCH = np.stack([TRANSITIONS] * 3)


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (
            dense,
            {"transitions": edited(BATCH, (2, 3, 1), 0.36)},
            "member 2 at state 3, action 1 sums to 1.8,",
        ),
        (dense, {"transitions": edited(BATCH, (2, 3, 1), 0.36), "episodic": True}, "sums to 1.8"),
        (dense, {"transitions": edited(TRANSITIONS, (3, 1), 0.18)}, "0.9, not 1; pass normalize"),
        (
            dense,
            {"transitions": edited(TRANSITIONS, (1, 0), [2, -1, 0, 0, 0])},
            "successor 1 the probability -1",
        ),
        (dense, {"transitions": edited(TRANSITIONS, (1, 0, 2), np.nan)}, "probability nan"),
        (dense, {"transitions": edited(TRANSITIONS, (1, 0, 2), np.inf)}, "probability inf"),
        (dense, {"transitions": TRANSITIONS.swapaxes(0, 1)}, r"swapaxes\(transitions, -3, -2\)"),
        (dense, {"transitions": np.zeros((0, 1, 0))}, "empty"),
        (dense, {"transitions": [[[1.0]], [[0.5, 0.5]]]}, "not a rectangular"),
        (dense, {"transitions": scipy.sparse.eye_array(S)}, "real numbers"),
        (dense, {"rewards": REWARDS + 0j}, "real numbers"),
        (
            dense,
            {"rewards": edited(np.ones((3, S, A)), (1, 4, 0), np.nan)},
            "member 1 at state 4, action 0 is nan",
        ),
        (dense, {"rewards": edited(REWARDS, (4, 0), np.inf)}, "state 4, action 0 is inf"),
        (dense, {"rewards": edited(REWARDS, 2, -np.inf)}, "state 2 is not terminal but has no"),
        (dense, {"feasible": edited(np.ones((S, A), bool), 2, False)}, "state 2 is not terminal"),
        (dense, {"rewards": REWARDS.T}, r"\[..., 5, 2\]"),
        (dense, {"rewards": VALUES}, "reward_per='state'"),
        (dense, {"rewards": TRANSITIONS}, "reward_per='transition'"),
        (dense, {"transitions": SQUARE, "rewards": SQUARE}, "'action' or reward_per='transition'"),
        (dense, {"reward_per": "step"}, "reward_per must be"),
        (dense, {"discount": 1.01}, r"1.01; it must lie in \[0, 1\]"),
        (dense, {"discount": [0.5, -0.1]}, "discount of batch member 1"),
        (dense, {"discount": np.nan}, "discount is nan"),
        (dense, {"discount": []}, "batch is empty"),
        (
            dense,
            {"transitions": BATCH, "discount": [0.1, 0.2]},
            r"transitions \(3,\), discount \(2,\)",
        ),
        (dense, {"terminal": [0, 4]}, "mask of booleans"),
        (dense, {"terminal": [True]}, "terminal has shape"),
        (sparse, {"successors": edited(SUCCESSORS, (3, 1, 0), S)}, "state 3, action 1 lists 5 "),
        (sparse, {"successors": edited(SUCCESSORS, (3, 1, 0), -1)}, "state 3, action 1 lists -1 "),
        (sparse, {"successors": edited(SUCCESSORS, (3, 1, 0), 2**32)}, "lists 4294967296"),
        (sparse, {"successors": edited(SUCCESSORS, (3, 1, 0), 0.5)}, "lists 0.5"),
        (sparse, {"successors": SUCCESSORS[..., :2]}, "successors has shape"),
        (sparse, {"overflow": [[1, 0, 2, 0.5]]}, "state 1, action 0 sums to 1.5"),
        (sparse, {"overflow": [[1, 0, S, 1e-20]]}, "state 1, action 0 lists 5"),
        (sparse, {"overflow": [[S, 0, 0, 0.0]]}, "overflow lists state 5"),
    ],
)
def test_bad_models_are_refused(make, changes, message):
    with pytest.raises(ValueError, match=message):
        make(**changes)


def test_a_fault_is_found_in_any_chunk_of_a_large_array():
    transitions = np.full((3, 300, 2, 300), 1 / 300)
    transitions[2, 299, 0, 7] = 0
    with pytest.raises(ValueError, match="member 2 at state 299, action 0"):
        DenseMDP(transitions, np.zeros((300, 2)), 0.9)


@FORMS
def test_batches_broadcast_and_share(make):
    rewards = REWARDS * np.arange(3)[:, None, None]
    batch = make(rewards=rewards, discount=[[0.5], [0.9]])
    assert batch.batch_shape == (2, 3)
    assert max(leaf.ndim for leaf in jax.tree.leaves(batch)) == 3
    assert_same(batch[1, 1], make())
    assert_same(batch[-1][1:], make(rewards=rewards[1:]))
    assert [member.batch_shape for member in batch] == [(3,), (3,)]
    assert batch.replace(rewards=REWARDS).batch_shape == (2, 1)
    assert make(discount=[0.9, 0.9]).replace(rewards=-REWARDS).batch_shape == (2,)


def test_vmap_over_a_model_with_shared_fields():
    batch = sparse(discount=[0.1, 0.9])
    with jax.enable_x64(True):
        found = jax.vmap(_lookahead, (batch.vmap_axes(), None))(batch, VALUES)
    assert_allclose(np.asarray(found)[1], Q)


def test_replace_shares_what_is_unchanged():
    cycle = np.eye(8)[(np.arange(8)[:, None] + [1, 2]) % 8]
    mdp = DenseMDP(cycle, np.zeros((8, 2)), 0.9)
    other = mdp.replace(rewards=np.ones((8, 2)), discount=1)
    assert np.shares_memory(other.transitions, mdp.transitions)
    assert other.maybe_undiscounted and not mdp.maybe_undiscounted
    assert other.fastest_form().to_sparse().successors is mdp.fastest_form().to_sparse().successors
    assert_array_equal(other.fastest_form().rewards, 1)
    swapped = other.replace(transitions=cycle[:, ::-1]).fastest_form()
    assert_array_equal(swapped.to_sparse().successors[0], [[2], [1]])
    assert (full := dense()).fastest_form() is full
    with pytest.raises(TypeError, match="gamma"):
        mdp.replace(gamma=0.5)


def test_the_fastest_form_knows_the_offsets_of_a_walk():
    def offsets(mdp):
        with jax.enable_x64(True):
            return getattr(mdp.fastest_form().transition_storage, "offsets", None)

    successors = (np.arange(200)[:, None, None] + [[-1, 0, 50], [1, 0, 50]]).clip(0, 199)
    probabilities = np.broadcast_to([0.8, 0.2, 0], successors.shape)
    walk = SparseMDP(successors, probabilities, np.zeros((200, 2)), [0.9, 0.5])
    assert offsets(walk) == offsets(walk.to_dense()) == (-1, 0, 1)
    assert offsets(walk.replace(successors=edited(successors, (101, 0, 0), 3))) == (-98, -1, 0, 1)
    jumping = walk.fastest_form().replace(probabilities=[probabilities, probabilities[..., ::-1]])
    assert offsets(jumping) is None


@FORMS
def test_round_trips_change_no_bit(make):
    mdp = make(discount=[0.9, 0.9], terminal=LAST, episodic=True)
    assert_same(type(mdp)(**mdp.arguments()), mdp)
    assert_same(pickle.loads(pickle.dumps(mdp)), mdp)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normalising_twice_changes_nothing(dtype):
    rows = np.float32(np.random.default_rng(1).dirichlet(np.ones(60), (50, 60, 4))).astype(dtype)
    mdp = DenseMDP(rows, np.zeros((60, 4), dtype), 0.9)
    assert_same(DenseMDP(**mdp.arguments()), mdp)


def test_building_compiles_nothing(caplog):
    with jax.log_compiles():
        paid = np.ones((7, S, A, K))
        mdp = sparse(rewards=paid, reward_per="transition", terminal=jax.device_put(LAST))
        stack([mdp.to_dense().to_sparse()[2], dense().replace(discount=0.5)])
    assert not caplog.records


def test_a_traced_fault_fails_only_its_member():
    successors, probabilities, rewards = (
        np.stack([x] * 6) for x in (SUCCESSORS, PROBABILITIES, REWARDS)
    )
    successors[1, 0, 0, 0], rewards[2, 0, 0], rewards[3, 0, 0] = S, np.nan, np.inf
    probabilities[4, 0, 0] *= 1.8
    discounts = np.array([0.9] * 5 + [1.5])
    build = jax.vmap(lambda *fields: _lookahead(SparseMDP(*fields), VALUES))
    found = jax.jit(build)(successors, probabilities, rewards, discounts)
    assert_allclose(found[0], Q, rtol=1e-5)
    assert not np.isfinite(found[1:, 0, 0]).any()


def test_gradients_pass_through_constructors_beside_float64_fields():
    def total(probabilities, discount):
        mdp = sparse(probabilities=probabilities, discount=discount, rewards=forbidding)
        q = _lookahead(mdp.to_dense(), VALUES)
        return jnp.where(jnp.isfinite(q), q, 0).sum()

    forbidding = edited(REWARDS, (0, 1), -np.inf)
    slopes = jax.jit(jax.grad(total, (0, 1)))(edited(PROBABILITIES, (0, 1), np.nan), 0.9)
    assert_allclose(slopes[0], edited(0.9 * VALUES[SUCCESSORS], (0, 1), 0), rtol=1e-5)
    assert_allclose(slopes[1], edited(TRANSITIONS @ VALUES, (0, 1), 0).sum(), rtol=1e-5)


SHARDED = """
import jax, numpy as np, pytest, jaxdp
mesh = jax.sharding.Mesh(np.array(jax.devices()), "members")
spread = lambda x: jax.device_put(x, jax.NamedSharding(mesh, jax.P("members")))
rows = np.full((4, 3, 2, 3), 1 / 3)
with jax.enable_x64(True):
    good = spread(rows)
    rows = rows.copy()
    rows[3, 1, 0] *= 2
    bad = spread(rows)
mdp = jaxdp.DenseMDP(good, np.ones((3, 2)), 0.9)
table = jax.tree.leaves(mdp)[0]
assert table.dtype == np.float64 and table.sharding.is_equivalent_to(good.sharding, 4)
with pytest.raises(ValueError, match="member 3 at state 1, action 0 sums to 2"):
    jaxdp.DenseMDP(bad, np.ones((3, 2)), 0.9)
"""


def test_sharded_arrays_stay_sharded():
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    root = os.path.dirname(jaxdp.__path__[0])
    subprocess.run([sys.executable, "-c", SHARDED], env=os.environ | devices, cwd=root, check=True)


STACKED = scipy.sparse.csr_array(TRANSITIONS.reshape(S * A, S))
PAIRS = {"states": [4, 0, 1, 2, 3, 0], "actions": [0, 1, 0, 1, 0, 0]}


def test_from_scipy():
    per_action = [scipy.sparse.coo_matrix(TRANSITIONS[:, a]) for a in range(A)]
    for matrix in STACKED, STACKED.tocsc(), per_action:
        mdp = SparseMDP.from_scipy(matrix, REWARDS, 0.9)
        assert_allclose(mdp.to_dense().transitions, TRANSITIONS)
    at = tuple(PAIRS.values())
    mdp = SparseMDP.from_scipy(scipy.sparse.csr_array(TRANSITIONS[at]), REWARDS[at], 0.9, **PAIRS)
    assert_allclose(lookahead(mdp), edited(np.full((S, A), -np.inf), at, Q[at]))


@pytest.mark.parametrize(
    ("matrix", "pairs", "message"),
    [
        (STACKED[:6], {}, "states= and actions="),
        ([STACKED[:5], STACKED[:4]], {}, "action 1 has shape"),
        (STACKED[:6], {"states": PAIRS["states"]}, "together"),
        (STACKED[:6], {**PAIRS, "actions": [0] * 6}, "state 0, action 0 is listed twice"),
        (STACKED[:6], {**PAIRS, "states": [5, 0, 1, 2, 3, 0]}, r"states\[0\] is 5"),
        (STACKED[:6], {**PAIRS, "states": [1, 0, 2, 2, 3, 0]}, "state 4 is not terminal"),
    ],
)
def test_bad_matrices_are_refused(matrix, pairs, message):
    with pytest.raises(ValueError, match=message):
        SparseMDP.from_scipy(matrix, np.zeros(6), 0.9, **pairs)


def test_one_long_row_among_a_million():
    size, long = 1_000_000, 100_000
    successors = np.concatenate([np.arange(long), np.arange(size - 1)])
    probabilities = np.concatenate([np.full(long, 1 / long), np.ones(size - 1)])
    starts = np.concatenate([[0], long + np.arange(size)])
    matrix = scipy.sparse.csr_array((probabilities, successors, starts), (size, size))
    values = np.sqrt(np.arange(size))
    tracemalloc.start()
    mdp = SparseMDP.from_scipy(matrix, np.zeros((size, 1)), 0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * matrix.nnz
    assert mdp.sweep_entries == matrix.nnz
    assert_allclose(lookahead(mdp, values)[:, 0], 0.5 * (matrix @ values), rtol=1e-10)
    assert_same(SparseMDP(**mdp.arguments()), mdp)
    with pytest.raises(ValueError, match=r"dense form would take 8,000\.0 GB"):
        mdp.to_dense()


def test_stack_keeps_what_is_shared():
    base = dense()
    batch = stack(base.replace(rewards=REWARDS * scale) for scale in (0, 1, 2))
    assert_same(batch, dense(rewards=REWARDS * np.arange(3)[:, None, None]))
    assert stack([batch, batch]).batch_shape == (2, 3)
    assert_same(stack([batch.replace(rewards=-batch.rewards), batch])[1], batch)


TINY = DenseMDP(np.float32([[[0.5, 0.5]], [[1, 0]]]), np.float32([1, 2]), 0.5, reward_per="state")


@pytest.mark.parametrize(
    "other",
    [
        dense(),
        ragged(),
        dense(transitions=TRANSITIONS / 2, episodic=True),
        sparse(rewards=PROBABILITIES, reward_per="transition", terminal=LAST),
    ],
)
def test_stack_pads_and_mixes_forms(other):
    batch = stack([TINY, other])
    assert (batch.batch_shape, batch.dtype) == ((2,), np.float64)
    expected = np.zeros((S, A))
    expected[:2] = [[1 + VALUES[:2].sum() / 4, -np.inf], [2 + VALUES[0] / 2, -np.inf]]
    for form in batch, type(batch)(**batch.arguments()):
        assert_allclose(lookahead(form[0]), expected)
        assert_allclose(lookahead(form[1]), lookahead(other))


def test_stack_of_traced_models():
    def second(rewards):
        return _lookahead(stack([TINY, dense(rewards=rewards)])[1], VALUES)

    assert_allclose(jax.jit(second)(REWARDS), Q, rtol=1e-5)


@pytest.mark.slow
def test_a_long_row_leaves_each_outcome_its_own_reward():
    size = 300
    moves, paid = np.eye(size), np.zeros((size, size))
    moves[0], moves[1, 1:3], paid[1, 1] = 1 / size, 0.5, 10
    gamble = SparseMDP.from_scipy(*map(scipy.sparse.csr_array, (moves, paid)), 0.5)
    salary = SparseMDP.from_scipy(scipy.sparse.csr_array(moves), np.ones((size, 1)), 0.5)
    batch = jaxdp.stack([gamble, salary])
    assert max(gamble.sweep_entries, batch.sweep_entries) < 10 * size
    # The adversary leaves the gamble a chance of 0.3, so v = 0.3 (10 + v / 2).
    robust = jaxdp.robust_value_iteration(batch, l1=0.4)
    np.testing.assert_allclose(robust.values[:, 1], [3 / 0.85, 2], atol=1e-6)
    paid[0, 5] = np.nan
    with pytest.raises(ValueError, match="state 0, action 0 is nan"):
        SparseMDP.from_scipy(*map(scipy.sparse.csr_array, (moves, paid)), 0.5)


def test_stack_averages_rewards_by_transition_beside_a_leak():
    models = [
        dense(rewards=TRANSITIONS, reward_per="transition"),
        dense(transitions=TRANSITIONS / 2, episodic=True),
    ]
    for member, model in zip(stack(models), models, strict=True):
        assert_allclose(lookahead(member), lookahead(model))


def test_bad_stacks_are_refused():
    for models, message in [
        ([], "at least one"),
        ([dense(), TRANSITIONS], "item 1"),
        ([dense(), dense(discount=[0.1, 0.2])], "model 1 has batch shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            stack(models)


def test_state_grid():
    grid = StateGrid((2, 3, 4))
    points = grid.coordinates(np.arange(grid.size))
    assert_array_equal(points, list(np.ndindex(2, 3, 4)))
    assert_array_equal(grid.index(points), np.arange(24))
    assert_array_equal(grid.index((0, np.array([-1, 2, 3]), 1)), [-1, 9, -1])
    assert StateGrid((100, 100)).index(np.uint8([99, 99])) == 9999
    with pytest.raises(ValueError, match="limit"):
        StateGrid((2**16, 2**15))
