"""Dumps as people save them read like the clean one, and bad ones say what is wrong."""

import contextlib
import csv
import io
import json
import re
from datetime import datetime, timedelta

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from joulebook.core.errors import InputError, LimitError, UsageError
from tests.support.slurm_dumps import dump, job, read

CLEAN = """\
JobID|JobName|User|State|Start|End|Elapsed|NCPUS|NTasks|NodeList|ReqTRES|AllocTRES|TotalCPU|MaxRSS
812|café|alice|COMPLETED|2026-03-02T10:00:00|2026-03-02T11:00:00|01:00:00|2048||n[1,3]|cpu=1,mem=4G|cpu=2048,mem=4G|08:00:00|
812.batch|batch||COMPLETED|2026-03-02T10:00:00|2026-03-02T11:00:00|01:00:00|32|1|n1||cpu=32,mem=2G|00:01.250|1200K
812.0|python||COMPLETED|2026-03-02T10:00:00|2026-03-02T11:00:00|01:00:00|2048|2|n[1,3]||cpu=2048,mem=4G|07:59:58|1.50G
813_3|sweep|bob|CANCELLED by 1|2026-03-14T10:00:00|2026-03-15T12:00:00|1-02:00:00|4||n2||cpu=4,gres/gpu=2|10:00:00|
"""
HEADER, BODY = CLEAN.split("\n", 1)
ROWS = [line.split("|") for line in CLEAN.splitlines()]
JOBS = read(CLEAN).jobs


def as_csv(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def as_table(rows=ROWS):
    widths = [max(12, *(len(row[at].encode()) for row in rows)) for at in range(len(rows[0]))]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    pad = lambda at, cell: (cell.encode().rjust if at else cell.encode().ljust)(widths[at]).decode()  # noqa: E731
    return "".join(" ".join(pad(at, cell) for at, cell in enumerate(line)) + " \n" for line in lines)


def as_workbook(rows):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [["March"], [], *rows]:
        sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def as_excel_takes_it(cell):
    if re.fullmatch(r"\d+(\.\d+)?", cell):
        return float(cell)
    if re.fullmatch(r"\d\d:\d\d:\d\d", cell):
        return timedelta(hours=int(cell[:2]), minutes=int(cell[3:5]), seconds=int(cell[6:]))
    return datetime.fromisoformat(cell) if cell.startswith("2026") else cell or None


def with_dates(form):
    return re.sub(r"2026-[\d:T-]+", lambda found: datetime.fromisoformat(found[0]).strftime(form), CLEAN)


SAVED = {
    "trailing delimiter": CLEAN.replace("\n", "|\n"),
    **{f"delimiter {mark!r}": CLEAN.replace("|", mark) for mark in ("^|^", "|#", "☃", "\t", ";", ",", "@@", "XYZ")},
    "columns reversed": "".join("|".join(row[::-1]) + "\n" for row in ROWS),
    "fixed width": as_table(),
    "fixed width, trimmed": re.sub(" +\n", "\n", as_table()),
    "fixed width, from a web page": as_table().replace(" ", "\xa0"),
    "csv": as_csv(),
    "csv, all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "pipes, all quoted": as_csv(delimiter="|", quoting=csv.QUOTE_ALL),
    "decimal commas": "sep=;\n" + as_csv(delimiter=";").replace("1.50G", "1,50G").replace("01.250", "01,250"),
    "thousands": CLEAN.replace("|2048|", "|2,048|"),
    "thousands with spaces": CLEAN.replace("|2048|", "|2\xa0048|"),
    "space after comma": CLEAN.replace("|", ", "),
    "opened as csv": as_csv([[*line.split(","), ""] for line in CLEAN.splitlines()]),
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    "utf-16-be": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "joined": (CLEAN.encode("utf-8-sig") * 2) + as_csv().encode() + as_table().encode(),
    "lower case": HEADER.lower() + "\n" + BODY.replace("COMPLETED", "Completed"),
    "title": "Jobs by JobID, March\n$ sacct -P -o JobID,User\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n" + "|" * 13 + "\n"),
    "xlsx": as_workbook([[as_excel_takes_it(cell) for cell in row] for row in ROWS]),
    "xlsx, one column": as_workbook([[line] for line in CLEAN.splitlines()]),
    **{
        form: with_dates(form)
        for form in ("%d/%m/%Y %H:%M", "%m/%d/%y %I:%M:%S %p", "%d.%m.%Y %H:%M:%S", "%d-%b-%Y %H:%M", "%c")
    },
}


