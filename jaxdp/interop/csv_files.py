"""CSV files as spreadsheets save them."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from jaxdp.interop.columns import plain

_MOST_TITLE_LINES, _LONGEST_HEADER = 100, 100_000
_THOUSANDS = re.compile(r"\s*[-+\N{MINUS SIGN}]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?\s*")
_SWAPPED = str.maketrans(".,", ",.")
_NUMERIC = re.compile(r"\s*[-+\N{MINUS SIGN}]?[\d.,]+(e[-+]?\d+)?\s*%?\s*", re.IGNORECASE)


def read_csv(
    path: Path, label_headers: Collection[str], encoding: str, decimal: str | None
) -> pd.DataFrame:
    """Every cell as text, indexed by the row numbers that a spreadsheet shows.

    The header is the first line that has the most of ``label_headers``, and shows the separator.
    ``decimal`` is "point", "comma", or None for a point that cannot be mistaken.
    """
    text = path.read_text(encoding)
    wanted = set(map(plain, label_headers))

    reader = functools.partial(csv.reader, skipinitialspace=True)
    # Line by line and cut short, because a wrong separator can leave a quotation open.
    top = itertools.islice(io.StringIO(text), _MOST_TITLE_LINES)
    candidates = [
        (len(wanted.intersection(map(plain, row))), -line, len(row), separator)
        for line, written in enumerate(top)
        for separator in ",;\t|"
        if any(row := next(reader([written[:_LONGEST_HEADER]], delimiter=separator), []))
    ]
    if not candidates:
        raise ValueError(f"{path} is empty")
    _, line, _, separator = max(candidates)
    lines = itertools.islice(io.StringIO(text), -line, None)
    cells: list[list[str]] = []
    try:
        cells.extend(reader(lines, delimiter=separator, strict=True))
    except csv.Error as error:
        number = len(cells) + 1 - line
        raise ValueError(f"row {number} has a stray quotation mark ({error})") from None
    header, body, first = cells[0], cells[1:], 2 - line
    while not header[-1].strip() and len(header) > 1:
        header.pop()
    for number, row in enumerate(body, first):
        if len(row) != len(header):
            if "".join(row[len(header) :]).strip():
                raise ValueError(
                    f"row {number} has more cells than the header's {len(header)}; put quotation "
                    f"marks round a cell that contains {separator!r}, or give its column a header"
                )
            row[:] = (row + [""] * len(header))[: len(header)]
    header = [name.strip() or f"Unnamed: {place}" for place, name in enumerate(header)]
    table = pd.DataFrame(body, pd.RangeIndex(first, first + len(body)), header, dtype=object)
    amounts = [place for place, name in enumerate(header) if plain(name) not in wanted]
    if decimal:
        table.iloc[:, amounts] = table.iloc[:, amounts].map(_plain_number, decimal=decimal)
    elif separator != ",":
        _refuse_unclear_points(table.iloc[:, amounts])
    return table


def _refuse_unclear_points(amounts: pd.DataFrame) -> None:
    """Where spreadsheets do not separate cells by commas, 1.250 often means 1250."""
    pointed = [cell for cell in set(amounts.to_numpy().flat) if "." in cell]
    numeric = [*filter(_NUMERIC.fullmatch, pointed)]
    if numeric and all(map(_THOUSANDS.fullmatch, numeric)):
        cell = min(numeric)
        raise ValueError(
            f"the point in {cell!r}, in row {(amounts == cell).any(axis=1).idxmax()}, could mark "
            "decimals or thousands; pass --decimal point, or --decimal comma for thousands"
        )


def _plain_number(cell: str, decimal: str) -> str:
    """With a decimal point and no mark between thousands, if the cell is a number."""
    if decimal == "point":
        return cell.replace(",", "") if _THOUSANDS.fullmatch(cell.translate(_SWAPPED)) else cell
    if _THOUSANDS.fullmatch(cell):
        cell = cell.replace(".", "")
    return cell.replace(",", ".") if _NUMERIC.fullmatch(cell) else cell
