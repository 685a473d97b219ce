"""The ready-made models, against published answers and independent code.

They are solved here by NumPy, so that a failure points at the model and not at a solver.
"""

import functools
import itertools
import math

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from jaxdp import problems


def tables(mdp):
    """Transitions and rewards, with terminal states emptied and forbidden actions at −inf."""
    mdp = mdp.to_dense()
    transitions, rewards = np.asarray(mdp.transitions), np.asarray(mdp.rewards)
    if mdp.reward_per == "transition":
        rewards = (transitions * rewards).sum(-1)
    if mdp.feasible is not None:
        rewards = np.where(mdp.feasible, rewards, -np.inf)
    if mdp.terminal is not None:
        terminal = np.asarray(mdp.terminal)[..., None]
        rewards = np.where(terminal, 0, rewards)
        transitions = np.where(terminal[..., None], 0, transitions)
    return transitions, rewards


def optimum(mdp, sweeps=3000):
    transitions, rewards = tables(mdp)
    values = np.zeros(len(rewards))
    for _ in range(sweeps):
        q_values = rewards + float(mdp.discount) * transitions @ values
        values = q_values.max(-1)
    return values, q_values.argmax(-1)


def uniform_policy_values(mdp):
    transitions, rewards = tables(mdp)
    return np.linalg.solve(np.eye(len(rewards)) - transitions.mean(1), rewards.mean(1))


def test_corridor():
    assert_allclose(uniform_policy_values(problems.corridor()), [0, -6, -10, -12])
    values, policy = optimum(problems.corridor())
    assert_array_equal(values, [0, -1, -2, -3])
    assert_array_equal(policy[1:], 0)


def test_four_by_four_grids():
    expected = [[0, 14, 20, 22], [14, 18, 20, 20], [20, 20, 18, 14], [22, 20, 14, 0]]
    assert_allclose(-uniform_policy_values(problems.small_grid()), np.ravel(expected), atol=1e-9)
    values, _ = optimum(problems.shortest_path_grid(), sweeps=6)
    assert_array_equal(-values.reshape(4, 4), np.add.outer(range(4), range(4)))


def test_robot():
    values, policy = optimum(problems.robot())
    expected = [
        [0.855301, 0.895803, 0.932366, 1],
        [0.819699, 0, 0.687496, -1],
        [0.780261, 0.745595, 0.708738, 0.490922],
    ]
    assert_allclose(values, np.ravel(expected), atol=1e-6)
    assert "".join("WSEN"[a] for a in policy[[0, 1, 2, 4, 6, 8, 9, 10, 11]]) == "EEENNNWWW"


def test_forest():
    assert_allclose(optimum(problems.forest())[0], [26.244, 29.484, 33.484])
    assert_allclose(optimum(problems.forest(), sweeps=3)[0], [2.6973, 5.9373, 9.9373])


@pytest.mark.parametrize("min_stake", [0, 1])
def test_gambler(min_stake):
    mdp = problems.gambler(min_stake=min_stake)
    assert_allclose(optimum(mdp, sweeps=50)[0][[25, 50, 75]], [0.16, 0.4, 0.64])
    assert np.isfinite(tables(mdp)[1][70]).nonzero()[0].tolist() == list(range(min_stake, 31))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("name", "value"), [("4x4", 0.542025932), ("8x8", 0.414640362)])
def test_grid_world_is_frozen_lake(name, value, sparse):
    lake = gymnasium.make("FrozenLake-v1", map_name=name).unwrapped
    mdp = problems.grid_world(lake.desc, slip=2 / 3, sparse=sparse)
    assert isinstance(mdp, jaxdp.SparseMDP if sparse else jaxdp.DenseMDP)
    assert optimum(mdp)[0][0] == pytest.approx(value, abs=1e-9)
    transitions, _ = tables(mdp)
    for action, outcomes in lake.P[1].items():
        chances, successors, *_ = zip(*outcomes, strict=True)
        assert_allclose(transitions[1, action], np.bincount(successors, chances, len(lake.P)))


def test_walls_block_and_holes_pay():
    mdp = problems.grid_world("S#G\n..H", step_reward=-1, goal_reward=9, hole_reward=-5)
    transitions, rewards = tables(mdp)
    assert_array_equal(transitions[0].argmax(-1), [0, 3, 0, 0])
    assert_array_equal(rewards[4], [-1, -1, -6, -1])
    assert_array_equal(mdp.terminal, [False, True, True, False, False, True])


