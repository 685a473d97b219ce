"""Independent answers, in NumPy's extended precision, and random models to ask about."""

import numpy as np

WIDE = np.longdouble


def linear_solve(matrix, rhs):
    """Refine float64 solutions until they hold in extended precision."""
    x = np.zeros(rhs.shape, WIDE)
    for _ in range(4):
        residual = rhs - (matrix @ x[..., None])[..., 0]
        x += np.linalg.solve(matrix.astype(float), residual.astype(float)[..., None])[..., 0]
    return x


def effective(transitions, rewards, terminal=None, feasible=None, episodic=False):
    """Transitions and rewards with the masks applied and rounded rows summing to exactly 1."""
    p, r = np.asarray(transitions, WIDE), np.asarray(rewards, WIDE)
    mass = p.sum(-1, keepdims=True)
    p = p / np.where((abs(mass - 1) < 1e-5) | (not episodic), mass, 1)
    if feasible is not None:
        r = np.where(feasible, r, -np.inf)
    if terminal is not None:
        p, r = p * ~terminal[..., None, None], np.where(terminal[..., None], 0, r)
    return p, r


def policy_values(p, r, discount, policy):
    """For dense `[..., S, A, S]` arrays, and integer or stochastic policies."""
    policy = np.asarray(policy)
    weights = np.eye(p.shape[-2])[policy] if policy.dtype.kind == "i" else policy.astype(WIDE)
    weights = weights / weights.sum(-1, keepdims=True)
    chain = (weights[..., None] * p).sum(-2)
    paid = (weights * np.where(weights > 0, r, 0)).sum(-1)
    system = np.eye(p.shape[-1]) - np.asarray(discount, WIDE)[..., None, None] * chain
    return linear_solve(system, np.broadcast_to(paid, system.shape[:-1]).astype(WIDE))


def optimal_values(p, r, discount):
    """Policy iteration, for γ < 1."""
    discount, policy = np.asarray(discount, WIDE), r.argmax(-1)
    for _ in range(60):
        values = policy_values(p, r, discount, policy)
        q = r + discount[..., None, None] * (p * values[..., None, None, :]).sum(-1)
        improved = q.argmax(-1)
        if np.array_equal(improved, policy):
            break
        policy = improved
    return values


def random_tables(seed, batch, states, actions, branching=3):
    """Transitions `[*batch, S, A, S]` with a few successors a row, and rewards in [-1, 1]."""
    rng = np.random.default_rng(seed)
    shape = (*batch, states, actions, states)
    weights = rng.random(shape) * (rng.random(shape).argsort(-1) < branching)
    return weights / weights.sum(-1, keepdims=True), rng.uniform(-1, 1, shape[:-1])
