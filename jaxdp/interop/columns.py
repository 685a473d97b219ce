"""The columns of a pandas table as clean arrays, or an error that names the column and the row."""

import numbers
import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jaxdp.models.labels import normal_form

_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_WITH_COMMA = r"[-+]?[\d.]*,[\d.,]+"

# Headers that are read without being named, once case and punctuation are taken out.
REWARD_HEADERS = "reward", "rewards", "cost", "costs"
_ENDING = re.compile(r"(is|has)?(episode)?(ended|terminal|terminated?|termination|done)s?(flag)?")
_CUT_SHORT = re.compile(r"(info)?(is|was)?(timelimit)?(truncated|truncation|timeout|timedout)s?")
# Words that suggest an ending without saying for certain which way the flag points.
_LIKE_AN_ENDING = re.compile(
    r"(episode)?end(s|ed|ing)?|(not?|is)?dones?|(non|not|is)?termin\w*|terms?|finish\w*|final|"
    r"absorb\w*|(game)?over|last|stop(s|ped)?|continu\w*|masks?|dead|alive"
)


class Columns:
    """Some columns of a DataFrame, each known by its role, without blank rows or stray spaces.

    ``wanted`` maps a role to its header. The roles "reward" and "ended" may map to None, and then
    go by their usual headers or are absent. ``holds_costs`` says that such a header was "cost".
    """

    def __init__(self, frame: Any, wanted: Mapping[str, Hashable | None]) -> None:
        import pandas as pd

        if not isinstance(frame, pd.DataFrame):
            raise TypeError(
                f"expected a pandas DataFrame, not {type(frame).__name__}; "
                "read a file with pandas.read_csv or the like"
            )
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        self._rows = frame.index
        if levels:
            frame = frame.reset_index(levels)
        self._excused: dict[str, np.ndarray] = {}
        positions = {}
        for role, header in wanted.items():
            if header is not None:
                if (position := _position(frame, header)) is None:
                    raise _missing(frame, role, header)
                positions[role] = position
        others = [i for i in range(frame.shape[1]) if i not in positions.values()]
        unread = frame.iloc[:, others]
        self.has_costs = any(plain(name) in ("cost", "costs") for name in unread.columns)
        self.holds_costs = False
        if wanted["reward"] is None:
            for header in REWARD_HEADERS:
                if (position := _position(unread, header)) is not None:
                    positions["reward"] = others[position]
                    self.holds_costs = header.startswith("cost")
                    break
        if wanted["ended"] is None and (position := _ending(unread)) is not None:
            positions["ended"] = others[position]
            cuts = [i for i in others if _CUT_SHORT.fullmatch(plain(frame.columns[i]))]
            if cuts and "done" in plain(unread.columns[position]):
                positions["truncated"] = cuts[0]
        self._unread = frame.iloc[:, [i for i in others if i not in positions.values()]]
        self._headers = {role: frame.columns[position] for role, position in positions.items()}
        self._cells = {role: _tidy(frame.iloc[:, position]) for role, position in positions.items()}

        blank = np.logical_and.reduce([cells.isna().to_numpy() for cells in self._cells.values()])
        if blank.all():
            raise ValueError("the table has no rows")
        if blank.any():
            self._rows = self._rows[~blank]
            self._cells = {role: _restore(cells[~blank]) for role, cells in self._cells.items()}

    def __contains__(self, role: str) -> bool:
        return role in self._cells

    def refuse_unread_numbers(self) -> None:
        """Raise if the rewards, which have no column, might be under some other header."""
        for header, cells in self._unread.items():
            saved_index = header == "Unnamed: 0"
            if not saved_index and cells.dropna().astype(str).str.contains(r"\d").any():
                raise ValueError(
                    f"the table has no column 'reward' or 'cost', but {header!r} holds numbers; "
                    f"name the right column, as in reward={header!r}, and add minimize=True if it "
                    "holds costs; if nothing is paid, pass table.assign(reward=0)"
                )

    def refuse_stray_rows(self) -> None:
        """Raise for a row of units, totals or notes, which spreadsheets put around the data."""
        state, action, reached = (self._cells[x] for x in ("state", "action", "next_state"))
        amounts = [self._cells[x].iloc[0] for x in ("probability", "reward") if x in self]
        only_text = np.isnan([*map(_number, amounts)]).all() and str in map(type, amounts)
        if only_text and len(state) > 1 and _is_alone(state, 0) and _is_alone(action, 0):
            text = next(cell for cell in amounts if isinstance(cell, str))
            if not re.fullmatch(_WITH_COMMA, text):
                raise ValueError(
                    f"{self.row(0)} has {text!r} in place of a number; if it is a row of units or "
                    "a second header, leave it out, for instance with skiprows=[1] in read_csv"
                )
        stray = (action.isna() & reached.isna()).to_numpy().copy()
        if re.fullmatch(r"(grand)?(total|sum)s?", plain(state.iloc[-1])):
            stray[-1] |= _is_alone(state, -1) and _is_alone(action, -1) and _is_alone(reached, -1)
        for position in np.flatnonzero(stray)[:1]:
            raise ValueError(
                f"{self.row(position)} is not a step from a state by an action to a next state; "
                "if it is a row of totals, a note or a terminal state, leave it out of the table"
            )

    def row(self, position: int) -> str:
        """Words for a row, by its label in the DataFrame's index."""
        name = f"row {self._rows[position : position + 1].tolist()[0]!r}"
        return name if self._rows.is_unique else f"{name} (position {position})"

    def refuse(self, role: str, faulty: np.ndarray, problem: str) -> None:
        """Raise for the first faulty cell, if there is one."""
        for position in np.flatnonzero(faulty)[:1]:
            cell = self._cells[role].iloc[position : position + 1].tolist()[0]
            raise ValueError(
                f"column {self._headers[role]!r} has {cell!r} in {self.row(position)}, {problem}"
            )

    def allow_blanks(self, role: str, rows: np.ndarray) -> None:
        """Let these rows go without a label in this column; `numbered` gives them -1."""
        self._excused[role] = rows

    def _filled(self, role: str, hint: str = "") -> Any:
        cells = self._cells[role]
        for position in np.flatnonzero(cells.isna() & ~self._excused.get(role, np.False_))[:1]:
            raise ValueError(
                f"column {self._headers[role]!r} is blank in {self.row(position)}{hint}"
            )
        return cells

    def numbers(self, role: str) -> np.ndarray:
        import pandas as pd

        cells = self._filled(role)
        if cells.dtype.kind in "biuf":
            return cells.to_numpy(np.float32 if cells.to_numpy().dtype == np.float32 else float)
        codes, distinct = pd.factorize(cells.astype(object))
        parsed = np.array([_number(cell) for cell in distinct])[codes]
        for position in np.flatnonzero(np.isnan(parsed))[:1]:
            comma = re.fullmatch(_WITH_COMMA, str(cells.iloc[position]))
            hint = "; tell pandas what the comma means, with decimal=',' or thousands=','"
            self.refuse(role, np.isnan(parsed), f"which is not a number{hint if comma else ''}")
        return parsed

    def flags(self, role: str) -> np.ndarray:
        flags = _as_flags(self._filled(role, "; fill its blanks with False if they mean that"))
        problem = "which is neither true nor false; drop the column if it does not mark endings"
        self.refuse(role, np.isnan(flags), problem)
        return flags.astype(bool)

    def numbered(self, *roles: str) -> tuple[list[Hashable], list[np.ndarray]]:
        """The labels that these columns share, and each column as positions among them.

        Numbers come in ascending order, so that 0, 1, 2, ... stay what they are. Other labels come
        in order of appearance.
        """
        import pandas as pd

        hint = "; if the file says None or NA there, read it with keep_default_na=False"
        codes, distinct = {}, {}
        for role in roles:
            codes[role], found = pd.factorize(self._filled(role, hint))
            distinct[role] = _restore(found) if (codes[role] < 0).any() else found
        if all(found.dtype.kind == "i" for found in distinct.values()):
            # Far quicker than a dictionary, with its Python object for each label.
            ascending = pd.Index(np.concatenate([*distinct.values()])).unique().sort_values()
            labels, places = ascending.tolist(), [*map(ascending.get_indexer, distinct.values())]
        else:
            labels, places = self._united(distinct, codes)
        # A blank has code -1, which picks the last entry.
        pairs = zip(places, codes.values(), strict=True)
        return labels, [np.append(place, -1).astype(np.int64)[code] for place, code in pairs]

    def _united(self, distinct: dict[str, Any], codes: dict[str, np.ndarray]) -> tuple[list, list]:
        """The labels of all the columns, and the places among them of each column's own."""
        own = {role: found.tolist() for role, found in distinct.items()}
        if parsed := {
            x for role in own if self._cells[role].dtype.kind in "iuf" for x in own[role]
        }:
            own = {role: self._matched(role, own[role], codes[role], parsed) for role in own}
        keys = [list(map(normal_form, found)) for found in own.values()]
        # The first spelling stays, so that the user's own text finds it in a pandas index.
        spellings: dict[Any, Any] = {}
        for found, normal in zip(own.values(), keys, strict=True):
            spellings = dict(zip(reversed(normal), reversed(found), strict=True)) | spellings
        order: list[Any] = list(dict.fromkeys(key for normal in keys for key in normal))
        if all(issubclass(kind, numbers.Real) for kind in set(map(type, order))):
            order.sort()
        number = {key: position for position, key in enumerate(order)}
        return [spellings[key] for key in order], [[*map(number.get, normal)] for normal in keys]

    def _matched(self, role: str, labels: list, codes: np.ndarray, parsed: set) -> list:
        """pandas reads 1, 2 as numbers in one column and 1, 2, end as text in the next."""
        if not all(isinstance(label, str) for label in labels):
            return labels
        spelled = {str(number): number for number in parsed}
        unclear = [label not in spelled and _number(label) in parsed for label in labels]
        self.refuse(
            role,
            np.array([*unclear, False])[codes],
            "as text, while another column has the same label as a number; "
            "read the file with dtype=str to keep every label as it is written",
        )
        return [spelled.get(label, label) for label in labels]


