"""Backward induction, against the recursion in extended precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxdp
from jaxdp import problems
from tests import reference
from tests.test_bounds import ACTIONS, STATES, varied_batch


def induct(p, rewards, discount, last, policy=None):
    values = [np.asarray(last, reference.WIDE)]
    for time in reversed(range(len(rewards))):
        expected = (p * values[0][..., None, None, :]).sum(-1)
        q = rewards[time] + np.asarray(discount)[..., None, None] * expected
        chosen = q.argmax(-1) if policy is None else policy[..., time, :]
        values.insert(0, np.take_along_axis(q, chosen[..., None], -1)[..., 0])
    return np.stack(values, -2)


def test_forest():
    solution = jaxdp.backward_induction(problems.forest(), 3)
    np.testing.assert_allclose(solution.values[[0, 3]], [[2.6973, 5.9373, 9.9373], [0, 0, 0]])
    np.testing.assert_array_equal(solution.policy, [[0, 0, 0], [0, 0, 0], [0, 1, 0]])
    first = jaxdp.backward_induction(problems.forest(), 3, first_stage_only=True)
    np.testing.assert_array_equal(first.values, solution.values[0])
    np.testing.assert_array_equal(first.policy, solution.policy[0])
    nothing = jaxdp.backward_induction(problems.forest(), 0, terminal_values=[1, 2, 3])
    assert nothing.values.tolist() == [[1, 2, 3]] and nothing.policy.shape == (0, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "staged"), [(np.float32, False), (np.float64, True)])
def test_bound_holds_at_every_stage(dtype, staged):
    mdp, (p, r, discount), _ = varied_batch(dtype)
    discount = np.where(discount == 0.5, 1, discount)
    rng, horizon, terminal = np.random.default_rng(0), 60, np.asarray(mdp.terminal)
    last, rewards, given = rng.normal(size=STATES).astype(dtype), [r] * horizon, None
    if staged:
        given = rng.normal(size=(horizon, STATES, ACTIONS))
        given[::2, :, 0] = -np.inf
        rewards = np.where(terminal[..., None] | (r == -np.inf), r, given[:, None])
    mdp = mdp.replace(discount=discount)
    solution = jaxdp.backward_induction(mdp, horizon, terminal_values=last, rewards=given)

    problem = p, rewards, discount, last * ~terminal
    best, bound = induct(*problem), np.asarray(solution.error_bound)
    assert solution.values.dtype == dtype
    assert staged or np.median(solution.iterations) < horizon
    assert (abs(np.asarray(solution.values) - best).max((1, 2)) <= bound).all()
    assert ((best - induct(*problem, np.asarray(solution.policy))).max((1, 2)) <= 2 * bound).all()


def test_a_turnpike_makes_a_billion_stages_cheap():
    mdp = problems.forest(discount=[0.9, 1])
    solution = jaxdp.backward_induction(mdp, 10**9, first_stage_only=True)
    assert (solution.iterations < 10).all()
    expected = [[26.244, 29.484, 33.484], 3.24e9 + np.array([-6.39, -2.79, 1.21])]
    assert (abs(solution.values - expected).max(-1) <= solution.error_bound).all()
    assert (solution.error_bound < [1e-10, 1e-3]).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_long_float32_horizons_stay_accurate_and_differentiable():
    def total(reward):
        # Two states that never meet, so that no turnpike shortens the recursion.
        stay = np.eye(2, dtype=np.float32)[:, None].repeat(2, axis=1)
        mdp = jaxdp.DenseMDP(stay, reward, 1.0, reward_per="action")
        return jaxdp.backward_induction(mdp, 100_000, first_stage_only=True).values[0]

    rewards = np.array([[[0.1, -np.inf], [0, 0]], [[0.1, 0.3], [0, 0]]], np.float32)
    np.testing.assert_allclose(total(rewards[0]), 1e4, rtol=1e-6)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(rewards)
    np.testing.assert_allclose(values, [1e4, 3e4], rtol=1e-6)
    np.testing.assert_array_equal(slopes, [[[1e5, 0], [0, 0]], [[0, 1e5], [0, 0]]])


def test_derivatives_of_a_batch_match_differences():
    def total(x):
        mdp = problems.forest(fire=x[:2], discount=x[2])
        return jaxdp.backward_induction(mdp, 4, terminal_values=x[3:]).values.sum()

    def expected(x):
        mdp = problems.forest(fire=x[:2], discount=x[2])
        return induct(mdp.transitions, [mdp.rewards] * 4, x[2], np.tile(x[3:], (2, 1))).sum()

    x = np.array([0.1, 0.6, 0.9, 1.0, 2.3, 0.5])
    differences = [(expected(x + step) - expected(x - step)) / 2e-6 for step in 1e-6 * np.eye(6)]
    with jax.enable_x64(True):
        slopes = np.asarray(jax.jit(jax.grad(total))(x))
    np.testing.assert_allclose(slopes, np.array(differences, float), rtol=1e-6)


HORIZON = 5
TABLES, PAID = reference.random_tables(7, (HORIZON, 2), 6, 3)
PAID[1::2, :, :, 0] = -np.inf
DISCOUNTS = np.array([0.9, 1, 0.5, 1, 0.8])
ENDS = np.arange(6) == np.arange(HORIZON)[:, None]  # a state is terminal at one stage only


def life(dtype=np.float64, sign=1, paid=PAID):
    """A batch of two models for each stage."""
    stages = zip(TABLES.astype(dtype), (sign * paid).astype(dtype), DISCOUNTS, ENDS, strict=True)
    return [jaxdp.DenseMDP(p, r, g, terminal=end, minimize=sign < 0) for p, r, g, end in stages]


def through_life(temperature=0, policy=None, dtype=np.float64, paid=PAID):
    """Values ``[2, HORIZON + 1, S]`` and action values, from terminal values of 1."""
    values, q = [np.ones((2, 6), reference.WIDE) * ~ENDS[-1]], []
    for time in reversed(range(HORIZON)):
        p, r = reference.effective(TABLES[time].astype(dtype), paid[time].astype(dtype), ENDS[time])
        q.insert(0, r + DISCOUNTS[time] * (p * values[0][:, None, None]).sum(-1))
        top = q[0].max(-1)
        if policy is not None:
            weights = policy[:, time] / policy[:, time].sum(-1, keepdims=True, dtype=reference.WIDE)
            logs = np.log(np.where(weights > 0, weights, 1))
            top = (weights * (np.where(weights > 0, q[0], 0) - temperature * logs)).sum(-1)
        elif temperature:
            top += temperature * np.log(np.exp((q[0] - top[..., None]) / temperature).sum(-1))
        values.insert(0, top * ~ENDS[time])
    return np.stack(values, 1), np.stack(q, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "sign", "temperature", "given"),
    [
        (np.float64, 1, None, None),
        (np.float32, -1, 0.25, None),
        (np.float64, -1, None, "actions"),
        (np.float32, 1, None, "chances"),
        (np.float64, 1, 2.0, "chances"),
    ],
)
def test_a_model_for_each_stage(dtype, sign, temperature, given):
    chances = scipy.special.softmax(PAID.swapaxes(0, 1), -1).astype(dtype)
    chances = np.eye(3)[chances.argmax(-1)] if given == "actions" else chances
    policy = {None: None, "actions": chances.argmax(-1), "chances": chances}[given]
    values, q = through_life(temperature or 0, chances if given else None, dtype)
    # The tolerance sends float32 through its second try, in float64.
    options = {"temperature": temperature, "policy": policy, "tol": 2e-6}
    solution = jaxdp.backward_induction(life(dtype, sign), terminal_values=[sign] * 6, **options)
    bound = np.asarray(solution.error_bound)
    assert (abs(sign * np.asarray(solution.values) - values).max((1, 2)) <= bound).all()
    live = np.broadcast_to(~ENDS, (2, HORIZON, 6))
    if temperature:
        np.testing.assert_allclose(sign * np.asarray(solution.q)[live], q[live], atol=bound.max())
        best = scipy.special.softmax(np.float64(q) / temperature, -1)
        policy = policy if given else best
        np.testing.assert_allclose(np.exp(solution.log_policy)[live], policy[live], rtol=1e-5)
    policy = q.argmax(-1) if policy is None else policy
    np.testing.assert_allclose(np.asarray(solution.policy)[live], policy[live], rtol=1e-5)


@pytest.mark.slow
def test_soft_stages_approach_the_infinite_horizon():
    forest = problems.forest()
    plan = jaxdp.backward_induction(forest, 400, temperature=0.5)
    endless = jaxdp.soft_value_iteration(forest, 0.5, tol=1e-11)
    first = jaxdp.backward_induction(forest, 400, temperature=0.5, first_stage_only=True)
    assert plan.iterations < 100 and plan.policy.shape == (400, 3, 2)
    for name in "values", "q", "log_policy":
        np.testing.assert_allclose(getattr(plan, name)[0], getattr(endless, name), atol=1e-10)
        np.testing.assert_allclose(getattr(first, name), getattr(endless, name), atol=1e-10)
    ahead = np.einsum("sau,tu->tsa", forest.transitions, plan.values[1:])
    np.testing.assert_allclose(plan.q, forest.rewards + 0.9 * ahead, atol=1e-10)


def test_a_likelihood_by_stage_has_a_derivative():
    counts = np.where(np.isfinite(PAID) & ~ENDS[:, None, :, None], 2, 0).swapaxes(0, 1)
    move = np.random.default_rng(0).normal(size=PAID.shape)

    def likelihood(t):
        models = life(paid=PAID + t * move)
        plan = jaxdp.backward_induction(models, temperature=1 + t, terminal_values=np.ones(6))
        return (counts * plan.log_policy).sum() + plan.q[0, 0, 1, 1]

    def expected(t):
        q = np.float64(through_life(1 + t, paid=PAID + t * move)[1])
        logs = scipy.special.log_softmax(q / (1 + t), -1)
        return 2 * logs[counts > 0].sum() + q[0, 0, 1, 1]

    with jax.enable_x64(True):
        slope = jax.jit(jax.grad(likelihood))(jnp.zeros(()))
    assert float(slope) == pytest.approx((expected(1e-6) - expected(-1e-6)) / 2e-6, rel=1e-6)


@pytest.mark.slow
def test_a_plan_earns_its_values_when_simulated():
    plan = jaxdp.backward_induction(life())
    run = jaxdp.simulate(life(), plan, 2, episodes=20_000)
    assert (abs(run.mean_return - plan.values[:, 0, 2]) < 4 * run.standard_error).all()
    forest = problems.forest()
    plan = jaxdp.backward_induction(forest, 3)
    run = jaxdp.simulate(forest, plan.policy, 1, episodes=20_000, by_stage=True)
    assert abs(run.mean_return - 5.9373) < 4 * run.standard_error
    again = jaxdp.backward_induction(forest, 3, policy=plan.policy)
    np.testing.assert_allclose(again.values, plan.values)
    cutting = jaxdp.backward_induction(forest, 2, policy=[1, 1, 1])
    assert cutting.values[0].tolist() == [0, 1, 2] and cutting.policy.shape == (2, 3)


def test_the_distribution_at_each_stage():
    forest = problems.forest()
    shares = jaxdp.occupancy(forest, jaxdp.backward_induction(forest, 3), 0)
    np.testing.assert_allclose(
        shares, [[1, 0, 0], [0.1, 0.9, 0], [0.1, 0.09, 0.81], [0.181, 0.09, 0.729]]
    )

    # The pairs' chances times their discounted rewards add up to the value, less its entropy.
    plan = jaxdp.backward_induction(life(), temperature=0.5)
    pairs = jaxdp.occupancy(life(), plan, 2, per_action=True)
    paid = np.where(np.isfinite(PAID), PAID, 0).swapaxes(0, 1) - 0.5 * plan.log_policy
    earned = (pairs * paid).sum((2, 3)) @ np.cumprod([1, *DISCOUNTS[:-1]])
    np.testing.assert_allclose(earned, plan.values[:, 0, 2])
    np.testing.assert_allclose(jaxdp.occupancy(life(), plan, 2).sum(-1), 1)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["then", "discount_per"])
def test_structured_models_agree_with_their_tables(form):
    p, r, rng = TABLES[0, 0], PAID[0, 0], np.random.default_rng(1)
    if form == "then":
        successors = np.arange(18).reshape(6, 3, 1)
        discounts = np.full(6, 0.9)
        mdp = jaxdp.SparseMDP(successors, np.ones((6, 3, 1)), r, 0.9, then=p.reshape(18, 6))
    else:
        discounts = np.array([1.05, 0.5, 0.9, 0.6, 0.7, 0.8])
        mdp = jaxdp.DenseMDP(p, r, discounts, discount_per="state")
    values = [np.zeros(6)]
    for _ in range(200):
        q = r + discounts[:, None] * (p @ values[0])
        values.insert(0, scipy.special.logsumexp(q, -1))
    np.testing.assert_allclose(jaxdp.soft_value_iteration(mdp, 1.0).q, q, atol=1e-6)
    for models, horizon in (mdp, 200), ([mdp, mdp.replace(rewards=r)] * 20, 40):
        plan = jaxdp.backward_induction(models, horizon, temperature=1.0)
        assert abs(plan.values - values[-1 - horizon :]).max() <= plan.error_bound < 1e-9

    policy, start = scipy.special.softmax(q, -1), rng.dirichlet(np.ones(6))
    chain = np.einsum("sa,sat->st", policy, p)
    inverse = np.linalg.inv(np.eye(6) - discounts[:, None] * chain)
    np.testing.assert_allclose(jaxdp.transition_matrix(mdp, policy), chain)
    np.testing.assert_allclose(jaxdp.successor_representation(mdp, policy), inverse)
    np.testing.assert_allclose(jaxdp.occupancy(mdp, policy, start), start @ inverse)
    shares = jaxdp.stationary_distribution(mdp, policy)
    np.testing.assert_allclose(shares @ chain, shares)
    for models in mdp, [mdp, mdp]:
        shares = jaxdp.occupancy(models, [policy] * 2, start, by_stage=True)
        np.testing.assert_allclose(shares[2], start @ chain @ chain)


def test_stages_are_never_mistaken_for_a_batch():
    forest, policy = problems.forest(), np.zeros((3, 3), int)
    for call in (
        lambda: jaxdp.simulate(forest, policy, 0, steps=3),
        lambda: jaxdp.occupancy(forest, policy, 0),
        lambda: jaxdp.simulate(forest, policy, 0, steps=2, seed=[0, 1, 2]),
        lambda: jaxdp.backward_induction(problems.forest(discount=[0.9] * 3), 3, policy=policy),
    ):
        with pytest.raises(ValueError, match="batch of 3 policies or one for each of 3 stages"):
            call()
    with pytest.raises(ValueError, match=r"axis of 4 stages.*by_stage=False"):
        jaxdp.backward_induction(forest, 4, policy=policy)
    assert jaxdp.simulate(forest, policy, 0, steps=3, by_stage=False).returns.shape == (3, 1)
    with pytest.raises(ValueError, match="action 0 at stage 1, state 0, where it is not feasible"):
        jaxdp.backward_induction(life(), policy=np.zeros(6, int))
    with pytest.raises(ValueError, match="stage 0 has 3 states"):
        jaxdp.backward_induction([forest, problems.forest(4)])
    with pytest.raises(ValueError, match="the list has 2 models"):
        jaxdp.backward_induction([forest, forest], 3)


def test_failure_is_loud():
    with pytest.raises(jaxdp.ConvergenceError, match="overflow"):
        jaxdp.backward_induction(problems.forest(wait_reward=1e308), 3)
    with pytest.raises(jaxdp.ConvergenceError, match="stalled"):
        jaxdp.backward_induction(problems.forest(), 3, tol=1e-30)


@pytest.mark.parametrize(
    ("horizon", "options", "message"),
    [
        (-1, {}, "horizon must be an integer from 0"),
        (2.5, {}, "horizon must be one integer"),
        (0, {"first_stage_only": True}, "from 1"),
        (2, {"rewards": np.zeros((3, 2))}, r"\[..., horizon, S, A\]"),
        (2, {"rewards": np.full((2, 3, 2), np.nan)}, "stage 0, state 0"),
        (2, {"terminal_values": [0, np.inf, 0]}, "at state 1"),
        (2**31 - 2, {"terminal_values": np.zeros((10_000, 3))}, "first_stage_only"),
    ],
)
def test_bad_input_is_refused(horizon, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxdp.backward_induction(problems.forest(), horizon, **options)
