"""Small problems whose answers are in the textbooks."""

import numpy as np

from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.problems.grids import grid_world, read_map, slippery_moves
from jaxdp.problems.parameters import Parameter, check_sizes, probability, real


def corridor(length: int = 3, *, discount: Parameter = 1.0) -> DenseMDP:
    """Cells 1 to `length`, with the terminal state 0 at the left end and a wall at the right.

    The actions are left and right, and each step costs 1.

    Args:
        length: the number of cells beside the terminal one.
        discount: ``[...]``, from 0 to 1.

    Returns:
        A dense model with ``length + 1`` states and 2 actions.

    Examples:
        >>> jaxdp.solve(corridor(3)).values.round(6)
        array([ 0., -1., -2., -3.])
    """
    check_sizes(1, length=length)
    cells = np.arange(length + 1)
    successors = (cells[:, None] + np.array([-1, 1])).clip(0, length)
    transitions = np.eye(length + 1)[successors]
    return DenseMDP(transitions, np.full(successors.shape, -1.0), discount, terminal=cells == 0)


def small_grid(*, discount: Parameter = 1.0) -> DenseMDP:
    """The 4×4 `grid_world` with two terminal corners (Sutton and Barto, example 4.1).

    Args:
        discount: ``[...]``, from 0 to 1.

    Returns:
        A dense model with 16 states and 4 actions, in which each step costs 1.

    Examples:
        >>> jaxdp.solve(small_grid()).values[:4].round(6)
        array([ 0., -1., -2., -3.])
    """
    return _costly_steps(["G...", "....", "....", "...G"], discount)


def shortest_path_grid(*, discount: Parameter = 1.0) -> DenseMDP:
    """The 4×4 `grid_world` in which each step costs 1 until the top left corner.

    Args:
        discount: ``[...]``, from 0 to 1.

    Returns:
        A dense model with 16 states and 4 actions.

    Examples:
        >>> print(jaxdp.solve(shortest_path_grid()).values[-1].round(6))
        -6.0
    """
    return _costly_steps(["G...", "....", "....", "...."], discount)


def _costly_steps(rows: list[str], discount: Parameter) -> DenseMDP:
    return grid_world(rows, step_reward=-1, goal_reward=0, discount=discount).to_dense()


def robot(
    *, step_reward: Parameter = -0.02, slip: Parameter = 0.2, discount: Parameter = 0.99
) -> DenseMDP:
    """Russell and Norvig's 4×3 world, on the map `...G / .#.H / S...`.

    States and actions are those of `grid_world`, but a reward is paid in the cell being left. The
    two exits therefore have the values +1 and −1, and the episode ends after them.

    Args:
        step_reward: ``[...]``, paid in each cell that is no exit.
        slip: ``[...]``, the chance that a move goes to one side or the other.
        discount: ``[...]``, from 0 to 1.

    Returns:
        A dense model with 12 states and 4 actions.

    Examples:
        >>> jaxdp.solve(robot()).values[:4].round(2)
        array([0.86, 0.9 , 0.93, 1.  ])
    """
    cells = read_map(["...G", ".#.H", "S..."])
    successors, probabilities = slippery_moves(cells == "#", slip)
    cells = cells.ravel()
    exit_reward = 1.0 * (cells == "G") - 1.0 * (cells == "H")
    inside = exit_reward == 0
    rewards = exit_reward + inside * real("step_reward", step_reward, 1)
    return SparseMDP(
        successors,
        probabilities * inside[:, None, None],
        rewards[..., None] * np.ones(4),
        discount,
        terminal=cells == "#",
        episodic=True,
    ).to_dense()


def forest(
    num_states: int = 3,
    *,
    fire: Parameter = 0.1,
    wait_reward: Parameter = 4.0,
    cut_reward: Parameter = 2.0,
    discount: Parameter = 0.9,
    sparse: bool = False,
) -> DenseMDP | SparseMDP:
    """Forest management, as in the MDP Toolbox. The state is the forest's age.

    Action 0 waits: the forest ages, or burns back to age 0 with probability `fire`. Action 1 cuts
    it back to age 0. The oldest forest pays `wait_reward` or `cut_reward`; cutting a younger one
    pays 1, except at age 0.

    Args:
        num_states: the number of ages.
        fire: ``[...]``, the chance of a fire in one year.
        wait_reward: ``[...]``, for leaving the oldest forest standing.
        cut_reward: ``[...]``, for cutting the oldest forest.
        discount: ``[...]``, from 0 to 1.
        sparse: whether to return a `SparseMDP` instead of a `DenseMDP`.

    Returns:
        A model with ``num_states`` states and 2 actions.

    Examples:
        >>> jaxdp.solve(forest()).values.round(3)
        array([26.244, 29.484, 33.484])
    """
    check_sizes(2, num_states=num_states)
    age = np.arange(num_states)[:, None]
    cut = np.array([False, True])
    unburnt = np.where(cut, 0, np.minimum(age + 1, num_states - 1))
    successors = np.stack([unburnt, 0 * unburnt], axis=-1)
    fire = probability("fire", fire, 3) * ~cut[:, None]
    burnt = np.broadcast_to([0.0, 1.0], successors.shape)
    probabilities = burnt * fire + (1 - burnt) * (1 - fire)

    oldest = age == num_states - 1
    rewards = (
        real("wait_reward", wait_reward, 2) * (oldest & ~cut)
        + real("cut_reward", cut_reward, 2) * (oldest & cut)
        + ((age > 0) & ~oldest & cut)
    )
    mdp = SparseMDP(successors, probabilities, rewards, discount, reward_per="action")
    return mdp if sparse else mdp.to_dense()


def gambler(
    goal: int = 100, *, heads: Parameter = 0.4, min_stake: int = 1, discount: Parameter = 1.0
) -> SparseMDP:
    """Bet on coin flips until ruin or `goal` (Sutton and Barto, example 4.3).

    The state is the capital and the action is the stake, at most what is held and what is still
    needed. Reaching the goal pays 1, so a value is the chance of getting there. `min_stake=0`
    allows the bet of nothing, which ties with the best bet and never ends the game.

    Args:
        goal: the capital at which the gambler has won.
        heads: ``[...]``, the chance of winning one bet.
        min_stake: 0 or 1.
        discount: ``[...]``, from 0 to 1.

    Returns:
        A sparse model with ``goal + 1`` states and ``goal // 2 + 1`` actions.

    Examples:
        >>> jaxdp.solve(gambler()).values[[25, 50, 75]].round(4)
        array([0.16, 0.4 , 0.64])
    """
    check_sizes(2, goal=goal)
    if min_stake not in (0, 1):
        raise ValueError(f"min_stake must be 0 or 1, not {min_stake!r}")
    capital, stake = np.ogrid[: goal + 1, : goal // 2 + 1]
    successors = np.stack([capital + stake, capital - stake], axis=-1).clip(0, goal)
    won = np.broadcast_to([1.0, 0.0], successors.shape)
    heads = probability("heads", heads, 3)
    probabilities = won * heads + (1 - won) * (1 - heads)
    return SparseMDP(
        successors,
        probabilities,
        (probabilities * (successors == goal)).sum(-1),
        discount,
        terminal=np.isin(capital[:, 0], [0, goal]),
        feasible=(stake >= min_stake) & (stake <= np.minimum(capital, goal - capital)),
    )
