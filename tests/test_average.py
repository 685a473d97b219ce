"""The long-run average reward, against the limiting matrices of all policies."""

import itertools

import numpy as np
import pytest

import jaxdp
from jaxdp import Status, problems
from tests import reference

MEMBERS, STATES, ACTIONS = 200, 5, 2


def gains(p, r, policy):
    """Each state's gain, from the 2**60th power of the lazy chain. The end is one more state."""
    weights = np.eye(p.shape[-2])[policy]
    chain, paid = (weights[..., None] * p).sum(-2), np.where(weights > 0, r, 0).sum(-1)
    chain = np.pad(chain, [(0, 0), (0, 1), (0, 1)])
    missing = 1 - chain.sum(-1)
    chain[..., -1] = np.where(missing > 1e-9, missing, 0)
    limit = (chain + np.eye(chain.shape[-1])) / 2
    for _ in range(60):
        limit = limit @ limit
        limit /= limit.sum(-1, keepdims=True)
    return (limit[..., :-1] * paid[:, None]).sum(-1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bound_holds_and_only_multichain_models_fail(dtype):
    rng = np.random.default_rng(0)
    branching = rng.choice([1, 1, 2, 3], (MEMBERS, 1, 1, 1))
    p, r = reference.random_tables(1, (MEMBERS,), STATES, ACTIONS, branching)
    moves = rng.choice([1, 1, 1e-2, 1e-5], (MEMBERS, 1, 1, 1))
    p = moves * p + (1 - moves) * np.eye(STATES)[:, None]
    p[:20, 0, 0] *= 0.5
    r = (r - rng.choice([0, 2], (MEMBERS, 1, 1))) * 10.0 ** rng.integers(-9, 10, (MEMBERS, 1, 1))
    feasible = (rng.random(r.shape) < 0.8) | (np.arange(ACTIONS) == 0)
    p, r, masks = p.astype(dtype), r.astype(dtype), {"feasible": feasible, "episodic": True}
    mdp = jaxdp.DenseMDP(p, r, 0.5, **masks)

    p, r = reference.effective(p, r, **masks)
    policies = itertools.product(range(ACTIONS), repeat=STATES)
    best = np.max([gains(p, r, np.where(feasible[..., 1], each, 0)) for each in policies], axis=0)
    best[20:, -1] = best[20:, 0]  # these cannot end
    size = abs(np.where(feasible, r, 0)).max((1, 2))

    for options in ({"max_iterations": 1}, {"max_iterations": 3}, {"tol": 1e-30}, {}):
        solution = jaxdp.relative_value_iteration(mdp, throw=False, **options)
        gain, bound = np.asarray(solution.gain), np.asarray(solution.error_bound) + 1e-17 * size
        assert (abs(gain[:, None] - best).max(-1) <= bound).all()
        loss = (best - gains(p, r, np.asarray(solution.policy)))[:, :-1]
        assert (loss.max(-1) <= 2 * bound).all()
        assert np.max(solution.iterations) < 300

    differ = np.ptp(best, axis=-1) > 1e-6 * size
    assert 10 < differ.sum() < MEMBERS / 2
    np.testing.assert_array_equal(solution.status, differ * Status.MULTICHAIN)
    assert (bound <= (1e-4 if dtype == np.float32 else 1e-6) * size)[~differ].all()
    h = np.asarray(solution.values, reference.WIDE)
    defect = (r + (p * h[:, None, None, :]).sum(-1)).max(-1) - h - gain[:, None]
    assert (abs(defect).max(-1) <= bound + 2 * np.finfo(dtype).eps * abs(h).max(-1)).all()


def two_states(transitions, rewards):
    return jaxdp.DenseMDP(np.array(transitions, float)[:, None], np.array(rewards)[:, None], 1)


def test_periodic_slow_and_multichain_pairs():
    alternating = jaxdp.relative_value_iteration(two_states([[0, 1], [1, 0]], [0, 2]))
    np.testing.assert_allclose([alternating.gain, *alternating.values], [1, 0, 1], atol=2e-6)

    sticky = two_states([[1 - 1e-8, 1e-8], [3e-8, 1 - 3e-8]], [0, 4])
    assert abs(jaxdp.relative_value_iteration(sticky).gain - 1) <= 1e-6

    assert jaxdp.relative_value_iteration(two_states(np.eye(2), [3, 3])).gain == 3
    assert jaxdp.relative_value_iteration(two_states(np.eye(2), [0, 0])).gain == 0
    with pytest.raises(jaxdp.ConvergenceError, match="different gains") as failure:
        jaxdp.relative_value_iteration(two_states(np.eye(2), [1, 2]))
    assert failure.value.solution.iterations < 5


def test_forest_whatever_its_padding():
    solution = jaxdp.relative_value_iteration(jaxdp.stack([problems.forest(), problems.forest(5)]))
    np.testing.assert_allclose(solution.gain, [3.24, 4 * 0.9**4], atol=1e-6)
    np.testing.assert_allclose(solution.values[0], [0, 3.6, 7.6, 0, 0], atol=1e-5)


def test_a_long_cycle_given_as_a_function():
    def step(state, action, params):
        return ((state + 1) % 600)[None], np.ones(1), 6.0 * (state < 100) - action

    solution = jaxdp.relative_value_iteration(jaxdp.FunctionMDP(step, 600, 2, 1.0))
    assert abs(solution.gain - 1) <= solution.error_bound <= 1e-6
