"""Grid worlds from a text map, and random mazes: examples of `SparseMDP`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.problems.parameters import Parameter, check_sizes, probability, real

type Layout = str | Sequence[Any] | np.ndarray

CELLS = {".": "floor", "F": "floor", "S": "start", "G": "goal", "H": "hole", "#": "wall"}
# The change of (row, column) for left, down, right and up: FrozenLake's order.
DIRECTIONS = ((0, -1), (1, 0), (0, 1), (-1, 0))


def grid_world(
    layout: Layout,
    *,
    slip: Parameter = 0.0,
    step_reward: Parameter = 0.0,
    goal_reward: Parameter = 1.0,
    hole_reward: Parameter = 0.0,
    discount: Parameter = 0.99,
    sparse: bool = False,
) -> DenseMDP | SparseMDP:
    """A walk on a map, or a batch of walks on a list of maps of one size (see `read_map`).

    The state is `row * width + column`, and the actions are left, down, right and up. A move goes
    to either side with probability `slip / 2`; against a wall or the edge it stays put. Each move
    pays `step_reward`, plus `goal_reward` or `hole_reward` when it enters such a cell. Goals, holes
    and walls are terminal. `slip=2/3` gives Gymnasium's FrozenLake.

    Args:
        layout: a map, or a list of maps, as `read_map` takes it.
        slip: ``[...]``, the chance that a move goes to one side or the other.
        step_reward: ``[...]``, for every move.
        goal_reward: ``[...]``, for entering a goal.
        hole_reward: ``[...]``, for entering a hole.
        discount: ``[...]``, from 0 to 1.
        sparse: whether to return a `SparseMDP` instead of a `DenseMDP`.

    Returns:
        A model with ``height * width`` states and 4 actions.

    Examples:
        >>> jaxdp.solve(grid_world(["S.G"], discount=0.9)).values.round(3)
        array([0.9, 1. , 0. ])
    """
    cells = read_map(layout)
    successors, probabilities = slippery_moves(cells == "#", slip)
    cells = cells.reshape(*cells.shape[:-2], -1)

    def chance_of_entering(kind: str) -> Any:
        entered = np.take_along_axis(cells == kind, successors.reshape(*cells.shape[:-1], -1), -1)
        return (probabilities * entered.reshape(successors.shape)).sum(-1)

    rewards = (
        real("step_reward", step_reward, 2)
        + real("goal_reward", goal_reward, 2) * chance_of_entering("G")
        + real("hole_reward", hole_reward, 2) * chance_of_entering("H")
    )
    terminal = np.isin(cells, ["G", "H", "#"])
    mdp = SparseMDP(successors, probabilities, rewards, discount, terminal=terminal)
    return mdp if sparse else mdp.to_dense()


def slippery_moves(walls: np.ndarray, slip: Parameter) -> tuple[np.ndarray, Any]:
    """Successors and probabilities `[..., S, 4, 3]` for a mask of walls `[..., height, width]`."""
    *batch_shape, height, width = walls.shape
    states = np.arange(height * width, dtype=np.int32)
    rows, columns = np.divmod(states, width)
    neighbours = np.stack(
        [
            (rows + down).clip(0, height - 1) * width + (columns + right).clip(0, width - 1)
            for down, right in DIRECTIONS
        ],
        axis=-1,
    )
    blocked = walls.reshape(*batch_shape, -1)[..., neighbours]
    destinations = np.where(blocked, states[:, None], neighbours)

    # The three outcomes of an action: one side, straight ahead, the other side.
    headings = (np.arange(4)[:, None] + np.array([-1, 0, 1])) % 4
    ahead = np.broadcast_to([0.0, 1.0, 0.0], (states.size, 4, 3))
    slip = probability("slip", slip, 3)
    return destinations[..., headings], ahead * (1 - slip) + (1 - ahead) * slip / 2


def read_map(layout: Layout) -> np.ndarray:
    """The characters `[..., height, width]` of a map, or of a list of maps.

    A map is text with one row a line, a list of rows, or an array of characters. Blank lines and
    indentation are ignored. The cells are `.` or `F` floor, `S` start (also floor), `G` goal,
    `H` hole and `#` wall.

    Args:
        layout: a map, or a list of maps of one size.

    Returns:
        An array ``[..., height, width]`` of single characters.

    Examples:
        >>> read_map(["S.", "#G"]).tolist()
        [['S', '.'], ['#', 'G']]
    """
    cells = _characters(layout)
    if cells.ndim < 2 or cells.size == 0:
        raise ValueError("a map needs at least one row and one column")
    unknown = np.argwhere(~np.isin(cells, list(CELLS)))
    if len(unknown):
        *member, row, column = place = tuple(unknown[0].tolist())
        known = ", ".join(f"{cell!r} {meaning}" for cell, meaning in CELLS.items())
        raise ValueError(
            f"unknown cell {str(cells[place])!r} in row {row}, column {column}"
            f"{f' of map {member}' if member else ''}; the cells are {known}"
        )
    return cells


def _characters(layout: Layout) -> np.ndarray:
    if isinstance(layout, np.ndarray) and layout.dtype in ("S1", "U1"):
        return layout.astype("U1")
    if isinstance(layout, str):
        layout = layout.splitlines()
    if all(_is_row(row) for row in layout):
        kind, parts = "row", [np.array(list("".join(row).strip()), "U1") for row in layout]
        parts = [row for row in parts if row.size]
    elif all(isinstance(part, str | Sequence | np.ndarray) for part in layout):
        kind, parts = "map", [_characters(part) for part in layout]
    else:
        raise ValueError("a map must be text, a list of rows of text, or an array of characters")
    for number, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ValueError(
                f"{kind} {number} has shape {part.shape}, but {kind} 0 has shape {parts[0].shape}"
            )
    return np.array(parts, "U1")


def _is_row(part: Any) -> bool:
    """Whether this is one line of text, or a list of single characters."""
    if isinstance(part, str):
        return "\n" not in part.strip()
    return isinstance(part, Sequence) and all(isinstance(c, str) and len(c) == 1 for c in part)


def maze_map(height: int, width: int, *, walls: float = 0.2, seed: int = 0) -> np.ndarray:
    """A random map `[height, width]` in which every floor cell can reach the goal.

    Each cell is a wall with probability `walls`. All but the largest open region is then filled in,
    and that region's last cell, near the bottom right, is the goal.

    Args:
        height: the number of rows.
        width: the number of columns.
        walls: the chance that a cell is drawn as a wall.
        seed: the same seed gives the same map.

    Returns:
        An array ``[height, width]`` of the characters ``.``, ``#`` and ``G``.

    Examples:
        >>> maze_map(2, 3, walls=0).tolist()
        [['.', '.', '.'], ['.', '.', 'G']]
    """
    from scipy import ndimage  # slow to import

    check_sizes(1, height=height, width=width)
    floor = np.random.default_rng(seed).random((height, width)) >= probability("walls", walls)
    if not floor.any():
        raise ValueError(f"walls={walls} left no floor in a {height} by {width} maze")
    regions, _ = ndimage.label(floor)
    floor = regions == np.bincount(regions[floor]).argmax()
    cells = np.where(floor, ".", "#")
    cells.flat[np.flatnonzero(floor)[-1]] = "G"
    return cells


def maze(
    height: int,
    width: int,
    *,
    walls: float = 0.2,
    slip: Parameter = 0.2,
    discount: Parameter = 0.999,
    seed: int = 0,
) -> SparseMDP:
    """The `grid_world` on `maze_map(height, width)` in which each step costs 1 until the goal.

    Args:
        height: the number of rows.
        width: the number of columns.
        walls: the chance that a cell is drawn as a wall.
        slip: ``[...]``, the chance that a move goes to one side or the other.
        discount: ``[...]``, from 0 to 1.
        seed: the same seed gives the same map.

    Returns:
        A sparse model with ``height * width`` states and 4 actions.

    Examples:
        >>> maze(30, 40)
        SparseMDP(states=1200, actions=4, discount=0.999, float64)
    """
    cells = maze_map(height, width, walls=walls, seed=seed)
    return grid_world(
        cells, slip=slip, step_reward=-1, goal_reward=0, discount=discount, sparse=True
    ).to_sparse()
