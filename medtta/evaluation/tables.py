"""CSV files in which names stay text: `007` is no number, `NA` no gap and `=1+1` no formula."""

import re
from pathlib import Path

import pandas as pd

from medtta.atomic import written_whole
from medtta.errors import InputError

TEXT_COLUMNS = (
    "method",
    "site",
    "case",
    "patient",
    "class",
    "status",
    "decision",
    "reason",
    "unsuitable",
    "error",
    "mask",
    "note",
    "version",
)

# Spreadsheets take a leading apostrophe to mean text. One already there is escaped too, so that
# reading can always take the first one off.
_NEEDS_APOSTROPHE = re.compile(r"['\t\r\n]|\s*[=+\-@]")


def write_table(table: pd.DataFrame, path: str | Path) -> None:
    """Write a table, whole or not at all, so that no spreadsheet runs any of its text."""
    inert = table.astype(object).map(_escaped).rename(columns=_escaped)
    with written_whole(path) as scratch:
        # A path that the locale could not decode must not cost the table.
        inert.to_csv(scratch, index=False, encoding="utf-8", errors="backslashreplace")


def read_table(path: str | Path) -> pd.DataFrame:
    """Read what `write_table` wrote. Empty text is "", and an empty number is NaN."""
    try:
        table = pd.read_csv(
            path, dtype=dict.fromkeys(TEXT_COLUMNS, str), keep_default_na=False, na_values=[""]
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path}: cannot be read as a table ({error}). Run the study again to rewrite it."
        ) from error
    for name in table.columns.intersection(TEXT_COLUMNS):
        table[name] = table[name].fillna("").str.removeprefix("'")
    return table


def _escaped(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _NEEDS_APOSTROPHE.match(cell) else cell
