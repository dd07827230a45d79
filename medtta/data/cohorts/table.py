"""Tables of text as spreadsheets save them."""

import csv
from collections.abc import Callable, Iterator
from io import StringIO
from pathlib import Path

from medtta.errors import InputError
from medtta.names import folded

LARGEST_TABLE = 64 * 2**20
"""In bytes."""

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20


def read_table(path: Path, is_key: Callable[[str], bool], key: str) -> dict[int, dict[str, str]]:
    """Rows by line number, under lower-case headings. The header is the row with the key column."""
    text = _read_text(path)
    try:
        for delimiter in _DELIMITERS:
            rows = _rows(text, delimiter)
            for _, (_, cells) in zip(range(_TITLE_ROWS), rows, strict=False):
                headings = [folded(cell) for cell in cells]
                if any(map(is_key, headings)):
                    return _records(path, headings, rows)
    except csv.Error as error:
        raise InputError(f"{path}: not a table ({error}). Save it again as CSV.") from None
    raise InputError(f"{path}: no column is headed `{key}`. Add a header row that names it.")


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > LARGEST_TABLE:
            raise InputError(f"{path}: is over the limit of {LARGEST_TABLE >> 20} MB. Split it.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot be opened ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f'{path}: is not UTF-8 text. Save it again as "CSV UTF-8".') from None


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _records(
    path: Path, headings: list[str], rows: Iterator[tuple[int, list[str]]]
) -> dict[int, dict[str, str]]:
    if repeated := [name for name in headings if name and headings.count(name) > 1]:
        raise InputError(f"{path}: two columns are headed `{repeated[0]}`. Rename or remove one.")
    records = {}
    for line, cells in rows:
        if any(cells[len(headings) :]):
            raise InputError(
                f"{path}, line {line}: has more cells than the header's {len(headings)}. "
                "Put quotes around a value that holds the separator."
            )
        if [folded(cell) for cell in cells] != headings:
            padded = cells + [""] * len(headings)
            records[line] = {
                name: cell for name, cell in zip(headings, padded, strict=False) if name
            }
    return records
