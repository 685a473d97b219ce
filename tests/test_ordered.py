"""Solving one concrete model along its graph, against exact fractions and closed forms."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from scipy.sparse import csgraph

from jaxdp import Status
from jaxdp.chains.components import Graph, pointers, sparse, strong_components
from jaxdp.solvers.ordered.solving import Tolerance, solve

INF = float("inf")


def graph_of(model):
    """From each state's list of (reward, {successor: weight}). A terminal state has none."""
    rewards, rows = zip(*itertools.chain(*model), strict=True)
    weights = np.array([weight for row in rows for weight in row.values()], float)
    successors = np.array([state for row in rows for state in row])
    moves = sparse(weights, successors, pointers([len(row) for row in rows]), len(model))
    return Graph(pointers([len(actions) for actions in model]), moves, np.array(rewards, float))


def solved(graph, ends=None, tol=None, rtol=None, must_end=False):
    ends = np.zeros(graph.size) if ends is None else np.array(ends, float)
    return solve(graph, ends, Tolerance(tol, rtol), must_end)


def totals(chain, states, outside):
    """The exact values of ``states``, which the ``chain`` leaves, given those of the others."""
    table = []
    for state in states:
        reward, row = chain[state]
        known = reward + sum(p * outside[t] for t, p in row.items() if t not in states)
        table.append([Fraction(t == state) - row.get(t, 0) for t in states] + [known])
    for k in range(len(table)):
        pivot = [x / table[k][k] for x in table[k]]
        table = [[x - row[k] * y for x, y in zip(row, pivot, strict=True)] for row in table]
        table[k] = pivot
    return {state: row[-1] for state, row in zip(states, table, strict=True)}


def earned(model, policy, ends, must_end):
    """A policy's exact values, and the signs of what its paying loops earn on each round."""
    chain = {}
    for state, actions in enumerate(model):
        if actions:
            reward, row = actions[policy[state]]
            whole = sum(map(Fraction, row.values()))
            chain[state] = Fraction(reward), {t: Fraction(p) / whole for t, p in row.items()}
    ahead = {state: {state, *chain.get(state, (0, {}))[1]} for state in range(len(model))}
    for via, state in itertools.product(ahead, ahead):
        if via in ahead[state]:
            ahead[state] |= ahead[via]
    values = {s: -INF if ends[s] == -INF else Fraction(ends[s]) for s in ahead if s not in chain}
    signs = {}
    for state in chain:
        if all(state in ahead[other] for other in ahead[state]):
            pays = any(chain[other][0] for other in ahead[state])
            values[state] = -INF if pays or must_end else 0
            if pays:
                back = totals(chain, list(ahead[state] - {state}), {state: 0}) | {state: 0}
                gain = chain[state][0] + sum(p * back[t] for t, p in chain[state][1].items())
                signs[state] = (gain > 0) - (gain < 0)
    values |= {s: -INF for s in chain if any(values.get(t) == -INF for t in ahead[s])}
    values |= totals(chain, [state for state in chain if state not in values], values)
    return [values[state] for state in ahead], signs


def random_model(rng):
    """Free loops, traps, ties, rare moves, gains and rewards of all sizes."""
    size, scale = 4, 10.0 ** rng.integers(-9, 10)
    unpaid, positive, whole = rng.random(), rng.choice([0, 0.2, 1]), rng.random() < 0.5

    def action():
        targets = rng.choice(size + 2, rng.integers(1, 4), False, [0.2] * size + [0.1, 0.1])
        weights = rng.choice([1, 1, 3, 1e-4], len(targets))
        reward = (1 if whole else rng.random()) * (1 if rng.random() < positive else -1)
        row = dict(zip(targets.tolist(), weights / weights.sum(), strict=True))
        return 0.0 if rng.random() < unpaid else scale * reward, row

    model = [[action() for _ in range(rng.integers(1, 4))] for _ in range(size)]
    return [*model, [], []], [0] * (size + 1) + [scale * rng.integers(-1, 2)]


def check(model, ends, must_end, **tolerance):
    """The answer's status, after checking everything that the answer claims."""
    graph = graph_of(model)
    answer = solved(graph, ends, must_end=must_end, **tolerance)
    policies = itertools.product(*(range(max(1, len(actions))) for actions in model))
    results = {policy: earned(model, policy, ends, must_end) for policy in policies}
    best = [max(column) for column in zip(*(v for v, _ in results.values()), strict=True)]
    signs = {
        sign
        for policy, (_, loops) in results.items()
        for state, sign in loops.items()
        if not must_end or best[state] > -INF
    }
    if answer.status == Status.UNBOUNDED:
        assert 1 in signs
    elif 0 not in signs:
        assert 1 not in signs and answer.errors.max() < INF
    if answer.errors.max() < INF:
        assert signs <= {-1}
        policy = np.where(graph.terminal, 0, answer.policy - graph.starts[:-1])
        own = results[tuple(policy)][0]
        for value, error, exact, got in zip(answer.values, answer.errors, best, own, strict=True):
            if exact == -INF:
                assert value == -INF
            else:
                assert Fraction(value) - Fraction(error) <= got
                assert exact <= Fraction(value) + Fraction(error)
    return answer.status


