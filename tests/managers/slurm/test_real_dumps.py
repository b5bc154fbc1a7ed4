"""Dumps from real clusters, read in place."""

import csv
import json
import tarfile
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from joulebook.core.errors import InputError
from tests.support.needs import shared
from tests.support.slurm_dumps import read, read_file

XDMOD = (
    "JobID,JobIDRaw,Cluster,Partition,QOS,Account,Group,GID,User,UID,Submit,Eligible,Start,End,Elapsed,ExitCode,State,"
    "NNodes,NCPUS,ReqCPUS,ReqMem,ReqTRES,AllocTRES,Timelimit,NodeList,JobName"
)
FOX = (
    "JobID,JobIDRaw,User,Account,State,Start,End,AveCPU,AveDiskRead,AveDiskWrite,AveRSS,AveVMSize,ElapsedRaw,ExitCode,"
    "Layout,MaxRSS,MaxVMSize,MinCPU,ReqCPUS,ReqMem,ReqNodes,Reservation,Submit,Suspended,SystemCPU,TimelimitRaw,UserCPU,"
    "NodeList,Partition,AllocTRES,Priority,JobName"
)
HABROK = (
    "JobID,JobName,User,Partition,NodeList,NNodes,NCPUS,NTasks,State,Submit,Start,End,Timelimit,Elapsed,TotalCPU,CPUTime,"
    "UserCPU,SystemCPU,ReqMem,MaxRSS,MaxVMSize,ReqTRES,AllocTRES,TRESUsageInMax,TRESUsageInTot,TRESUsageOutTot,"
    "MaxDiskRead,MaxDiskWrite,MaxRSSNode,MaxRSSTask,MaxVMSizeNode,MaxVMSizeTask,MaxDiskReadNode,MaxDiskReadTask,"
    "MaxDiskWriteNode,MaxDiskWriteTask,Comment"
)
HABROK_DROPS_DAYS = {"2344446_26", "2344448_100", "2250708", "4034541", "5896251", "7477551_121"}
versions = pytest.mark.parametrize("version", [".", "24.11"])


def capture(version, name):
    listing = read_file(shared(f"lab/slurm/captures/{version}/{name}"))
    assert listing.skipped == []
    return {(job.id, job.attempt): job for job in listing.jobs}


def seconds(text):
    days, _, clock = text.split()[0].rpartition("-")
    return int(days or 0) * 86400 + sum(float(part) * 60**at for at, part in enumerate(reversed(clock.split(":"))))


@versions
@pytest.mark.parametrize("name", ["sacct-D.psv", "sacct-ALL.psv", "sacct-D-noconvert-epoch.psv"])
def test_text_and_json_give_the_same_attempts(version, name):
    text, reference = capture(version, name), capture(version, "sacct-D.json")
    assert text.keys() == reference.keys()
    for key, job in text.items():
        other = reference[key]
        assert job.cpu_time_s == pytest.approx(other.cpu_time_s, abs=0.005)
        unlike = {"name": None, "steps": (), "notes": (), "cpu_time_s": None, "system_time_s": None, "exit_code": None}
        unlike["request"] = None  # Each form shows other parts of it.
        if job.step_summary:
            uneven_cpu_s = pytest.approx(other.step_summary.uneven_cpu_s, abs=0.005)
            job = replace(job, step_summary=replace(job.step_summary, uneven_cpu_s=uneven_cpu_s))
        unlike["sluid"] = None  # Not in the JSON of these versions.
        unlike["zone"] = None  # Only text has local times.
        if (version, name) != ("24.11", "sacct-ALL.psv"):
            unlike["script"] = None  # Only that pair has the submit line on both sides.
        assert replace(job, **unlike) == replace(other, **unlike)


@versions
@pytest.mark.parametrize(
    "name",
    ["sacct.psv", "sacct.json", "sacct-noconvert.psv", "sacct-units-M.psv", "sacct-units-G.psv", "sacct-X.psv"],
)
def test_other_forms_agree_on_the_last_attempts(version, name):
    def last(jobs):
        return {job.id: (job.state, job.elapsed_s, job.cpus, job.gpus, job.start_s) for job in jobs.values()}

    assert last(capture(version, name)) == last(capture(version, "sacct-D.json"))