def test_the_clean_dump():
    assert [(each.id, each.name, each.cpus, each.elapsed_s, each.cpu_time_s) for each in JOBS] == [
        ("812", "café", 2048, 3600, 28800),
        ("813_3", "sweep", 4, 93600, 36000),
    ]
    assert JOBS[0].peak_memory_bytes == 3 * 2**30


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_dump_reads_like_the_clean_one(form):
    listing = read(SAVED[form])
    assert (listing.jobs, listing.skipped) == (JOBS, [])


@pytest.mark.parametrize(
    "text",
    [BODY, BODY.replace("|", "^|^"), BODY.replace("\n", "|\n"), as_csv(ROWS[1:]), as_table().split("\n", 2)[2], CLEAN],
)
def test_columns_name_the_fields_of_a_dump_with_no_header(text):
    listing = read(text, columns=HEADER.replace("|", ",").replace("JobName", "jobname%30"))
    assert (listing.jobs, listing.skipped) == (JOBS, [])


def test_a_dump_with_no_header_needs_the_right_columns():
    with pytest.raises(InputError, match="--columns"):
        read(BODY)
    with pytest.raises(InputError, match="first line has 14"):
        read(BODY, columns="JobID,State")
    with pytest.raises(UsageError, match="JobID"):
        read(BODY, columns="User,State")


def test_dates_that_nothing_settles_are_refused_until_the_order_is_given():
    text = dump(job(Start="02/03/2026 10:00"))
    with pytest.raises(InputError, match="--dates dmy"):
        read(text)
    assert read(text, day_first=True).jobs[0].start_s == JOBS[0].start_s


@pytest.mark.parametrize("name", ["a|b", "|", "a||b|", "two\nlines", "a|b\nc", '"quoted', "x\n\nz|y", "a\rb"])
@pytest.mark.parametrize("name_at", [1, 3, 4])
def test_a_name_may_hold_the_delimiter_and_line_breaks(name, name_at):
    rows = [
        ["JobID", "State", "Elapsed", "NCPUS"],
        *([job_id, "FAILED", "01:00:00", "4"] for job_id in ("1", "1.0", "2")),
    ]
    for row, cell in zip(rows, ["JobName", name, "step", "next"]):
        row.insert(name_at, cell)
    listing = read("".join("|".join(row) + "\n" for row in rows))
    assert ([(each.name, each.cpus) for each in listing.jobs], listing.skipped) == ([(name, 4), ("next", 4)], [])


def test_a_quoted_name_may_hold_anything():
    name = 'a,"b"\nc'
    assert read(as_csv([ROWS[0], [ROWS[1][0], name, *ROWS[1][2:]]])).jobs[0].name == name


def test_a_row_counts_if_only_free_text_is_in_doubt():
    listing = read(
        "JobID|JobName|WorkDir|Elapsed\n1|a|b|/home|01:00:00\n", "JobID|JobName|User|WorkDir\n2|a|b|c|/home\n3|a|c|/\n"
    )
    assert [(each.id, each.name, each.elapsed_s) for each in listing.jobs] == [("1", "a|b", 3600), ("3", "a", None)]
    assert "user in doubt" in listing.skipped[0].reason


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("9|cut|alice|COMPL", "4 fields where 14"),
        ("garbage", "1 field where 14"),
        (BODY.split("\n")[0].replace("812", "9").replace("01:00:00", "soon"), "elapsed 'soon'"),
        (BODY.split("\n")[0].replace("812", "Total"), "not a job id"),
        (BODY.split("\n")[0].replace("812", "9").replace("|2048|", "|-4|"), "ncpus '-4'"),
        (BODY.split("\n")[0].replace("812", "9").replace("03-02", "02-31"), "not a time"),
        (BODY.split("\n")[0].replace("812", "9").replace("n[1,3]", "n[1-999999999]"), "200,000 hosts"),
    ],
)
def test_a_bad_row_is_skipped_with_its_line_and_reason(row, reason):
    listing = read(f"{HEADER}\n{row}\n{BODY}")
    assert listing.jobs == JOBS
    assert [(each.line, reason in each.reason) for each in listing.skipped] == [(2, True)]


