"""γ = 1: textbook answers, the models that trip other solvers, and the bound as a property."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxdp
from jaxdp import Status, problems
from tests import reference

# The loop for γ = 1 takes long to compile, and these tests share its programs.
pytestmark = pytest.mark.slow

# Compilation dominates, so all small models share one batch, and each solver sees it whole.
STATES, ACTIONS, RANDOM = 6, 3, 200
END = STATES - 1

SOLVERS = {
    "solve": jaxdp.solve,
    "value": jaxdp.value_iteration,
    "modified": jaxdp.modified_policy_iteration,
}


def model(*choices):
    """From each state's list of (reward, {successor: probability}); the rest idle, unmarked."""
    p, r = np.zeros((STATES, ACTIONS, STATES)), np.full((STATES, ACTIONS), -np.inf)
    idle = [[(0, {state: 1})] for state in range(len(choices), STATES)]
    for state, actions in enumerate([*choices, *idle]):
        for action, (reward, moves) in enumerate(actions):
            r[state, action] = reward
            p[state, action, list(moves)] = list(moves.values())
    return p, r


def go(state, reward=0):
    return reward, {state: 1}


def rarely(reward, chance=1e-7):
    return reward, {0: 1 - chance, END: chance}


# The model, and the values of its first states.
FINITE = {
    "stay for free or earn 1": (model([go(0), go(END, 1)]), [1]),
    "stay for free or pay 1": (model([go(END, -1), go(0)]), [0]),
    "stay for 1 or leave for 5": (model([go(0, -1), go(END, -5)]), [-5]),
    "stay for next to nothing": (model([go(0, -1e-9), go(END, -5)]), [-5]),
    "rare goal": (model([rarely(1e-7)]), [1]),
    "rare goal or idle": (model([go(0), rarely(1e-7), go(END, 0.5)]), [1]),
    "rare end": (model([rarely(-1)]), [-1e7]),
    "rare goal, round a loop": (model([go(1)], [rarely(1e-7)]), [1, 1]),
    "walk to the best exit": (
        model([go(END, 1), go(0), go(1)], [go(0), go(2)], [go(1), go(END, 3)]),
        [3, 3, 3],
    ),
    "no way back": (
        model([go(1), go(END, 5)], [go(0), go(2)], [go(3)], [go(2), go(END, 1)]),
        [5, 5, 1, 1],
    ),
    "gain now, pay later": (model([go(0), go(1, 1)], [go(END, -2)]), [0, -2]),
    "a losing loop with a prize": (model([go(1, 2), go(END)], [go(0, -3), go(END)]), [2, 0]),
    "an avoidable penalty": (model([go(END, -1e10), go(1, 1e-3)], [go(END, 1e-3)]), [2e-3]),
    "only loses": (model([go(END)], [go(1, -1)]), [0, -np.inf]),
    "loses on balance": (model([go(1, 1)], [go(0, -3)]), [-np.inf, -np.inf]),
    "an avoidable trap": (
        model([(-1, {1: 0.5, END: 0.5}), go(END, -3)], [go(1, -1)], [go(2, -1), rarely(0, 0.5)]),
        [-3, -np.inf, -1.5],
    ),
    "nothing to earn": (model(), [0]),
}
# The model, and a state that can gain for ever.
UNBOUNDED = {
    "pays for ever": (model([go(END)], [go(END, 9), go(1, 1e-3)]), 1, np.inf),
    "pays on balance": (model([go(1, 3), go(END)], [go(0, -1), go(END)]), 0, np.inf),
    "pays in a trap": (model([go(1, 3)], [go(0, -1)]), 0, np.inf),
    "pays beyond a free loop": (model([go(1)], [go(0), go(2, 1)], [go(0)]), 2, np.inf),
}
UNDEFINED = {"oscillates": (model([go(1, 1)], [go(0, -1)]),)}
NAMED = FINITE | UNBOUNDED | UNDEFINED
NUMBER = {name: RANDOM + place for place, name in enumerate(NAMED)}