def plain(header: Hashable) -> str:
    """'Next State', 'next-state' and 'nextState' are one header."""
    return re.sub(r"[\W_]", "", str(normal_form(header))).casefold()


def _position(frame: Any, header: Hashable) -> int | None:
    headers = list(frame.columns)
    found = [i for i, name in enumerate(headers) if name == header] or [
        i for i, name in enumerate(headers) if plain(name) == plain(header)
    ]
    if not found:
        return None
    # pandas renames a repeated header "x" to "x.1".
    found += [i for i, name in enumerate(headers) if name == f"{headers[found[0]]}.1"]
    if len(found) > 1:
        listed = " and ".join(repr(headers[i]) for i in found)
        raise ValueError(f"columns {listed} could both be {header!r}; drop or rename one")
    return found[0]


def _ending(frame: Any) -> int | None:
    """The position of the column that marks endings. Ignoring it would let episodes run on."""
    headers = list(frame.columns)
    usual = [i for i, name in enumerate(headers) if _ENDING.fullmatch(plain(name))]
    flags = {i: _as_flags(_tidy(frame.iloc[:, i])) for i in usual}
    usual = [i for i in usual if not np.isnan(flags[i]).all()] or usual
    # Beside another flag, "done" also covers the episodes that were only cut short.
    usual = [i for i in usual if "done" not in plain(headers[i])] or usual
    for i in usual[1:]:
        if not np.array_equal(flags[usual[0]], flags[i], equal_nan=True):
            raise ValueError(
                f"columns {headers[usual[0]]!r} and {headers[i]!r} could both mark the end of an "
                "episode, and they differ; name the one that does with ended=..."
            )
    if usual:
        return _position(frame, headers[usual[0]])
    for header, cells in frame.items():
        words = {x.lower() for x in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(header))}
        # "last_action" and "final_reward" may hold nothing but 0 and 1.
        if any(map(_LIKE_AN_ENDING.fullmatch, words)) and not words & {"action", "reward", "cost"}:
            filled = _tidy(cells.dropna().astype(str)).dropna()
            if len(filled) and not np.isnan(_as_flags(filled)).any():
                raise ValueError(
                    f"column {header!r} looks as if it marks the end of an episode; pass "
                    f"ended={header!r} if it is true there, add its opposite as a column 'ended' "
                    "if it is false there, or drop it if it means something else"
                )
    return None


