"""CSV files as spreadsheets save and open them."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxdp import archive
from jaxdp.interop.columns import plain

if TYPE_CHECKING:
    import pandas as pd

_MOST_TITLE_LINES, _LONGEST_HEADER = 100, 100_000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"\s*[-+\N{MINUS SIGN}]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?\s*")
_NUMERIC = re.compile(r"\s*[-+\N{MINUS SIGN}]?[\d.,]+(e[-+]?\d+)?\s*%?\s*", re.IGNORECASE)


def read_csv(
    path: Path, label_headers: Collection[str], encoding: str, decimal: str | None
) -> "pd.DataFrame":
    """Every cell as text, indexed by the row numbers that a spreadsheet shows.

    The header is the first line that has the most of ``label_headers``, and shows the separator.
    ``decimal`` is "point", "comma", or None for a point that cannot be mistaken.
    """
    import pandas as pd

    text = path.read_bytes().decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    if "\0" in text:  # as in UTF-16 without its mark
        raise UnicodeError("it has NUL characters")
    wanted = set(map(plain, label_headers))

    reader = functools.partial(csv.reader, skipinitialspace=True)
    # Line by line and cut short, because a wrong separator can leave a quotation open.
    top = itertools.islice(io.StringIO(text, newline=""), _MOST_TITLE_LINES)
    candidates = [
        (len(wanted.intersection(map(plain, row))), -line, len(row), separator)
        for line, written in enumerate(top)
        for separator in ",;\t|"
        if any(row := next(reader([written[:_LONGEST_HEADER]], delimiter=separator), []))
    ]
    if not candidates:
        raise ValueError(f"{path} is empty")
    _, line, _, separator = max(candidates)
    lines = itertools.islice(io.StringIO(text, newline=""), -line, None)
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
    if decimal == "comma":
        for place in amounts:
            table.isetitem(place, table.iloc[:, place].map(_with_point))
    elif decimal is None and separator != ",":
        _refuse_unclear_points(table.iloc[:, amounts])
    return table


def _refuse_unclear_points(amounts: "pd.DataFrame") -> None:
    """Where spreadsheets do not separate cells by commas, 1.250 often means 1250."""
    pointed = [cell for cell in set(amounts.to_numpy().flat) if "." in cell]
    numeric = [*filter(_NUMERIC.fullmatch, pointed)]
    if numeric and all(map(_THOUSANDS.fullmatch, numeric)):
        cell = min(numeric)
        raise ValueError(
            f"the point in {cell!r}, in row {(amounts == cell).any(axis=1).idxmax()}, could mark "
            "decimals or thousands; pass --decimal point, or --decimal comma for thousands"
        )


def _with_point(cell: str) -> str:
    """Where the comma is the decimal mark, a point can only stand between thousands."""
    if not _NUMERIC.fullmatch(cell):
        return cell
    if _THOUSANDS.fullmatch(cell):
        cell = cell.replace(".", "")
    return cell.replace(",", ".")


def write_csv(path: archive.PathLike, header: Sequence[str], rows: Iterable[Sequence]) -> None:
    """UTF-8, in which no text is a formula. A failure leaves the old file."""
    with (
        archive.replacing(archive.destination(path)) as file,
        io.TextIOWrapper(file, "utf-8", newline="") as text,
    ):
        writer = csv.writer(text)
        writer.writerow(header)
        writer.writerows([_inert(x) if isinstance(x, str) else x for x in row] for row in rows)


def _inert(text: str) -> str:
    runs = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{text}" if runs and not _NUMBER.fullmatch(text) else text
