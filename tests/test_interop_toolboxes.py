import types

import numpy as np
import pytest
from scipy import sparse

import jaxdp

FOREST = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1.0, 0, 0]] * 3])
BY_ACTION = np.array([[0.0, 0], [0, 1], [4, 2]])
BY_TRANSITION = np.arange(18.0).reshape(2, 3, 3) - 7


def objects(matrices):
    array = np.empty(len(matrices), object)
    for number, matrix in enumerate(matrices):
        array[number] = matrix
    return array


LAYOUTS = {
    "array": np.array,
    "lists": np.ndarray.tolist,
    "tuple": tuple,
    "objects": objects,
    "sparse": lambda array: [sparse.csr_matrix(matrix) for matrix in array],
    "sparse objects": lambda array: objects([sparse.coo_array(matrix) for matrix in array]),
    "mixed": lambda array: [array[0], sparse.csc_matrix(array[1])],
}


def tables(mdp):
    """Transitions and expected rewards."""
    dense = mdp.to_dense()
    rewards = dense.rewards
    if dense.reward_per == "transition":
        rewards = (rewards * dense.transitions).sum(-1)
    elif dense.reward_per == "state":
        rewards = np.repeat(rewards[:, None], dense.num_actions, 1)
    if dense.feasible is not None:
        rewards = np.where(dense.feasible, rewards, -np.inf)
    return dense.transitions, rewards


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_mdptoolbox_layout(layout):
    expected = (FOREST * BY_TRANSITION).sum(-1).T
    cases = [(other(BY_TRANSITION), expected) for other in LAYOUTS.values()]
    cases += [(form(BY_ACTION), BY_ACTION) for form in (np.array, list, sparse.csr_matrix)]
    cases += [(form([1, 2, 3]), [[1, 1], [2, 2], [3, 3]]) for form in (np.array, list)]
    for given, expected in cases:
        transitions, rewards = tables(jaxdp.from_mdptoolbox(layout(FOREST), given, 0.9))
        np.testing.assert_array_equal(transitions, FOREST.swapaxes(0, 1))
        np.testing.assert_allclose(rewards, expected)


def test_as_many_actions_as_states_are_still_transposed():
    transitions = np.random.default_rng(0).dirichlet(np.ones(3), (3, 3))
    paid = np.arange(27.0).reshape(3, 3, 3)
    mdp = jaxdp.from_mdptoolbox(transitions, paid, 0.9)
    np.testing.assert_allclose(mdp.transitions[1, 2], transitions[2, 1])
    assert mdp.rewards[1, 2, 0] == paid[2, 1, 0]


def test_sparse_matrices_keep_a_reward_for_each_transition():
    paid = np.where(FOREST > 0, BY_TRANSITION, np.nan)
    mdp = jaxdp.from_mdptoolbox(LAYOUTS["sparse"](FOREST), paid, 0.9)
    assert mdp.to_dense().rewards[1, 0].tolist() == [-4, 0, -2]


def test_other_layouts_are_refused():
    with pytest.raises(ValueError, match="use DenseMDP"):
        jaxdp.from_mdptoolbox(FOREST.swapaxes(0, 1), BY_ACTION, 0.9)
    with pytest.raises(ValueError, match=r"rewards has shape \(2, 3\)"):
        jaxdp.from_mdptoolbox(FOREST, BY_ACTION.T, 0.9)


PRODUCT = {
    "R": np.array([[5, 10], [-1, -np.inf]]),
    "Q": np.array([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 0]]]),
    "s_indices": None,
}
PAIRS = {
    "R": np.array([5, 10, -1]),
    "Q": np.array([[0.5, 0.5], [0, 1], [0, 1]]),
    "s_indices": np.array([0, 0, 1]),
    "a_indices": np.array([0, 1, 0]),
}


@pytest.mark.parametrize("form", [PRODUCT, PAIRS, {**PAIRS, "Q": sparse.csr_matrix(PAIRS["Q"])}])
def test_both_quantecon_forms(form):
    mdp = jaxdp.from_quantecon(types.SimpleNamespace(**form, beta=0.95))
    transitions, rewards = tables(mdp)
    np.testing.assert_array_equal(transitions, PRODUCT["Q"])
    np.testing.assert_array_equal(rewards, PRODUCT["R"])
    assert mdp.discount == 0.95
    assert mdp.labels is None


