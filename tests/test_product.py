"""Models with ``then``, against the same models multiplied out by NumPy."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from benchmarks import structured
from jaxdp import FunctionMDP, Kronecker, SparseMDP, problems
from jaxdp.models import generated

S, A, K, M, DISCOUNT = 12, 3, 2, 8, 0.9


def stochastic(rng, *shape):
    weights = rng.random(shape) * (rng.random(shape) < 0.7) + np.eye(*shape[-2:])[..., :1, :]
    return weights / weights.sum(-1, keepdims=True)


class Case:
    """8 post-decision states lead to 12 states, by dense, identity and sparse factors."""

    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)
        self.successors, self.chances = rng.integers(M, size=(S, A, K)), stochastic(rng, S, A, K)
        self.rewards = rng.normal(size=(S, A))
        self.first, self.second = stochastic(rng, 2, 3), stochastic(rng, 2, 2)
        self.last = scipy.sparse.csr_array((np.eye(S) + np.roll(np.eye(S), seed + 5, 1)) / 2)

    def then(self, first=None):
        return [Kronecker(self.first if first is None else first, 2, self.second), self.last]

    def rows(self, first=None):
        first = self.first if first is None else first
        then = functools.reduce(np.kron, [first, np.eye(2), self.second]) @ self.last.toarray()
        return np.einsum("sak,sakt->sat", self.chances, then[self.successors])

    def table(self, first=None, **options):
        return SparseMDP(
            self.successors, self.chances, self.rewards, DISCOUNT, then=self.then(first), **options
        )

    def function(self, first=None, **options):
        def step(state, action, params):
            return tuple(table[state, action] for table in params)

        params = self.successors, self.chances, self.rewards
        return FunctionMDP(step, S, A, DISCOUNT, params, then=self.then(first), **options)


def optimum(rows, rewards, discount=DISCOUNT):
    policy, states = rewards.argmax(1), np.arange(len(rewards))
    for _ in range(30):
        chain = np.eye(len(states)) - discount * rows[states, policy]
        values = np.linalg.solve(chain, rewards[states, policy])
        policy = (rewards + discount * rows @ values).argmax(1)
    return values


def assert_proved(solution, expected):
    assert np.all(abs(solution.values - expected).max(-1) <= solution.error_bound + 1e-13)


@pytest.fixture
def in_blocks(monkeypatch):
    """Function models store nothing, and are swept a few states at a time."""
    for name, value in {"BLOCK_ENTRIES": 30, "_CACHE_BYTES": 0}.items():
        monkeypatch.setattr(generated, name, value)
    jaxdp.programs.clear()


@pytest.mark.parametrize("minimize", [False, True])
def test_the_bound_holds(minimize):
    sign = -1 if minimize else 1
    for seed in range(6):
        case = Case(seed)
        expected = sign * optimum(case.rows(), sign * case.rewards)
        for tol in 1e-1, 1e-10:
            assert_proved(jaxdp.value_iteration(case.table(minimize=minimize), tol=tol), expected)


@pytest.mark.parametrize(
    "solver",
    [
        "solve",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "policy_iteration",
                "modified_policy_iteration",
                "q_value_iteration",
                "async_value_iteration",
            )
        ),
    ],
)
@pytest.mark.parametrize("form", [Case.table, Case.function])
def test_solvers(solver, form, in_blocks):
    case = Case()
    assert_proved(getattr(jaxdp, solver)(form(case)), optimum(case.rows(), case.rewards))


@pytest.mark.slow
@pytest.mark.parametrize("form", [Case.table, Case.function])
def test_other_questions_have_the_answers_of_the_full_table(form, in_blocks):
    case, uniform = Case(), np.full((S, A), 1 / A)
    mdp, full = form(case), jaxdp.DenseMDP(case.rows(), case.rewards, DISCOUNT)
    for ask in (
        lambda m: jaxdp.evaluate_policy(m, uniform).values,
        lambda m: jaxdp.soft_value_iteration(m, 0.5).values,
        lambda m: jaxdp.backward_induction(m, 4).values,
        lambda m: jaxdp.relative_value_iteration(m).gain,
        lambda m: jaxdp.occupancy(m, uniform, 0),
        lambda m: jaxdp.stationary_distribution(m, np.zeros(S, int)),
    ):
        assert_allclose(ask(mdp), ask(full), atol=3e-6)


def test_a_policy_reads_only_its_own_rows_of_a_wide_factor():
    rng = np.random.default_rng(0)
    left, reached, x = stochastic(rng, 900, 70), rng.integers(1800, size=140), rng.random(140)
    rows = reached[:, None, None], np.ones((140, 1, 1))
    mdp = SparseMDP(*rows, np.zeros((140, 1)), DISCOUNT, then=Kronecker(left, 2))
    with jax.enable_x64(True):
        found = jax.jit(lambda mdp: mdp.process().propagator(np.float64)(x))(mdp)
    assert_allclose(found, DISCOUNT * np.kron(left, np.eye(2))[reached] @ x, rtol=1e-13)


@pytest.mark.slow
def test_episodes_that_end_need_no_discount():
    case, terminal = Case(), np.arange(S) == 0
    mdp = case.table(terminal=terminal).replace(rewards=-abs(case.rewards), discount=1)
    expected = optimum(case.rows() * ~terminal[:, None, None], mdp.rewards * ~terminal[:, None], 1)
    assert_proved(jaxdp.solve(mdp), expected)


def test_then_is_applied_once_in_a_sweep_of_many_blocks(in_blocks):
    mdp = Case().function()
    with jax.enable_x64(True):
        sweep = jax.jit(lambda m, v: jaxdp.bellman.backup.backup(m.process(), v))
        text = sweep.lower(mdp, np.zeros(S)).compile().as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert "while" in text
    assert products
    assert not [line for line in products if "while/body" in line]


@pytest.mark.parametrize("form", [Case.table, pytest.param(Case.function, marks=pytest.mark.slow)])
def test_a_batch_of_chains(form):
    case = Case()
    chains = stochastic(np.random.default_rng(1), 3, 2, 3)
    expected = np.array([optimum(case.rows(chain), case.rewards) for chain in chains])
    batch = form(case, chains)
    assert_proved(jaxdp.value_iteration(batch), expected)
    assert_allclose(batch.to_dense().transitions[1], case.rows(chains[1]), atol=1e-15)
    assert_allclose(batch[2].to_dense().transitions, case.rows(chains[2]), atol=1e-15)
    stacked = jaxdp.stack([form(case, chain) for chain in chains])
    assert len(stacked.then) == 3
    assert_allclose(stacked.to_dense().transitions, batch.to_dense().transitions, atol=1e-15)
    mixed = jaxdp.stack([form(case), batch[1].to_dense()])
    assert_allclose(mixed.transitions, [case.rows(), case.rows(chains[1])], atol=1e-15)
    changed = form(case).replace(then=case.then(chains))
    assert_proved(jaxdp.value_iteration(changed), expected)


@pytest.mark.slow
@pytest.mark.parametrize("form", [pytest.param(Case.table, marks=pytest.mark.slow), Case.function])
def test_the_gradient_in_a_chain(form, in_blocks):
    case = Case()

    def chain(x, xp=np):
        return xp.array([[x, 0.7 - x, 0.3], [0.2, 0.2, 0.6]])

    with jax.enable_x64(True):
        value = lambda x: jaxdp.value_iteration(form(case, chain(x, jnp))).values[0]  # noqa: E731
        slope = jax.grad(value)(0.4)
    high, low = (optimum(case.rows(chain(x)), case.rewards)[0] for x in (0.4 + 1e-6, 0.4 - 1e-6))
    assert_allclose(slope, (high - low) / 2e-6, rtol=1e-4)


def test_a_traced_chain_that_is_not_stochastic_fails_alone():
    case = Case()

    def status(chain):
        return jaxdp.value_iteration(case.table(chain), throw=False).status

    with jax.enable_x64(True):
        found = jax.jit(status)(np.stack([case.first, 2 * case.first]))
    assert_array_equal(found, [jaxdp.Status.CONVERGED, jaxdp.Status.INVALID])


@pytest.mark.slow
def test_float32_is_widened_when_it_must_be():
    case = Case()
    case.chances, case.first, case.second = (
        np.float32(np.diff((x.cumsum(-1) * 64).round() / 64, prepend=0))
        for x in (case.chances, case.first, case.second)
    )
    case.rewards, case.last = np.float32(case.rewards), case.last.astype(np.float32)
    for mdp in case.table(), case.function():
        solution = jaxdp.solve(mdp.replace(discount=0.9999))
        assert solution.values.dtype == np.float32
        assert_proved(solution, optimum(case.rows(), case.rewards, 0.9999))


@pytest.mark.parametrize("form", [Case.table, pytest.param(Case.function, marks=pytest.mark.slow)])
def test_simulated_steps_follow_the_product(form, in_blocks):
    case, count = Case(), 40_000
    run = jaxdp.simulate(form(case), np.ones(S, int), 3, steps=1, episodes=count, record="states")
    assert_allclose(np.bincount(run.states[1], minlength=S) / count, case.rows()[3, 1], atol=0.008)


def test_files_keep_then(tmp_path):
    case = Case()
    paid = np.random.default_rng(0).normal(size=(S, A, K))
    mdp = case.function().to_sparse().replace(rewards=paid, reward_per="transition")
    jaxdp.save(tmp_path / "model.npz", mdp)
    loaded = jaxdp.load(tmp_path / "model.npz")
    assert_array_equal(loaded.successors, case.successors)
    assert_allclose(loaded.to_dense().transitions, case.rows(), atol=1e-15)
    assert_allclose(loaded.to_dense().rewards, (case.chances * paid).sum(-1))


def test_scipy_rows_take_a_square_then():
    case = Case()
    rows = scipy.sparse.csr_array(case.rows().reshape(-1, S))
    mdp = SparseMDP.from_scipy(rows, case.rewards, DISCOUNT, then=case.last)
    assert_allclose(mdp.to_dense().transitions, case.rows() @ case.last.toarray(), atol=1e-15)


@pytest.mark.parametrize(
    ("then", "message"),
    [
        (Kronecker(4, np.eye(2)), "then has 4 × 2 = 8 columns, but the model has 12 states"),
        ([np.eye(5), np.eye(12)], r"then\[0\] has 5 columns, but then\[1\] has 12 rows"),
        (Kronecker(6, [[1, 0], [0.5, 0.4]]), "factor 1 of then at row 1 sums to 0.9"),
        (Kronecker(6, [[1, 0], [-1, 2]]), "factor 1 of then at row 1 .* not negative"),
        (scipy.sparse.eye_array(13, 12), "then at row 12 sums to 0, not 1"),
        (Kronecker(6, [0.5, 0.5]), r"factor 1 of then has shape \(2,\)"),
        (np.eye(12)[:3], "from 0 to 2"),
    ],
)
def test_a_bad_then_is_refused_by_name(then, message):
    case = Case()
    with pytest.raises(ValueError, match=message):
        SparseMDP(case.successors, case.chances, case.rewards, DISCOUNT, then=then)


def test_job_search_has_mccalls_reservation_wage():
    mdp = problems.job_search(20, persistence=0.0)
    wages, chances = mdp.rewards[:20, 1], mdp.then[0].factors[1][0, :20]
    rejecting = 0.0
    for _ in range(2000):
        rejecting = 1 + 0.98 * chances @ np.maximum(wages / 0.02, rejecting)
    assert_proved(
        jaxdp.value_iteration(mdp), np.append(np.maximum(wages / 0.02, rejecting), wages / 0.02)
    )


def test_savings_against_its_table():
    mdp = problems.savings(10, 3, interest=0.03, wage=1.2, risk_aversion=1.5)
    wealth, income = mdp.params["wealth"], mdp.params["income"]
    # Tauchen's chain for three levels, from a table of the normal distribution.
    chain = mdp.then[0].factors[1]
    assert_allclose(chain[1], [0.00028953, 0.99942094, 0.00028953], atol=1e-8)
    eaten = ((1.03 * wealth[:, None] + 1.2 * income)[..., None] - wealth).reshape(30, 10)
    rewards = np.where(eaten > 0, -2 / np.sqrt(abs(eaten)), -np.inf)
    rows = np.einsum("w,yz,av->wyavz", np.ones(10), chain, np.eye(10)).reshape(30, 10, 30)
    assert_proved(jaxdp.value_iteration(mdp), optimum(rows, rewards, 0.98))


@pytest.mark.slow
def test_many_ordered_actions_take_few_full_backups():
    mdp = problems.savings(300, 7)
    solution, plain = jaxdp.solve(mdp), jaxdp.modified_policy_iteration(mdp, 100)
    assert solution.iterations <= 3 < plain.iterations
    assert abs(solution.values - plain.values).max() <= solution.error_bound + plain.error_bound


@pytest.mark.parametrize("minimize", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_many_actions_in_no_order(minimize):
    rng, sign, shape = np.random.default_rng(0), -1 if minimize else 1, (256, 2048)
    successors, rewards = rng.integers(256, size=shape), rng.normal(size=shape)
    rewards[rng.random(shape) < 0.5] = -np.inf
    mdp = SparseMDP(
        successors[..., None], np.ones((*shape, 1)), sign * rewards, 0.8, minimize=minimize
    )
    values = np.zeros(256)
    for _ in range(150):
        values = (rewards + 0.8 * values[successors]).max(1)
    assert_proved(jaxdp.solve(mdp), sign * values)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_policy_that_reaches_few_of_the_post_decision_states(form):
    rng = np.random.default_rng(0)
    tall, chain = stochastic(rng, 200, 4), stochastic(rng, 3, 3)
    successors, x = rng.integers(600, size=(S, 1, 1)), rng.normal(size=S)
    mdp = SparseMDP(
        successors, np.ones((S, 1, 1)), x[:, None], 0.5, then=Kronecker(form(tall), chain)
    )
    assert mdp.shocks.worth_multiplying(S) > 0
    with jax.enable_x64(True):
        found = jax.jit(lambda m: m.process().propagator(np.float64)(x))(mdp)
    assert_allclose(found, 0.5 * np.kron(tall, chain)[successors.ravel()] @ x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("means", "most", "gain"), [((5, 5), (10, 10), 4.503), ((7, 3), (14, 6), 4.523)]
)
def test_hendrixs_two_products(means, most, gain):
    build, _ = structured.two_products(means, most)
    assert_allclose(jaxdp.relative_value_iteration(build()).gain, gain, atol=5e-4)


@pytest.mark.slow
def test_inventory_with_a_markov_discount():
    build, by_hand = structured.inventory(12, 5)
    assert build().discount.max() > 1
    with jax.enable_x64(True):
        assert_allclose(jaxdp.solve(build()).values, by_hand(), atol=2e-6)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's unit")
def test_ten_million_states_take_under_four_gigabytes(python):
    script = (
        "import resource, jaxdp; from benchmarks.structured import three_chains;"
        "print(jaxdp.solve(three_chains(80, 50), tol=1e-2).converged,"
        "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < 4e9)"
    )
    with python("-c", script, JAX_DISABLE_MOST_OPTIMIZATIONS="0") as process:
        assert process.communicate()[0].split()[-2:] == ["True", "True"]


@pytest.mark.slow
def test_states_divided_among_devices(python):
    script = """
import jax, jaxdp, numpy as np
from tests.test_discounts import drawn
from tests.test_product import assert_proved, optimum
jax.config.update("jax_num_cpu_devices", 5)
case, discounts, rows = drawn(0, "action")
for mdp in case.table(), case.function():
    assert_proved(jaxdp.solve(mdp, devices=jax.devices()), optimum(case.rows(), case.rewards))
    mdp = mdp.replace(discount=discounts, discount_per="action")
    assert_proved(jaxdp.solve(mdp, devices=jax.devices()), optimum(rows, case.rewards, 1))
"""
    with python("-c", script) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output


def test_bus_engine():
    mdp = problems.bus_engine().to_dense()
    assert_allclose(mdp.rewards[50], [-0.11465, -10.075])
    assert_allclose(mdp.transitions[50, 0, 50:53], [0.3919, 0.5953, 0.0128])
    assert_allclose(mdp.transitions[50, 1], mdp.transitions[0, 0])
    assert_allclose(mdp.transitions[89, 0, 89], 1)
