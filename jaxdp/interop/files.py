"""CSV files as spreadsheets save and open them, and where a file may be written."""

import csv
import io
import itertools
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxdp import archive
from jaxdp.interop.columns import plain

if TYPE_CHECKING:
    import pandas as pd

_MOST_TITLE_LINES = 100
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_NUMERIC = re.compile(r"\s*[-+\N{MINUS SIGN}]?[\d.,]+(e[-+]?\d+)?\s*%?\s*", re.IGNORECASE)


def destination(path: archive.PathLike) -> Path:
    """The regular file that writing to ``path`` makes or replaces."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {target.parent}")
    return target


def read_csv(
    path: Path, label_headers: Collection[str], encoding: str, decimal_comma: bool
) -> "pd.DataFrame":
    """Every cell as text, indexed by the row numbers that a spreadsheet shows.

    The header is the first line that has the most of ``label_headers``, and shows the separator.
    """
    import pandas as pd

    text = path.read_bytes().decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    if "\0" in text:  # as in UTF-16 without its mark
        raise UnicodeError("it has NUL characters")
    wanted = set(map(plain, label_headers))

    def rows(separator: str, strict: bool = False) -> Iterable[list[str]]:
        lines = io.StringIO(text, newline="")
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)

    candidates = [
        (len(wanted.intersection(map(plain, row))), -line, len(row), separator)
        for separator in ",;\t|"
        for line, row in enumerate(itertools.islice(rows(separator), _MOST_TITLE_LINES))
        if any(row)
    ]
    if not candidates:
        raise ValueError(f"{path} is empty")
    _, line, _, separator = max(candidates)
    cells: list[list[str]] = []
    try:
        cells.extend(rows(separator, strict=True))
    except csv.Error as error:
        raise ValueError(f"row {len(cells) + 1} has a stray quotation mark ({error})") from None
    header, body, first = cells[-line], cells[1 - line :], 2 - line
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
    for place, name in enumerate(header):
        if decimal_comma and plain(name) not in wanted:
            table.isetitem(place, table.iloc[:, place].map(_with_point))
    return table


def _with_point(cell: str) -> str:
    """Where the comma is the decimal mark, a point can only stand between thousands."""
    if not _NUMERIC.fullmatch(cell):
        return cell
    if re.fullmatch(r"\W*[1-9]\d{0,2}(\.\d{3})+(,\d+)?\s*", cell):
        cell = cell.replace(".", "")
    return cell.replace(",", ".")


def write_csv(path: archive.PathLike, header: Sequence[str], rows: Iterable[Sequence]) -> None:
    """UTF-8, in which no text is a formula. A failure leaves the old file."""
    with (
        archive.replacing(destination(path)) as file,
        io.TextIOWrapper(file, "utf-8", newline="") as text,
    ):
        writer = csv.writer(text)
        writer.writerow(header)
        writer.writerows([_inert(x) if isinstance(x, str) else x for x in row] for row in rows)


def _inert(text: str) -> str:
    runs = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{text}" if runs and not _NUMBER.fullmatch(text) else text