@versions
def test_the_odd_jobs(version):
    jobs = capture(version, "sacct-D-noconvert-epoch.psv")
    assert len(jobs) == 20
    assert jobs["6", 0].name == "pipe|new\nline é 名 😀"
    assert (jobs["5_7", 0].raw_id, jobs["15+1", 0].raw_id, jobs["15+1", 0].cpus) == ("5", "16", 2)
    assert jobs["8", 0].exit_code == 3
    assert capture(version, "sacct.json")["8", 0].exit_code == (None if version == "." else 3)
    assert jobs["3", 0].cpu_time_s < 0.1
    assert jobs["4", 0].peak_memory_bytes / 2**20 == pytest.approx(300, abs=6)
    assert jobs["7", 0].peak_memory_bytes == (None if version == "." else 50284 * 1024)
    assert (jobs["17", 0].state, jobs["17", 0].elapsed_s, jobs["17", 0].node_energy_j) == ("TIMEOUT", 64, 6400)
    assert (jobs["18", 0].state, jobs["18", 1].node_energy_j) == ("REQUEUED", 300)
    assert jobs["18", 0].node_energy_j == (700 if version == "." else 800)
    assert (jobs["19", 0].suspended_s, jobs["19", 0].node_energy_j) == (13, 2200)
    assert [(period.elapsed_s, period.nodes) for period in jobs["20", 0].periods] == [(5, 2), (8, 1)]
    assert jobs["20", 0].cpu_time_s is None


@versions
@pytest.mark.parametrize(
    ("name", "count"), [("sacct-D-X.psv", 20), ("sacct-running.psv", 8), ("sacct-default.txt", 19)]
)
def test_use_is_unknown_without_finished_steps(version, name, count):
    jobs = capture(version, name).values()
    assert len(jobs) == count
    assert {(job.cpu_time_s, job.peak_memory_bytes) for job in jobs} == {(None, None)}


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
def test_a_delimiter_that_occurs_in_sacct_s_own_values(delimiter):
    text = shared("lab/slurm/captures/sacct-D-noconvert-epoch.psv").read_text()
    assert read(text.replace("^|^", delimiter)) == read(text)


def test_the_default_table_without_its_header():
    text = shared("lab/slurm/captures/sacct-default.txt").read_text()
    columns = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
    assert read(text.split("\n", 2)[2], columns=columns) == read(text)


def test_buffalo():
    listing = read_file(shared("data/sacct/xdmod-ub-ccr/pozidriv.log.gz"), ZoneInfo("America/New_York"), XDMOD)
    assert (len(listing.jobs), listing.skipped) == (11_704, [])
    assert sum(job.cpus * job.elapsed_s for job in listing.jobs) / 3600 == pytest.approx(71_984.28, abs=0.005)
    assert max(job.memory_bytes or 0 for job in listing.jobs) < 2**44


def test_xdmods_edited_cases_have_a_job_for_each_line():
    paths = sorted(shared("data/sacct/xdmod-ub-ccr/unit").glob("*.log"))
    assert [len(read_file(path, columns=XDMOD).jobs) for path in paths] == [6, 4, 2, 2, 1]


def test_habrok_agrees_with_its_own_reports():
    folder = shared("data/sacct/groningen-habrok")
    listing = read_file(folder / "sacct.txt", columns=HABROK)
    assert (len(listing.jobs), listing.skipped) == (100, [])
    with tarfile.open(folder / "expected_output.tar.gz") as archive:
        for job in listing.jobs:
            lines = archive.extractfile(f"expected_output/{job.id}").read().decode().splitlines()
            report = {key.strip(): value.strip() for key, _, value in (line.partition(": ") for line in lines)}
            assert job.user == report["User"], job.id
            # The site gives the states of failed steps in place of the job's.
            states = {job.state, *(step.state for step in job.steps)}
            assert report["State"].replace(",", " ").split()[0] in states, job.id
            if not job.finished or job.start_s is None:
                continue  # For these, the site asks sstat and squeue.
            assert job.cpus == int(report["Cores"]), job.id
            # The site counts the seconds by which a step outlived its job, and for some jobs it drops the days.
            assert job.elapsed_s == pytest.approx(seconds(report["Used walltime"]), abs=30), job.id
            held_s = job.cpus * job.elapsed_s
            held_s %= 86400 if job.id in HABROK_DROPS_DAYS else float("inf")
            assert held_s == pytest.approx(seconds(report["Used walltime*CPUs"]), abs=job.cpus * 30), job.id
            used = report["Used CPU time"]
            assert job.cpu_time_s == (None if used == "--" else pytest.approx(seconds(used), abs=1)), job.id
            if (peak := report["Maximum memory used"]) != "--" and peak[-1] in "MGT":
                unit = 1024 ** ("KMGT".index(peak[-1]) + 1)
                assert (job.peak_memory_bytes or 0) / unit == pytest.approx(float(peak[:-1]), abs=0.011), job.id


