"""What every manager's adapter has to do, shown on the case that it supplies in cases/NAME.py."""

import contextlib
import importlib
import io
import json
import random
import shlex
import subprocess
import sys
from datetime import UTC
from itertools import pairwise
from pathlib import Path
from typing import get_args

import msgspec
import pytest
from msgspec.structs import replace

from joulebook.core.errors import InputError, JoulebookError
from joulebook.core.feedback import LeverName, Move, SchedulerSetup
from joulebook.core.hostlist import expand_hosts
from joulebook.core.jobs import Job, JobQuery
from joulebook.core.plugins import load_plugin, plugin_names
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.io.inputs import HEAD_BYTES
from joulebook.managers.lookup import manager_named, read_listings
from joulebook.managers.protocol import ReadOptions, Source
from joulebook.managers.slurm.values import STATES

CASES = {
    path.stem: importlib.import_module(f"tests.managers.cases.{path.stem}").CASE
    for path in sorted(Path(__file__).with_name("cases").glob("[a-z]*.py"))
}
BUILT = [name for name in plugin_names("managers") if hasattr(load_plugin("managers", name), "abilities")]
OPTIONS = ReadOptions(zone=UTC)

every_adapter = pytest.mark.parametrize("name", CASES)
every_listing = pytest.mark.parametrize(
    ("name", "data"),
    [pytest.param(name, data, id=f"{name}-{form}") for name in CASES for form, data in CASES[name].listings.items()],
)
every_feed = pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.live])
every_lever = pytest.mark.parametrize(("name", "lever_name"), [(name, m) for name in CASES for m in CASES[name].moves])


def read(*files):
    return read_listings([Source("saved", io.BytesIO(data)) for data in files], OPTIONS, Settings())


def first_listing(name):
    return next(iter(CASES[name].listings.values()))


def claimants(data):
    return [name for name in BUILT if manager_named(name, Settings()).recognises(data[:HEAD_BYTES])]


def the_one(jobs, job_id):
    (job,) = [job for job in jobs if job.id == job_id]
    return job


@pytest.fixture
def live(name, tmp_path, monkeypatch):
    with CASES[name].live(tmp_path, monkeypatch) as running:
        yield running


@pytest.fixture
def manager(name, live):
    return manager_named(name, live.settings)


def assert_sound(jobs, name):
    assert len({job.key for job in jobs}) == len(jobs)
    for job in jobs:
        assert msgspec.json.decode(msgspec.json.encode(job), type=Job) == job
        assert (job.manager, bool(job.id)) == (name, True)
        assert job.state in STATES
        assert job.parent != job.key
        assert job.state == "PENDING" or not job.blocked
        assert_unknown_is_none(job)
        times_s = [time_s for time_s in (job.submit_s, job.start_s, job.end_s) if time_s is not None]
        assert times_s == sorted(times_s)
        if job.state == "PENDING":
            assert (job.start_s, job.end_s, job.elapsed_s) == (None, None, 0)
        if job.state == "RUNNING":
            assert job.start_s is not None and job.end_s is None
        if job.start_s is not None and job.end_s is not None:
            assert job.elapsed_s == pytest.approx(job.end_s - job.start_s - (job.suspended_s or 0), abs=1)
        assert_periods_tile(job)


def assert_unknown_is_none(job):
    texts = ("raw_id", "cluster", "user", "account", "partition", "name", "script", "node_list", "gpu_type")
    sizes = ("submit_s", "start_s", "end_s", "time_limit_s", "nodes", "cpus", "tasks", "memory_bytes")
    assert [field for field in texts if getattr(job, field) == ""] == []
    assert [field for field in (*sizes, "peak_memory_bytes", "node_energy_j") if getattr(job, field) == 0] == []


