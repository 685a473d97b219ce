import numpy as np
import pytest

import jaxdp


def ruin(money):
    """Stake one coin at a time, or cash in."""
    if money in (0, 4, "home"):
        return {}
    bet = [(0.6, money + 1, 4.0 * (money == 3)), (0.4, money - 1, 0), (0, "nowhere", 7)]
    return {"bet": bet} | ({"leave": [(1, "home", 3)]} if money == 2 else {})


def test_the_reachable_states_keep_their_labels():
    calls = []
    mdp = jaxdp.from_successors(2, lambda state: calls.append(state) or ruin(state), 1.0)
    assert mdp.labels == jaxdp.Labels([2, 3, 1, "home", 4, 0], ["bet", "leave"])
    assert tuple(calls) == mdp.labels.states
    assert np.asarray(mdp.terminal).tolist() == [False] * 3 + [True] * 3
    solution = jaxdp.solve(mdp)
    # Betting from 2 is worth 0.6 · 3.6 + 0.4 · 1.8 = 2.88, which is less than leaving.
    np.testing.assert_allclose(solution.values, [3, 3.6, 1.8, 0, 0, 0], atol=1e-6)
    assert solution.to_pandas().action[2] == "leave"


def test_costs_and_counts():
    def outcomes(left):
        return {"slow": [(1, 0, 1), (3, 1, 1)], "fast": [(5, 0, 9)]} if left else {}

    with pytest.raises(ValueError, match=r"outcomes\(1\)\['slow'\].*sum to 4.*normalize=True"):
        jaxdp.from_successors(1, outcomes, 1.0)
    mdp = jaxdp.from_successors(1, outcomes, 1.0, normalize=True, minimize=True)
    np.testing.assert_allclose(jaxdp.solve(mdp).values, [4, 0], atol=1e-6)


def test_a_terminal_start():
    mdp = jaxdp.from_successors("end", lambda state: {}, [0.5, 0.9])
    assert (mdp.num_states, mdp.batch_shape) == (1, (2,))
    assert np.asarray(mdp.terminal).tolist() == [True]


def test_the_search_stops_at_the_limit():
    calls = []

    def endless(n):
        calls.append(n)
        return {"up": ((1e-9, n + step, 0) for step in range(10**9))}

    with pytest.raises(ValueError, match="more than max_states=50 states"):
        jaxdp.from_successors(0, endless, 0.9, max_states=50)
    assert calls == [0]
    assert jaxdp.from_successors(2, ruin, 0.9, max_states=6).num_states == 6


def test_progress_is_shown(capsys):
    jaxdp.from_successors(2, ruin, 0.9, progress=True)
    assert "6 states" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, r"outcomes\('a'\) returned None"),
        ({"go": []}, r"\['go'\] is empty"),
        ({"go": (1, "a", 0)}, r"\['go'\] has 1, but must be a list"),
        ({"go": [("a", 1, 0)]}, r"has \('a', 1, 0\)"),
        ({"go": [(1, "a")]}, "next_state, reward"),
        ({"go": [(1, ["a"], 0)]}, "a tuple or a frozenset"),
        ({"go": [(1.5, "a", 0), (-0.5, "a", 0)]}, "probability -0.5"),
        ({"go": [(np.nan, "a", 0)]}, "probability nan"),
        ({"go": [(1, "a", np.inf)]}, "pays inf"),
        ({"go": [(1, "a", -np.inf)]}, "like every action"),
    ],
)
def test_faults_are_named(returned, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxdp.from_successors("a", lambda state: returned, 0.9)


def test_the_users_own_error_is_not_disguised():
    with pytest.raises(TypeError, match="unsupported operand"):
        jaxdp.from_successors(None, lambda state: {"go": ((1, state + x, 0) for x in [1])}, 0.9)
