"""Models whose shape sends them along the graph, to the loop, or first to an LU factorisation."""

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import spsolve

import jaxdp
from jaxdp.solvers.ordered import spread, sweeps

SIZE = 1500


def ring(discount, minimize=False):
    """Go on or stay, or else stay or go back."""
    successors = (np.arange(SIZE)[:, None, None] + [[1, 0], [0, -1]]) % SIZE
    rewards = np.random.default_rng(0).random((SIZE, 2)) - [0, 0.6]
    chances = np.broadcast_to([0.9, 0.1], successors.shape)
    rewards = -rewards if minimize else rewards
    return jaxdp.SparseMDP(successors, chances, rewards, discount, minimize=minimize)


def corridor(costs):
    states = np.arange(40_000)
    successors = (states[:, None, None] + [[-1], [1]]).clip(0, states[-1])
    rewards = -np.multiply.outer(costs, np.ones((len(states), 2)))
    return jaxdp.SparseMDP(successors, np.ones(successors.shape), rewards, terminal=states == 0)


def earned(mdp, policy, discount):
    chosen = np.arange(SIZE), np.asarray(policy)
    rows = np.asarray(mdp.probabilities)[chosen], np.asarray(mdp.successors)[chosen]
    moves = scipy.sparse.csr_array((*map(np.ravel, rows), np.arange(SIZE + 1) * 2))
    matrix = scipy.sparse.eye_array(SIZE) - discount * moves
    return spsolve(matrix.tocsc(), np.asarray(mdp.rewards)[chosen])


@pytest.mark.parametrize("minimize", [False, True])
def test_a_slow_ring_is_solved_in_few_iterations(minimize):
    mdp = ring([0.9999, 0.999], minimize)
    solution = jaxdp.solve(mdp)
    for member, discount in enumerate([0.9999, 0.999]):
        values = earned(mdp, solution.policy[member], discount)
        q = mdp.rewards + discount * (mdp.probabilities * values[mdp.successors]).sum(-1)
        assert abs((q.min(1) if minimize else q.max(1)) - values).max() < 1e-10
        assert abs(values - solution.values[member]).max() <= solution.error_bound[member] + 1e-8
    assert (solution.iterations < 40).all()


def test_a_slow_ring_heeds_the_time_limit():
    solution = jaxdp.solve(ring([0.9999, 0.999]), time_limit=0, throw=False)
    assert (solution.status == jaxdp.Status.TIME_LIMIT).all()


def test_shapes_of_graphs():
    random = jaxdp.problems.garnet(SIZE, 2, 3, sparse=True)
    maze = jaxdp.problems.maze(60, 60)
    models = ring(0.9), random, maze
    assert [spread.looks_thin(mdp) for mdp in models] == [True, False, False]
    assert [spread.spreads_widely(mdp) for mdp in models] == [False, True, False]
    assert [spread._lies_beyond(mdp, 40) for mdp in models] == [True, False, True]


def test_a_deep_model_stops_and_resumes_with_a_checkpoint(tmp_path, monkeypatch):
    slow = sweeps.sweep

    def pausing(*arguments):
        yield
        return (yield from slow(*arguments))

    monkeypatch.setattr("jaxdp.solvers.ordered.solving.sweep", pausing)
    mdp, path = corridor([1.0, 2.0]), tmp_path / "corridor.npz"
    runs = [jaxdp.solve(mdp, checkpoint=path, time_limit=0, throw=False) for _ in range(3)]
    assert [int(run.converged.sum()) for run in runs] == [0, 1, 2]
    assert np.allclose(runs[-1].values, -np.outer([1, 2], np.arange(40_000)))
    with pytest.raises(ValueError, match="another model"):
        jaxdp.solve(corridor([1.0, 3.0]), checkpoint=path)


@pytest.mark.parametrize("costs", [1.0, [1.0, 2.0]])
def test_a_deep_model_is_solved_with_devices(costs):

    solution = jaxdp.solve(corridor(costs), devices=jax.devices()[:2])
    assert np.allclose(solution.values, -np.multiply.outer(costs, np.arange(40_000)))


@pytest.mark.slow
def test_a_large_grid_gets_the_same_values_from_the_loop_as_along_its_graph():
    maze = jaxdp.problems.maze(150, 150, discount=1.0)
    swept, ordered = jaxdp.solve(maze), jaxdp.solve(maze, rtol=1e-9)
    assert swept.iterations > 3 >= ordered.iterations
    assert abs(swept.values - ordered.values).max() <= swept.error_bound + ordered.error_bound
