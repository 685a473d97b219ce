"""Answering the command's question, on the screen and in a file."""

import csv
import decimal
import io
import re
import time
from argparse import Namespace
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np

import jaxdp
from jaxdp import archive
from jaxdp.cli.reading import read_model
from jaxdp.models import MDP
from jaxdp.models.labels import Labels, positions, some
from jaxdp.solution import Solution

_STARTS_SHOWN = 10
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def solve_file(given: Namespace) -> None:
    given.file.open("rb").close()
    if given.output:
        _check_output(given.output, given.file)
    began = time.perf_counter()
    mdp = read_model(given)
    labels = mdp.labels or Labels(range(mdp.num_states), range(mdp.num_actions))
    starts = _starts(labels, given.start)
    read = time.perf_counter()
    question, solution, over = _solve(mdp, labels, given)
    solved = time.perf_counter()

    print(f"{given.file}: states {mdp.num_states:,}, actions {mdp.num_actions:,}\n{question}")
    _print_values(solution, labels, starts, given.discount)
    print(f"time: {read - began:.2f} s to read, {solved - read:.2f} s to solve", flush=True)
    if given.output and given.output.suffix.lower() == ".npz":
        jaxdp.save(given.output, solution)
    elif given.output:
        _write_table(given.output, solution, labels, over, given.discount)


def _check_output(output: Path, source: Path) -> None:
    if output.exists() and output.samefile(source):
        raise ValueError(f"{output} is the input; give --output another name")
    if output.suffix.lower() not in (".csv", ".npz"):
        raise ValueError(f"the name of the output must end in .csv or .npz, unlike {output}")
    archive.destination(output)


def _text(label: Hashable) -> str:
    """A state of a Storm model reads as the formula that selects it."""
    if not isinstance(label, tuple) or not hasattr(label, "_fields"):
        return str(label)
    values = (str(x).lower() if isinstance(x, bool) else x for x in label)
    return " & ".join(f"{name}={x}" for name, x in zip(label._fields, values, strict=True))


def _states(labels: Labels, option: str, texts: Sequence[str]) -> np.ndarray:
    """The mask of the states that these texts name."""
    chosen = np.zeros(len(labels.states), bool)
    for text in texts:
        if text in labels.masks:
            chosen |= labels.masks[text]
        elif (place := positions([text], names := [*map(_text, labels.states)])[0]) >= 0:
            chosen[place] = True
        else:
            raise ValueError(f"{option} names {text!r}, but the states are {some(names)}")
    return chosen


def _starts(labels: Labels, start: str | None) -> list[int]:
    if start is None and "init" not in labels.masks:
        return [0]
    start = "init" if start is None else start
    if not (starts := np.flatnonzero(_states(labels, "--start", [start])).tolist()):
        raise ValueError(f"no state satisfies {start!r}; pass another --start")
    return starts


def _solve(mdp: MDP, labels: Labels, given: Namespace) -> tuple[str, Solution, np.ndarray]:
    """Words for the question, its answer, and the mask of the states where nothing is chosen."""
    options = {name: x for name in ("tol", "rtol") if (x := getattr(given, name)) is not None}
    goal = _states(labels, "--goal", given.goal or [])
    avoid = _states(labels, "--avoid", given.avoid or [])
    terminal = getattr(mdp, "terminal", None)
    over = goal | avoid | (terminal is not None and np.asarray(terminal))
    total = "least expected total cost" if mdp.minimize else "greatest expected total reward"
    if not given.goal:
        return total, jaxdp.solve(mdp, **options), over
    target = " or ".join(given.goal)
    if given.total:
        return f"{total} until {target}", jaxdp.shortest_path(mdp, goal, **options), over
    question = f"{'least' if given.minimize else 'greatest'} probability of reaching {target}"
    question += f" before {' or '.join(given.avoid)}" if given.avoid else ""
    return question, jaxdp.reach_probability(mdp, goal, avoid, given.minimize, **options), over


def _members(solution: Solution, discounts: list[float] | None) -> Iterator[tuple[tuple, dict]]:
    """Each member's index, and the columns that tell it from the others."""
    for index in np.ndindex(np.shape(solution.status)):
        columns = {"discount": discounts[index[0]]} if discounts and discounts[1:] else {}
        others = index[len(columns) :]
        yield index, columns | {f"member_{axis}": x for axis, x in enumerate(others)}


def _print_values(
    solution: Solution, labels: Labels, starts: list[int], discounts: list[float] | None
) -> None:
    values, bounds = np.asarray(solution.values), np.asarray(solution.error_bound)
    upwards = decimal.Context(2, decimal.ROUND_CEILING)
    for index, columns in _members(solution, discounts):
        member = "".join(f"{name} {x}, " for name, x in columns.items())
        bound = float(upwards.create_decimal_from_float(float(bounds[index])))
        for start in starts[:_STARTS_SHOWN]:
            state = _text(labels.states[start])
            state = state if state.isprintable() else repr(state)
            print(f"{member}from {state}: {float(values[index][start])}, error at most {bound:g}")
    if len(starts) > _STARTS_SHOWN:
        print(f"and {len(starts) - _STARTS_SHOWN:,} more starts; --output writes every value")


def _write_table(
    path: Path, solution: Solution, labels: Labels, over: np.ndarray, discounts: list[float] | None
) -> None:
    """A failure leaves the old file."""
    states, actions = [*map(_cell, labels.states)], [*map(_cell, labels.actions), ""]
    values, bounds = np.asarray(solution.values), np.asarray(solution.error_bound)
    policy, members = np.where(over, -1, solution.policy), [*_members(solution, discounts)]
    with (
        archive.replacing(archive.destination(path)) as file,
        io.TextIOWrapper(file, "utf-8", newline="") as text,
    ):
        writer = csv.writer(text)
        writer.writerow([*members[0][1], "state", "value", "action", "error_bound"])
        for index, columns in members:
            member, bound = columns.values(), float(bounds[index])
            rows = zip(states, values[index].tolist(), policy[index].tolist(), strict=True)
            writer.writerows([*member, state, value, actions[a], bound] for state, value, a in rows)


def _cell(label: Hashable) -> str:
    """Text that a spreadsheet will not run as a formula."""
    text = _text(label)
    runs = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{text}" if runs and not _NUMBER.fullmatch(text) else text
