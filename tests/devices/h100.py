"""Budgets for the programs that an H100 would be given. They are compiled, and never run.

Run ``pytest tests/devices/h100.py``; ``-m slow`` adds the other pairings.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax

import jaxdp
from benchmarks.gpu import h100
from jaxdp.loop import Stage
from jaxdp.stepping import Light

pytestmark = pytest.mark.skipif(not h100.is_available(), reason=h100.MISSING)
jax.config.update("jax_platforms", "cpu")  # or the plugin would look for a driver

# Too many states for an LU factorisation, whose matrix is larger than a sparse table.
S, A, K = 2100, 8, 24
DTYPES = "float32", "float64"


@pytest.fixture(autouse=True, scope="module")
def compile_quickly():
    """In place of the other tests' fixture: these count what the full optimiser leaves."""
    jax.config.update("jax_disable_most_optimizations", False)


def chances(dtype, *shape):
    weights = np.random.default_rng(0).random(shape)
    return (weights / weights.sum(-1, keepdims=True)).astype(dtype)


def successors(*shape):
    return np.random.default_rng(1).integers(S, size=shape, dtype=np.int32)


def compressed(dtype, discount):
    """States with 4 to 8 actions, and rows with 1 to 600 outcomes."""
    states, actions = np.nonzero(np.arange(A) < 4 + np.arange(S)[:, None] % 5)
    lengths = np.where(np.arange(len(states)) % 100 == 0, 600, 1 + np.arange(len(states)) % 60)
    entries = np.repeat(1 / lengths, lengths).astype(dtype), successors(lengths.sum())
    matrix = scipy.sparse.csr_array((*entries, np.append(0, lengths.cumsum())), (len(states), S))
    rewards = chances(dtype, len(states))
    return jaxdp.SparseMDP.from_scipy(matrix, rewards, discount, states=states, actions=actions)


def padded(dtype, discount, **keywords):
    tables = successors(S, A, K), chances(dtype, S, A, K), chances(dtype, S, A)
    return jaxdp.SparseMDP(*tables, discount, **keywords)


def function(dtype, discount, states=S, outcomes=200):
    def step(state, action, chances):
        following = (31 * state + action + 7 * jnp.arange(outcomes, dtype=np.int32)) % states
        return following, chances, jnp.cos((state + action).astype(dtype))

    return jaxdp.FunctionMDP(step, states, A, discount, chances(dtype, outcomes))


