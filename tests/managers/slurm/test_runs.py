"""Rows that are read together give what they give one by one."""

import io
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import msgspec
import pytest

from benchmarks.report_input import COLUMNS, rows
from joulebook.io.cells import TimeReader
from joulebook.managers.protocol import ReadOptions, Source
from joulebook.managers.slurm import values
from joulebook.managers.slurm.layouts import Delimited
from joulebook.managers.slurm.sacct import read_dumps

FAULTS = ("", "?", "a|b", "a\nb", '"', "Unknown", "01/02/2026 10:00", "25/02/2026 10:00")


def read(text):
    return read_dumps([Source("dump", io.BufferedReader(io.BytesIO(text.encode())))], ReadOptions(zone=UTC))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("faults", [0, 3, 30, 200])
def test_a_damaged_dump_reads_the_same_in_runs_as_row_by_row(faults, monkeypatch):
    chance = random.Random(faults)
    table = [[str(row.get(name, "")) for name in COLUMNS] for row in rows(300)]
    for _ in range(faults):
        chance.choice(table)[chance.randrange(len(COLUMNS))] = chance.choice(FAULTS)
    table[-3][COLUMNS.index("Submit")] = "13/01/2026 00:00"
    text = "".join("|".join(cells) + "\n" for cells in (COLUMNS, *table))
    together = read(text)
    monkeypatch.setattr(Delimited, "regular_rows", lambda self, lines: [])
    assert together == read(text)
    assert len(together.jobs) > 250


def test_a_job_is_stored_the_same_whether_its_steps_follow_it_or_come_at_the_end():
    table = [{**row, "ElapsedRaw": 60} for row in rows(100)]
    columns = (*COLUMNS, "ElapsedRaw")

    def encoded(ordered):
        lines = ["|".join(columns), *("|".join(str(row.get(name, "")) for name in columns) for row in ordered)]
        jobs = read("\n".join(lines)).jobs
        assert [len(job.steps) for job in jobs] == [2] * 100
        return msgspec.json.encode(jobs)  # which tells 60 from 60.0

    assert encoded(table) == encoded(sorted(table, key=lambda row: "MaxRSS" in row))


@pytest.mark.parametrize("zone", ["UTC", "Europe/Paris", "Australia/Lord_Howe"])
def test_a_column_of_local_times_reads_as_its_cells_do_all_year(zone):
    together, singly, taken = TimeReader("dump", ZoneInfo(zone)), TimeReader("dump", ZoneInfo(zone)), 0
    for day in range(365):
        first = datetime.fromisoformat("2026-01-01") + timedelta(day)
        texts = [(first + timedelta(seconds=step // 2 * 3001)).isoformat() for step in range(60)]
        if times_s := together.read_local_column(texts):
            assert times_s == list(map(singly.read, texts))
            taken += 1
    assert taken > 350 and together.saw_local_time


@pytest.mark.parametrize(
    "odd", ["Unknown", "", "1767225600", "2026-01-01T10:00+01", "2026-13-01T10:00:00", "9999-01-01T10:00:00"]
)
def test_a_column_with_any_other_time_is_left_to_be_read_cell_by_cell(odd):
    reader = TimeReader("dump", UTC)
    assert reader.read_local_column(["2026-01-01T10:00:00", odd]) is None
    assert reader.read_local_column([odd]) is None


def test_a_column_of_usages_reads_as_its_cells_do():
    texts = [
        "cpu=1-02:03:04,energy=77,fs/disk=5,mem=12K,pages=0,vmem=15K",
        "",
        "cpu=00:00:00,energy=0,fs/disk=5,fs/lustre=1,mem=1.50M,pages=0",
        "cpu=00:00:09,energy=0,fs/disk=5,gres/gpumem=2G,gres/gpuutil=80,mem=12K,pages=0,vmem=15K",
        "cpu=00:00:09,energy=0,mem=12K,pages=0,vmem=15K,gres/gpuutil=80",
        "cpu=00:00:09,energy=0,mem=1+",
        "cpu=00:00:09",
        "Unknown",
    ]
    assert values.usages(texts)[0] == values.Usage(93_784, 12_288, 77)
    for column in (texts, texts[::-1], [""], [*texts, "cpu=00:00:09\n"]):
        assert values.usages(column) == list(map(values.usage, column))
