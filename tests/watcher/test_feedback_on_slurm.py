"""Feedback on a real Slurm. joulebook's own calls to Slurm are made as an operator, and with no other right."""

import json
import sys
import time

import pytest

from tests.support import needs
from tests.support.slurm import slurm_lab
from tests.support.waiting import wait_for
from tests.support.watcher import Watcher

# Without age, jobs of the same priority start in the order of their submission.
# A job of a few seconds is too short for the meter, so its energy is modelled.
CONF = (
    "PriorityWeightFairshare=0\nPriorityWeightAge=0\nJobSubmitPlugins=lua\nAcctGatherEnergyType=acct_gather_energy/none"
)
SETTINGS = """
manager = {kind = "slurm", look_back_days = 0.01, poll_s = 1}
rules = {min_elapsed_s = 0}
hardware = [{cores = 2, idle_watts = 20, max_watts = 400}]
[feedback]
budget_file = "budgets"
every_s = 0.5
admin_comment_after_minutes = 0
"""
OPERATOR = "daemon"  # one of the machine's own users, with no rights in it


class Site:
    def __init__(self, lab):
        self.lab = lab
        self.folder = lab.dir / "site"
        (self.folder / "bin").mkdir(parents=True)
        # Only root can run the tests' Python, so it is Slurm's commands that drop to the operator.
        for name in ("sacct", "sacctmgr", "scontrol", "sinfo", "sprio", "squeue"):
            as_operator = f"setpriv --reuid {OPERATOR} --regid {OPERATOR} --clear-groups {needs.program(name)}"
            (self.folder / "bin" / name).write_text(f'#!/bin/sh\nexec {as_operator} "$@"\n')
            (self.folder / "bin" / name).chmod(0o755)
        self.prefix = ["env", "PATH=/run/lab/site/bin:/usr/bin:/bin"]

    def joulebook(self, *words, settings="", check=True):
        (self.folder / "site.toml").write_text(SETTINGS + settings)
        files = ["--config", self.folder / "site.toml", "--db", self.folder / "joulebook.db"]
        return self.lab.run([*self.prefix, sys.executable, "-m", "joulebook", *words, *files], check=check)

    def feedback(self, *flags, settings=""):
        return json.loads(self.joulebook("feedback", *flags, "--format=json", settings=settings).stdout)

    def budget(self, kwh):
        period = ["--since", "2020-01-01", "--until", "2040-01-01"]
        self.joulebook("budget", "set", "physics", "--kwh", kwh, *period)

    def text(self, *words):
        return self.lab.run(words).stdout

    def factors(self):
        return {job: int(value) for job, value in map(str.split, self.text("sprio", "-h", "-o", "%i %S").splitlines())}

    def limits(self):
        return self.text("sacctmgr", "-nP", "show", "assoc", "format=Account,User,Partition,GrpJobs")

    def queue(self, state):
        return set(self.text("squeue", "-h", f"--states={state}", "-o", "%i").split())

    def block(self):
        """While the partition is down, jobs queue up and none starts."""
        self.lab.run(["scontrol", "update", "partition=main", "state=down"])

    def wide_job(self, user, *flags):
        """Takes the whole cluster. Returns once Slurm has given it a priority."""
        job = self.lab.submit("sleep 600", "-N2", "--exclusive", *flags, user=user)
        wait_for(lambda: job in self.factors(), "the job to be eligible")
        return job

    def unblock(self):
        """Returns the jobs that start first."""
        self.lab.run(["scontrol", "update", "partition=main", "state=up"])
        return wait_for(lambda: self.queue("RUNNING"), "a job to start")


