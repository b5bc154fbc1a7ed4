import io
from datetime import UTC
from zoneinfo import ZoneInfo

import pytest

from joulebook.managers.protocol import ReadOptions, Source
from joulebook.managers.slurm.sacct import read_dumps

HONEST = {
    "JobID": "7",
    "State": "COMPLETED",
    "Start": "2026-03-02T10:00:00",
    "End": "2026-03-02T12:00:00",
    "Elapsed": "02:00:00",
    "ElapsedRaw": "7200",
    "CPUTime": "16:00:00",
    "NCPUS": "8",
    "AllocCPUS": "8",
    "AllocTRES": "cpu=8,node=2",
    "NNodes": "2",
    "NodeList": "n[1-2]",
}
ONLY_ELAPSED = {"ElapsedRaw": "", "CPUTime": ""}


def read(*changes, zone=UTC):
    rows = [HONEST | change for change in changes]
    text = "\n".join(["|".join(rows[0]), *("|".join(row.values()) for row in rows)])
    listing = read_dumps([Source("dump", io.BytesIO(text.encode()))], ReadOptions(zone=zone))
    (job,) = listing.jobs
    assert any("contradict each other in 1 job (7)" in note for note in listing.notes) == bool(job.notes)
    return job


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"Elapsed": "00:30:00"}, "ElapsedRaw and Elapsed"),
        ({"CPUTime": "04:00:00"}, "and CPUTime"),
        ({"AllocCPUS": "16"}, "NCPUS and AllocCPUS"),
        ({"AllocTRES": "cpu=64,node=2"}, "CPUs and AllocTRES"),
        ({"NNodes": "5"}, "AllocTRES and NNodes"),
        ({"NodeList": "n[1-4]"}, "and NodeList"),
        ({"End": "2026-03-02T10:20:00"}, "from Start to End"),
        ({"End": "2026-03-02T15:20:00"}, "may have been suspended"),
        ({"End": "2026-03-02T13:00:00"}, "check timezone"),
    ],
)
def test_columns_that_contradict_each_other_are_named(change, named):
    job = read(change)
    (note,) = job.notes
    assert named in note and (job.elapsed_s, job.cpus, job.nodes) == (7200, 8, 2)


def test_a_cpu_time_that_does_not_fit_start_and_end_is_named():
    assert "from Start to End" in read({"Elapsed": "", "ElapsedRaw": "", "CPUTime": "04:00:00"}).notes[0]


@pytest.mark.parametrize(("elapsed", "end_day", "hours"), [("02:00:00", 4, 50), ("02:00", 2, 2), ("00:00:00", 2, 2)])
def test_an_elapsed_time_that_a_spreadsheet_spoilt_is_taken_from_start_and_end(elapsed, end_day, hours):
    job = read(ONLY_ELAPSED | {"Elapsed": elapsed, "End": f"2026-03-0{end_day}T12:00:00"})
    assert job.elapsed_s == hours * 3600 and job.notes


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"End": "2026-03-02T15:00:00", "Suspended": "03:00:00"},
        {"State": "RUNNING", "End": "Unknown"},
        {"Start": "2026-03-29T01:00:00", "End": "2026-03-29T04:00:00"},
        {"Start": "2026-10-25T01:30:00", "End": "2026-10-25T02:30:00"},
        {"NCPUS": "1.27K", "AllocCPUS": "1.27K", "AllocTRES": "cpu=1304,node=2", "CPUTime": "108-16:00:00"},
    ],
)
def test_honest_differences_get_no_note(change):
    job = read(change, zone=ZoneInfo("Europe/Berlin"))
    assert (job.elapsed_s, job.notes) == (7200, ())


def test_a_job_row_that_is_emptier_than_its_steps_is_filled_from_them():
    empty = dict.fromkeys(("AllocTRES", "CPUTime"), "") | dict.fromkeys(("ElapsedRaw", "NCPUS", "AllocCPUS"), "0")
    empty |= {"Start": "None", "Elapsed": "00:00:00", "NNodes": "0", "NodeList": "None assigned"}
    step = {"JobID": "7.extern", "AllocTRES": "cpu=8,gres/gpu=2,node=2"}
    job = read(empty, step)
    assert (job.elapsed_s, job.end_s - job.start_s, job.cpus, job.gpus, job.node_list) == (7200, 7200, 8, 2, "n[1-2]")
    assert "theirs count" in job.notes[0]
    assert read({}, step).gpus == 2


def test_a_step_that_is_larger_or_far_longer_than_its_job_is_named():
    assert "more CPUs" in read({}, {"JobID": "7.batch", "NCPUS": "64"}).notes[0]
    gpus = [{"AllocTRES": "cpu=8,gres/gpu=1"}, {"JobID": "7.0", "AllocTRES": "cpu=8,gres/gpu=4"}]
    assert "more GPUs" in read(*gpus).notes[0]
    assert "far longer" in read({}, {"JobID": "7.batch", "ElapsedRaw": "72000"}).notes[0]