def test_the_steps_of_a_skipped_job_do_not_become_a_job():
    listing = read(CLEAN.replace("01:00:00", "soon", 1))
    assert ([each.id for each in listing.jobs], len(listing.skipped)) == (["813_3"], 1)


def test_values_cut_to_fit_the_table_are_mended_or_unknown():
    rows = [
        ["JobID", "JobName", "User", "State", "Elapsed", "AllocTRES", "NodeList", "NCPUS", "TotalCPU"],
        ["12345678_100", "run", "alice", "OUT_OF_ME+", "01:00:00", "cpu=4,mem=1+", "n[01-+", "4", ""],
        ["12345678_10+", "batch", "", "CANCELLED+", "01:00:00", "", "", "4", "02:00:00"],
    ]
    (found,) = read(as_table(rows)).jobs
    assert (found.id, found.state, found.cpu_time_s) == ("12345678_100", "OUT_OF_MEMORY", 7200)
    assert (found.memory_bytes, found.node_list, found.gpus) == (None, None, None)


def test_a_dump_without_times_lists_its_jobs_and_says_what_to_export():
    listing = read("JobID|State|AllocCPUS\n1|COMPLETED|4\n")
    assert listing.jobs[0].elapsed_s is None
    assert "sacct -D -P" in listing.notes[0]


JSON = json.dumps({"jobs": [{"job_id": 1, "name": "é", "time": {"elapsed": 5}}]}, indent=1, ensure_ascii=False)


@pytest.mark.parametrize("text", [JSON.encode("utf-16"), JSON + JSON, f"{JSON}\r\n{JSON}\r\n", "sacct: note\n" + JSON])
def test_saved_json(text):
    assert [(each.name, each.elapsed_s) for each in read(text).jobs] == [("é", 5)]


def test_a_bad_job_in_json_is_skipped():
    listing = read('{"jobs": [\n{"job_id": 1, "time": {}},\n{"job_id": "x"}]}')
    assert (len(listing.jobs), listing.skipped[0].line) == (1, 3)


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("", InputError, "empty"),
        ("Dear all,\nthe cluster is down.\n", InputError, "not a job listing"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", InputError, "not a job listing"),
        (b"PK\x03\x04 broken", InputError, "not an xlsx"),
        ('{"colour": 1}', InputError, "JSON"),
        (JSON[:-9], InputError, "cut short"),
        ('{"jobs": ' + "[" * 100_000, LimitError, "levels deep"),
        (CLEAN + "x" * 1_000_001, LimitError, "line 6.*1,000,000"),
        ("x" * 1_000_001, LimitError, "line 1.*1,000,000"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(text, error, words):
    with pytest.raises(error, match=words):
        read(text)


@pytest.mark.slow
@settings(max_examples=400)
@given(
    st.sampled_from([CLEAN, as_csv(), as_table(), JSON]),
    st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 9), st.text('|,"\n\r\0 .:-+[]_09eKé²٣', max_size=25)), max_size=4
    ),
)
def test_damage_never_causes_a_traceback(text, edits):
    for place, cut, insert in edits:
        at = int(place * len(text))
        text = text[:at] + insert + text[at + cut :]
    with contextlib.suppress(InputError):
        assert all(each.elapsed_s is None or each.elapsed_s >= 0 for each in read(text).jobs)
