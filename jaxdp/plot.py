"""Figures of solutions and sweeps. Each function draws on ``ax``, or on a new one, and returns it.

matplotlib is an optional dependency, and is imported only when something is drawn.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdp.problems.grids import DIRECTIONS, Layout, read_map
from jaxdp.solution import Solution
from jaxdp.sweeps.result import SweepResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["convergence", "grid_values", "sweep_heat_map", "sweep_lines"]

Member = int | tuple[int, ...]

# Beyond this many cells a side, arrows are thinned out and letters are left off.
_LEGIBLE_CELLS = 32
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
        solution: the result of a solver.
        grid: ``(height, width)``, or a map as `problems.grid_world` takes it, whose walls, goals
            and holes are then marked. State ``row * width + column`` is drawn in that cell.
        member: the index of one batch member, followed by the stage if there is a horizon.
        directions: each action's change of (row, column); by default left, down, right and up.
            A stochastic policy scales each arrow by its probability. None draws no arrows.
        ax: the matplotlib axes to draw on; by default those of a new figure.
        **style: passed to ``imshow``, such as ``cmap`` or ``vmin``.

    Returns:
        The axes.

    Examples:
        >>> layout = ["S.G", ".H."]
        >>> ax = grid_values(jaxdp.solve(jaxdp.problems.grid_world(layout)), layout)
        >>> ax.figure.savefig("grid.png")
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
    # An inset is as tall as the grid, however wide that is.
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label="value")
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
    color, thickness = ink[rows, columns], 0.04 + max(free.shape) / stride / 600
    ax.quiver(
        columns, rows, right, down, color=color, pivot=pivot, width=stride * thickness, **in_cells
    )


def convergence(
    solution: Solution, *, member: Member | None = None, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """The largest change of a value in each iteration, ``residuals[..., k]``, on a log scale.

    Args:
        solution: the result of ``value_iteration(mdp, history=k)``.
        member: the index of one batch member; by default each member gets a curve.
        ax: the matplotlib axes to draw on; by default those of a new figure.
        **style: passed to ``plot``, such as ``label`` or ``color``.

    Returns:
        The axes.

    Examples:
        >>> ax = convergence(jaxdp.value_iteration(jaxdp.problems.forest(), history=20))
        >>> ax.get_yscale()
        'log'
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