@pytest.mark.parametrize(
    "layout",
    [
        "S.#\nH.G",
        "\r\n    S.#  \r\n    H.G\r\n\r\n",
        ["S.#", "H.G"],
        ["S.#\n", "H.G\n", "\n"],
        [list("S.#"), list("H.G")],
        np.array(["S.#", "H.G"]),
        np.asarray(["S.#", "H.G"], dtype="c"),
    ],
)
def test_ways_to_write_a_map(layout):
    assert problems.read_map(layout).tolist() == [list("S.#"), list("H.G")]
    assert problems.read_map([layout, layout, layout]).shape == (3, 2, 3)


def test_every_floor_cell_of_a_maze_reaches_the_goal():
    cells = problems.maze_map(12, 15, walls=0.35, seed=1).ravel()
    values, _ = optimum(problems.maze(12, 15, walls=0.35, slip=0, discount=1, seed=1), sweeps=400)
    assert (cells == "G").sum() == 1
    assert_array_equal(values < 0, cells == ".")
    assert values.min() > -cells.size


@pytest.mark.parametrize("branching", [1, 3, 9, 12])
def test_garnet_rows_have_distinct_uniform_successors(branching):
    mdp = problems.garnet(12, 2, branching, batch_shape=(10, 50))
    transitions, rewards = tables(mdp)
    assert mdp.batch_shape == (10, 50)
    assert transitions.dtype == rewards.dtype == np.float64
    assert_array_equal((transitions > 0).sum(-1), branching)
    assert_allclose((transitions > 0).mean((0, 1, 2, 3)), branching / 12, atol=0.02)


def test_garnet_follows_its_seed():
    first, again, other = (
        tables(problems.garnet(12, 2, 3, seed=seed, sparse=sparse))[0]
        for seed, sparse in [(1, False), (1, True), (2, True)]
    )
    assert_allclose(first, again)
    assert not np.allclose(first, other)


def test_tandem_queue_against_its_events():
    mdp = problems.tandem_queue(2, arrival_rate=2, slow_rate=1, fast_rate=3, fast_cost=0.7)
    transitions, rewards = tables(mdp)
    for x, y, fast_x, fast_y in np.ndindex(3, 3, 2, 2):
        row = np.zeros((3, 3))
        if x < 2:
            row[x + 1, y] = 2 / 8
        if x > 0 and y < 2:
            row[x - 1, y + 1] = (3 if fast_x else 1) / 8
        if y > 0:
            row[x, y - 1] = (3 if fast_y else 1) / 8
        row[x, y] = 1 - row.sum()
        pair = 3 * x + y, 2 * fast_x + fast_y
        assert_allclose(transitions[pair], row.ravel())
        assert rewards[pair] == pytest.approx(-0.1 * (x + y) - 0.7 * (fast_x + fast_y))


def test_car_rental_against_enumeration():
    @functools.cache
    def site(cars, requests, returns):
        evening, rented = np.zeros(4), 0
        for asked, back in itertools.product(range(30), repeat=2):
            chance = math.exp(-requests - returns) * requests**asked * returns**back
            chance /= math.factorial(asked) * math.factorial(back)
            evening[min(max(cars - asked, 0) + back, 3)] += chance
            rented += chance * min(cars, asked)
        return evening, rented

    transitions, rewards = tables(problems.car_rental(3, 2))
    for first, second, action in np.ndindex(4, 4, 5):
        moved, pair = action - 2, (4 * first + second, action)
        if moved > first or -moved > second:
            assert rewards[pair] == -np.inf
            continue
        one, other = site(min(first - moved, 3), 3, 3), site(min(second + moved, 3), 4, 2)
        assert_allclose(transitions[pair], np.outer(one[0], other[0]).ravel())
        assert rewards[pair] == pytest.approx(10 * (one[1] + other[1]) - 2 * abs(moved))


# From mdpax 0.2.2's DeMoorSingleProductPerishable and ValueIteration, at γ=0.99 and error 1e-7:
# the values of the states 0, S // 3 and S − 1, and the mean value; the sum of all orders.
MDPAX_RESULTS = {
    (2, 1, "fifo"): ([-1510.470056, -1508.781648, -1569.295983, -1513.201932], 147),
    (2, 1, "lifo"): ([-1603.597427, -1623.942782, -1662.942168, -1615.34577], 132),
    (2, 2, "fifo"): ([-1528.489242, -1508.848327, -1618.581816, -1527.92204], 1723),
    (1, 1, "fifo"): ([-1690.120585, -1678.8384, -1712.2793, -1690.243213], 22),
}


