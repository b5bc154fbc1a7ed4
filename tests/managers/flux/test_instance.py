"""The feed and the levers, on a stand-in for the command."""

import os
import time
from datetime import UTC

import pytest

from joulebook.books.books import Books
from joulebook.core.errors import JoulebookError, SettingsError, UsageError
from joulebook.core.feedback import DRAINED, HELD, Move
from joulebook.core.jobs import JobKey, JobQuery
from joulebook.core.settings import Settings, load_settings
from joulebook.managers.flux.manager import Flux
from joulebook.managers.lookup import manager_reason
from joulebook.managers.protocol import ReadOptions
from joulebook.store.database import Database
from joulebook.watcher.feedback.round import Round
from joulebook.watcher.following import follow_once
from tests.support import flux
from tests.support.contract import stand_in
from tests.support.feedback import set_budget

BOBS = f"flux/{flux.WAITING}"


@pytest.fixture
def instance(tmp_path, monkeypatch):
    return flux.Instance(tmp_path, monkeypatch)


def manager(**table):
    return Flux(Settings(managers={"flux": table}))


def asked(query=None, **table):
    return {job.id: job for job in manager(**table).jobs(query or JobQuery(), ReadOptions(zone=UTC)).jobs}


def position(name, target=BOBS):
    return manager().levers().lever(name).read(())[target]


def move(name, value, target=BOBS, seen=None):
    return manager().levers().lever(name).write([Move(target, seen or position(name, target), value, "a test")])


def test_another_program_named_flux_is_not_taken_for_the_manager(instance, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    stand_in(tmp_path / "bin", "flux", "")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert "flux-core" in Flux(Settings()).unavailable_reason()
    (tmp_path / "libexec/flux").mkdir(parents=True)
    assert Flux(Settings()).unavailable_reason() is None


def test_a_wrong_setting_is_named(instance):
    with pytest.raises(SettingsError, match="Did you mean recursive"):
        manager(recurse=True).feed()


def test_a_user_gets_their_own_jobs_with_the_gpus_of_r(instance):
    jobs = asked()
    assert flux.WAITING not in jobs and flux.INNER not in jobs
    assert (jobs[flux.RUNNING].gpus, jobs[flux.RUNNING].node_list, jobs[flux.RUNNING].account) == (
        2,
        "n[2-3]",
        "physics",
    )
    assert list(asked(JobQuery(ids=("ƒ36DEHLB", "ƒ22222222")))) == [flux.ENDED]
    assert asked(JobQuery(ids=("ƒ22222222",))) == {}
    with pytest.raises(UsageError, match="not a job id"):
        asked(JobQuery(ids=("812_3",)))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("is_own", [True, False], ids=["own", "a guest's"])
def test_inner_jobs_are_followed_if_asked_for(instance, is_own):
    with instance.changed() as state:
        for inner in (inner for job in state["jobs"] for inner in job.get("jobs", ())):
            inner["userid"] += not is_own
    ended = {job.id: job for job in manager(recursive=True).feed().ended(0, time.time())}
    assert ended[flux.INNER].parent == asked()[flux.BATCH].key
    assert asked(JobQuery(ids=(flux.INNER,)), recursive=True)[flux.INNER] == ended[flux.INNER]


@pytest.mark.slow
def test_from_inside_an_allocation_the_jobs_have_it_as_their_parent(instance, tmp_path, monkeypatch):
    monkeypatch.setenv("FLUX_URI", f"local://{tmp_path}/local-0")
    assert asked()[flux.RUNNING].parent is None
    instance.set(path="/ƒuZZybuNNy", enclosing={"id": 6731191091817518, "t_submit": 1e9, "state": "RUN", "t_run": 1e9})
    job = asked()[f"6731191091817518.{flux.RUNNING}"]
    assert (job.parent, job.gpus) == (JobKey("flux", "6731191091817518", 1e9), 2)
    instance.set(path="/")
    stand_in(tmp_path, "squeue", "print('813 812_1 1772000000\\n812 812_3 1772000000')")
    monkeypatch.setenv("SLURM_JOB_ID", "812")
    monkeypatch.setenv("SLURM_CLUSTER_NAME", "lab")
    assert asked()[f"812_3.{flux.RUNNING}"].parent == JobKey("lab", "812_3", 1772000000)


def test_the_queue_reads_a_running_jobs_r_once(instance):
    feed = manager().feed()
    assert feed.queue() == feed.queue()
    assert [words[0] for words in instance.state["asked"]] == ["jobs", "python", "jobs"]


def test_banks_come_from_flux_accounting_where_it_is_installed(instance):
    assert manager().feed().accounts() == []
    banks = [{"bank": "root", "parent_bank": "", "shares": 1}, {"bank": "physics", "parent_bank": "root", "shares": 3}]
    users = [
        {"username": name, "bank": "physics", "shares": 2, "active": on} for name, on in [("alice", 1), ("gone", 0)]
    ]
    instance.set(**{"list-banks": banks, "list-users": users})
    assert [(one.account, one.user, one.parent, one.shares) for one in manager().feed().accounts()] == [
        ("root", None, None, 1),
        ("physics", None, "root", 3),
        ("physics", "alice", None, 2),
    ]
    assert "edit-factor" in manager().levers().setup(Settings().feedback).advice[0]


@pytest.mark.slow
def test_a_hold_keeps_the_priority_out_of_reach_and_gives_it_back(instance):
    before = position("priority")
    assert move("priority", "25") is None
    assert move("hold", HELD) is None
    assert not position("priority").readable
    assert move("priority", "20", seen=before)
    assert instance.urgency(flux.WAITING) == 0
    assert move("hold", None) is None
    assert position("priority").value == "25"


@pytest.mark.slow
def test_an_owners_hold_is_never_taken_for_ours(instance):
    assert position("hold", f"flux/{flux.HELD}").value not in (None, HELD)
    before = position("hold")
    instance.set_urgency(flux.WAITING, 0)
    assert move("hold", HELD, seen=before)
    assert move("hold", None)
    assert instance.urgency(flux.WAITING) == 0


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("name", "value", "theirs"), [("priority", "25", 0), ("priority", "25", 3), ("hold", HELD, 0), ("hold", HELD, 31)]
)
def test_an_urgency_set_at_the_last_moment_stays(instance, name, value, theirs):
    instance.set(meanwhile={"urgency": theirs})
    assert "someone else" in move(name, value)
    assert instance.urgency(flux.WAITING) == theirs
    assert name == "priority" or position("hold").value != HELD