def sweep_lines(
    result: SweepResult,
    output: str,
    x: str,
    by: str | None = None,
    *,
    state: Member = (),
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """An output against the parameter ``x``, with one line for each value of the parameter ``by``.

    Other parameters, such as seeds, are averaged, and a band shows the middle 80% of the members.
    A point that includes a failed member is left out.

    Args:
        result: what `jaxdp.sweep` returned.
        output: a name that ``result[output]`` accepts.
        x: the name of the parameter on the horizontal axis.
        by: the name of the parameter that gets a line for each value.
        state: the entry to draw, if each member's output is an array, as ``values[S]`` is.
        ax: the matplotlib axes to draw on; by default those of a new figure.
        **style: passed to ``plot``.

    Returns:
        The axes.

    Examples:
        >>> result = jaxdp.sweep(jaxdp.problems.forest, fire=[0.1, 0.5], discount=[0.5, 0.9])
        >>> len(sweep_lines(result, "values", "fire", "discount", state=0).lines)
        2
    """
    from matplotlib import cm, colors, ticker

    table, title = _sweep_table(result, output, state, [x] if by is None else [by, x])
    xs, names = _sorted_axis(result, x), [None] if by is None else _sorted_axis(result, by)
    table = table.reshape(len(names), len(xs), -1)

    ax = _axes(ax)
    shades, numeric = None, by is not None and _is_numeric(result.axes[by])
    if len(names) > _LEGEND_LINES:
        levels = np.asarray(names) if numeric else np.arange(len(names))
        scale = colors.LogNorm if _is_geometric(levels) else colors.Normalize
        shades = cm.ScalarMappable(scale(float(levels.min()), float(levels.max())))
        bar = ax.figure.colorbar(shades, ax=ax, label=by)
        if not numeric:
            _name_ticks(bar.ax.yaxis, np.asarray(names))
    for number, (name, members) in enumerate(zip(names, table, strict=True)):
        look: dict[str, Any] = {"marker": "." if len(xs) <= _LEGIBLE_CELLS else None}
        if shades is not None:
            look = {"color": shades.to_rgba(levels[number])}
        elif by is not None:
            look["label"] = f"{name:.6g}" if numeric else str(name)
        places = xs if _is_numeric(xs) else xs.astype(str)
        (line,) = ax.plot(places, members.mean(-1), **look | style)
        if members.shape[-1] > 1 and shades is None:
            low, high = np.quantile(members, (0.1, 0.9), axis=-1)
            ax.fill_between(places, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel=x, ylabel=title)
    if _is_geometric(xs):
        ax.set_xscale("log")
    elif xs.dtype.kind in "iu":
        ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
    if ax.get_legend_handles_labels()[1]:
        ax.legend(title=by)
    return ax


def sweep_heat_map(
    result: SweepResult,
    output: str,
    x: str,
    y: str,
    *,
    state: Member = (),
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """An output over the parameters ``x`` and ``y``, with one cell for each pair of their values.

    Other parameters are averaged. A cell that includes a failed member is grey.

    Args:
        result: what `jaxdp.sweep` returned.
        output: a name that ``result[output]`` accepts.
        x: the name of the parameter on the horizontal axis.
        y: the name of the parameter on the vertical axis.
        state: the entry to draw, if each member's output is an array, as ``values[S]`` is.
        ax: the matplotlib axes to draw on; by default those of a new figure.
        **style: passed to ``imshow``.

    Returns:
        The axes.

    Examples:
        >>> result = jaxdp.sweep(jaxdp.problems.forest, fire=[0.1, 0.5], discount=[0.5, 0.9])
        >>> sweep_heat_map(result, "values", "fire", "discount", state=0).get_xlabel()
        'fire'
    """
    table, title = _sweep_table(result, output, state, [y, x])
    ax = _axes(ax)
    ax.set_facecolor("0.6")
    look: dict[str, Any] = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    ax.figure.colorbar(ax.imshow(table.mean(-1), **look | style), ax=ax, label=title)
    _name_ticks(ax.xaxis, _sorted_axis(result, x))
    _name_ticks(ax.yaxis, _sorted_axis(result, y))
    ax.set(xlabel=x, ylabel=y)
    return ax


def _sweep_table(
    result: SweepResult, output: str, state: Member, shown: list[str]
) -> tuple[np.ndarray, str]:
    """The output as ``[*shown, all other members]``, and words for its mean over the last axis."""
    if not set(shown) <= result.axes.keys() or len(set(shown)) < len(shown):
        raise ValueError(f"{shown} must be distinct parameters among {list(result.axes)}")
    index: Any = state if isinstance(state, tuple) else (state,)
    own = result[output].shape[len(result.shape) :]
    if len(index) != len(own):
        raise ValueError(f"each member's {output} has shape {own}; state= must index one entry")
    table = result[output][..., *index].astype(float)
    if output in result.outputs:
        table[~result.converged] = np.nan
    table = np.moveaxis(table, [list(result.axes).index(name) for name in shown], range(len(shown)))
    table = table[np.ix_(*(_order(result.axes[name]) for name in shown))]
    title = f"{output}{list(map(int, index)) if index else ''}"
    if others := [name for name, own in result.axes.items() if name not in shown and len(own) > 1]:
        title += f", mean over {' and '.join(others)}"
    return table.reshape(*table.shape[: len(shown)], -1), title


def _is_numeric(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "iuf"


def _is_geometric(labels: np.ndarray) -> bool:
    """Whether ascending labels span decades in steps that a linear scale would bunch together."""
    if not _is_numeric(labels) or len(labels) < 3 or not 0 < labels[0] <= labels[-1] / 100:
        return False
    return bool(np.median(labels) < labels[-1] / 5)


def _order(labels: np.ndarray) -> np.ndarray:
    return np.argsort(labels) if _is_numeric(labels) else np.arange(len(labels))


def _sorted_axis(result: SweepResult, name: str) -> np.ndarray:
    return result.axes[name][_order(result.axes[name])]


def _name_ticks(axis: Any, labels: np.ndarray) -> None:
    """Write some of the labels at the positions 0, 1, 2, ..."""
    places = np.arange(0, len(labels), math.ceil(len(labels) / _LEGEND_LINES))
    names = list(map(str, labels[places]))
    if labels.dtype.kind == "f":
        # Enough digits to tell a label from its neighbours, and 0.9999 from 1.
        landmarks = set(labels.tolist()) | {1.0}
        distinct = (
            d for d in range(3, 18) if len({f"{x:.{d}g}" for x in landmarks}) == len(landmarks)
        )
        digits = next(distinct, 17)
        names = [f"{label:.{digits}g}" for label in labels[places]]
    crowded = axis.axis_name == "x" and len(names) * max(map(len, names)) > 36
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_ticks(places, names, **slant)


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
