import json
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import pairwise

import pytest

from joulebook.core.jobs import Job
from joulebook.store.accounts import account_tree
from joulebook.store.database import Database
from joulebook.store.jobs import jobs_by_row, next_job_id
from joulebook.store.nodes import manager_nodes
from tests.support import needs
from tests.support.slurm import slurm_lab
from tests.support.waiting import wait_for
from tests.support.watcher import JOULEBOOK, Watcher

BURN = "sh -c 'ulimit -t 2; while :; do :; done'; true"  # By CPU time, which a loaded machine does not change.
HOOKS = ("Prolog", "Epilog", "PrologSlurmctld", "EpilogSlurmctld")
# The lab's GPUs draw nothing, and its meter reads 100 W.
HARDWARE = "[[hardware]]\ncores = 2\ngpus = 0\nidle_watts = 100\nmax_watts = 200"
ODD_NAME = "a|b\n é"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    for name in ("slurmrestd", "curl"):
        needs.program(name)
    files = tmp_path_factory.mktemp("slurm")
    shutil.copy(needs.PROJECT / "deploy/slurm/joulebook-hook", files)
    (files / "hook.conf").write_text("")
    (files / "jwt.key").touch(mode=0o600)
    (files / "jwt.key").write_text("k" * 32)
    jwt = "AuthAltTypes=auth/jwt\nAuthAltParameters=jwt_key=/etc/slurm/jwt.key\n"
    hooks = "".join(f"{hook}=/etc/slurm/joulebook-hook\n" for hook in HOOKS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_LAB_FILES", str(files))
        with slurm_lab(f"PrologFlags=Contain\n{hooks}{jwt}") as lab:
            # slurmdbd reads its own file for that.
            with (lab.dir / "etc/slurmdbd.conf").open("a") as conf:
                conf.write(jwt)
            lab.run(["sacctmgr", "-i", "shutdown"])
            wait_for(lambda: lab.run(["pgrep", "-x", "slurmdbd"], check=False).returncode, "slurmdbd's end")
            lab.run(["slurmdbd"])
            wait_for(lambda: not lab.run(["sacctmgr", "show", "cluster"], check=False).returncode, "slurmdbd")
            lab.run(["sacctmgr", "-i", "add", "coordinator", "account=biology", "names=alice"])
            lab.run(["sacctmgr", "-i", "modify", "account", "physics", "set", "fairshare=7"])
            lab.run(["sacctmgr", "-i", "modify", "user", "bob", "set", "fairshare=parent", "adminlevel=operator"])
            yield lab


@contextmanager
def running(lab, words, **place):
    with lab.popen(["sh", "-c", 'echo $$; exec "$@"', "sh", *words], stdout=subprocess.PIPE, text=True, **place) as one:
        pid = one.stdout.readline().strip()
        try:
            yield
        finally:
            lab.run(["kill", pid])


def watcher_in(lab, folder, manager):
    return Watcher(folder, f"[manager]\nlook_back_days = 0\n{manager}", prefix=lab.command([]))


def stored(watcher) -> dict[tuple[str, int], Job]:
    with Database(watcher.db) as database, database.read() as connection:
        jobs = [job for _, job in jobs_by_row(connection, range(next_job_id(connection)))]
    found = {(job.id, job.attempt): job for job in jobs}
    assert len(found) == len(jobs)
    return found


def reaches(watchers, job_id, state, attempt=0, elapsed_s=0):
    def there(watcher):
        job = stored(watcher).get((job_id, attempt))
        return job and job.state == state and job.elapsed_s >= elapsed_s

    for watcher in watchers:
        wait_for(lambda: there(watcher), lambda: f"{job_id} {state}: {stored(watcher)}\n{watcher.log}", 60)  # noqa: B023


def resume(lab, job_id):
    """Sees that the suspension and the period after it both last for 2 s or more."""

    def elapsed_s():
        minutes, seconds = lab.run(["squeue", "-h", "-j", job_id, "-o", "%M"]).stdout.split(":")
        return 60 * int(minutes) + int(seconds)

    lab.wait_frozen(job_id, "n1")
    before_s = elapsed_s()
    lab.run(["scontrol", "resume", job_id])
    lab.wait_frozen(job_id, "n1", "THAWED")
    wait_for(elapsed_s, f"job {job_id} to run on", until=lambda now_s: now_s >= before_s + 2)


@pytest.fixture(scope="module")
def day(lab, tmp_path_factory):
    """Odd jobs, followed through the commands with both nodes sampled, and through slurmrestd in both its ways."""
    folder, ids = tmp_path_factory.mktemp("day"), {}
    (folder / "jwt").touch(mode=0o600)
    (folder / "jwt").write_text(lab.run(["scontrol", "token", "username=bob"]).stdout.partition("=")[2])
    socket = "/run/lab/home/bob/rest.sock"
    restd = ["env", "SLURM_JWT=daemon", "slurmrestd", "-a", "rest_auth/jwt", "127.0.0.1:6820", f"unix:{socket}"]
    signed = f'poll_s = 2\nrest_token_file = "{folder}/jwt"\nrest_user = "bob"\n'
    with ExitStack() as stack:
        stack.enter_context(running(lab, restd, user="bob"))
        main = stack.enter_context(watcher_in(lab, folder / "main", f"poll_s = 1\n{HARDWARE}"))
        rest = stack.enter_context(watcher_in(lab, folder / "rest", signed + 'rest_url = "http://127.0.0.1:6820"'))
        both = [main, rest]
        collectors = stack.enter_context(ExitStack())
        for node in ("n1", "n2"):
            flags = ["--interval", "0.5", "--batch", "2", "--spool", folder / node, *main.flags("collector")]
            collectors.enter_context(running(lab, [*JOULEBOOK, "collect", *flags], node=node))
        wait_for(lambda: all((folder / node).exists() for node in ("n1", "n2")))

        ids["held"] = lab.submit("true", "--hold", "--job-name", ODD_NAME)
        ids["deferred"] = lab.submit("true", "--begin=now+1hour")
        ids["array"] = lab.submit("sleep 1", "--hold", "--array=0-2%1")
        ids["shrunk"] = lab.submit("sleep 300", "-N2", "--no-kill")
        ids["requeued"] = lab.submit('[ -n "$SLURM_RESTART_COUNT" ] || sleep 300', "-w", "n2", user="bob")
        ids["suspended"] = lab.submit("sleep 300", "-w", "n1")
        reaches(both, f"{ids['array']}_[0-2%1]", "PENDING")
        for name in ("shrunk", "suspended", "requeued"):
            reaches(both, ids[name], "RUNNING", elapsed_s=1)
            lab.wait_launched(ids[name])
        lab.run(["scontrol", "suspend", ids["suspended"]])
        lab.run(["scontrol", "requeue", ids["requeued"]])
        lab.run(["scontrol", "update", f"job={ids['shrunk']}", "NumNodes=1"])
        lab.run(["scontrol", "release", ids["array"]])
        ids["busy"] = lab.submit(BURN, "-w", "n2")
        reaches(both, ids["suspended"], "SUSPENDED")
        resume(lab, ids["suspended"])
        reaches(both, ids["suspended"], "RUNNING")
        reaches(both, ids["busy"], "COMPLETED")

        # All of this happens while the watcher is away.
        main.kill()
        lab.run(["scontrol", "suspend", ids["suspended"]])
        ids["sleeping"] = lab.submit("sleep 3", "-w", "n2", user="bob")
        ids["cancelled"] = lab.submit("true", "--hold")
        lab.run(["scancel", ids["cancelled"], ids["shrunk"]])
        lab.wait(ids["sleeping"])
        resume(lab, ids["suspended"])
        lab.run(["scancel", ids["suspended"]])
        lab.wait(ids["suspended"], ids["array"])
        main.start()
        reaches(both, ids["requeued"], "COMPLETED", attempt=1)
        for name in ("suspended", "shrunk", "cancelled"):
            reaches(both, ids[name], "CANCELLED")
        for job_id in (ids["sleeping"], *(f"{ids['array']}_{task}" for task in range(3))):
            reaches(both, job_id, "COMPLETED")
        rest.stop()
        collectors.close()
        settings = f'[manager]\n{signed}rest_url = "unix:{socket}"'
        with Watcher(folder / "late", settings, prefix=lab.command([])) as late:
            reaches([late], ids["suspended"], "CANCELLED")
            wait_for(lambda: "following the jobs" in late.log, lambda: late.log)
        yield ids, {"commands": main, "rest": rest, "late": late}


@pytest.mark.parametrize("way", ["commands", "rest", "late"])
def test_every_attempt_arrives_once_with_its_owner(day, way):
    ids, watchers = day
    jobs = stored(watchers[way])
    expected = {
        **{(ids[name], 0): ("alice", "PENDING") for name in ("held", "deferred")},
        **{(ids[name], 0): ("alice", "CANCELLED") for name in ("shrunk", "suspended", "cancelled")},
        **{(f"{ids['array']}_{task}", 0): ("alice", "COMPLETED") for task in range(3)},
        (ids["busy"], 0): ("alice", "COMPLETED"),
        (ids["sleeping"], 0): ("bob", "COMPLETED"),
        (ids["requeued"], 0): ("bob", "REQUEUED"),
        (ids["requeued"], 1): ("bob", "COMPLETED"),
    }
    assert {key: (job.user, job.state) for key, job in jobs.items()} == expected
    assert jobs[ids["held"], 0].name == ODD_NAME
    assert jobs[ids["sleeping"], 0].cpu_time_s < 0.2 < jobs[ids["busy"], 0].cpu_time_s
    assert [period.node_list for period in jobs[ids["shrunk"], 0].periods] == ["n[1-2]", "n1"]
    assert "Traceback" not in watchers[way].log


@pytest.mark.parametrize("way", ["commands", "rest"])
def test_suspensions_are_where_slurms_own_database_has_them(lab, day, way):
    ids, watchers = day
    job = stored(watchers[way])[ids["suspended"], 0]
    query = "select time_start, time_end from slurm_acct_db.lab_suspend_table order by 1"
    truth = [float(time_s) for time_s in lab.run(["mariadb", "--no-defaults", "-Ne", query]).stdout.split()]
    edges = [time_s for one, after in pairwise(job.periods) for time_s in (one.end_s, after.start_s)]
    assert len(truth) == 4
    assert edges == pytest.approx(truth, abs=1)
    elapsed_s = int(lab.run(["sacct", "-anPX", "-j", job.id, "-o", "ElapsedRaw"]).stdout)
    assert sum(period.elapsed_s for period in job.periods) == job.elapsed_s == elapsed_s


@pytest.mark.parametrize("way", ["commands", "rest", "late"])
def test_accounts_and_nodes_are_known(day, way):
    with Database(day[1][way].db) as database, database.read() as connection:
        tree = {(one.account, one.user): one for one in account_tree(connection)}
        nodes = manager_nodes(connection)
    assert (tree["physics", None].parent, tree["physics", None].shares) == ("science", 7)
    assert (tree["biology", None].coordinators, tree["biology", "bob"].shares) == (("alice",), None)
    assert [one.time_limits_s for one in nodes] == [(("main", 86_400),)] * 2
    assert [(one.name, one.cluster, one.cores, one.memory_bytes, one.gpus, one.partitions) for one in nodes] == [
        (name, "lab", 2, 2000 * 2**20, 2, ("main",)) for name in ("n1", "n2")
    ]


def test_the_sampled_jobs_are_charged_once_and_the_books_balance(day, joulebook):
    ids, main = day[0], day[1]["commands"]
    records, entries = stored(main), []

    def settled():
        entries[:] = json.loads(joulebook("report", "--db", main.db, "--format", "json").stdout)["jobs"]
        ran = [entry for entry in entries if entry["elapsed_s"]]
        return sorted((one["id"], one["attempt"]) for one in entries) == sorted(records) and all(
            entry.get("sampled_share") for entry in ran if entry["elapsed_s"] > 2
        )

    wait_for(settled, lambda: json.dumps(entries), 60)
    by_key = {(entry["id"], entry["attempt"]): entry for entry in entries}
    for key, job in records.items():
        assert by_key[key]["user"] == job.user
        assert not job.elapsed_s or by_key[key]["energy_j"] > 0
    assert by_key[ids["busy"], 0]["cpu_time_s"] == pytest.approx(records[ids["busy"], 0].cpu_time_s, abs=0.2)
    assert by_key[ids["sleeping"], 0]["cpu_time_s"] < 0.2
    # Half a node, for the time in which it was not suspended. Slurm freezes a job about 2 s after suspending it.
    suspended = by_key[ids["suspended"], 0]
    assert suspended["energy_j"] == pytest.approx(50 * (suspended["elapsed_s"] + 2 * 2), abs=150)

    def audit_of_both_nodes():
        audit = json.loads(joulebook("audit", "--db", main.db, "--format", "json").stdout)
        assert audit["balanced"]
        # Slots that still wait to be charged are left out.
        return audit["slots"] >= 2 and audit["jobs_j"] == pytest.approx(sum(one["energy_j"] for one in entries), 0.05)

    wait_for(lambda: settled() and audit_of_both_nodes())


def test_hooks_show_a_job_at_once_and_never_hold_one_up(lab, day, tmp_path):
    def run_a_job():
        job_id = lab.submit("true", "-w", "n1")
        lab.wait(job_id)
        assert lab.states(job_id) == ["COMPLETED"]

    def is_posting():
        return not lab.run(["pgrep", "-x", "curl"], check=False).returncode

    with watcher_in(lab, tmp_path, "poll_s = 3600") as watcher:
        token_file = watcher.token_file("collector", nodes="n1")
        (lab.dir / "etc/hook.conf").write_text(f"watcher={watcher.url}\ntoken_file={token_file}\n")
        wait_for(lambda: "following the jobs" in watcher.log, lambda: watcher.log)
        job_id = lab.submit("sleep 300", user="bob")
        reaches([watcher], job_id, "RUNNING")
        lab.run(["scancel", job_id])
        reaches([watcher], job_id, "CANCELLED")
        assert stored(watcher)[job_id, 0].user == "bob"

        pid = lab.run(["pgrep", "--oldest", "-f", f"serve --config {watcher.config}"]).stdout.strip()
        lab.run(["kill", "-STOP", pid])
        try:
            lab.run(["env", "-i", "SLURM_JOB_ID=1", "/etc/slurm/joulebook-hook"])
            wait_for(is_posting, "a post that has outlived its hook", 4)
            run_a_job()
        finally:
            lab.run(["kill", "-CONT", pid])
            watcher.process.send_signal(signal.SIGCONT)  # nsenter stops when its child does.
    run_a_job()
    assert "drain" not in lab.run(["sinfo", "-h", "-o", "%T"]).stdout


@pytest.mark.parametrize("way", ["commands", "rest"])
def test_accounting_that_is_down_is_not_taken_for_an_empty_one(lab, day, way):
    assert "jobs cannot be followed" not in day[1]["rest"].log
    lab.run(["sacctmgr", "-i", "shutdown"], check=False)
    wait_for(lambda: lab.run(["pgrep", "-x", "slurmdbd"], check=False).returncode, "slurmdbd's end")
    with day[1][way] if way == "rest" else nullcontext(day[1][way]) as watcher:
        wait_for(lambda: "jobs cannot be followed" in watcher.log, lambda: watcher.log)
