import csv
import io
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from joulebook.budget.budgets_file import read_budget_file
from joulebook.core.errors import InputError
from joulebook.io.cells import TimeReader, parse_number, parse_whole_number, uses_decimal_comma
from joulebook.io.tables import header_key, read_table
from tests.managers.slurm.test_layouts import as_workbook

MOMENT = datetime(2026, 3, 14, 15, 30, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "text",
    [
        *("2026-03-14T16:30:00", "2026-03-14 15:30Z", "2026-03-14T21:00:00+0530", "2026/03/14 16:30", "14/03/26 16:30"),
        *("3/14/2026 4:30 PM", "14.03.2026 16:30:00", "14 Mar 2026 15:30 UTC", "March 14, 2026 4:30 pm", "46095.6875"),
        *("46095,6875", "1773502200", "1773502200000", "Sat Mar 14 16:30:00 2026"),
        *(
            "14/03/2026 17:30 UTC+2",
            "14 Mar 2026 10:30 gmt-0500",
            "14/03/2026 24:00 +08:30",
            "Sat 14/03/2026 16:30",
        ),
    ],
)
def test_spellings_of_one_moment(text):
    reader = TimeReader("file", ZoneInfo("Europe/Berlin"))
    assert [reader.read(text), reader.read(text)] == [MOMENT, MOMENT]


@pytest.mark.parametrize("text", ["", "soon", "2026-02-30T10:00:00", "14/03/2026 25:00", "12", "9" * 400, "0001-01-01"])
def test_what_is_not_a_time(text):
    with pytest.raises(ValueError, match="not a time"):
        TimeReader("file", UTC).read(text)


@pytest.mark.parametrize(
    "text", ["16:30", "March 2026", "Sat Mar 2026", "14/03 16:30", "260314 16:30", "14/03/2026 16:30 CST"]
)
def test_no_part_of_a_time_is_guessed(text):
    with pytest.raises(ValueError, match="not a time"):
        TimeReader("file", UTC).read(text)


def test_a_year_in_front_is_followed_by_the_month():
    assert TimeReader("file", UTC, day_first=True).read("2026/03/04") == datetime(2026, 3, 4, tzinfo=UTC).timestamp()


def test_the_whole_file_settles_day_and_month():
    reader = TimeReader("file", UTC)
    with pytest.raises(InputError, match="--dates"):
        reader.read("01/02/2026")
    reader.settle(["01/02/2026", "01/13/2026"])
    assert reader.read("01/02/2026") == datetime(2026, 1, 2, tzinfo=UTC).timestamp()
    with pytest.raises(ValueError, match="month first"):
        reader.read("13/01/2026")


@pytest.mark.parametrize("text", ["1234.5", "1,234.5", "1.234,5", "1\u202f234,5", "1'234.5", "1.2345E+03"])
def test_spellings_of_one_number(text):
    assert parse_number(text) == 1234.5


@pytest.mark.parametrize("text", ["1,234", "nan", "inf", "1e999", "1_0", "1,2,3"])
def test_what_is_not_clearly_a_number(text):
    with pytest.raises(ValueError, match=r"not a number|could mark"):
        parse_number(text)


def test_the_whole_column_settles_the_decimal_mark():
    assert uses_decimal_comma(["1,234", "12,5"], "file")
    assert not uses_decimal_comma(["1,234", "12.5"], "file")
    assert parse_whole_number("1.024") == parse_whole_number("1,024") == 1024
    for column in (["1,234"], ["1,5", "1.5"]):
        with pytest.raises(InputError, match="file"):
            uses_decimal_comma(column, "file")


def test_a_table_is_found_below_its_title_with_its_lines_numbered():
    text = 'Grid data\r\n\r\nTime;gCO₂ / kWh\r\n1;"a;\r\nb"\r\n;\r\nTime;gCO₂ / kWh\r\n2\r\n'
    table = read_table(io.BytesIO(text.encode("utf-16")), "file", lambda cells: "gco2kwh" in map(header_key, cells))
    assert list(table.rows) == [(4, ["1", "a;\nb"]), (8, ["2", ""])]
    assert read_table(io.BytesIO(b"a,b\n"), "file", lambda cells: False) is None


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("title", ["kWh", "kWh, total", "it's 'kWh'", 'the "kWh"'])
def test_the_delimiter_is_found_whatever_a_title_holds(delimiter, quoting, title):
    rows = [["time", title], ["1", "2,5"]]
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(rows)
    table = read_table(io.BytesIO(text.getvalue().encode()), "file", lambda cells: "time" in cells)
    assert [table.header, *(cells for _, cells in table.rows)] == rows


def test_a_point_in_a_budget_may_mark_thousands(tmp_path):
    def budgets_kwh(delimiter, *amounts):
        rows = ["account;kwh;since;renews", *(f"a{at};{kwh};2026-01-01;month" for at, kwh in enumerate(amounts))]
        (tmp_path / "f").write_text("\n".join(rows).replace(";", delimiter))
        return [budget.limits.kwh for budget, _ in read_budget_file(str(tmp_path / "f"), UTC)]

    assert budgets_kwh(";", "50.000", "2,5") == [50_000, 2.5]
    assert budgets_kwh(";", "50.000", "2.5") == budgets_kwh(",", "50.000", "2.5") == [50, 2.5]
    assert budgets_kwh(";", "50.0000", "120.000") == [50, 120]
    for delimiter in ",;\t":
        with pytest.raises(InputError, match=r"point in 50\.000 could mark"):
            budgets_kwh(delimiter, "50.000")


def test_a_workbooks_number_is_in_no_doubt_but_its_text_is(tmp_path):
    def budget_kwh(kwh):
        (tmp_path / "f").write_bytes(
            as_workbook([["account", "kwh", "since", "renews"], ["a", kwh, "2026-01-01", "month"]])
        )
        return read_budget_file(str(tmp_path / "f"), UTC)[0][0].limits.kwh

    assert budget_kwh(812.337) == 812.337
    with pytest.raises(InputError, match="could mark"):
        budget_kwh("50.000")