def total_rewards(p, r, policy):
    """What policies `[..., S]` earn if no loop gains: -inf where they may lose for ever."""
    taken = np.eye(p.shape[-2], dtype=bool)[policy]
    chain, paid = (p * taken[..., None]).sum(-2), np.where(taken, r, 0).sum(-1)
    identity = np.eye(p.shape[-1])
    reaches = np.linalg.matrix_power((chain > 0) + identity, p.shape[-1]) > 0
    leaks = (reaches & (chain.sum(-1) < 1 - 1e-9)[..., None, :]).any(-1)
    recurs = (reaches <= reaches.swapaxes(-1, -2)).all(-1) & ~leaks
    loses = (reaches & ((recurs & (paid != 0)) | np.isinf(paid))[..., None, :]).any(-1)
    counts = ~recurs & ~loses
    values = reference.linear_solve(identity - chain * counts[..., None], np.where(counts, paid, 0))
    return np.where(loses, -np.inf, values)


def random_models(rng):
    """Free loops, costly loops and ties abound; only a step that may end can pay."""
    shape = (RANDOM, STATES, ACTIONS)
    p, r = reference.random_tables(1, (RANDOM,), STATES, ACTIONS, rng.integers(1, 3, (*shape, 1)))
    ends = rng.random(shape) < 0.15
    p *= np.where(ends, rng.choice([0, 0.5, 0.999], shape), 1)[..., None]
    r = np.where(ends, r, -abs(r) * (rng.random(shape) < rng.random((RANDOM, 1, 1))))
    r = np.where(rng.random((RANDOM, 1, 1)) < 0.5, np.round(2 * r), r)
    r *= 10.0 ** rng.integers(-9, 10, (RANDOM, 1, 1))
    r[..., 1:][rng.random((RANDOM, STATES, ACTIONS - 1)) < 0.2] = -np.inf
    return p, r


@functools.cache
def batch():
    rng = np.random.default_rng(0)
    p, r = random_models(rng)
    every = np.array(list(itertools.product(range(ACTIONS), repeat=STATES)))
    exact = reference.effective(p, r, episodic=True)
    totals = total_rewards(p[:, None], r[:, None], every).astype(float)
    best = np.where(np.isfinite(totals).any(1, keepdims=True), totals, 0).sum(-1).argmax(1)
    optimum = total_rewards(*exact, every[best])
    for (one, pays), *_ in NAMED.values():
        p, r = np.concatenate([p, one[None]]), np.concatenate([r, pays[None]])
    return jaxdp.DenseMDP(p, r, 1.0, episodic=True), p, r, optimum


def solved(name, start=0.0, limit=10**6, tol=None):
    mdp = batch()[0]
    start = np.broadcast_to(start, (*mdp.batch_shape, STATES))
    return SOLVERS[name](mdp, initial_values=start, max_iterations=limit, tol=tol, throw=False)


def assert_sound(solution, members=slice(RANDOM)):
    _, p, r, optimum = batch()
    bound, values = solution.error_bound[members], solution.values[members]
    finite, proved = np.isfinite(optimum), np.isfinite(bound)
    assert (np.isfinite(values) == finite)[proved].all()
    earned = total_rewards(
        *reference.effective(p[members], r[members], episodic=True), solution.policy[members]
    )
    optimum, values, earned = (np.where(finite, x, 0) for x in (optimum, values, earned))
    slack = 1e-15 * abs(optimum).max(-1)
    assert (abs(values - optimum).max(-1) <= bound + slack).all()
    assert ((optimum - earned).max(-1) <= 2 * bound + slack).all()


@pytest.mark.parametrize("name", SOLVERS)
def test_bound_holds_at_every_stage(name):
    optimum = batch()[3]
    finite = np.isfinite(optimum).all(-1)
    assert RANDOM / 2 < finite.sum() < RANDOM
    noise = np.random.default_rng(2).normal(size=(RANDOM + len(NAMED), STATES))
    for start in (0.0, 10 * noise):
        for limit in (1, 2, 5, 30):
            assert_sound(solved(name, start, limit))
        solution = solved(name, start)
        assert_sound(solution)
        assert solution.converged[:RANDOM].all()
    impossible = solved(name, tol=1e-300)
    assert_sound(impossible)
    assert impossible.iterations.max() < 2000


