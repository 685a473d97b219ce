"""Generalised policy iteration, written with the public operators."""

import numpy as np

import jaxdp
from jaxdp import problems

mdp = problems.robot()
values = np.zeros(mdp.num_states)

for rounds in range(1, 100):
    policy = jaxdp.greedy_policy(mdp, values)
    # Evaluate roughly while the policy is poor, and more carefully as it settles.
    for _ in range(2 * rounds):
        values = jaxdp.bellman_backup(mdp, values, policy)
    error_bound = abs(jaxdp.bellman_backup(mdp, values) - values).max() / (1 - mdp.discount)
    print(f"round {rounds}: the error is at most {error_bound:.1e}")
    if error_bound < 1e-6:
        break

print(values.reshape(3, 4).round(3))
print("distance from jaxdp.solve:", abs(values - jaxdp.solve(mdp, tol=1e-10).values).max())
