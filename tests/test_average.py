"""The long-run average reward, against the limiting matrices of all policies."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import problems
from jaxdp.models import generated
from tests import reference

MEMBERS, STATES, ACTIONS = 200, 5, 2


def gains(p, r, policy, durations):
    """Each state's gain, from the 2**60th power of the lazy chain. The end is one more state."""
    weights = np.eye(p.shape[-2])[policy] if policy.dtype.kind == "i" else policy
    chain = np.pad((weights[..., None] * p).sum(-2), [(0, 0), (0, 1), (0, 1)])
    paid = np.pad((weights * np.where(weights > 0, r, 0)).sum(-1), [(0, 0), (0, 1)])
    times = np.pad((weights * durations).sum(-1), [(0, 0), (0, 1)], constant_values=1)
    missing = 1 - chain.sum(-1)
    chain[..., -1] = np.where(missing > 1e-9, missing, 0)
    limit = (chain + np.eye(chain.shape[-1])) / 2
    for _ in range(60):
        limit = limit @ limit
        limit /= limit.sum(-1, keepdims=True)
    # The ratio holds within a closed class, and other states take the mean over where they end.
    ratios = (limit @ paid[..., None]) / (limit @ times[..., None])
    return (limit @ ratios)[..., :-1, 0]


def random_models(dtype):
    """Periodic, slow, episodic and multichain models, with rewards of every size."""
    rng = np.random.default_rng(0)
    branching = rng.choice([1, 1, 2, 3], (MEMBERS, 1, 1, 1))
    p, r = reference.random_tables(1, (MEMBERS,), STATES, ACTIONS, branching)
    moves = rng.choice([1, 1, 1e-2, 1e-5], (MEMBERS, 1, 1, 1))
    p = moves * p + (1 - moves) * np.eye(STATES)[:, None]
    p[:20, 0, 0] *= 0.5
    p[10:80, 3:] = np.eye(STATES)[3:, None]  # so that other states can end up in either
    r = (r - rng.choice([0, 2], (MEMBERS, 1, 1))) * 10.0 ** rng.integers(-9, 10, (MEMBERS, 1, 1))
    feasible = (rng.random(r.shape) < 0.8) | (np.arange(ACTIONS) == 0)
    return p.astype(dtype), r.astype(dtype), {"feasible": feasible, "episodic": True}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "timed"), [(np.float32, False), (np.float64, True)])
def test_bound_holds_for_every_state(dtype, timed):
    p, r, masks = random_models(dtype)
    sign, feasible = -1 if timed else 1, masks["feasible"]
    mdp = jaxdp.DenseMDP(p, sign * r, 0.5, minimize=timed, **masks)
    times = 10 ** np.random.default_rng(1).uniform(-1, 1, r.shape) if timed else np.ones(r.shape)
    given = {"durations": np.where(feasible, times, 0)} if timed else {}

    p, r = reference.effective(p, r, **masks)
    policies = itertools.product(range(ACTIONS), repeat=STATES)
    each = [gains(p, r, np.where(feasible[..., 1], actions, 0), times) for actions in policies]
    best, size = np.max(each, axis=0), abs(np.where(feasible, r / times, 0)).max((1, 2))

    limits = [{"max_iterations": count} for count in (1, 3, 5)]
    for options in (*limits, {"tol": 1e-30}, {}):
        solution = jaxdp.relative_value_iteration(mdp, throw=False, **given, **options)
        found, gain = sign * np.asarray(solution.gains), sign * np.asarray(solution.gain)
        bound = np.asarray(solution.error_bound) + 1e-17 * size
        assert (abs(found - best).max(-1) <= bound).all()
        assert not (abs(gain[:, None] - best).max(-1) > bound).any()
        loss = best - gains(p, r, np.asarray(solution.policy), times)
        assert (loss.max(-1) <= 2 * bound).all()
        assert np.max(solution.iterations) < 300

    differ = np.ptp(best, axis=-1) > 1e-6 * size
    assert MEMBERS / 4 < differ.sum() < MEMBERS * 3 / 4
    assert np.all(solution.converged)
    np.testing.assert_array_equal(np.isnan(gain), differ)
    assert (bound <= (1e-4 if dtype == np.float32 else 1e-6) * size).all()
    h = sign * np.asarray(solution.values, reference.WIDE)
    defects = (r + (p * h[:, None, None, :]).sum(-1) - h[..., None]) / times - found[..., None]
    defect = np.take_along_axis(defects, np.asarray(solution.policy)[..., None], -1)[..., 0]
    slack = 32 * np.finfo(dtype).eps * abs(h).max(-1) / times.min()
    assert (abs(defect).max(-1) <= bound + slack).all()


def two_states(transitions, rewards):
    return jaxdp.DenseMDP(np.array(transitions, float)[:, None], np.array(rewards)[:, None])


@pytest.mark.slow
def test_periodic_slow_and_multichain_pairs():
    alternating = jaxdp.relative_value_iteration(two_states([[0, 1], [1, 0]], [0, 2]))
    np.testing.assert_allclose([alternating.gain, *alternating.values], [1, 0, 1], atol=2e-6)

    sticky = two_states([[1 - 1e-8, 1e-8], [3e-8, 1 - 3e-8]], [0, 4])
    assert abs(jaxdp.relative_value_iteration(sticky).gain - 1) <= 1e-6

    assert jaxdp.relative_value_iteration(two_states(np.eye(2), [3, 3])).gain == 3
    assert jaxdp.relative_value_iteration(two_states(np.eye(2), [0, 0])).gain == 0
    apart = jaxdp.relative_value_iteration(two_states(np.eye(2), [1, 2]))
    np.testing.assert_allclose([apart.gain, *apart.gains], [np.nan, 1, 2])
    assert apart.iterations < 5


