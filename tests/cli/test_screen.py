"""How a table is fitted to a terminal."""

import io

import pytest
from rich.cells import cell_len
from rich.text import Text

from joulebook.cli.terminal.screen import Screen
from joulebook.reports.table import Column, Row, Table, label


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def drawn(monkeypatch):
    def draw(width, headers, *rows):
        monkeypatch.setenv("COLUMNS", str(width))
        monkeypatch.setenv("TERM", "xterm")
        Screen(stream := Terminal()).table(Table("", headers, tuple(map(Row, rows))))
        return Text.from_ansi(stream.getvalue()).plain.splitlines()

    return draw


@pytest.mark.parametrize("width", [60, 80, 160])
def test_wide_names_are_cut_and_the_figures_stay_in_line(drawn, width):
    headers = (label("Job"), Column("User", "name"), Column("Name", "name"), "Energy")
    lines = drawn(
        width, headers, ("12345678_1", "名前" * 30, "実験🔥" * 40, "1.50 kWh"), ("2", "[b]", ":cat:\n", "3 J")
    )
    assert list(map(cell_len, lines)) == [min(width, 110)] * 3
    assert lines[1].startswith("  12345678_1  名前") and lines[1].endswith("…  1.50 kWh")
    assert lines[2].split() == ["2", "[b]", ":cat:\\n", "3", "J"]


@pytest.mark.parametrize(("width", "kept"), [(80, "ABCDE"), (70, "ADE"), (40, "AE")])
def test_the_parts_of_a_sum_go_together_and_before_what_is_optional(drawn, width, kept):
    headers = (label("A"), Column("B", "part"), Column("C", "part"), Column("D", optional=True), "E")
    assert "".join(drawn(width, headers, ("a" * 14, "1" * 8, "2" * 8, "3" * 20, "4" * 12))[0].split()) == kept


def test_figures_for_which_there_is_no_room_run_over_the_edge_whole(drawn):
    cells = ("alice", "1" * 30, "2" * 30)
    assert drawn(40, (label("User"), "One", "Two"), cells)[1] == "  " + " ".join(cells)