@pytest.mark.slow
@pytest.mark.parametrize(("life", "lead_time", "issue"), MDPAX_RESULTS)
def test_perishable_inventory_against_mdpax(life, lead_time, issue):
    mdp = problems.perishable_inventory(life, lead_time=lead_time, issue=issue).to_sparse()
    rewards, values = (mdp.probabilities * mdp.rewards).sum(-1), np.zeros(mdp.num_states)
    successors, change = np.asarray(mdp.successors), [0, 1]
    while np.ptp(change) > 1e-9:
        q_values = rewards + 0.99 * np.vecdot(mdp.probabilities, values[successors])
        change, values = q_values.max(-1) - values, q_values.max(-1)
    values += 99 * change.mean()  # the change is by now the same in all states
    costs, orders = MDPAX_RESULTS[life, lead_time, issue]
    summary = [values[0], values[len(values) // 3], values[-1], values.mean()]
    assert_allclose(summary, costs, rtol=0, atol=2e-6)
    assert q_values.argmax(-1).sum() == orders


MAPS = ["S.H\n#.G", "S#G\n..."]
PARAMETERS = [
    (lambda **kw: problems.grid_world(MAPS[0], **kw), "slip"),
    (lambda **kw: problems.grid_world(MAPS[0], sparse=True, **kw), "goal_reward"),
    (problems.forest, "fire"),
    (problems.robot, "slip"),
    (problems.robot, "step_reward"),
    (lambda **kw: problems.gambler(6, **kw), "heads"),
    (lambda **kw: problems.tandem_queue(2, **kw), "arrival_rate"),
    (lambda **kw: problems.tandem_queue(2, sparse=True, **kw), "slow_rate"),
    (lambda **kw: problems.car_rental(2, 1, **kw), "move_cost"),
    (lambda **kw: problems.perishable_inventory(max_order=2, max_demand=4, **kw), "demand_mean"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("make", "name"), PARAMETERS)
def test_a_parameter_may_be_an_array_or_a_tracer(make, name):
    batch = make(**{name: [0.2, 0.3, 0.4]})
    assert batch.batch_shape == (3,)
    for batched, alone in zip(tables(batch[1]), tables(make(**{name: 0.3})), strict=True):
        assert_allclose(batched, alone)

    values = np.sqrt(np.arange(batch.num_states))
    if (terminal := batch[0].to_sparse().terminal) is not None:
        values[np.asarray(terminal)] = 0

    def total(parameter):
        return jaxdp.bellman_backup(make(**{name: parameter}), jnp.asarray(values)).sum()

    def in_numpy(parameter):
        mdp = make(**{name: parameter})
        transitions, rewards = tables(mdp)
        return (rewards + float(mdp.discount) * transitions @ values).max(-1).sum()

    value, slope = jax.jit(jax.value_and_grad(total))(0.3)
    assert value == pytest.approx(in_numpy(0.3), rel=1e-4)
    assert slope == pytest.approx((in_numpy(0.3001) - in_numpy(0.2999)) / 0.0002, rel=1e-3)


def test_maps_and_parameters_broadcast():
    batch = problems.grid_world(MAPS, slip=[[0.0], [0.1], [0.2]])
    assert batch.batch_shape == (3, 2)
    alone = problems.grid_world(MAPS[1], slip=0.2)
    for batched, expected in zip(tables(batch), tables(alone), strict=True):
        assert_allclose(batched[2, 1], expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: problems.grid_world("S.\n.G."), "row 1 has shape"),
        (lambda: problems.grid_world(["S.\n.G", "S..\n..G"]), "map 1 has shape"),
        (lambda: problems.grid_world("S G\n..."), "unknown cell ' ' in row 0, column 1"),
        (lambda: problems.grid_world("\n"), "at least one row"),
        (lambda: problems.grid_world([[0, 1], [1, 0]]), "must be text"),
        (lambda: problems.grid_world("SG", slip=[0.5, 1.5]), "slip .* not 1.5"),
        (lambda: problems.forest(fire=np.nan), "fire"),
        (lambda: problems.forest(2.5), "num_states must be an integer"),
        (lambda: problems.garnet(3, 2, 4), "branching"),
        (lambda: problems.maze(3, 3, walls=1), "no floor"),
        (lambda: problems.tandem_queue(arrival_rate=-1), "arrival_rate"),
        (lambda: problems.perishable_inventory(issue="oldest"), "fifo"),
    ],
)
def test_bad_parameters_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
