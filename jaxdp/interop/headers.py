"""Which column of a pandas table has which role."""

import re
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from jaxdp.interop.columns import Columns, as_flags, plain, tidy
from jaxdp.models.labels import some

# Headers that are read without being named, once case and punctuation are taken out.
REWARD_HEADERS = "reward", "rewards", "cost", "costs"
_ENDING = re.compile(r"(is|has)?(episode)?(ended|terminal|terminated?|termination|done)s?(flag)?")
_CUT_SHORT = re.compile(r"(info)?(is|was)?(timelimit)?(truncated|truncation|timeout|timedout)s?")
# Words that suggest an ending without saying for certain which way the flag points.
_LIKE_AN_ENDING = re.compile(
    r"(episode)?end(s|ed|ing)?|(not?|is)?dones?|(non|not|is)?termin\w*|terms?|finish\w*|final|"
    r"absorb\w*|(game)?over|last|stop(s|ped)?|continu\w*|masks?|dead|alive"
)


def read_columns(
    table: pd.DataFrame, headers: Mapping[str, Hashable | None], minimize: bool | None
) -> tuple[Columns, bool]:
    """The columns by role, and whether the rewards are costs.

    If "reward" or "ended" has None for a header, it goes by its usual headers or is absent.
    """
    if not isinstance(table, pd.DataFrame):
        raise TypeError(
            f"expected a pandas DataFrame, not {type(table).__name__}; "
            "read a file with pandas.read_csv or the like"
        )
    levels = [name for name in table.index.names if name is not None and name not in table]
    flat = table.reset_index(levels) if levels else table
    columns, found = [cells for _, cells in flat.items()], {}
    for role, header in headers.items():
        if header is not None:
            if (cells := _called(header, columns)) is None:
                raise _missing(flat, role, header)
            found[role] = cells

    def unread() -> list[pd.Series]:
        return [cells for cells in columns if all(cells is not x for x in found.values())]

    if "ended" not in found:
        found |= _endings(unread())
    if "reward" not in found and (paid := _rewards(unread(), minimize)) is not None:
        found["reward"] = paid
        minimize = _is_cost(paid) if minimize is None else minimize
    return Columns(found, table.index), bool(minimize)


def _called(header: Hashable, columns: list[pd.Series]) -> pd.Series | None:
    found = [cells for cells in columns if cells.name == header] or [
        cells for cells in columns if plain(cells.name) == plain(header)
    ]
    if not found:
        return None
    # pandas renames a repeated header "x" to "x.1".
    found += [cells for cells in columns if cells.name == f"{found[0].name}.1"]
    if len(found) > 1:
        listed = " and ".join(repr(cells.name) for cells in found)
        raise ValueError(f"columns {listed} could both be {header!r}; drop or rename one")
    return found[0]


def _is_cost(cells: pd.Series) -> bool:
    return plain(cells.name) in ("cost", "costs")


def _rewards(columns: list[pd.Series], minimize: bool | None) -> pd.Series | None:
    """None only if no column could hold the rewards."""
    for header in REWARD_HEADERS:
        if (cells := _called(header, columns)) is not None:
            if minimize and not _is_cost(cells) and any(map(_is_cost, columns)):
                raise ValueError(
                    "the table has both rewards and costs; say which column to minimize, as in "
                    "reward='cost'"
                )
            return cells
    for cells in columns:
        saved_index = cells.name == "Unnamed: 0"
        if not saved_index and cells.dropna().astype(str).str.contains(r"\d").any():
            raise ValueError(
                f"the table has no column 'reward' or 'cost', but {cells.name!r} holds numbers; "
                f"name the right column, as in reward={cells.name!r}, and add minimize=True if it "
                "holds costs; if nothing is paid, pass table.assign(reward=0)"
            )
    return None


def _endings(columns: list[pd.Series]) -> dict[str, pd.Series]:
    """The roles "ended" and "truncated". Ignoring such a column would let episodes run on."""
    usual = [(x, as_flags(tidy(x))) for x in columns if _ENDING.fullmatch(plain(x.name))]
    usual = [(x, flags) for x, flags in usual if not np.isnan(flags).all()] or usual
    # Beside another flag, "done" also covers the episodes that were only cut short.
    usual = [(x, flags) for x, flags in usual if "done" not in plain(x.name)] or usual
    if not usual:
        _refuse_unclear_endings(columns)
        return {}
    ending, flags = usual[0]
    for other, its_flags in usual[1:]:
        if not np.array_equal(flags, its_flags, equal_nan=True):
            raise ValueError(
                f"columns {ending.name!r} and {other.name!r} could both mark the end of an "
                "episode, and they differ; name the one that does with ended=..."
            )
    cuts = [cells for cells in columns if _CUT_SHORT.fullmatch(plain(cells.name))]
    found = {"ended": _called(ending.name, columns)}
    return found | ({"truncated": cuts[0]} if cuts and "done" in plain(ending.name) else {})


def _refuse_unclear_endings(columns: list[pd.Series]) -> None:
    for cells in columns:
        words = {x.lower() for x in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(cells.name))}
        # "last_action" and "final_reward" may hold nothing but 0 and 1.
        if any(map(_LIKE_AN_ENDING.fullmatch, words)) and not words & {"action", "reward", "cost"}:
            filled = tidy(cells.dropna().astype(str)).dropna()
            if len(filled) and not np.isnan(as_flags(filled)).any():
                raise ValueError(
                    f"column {cells.name!r} looks as if it marks the end of an episode; pass "
                    f"ended={cells.name!r} if it is true there, add its opposite as a column "
                    "'ended' if it is false there, or drop it if it means something else"
                )


def _missing(table: pd.DataFrame, role: str, header: Hashable) -> ValueError:
    headers, top = list(table.columns), table.head(20).reset_index()
    hint = f"name the right one with {role}=..."
    for separator in ";\t|,":
        if any(plain(header) in map(plain, str(name).split(separator)) for name in headers):
            hint = f"read the file with sep={separator!r}"
    if any(plain(cell) == plain(header) for cell in top.to_numpy(object).flat):
        hint = "the header seems to be further down, so read the file with skiprows=..."
    return ValueError(f"the table has no column {header!r}, only {some(headers, 12)}; {hint}")
