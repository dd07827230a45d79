"""CSV files in which names stay text: `007` is no number, `NA` no gap and `=1+1` no formula."""

import html
import re
import textwrap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest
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


_TEXT_WIDTH = 100
_LATEX_COMMANDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    # These would be read as arguments of the line break that ends the row before.
    "[": "{[}",
    "*": "{*}",
}
_LATEX = str.maketrans(_LATEX_COMMANDS | {sign: "\\" + sign for sign in "&%$#_{}"})
_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]<>|&~$]")


@dataclass(frozen=True, repr=False)
class Table:
    """Cells of text. The first `labels` columns hold names, and the rest figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    labels: int = 1
    bold: Collection[tuple[int, int]] = ()
    """Cells as (row, column). A terminal shows them between asterisks."""

    def __repr__(self) -> str:
        header, *rows = self._cells(_one_line, "*{}*")
        lines = [header, *rows]
        if len("  ".join(header)) > _TEXT_WIDTH:
            lines = [*_stacked(header), *rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        signs = self._alignments("<", ">")
        columns = "  ".join(f"{{:{s}{width}}}" for s, width in zip(signs, widths, strict=True))
        body = [columns.format(*line).rstrip() for line in lines]
        notes = [textwrap.fill(note, _TEXT_WIDTH) for note in self.notes]
        return "\n".join([self.title, "", *body, "", *notes]).rstrip()

    def _repr_html_(self) -> str:
        sides = self._alignments("left", "right")

        def row(tag: str, line: list[str]) -> str:
            cells = zip(sides, line, strict=True)
            return "".join(f"<{tag} style=text-align:{side}>{text}</{tag}>" for side, text in cells)

        header, *rows = self._cells(html.escape, "<b>{}</b>")
        body = "\n".join(f"<tr>{row('td', line)}</tr>" for line in rows)
        notes = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in self.notes)
        return (
            f"<table><caption>{html.escape(self.title)}</caption>"
            f"<thead><tr>{row('th', header)}</tr></thead><tbody>{body}</tbody></table>{notes}"
        )

    def markdown(self) -> str:
        header, *rows = self._cells(_markdown, "**{}**")
        lines = [header, self._alignments(":--", "--:"), *rows]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join([_markdown(self.title), body, *map(_markdown, self.notes)]) + "\n"

    def latex(self) -> str:
        """A `table` environment, which needs the booktabs package."""
        cells = self._cells(_latex, r"\textbf{{{}}}")
        header, *rows = (" & ".join(line) + r" \\" for line in cells)
        caption = " ".join([f"{self.title}.", *self.notes])
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(caption)}}}",
            rf"\begin{{tabular}}{{{''.join(self._alignments('l', 'r'))}}}",
            *[r"\toprule", header, r"\midrule", *rows, r"\bottomrule"],
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def _cells(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        lines = [[escape(cell) for cell in line] for line in (self.header, *self.rows)]
        for row, column in self.bold:
            lines[row + 1][column] = bold.format(lines[row + 1][column])
        return lines

    def _alignments(self, left: str, right: str) -> list[str]:
        return [left] * self.labels + [right] * (len(self.header) - self.labels)


def check_export_path(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".md", ".tex"):
        raise InputError(f"{path}: unknown kind of table. End the name in .csv, .md or .tex.")


def export(numbers: pd.DataFrame, table: Table, path: Path) -> None:
    """Write by the file's suffix: `numbers` in full as CSV, or `table` as Markdown or LaTeX."""
    check_export_path(path)
    if path.suffix.lower() == ".csv":
        write_table(numbers, path)
        return
    with written_whole(path) as scratch:
        text = table.markdown() if path.suffix.lower() == ".md" else table.latex()
        scratch.write_text(text, encoding="utf-8")


def _stacked(header: list[str]) -> list[list[str]]:
    """Headings with a word on each line, ending on the last."""
    upwards = zip_longest(*(reversed(heading.split()) for heading in header), fillvalue="")
    return [list(line) for line in upwards][::-1]


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _markdown(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", _one_line(text))


def _latex(text: str) -> str:
    return _one_line(text).translate(_LATEX)