def test_forest_whatever_its_padding():
    solution = jaxdp.relative_value_iteration(jaxdp.stack([problems.forest(), problems.forest(5)]))
    np.testing.assert_allclose(solution.gain, [3.24, 4 * 0.9**4], atol=1e-6)
    np.testing.assert_allclose(solution.values[0], [0, 3.6, 7.6, 0, 0], atol=1e-5)


def test_a_long_cycle_given_as_a_function():
    def step(state, action, params):
        return ((state + 1) % 600)[None], np.ones(1), 6.0 * (state < 100) - action

    solution = jaxdp.relative_value_iteration(jaxdp.FunctionMDP(step, 600, 2, 1.0))
    assert abs(solution.gain - 1) <= solution.error_bound <= 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("mixed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_given_policy(mixed):
    p, r, masks = random_models(np.float64)
    rng = np.random.default_rng(2)
    times, weights = rng.uniform(0.1, 3, r.shape), rng.random(r.shape) * masks["feasible"]
    policy = weights / weights.sum(-1, keepdims=True) if mixed else weights.argmax(-1)
    mdp = jaxdp.DenseMDP(p, r, 0.5, **masks)
    solution = jaxdp.relative_value_iteration(mdp, policy=policy, durations=times)
    expected = gains(*reference.effective(p, r, **masks), policy, times)
    slack = 1e-17 * abs(r).max((1, 2))
    assert (abs(solution.gains - expected).max(-1) <= solution.error_bound + slack).all()
    np.testing.assert_allclose(solution.policy, policy)


def ruin(state, action, size):
    """A fair walk, by one or two places, between two ends that pay 0 and 1 for ever."""
    stride = (1 + action) * (state > 0) * (state < size)
    successors = jnp.clip(state + stride * jnp.array([-1, 1]), 0, size)
    return successors, jnp.full(2, 0.5), 1.0 * (state == size)


@pytest.mark.slow
def test_gamblers_ruin_as_a_function_under_jit_and_vmap(monkeypatch):
    monkeypatch.setattr(generated, "_CACHE_BYTES", 0)  # or it would be made into a table
    mdp = jaxdp.FunctionMDP(lambda state, action, _: ruin(state, action, 4), 5, 2, 1.0)
    times = np.float32([1, 2])[:, None, None] * np.ones((5, 2), np.float32)
    solve = jax.jit(jax.vmap(lambda t: jaxdp.relative_value_iteration(mdp, durations=t)))
    solution = jax.device_get(solve(times))
    # v1 = v3 / 2 by the long stride, v2 = (v1 + v3) / 2 and v3 = (v2 + 1) / 2 by the short one.
    expected = np.array([0, 0.4, 0.6, 0.8, 1]) / [[1], [2]]
    assert (abs(solution.gains - expected).max(-1) <= solution.error_bound).all()
    assert np.isnan(solution.gain).all()
    np.testing.assert_array_equal(solution.policy[:, 1:4], [[1, 0, 0]] * 2)


@pytest.mark.slow
def test_uneven_rows_and_actions():
    """Each state has an action of its own, to leave a ring that pays 1 for a trap that pays 2."""
    size = 300
    ring, numbers = np.arange(size - 2), np.arange(size)
    stay, leave = np.eye(size)[np.r_[np.roll(ring, -1), -2, -1]], np.zeros((size - 2, size))
    leave[:, -2:], leave[7] = [0.75, 0.25], np.r_[np.full(size - 2, 0.2 / (size - 2)), 0.2, 0.6]
    pairs = {"states": np.r_[numbers, ring], "actions": np.r_[0 * numbers, 1 + ring]}
    rewards = np.r_[np.ones(size - 2), 0, 2, 50 + ring]
    mdp = jaxdp.SparseMDP.from_scipy(np.vstack([stay, leave]), rewards, 1, **pairs)
    solution = jaxdp.relative_value_iteration(mdp, durations=np.full((size, size - 1), 2.0))
    assert abs(solution.gains - np.r_[[0.75] * (size - 2), 0, 1]).max() <= solution.error_bound
    assert np.flatnonzero(solution.policy).tolist() == [7]


@pytest.mark.slow
def test_one_gain_although_the_episode_could_end():
    mdp = jaxdp.DenseMDP([np.eye(2), np.eye(2)], [[3, 9], [0, 0]], terminal=[False, True])
    solution = jaxdp.relative_value_iteration(mdp)
    np.testing.assert_allclose([solution.gain, *solution.gains], [3, 3, 0])


@pytest.mark.slow
def test_a_better_class_that_takes_1e14_steps_to_reach():
    transitions = np.array([[[1 - 1e-14, 1e-14, 0], [0, 0, 1]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2])
    solution = jaxdp.relative_value_iteration(jaxdp.DenseMDP(transitions, [[0, 9], [2, 2], [1, 1]]))
    assert abs(solution.gains - [2, 2, 1]).max() <= solution.error_bound <= 1e-6
    assert solution.policy[0] == 0


def test_bad_durations():
    mdp = two_states([[0, 1], [1, 0]], [0, 2])
    with pytest.raises(ValueError, match="state 1, action 0 is 0; durations must be positive"):
        jaxdp.relative_value_iteration(mdp, durations=[[1], [0]])
    with pytest.raises(ValueError, match=r"durations has shape \(2,\)"):
        jaxdp.relative_value_iteration(mdp, durations=[1, 2])