def test_fox():
    folder, oslo = shared("data/sacct/sonar-fox"), ZoneInfo("Europe/Oslo")
    jobs = read_file(folder / "sacct_2025-09.txt", oslo, FOX).jobs
    assert (len(jobs), sum(bool(job.gpus) for job in jobs)) == (122, 65)
    assert [sum(job.state == state for job in jobs) for state in ("RUNNING", "PENDING")] == [32, 31]
    with open(folder / "sacct_2024-11.expected-by-sonar.csv") as file:
        rows = [dict(cell.split("=", 1) for cell in row) for row in csv.reader(file)]
    expected = {row["JobID"]: datetime.fromisoformat(row["End"]).timestamp() for row in rows if "." not in row["JobID"]}
    assert {job.id: job.end_s for job in read_file(folder / "sacct_2024-11.txt", oslo, FOX).jobs} == expected


@pytest.mark.parametrize("name", ["fake-line-break", "one-multiline", "multiple-multiline"])
def test_metas_records_with_line_breaks(name):
    found, expected = (
        read_file(shared(f"data/sacct/meta-gcm/sample-sacct-{name}{end}.txt")) for end in ("", "-expected")
    )
    assert (found.jobs, found.skipped) == (expected.jobs, [])
    assert [job.gpus for job in found.jobs] == [2048, 1024, 256]


@pytest.mark.parametrize(
    ("name", "jobs", "skipped"),
    [
        ("meta-gcm/sample-sacct-output-invalid-utf8.txt", 4, 0),
        ("meta-gcm/sample-sacct-output-midnight-edge-case.txt", 306, 0),
        ("meta-gcm/sample-sacct-output.txt", 1, 0),
        ("meta-gcm/sample-sacct-running-output.txt", 1, 0),
        ("slurm2sql-aalto/test-data1.csv", 2, 0),
        ("slurm2sql-aalto/test-data2.csv", 2, 0),
        ("slurm2sql-aalto/test-data3.csv", 1, 0),
    ],
)
def test_other_projects_fixtures(name, jobs, skipped):
    listing = read_file(shared(f"data/sacct/{name}"))
    assert (len(listing.jobs), len(listing.skipped)) == (jobs, skipped)


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("21_8_8", ("REQUEUED", 4, 1, 1440)),
        ("22_5_9", ("FAILED", 96, 16, 2880)),
        ("23_2_6", ("RUNNING", 4, 2, 7200)),
        ("23_11_5", ("RUNNING", 4, 2, 7200)),
    ],
)
def test_json_from_mila(version, expected):
    (job,) = read_file(shared(f"data/sacct/json-sarc/slurm_{version}.json")).jobs
    assert (job.state, job.cpus, job.gpus, job.time_limit_s / 60) == expected
    assert (job.node_energy_j, job.cpu_time_s) == (None, None)


def test_json_from_24_05_to_25_11():
    with tarfile.open(shared("data/sacct/json-slurm-web/slurmdb-jobs.tar.gz")) as archive:
        replies = [archive.extractfile(member).read() for member in archive if member.isfile()]
    assert len(replies) == 180
    for reply in replies:
        listing = read(reply)
        expected = [(str(job["job_id"]), job["state"]["current"][0]) for job in json.loads(reply)["jobs"]]
        assert ([(job.raw_id, job.state) for job in listing.jobs], listing.skipped) == (expected, [])


def test_a_dump_whose_only_row_is_invalid_is_refused():
    with pytest.raises(InputError, match="Line 2 was skipped: it has 93 fields where 109"):
        read_file(shared("data/sacct/meta-gcm/sample-sacct-output-with-invalid-lines.txt"))