def test_quantecon_state_values_become_labels():
    ddp = types.SimpleNamespace(**PRODUCT, beta=0.95, state_values=np.array([[0, 1], [2, 3]]))
    labels = jaxdp.from_quantecon(ddp).labels
    assert (labels.states, labels.actions) == (((0, 1), (2, 3)), (0, 1))
    with pytest.raises(TypeError, match="DiscreteDP"):
        jaxdp.from_quantecon(FOREST)


def from_arrays(form, transitions, rewards, **options):
    """Each reader's model of ``transitions[A, S, S]`` and ``rewards[S, A]``."""
    if form in LAYOUTS:
        by_transition = np.broadcast_to(rewards.T[..., None], transitions.shape)
        return jaxdp.from_mdptoolbox(LAYOUTS[form](transitions), by_transition, 0.9, **options)
    ddp = types.SimpleNamespace(Q=transitions.swapaxes(0, 1), R=rewards, beta=0.9)
    if form == "pairs":
        ddp.s_indices, ddp.a_indices = np.indices(rewards.shape).reshape(2, -1)
        ddp.Q, ddp.R = ddp.Q.reshape(rewards.size, -1), rewards.ravel()
    return jaxdp.from_quantecon(ddp, **options)


READERS = pytest.mark.parametrize("form", ["array", "sparse", "product", "pairs"])


@READERS
def test_readers_take_the_keywords_that_errors_advise(form):
    short = FOREST.copy()
    short[1, 2] = 0
    with pytest.raises(ValueError, match="state 2, action 1"):
        from_arrays(form, short, BY_ACTION)
    assert from_arrays(form, short, BY_ACTION, episodic=True).episodic
    assert from_arrays(form, short, BY_ACTION, terminal=[0, 0, 1]).terminal[2]
    assert not from_arrays(form, short, BY_ACTION, feasible=short.any(-1).T).feasible[2, 1]


@READERS
def test_rows_are_rescaled(form):
    for probability, options in (0.333, {}), (0.33, {"normalize": True}):
        mdp = from_arrays(form, np.full((2, 3, 3), probability), BY_ACTION, **options)
        transitions, rewards = tables(mdp)
        np.testing.assert_allclose(transitions, 1 / 3)
        np.testing.assert_allclose(rewards, BY_ACTION)


@READERS
def test_costs_are_minimised(form):
    costs = np.array([[5.0, 1], [5, 1], [5, 1]])
    solution = jaxdp.value_iteration(from_arrays(form, FOREST, costs, minimize=True))
    np.testing.assert_allclose(solution.values, 10, atol=1e-5)


def test_quantecon_forbids_with_minus_infinity_even_among_costs():
    mdp = jaxdp.from_quantecon(types.SimpleNamespace(**PRODUCT, beta=0.5), minimize=True)
    assert jaxdp.value_iteration(mdp).policy.tolist() == [0, 0]


@pytest.mark.parametrize("layout", ["stacked", "by action", "pairs"])
def test_from_scipy_takes_a_sparse_reward_for_each_transition(layout):
    def matrix(table):
        rows = sparse.csr_array(table.transpose(1, 0, 2).reshape(6, 3))
        layouts = {"stacked": rows, "by action": [*map(sparse.coo_array, table)]}
        return layouts.get(layout, rows[::-1])

    pairs = {"states": [2, 2, 1, 1, 0, 0], "actions": [1, 0] * 3} if layout == "pairs" else {}
    # One possible transition has no stored reward, and impossible ones have some.
    paid = np.where(np.arange(18).reshape(2, 3, 3) == 1, 0, BY_TRANSITION)
    mdp = jaxdp.SparseMDP.from_scipy(matrix(FOREST), matrix(paid), 0.9, **pairs)
    assert mdp.reward_per == "transition"
    np.testing.assert_allclose(jaxdp.q_values(mdp, np.zeros(3)), (FOREST * paid).sum(-1).T)
