import csv

import numpy as np
import pandas as pd
import pytest

from medtta.errors import InputError
from medtta.evaluation.tables import Table, export, read_table, write_table

NAMES = ["007", "NA", "1e3", "True", "=1+1", " =1", "-x", "@a", "'quoted", 'a,"b"\nc', "ü", ""]


def test_names_and_numbers_survive_a_round_trip(tmp_path):
    dice = [np.nan, *np.random.default_rng(0).normal(size=len(NAMES) - 1)]
    table = pd.DataFrame({"case": NAMES, "dice": dice, "seed": 3, "region": False})
    write_table(table, tmp_path / "scores.csv")
    pd.testing.assert_frame_equal(read_table(tmp_path / "scores.csv"), table, rtol=1e-15)


@pytest.mark.parametrize("name", ["007", "NA", ""])
def test_a_column_of_one_ambiguous_name_stays_text(tmp_path, name):
    write_table(pd.DataFrame({"site": [name], "dice": [1.0]}), tmp_path / "scores.csv")
    assert read_table(tmp_path / "scores.csv")["site"].tolist() == [name]


def test_no_text_starts_a_formula_but_negative_numbers_stay_numbers(tmp_path):
    write_table(pd.DataFrame({"=h": ["=1+1", "+1", "\t@x"], "n": -1.5}), tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["'=h", "n"], ["'=1+1", "-1.5"], ["'+1", "-1.5"], ["'\t@x", "-1.5"]]


def test_a_missing_table_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cases\.csv"):
        read_table(tmp_path / "cases.csv")


def test_names_stay_text_in_markdown_and_latex():
    table = Table("Dice (%)", ["site", "Dice"], [["<b>|\\input{x}_&\n1", "1 ± 2"], ["[a]", "3"]])
    assert r"| \<b\>\|\\input{x}\_\& 1 |  1 ± 2 |" in table.markdown()
    assert [" ".join(line.split()) for line in table.latex().splitlines()] == [
        r"\begin{table}",
        r"\centering",
        r"\caption{Dice (\%).}",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"site & Dice \\",
        r"\midrule",
        r"\textless{}b\textgreater{}\textbar{}\textbackslash{}input\{x\}\_\& 1 & 1 $\pm$ 2 \\",
        r"{[}a] & 3 \\",
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]


def test_a_name_or_a_figure_is_never_read_as_a_number_and_shown_otherwise():
    table = Table("T", ["case", "Dice"], [["007", "80.0"], ["1e3", "+1.50"]])
    for text in (str(table), table.markdown(), table.latex(), table._repr_html_()):
        assert all(cell in text for row in table.rows for cell in row)


def test_text_aligns_names_left_and_figures_right():
    table = Table("Title", ["site", "n"], [["{a}", "100"], ["longer", "1"]], ["A note."])
    assert str(table) == "Title\n\nsite      n\n{a}     100\nlonger    1\n\nA note."


def test_the_suffix_chooses_the_export(tmp_path):
    numbers, table = pd.DataFrame({"dice": [0.5]}), Table("T", ["Dice"], [["50.0"]])
    expected = {"t.CSV": "dice\n0.5\n", "t.md": table.markdown(), "t.tex": table.latex()}
    for name, text in expected.items():
        export(numbers, table, tmp_path / name)
        assert (tmp_path / name).read_text() == text
    with pytest.raises(InputError, match=r"\.csv, \.md or \.tex"):
        export(numbers, table, tmp_path / "t.xlsx")


def test_a_table_is_utf8_and_survives_a_path_that_the_locale_could_not_decode(tmp_path):
    write_table(pd.DataFrame({"error": ["肝臓/M\udcfcller"]}, dtype=object), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_bytes().decode().split() == ["error", r"肝臓/M\udcfcller"]