def _as_flags(cells: Any) -> np.ndarray:
    """1 for true, 0 for false, and NaN for anything else."""
    if cells.dtype.kind not in "biuf":
        cells = cells.astype(str).str.lower().str.removesuffix(".0").map(_FLAGS)
    flags = cells.astype(float).to_numpy()
    return np.where((flags == 0) | (flags == 1), flags, np.nan)


def _is_alone(cells: Any, position: int) -> bool:
    """Whether this cell is blank, or no other in its column is like it."""
    cell = cells.iloc[[position]]
    return bool(cell.isna().all() or cells.isin(cell).sum() == 1)


def _missing(frame: Any, role: str, header: Hashable) -> ValueError:
    headers, top = list(frame.columns), frame.head(20).reset_index()
    hint = f"name the right one with {role}=..."
    for separator in ";\t|,":
        if any(plain(header) in map(plain, str(name).split(separator)) for name in headers):
            hint = f"read the file with sep={separator!r}"
    if any(plain(cell) == plain(header) for cell in top.to_numpy(object).flat):
        hint = "the header seems to be further down, so read the file with skiprows=..."
    shown = ", ".join(map(repr, headers[:12])) + (", ..." if len(headers) > 12 else "")
    return ValueError(f"the table has no column {header!r}, only {shown}; {hint}")


def _tidy(cells: Any) -> Any:
    """Text without the spaces around it; empty text is blank."""
    import pandas as pd

    if cells.dtype.kind != "O":
        return cells
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:
        raise ValueError(
            f"column {cells.name!r} holds lists or arrays; a label can be a tuple instead"
        ) from None
    tidied = [(cell.strip() or None) if isinstance(cell, str) else cell for cell in distinct]
    # A blank has code -1, which picks the last entry.
    return pd.Series(np.fromiter([*tidied, None], object)[codes], dtype=object)


def _restore(cells: Any) -> Any:
    """Undo pandas' widening of integers to floats, which a blank row causes."""
    if cells.dtype == np.float64 and ((cells % 1 == 0) & (abs(cells) < 2**53)).all():
        return cells.astype(np.int64)
    return cells


def _number(cell: Any) -> float:
    if isinstance(cell, str):
        cell = re.sub(r"\s*%$", "e-2", cell.replace("\N{MINUS SIGN}", "-"))
    try:
        return float(cell)
    except (TypeError, ValueError):
        return np.nan
