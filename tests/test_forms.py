"""The same problem in all three forms gives the same answer from every solver."""

import functools

import numpy as np
import pytest

import jaxdp
from jaxdp.models import generated
from tests import reference

S, A = 9, 2
CHANCES = np.array([0.5, 0.3, 0.2])


def step(state, action, params):
    successors = (2 * state + action + np.array([0, 1, 4])) % S
    return successors, CHANCES, (state % 4) * (1.0 - action) + 1.25 * action


SUCCESSORS = step(np.arange(S)[:, None, None], np.arange(A)[:, None], None)[0]
REWARDS = step(np.arange(S)[:, None, None], np.arange(A)[:, None], None)[2][..., 0]
TRANSITIONS = (np.eye(S)[SUCCESSORS] * CHANCES[:, None]).sum(2)

OPTIMISERS = [
    jaxdp.solve,
    jaxdp.value_iteration,
    jaxdp.policy_iteration,
    jaxdp.modified_policy_iteration,
    jaxdp.q_value_iteration,
    jaxdp.async_value_iteration,
]
OTHERS = [
    functools.partial(jaxdp.evaluate_policy, policy=np.full((S, A), 0.5)),
    functools.partial(jaxdp.backward_induction, horizon=5),
    functools.partial(jaxdp.soft_value_iteration, temperature=0.3),
    jaxdp.relative_value_iteration,
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", OPTIMISERS + OTHERS, ids=lambda f: getattr(f, "func", f).__name__
)
def test_forms_agree(solver, monkeypatch):
    monkeypatch.setattr(generated, "_CACHE_BYTES", 0)  # or it would be made into a table
    dense = solver(jaxdp.DenseMDP(TRANSITIONS, REWARDS, 0.9))
    if solver in OPTIMISERS:
        expected = reference.optimal_values(TRANSITIONS, REWARDS, 0.9)
        assert abs(dense.values - expected).max() <= dense.error_bound
    for mdp in (
        jaxdp.SparseMDP(SUCCESSORS, np.broadcast_to(CHANCES, (S, A, 3)), REWARDS, 0.9),
        jaxdp.FunctionMDP(step, S, A, 0.9),
    ):
        solution = solver(mdp)
        np.testing.assert_allclose(solution.values, dense.values, atol=1e-5)
        np.testing.assert_allclose(solution.policy, dense.policy, atol=1e-5)