@pytest.fixture(scope="module")
def used_site(tmp_path_factory):
    """Alice and Bob have held the same for the same time. Bob used it, and Alice did not."""
    files = tmp_path_factory.mktemp("etc")
    script = (needs.PROJECT / "deploy/slurm/job_submit.lua").read_text()
    (files / "job_submit.lua").write_text(script.replace("/var/lib/joulebook-slurm/", "/run/lab/site/"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_LAB_FILES", str(files))
        with slurm_lab(CONF) as lab:
            lab.run(["sacctmgr", "-i", "add", "user", OPERATOR, "account=root", "adminlevel=operator"])
            # The busy job counts its own CPU time, since a loaded machine may give it little of a core.
            busy = "ulimit -St 2; trap 'touch /run/lab/home/bob/done; exit 0' XCPU; while :; do :; done"
            idle = "until [ -e /run/lab/home/bob/done ]; do sleep 0.2; done"
            site = Site(lab)
            site.block()
            site.past = [
                lab.submit(idle, "-w", "n1", "--mem=100", user="alice"),
                lab.submit(busy, "-w", "n2", "--mem=100", user="bob"),
            ]
            lab.run(["scontrol", "update", "partition=main", "state=up"])
            lab.wait(*site.past, state="COMPLETED")
            yield site


@pytest.fixture
def site(used_site):
    site = used_site
    site.block()
    yield site
    site.lab.run(["scancel", "--partition=main"])
    wait_for(lambda: not site.queue("PENDING,RUNNING,COMPLETING"), "an empty queue")


def test_the_efficient_users_job_starts_first_only_with_feedback(site):
    """It comes first, since the jobs of the later tests add to Bob's usage."""

    def told(reason):
        wait_for(lambda: reason in site.text("squeue", "-h", "-j", wasteful, "-o", "%r"), lambda: site.text("squeue"))
        return " ".join(site.joulebook("why", wasteful).stdout.split())

    wasteful, efficient = site.wide_job("alice"), site.wide_job("bob")
    found = site.factors(), site.limits()

    advice = site.feedback()
    assert {change["state"] for change in advice["changes"]} == {"advised"}
    assert (site.factors(), site.limits()) == found

    applied = site.feedback("--apply")
    assert [change["state"] for change in applied["changes"]] == ["done", "done"]
    assert site.factors()[efficient] > site.factors()[wasteful]
    assert "malus" not in told("PartitionDown")
    assert site.unblock() == {efficient}
    ahead = site.wide_job("bob")
    site.lab.run(["scontrol", "update", f"job={ahead}", "Nice=-100000"])
    assert "Slurm says Priority. Waiting helps. It is delayed by the malus" in told("Priority")

    # The same two jobs in the same order, with feedback undone.
    site.block()
    site.lab.run(["scancel", ahead, efficient])
    second = site.wide_job("bob")
    site.feedback("--undo")
    assert site.factors() == {wasteful: 0, second: 0}
    assert site.unblock() == {wasteful}


def test_undo_restores_what_joulebook_set_in_arrays_and_spares_what_was_set_by_hand(site):
    theirs, edited, pinned = (site.wide_job("alice") for _ in range(3))
    array = site.wide_job("bob", "--array=0-5")
    site.lab.run(["scontrol", "update", f"job={theirs}", "SiteFactor=-7"])
    site.lab.run(["scontrol", "update", f"job={pinned}", "Priority=77"])
    changed = {change["target"] for change in site.feedback("--apply")["changes"]}
    assert changed == {f"lab/{edited}", f"lab/{array}"}
    ours = site.factors()[array]

    site.lab.run(["scontrol", "update", f"job={edited}", "SiteFactor=123"])
    site.lab.run(["scontrol", "update", f"job={array}_1", "SiteFactor=456"])
    site.lab.run(["scontrol", "update", f"job={array}_3", "Comment=split"])
    wait_for(lambda: sorted(site.factors().values()) == sorted([-7, 123, 0, ours, 456, ours]), site.factors)
    assert site.feedback("--apply")["changes"] == []

    site.feedback("--undo")
    assert sorted(site.factors().values()) == [-7, 0, 0, 0, 123, 456]


def test_undo_reaches_a_job_that_ended_and_was_requeued(site):
    job = site.wide_job("bob")
    site.feedback("--apply")
    site.unblock()
    site.block()
    site.lab.run(["scancel", job])
    wait_for(lambda: job in site.queue("CANCELLED"), "the job to end")
    site.feedback("--apply")
    site.lab.run(["scontrol", "requeue", job])
    assert wait_for(site.factors, "the job to be eligible")[job] > 0
    site.feedback("--undo")
    assert site.factors() == {job: 0}


def test_an_account_over_its_budget_waits_while_another_runs_and_starts_after_a_top_up(site):
    site.lab.run(["sacctmgr", "-i", "modify", "account", "physics", "set", "GrpJobs=50"])
    found = site.limits()
    site.budget(0.000001)
    assert [change["target"] for change in site.feedback()["changes"]] == ["lab/physics"]
    assert site.limits() == found
    site.feedback("--apply")
    assert site.limits() == found.replace("physics|||50", "physics|||0")
    site.feedback("--undo")
    assert site.limits() == found

    # From here on the watcher does it.
    with Watcher(site.folder, SETTINGS + 'mode = "apply"', prefix=site.lab.command(site.prefix)) as watcher:
        wait_for(lambda: "physics|||0" in site.limits(), lambda: watcher.log)
        wait_for(lambda: "stay pending" in (site.folder / "budgets").read_text(), "the notices")
        submitted = site.lab.run(["sbatch", "--parsable", "--wrap", "sleep 600"], "alice")
        assert "The budget of account physics is exhausted" in submitted.stderr
        over, other = submitted.stdout.strip(), site.lab.submit("sleep 600", user="bob")
        assert site.unblock() == {other}
        wait_for(lambda: "AssocGrpJobsLimit" in site.text("squeue", "-h", "-j", over, "-o", "%r"), "the reason")
        answer = json.loads(site.joulebook("why", over, "--format=json").stdout)
        assert answer["summary"].endswith("Slurm says AssocGrpJobsLimit. It is delayed by a budget.")
        (delay,) = answer["delays"]
        assert (delay["cause"], delay["in_force"], delay["until"]) == ("budget", True, "2040-01-01T00:00:00Z")
        assert site.queue("PENDING") == {over}

        site.budget(1000)
        wait_for(lambda: over in site.queue("RUNNING"), lambda: watcher.log)
    assert site.limits() == found


@pytest.mark.parametrize("is_deleted", [False, True])
def test_after_a_restore_the_accounts_jobs_run_and_an_administrators_limit_stays(site, is_deleted):
    def restore(backup):
        for file in site.folder.glob("joulebook.db*") if is_deleted else ():
            file.unlink()
        return json.loads(site.joulebook("restore", site.folder / backup, "--format=json").stdout)

    def held_for_a_budget():
        wait_for(lambda: "AssocGrpJobsLimit" in site.text("squeue", "-h", "-j", job, "-o", "%r"), "the reason")
        site.feedback()
        delays = json.loads(site.joulebook("why", job, "--format=json").stdout)["delays"]
        return any(delay["cause"] == "budget" and delay["in_force"] for delay in delays)

    modify = [*site.prefix, "sacctmgr", "-i", "modify", "account"]  # as the same user that joulebook is
    site.lab.run([*modify, "physics", "set", "GrpJobs=40", "GrpJobsAccrue=9"])
    site.budget(1000)
    site.joulebook("backup", site.folder / "free.db")
    site.lab.run([*modify, "biology", "set", "GrpJobs=0"])
    try:
        found = site.limits()
        site.budget(0.000001)
        site.feedback("--apply")
        site.joulebook("backup", site.folder / "exhausted.db")
        job = site.lab.submit("sleep 600", user="alice")
        site.lab.run(["scontrol", "update", "partition=main", "state=up"])
        assert held_for_a_budget()
        restore("exhausted.db")
        assert held_for_a_budget()

        said = restore("free.db")
        assert (said["problems"], site.limits()) == ([], found)
        assert any(note.endswith(": lab/biology") for note in said["notes"]) == is_deleted
        assert (
            site.text("sacctmgr", "-nP", "show", "assoc", "account=physics", "user=", "format=GrpJobsAccrue") == "9\n"
        )
        wait_for(lambda: job in site.queue("RUNNING"), "the job to start")

        # The other way: the backup has a limit as set that was lifted since.
        restore("exhausted.db")
        assert site.limits() == found
        site.feedback("--apply")
        assert site.limits() == found.replace("physics|||40", "physics|||0")
    finally:
        site.budget(1000)
        site.feedback("--undo")
        site.lab.run([*modify, "physics,biology", "set", "GrpJobs=-1", "GrpJobsAccrue=-1"])


def test_a_users_limit_is_set_on_each_association_and_put_back(site):
    site.lab.run(["sacctmgr", "-i", "add", "user", "bob", "account=biology", "partition=main", "GrpJobs=3"])
    found = site.limits()
    period = ["--since", "2020-01-01", "--until", "2040-01-01"]
    site.joulebook("budget", "set", "--user", "bob", "--kwh", 0.000001, *period)
    site.feedback("--apply")
    assert set(site.limits().split()) - set(found.split()) == {"biology|bob||0", "biology|bob|main|0"}
    assert "budget of user bob is exhausted" in site.lab.run(["sbatch", "--wrap", "true"], "bob").stderr
    site.feedback("--undo")
    assert site.limits() == found
    site.joulebook("budget", "set", "--user", "bob", "--kwh", 1000, *period)


def test_a_qos_that_lets_jobs_past_the_block_is_named(site):
    site.budget(0.000001)
    assert not any("QOS" in note for note in site.feedback("--apply")["notes"])
    site.lab.run(["sacctmgr", "-i", "modify", "qos", "normal", "set", "GrpJobs=100"])
    try:
        over = site.lab.submit("sleep 600", user="alice")
        assert site.unblock() == {over}
        assert any("QOS normal start despite" in note for note in site.feedback("--apply")["notes"])
    finally:
        site.lab.run(["sacctmgr", "-i", "modify", "qos", "normal", "set", "GrpJobs=-1"])
        site.budget(1000)
        site.feedback("--undo")


def test_job_submit_lets_the_job_through_whatever_its_file_holds(site):
    file, soon = site.folder / "budgets", int(time.time()) + 600

    def told(content, *flags):
        file.unlink(missing_ok=True)
        if content is not None:
            file.write_bytes(content.encode("latin-1"))
        return site.lab.run(["sbatch", *flags, "--wrap", "true"], "alice").stderr

    line = "*\tphysics\t100%s %n used\n"
    assert "100%s %n used" in told(f"joulebook-budgets 1 {soon}\n{line}")
    assert "100%s %n used" in told(f"joulebook-budgets 1 {soon}\n{line}", "--account=Physics")
    for content in (None, "", "\0\xff\n" * 9, f"joulebook-budgets 1 5\n{line}", f"joulebook-budgets 2 {soon}\n{line}"):
        assert told(content) == ""
    file.unlink()
    file.mkdir()  # It can be opened, and reading it is an error.
    assert site.lab.run(["sbatch", "--wrap", "true"], "alice").stderr == ""
    file.rmdir()


def test_a_finished_jobs_energy_goes_into_its_admin_comment_unless_it_has_one(site):
    def comments():
        return site.text("sacct", "-anPX", "-j", ",".join(site.past), "-o", "AdminComment").splitlines()

    site.lab.run(["sacctmgr", "-i", "modify", "job", f"jobid={site.past[0]}", "set", "AdminComment=refunded"])
    site.feedback("--apply", settings="admin_comment = true")
    theirs, ours = comments()
    report = json.loads(site.joulebook("report", "--job", site.past[1], "--format=json").stdout)["jobs"][0]
    assert theirs == "refunded"
    assert ours.startswith(f"energy_j={report['energy_j']:.0f};")
    assert ours.endswith(f";basis={report['energy_basis']}")
    site.feedback("--undo")
    assert comments() == ["refunded", ""]


def test_without_an_operators_rights_it_says_which_are_needed(site):
    job = site.wide_job("bob")
    site.lab.run(["sacctmgr", "-i", "modify", "user", OPERATOR, "set", "adminlevel=none"])
    update = [*site.prefix, "scontrol", "update", f"job={job}", "SiteFactor=0"]
    wait_for(lambda: site.lab.run(update, check=False).returncode, "the controller to hear of it")
    refused = site.joulebook("feedback", "--apply", "--format=json", check=False)
    site.lab.run(["sacctmgr", "-i", "modify", "user", OPERATOR, "set", "adminlevel=operator"])
    assert (refused.returncode, "AdminLevel=Operator" in refused.stderr) == (1, True)
    assert [change["state"] for change in json.loads(refused.stdout)["changes"]] == ["failed"]


def test_priority_basic_is_noticed_and_no_factor_is_set(site):
    def restart(conf_text):
        conf.write_text(conf_text)
        stop = "pid=$(cat /run/slurmctld.pid); kill $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done"
        site.lab.run(["sh", "-c", f"{stop}; setsid slurmctld -D >>log/slurmctld.log 2>&1 &"])
        wait_for(lambda: "UP" in site.lab.run(["scontrol", "ping"], check=False).stdout, "the controller")

    conf = site.lab.dir / "etc/slurm.conf"
    usual = conf.read_text()
    restart(usual + "PriorityType=priority/basic\n")
    try:
        site.lab.submit("true", "--begin=now+1hour")
        answer = site.feedback("--apply")
        assert answer["changes"] == site.feedback("--undo")["changes"] == []
        assert any("PriorityType is priority/basic" in note for note in answer["notes"])
    finally:
        restart(usual)