STORAGES = {
    "dense": lambda t, g: jaxdp.DenseMDP(chances(t, 600, A, 600), chances(t, 600, A), g),
    "batch": lambda t, g: jaxdp.DenseMDP(chances(t, 40, 90, A, 90), chances(t, 40, 90, A), g),
    "shared": lambda t, g: jaxdp.DenseMDP(chances(t, 600, A, 600), chances(t, 4, 600, A), g),
    "padded": padded,
    "compressed": compressed,
    "kronecker": lambda t, g: padded(t, g, then=jaxdp.Kronecker(S // 30, chances(t, 30, 30))),
    "function": function,
}


@functools.cache
def model(storage, dtype, discount=0.95):
    mdp = STORAGES[storage](dtype, discount)
    assert mdp.dtype == dtype
    return mdp


def first_state(mdp):
    return np.arange(mdp.num_states) == 0


def first_action(mdp):
    return np.zeros(mdp.num_states, int)


SOLVERS = {
    "value_iteration": jaxdp.value_iteration,
    "solve": jaxdp.solve,
    "q_value_iteration": jaxdp.q_value_iteration,
    "soft_value_iteration": lambda mdp: jaxdp.soft_value_iteration(mdp, 0.1),
    "robust_value_iteration": lambda mdp: jaxdp.robust_value_iteration(mdp, l1=0.1),
    "relative_value_iteration": jaxdp.relative_value_iteration,
    "async_value_iteration": lambda mdp: jaxdp.async_value_iteration(mdp, block_size=300),
    "policy_iteration": jaxdp.policy_iteration,
    "modified_policy_iteration": jaxdp.modified_policy_iteration,
    "evaluate_policy": lambda mdp: jaxdp.evaluate_policy(mdp, first_action(mdp)),
    "solve_constrained": lambda mdp: jaxdp.solve_constrained(
        mdp, np.ones((1, mdp.num_states, A)), [100.0], 0
    ),
    "reach_probability": lambda mdp: jaxdp.reach_probability(mdp, first_state(mdp), devices="cpu"),
    "shortest_path": lambda mdp: jaxdp.shortest_path(mdp, first_state(mdp), devices="cpu"),
}
# These make one program, with no slices.
PROGRAMS = {
    "backward_induction": lambda mdp: jaxdp.backward_induction(mdp, 5),
    "occupancy": lambda mdp: jaxdp.occupancy(mdp, first_action(mdp), 0),
    "solve_under_jit": jaxdp.solve,
}
# In each precision, a storage that suits the solver badly. `solve` is quick on all of them.
QUICK = {
    "q_value_iteration": ("compressed", "shared"),
    "soft_value_iteration": ("dense", "kronecker"),
    "robust_value_iteration": ("shared", "padded"),
    "relative_value_iteration": ("compressed", "function"),
    "async_value_iteration": ("shared", "compressed"),
    "policy_iteration": ("batch", "padded"),
    "modified_policy_iteration": ("function", "dense"),
    "evaluate_policy": ("compressed", "kronecker"),
    "solve_constrained": ("kronecker", "batch"),
    "reach_probability": ("batch", "padded"),
    "shortest_path": ("padded", "dense"),
    "backward_induction": ("function", "compressed"),
    "occupancy": ("batch", "function"),
    "solve_under_jit": ("dense", "padded"),
}


def compiled(solver, mdp, **changes):
    if solver in SOLVERS:
        return h100.compile_solver(lambda: SOLVERS[solver](mdp), **changes)
    with jax.enable_x64(mdp.dtype == np.float64):
        return h100.compile_function(PROGRAMS[solver], mdp)


def table_bytes(mdp, program):
    """For a function model, what its probabilities would take if they were stored."""
    if isinstance(mdp, jaxdp.FunctionMDP):
        return mdp.dtype.itemsize * mdp.sweep_entries
    return program.argument_bytes


def innermost(loops):
    depths = [loop.depth for loop in loops[1:]] + [0]
    return [loop for i, loop in enumerate(loops) if depths[i] <= loop.depth]


def assert_lean(mdp, program):
    """Temporaries are small, and no counted loop visits the states one by one."""
    assert program.temporary_bytes < table_bytes(mdp, program)
    assert max([program.launches] + [loop.trips for loop in program.loops]) < 600


def test_the_counts_of_a_known_program():
    def program(x, rows):
        def eight_steps(x):
            with jax.named_scope("round"):
                x = lax.fori_loop(0, 8, lambda _, x: jnp.sin(x), x)
            return lax.while_loop(lambda x: x[0] < 1, lambda x: 2 * x, x)

        return lax.while_loop(lambda x: x[1] < 1, eight_steps, x).at[rows].add(x)

    counts = h100.compile_function(program, np.zeros(5000, np.float32), np.zeros(5000, np.int32))
    outer, inner = counts.loops
    assert (outer.depth, outer.waits, outer.steps) == (0, 2, 8)
    assert 16 < outer.launches <= 20  # a sine and a counter for each step
    assert inner == (1, 2, 1, 1, 1)  # the product and the test
    assert counts.atomic_sums == 1


@pytest.mark.parametrize(
    ("dtype", "light"), [("float32", True), ("float64", True), ("float32", False)]
)
@pytest.mark.parametrize("storage", STORAGES)
def test_a_sweep_of_value_iteration_takes_at_most_12_launches(storage, dtype, light):
    mdp = model(storage, dtype)
    program = compiled("value_iteration", mdp, **({} if light else {"light": Light()}))
    [loop] = program.loops
    assert (loop.waits, loop.steps) == (1, 8 if light else 1)
    assert loop.launches <= 12 * loop.steps
    assert_lean(mdp, program)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_function_model_takes_a_few_more_launches_for_each_block(dtype):
    mdp = function(dtype, 0.95, states=10**6, outcomes=20)
    program, blocks = compiled("value_iteration", mdp), -(-mdp.sweep_entries // 2**26)
    assert blocks == 3
    assert program.loops[0].launches <= 12 + 11 * blocks
    assert_lean(mdp, program)


def test_members_that_share_short_sparse_rows_take_no_launch_for_each_outcome():
    tables = successors(S, A, 10), chances("float64", S, A, 10), chances("float64", 64, S, A)
    [loop] = compiled("value_iteration", jaxdp.SparseMDP(*tables, 0.95)).loops
    assert loop.launches <= 12 * loop.steps


def pairings():
    """Every solver and every storage is quick in both precisions. The other pairings are slow."""
    solvers = [name for name in [*SOLVERS, *PROGRAMS] if name != "value_iteration"]
    for solver, storage, dtype in itertools.product(solvers, STORAGES, DTYPES):
        if (solver, storage) != ("robust_value_iteration", "kronecker"):  # which it refuses
            quick = solver == "solve" or storage == QUICK[solver][DTYPES.index(dtype)]
            yield pytest.param(solver, storage, dtype, marks=[] if quick else pytest.mark.slow)


@pytest.mark.parametrize(("solver", "storage", "dtype"), list(pairings()))
def test_each_solver_is_lean_and_takes_8_sweeps_between_waits(solver, storage, dtype):
    mdp = model(storage, dtype)
    program = compiled(solver, mdp)
    # A small chain's visits may come from an elimination, in float64 and with one pivot a state.
    if solver != "occupancy" or mdp.num_states > 2048:
        assert_lean(mdp, program)
    assert all(loop.steps >= 8 * loop.waits for loop in innermost(program.loops))
    if solver == "solve":  # each of these steps is two sweeps
        assert all(2 * loop.steps >= 8 * loop.waits for loop in program.loops)
    if solver in ("solve", "q_value_iteration") and storage != "compressed":
        assert program.atomic_sums == 0


@pytest.mark.parametrize("storage", ["dense", "padded", "compressed"])
def test_finishing_float32_in_float64_does_not_copy_the_table(storage):
    mdp = model(storage, "float32")
    assert_lean(mdp, compiled("solve", mdp, stage=Stage(widened=True), fallbacks=True))
