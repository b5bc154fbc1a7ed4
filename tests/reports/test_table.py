"""The table as it is stored and as a page draws it, and the charts."""

import re

import msgspec
import pytest

from joulebook.core import quantities as show
from joulebook.reports.charts import Line, Part, Stack, divided_bar, legend, line_chart, stacked_columns
from joulebook.reports.table import Column, Row, Table
from joulebook.reports.templating import html_environment

MARKUP = '"><script>'


def test_a_table_of_a_users_report_keeps_its_stored_form():
    row = {
        "cells": ["n1", "a100", "91 °C"],
        "note": "",
        "rules": [],
        "job_id": None,
        "latest_id": None,
        "cluster": None,
    }
    stored = {"title": "Hot", "headers": ["Node", "Model", "Hottest"], "rows": [row], "explanation": "", "labels": 2}
    table = msgspec.msgpack.decode(msgspec.msgpack.encode(stored), type=Table)
    assert [column.is_figure for column in table.columns] == [False, False, True]
    assert msgspec.json.decode(msgspec.json.encode(table)) == stored


def test_every_text_of_a_table_or_a_chart_stays_text():
    row = Row((MARKUP,) * 3, MARKUP, (MARKUP,), values=(None, 0.5, (0.25, 0.75)))
    columns = (MARKUP, Column(MARKUP, "bin", unit=MARKUP), Column(MARKUP, "span"))
    table = Table(MARKUP, columns, (row,), MARKUP, remark=MARKUP)
    parts = [Part("drawn", MARKUP, 1)]
    for drawn in (
        html_environment().get_template("table.html").module.draw(table),
        stacked_columns(MARKUP, [Stack(MARKUP, parts)], lambda _: MARKUP, 100),
        line_chart(MARKUP, [], lambda _: MARKUP, [(0, MARKUP)], 1),
        divided_bar(MARKUP, parts, 2),
        legend(parts),
    ):
        assert "&lt;script&gt;" in drawn and "<script" not in drawn


def test_columns_are_stacked_to_the_scale_of_a_round_grid():
    stacks = [Stack("Mon", [Part("drawn", "Used", 20), Part("wasted", "Wasted", 10)]), Stack("Tue", [])]
    chart = stacked_columns("Power", stacks, show.power, 200)
    grid = dict(zip(re.findall(r'"end">(.*?)<', chart), map(float, re.findall(r'y1="(.*?)"', chart))))
    assert list(grid) == ["0", "10 W", "20 W", "30 W"]
    ends = [
        (float(y), float(y) + float(height)) for y, height in re.findall(r'<rect .*? y="(.*?)" height="(.*?)"', chart)
    ]
    assert ends == [pytest.approx((grid["20 W"], grid["0"])), pytest.approx((grid["30 W"], grid["20 W"]))]
    assert stacked_columns("Power", stacks[1:], show.power, 200) == ""


def test_a_line_has_a_gap_where_its_value_is_unknown():
    chart = line_chart("Cap", [Line("cap", [(0, 4), (0.25, 2), (0.5, None), (0.75, 0), (1, 1)])], show.power, [], 1)
    assert re.findall(r'points="(.*?)"', chart) == ["0.0,0.0 250.0,50.0", "750.0,100.0 1000.0,75.0"]