@pytest.mark.parametrize("start", [0.0, 10.0])
@pytest.mark.parametrize("name", SOLVERS)
def test_models_that_trip_other_solvers(name, start):
    solution = solved(name, start)
    for case, ((p, r), expected) in FINITE.items():
        member = NUMBER[case]
        assert solution.converged[member], case
        earned = total_rewards(*reference.effective(p, r, episodic=True), solution.policy[member])
        for values in (solution.values[member], earned.astype(float)):
            np.testing.assert_allclose(values[: len(expected)], expected, 1e-6, 1e-6, err_msg=case)
    for case, (_, state, value) in UNBOUNDED.items():
        assert solution.status[NUMBER[case]] == Status.UNBOUNDED, case
        assert solution.values[NUMBER[case], state] == value, case
        assert solution.values[NUMBER[case], END] == 0, case
    assert solution.status[NUMBER["oscillates"]] == Status.STALLED
    assert solution.error_bound[NUMBER["oscillates"]] == np.inf
    assert solution.iterations.max() < 2000


@pytest.mark.parametrize("name", SOLVERS)
def test_optimal_initial_values_end_at_once(name):
    first = solved("solve")
    again = solved(name, np.nan_to_num(first.values, posinf=0, neginf=0))
    assert (again.iterations[first.converged] == 1).all()


def test_policy_iteration_survives_any_first_policy():
    mdp, _, r, _ = batch()
    first = np.where(np.isfinite(r), np.random.default_rng(3).random(r.shape), -1).argmax(-1)
    first[RANDOM:] = 0  # which stays, in the named models
    with pytest.raises(jaxdp.ConvergenceError, match="unbounded") as failure:
        jaxdp.policy_iteration(mdp, initial_policy=first)
    solution = failure.value.solution
    assert_sound(solution)
    for case, (_, expected) in FINITE.items():
        values = solution.values[NUMBER[case], : len(expected)]
        np.testing.assert_allclose(values, expected, 1e-6, 1e-6, err_msg=case)


def test_theta_returns_the_plain_iterate_with_a_true_bound():
    mdp, p, r, _ = batch()
    solution = jaxdp.value_iteration(mdp, theta=1e-3, max_iterations=2000, throw=False)
    assert_sound(solution)
    rare = NUMBER["rare goal"]
    assert solution.converged[rare] and solution.iterations[rare] == 1
    assert solution.values[rare, 0] == 1e-7
    assert solution.error_bound[rare] == pytest.approx(1, abs=1e-6)
    for case, (_, state, value) in UNBOUNDED.items():
        assert solution.status[NUMBER[case]] == Status.UNBOUNDED, case
        assert solution.values[NUMBER[case], state] == value, case

    values, met = np.zeros(solution.values.shape), np.zeros(len(p), bool)
    plain = solution.converged & np.isfinite(solution.values).all(-1)
    for sweep in range(1, 40):
        values, old = (r + np.einsum("msat,mt->msa", p, values)).max(-1), values
        now = ~met & (abs(values - old).max(-1) < 1e-3) & plain
        np.testing.assert_array_equal(solution.iterations[now], sweep)
        np.testing.assert_allclose(solution.values[now], values[now], 1e-9)
        met |= now
    assert met.sum() > RANDOM / 4


def test_uniform_policy_on_the_corridor_and_the_grid():
    mdp = jaxdp.stack([problems.corridor(), problems.small_grid()])
    policy = np.full((2, 16, 4), 0.25)
    policy[0] = [0.5, 0.5, 0, 0]
    values = jaxdp.evaluate_policy(mdp, policy).values
    np.testing.assert_allclose(values[0, :4], [0, -6, -10, -12], atol=1e-6)
    half = [0, -14, -20, -22, -14, -18, -20, -20]
    np.testing.assert_allclose(values[1], half + half[::-1], atol=1e-6)


