"""Estimate the costs in Rust's bus engine model from simulated decisions.

Each month a manager keeps or replaces each engine, with a Gumbel shock to either cost. The chance
of each choice is then the soft policy at temperature 1, and the likelihood is differentiable.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxdp
from jaxdp import problems

jax.config.update("jax_enable_x64", True)

TRUTH = {"replacement_cost": 10.075, "cost_slope": 2.293}

bus = problems.bus_engine(**TRUTH)
manager = jaxdp.soft_value_iteration(bus, temperature=1.0)
fleet = jaxdp.simulate(bus, manager, start=0, steps=240, episodes=500, seed=0, record=True)
counts = np.zeros((bus.num_states, bus.num_actions))
np.add.at(counts, (fleet.states[:-1], fleet.actions), 1)


def surprise(costs):
    """The negative logarithm of the likelihood."""
    guess = problems.bus_engine(replacement_cost=costs[0], cost_slope=costs[1])
    return -jnp.vdot(counts, jaxdp.soft_value_iteration(guess, temperature=1.0).log_policy)


fit = scipy.optimize.minimize(jax.jit(jax.value_and_grad(surprise)), [5.0, 1.0], jac=True)
errors = np.sqrt(np.diag(np.linalg.inv(jax.jit(jax.hessian(surprise))(fit.x))))

print(f"{counts.sum():.0f} decisions, of which {counts[:, 1].sum():.0f} are replacements")
for (name, truth), found, error in zip(TRUTH.items(), fit.x, errors, strict=True):
    print(f"{name}: estimated {found:.3f} ± {error:.3f}, truly {truth}")
    assert abs(found - truth) < 4 * error