def test_a_job_that_starts_at_the_last_moment_is_no_error(instance):
    instance.set(meanwhile={"state": "RUN", "t_run": time.time()})
    assert "just started" in move("hold", HELD)
    assert BOBS not in manager().levers().lever("hold").read({BOBS})


def test_a_guest_is_told_whose_rights_it_takes(instance):
    instance.set(owner=os.getuid() + 1)
    with pytest.raises(JoulebookError, match="rights of the instance's owner"):
        move("hold", HELD)


def test_an_administrators_drain_is_neither_replaced_nor_lifted(instance):
    before = position("drain", "flux/n1")
    instance.set(drained={"1": "bad DIMM\nin slot 2"})
    assert position("drain", "flux/n1").value == "drained: bad DIMM"
    assert move("drain", DRAINED, "flux/n1", before) and move("drain", None, "flux/n1")
    assert instance.state["drained"] == {"1": "bad DIMM\nin slot 2"}


@pytest.mark.slow
def test_feedback_ranks_holds_releases_and_undoes(instance, tmp_path, joulebook):
    config, path = tmp_path / "joulebook.toml", tmp_path / "books.db"
    config.write_text(
        'manager = {kind = "flux", labels_enforced = true}\n'
        'budgets = {when_exhausted = "hold"}\nfeedback = {mode = "apply"}\n'
        "hardware = [{cores = 2, idle_watts = 100, max_watts = 400}]\n"
    )
    with instance.changed() as state:
        state["jobs"][-1].update(username="bob", bank="biology")

    def in_process():
        assert Round(books, Flux(settings), "test").run(acts=True).problems == []
        return instance.urgency(flux.WAITING)

    def feedback(*words):
        done = joulebook("feedback", "--config", config, "--db", path, *words)
        assert done.returncode == 0, done.stderr
        return instance.urgency(flux.WAITING)

    settings = load_settings(str(config))
    with Database(path) as database:
        books = Books(database, settings)
        assert follow_once(books, Flux(settings).feed()) == 7
        books.catch_up()
        ranked = feedback()
        assert 17 <= ranked <= 30
        set_budget(database, 1e-9, account="biology")
        assert in_process() == in_process() == 0
        why = joulebook("why", "ƒ5mLo8cw", "--config", config, "--db", path)
        assert f"Job {flux.WAITING} is pending: Flux says held. It is delayed by a budget." in why.stdout, why.stderr
        set_budget(database, 1000, account="biology")
        assert in_process() == ranked
        set_budget(database, 1e-9, account="biology")
        assert in_process() == 0
        assert feedback("--undo") == 16
    assert instance.urgency(flux.HELD) == 0


@pytest.mark.slow
def test_a_waiting_job_has_fluxs_own_reason(instance):
    def reason(job_id, **facts):
        with instance.changed() as state:
            next(job for job in state["jobs"] if str(job["id"]) == job_id).update(facts)
        return manager_reason(next(job for job in manager().feed().queue() if job.id == job_id))[1]

    assert reason(flux.RUNNING) is None
    assert reason(flux.HELD).command == f"flux job urgency {flux.HELD} default"
    said = {"sched": {"reason_pending": "insufficient resources"}}
    assert "insufficient resources" in reason(flux.WAITING, annotations=said).text
    assert reason(flux.WAITING, annotations={"sched": 3}).kind == "turn"
    assert "after-success=ƒ2" in reason(flux.WAITING, state="DEPEND", dependencies=["after-success=ƒ2"]).text


def test_the_instance_that_is_asked_is_the_one_that_the_settings_name(tmp_path, monkeypatch):
    (tmp_path / "flux").write_text('#!/bin/sh\necho "no instance at $FLUX_URI" >&2\nexit 1\n')
    (tmp_path / "flux").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("FLUX_URI", "local:///own")
    for table, uri in (({}, "local:///own"), ({"uri": "local:///named"}, "local:///named")):
        with pytest.raises(JoulebookError, match=f"no instance at {uri}"):
            manager(**table).feed().queue()
