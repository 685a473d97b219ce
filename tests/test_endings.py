"""What the end of an episode pays stays with that outcome, wherever the model goes."""

import gymnasium
import jax
import numpy as np
import pytest

import jaxdp

# State 0 stays and pays 1 with chance 3/4, or else ends and pays -8. State 1 leads to it.
GAMBLE = {
    0: {0: [(0.75, 0, 1.0, False), (0.25, 1, -8.0, True)]},
    1: {0: [(1.0, 0, 0.0, False)]},
}


def worth(stays, discount):
    return (stays - 8 * (1 - stays)) / (1 - discount * stays)


def reloaded(mdp, path):
    jaxdp.save(path / "model.npz", mdp)
    return jaxdp.load(path / "model.npz")


def with_a_long_row(discount):
    """The gamble among enough states to be stored as compressed rows."""
    table = {s: {0: [(1.0, 0, 0.0, False)]} for s in range(400)} | GAMBLE
    table[2] = {a: [(1 / 400, t, 0.0, False) for t in range(400)] for a in range(50)}
    return jaxdp.from_gymnasium(table, discount)


FORMS = {
    "as read": lambda mdp, _: mdp,
    "dense": lambda mdp, _: mdp.to_dense(),
    "saved": reloaded,
    "replaced": lambda mdp, _: mdp.replace(terminal=np.zeros(mdp.num_states, bool)),
    "rebuilt": lambda mdp, _: jaxdp.DenseMDP(**mdp.to_dense().arguments()),
    "stacked": lambda mdp, _: jaxdp.stack([jaxdp.problems.forest(), mdp])[1],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("long", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_outcome_pays_its_own_reward(form, long, tmp_path):
    mdp = FORMS[form](with_a_long_row(0.9) if long else jaxdp.from_gymnasium(GAMBLE, 0.9), tmp_path)
    solution = jaxdp.solve(mdp)
    assert abs(solution.values[0] - worth(0.75, 0.9)) <= solution.error_bound
    run = jaxdp.simulate(mdp, solution, 0, episodes=200, steps=1, record=True)
    assert set(np.ravel(run.rewards).tolist()) == {1, -8}


def test_without_a_discount_and_as_costs():
    for minimize in False, True:
        solution = jaxdp.solve(jaxdp.from_gymnasium(GAMBLE, 1.0, minimize=minimize))
        assert abs(solution.values[0] - worth(0.75, 1)) <= solution.error_bound


@pytest.mark.parametrize(("optimistic", "stays"), [(False, 0.65), (True, 0.85)])
def test_a_robust_solve_moves_probability_to_or_from_the_ending(optimistic, stays):
    mdp = jaxdp.from_gymnasium(GAMBLE, 0.5)
    solution = jaxdp.robust_value_iteration(mdp, l1=0.2, optimistic=optimistic)
    assert abs(solution.values[0] - worth(stays, 0.5)) <= solution.error_bound
    assert jaxdp.solve(solution.worst_case).values[0] == pytest.approx(worth(stays, 0.5), abs=1e-5)


def test_a_model_paid_by_action_keeps_its_payment_in_a_batch_paid_by_transition():
    leaking = jaxdp.DenseMDP([[[0.5]]], [[3.0]], 0.9, episodic=True)
    batch = jaxdp.stack([leaking, jaxdp.from_gymnasium(GAMBLE, 0.9)])
    solution = jaxdp.solve(batch)
    np.testing.assert_allclose(solution.values[:, 0], [3 / 0.55, worth(0.75, 0.9)], atol=1e-6)
    run = jaxdp.simulate(batch, solution, 0, episodes=200, steps=1, record=True)
    assert [set(np.ravel(paid).tolist()) for paid in run.rewards] == [{3}, {1, -8}]


def test_the_slippery_cliff_pays_only_what_the_environment_does():
    mdp = jaxdp.from_gymnasium(gymnasium.make("CliffWalking-v1", is_slippery=True), 0.9)
    right = np.ones(48, int)
    run = jaxdp.simulate(mdp, right, 30, episodes=200, steps=1, record=True)
    assert set(np.ravel(run.rewards).tolist()) == {-1, -100}


def test_the_derivative_is_the_discounted_chance_of_ending():
    mdp = jaxdp.from_gymnasium(GAMBLE, 0.9)
    with jax.enable_x64(True):
        value = lambda paid: jaxdp.solve(mdp.replace(ending_rewards=paid)).values[0]  # noqa: E731
        assert jax.grad(value)(mdp.ending_rewards)[0, 0] == pytest.approx(0.25 / (1 - 0.9 * 0.75))


def test_rewards_are_not_replaced_without_the_endings():
    mdp = jaxdp.from_gymnasium(GAMBLE, 0.9)
    with pytest.raises(ValueError, match="also pays ending_rewards"):
        mdp.replace(rewards=2 * mdp.rewards)
    assert mdp.replace(rewards=np.ones((2, 1)), reward_per="action").ending_rewards is None
    with pytest.raises(ValueError, match="needs episodic=True"):
        jaxdp.DenseMDP([[[1.0]]], [[1.0]], 0.9, ending_rewards=[[1.0]])
    with pytest.raises(ValueError, match="must be finite"):
        mdp.replace(ending_rewards=[[np.nan], [0.0]])
