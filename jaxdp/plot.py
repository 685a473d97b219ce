"""Figures of solutions and sweeps. Each function draws on ``ax``, or on a new one, and returns it.

matplotlib is an optional dependency, and is imported only when something is drawn.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdp.problems.grids import DIRECTIONS, Layout, read_map
from jaxdp.solvers.solution import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Member = int | tuple[int, ...]

# Beyond this many cells a side, arrows are thinned out and letters are left off.
_LEGIBLE_CELLS = 40
# Beyond this many lines, a legend would hide them.
_LEGEND_LINES = 8


def grid_values(
    solution: Solution,
    grid: Layout | tuple[int, int],
    *,
    member: Member = (),
    directions: Sequence[tuple[int, int]] | None = DIRECTIONS,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """A heat map of the values ``[S]``, with an arrow for the policy's move in each cell.

    Args:
        grid: ``(height, width)``, or a map as `problems.grid_world` takes it, whose walls, goals
            and holes are then marked. State ``row * width + column`` is drawn in that cell.
        member: the index of one batch member, followed by the stage if there is a horizon.
        directions: each action's change of (row, column); by default left, down, right and up.
            A stochastic policy scales each arrow by its probability. None draws no arrows.
        style: passed to ``imshow``, such as ``cmap`` or ``vmin``.
    """
    from matplotlib.ticker import MaxNLocator

    is_shape = len(grid) == 2 and all(isinstance(size, int | np.integer) for size in grid)
    cells = np.full(np.array(grid), ".") if is_shape else read_map(grid)  # type: ignore[arg-type]
    if cells.ndim > 2:
        raise ValueError("grid must be one map: that of the member to draw")
    values = _member("values", solution.values, member, 1)
    # A smaller member of a stacked batch is padded with states that are worth 0.
    if len(values) < cells.size or (len(values) > cells.size and member == ()):
        raise ValueError(f"a {cells.shape} grid does not fit a solution with {len(values)} states")
    if values[cells.size :].any():
        raise ValueError(f"member {member} has more states than a {cells.shape} grid")
    values = values[: cells.size].reshape(cells.shape)

    ax = _axes(ax)
    ax.set_facecolor("0.6")
    shown = np.ma.masked_where(cells == "#", values)
    image = ax.imshow(shown, **{"interpolation": "nearest", "origin": "upper", **style})
    ax.figure.colorbar(image, ax=ax, label="value")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    bright = image.to_rgba(shown)[..., :3] @ (0.3, 0.59, 0.11) > 0.5
    ink = np.where(bright, "black", "white")
    ends = np.isin(cells, ("G", "H"))
    if max(cells.shape) <= _LEGIBLE_CELLS:
        size = min(12, 220 / max(cells.shape))
        for row, column in np.argwhere(ends):
            letter, color = cells[row, column], ink[row, column]
            ax.text(column, row, letter, color=color, size=size, ha="center", va="center")
    if directions is not None:
        policy = np.asarray(solution.policy)[member]
        _arrows(ax, policy, np.asarray(directions), ~ends & (cells != "#"), ink)
    return ax


def _arrows(
    ax: "Axes", policy: np.ndarray, directions: np.ndarray, free: np.ndarray, ink: np.ndarray
) -> None:
    count = policy.shape[1] if policy.ndim == 2 else policy.max() + 1
    if count > len(directions):
        raise ValueError(
            f"the policy has {count} actions, but directions lists {len(directions)}; "
            "give each a change of (row, column), or pass directions=None"
        )
    stride = math.ceil(max(free.shape) / _LEGIBLE_CELLS)
    rows, columns = stride * np.argwhere(free[::stride, ::stride]).T
    chosen = policy[rows * free.shape[1] + columns]
    if policy.ndim == 1:
        actions, lengths, pivot = chosen, 0.6, "middle"
    else:
        cell, actions = np.nonzero(chosen > 0.01)
        rows, columns, lengths, pivot = rows[cell], columns[cell], chosen[cell, actions] / 2, "tail"
    down, right = directions[actions].T * lengths * stride
    in_cells: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1, "units": "xy"}
    color = ink[rows, columns]
    ax.quiver(columns, rows, right, down, color=color, pivot=pivot, width=stride / 20, **in_cells)


def convergence(
    solution: Solution, *, member: Member | None = None, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """The largest change of a value in each iteration, ``residuals[..., k]``, on a log scale.

    Args:
        solution: the result of ``value_iteration(mdp, history=k)``.
        member: the index of one batch member; by default each member gets a curve.
        style: passed to ``plot``, such as ``label`` or ``color``.
    """
    from matplotlib.ticker import MaxNLocator

    if solution.residuals is None:
        raise ValueError("this solution has no history; use value_iteration(mdp, history=k)")
    residuals = np.asarray(solution.residuals)
    if member is not None:
        residuals = _member("residuals", residuals, member, 1)
    batch, steps = residuals.shape[:-1], np.arange(1, residuals.shape[-1] + 1)
    curves = np.where(residuals > 0, residuals, np.nan).reshape(-1, len(steps))

    ax = _axes(ax)
    if len(curves) > _LEGEND_LINES:
        style = {"color": "C0", "alpha": 0.3, "linewidth": 0.7, **style}
    elif batch:
        names = [f"member {', '.join(map(str, index))}" for index in np.ndindex(batch)]
        style = {"label": names if len(names) > 1 else names[0], **style}
    ax.plot(steps, curves.T, **style)
    ax.set(yscale="log", xlabel="iteration", ylabel="largest change in a value")
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if 0 < len(ax.get_legend_handles_labels()[1]) <= _LEGEND_LINES:
        ax.legend()
    return ax


def _member(name: str, array: Any, member: Member, rank: int) -> np.ndarray:
    chosen = np.asarray(array)[member]
    if chosen.ndim != rank:
        raise ValueError(
            f"{name} has shape {np.shape(array)}; pass member= with an index into "
            f"{np.shape(array)[:-rank]}"
        )
    return chosen


def _axes(ax: "Axes | None") -> "Axes":
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1] if ax is None else ax
