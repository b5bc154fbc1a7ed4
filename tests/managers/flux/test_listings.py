import io
import json
from datetime import UTC

import pytest

from joulebook.core.errors import InputError, LimitError
from joulebook.core.job_ids import decimal_id, kept_ids
from joulebook.core.jobs import Job, JobKey
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.managers.flux.listings import GPUS_UNKNOWN
from joulebook.managers.flux.manager import flux_flags
from joulebook.managers.flux.records import hosts_in_order
from joulebook.managers.lookup import read_listings
from joulebook.managers.protocol import ReadOptions, Source
from tests.support import flux

JOBS, JOURNAL = flux.capture("jobs_recursive.json"), flux.capture("journal.ndjson")
ENDED = json.loads(JOBS)["jobs"][-1]
T = 1_772_000_000


def read(*files, name="saved"):
    data = [file if isinstance(file, bytes) else json.dumps(file).encode() for file in files]
    return read_listings([Source(name, io.BytesIO(each)) for each in data], ReadOptions(zone=UTC), Settings())


def by_id(*files):
    return {job.id: job for job in read(*files).jobs}


def journal(*events):
    lines = [{"jobid": 7, "timestamp": T + at_s, "name": name, "context": {}} | rest for at_s, name, rest in events]
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


@pytest.mark.parametrize(
    "form", ["6731191091817518", "ƒuZZybuNNy", "fuZZybuNNy", "0x17e9fb8df16c2e", "0017.e9fb.8df1.6c2e"]
)
def test_an_id_is_kept_in_decimal(form):
    assert decimal_id(form) == "6731191091817518"


@pytest.mark.parametrize("text", ["", "ƒ", "ƒ0OIl", "ƒzzzzzzzzzzz", str(2**64), "-1", "²"])
def test_other_text_is_no_id(text):
    assert decimal_id(text) is None


def test_typed_ids_gain_their_decimal_form_and_other_managers_ids_do_not():
    assert kept_ids(["ƒ4t6HxbZ/ƒ2FR3vMu"]) == ("ƒ4t6HxbZ/ƒ2FR3vMu", flux.INNER)
    assert kept_ids(["812_3", "fit", "812.0", flux.ENDED]) == ("812_3", "fit", "812.0", flux.ENDED)


def test_an_id_that_jq_has_rounded_is_taken_from_its_f58():
    assert list(by_id(ENDED | {"id": 6.731191091817e15, "jobid": "ƒuZZybuNNy"})) == ["6731191091817518"]


@pytest.mark.parametrize(
    ("host_list", "hosts"),
    [
        ("foo[1,1,2,1]", "foo1 foo1 foo2 foo1"),
        ("[00-2]", "00 01 02"),
        ("b[9-10]-e,a", "b9-e b10-e a"),
        ("n[05,4]", "n05 n04"),
    ],
)
def test_hosts_keep_their_order_and_repeats(host_list, hosts):
    assert hosts_in_order(host_list) == hosts.split()


def test_the_journal_and_flux_jobs_agree_on_every_job_that_had_ended():
    listed, logged = by_id(JOBS), by_id(JOURNAL)
    facts = ("key", "state", "exit_code", "start_s", "end_s", "elapsed_s", "node_list", "nodes", "cpus")
    for job_id in (flux.ENDED, flux.FAILED, flux.TIMED_OUT):
        assert [getattr(logged[job_id], fact) for fact in facts] == [getattr(listed[job_id], fact) for fact in facts]
    assert len(logged) == JOURNAL.count(b'"submit"')
    assert (logged[flux.HELD].state, logged[flux.HELD].start_s) == ("CANCELLED", None)


@pytest.mark.parametrize("files", [(JOBS, JOURNAL), (JOURNAL, JOBS), (JOBS + JOURNAL,)], ids=range(3))
def test_together_they_give_the_later_state_with_names_and_gpus(files):
    job = by_id(*files)[flux.RUNNING]
    assert (job.state, job.user, job.name, job.gpus) == ("COMPLETED", "root", "sleep", 0)


def test_the_listing_says_that_it_has_no_gpus():
    assert GPUS_UNKNOWN in read(JOBS).notes
    assert GPUS_UNKNOWN not in read(JOURNAL).notes


def test_a_partial_release_begins_a_new_period():
    given = flux.resources("4-5", "b[1-2],a", core="0-7", gpu="0-1")
    given["execution"]["R_lite"].insert(0, {"rank": "9", "children": {"core": "0,2"}})
    jobspec = {"tasks": [{"command": ["/opt/bin/lmp"]}], "attributes": {"system": {"duration": 600, "queue": "gpu"}}}
    events = [
        (0, "submit", {"context": {"userid": 1001, "urgency": 16}, "jobspec": jobspec}),
        (1, "jobspec-update", {"context": {"attributes.system.bank": "physics"}}),
        (10, "alloc", {"R": given}),
        (70, "release", {"context": {"ranks": "4", "final": False}}),
        (80, "exception", {"context": {"type": "node-failure", "severity": 2}}),
        (100, "finish", {"context": {"status": 0}}),
        (100, "release", {"context": {"ranks": "5,9", "final": True}}),
        (110, "clean", {}),
    ]
    (job,) = read(journal(*events)).jobs
    assert [(p.start_s - T, p.elapsed_s, p.node_list, p.cpus, p.gpus) for p in job.periods] == [
        (10, 60, "a,b[1-2]", 18, 4),
        (70, 40, "a,b2", 10, 2),
    ]
    assert (job.state, job.name, job.account, job.partition) == ("COMPLETED", "lmp", "physics", "gpu")
    (running,) = read(journal(*events[:5])).jobs
    assert [(period.elapsed_s, period.end_s) for period in running.periods] == [(60, T + 70), (10, None)]