def assert_periods_tile(job):
    periods = job.held_periods()
    assert len(job.periods) != 1
    assert (periods[0].start_s, periods[-1].end_s) == (job.start_s, job.end_s)
    assert all(before.end_s <= after.start_s for before, after in pairwise(periods))
    assert (periods[-1].node_list, periods[-1].cpus) == (job.node_list, job.cpus)
    assert sum(period.elapsed_s or 0 for period in periods) == pytest.approx(job.elapsed_s or 0, abs=1)
    for period in periods:
        assert not period.node_list or period.nodes in (None, len(expand_hosts(period.node_list)))


def test_every_adapter_has_a_case():
    assert sorted(CASES) == BUILT


@every_adapter
def test_abilities_are_declared_in_full(name):
    abilities, case = load_plugin("managers", name).abilities, CASES[name]
    assert abilities.title and shlex.split(abilities.export_command)
    assert set(case.moves) == set(abilities.levers) <= set(get_args(LeverName))
    assert ("priority" in abilities.levers) == (abilities.priority_range is not None)
    assert all(sentence.endswith(".") for sentence in abilities.lacks)
    assert case.live or (abilities.lacks and not abilities.levers and not abilities.cancels)


@every_adapter
def test_a_machine_without_the_manager_is_told_why(name, tmp_path, monkeypatch):
    for variable in ("PATH", "HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    for variable in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(variable, raising=False)
    assert manager_named(name, Settings()).unavailable_reason()


@every_adapter
def test_a_listing_gives_the_right_values(name):
    jobs = read(first_listing(name)).jobs
    assert CASES[name].jobs
    for job_id, expected in CASES[name].jobs.items():
        assert {field: getattr(the_one(jobs, job_id), field) for field in expected} == expected


@every_listing
def test_a_listing_gives_sound_jobs(name, data):
    listing = read(data)
    assert listing.jobs and listing.skipped == []
    assert_sound(listing.jobs, name)
    keys = {job.key for job in listing.jobs}
    assert all(job.parent in keys for job in listing.jobs if job.parent and job.parent.id in {key.id for key in keys})


SAVED = {
    "as written": lambda text: text.encode(),
    "with a mark": lambda text: text.encode("utf-8-sig"),
    "by PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "under a prompt": lambda text: f"[ada@login ~]$ list --all | tee saved\n{text}".encode(),
    "twice in one file": lambda text: f"{text.rstrip()}\n{text}".encode(),
}


@every_listing
@pytest.mark.parametrize("way", SAVED)
def test_a_listing_is_claimed_by_its_adapter_alone_however_it_was_saved(name, data, way):
    saved = SAVED[way](data.decode())
    assert claimants(saved) == [name]
    assert read(saved).jobs == read(data).jobs


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"Dear all,\nthe cluster is down.\n",
        b"\x89PNG\r\n\x1a\n\0\0\0",
        b'{"colour": 1}',
        b'{"jobs": [{"title": "baker", "about": {"job_id": 1, "t_submit": 2, "Job_Id": 3, "kind": "Pod"}}]}',
    ],
)
def test_no_adapter_claims_other_files_and_the_error_names_every_way_to_export(data):
    assert claimants(data) == []
    with pytest.raises(InputError) as refusal:
        read(data)
    assert all(load_plugin("managers", name).abilities.export_command in str(refusal.value) for name in BUILT)


@every_listing
def test_a_job_in_several_files_counts_once(name, data):
    assert read(data, data).jobs == read(data).jobs


def test_listings_of_all_the_managers_are_read_together():
    files = [first_listing(name) for name in CASES]
    assert read(*files).jobs == [job for data in files for job in read(data).jobs]


@every_adapter
def test_a_bad_job_is_skipped_with_its_reason_and_the_rest_are_kept(name):
    whole, listing = read(first_listing(name)), read(CASES[name].with_a_bad_job)
    assert len(listing.jobs) == len(whole.jobs) - 1
    assert all(job in whole.jobs for job in listing.jobs)
    assert listing.skipped and all(row.file == "saved" and row.reason for row in listing.skipped)


