"""The ``jaxdp`` command. It imports JAX only once its arguments are read, so help is instant."""

import argparse
import io
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jaxdp

_COLUMNS = "state", "action", "next_state", "probability", "reward", "ended"
# The library's messages advise keywords. These are the options that do the same.
_ADVICE = {
    r"terminal=\[\.\.\.\]": "--terminal",
    r"^terminal lists": "an option names",
    r"pass table\.assign\(reward=0\)": "pass --rewards 0",
    r"must describe a set of states": r"\g<0>, such as the goal that follows F in a query",
    r"make the state terminal": "name the state with --terminal",
    r"\b(normalize|minimize)=True": r"--\1",
    r"\b(constants|rewards)=": r"--\1 ",
    rf"\b({'|'.join(_COLUMNS)})=(?=['\".])": r"--column \1=",
    r"tell pandas what the comma means.*": (
        "pass --decimal comma if the comma marks decimals, or --decimal point if it marks thousands"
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
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _check_question(given)
        from jaxdp.cli.solving import solve_file

        solve_file(given)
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


def _check_question(given: argparse.Namespace) -> None:
    if not given.goal and (given.avoid or given.total):
        raise ValueError(f"{'--avoid' if given.avoid else '--total'} needs --goal")
    if given.goal and given.discount:
        raise ValueError("a goal is never discounted; leave out --goal or --discount")
    if given.goal and not given.total and given.rewards:
        raise ValueError("rewards play no part in a probability; add --total, or drop --rewards")
    if given.total and given.avoid:
        raise ValueError("--avoid is only for probabilities; leave out --avoid or --total")