@pytest.mark.parametrize(
    ("cause", "state"), [("node-failure", "NODE_FAIL"), ("exec", "FAILED"), ("cancel", "CANCELLED")]
)
def test_the_first_fatal_exception_names_the_state(cause, state):
    raised = [
        (at_s, "exception", {"context": {"type": kind, "severity": 0}})
        for at_s, kind in enumerate([cause, "timeout"], 2)
    ]
    ends = [(5, "finish", {"context": {"status": 9}}), (6, "clean", {})]
    (job,) = read(journal((0, "submit", {}), (1, "alloc", {}), *raised, *ends)).jobs
    assert (job.state, job.exit_code) == (state, 137)


def test_an_id_that_a_new_instance_gives_again_is_another_job():
    jobs = read(journal((0, "submit", {}), (1, "clean", {}), (500, "submit", {}))).jobs
    assert [(job.submit_s - T, job.finished) for job in jobs] == [(0, True), (500, False)]


def test_a_journal_that_begins_late_or_is_cut_loses_only_those_jobs():
    listing = read(JOURNAL[JOURNAL.index(b"\n") + 1 : -20])
    assert len(listing.jobs) == JOURNAL.count(b'"submit"') - 1
    assert [row.reason[:14] for row in listing.skipped] == ["it is damaged ", f"job {flux.ENDED}"[:14]]


def test_an_eventlog_takes_its_id_from_the_files_name():
    saved = flux.capture("eventlog.ndjson") + flux.capture("R.json")
    assert [(job.id, job.cpus) for job in read(saved, name="logs/ƒ36DEHLB.eventlog").jobs] == [(flux.ENDED, 2)]
    with pytest.raises(InputError, match="Name the file after the job"):
        read(saved)


def test_inner_jobs_with_an_outer_jobs_id_stay_apart():
    nest = ENDED | {"jobs": [ENDED | {"jobs": [ENDED]}]}
    outer, middle, inner = read({"jobs": [nest]}).jobs
    assert (middle.parent, inner.parent, inner.id) == (outer.key, middle.key, ".".join([flux.ENDED] * 3))
    for _ in range(8):
        nest = ENDED | {"jobs": [nest]}
    with pytest.raises(LimitError, match="nested more than 8"):
        read(nest)


def test_a_line_above_the_jobs_names_the_slurm_job_that_they_ran_in():
    jobs = by_id(b'{"inside": {"id": "812_3", "submit_s": 1798191000, "cluster": "lab"}}\n' + JOBS)
    assert jobs[f"812_3.{flux.ENDED}"].parent == JobKey("lab", "812_3", 1798191000)
    assert jobs[f"812_3.{flux.INNER}"].parent == jobs[f"812_3.{flux.BATCH}"].key


def test_an_empty_listing_and_what_jq_makes_of_one():
    assert read({"jobs": []}).jobs == []
    assert read(json.loads(JOBS)["jobs"]).jobs == read(JOBS).jobs
    assert read(list(map(json.loads, JOURNAL.splitlines()))).jobs == read(JOURNAL).jobs


@pytest.mark.parametrize(
    ("facts", "suggestion", "flags"),
    [
        ({"nodes": 2, "tasks": 8, "cpus": 64}, Suggestion(cpus=16), "-N 2 -n 8 -c 2"),
        ({"nodes": 1, "tasks": 4, "cpus": 16, "gpus": 8}, Suggestion(gpus=4), "-n 4 -c 4 -g 1"),
        ({"nodes": 1, "tasks": 1, "cpus": 4, "gpus": 1}, Suggestion(gpus=0, time_limit_s=7200), "-n 1 -c 4 -g 0 -t 2h"),
        (
            {"nodes": 1, "tasks": 4, "cpus": 8},
            Suggestion(gpus=1),
            "-N 1 --cores=8 --tasks-per-node=4 --gpus-per-node=1",
        ),
        ({}, Suggestion(memory_bytes=2**30), None),
    ],
)
def test_suggestions_are_in_fluxs_options(facts, suggestion, flags):
    assert flux_flags(Job(id="1", **facts), suggestion) == flags


def test_import_then_report_by_an_id_in_f58(joulebook, tmp_path):
    database, files = tmp_path / "books.db", sorted(flux.CAPTURES.glob("jo*"))
    assert joulebook("import", "--db", database, *files).returncode == 0
    for source in (["--db", database], files):
        done = joulebook("report", *source, "--job", "ƒ36DEHLB,f3r5H2uu", "--format", "json")
        assert {job["id"] for job in json.loads(done.stdout)["jobs"]} == {flux.ENDED, flux.FAILED}
