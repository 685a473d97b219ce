"""Derivatives through a solve, against finite differences and NumPy's linear algebra."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxdp
from jaxdp import problems
from tests import reference

S, A = 5, 3
P, R = reference.random_tables(0, (), S, A)
TERMINAL = np.arange(S) == 3
FEASIBLE = np.arange(S)[:, None] % A != np.arange(A)
WEIGHTS = np.random.default_rng(1).normal(size=S)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def slope(function, point, direction, step=1e-6):
    ends = (
        function(*(x + sign * step * d for x, d in zip(point, direction, strict=True)))
        for sign in (1, -1)
    )
    return np.asarray((next(ends) - next(ends)) / (2 * step), float)


def masked(p, r, discount):
    return jaxdp.DenseMDP(p, r, discount, terminal=TERMINAL, feasible=FEASIBLE)


def optimum(p, r, discount):
    return reference.optimal_values(*reference.effective(p, r, TERMINAL, FEASIBLE), discount)


def directions(*shapes):
    rng = np.random.default_rng(2)
    return tuple(rng.normal(size=shape) for shape in shapes)


def along_simplex(direction):
    return direction - direction.mean(-1, keepdims=True)


def visits(p, discount, policy, start):
    """``[S, A]``, the discounted occupancy."""
    chances = np.eye(p.shape[1])[policy]
    chain = np.einsum("sa,sat->st", chances, p)
    return np.linalg.solve(np.eye(len(p)) - discount * chain.T, start)[:, None] * chances


@pytest.mark.slow
def test_every_field_of_a_table_in_both_modes():
    """The direction in the transitions also moves entries that are zero."""
    moves = directions(P.shape, R.shape, ())
    point, moves = (P, R, 0.9), (along_simplex(moves[0]), *moves[1:])
    expected = slope(optimum, point, moves)

    def values(*point):
        return jaxdp.value_iteration(masked(*point), tol=1e-11).values

    np.testing.assert_allclose(jax.jvp(values, point, moves)[1], expected, rtol=1e-7)
    gradient = jax.grad(lambda point: values(*point) @ WEIGHTS)(point)
    found = sum((g * move).sum() for g, move in zip(gradient, moves, strict=True))
    np.testing.assert_allclose(found, expected @ WEIGHTS, rtol=1e-7)
    assert not gradient[1][~FEASIBLE].any() and not gradient[1][TERMINAL].any()


@pytest.mark.parametrize("solver", [jaxdp.solve, jaxdp.policy_iteration])
def test_the_gradient_in_the_rewards_is_the_occupancy(solver):
    def total(rewards):
        solution = solver(jaxdp.DenseMDP(P, rewards, 0.9))
        return solution.values @ WEIGHTS, solution.policy

    gradient, policy = jax.grad(total, has_aux=True)(R)
    np.testing.assert_allclose(gradient, visits(P, 0.9, policy, WEIGHTS), rtol=1e-10)


def test_a_stochastic_policy():
    policy = scipy.special.softmax(np.where(FEASIBLE, R, -np.inf), -1)
    move = FEASIBLE * directions(R.shape)[0]
    move -= policy * move.sum(-1, keepdims=True)
    tables = reference.effective(P, R, TERMINAL, FEASIBLE)
    expected = slope(lambda w: reference.policy_values(*tables, 0.9, w), [policy], [move])
    mdp = masked(P, R, 0.9).to_sparse()
    evaluate = functools.partial(jaxdp.evaluate_policy, mdp, method="iterative", tol=1e-11)
    jacobian = jax.jit(jax.jacobian(lambda policy: evaluate(policy).values))(policy)
    np.testing.assert_allclose(np.tensordot(jacobian, move, 2), expected, rtol=1e-7)


def test_batches_under_jit_and_vmap_where_a_member_fails():
    discounts = np.array([[0.5], [0.9]])
    rewards = np.stack([R, -R, np.full_like(R, np.nan)])

    def total(shift, scale):
        solution = jaxdp.value_iteration(jaxdp.DenseMDP(P, scale * rewards + shift, discounts))
        return jnp.where(solution.converged, solution.values[..., 0], 0).sum()

    gradients = jax.jit(jax.vmap(jax.grad(total), (None, 0)))(0 * R, np.array([1.0, -2.0]))
    expected = 0
    for discount in discounts[:, 0]:
        for r in rewards[:2]:
            q = r + discount * P @ reference.optimal_values(P, r, discount)
            expected += visits(P, discount, q.argmax(-1), np.eye(S)[0])
    np.testing.assert_allclose(gradients, [expected] * 2, rtol=1e-10)


@pytest.mark.slow
def test_a_large_sparse_model_with_tiny_cotangents():
    """One member mixes fast, and one is a cycle, which sweeps alone would never finish."""
    size = 300
    random = problems.garnet(size, 2, 3, discount=0.99, sparse=True)
    ahead = (np.arange(size)[:, None, None] + np.array([[1, 1, 2], [1, 2, 2]])) % size
    mdp = jaxdp.stack([random, random.replace(successors=ahead, discount=0.999)])
    start = np.random.default_rng(0).normal(size=(2, size))

    def values(rewards):
        solution = jaxdp.value_iteration(mdp.replace(rewards=rewards), tol=1e-4)
        return solution.values, solution.policy

    rewards, move = np.stack([mdp.rewards] * 2), directions((2, size, 2))[0]
    _, pull, policy = jax.vjp(values, rewards, has_aux=True)
    tables = np.asarray(mdp.to_dense().transitions)
    expected = np.stack(list(map(visits, tables, (0.99, 0.999), policy, start)))
    for scale in 1, 1e-200:
        error = abs(pull(scale * start)[0] / scale - expected).sum((1, 2))
        assert (error <= 1e-6 * abs(start).sum(1) / np.array([1e-2, 1e-3])).all()
    pushed = jax.jvp(values, (rewards,), (move,), has_aux=True)[1]
    np.testing.assert_allclose((pushed * start).sum(1), (expected * move).sum((1, 2)), rtol=1e-4)


def test_a_linear_solve_that_fails_gives_nan():
    """Rounding alone exceeds the right-hand side."""

    def value(rewards):
        return jaxdp.solve(jaxdp.DenseMDP(P, rewards, 1 - 1e-15)).values[0]

    worth, gradient = jax.value_and_grad(value)(0 * R)
    assert worth == 0 and np.isnan(gradient).any()


def test_float32_near_one_with_x64_off():
    with jax.enable_x64(False):
        p, r = np.float32(P), np.float32(R)
        value = jax.grad(lambda r: jaxdp.value_iteration(jaxdp.DenseMDP(p, r, 0.99999)).values[0])
        gradient = value(r)
    assert gradient.dtype == np.float32
    np.testing.assert_allclose(gradient.sum(), 1e5, rtol=1e-5)


def soft_reference(r, temperature):
    p, r = (np.float64(x) for x in reference.effective(P, r, TERMINAL, FEASIBLE))
    values = np.zeros(S)
    for _ in range(200):
        q = (r + 0.8 * p @ values) / temperature
        values = temperature * scipy.special.logsumexp(q, -1) * ~TERMINAL
    return values @ WEIGHTS + np.log(scipy.special.softmax(q, -1)[0, 1])


@pytest.mark.slow
def test_the_soft_backup_has_second_derivatives():
    point, moves = (R, 0.7), directions(R.shape, ())

    def loss(t):
        r, temperature = (x + t * move for x, move in zip(point, moves, strict=True))
        solution = jaxdp.soft_value_iteration(masked(P, r, 0.8), temperature, tol=1e-12)
        return solution.values @ WEIGHTS + jnp.log(solution.policy[0, 1])

    first, second = jax.jit(lambda t: jax.jvp(jax.grad(loss), (t,), (1.0,)))(0.0)
    np.testing.assert_allclose(first, slope(soft_reference, point, moves), rtol=1e-6)
    expected = slope(lambda *at: slope(soft_reference, at, moves, 1e-4), point, moves, 1e-4)
    np.testing.assert_allclose(second, expected, rtol=1e-4)


def eat(stock, meal, growth, aversion):
    """Utility is infinite for no meal, and has no derivative there either."""
    left = jnp.maximum(stock - meal, 0)
    chances = jnp.array([1 - growth, growth])
    utility = -((jnp.minimum(meal, stock) * 1.0) ** -aversion)
    return jnp.array([left, jnp.minimum(left + 1, 4)]), chances, utility


def edible(stock, meal, params):
    return (meal >= 1) & (meal <= stock)


def eaten(stock, params):
    return stock == 0


def test_function_parameters_where_step_is_undefined_for_forbidden_actions():
    """One parameter is passed, and the other is closed over."""

    def value(growth, aversion):
        def step(stock, meal, growth):
            return eat(stock, meal, growth, aversion)

        mdp = jaxdp.FunctionMDP(step, 5, 3, 0.9, growth, feasible=edible, terminal=eaten)
        return jaxdp.value_iteration(mdp, tol=1e-12).values[4]

    def exact(growth, aversion):
        p, r = np.zeros((5, 3, 5)), np.full((5, 3), -np.inf)
        r[0] = 0
        for stock, meal in np.argwhere(edible(np.arange(5)[:, None], np.arange(3), None)):
            p[stock, meal, stock - meal : stock - meal + 2] = 1 - growth, growth
            r[stock, meal] = -(float(meal) ** -aversion)
        return reference.optimal_values(p, r, 0.9)[4]

    expected = [slope(exact, (0.3, 0.5), move) for move in np.eye(2)]
    np.testing.assert_allclose(jax.jit(jax.grad(value, (0, 1)))(0.3, 0.5), expected, rtol=1e-7)


@pytest.mark.slow
def test_undiscounted_where_the_policy_ends():
    """State 0 ends with this chance at a cost of 1 a step. States 2 and 3 never end."""

    def values(chance):
        p = jnp.eye(4)[np.array([0, 1, 2, 2])].at[0, :2].set(jnp.array([1 - chance, chance]))
        mdp = jaxdp.DenseMDP(p[:, None], -np.eye(4)[:, :1], 1.0, terminal=np.arange(4) == 1)
        return jaxdp.value_iteration(mdp).values

    pull = jax.vjp(values, 1e-3)[1]
    np.testing.assert_allclose(pull(np.eye(4)[0])[0], 1e6, rtol=1e-6)
    assert np.isnan(pull(np.eye(4)[3])[0])


def test_action_values():
    moves = directions(R.shape)

    def exact(r):
        p, paid = reference.effective(P, r, TERMINAL, FEASIBLE)
        return np.where(FEASIBLE, paid + 0.9 * p @ optimum(P, r, 0.9), 0)

    found = jax.jvp(lambda r: jaxdp.q_value_iteration(masked(P, r, 0.9)).q, (R,), moves)[1]
    np.testing.assert_allclose(found, slope(exact, (R,), moves), rtol=1e-7)


def chain_of(p, logits, discount, ends):
    policy = jax.nn.softmax(logits)
    chain = jnp.einsum("sa,sat->st", policy, p) * ~ends[:, None]
    return jaxdp.DenseMDP(p, R, discount, terminal=ends), policy, chain


def exact_occupancy(p, logits, discount, start):
    _, policy, chain = chain_of(p, logits, discount, TERMINAL)
    return (start @ jnp.linalg.inv(np.eye(S) - discount * chain) * ~TERMINAL)[:, None] * policy


def found_occupancy(p, logits, discount, start):
    mdp, policy, _ = chain_of(p, logits, discount, TERMINAL)
    return jaxdp.occupancy(mdp, policy, start, per_action=True)


def exact_shares(ends, p, logits, discount, start):
    chain = chain_of(p, logits, discount, ends)[2] + np.diag(ends)
    return start @ jnp.linalg.matrix_power(chain, 512)


def found_shares(ends, p, logits, discount, start):
    mdp, policy, _ = chain_of(p, logits, discount, ends)
    return jaxdp.stationary_distribution(mdp, policy, start if ends.any() else None)


def exact_inverse(p, logits, discount, start):
    return jnp.linalg.inv(np.eye(S) - discount * chain_of(p, logits, discount, TERMINAL)[2])


def found_inverse(p, logits, discount, start):
    return jaxdp.successor_representation(*chain_of(p, logits, discount, TERMINAL)[:2])


def exact_stages(p, logits, discount, start):
    chain = chain_of(p, logits, discount, TERMINAL)[2] + np.diag(TERMINAL)
    return jnp.stack([start, start @ chain, start @ chain @ chain])


def found_stages(p, logits, discount, start):
    mdp, policy, _ = chain_of(p, logits, discount, TERMINAL)
    return jaxdp.occupancy([mdp, mdp], policy, start)


def both_shares(*ends):
    ends = np.isin(np.arange(S), ends)
    return functools.partial(found_shares, ends), functools.partial(exact_shares, ends)


@pytest.mark.slow
@pytest.mark.parametrize(
    "functions",
    [
        (found_occupancy, exact_occupancy),
        both_shares(),
        pytest.param(both_shares(1, 3), marks=pytest.mark.slow),
        pytest.param((found_inverse, exact_inverse), marks=pytest.mark.slow),
        pytest.param((found_stages, exact_stages), marks=pytest.mark.slow),
    ],
)
def test_distributions_have_two_derivatives(functions):
    point, moves = (P, R, 0.9, np.full(S, 1 / S)), directions(P.shape, R.shape, (), (S,))
    moves = along_simplex(moves[0]), *moves[1:3], along_simplex(moves[3])

    def slopes(function):
        def loss(t):
            result = function(*(x + t * move for x, move in zip(point, moves, strict=True)))
            return (jnp.sin(result).ravel() * np.arange(result.size)).sum()

        return jax.jit(lambda t: jax.jvp(jax.grad(loss), (t,), (1.0,)))(0.0)

    np.testing.assert_allclose(*map(slopes, functions), rtol=1e-7)


@pytest.mark.slow
def test_distributions_of_a_batch_of_large_chains_in_float32():
    """A walk up or down a line, whose mean position is p / (1 - 2p) in the long run."""
    states = np.arange(2100)
    successors = np.stack([states + 1, states - 1], -1).clip(0, states[-1])[..., None]
    mdp = jaxdp.SparseMDP(successors, np.ones((2100, 2, 1), "f4"), np.zeros((2100, 2), "f4"), 0.9)

    def means(up):
        policy = jnp.broadcast_to(jnp.array([up, 1 - up]), (2100, 2))
        # From the middle, the position drifts by 2p - 1 a step.
        drift = jaxdp.occupancy(mdp, policy, 1000) @ (states - 1000)
        return jnp.array(
            [jaxdp.stationary_distribution(mdp, policy, max_iterations=10**6) @ states, drift]
        )

    with jax.enable_x64(False):
        slopes = jax.jit(jax.vmap(jax.jacrev(means)))(jnp.array([0.1, 0.25]))
    np.testing.assert_allclose(slopes, [[1 / 0.64, 180], [4, 180]], rtol=1e-3)


@pytest.mark.slow
def test_welfare_without_jit_where_the_distribution_stands_still():
    forest = problems.forest()

    def welfare(rewards):
        solution = jaxdp.solve(mdp := forest.replace(rewards=rewards))
        return jaxdp.stationary_distribution(mdp, solution) @ solution.values

    expected = [[1, 0], [0.9, 0], [8.1, 0]]
    np.testing.assert_allclose(jax.grad(welfare)(jnp.array(forest.rewards)), expected, rtol=1e-9)


def test_a_tie_follows_the_returned_policy():
    def value(rewards):
        solution = jaxdp.solve(jaxdp.DenseMDP(P, rewards, 0.9))
        return solution.values @ WEIGHTS, solution.policy

    gradient, policy = jax.grad(value, has_aux=True)(0 * R)
    np.testing.assert_allclose(gradient, visits(P, 0.9, policy, WEIGHTS), rtol=1e-10)


def test_failure_and_missing_rules_are_loud():
    def total(solver, rewards, **options):
        return solver(jaxdp.DenseMDP(P, rewards, 0.9), **options).values.sum()

    gradient = jax.grad(total, 1)
    with pytest.raises(jaxdp.ConvergenceError):
        gradient(jaxdp.policy_iteration, R, max_iterations=1, tol=1e-300)
    assert np.isnan(gradient(jaxdp.policy_iteration, R, tol=1e-300, throw=False)).any()
    for solver in (
        jaxdp.relative_value_iteration,
        functools.partial(jaxdp.value_iteration, history=2),
        functools.partial(jaxdp.async_value_iteration, start=0),
    ):
        with pytest.raises(NotImplementedError, match="no derivative"):
            jax.eval_shape(functools.partial(gradient, solver), R)


@pytest.mark.parametrize("actions", [3, 9])
def test_the_operators(actions):
    """In a batch, with forbidden actions, and with a tie in state 0."""
    p, r = reference.random_tables(3, (2,), 4, actions)
    p[:, 0], r[:, 0], r[:, 1, 0] = p[:, 0, :1], 0, -np.inf
    values = np.arange(4.0)

    def total(r, values):
        mdp = jaxdp.DenseMDP(p, r, 0.9)
        best = jaxdp.greedy_policy(mdp, values)
        chosen = jnp.take_along_axis(jaxdp.q_values(mdp, values), best[..., None], -1)
        return jaxdp.bellman_backup(mdp, values).sum() + chosen.sum()

    by_reward, by_value = jax.jit(jax.grad(total, (0, 1)))(r, values)
    chances = np.eye(actions)[(r + 0.9 * p @ values).argmax(-1)]
    np.testing.assert_allclose(by_reward[:, 1:], 2 * chances[:, 1:])
    np.testing.assert_allclose(by_reward[:, 0].sum(-1), 2)
    np.testing.assert_allclose(by_value, 1.8 * np.einsum("bsa,bsat->t", chances, p))