@pytest.mark.parametrize("must_end", [False, True])
def test_bounds_and_policies_against_exact_fractions(must_end):
    rng = np.random.default_rng(int(must_end))
    tolerances = itertools.cycle([{}, {"rtol": 1e-3}, {"tol": 1e-300}])
    found = [check(*random_model(rng), must_end, **next(tolerances)) for _ in range(60)]
    assert {Status.CONVERGED, Status.UNBOUNDED, Status.STALLED} == set(found)


@pytest.mark.parametrize(
    "actions",
    [
        [(1e-310, {0: 1, 2: 1e-310})],
        [(1e-309, {1: 0.99, 2: 0.01})],
        [(-1e-20, {1: 1}), (-5, {2: 1})],
        [(-np.finfo(float).max, {1: 0.1, 2: 0.9}), (-5, {2: 1})],
    ],
)
def test_numbers_at_the_limits_of_float64(actions):
    assert check([actions, [(0, {0: 1})], []], [0, 0, 1], False) == Status.CONVERGED


def test_a_subnormal_way_out_of_a_cycle_gives_no_false_bound():
    answer = solved(graph_of([[(0, {1: 1, 2: 1e-310})], [(0, {0: 1})], []]), [0, 0, 1])
    assert (abs(answer.values - 1) <= answer.errors).all()


@pytest.mark.parametrize("reward", [-1e300, 1e300])
def test_an_overflow_is_not_taken_for_an_infinite_value(reward):
    answer = solved(graph_of([[(reward, {0: 1, 1: 1e-100})], []]))
    assert answer.status in (Status.INVALID, Status.STALLED) and answer.errors.max() == INF


@pytest.mark.parametrize("seed", range(5))
def test_components_agree_with_scipy_and_come_after_their_successors(seed):
    rng, size = np.random.default_rng(seed), 300
    near = (np.arange(size)[:, None] + rng.integers(-3, 5, (size, 3))) % size
    rows = rng.permutation(size)[near].tolist() if seed == 0 else near.tolist()
    graph = graph_of(
        [[(0, dict.fromkeys(row[: rng.integers(1, 4)], 1))] * (rng.random() < 0.95) for row in rows]
    )
    targets, moves = rng.random(size) < 0.05, graph.adjacency()
    order, opens = strong_components(graph, targets)
    reaches = np.isfinite(csgraph.shortest_path(moves.toarray()))
    assert sorted(order) == np.flatnonzero(reaches[:, targets].any(1) & ~graph.terminal).tolist()
    among, ranks = reaches[order][:, order], np.cumsum(opens)
    assert ((among & among.T) == (ranks[:, None] == ranks)).all()
    assert not (among & (ranks[:, None] < ranks)).any()


def test_the_haddad_monmege_chain():
    # From the middle, an end takes 99 heads in a row, and a tail leads back to the middle.
    chain = [[(0, {state + (1 if state > 100 else -1): 0.5, 100: 0.5})] for state in range(201)]
    chain[0], chain[100], chain[200] = [], [(0, {99: 0.7, 101: 0.3})], []
    answer = solved(graph_of(chain), np.arange(201) == 0)
    assert answer.status == Status.CONVERGED and abs(answer.values[100] - 0.7) <= answer.errors[100]


@pytest.mark.slow
def test_a_gamblers_ruin_is_proved_to_six_digits_until_it_underflows():
    size = 40_000
    bets = [[(0, {state - 1: 0.6, state + 1: 0.4}), (0, {state: 1})] for state in range(1, size)]
    answer = solved(graph_of([[], *bets, []]), np.arange(size + 1) == size, rtol=1e-6)
    assert answer.status == Status.CONVERGED
    exact = (0.4 / 0.6) ** np.arange(size, -1, -1)
    np.testing.assert_allclose(answer.values, exact, rtol=1e-6, atol=1e-279)


def test_many_slow_components_in_a_row():
    pairs = [
        [(-1, {state ^ 1: 0.999, state - 2: 0.001}), (-2, {state ^ 1: 1})]
        for state in range(2, 50_000)
    ]
    answer = solved(graph_of([[], [], *pairs]), rtol=1e-6)
    assert answer.status == Status.CONVERGED
    assert (abs(answer.values + np.arange(50_000) // 2 * 1000) <= answer.errors).all()


def test_a_slow_component_that_is_too_tangled_to_eliminate():
    rng, size = np.random.default_rng(0), 3000
    exact = np.append(rng.random(size), 0)
    model = []
    for state in range(size):
        row = dict.fromkeys(rng.choice(size, 4, False).tolist(), 0.24999) | {size: 0.00004}
        reward = exact[state] - sum(p * exact[t] for t, p in row.items())
        model.append([(reward - 1, {size: 1}), (reward, row)])
    answer = solved(graph_of([*model, []]))
    assert answer.status == Status.CONVERGED
    np.testing.assert_allclose(answer.values, exact, atol=answer.errors.max() + 1e-10)
