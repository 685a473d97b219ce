"""Recover rewards from demonstrations, by maximum-entropy inverse reinforcement learning.

The demonstrator follows the soft-optimal policy of rewards that we never see. We find the rewards
under which its actions are most likely, by differentiating through the solver.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxdp
from jaxdp import problems

jax.config.update("jax_enable_x64", True)

TERRAIN = np.array(
    [
        [0, 0, 1, 0, 0],
        [0, 1, 1, 0, 2],
        [0, 0, 0, 0, 0],
        [2, 0, 1, 1, 0],
        [0, 0, 0, 0, 0],
    ]
).ravel()
# Adding a constant to all rewards changes no behaviour, so grass (0) is fixed at 0.
TRUTH = {"mud": -1.5, "berries": 0.8}
world = problems.grid_world(["....."] * 5, slip=0.2, discount=0.9)
# The centre has one forbidden action, which is never seen and so adds nothing to the loss.
feasible = np.ones((world.num_states, world.num_actions), bool)
feasible[12, 0] = False
world = world.replace(feasible=feasible)


def soft_solution(worth):
    rewards = jnp.append(0.0, worth)[TERRAIN]
    mdp = world.replace(rewards=rewards, reward_per="state")
    return jaxdp.soft_value_iteration(mdp, temperature=1.0)


# How often the demonstrator took each action, in 200 visits to each state.
expert = np.asarray(soft_solution(np.array(list(TRUTH.values()))).policy)
counts = np.random.default_rng(0).multinomial(200, expert)


def surprise(worth):
    return -(counts * soft_solution(worth).log_policy).sum() / counts.sum()


fit = scipy.optimize.minimize(jax.jit(jax.value_and_grad(surprise)), np.zeros(2), jac=True)
for (name, truth), found in zip(TRUTH.items(), fit.x, strict=True):
    print(f"{name}: recovered {found:.2f}, truly {truth}")
assert np.allclose(fit.x, list(TRUTH.values()), atol=0.2)
