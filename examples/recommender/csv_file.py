"""Reads named columns from a CSV file, also after a spreadsheet has saved it in its own way."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from recommender.data import DataError

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 20  # a title or notes may stand above the header


def read_columns(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells under `columns` for each row that is not blank."""
    lines = io.StringIO(_read_text(path), newline=None).readlines()
    header_line, delimiter, header = _find_header(path, lines, columns)
    positions = [header.index(plain_name(column)) for column in columns]
    width = max(position for position, name in enumerate(header) if name) + 1

    rows = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells):
                if len(cells) <= max(positions) or any(cells[width:]):
                    raise DataError(f"{path}:{line}: expected {width} cells, found {len(cells)}")
                yield line, [cells[position] for position in positions]
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}:{line}: {error}; check the quotes on this line") from None


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DataError(f'{path}: the text is not UTF-8; save it as "CSV UTF-8"') from None


def plain_name(name: str) -> str:
    """Makes `userId`, `USER_ID` and `User Id` the same name."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


def _find_header(
    path: Path, lines: Sequence[str], columns: Sequence[str]
) -> tuple[int, str, list[str]]:
    """The line number, delimiter and names of the first line that names the most `columns`."""
    if not lines:
        raise DataError(f"{path}:1: the file is empty")
    candidates = [
        (number, delimiter, [plain_name(name) for name in line.split(delimiter)])
        for number, line in enumerate(lines[:HEADER_SEARCH_LINES], start=1)
        for delimiter in DELIMITERS
    ]
    wanted = {plain_name(column) for column in columns}
    number, delimiter, header = max(candidates, key=lambda each: len(wanted.intersection(each[2])))
    for column in columns:
        if (count := header.count(plain_name(column))) != 1:
            problem = "more than one column" if count else "no column"
            raise DataError(
                f"{path}:{number}: {problem} named {column}; the header needs {', '.join(columns)}"
            )
    return number, delimiter, header
