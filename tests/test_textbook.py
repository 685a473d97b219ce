"""The sweep-by-sweep tables of Sutton and Barto's chapter 4, all with γ = 1."""

import numpy as np
import pytest

import jaxdp
from jaxdp import problems

UNIFORM = np.full((16, 4), 0.25)
RANDOM_WALK = -np.array([[0, 14, 20, 22], [14, 18, 20, 20], [20, 20, 18, 14], [22, 20, 14, 0]])
STEPS_TO_CORNER = np.add.outer(np.arange(4), np.arange(4)).ravel()


def test_corridor():
    mdp = problems.corridor()
    solution = jaxdp.evaluate_policy(mdp, np.full((4, 2), 0.5), history=3)
    sweeps = [[0, 0, 0], [-1, -1, -1], [-1.5, -2, -2], [-2, -2.75, -3]]
    np.testing.assert_array_equal(solution.history[:, 1:], sweeps)
    np.testing.assert_array_equal(solution.residuals, [1, 1, 1])
    np.testing.assert_allclose(solution.values, [0, -6, -10, -12], atol=1e-6)
    np.testing.assert_array_equal(jaxdp.greedy_policy(mdp, solution.values)[1:], 0)


@pytest.mark.slow
def test_small_grid():
    mdp = problems.small_grid()
    synchronous = jaxdp.evaluate_policy(mdp, UNIFORM, theta=1e-4, history=3)
    in_place = jaxdp.evaluate_policy(mdp, UNIFORM, theta=1e-4, in_place=True)
    for solution in (synchronous, in_place):
        assert abs(solution.values - RANDOM_WALK.ravel()).max() <= solution.error_bound < 1e-2
    assert in_place.iterations < 0.7 * synchronous.iterations
    np.testing.assert_array_equal(synchronous.history[2, [1, 4, 11, 14]], -1.75)

    policy = np.asarray(jaxdp.greedy_policy(mdp, synchronous.history[3]))
    reached = np.asarray(mdp.transitions)[np.arange(16), policy].argmax(-1)
    steps = np.minimum(STEPS_TO_CORNER, STEPS_TO_CORNER[::-1])
    np.testing.assert_array_equal(steps[reached][1:-1], steps[1:-1] - 1)


def test_shortest_paths_are_exact_after_six_sweeps():
    solution = jaxdp.value_iteration(problems.shortest_path_grid(), history=7)
    expected = -np.minimum(STEPS_TO_CORNER, np.arange(8)[:, None])
    np.testing.assert_array_equal(solution.history, expected)
    np.testing.assert_array_equal(solution.residuals, [1] * 6 + [0])


def test_action_values_with_and_without_discount():
    solution = jaxdp.q_value_iteration(problems.corridor(discount=[1, 0.5]))
    expected = [[[-1, -3], [-2, -4], [-3, -4]], [[-1, -1.75], [-1.5, -1.875], [-1.75, -1.875]]]
    np.testing.assert_allclose(solution.q[:, 1:], expected, atol=1e-6)


def test_history_holds_plain_iterates_beyond_the_end_of_the_solve():
    mdp = jaxdp.DenseMDP([[[1.0]]], [[1.0]], 0.5)
    solution = jaxdp.value_iteration(mdp, history=3, initial_values=[10])
    assert solution.iterations == 1 and solution.values == 2
    np.testing.assert_array_equal(solution.history[:, 0], [10, 6, 4, 3])