@pytest.mark.slow(keep=1)
@every_listing
def test_damage_never_causes_a_traceback(name, data):
    chance = random.Random(9)
    inserts = [b"", b"null", b"-", b"1e308", b"9" * 30, b"[]", b"{}", b'"', b"\0", b"\xff", b"\\ud800", b"[" * 5000]
    for _ in range(80):
        at = chance.randrange(len(data))
        damaged = data[:at] + chance.choice(inserts) + data[at + chance.choice([0, 1, 3, 10, len(data)]) :]
        with contextlib.suppress(InputError):
            assert all((job.elapsed_s or 0) >= 0 for job in read(damaged).jobs)


@every_adapter
def test_a_query_finds_a_job_by_each_of_its_facts(name):
    jobs = read(first_listing(name)).jobs
    for job in jobs:
        users, accounts = (tuple(filter(None, [value])) for value in (job.user, job.account))
        assert JobQuery(ids=(job.id,), users=users, accounts=accounts).matches(job)
        if job.start_s is not None and job.end_s is not None:
            assert JobQuery(since_s=job.start_s, until_s=job.end_s + 1).matches(job)
            assert not JobQuery(since_s=job.end_s + 1).matches(job)
    assert not any(map(JobQuery(users=("nobody-at-all",)).matches, jobs))


@pytest.mark.slow(keep=1)
@every_adapter
def test_report_reads_a_listing(name, joulebook):
    done = joulebook("report", "-", "--format", "json", input=first_listing(name))
    assert done.returncode == 0, done.stderr
    assert {job["id"] for job in json.loads(done.stdout)["jobs"]} & set(CASES[name].jobs)