def tables(mdp):
    dense = mdp.to_dense().arguments()
    p, r = np.asarray(dense["transitions"]), np.asarray(dense["rewards"])
    r = (p * r).sum(-1) if r.ndim == 3 else r
    masks = {name: dense[name] for name in ("terminal", "feasible")}
    masks = {name: np.asarray(mask) for name, mask in masks.items() if mask is not None}
    return reference.effective(p + (p.sum(-1, keepdims=True) == 0), r, **masks)


# A limit on iterations keeps a small model in the loop that traced models use.
BOTH_PATHS = pytest.mark.parametrize("limit", [None, 10**6])


def test_every_member_along_its_graph():
    mdp = batch()[0]
    solution, looped = jaxdp.solve(mdp, throw=False), solved("solve")
    assert_sound(solution)
    np.testing.assert_array_equal(solution.status, looped.status)
    named = slice(RANDOM, RANDOM + len(FINITE))
    np.testing.assert_allclose(solution.values[named], looped.values[named], 1e-6, 1e-6)


@BOTH_PATHS
def test_textbook_optima_are_earned(limit):
    lake = problems.grid_world(["SFFF", "FHFH", "FFFH", "HFFG"], slip=2 / 3, discount=1.0)
    models = [problems.gambler(min_stake=0), lake, problems.shortest_path_grid()]
    rows, columns = np.divmod(np.arange(16), 4)
    expected = [([25, 50, 75], [0.16, 0.4, 0.64]), ([0], [14 / 17]), (range(16), -rows - columns)]
    solution = jaxdp.solve(jaxdp.stack([mdp.to_dense() for mdp in models]), max_iterations=limit)
    for member, (mdp, (states, values)) in enumerate(zip(models, expected, strict=True)):
        earned = total_rewards(*tables(mdp), solution.policy[member, : mdp.num_states])
        np.testing.assert_allclose(solution.values[member, states], values, atol=1e-6)
        np.testing.assert_allclose(earned[states].astype(float), values, atol=1e-6)


@BOTH_PATHS
def test_a_lake_on_which_tied_actions_dawdle_matches_a_linear_program(limit):
    cells = np.where(np.random.default_rng(1).random((20, 20)) < 0.1, "H", ".")
    cells[-1, -1] = "G"
    mdp = problems.grid_world(cells, slip=2 / 3, discount=1.0, sparse=True)
    solution = jaxdp.solve(mdp, max_iterations=limit)
    p, r = tables(mdp)
    gaps = (p - np.eye(400)[:, None]).reshape(-1, 400).astype(float)
    tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    least = optimize.linprog(np.ones(400), gaps, -r.ravel().astype(float), options=tight).x
    np.testing.assert_allclose(solution.values, least, atol=1e-6)
    np.testing.assert_allclose(total_rewards(p, r, solution.policy).astype(float), least, atol=2e-6)


@BOTH_PATHS
def test_a_long_random_walk_as_a_function(limit):
    size = 2100  # too many states to factorise

    def step(state, action, params):
        successors = jnp.clip(state + jnp.array([-1, 1]), 0, size - 1)
        return successors, jnp.full(2, params), -1.0 - action

    mdp = jaxdp.FunctionMDP(step, size, 2, 1.0, np.float64(0.5), terminal=lambda s, _: s == 0)
    solution, states = jaxdp.solve(mdp, max_iterations=limit), np.arange(size)
    assert abs(solution.values + states * (2 * size - 1 - states)).max() <= solution.error_bound < 1


def test_float32_and_mixed_discounts_under_jit_and_vmap():
    names = ["rare goal", "stay for 1 or leave for 5", "only loses", "only loses", "rare end"]
    p, r = (np.float32([NAMED[name][0][part] for name in names]) for part in (0, 1))
    r[-1, 3, 0] = np.nan

    def values(p, r, discount):
        return jaxdp.solve(jaxdp.DenseMDP(p, r, discount)).values[:2]

    found = jax.jit(jax.vmap(values))(p, r, np.float32([1, 0.5, 0.5, 1, 1]))
    np.testing.assert_allclose(found[:3], [[1, 0], [-2, 0], [0, -2]], atol=1e-4)
    assert found[3].tolist() == [0, -np.inf] and np.isnan(found[4]).all()
