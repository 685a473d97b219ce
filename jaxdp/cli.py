"""The ``jaxdp`` command. It imports JAX only once its arguments are read, so help is instant."""

import argparse
import decimal
import importlib.util
import math
import re
import sys
import time
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import jaxdp

if TYPE_CHECKING:
    import numpy as np

    from jaxdp.models import MDP
    from jaxdp.solution import Solution

_LABEL_COLUMNS = "state", "action", "next_state"
_COLUMNS = *_LABEL_COLUMNS, "probability", "reward", "ended"
_STARTS_SHOWN = 10
# The options that suit only one kind of file.
_ONLY_FOR = {
    "a CSV file": ("terminal", "column", "encoding", "decimal"),
    "a Storm file": ("constants", "names"),
}
# The library's messages advise keywords. These are the options that do the same.
_ADVICE = {
    r"terminal=\[\.\.\.\]": "--terminal",
    r"^terminal lists": "an option names",
    r"pass table\.assign\(reward=0\)": "pass --rewards 0",
    r"\b(normalize|minimize)=True": r"--\1",
    r"\b(constants|rewards)=": r"--\1 ",
    rf"\b({'|'.join(_COLUMNS)})=(?=['\".])": r"--column \1=",
    r"tell pandas what the comma means.*": (
        "pass --decimal comma if the comma is the decimal mark, or else remove it"
    ),
    r", for instance with skiprows.*|; if the file says None or NA.*": "",
    r", or list both in labels=.*|, or pass episodic=True.*": "",
    r" ?The result is in \.solution.*": "",
    r"\b(pass a larger|loosen) (r?tol)\b": r"\1 --\2",
    r"mark an end as terminal, discount it, or use relative_value_iteration": (
        "give the model an end, or a discount below 1"
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxdp: error: {message}; see {self.prog} --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("jaxdp", description="Solve finite MDPs, with true error bounds.")
    solve = parser.add_subparsers(dest="command", required=True).add_parser(
        "solve",
        help="solve the model in a file",
        description="Solve the model in FILE, and print the start's value, its bound and the time.",
    )
    add = solve.add_argument
    add(
        "file",
        type=Path,
        metavar="FILE",
        help="transitions (.csv, .tsv), a model from jaxdp.save (.npz), or a file that Storm reads "
        "(.prism, .nm, .pm, .jani, .drn, .tra, .umb)",
    )
    add("-o", "--output", type=Path, help="write all values and the policy to this .csv or .npz")
    add("--start", metavar="STATE", help="whose value to print (default: the initial or first one)")

    add = solve.add_argument_group("what to compute").add_argument
    add(
        "--discount",
        type=_discounts,
        action="extend",
        metavar="G[,G...]",
        help="the best discounted total; several discounts are solved as one batch",
    )
    add(
        "--goal",
        action="append",
        metavar="STATES",
        help="the best probability of reaching this state, or Storm label or formula; repeatable",
    )
    add("--avoid", action="append", metavar="STATES", help="without first entering these")
    add("--total", action="store_true", help="the best total on the way to --goal instead")
    add("--minimize", action="store_true", help="the least is best: rewards are costs")
    add(
        "--rewards",
        type=_number_or_name,
        metavar="NAME",
        help="the column or Storm reward model that pays, or a number that every step pays",
    )
    add("--tol", type=_positive, help="the largest error to accept (1e-6 in float64)")
    add("--rtol", type=_positive, help="the same, relative to each state's own value")
    add("--normalize", action="store_true", help="divide each action's probabilities by their sum")

    add = solve.add_argument_group("CSV files").add_argument
    add("--terminal", action="append", metavar="STATE", help="episodes end here; repeatable")
    add(
        "--column",
        type=_column,
        action="append",
        metavar="ROLE=HEADER",
        help=f"another header for {', '.join(_COLUMNS)}; repeatable",
    )
    add("--encoding", help="of the file, such as cp1252 or utf-16 (default: utf-8)")
    add("--decimal", choices=("point", "comma"), help="the decimal mark: 1234.5 or 1.234,5")

    add = solve.add_argument_group("Storm's files").add_argument
    add("--constants", action="append", metavar="N=3,p=0.5", help="those that the file leaves open")
    add("--names", action="store_true", help="show states by their variables, and actions by name")
    return parser


def _discounts(text: str) -> list[float]:
    try:
        discounts = [float(part) for part in text.split(",")]
    except ValueError:
        discounts = [math.nan]
    if not all(0 <= discount <= 1 for discount in discounts):
        raise argparse.ArgumentTypeError(f"expected numbers in [0, 1] like 0.9,0.99, not {text!r}")
    return discounts


def _number_or_name(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _positive(text: str) -> float:
    number = _number_or_name(text)
    if isinstance(number, str) or not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")
    return number


def _column(text: str) -> tuple[str, str]:
    role, _, header = text.partition("=")
    if role not in _COLUMNS or not header:
        raise argparse.ArgumentTypeError(
            f"expected ROLE=HEADER, where ROLE is one of {', '.join(_COLUMNS)}, not {text!r}"
        )
    return role, header


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0, 1 if the model could not be solved, or 2 for bad input."""
    given = _parser().parse_args(argv)
    try:
        _solve_file(given)
    except KeyboardInterrupt:
        return 130
    except (OSError, ValueError, ImportError, MemoryError, jaxdp.ConvergenceError) as error:
        print(f"jaxdp: error: {_describe(error)}", file=sys.stderr)
        return 1 if isinstance(error, jaxdp.ConvergenceError | MemoryError) else 2
    return 0


def _describe(error: Exception) -> str:
    message = " ".join(str(error).splitlines()) or type(error).__name__
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}".replace("\n", " ")
    if isinstance(error, ModuleNotFoundError) and error.name == "pandas":
        return "reading a CSV file needs pandas; install it with pip install pandas"
    for keyword, option in _ADVICE.items():
        message = re.sub(keyword, option, message)
    return message


def _solve_file(given: argparse.Namespace) -> None:
    _check_question(given)
    given.file.open("rb").close()
    if given.output:
        _check_output(given.output, given.file)
    began = time.perf_counter()
    mdp = _read(given)
    starts = _starts(mdp, given.start)
    read = time.perf_counter()
    question, solution, over = _solve(mdp, given)
    solved = time.perf_counter()

    print(f"{given.file}: states {mdp.num_states:,}, actions {mdp.num_actions:,}\n{question}")
    _print_values(mdp, solution, starts, given)
    print(f"time: {read - began:.2f} s to read, {solved - read:.2f} s to solve", flush=True)
    if given.output and given.output.suffix.lower() == ".npz":
        jaxdp.save(given.output, solution)
    elif given.output:
        _write_table(mdp, solution, over, given)


def _check_question(given: argparse.Namespace) -> None:
    if not given.goal and (given.avoid or given.total):
        raise ValueError(f"{'--avoid' if given.avoid else '--total'} needs --goal")
    if given.goal and given.discount:
        raise ValueError("a goal is never discounted; leave out --goal or --discount")
    if _is_chance(given) and given.rewards:
        raise ValueError("rewards play no part in a probability; add --total, or drop --rewards")
    if given.total and given.avoid:
        raise ValueError("--avoid is only for probabilities; leave out --avoid or --total")


def _check_output(output: Path, source: Path) -> None:
    from jaxdp.archive import destination

    if output.exists() and output.samefile(source):
        raise ValueError(f"{output} is the input; give --output another name")
    if output.suffix.lower() not in (".csv", ".npz"):
        raise ValueError(f"the name of the output must end in .csv or .npz, unlike {output}")
    destination(output)


def _read(given: argparse.Namespace) -> "MDP":
    from jaxdp.interop.storm import SUFFIXES

    readers = {".npz": ("a saved model", _read_saved)}
    readers |= dict.fromkeys((".csv", ".tsv", ".txt"), ("a CSV file", _read_table))
    readers |= dict.fromkeys(SUFFIXES, ("a Storm file", _read_storm))
    if (suffix := given.file.suffix.lower()) not in readers:
        raise ValueError(f"the name of {given.file} must end in one of {', '.join(readers)}")
    kind, reader = readers[suffix]
    for other, names in _ONLY_FOR.items():
        for name in names:
            if other != kind and getattr(given, name):
                raise ValueError(f"--{name.replace('_', '-')} is for {other}, not for {kind}")
    if reader is not _read_saved and not (given.discount or given.goal):
        raise ValueError("say what to compute: pass --discount, as in --discount 0.95, or --goal")
    return reader(given)


def _discount(given: argparse.Namespace) -> float | list[float]:
    discounts = given.discount or [1.0]
    return discounts if len(discounts) > 1 else discounts[0]


def _has_costs(given: argparse.Namespace) -> bool:
    return given.minimize and not _is_chance(given)


def _paying(mdp: Any, reward: float | str | None) -> "MDP":
    """The model in which every step pays this, if it is a number."""
    import numpy as np

    if not isinstance(reward, float):
        return mdp
    if np.isinf(np.asarray(mdp.rewards)).any():
        raise ValueError("--rewards would allow the actions that infinite rewards now forbid")
    return mdp.replace(rewards=np.full(mdp.num_states, reward, mdp.dtype), reward_per="state")


def _read_table(given: argparse.Namespace) -> "MDP":
    from jaxdp.interop.columns import REWARD_HEADERS, plain
    from jaxdp.interop.files import read_csv

    headers: dict[str, Any] = {role: role for role in _LABEL_COLUMNS} | dict(given.column or [])
    encoding = given.encoding or "utf-8"
    try:
        labels = [headers[role] for role in _LABEL_COLUMNS]
        table = read_csv(given.file, labels, encoding, given.decimal)
    except UnicodeError as error:
        raise ValueError(
            f"{given.file} is not {encoding} text ({error}); save it as CSV UTF-8, or name its "
            "encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None
    except LookupError:
        raise ValueError(f"--encoding {encoding} is no known text encoding") from None
    if isinstance(given.rewards, str):
        headers["reward"] = given.rewards
    elif given.rewards is not None and set(REWARD_HEADERS).isdisjoint(map(plain, table)):
        table["reward"] = given.rewards
    ends = [*(given.terminal or []), *(given.goal or []), *(given.avoid or [])]
    options = {"normalize": given.normalize, "minimize": _has_costs(given) or None}
    mdp = jaxdp.from_table(table, _discount(given), terminal=ends, **headers, **options)
    return _paying(mdp, given.rewards)


def _read_storm(given: argparse.Namespace) -> "MDP":
    if importlib.util.find_spec("stormpy"):
        from stormpy import developer

        developer.set_log_level(developer.LogLevel.OFF)  # or it prints each error that it raises
    texts = [*(given.goal or []), *(given.avoid or []), given.start]
    return jaxdp.from_storm(
        given.file,
        _discount(given),
        constants=",".join(given.constants or []),
        rewards=0 if _is_chance(given) else given.rewards,
        formulas=[text for text in texts if text and not text.isdecimal()],
        names=given.names,
        minimize=given.minimize,
        normalize=given.normalize,
    )


def _read_saved(given: argparse.Namespace) -> "MDP":
    import numpy as np

    mdp = jaxdp.load(given.file)
    if not isinstance(mdp, jaxdp.MDP):
        raise ValueError(f"{given.file} holds a {type(mdp).__name__}, not a model")
    changes: dict[str, Any] = {"minimize": True} if _has_costs(given) else {}
    if isinstance(given.rewards, str):
        raise ValueError(f"a saved model has no rewards called {given.rewards!r}")
    if given.discount:
        shape = (-1, *[1] * len(mdp.batch_shape)) if len(given.discount) > 1 else ()
        changes["discount"] = np.reshape(given.discount, shape)
    return _paying(mdp.replace(**changes) if changes else mdp, given.rewards)


def _is_chance(given: argparse.Namespace) -> bool:
    return bool(given.goal) and not given.total


def _text(label: Hashable) -> str:
    """A state of a Storm model reads as the formula that selects it."""
    if not isinstance(label, tuple) or not hasattr(label, "_fields"):
        return str(label)
    values = (str(x).lower() if isinstance(x, bool) else x for x in label)
    return " & ".join(f"{name}={x}" for name, x in zip(label._fields, values, strict=True))


def _states(mdp: "MDP", option: str, texts: Sequence[str]) -> "np.ndarray":
    """The mask of the states that these texts name."""
    import numpy as np

    from jaxdp.models.labels import positions

    masks = mdp.labels.masks if mdp.labels else {}
    labels = mdp.labels.states if mdp.labels else range(mdp.num_states)
    chosen = np.zeros(mdp.num_states, bool)
    for text in texts:
        if text in masks:
            chosen |= masks[text]
        elif (place := positions([text], [*map(_text, labels)])[0]) >= 0:
            chosen[place] = True
        else:
            some = ", ".join(map(repr, map(_text, labels[:6]))) + ", ..." * (len(labels) > 6)
            raise ValueError(f"{option} names {text!r}, but the states are {some}")
    if not chosen.any() and option == "--start":
        raise ValueError(f"no state satisfies {texts[0]!r}; pass another --start")
    return chosen


def _starts(mdp: "MDP", start: str | None) -> list[int]:
    if start is None and not (mdp.labels and "init" in mdp.labels.masks):
        return [0]
    return _states(mdp, "--start", ["init" if start is None else start]).nonzero()[0].tolist()


def _solve(mdp: "MDP", given: argparse.Namespace) -> tuple[str, "Solution", Any]:
    """Words for the question, its answer, and the mask of the states where nothing is chosen."""
    import numpy as np

    options = {name: x for name in ("tol", "rtol") if (x := getattr(given, name)) is not None}
    over = False if (terminal := getattr(mdp, "terminal", None)) is None else np.asarray(terminal)
    total = "least expected total cost" if mdp.minimize else "greatest expected total reward"
    if not given.goal:
        return total, jaxdp.solve(mdp, **options), over
    goal, target = _states(mdp, "--goal", given.goal), " or ".join(given.goal)
    if given.total:
        return f"{total} until {target}", jaxdp.shortest_path(mdp, goal, **options), over | goal
    avoid = _states(mdp, "--avoid", given.avoid or [])
    question = f"{'least' if given.minimize else 'greatest'} probability of reaching {target}"
    question += f" before {' or '.join(given.avoid)}" if given.avoid else ""
    solution = jaxdp.reach_probability(mdp, goal, avoid, given.minimize, **options)
    return question, solution, over | goal | avoid


def _members(mdp: "MDP", given: argparse.Namespace) -> Iterator[tuple[tuple, dict[str, Any]]]:
    """Each member's index, and the columns that tell it from the others."""
    import numpy as np

    several = len(given.discount or []) > 1
    for index in np.ndindex(mdp.batch_shape):
        columns = {"discount": given.discount[index[0]]} if several else {}
        yield index, columns | {f"member_{axis}": x for axis, x in enumerate(index[several:])}


def _print_values(
    mdp: "MDP", solution: "Solution", starts: list[int], given: argparse.Namespace
) -> None:
    import numpy as np

    values, bounds = np.asarray(solution.values), np.asarray(solution.error_bound)
    upwards = decimal.Context(2, decimal.ROUND_CEILING)
    for index, columns in _members(mdp, given):
        member = "".join(f"{name} {x}, " for name, x in columns.items())
        bound = float(upwards.create_decimal_from_float(float(bounds[index])))
        for start in starts[:_STARTS_SHOWN]:
            state = _text(mdp.labels.states[start] if mdp.labels else start)
            state = state if state.isprintable() else repr(state)
            print(f"{member}from {state}: {float(values[index][start])}, error at most {bound:g}")
    if len(starts) > _STARTS_SHOWN:
        print(f"and {len(starts) - _STARTS_SHOWN:,} more starts; --output writes every value")


def _write_table(mdp: "MDP", solution: "Solution", over: Any, given: argparse.Namespace) -> None:
    import numpy as np

    from jaxdp.interop.files import write_csv

    labels = mdp.labels or jaxdp.Labels(range(mdp.num_states), range(mdp.num_actions))
    states, actions = [*map(_text, labels.states)], [*map(_text, labels.actions), ""]
    values, bounds = np.asarray(solution.values), np.asarray(solution.error_bound)
    policy, members = np.where(over, -1, np.asarray(solution.policy)), [*_members(mdp, given)]
    rows = (
        [*columns.values(), state, value, actions[action], float(bounds[index])]
        for index, columns in members
        for state, value, action in zip(
            states, values[index].tolist(), policy[index].tolist(), strict=True
        )
    )
    write_csv(given.output, [*members[0][1], "state", "value", "action", "error_bound"], rows)