def test_a_slurm_dump_imports_no_other_adapter(tmp_path):
    (tmp_path / "dump").write_bytes(first_listing("slurm"))
    script = (
        "import sys, datetime; from joulebook.managers.lookup import *; "
        "read_listings([Source('dump', open('dump', 'rb'))], ReadOptions(zone=datetime.UTC), Settings()); "
        "print(*(name.split('.')[2] for name in sys.modules if name.startswith('joulebook.managers.')))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert set(done.stdout.split()) & set(BUILT) == {"slurm"}


@every_adapter
def test_a_suggestion_is_put_in_the_managers_words(name):
    flags = manager_named(name, Settings()).flags
    job = Job(id="1", manager=name, nodes=1, tasks=1, cpus=8, time_limit_s=86_400)
    assert flags(job, Suggestion(cpus=2, time_limit_s=5400, tasks=1)) == CASES[name].flags
    assert flags(job, Suggestion()) is None
    # People paste them into a shell.
    odd = replace(job, name="$(marker)", partition="$(marker)", account="$(marker)", gpus=2, gpu_type="$(marker)")
    for known in (odd, Job(id="1", manager=name)):
        assert "marker" not in (flags(known, Suggestion(cpus=3, memory_bytes=2**30, time_limit_s=1, gpus=1)) or "")


@pytest.mark.slow(keep=1)
@every_feed
def test_the_manager_answers_a_query_with_at_least_what_matches(name, manager, live):
    assert manager.unavailable_reason() is None
    jobs = manager.jobs(JobQuery(since_s=1e9), OPTIONS, all_users=True).jobs
    assert_sound(jobs, name)
    ended = the_one(jobs, live.ended)
    assert {live.waiting, live.running} <= {job.id for job in jobs}
    for query in (JobQuery(ids=(ended.id,)), JobQuery(users=tuple(filter(None, [ended.user])), since_s=ended.start_s)):
        assert ended in manager.jobs(query, OPTIONS, all_users=True).jobs
    with contextlib.suppress(JoulebookError):
        odd = JobQuery(ids=("--help",))
        assert not any(map(odd.matches, manager.jobs(odd, OPTIONS).jobs))


@pytest.mark.slow(keep=1)
@every_feed
def test_the_feed_shows_a_job_under_one_key_in_the_queue_and_on_record(name, manager, live):
    feed = manager.feed()
    queue = feed.queue()
    assert_sound(queue, name)
    waiting, running = the_one(queue, live.waiting), the_one(queue, live.running)
    assert (waiting.state, running.state) == ("PENDING", "RUNNING")
    assert {job.cluster for job in queue if not job.parent} == {feed.cluster()}
    assert not feed.is_placeholder(running)
    assert running.key in [job.key for job in feed.records([running])]
    assert feed.records([]) == []
    switch = feed.last_switch(running)
    assert switch is None or switch[0] >= running.start_s


@pytest.mark.slow(keep=1)
@every_feed
def test_the_feed_gives_an_ended_job_in_the_window_of_its_end(name, manager, live):
    feed = manager.feed()
    job = the_one(manager.jobs(JobQuery(ids=(live.ended,)), OPTIONS).jobs, live.ended)
    ended = feed.ended(job.end_s - 60, job.end_s + 60)
    assert_sound(ended, name)
    found = the_one(ended, live.ended)
    assert (found.finished, found.cluster, found.end_s) == (True, feed.cluster(), job.end_s)
    assert found in feed.records([found])
    assert live.ended not in [each.id for each in feed.ended(job.submit_s - 7200, job.submit_s - 3600)]


@pytest.mark.slow(keep=1)
@every_feed
def test_the_feed_lists_nodes_and_accounts(name, manager, live):
    feed = manager.feed()
    nodes = feed.nodes()
    names = {node.name for node in nodes}
    assert len(names) == len(nodes) and names == {node.name for node in manager.nodes()}
    assert set(expand_hosts(the_one(feed.queue(), live.running).node_list)) <= names
    assert all(0 not in (node.cores, node.threads_per_core, node.memory_bytes) for node in nodes)
    tree = feed.accounts()
    accounts = {one.account for one in tree if one.user is None}
    assert all(one.account in accounts and one.parent in (None, *accounts) for one in tree)


@pytest.mark.slow(keep=1)
@every_feed
def test_a_manager_that_is_down_is_an_error_and_never_an_empty_queue(name, manager, live):
    live.fail()
    feed, levers = manager.feed(), manager.levers()
    questions = [feed.queue, feed.nodes, lambda: feed.ended(1e9, 2e9), lambda: manager.jobs(JobQuery(), OPTIONS)]
    questions += [lambda lever=lever: levers.lever(lever).read(()) for lever in manager.abilities.levers]
    for question in questions:
        with pytest.raises(JoulebookError):
            question()


@pytest.mark.slow(keep=1)
@every_lever
def test_a_declared_lever_moves_and_moves_back(name, lever_name, manager):
    levers, (own_name, value) = manager.levers(), CASES[name].moves[lever_name]
    lever, target = levers.lever(lever_name), f"{levers.cluster()}/{own_name}"
    assert levers.cluster() == manager.feed().cluster()
    before = lever.read({target, f"{levers.cluster()}/987654321"})
    assert all(each.startswith(f"{levers.cluster()}/") for each in before)
    assert f"{levers.cluster()}/987654321" not in before
    assert before[target].readable and before[target].value != value
    assert lever.write([Move(target, before[target], value, "a test")]) is None
    moved = lever.read({target})
    if lever_name == "gate":  # It cannot be shut again.
        assert target not in moved or moved[target].value is None
        return
    assert moved == before | {target: replace(before[target], value=value, address=moved[target].address)}
    assert lever.write([Move(target, moved[target], before[target].value, "undo")]) is None
    assert lever.read({target}) == before


@pytest.mark.slow(keep=1)
@every_feed
def test_only_the_very_attempt_that_runs_is_cancelled(name, manager, live):
    levers, queue = manager.levers(), manager.feed().queue()
    waiting, running = the_one(queue, live.waiting), the_one(queue, live.running)
    assert isinstance(levers.setup(live.settings.feedback), SchedulerSetup)
    if manager.abilities.cancels:
        namesakes = [replace(running, submit_s=running.submit_s - 1000), replace(running, cluster="elsewhere")]
        assert [levers.state_of(job) for job in namesakes] == [None, None]
        assert not any(map(levers.cancel, [waiting, *namesakes]))
        assert levers.state_of(running) == "RUNNING"
        assert levers.cancel(running)
        assert levers.state_of(running) != "RUNNING"
