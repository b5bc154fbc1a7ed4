"""`joulebook why` for jobs that a real Slurm keeps pending. Each command that it gives is typed, as the job's owner."""

import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from joulebook.web.context import LEAST_GAP_S
from tests.support import needs
from tests.support.slurm import slurm_lab
from tests.support.waiting import wait_for
from tests.support.watcher import JOULEBOOK, Watcher

PARTITIONS = """
PartitionName=brief Nodes=ALL MaxTime=30 DefaultTime=5 MaxNodes=1
PartitionName=shut Nodes=ALL State=DOWN DefaultTime=5
PartitionName=capped Nodes=ALL QOS=narrow DefaultTime=5
"""
LIMITS = (
    "add qos short MaxWall=20",
    "add qos small MaxTRESPerUser=cpu=2,mem=1G",
    "add qos none MaxJobsPerUser=0",
    "add qos big MinTRESPerJob=cpu=2",
    "add qos narrow MaxTRESPerJob=cpu=1",
    "modify user alice set qos+=short,small,none,big",
    "modify account biology set GrpTRES=cpu=2 MaxWall=15",
)
# It would not poll again by itself during the tests.
SETTINGS = "[manager]\nlook_back_days = 0\npoll_s = 3600\n"


class Site:
    def __init__(self, lab, watcher):
        self.lab, self.watcher = lab, watcher

    def ask(self, job, *flags, user="alice", source=None):
        source = source or self.watcher.flags("user", user=user)
        return self.lab.run([*JOULEBOOK, "why", job, *source, *flags], check=False)

    def why(self, job, **options):
        done = self.ask(job, "--format=json", **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    @property
    def database(self):
        return ["--db", self.watcher.db, "--config", self.watcher.config]

    def submit(self, flags, code, user="alice"):
        job = self.lab.submit("sleep 600", *flags.split(), user=user)
        wait_for(lambda: code in self.reasons(job), lambda: f"{code}, and not {self.reasons(job)}")
        return job

    def reasons(self, job):
        return self.lab.run(["squeue", "-h", "-j", job, "-o", "%r"]).stdout

    def start(self, flags="", user="alice"):
        job = self.lab.submit("sleep 600", *flags.split(), user=user)
        self.wait_to_run(job)
        return job

    def wait_to_run(self, job):
        wait_for(lambda: self.lab.run(["squeue", "-h", "-t", "R", "-j", job]).stdout, lambda: self.reasons(job))

    def follow(self, reason, user="alice"):
        return self.lab.run(["sh", "-c", reason["command"]], user=user).stdout


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with slurm_lab(PARTITIONS.replace(" QOS=narrow", "")) as lab:
        for words in LIMITS:
            lab.run(["sacctmgr", "-i", *words.split()])
        wait_for(lambda: not lab.run(["scontrol", "update", "partition=capped", "qos=narrow"], check=False).returncode)
        with Watcher(tmp_path_factory.mktemp("why"), SETTINGS, prefix=lab.command([])) as watcher:
            wait_for(lambda: "following the jobs" in watcher.log, lambda: watcher.log)
            yield Site(lab, watcher)


@pytest.fixture
def site(started):
    yield started
    started.lab.run(["scancel", "--user=alice"])
    started.lab.run(["scancel", "--user=bob"])
    wait_for(lambda: not started.lab.run(["squeue", "-h"]).stdout)


def test_a_job_over_the_partitions_time_is_explained_at_once_and_to_its_owner_alone(site):
    job = site.lab.submit("sleep 600", "--time=2-0")
    text = site.ask(job).stdout
    assert text.startswith(f"Job {job} is pending: Slurm says PartitionTimeLimit. Waiting will not help.")
    assert "It asks for 2-00:00:00, and the partition main allows 1-00:00:00." in text
    theirs, missing = site.ask(job, user="bob"), site.ask("9999", user="bob")
    assert (theirs.returncode, theirs.stderr) == (1, missing.stderr.replace("9999", job))
    site.lab.run(["sh", "-c", text.splitlines()[-1]], user="alice")
    site.wait_to_run(job)
    assert site.why(job)["state"] == "RUNNING"


def test_the_database_alone_is_enough_right_after_submission(site):
    job = site.lab.submit("sleep 600", "--time=2-0")
    assert "main allows 1-00:00:00" in site.why(job, source=site.database)["reason"]["text"]
    site.why(job)
    site.lab.run(["scontrol", "hold", job])
    assert site.why(job, source=site.database)["reason"]["code"] == "JobHeldAdmin"


@pytest.mark.parametrize(
    ("flags", "user", "code", "helps", "words"),
    [
        ("--hold", "alice", "JobHeldUser", False, "has held it"),
        ("--begin=now+1day", "alice", "BeginTime", True, "earliest start"),
        ("-p brief -t 60 --array=0-8:2%2", "alice", "PartitionTimeLimit", False, "brief allows 00:30:00"),
        ("-q short -t 60", "alice", "QOSMaxWallDurationPerJobLimit", False, "QOS short, the limit on time"),
        ("-t 60", "bob", "AssocMaxWallDurationPerJobLimit", False, "is 00:15:00, and it asks for 01:00:00"),
    ],
)
def test_the_command_that_is_given_gets_the_job_started(site, flags, user, code, helps, words):
    job = site.submit(flags, code, user)
    reason = site.why(job, user=user, source=site.database)["reason"]
    assert (reason["code"], reason["waiting_helps"], bool(reason["until"])) == (code, helps, code == "BeginTime")
    assert words in reason["text"]
    site.follow(reason, user)
    site.wait_to_run(job)


@pytest.mark.parametrize(
    ("flags", "user", "code", "helps", "words", "shown"),
    [
        ("-p brief -N2", "alice", "PartitionNodeLimit", False, "brief allows a job 1", "brief 1 "),
        ("-p shut", "alice", "PartitionDown", None, "shut starts no jobs", "State=DOWN"),
        ("-q small -n3", "alice", "QOSMaxCpuPerUserLimit", False, "is 2, and this job alone asks for 3", "cpu=2"),
        (
            "-q small --mem=1500",
            "alice",
            "QOSMaxMemoryPerUser",
            False,
            "1024M, and this job alone asks for 1500M",
            "1G",
        ),
        ("-q none", "alice", "QOSMaxJobsPerUserLimit", False, "is 0", "none"),
        ("-q big", "alice", "QOSMinCpuNotSatisfied", False, "CPUs for one job is 2", "cpu=2"),
        ("-p capped -n2", "alice", "QOSMaxCpuPerJobLimit", False, "QOS narrow", "cpu=1"),
        ("-n3", "bob", "AssocGrpCpuLimit", False, "In the account biology", "cpu=2"),
    ],
)
def test_a_limit_is_named_with_its_figure_and_a_command_that_shows_it(site, flags, user, code, helps, words, shown):
    reason = site.why(site.submit(flags, code, user), source=site.database)["reason"]
    assert (reason["code"], reason["waiting_helps"]) == (code, helps)
    assert words in reason["text"]
    assert shown in site.follow(reason, user)


def test_waiting_helps_behind_running_jobs_and_does(site):
    first = [site.start("-q small -n1 -L watts:900"), site.start("-n1", "bob")]
    waiting = {
        "Licenses": site.submit("-L watts:200", "Licenses"),
        "QOSMaxCpuPerUserLimit": site.submit("-q small -n2", "QOSMaxCpuPerUserLimit"),
        "AssocGrpCpuLimit": site.submit("-n2", "AssocGrpCpuLimit", "bob"),
        "Resources": site.submit("-n4", "Resources"),
        "Priority": site.submit("-n4 --nice=5000", "Priority"),
    }
    for code, job in waiting.items():
        reason = site.why(job, source=site.database)["reason"]
        assert (reason["code"], reason["waiting_helps"], reason["kind"] == "turn") == (code, True, code == "Priority")
    site.lab.run(["scancel", *first])
    while left := site.lab.run(["squeue", "-h", "-t", "PD,R", "-o", "%i"]).stdout:
        running = wait_for(lambda: site.lab.run(["squeue", "-h", "-t", "R", "-o", "%i"]).stdout.split(), left)
        site.lab.run(["scancel", *running])


def test_a_dependency_leads_to_its_job_and_is_dropped_once_it_has_failed(site):
    first = site.submit("--hold", "JobHeldUser")
    second = site.submit(f"--dependency=afterok:{first}", "Dependency")
    reason = site.why(second)["reason"]
    assert (reason["waiting_helps"], reason["command"]) == (None, f"joulebook why {first}")
    site.lab.run(["scancel", first])
    wait_for(lambda: "Never" in site.reasons(second))
    reason = site.why(second)["reason"]
    assert (reason["code"], reason["waiting_helps"]) == ("DependencyNeverSatisfied", False)
    site.follow(reason)
    site.wait_to_run(second)


def test_an_array_is_found_by_its_id_a_task_or_a_range_that_has_since_shrunk(site):
    job = site.submit("--array=0-3%1", "JobArrayTaskLimit")
    for typed in (job, f"{job}_2", f"{job}_[0-3%1]", f"{job}_[1-3]"):
        answer = site.why(typed, source=site.database)
        assert (answer["job"], answer["reason"]["code"]) == (f"{job}_[1-3%1]", "JobArrayTaskLimit")
    assert [site.why(f"{job}_{task}")["state"] for task in (0, 3)] == ["RUNNING", "PENDING"]
    site.follow(answer["reason"])
    site.wait_to_run(f"{job}_3")


def test_of_a_heterogeneous_job_the_component_that_is_stuck_is_shown(site):
    words = ["sbatch", "--parsable", "-n1", ":", "-n1", "-p", "brief", "-t", "60", "--wrap", "sleep 600"]
    job = site.lab.run(words, user="alice").stdout.strip()
    wait_for(lambda: "PartitionTimeLimit" in site.reasons(job), lambda: site.reasons(job))
    answer = site.why(job)
    assert (answer["job"], answer["reason"]["code"]) == (f"{job}+1", "PartitionTimeLimit")


def test_reservations_and_nodes_that_are_out_of_service(site):
    create = "scontrol create reservationname=later start=now+1day duration=60 users=alice nodes=n1"
    site.lab.run(create.split())
    site.lab.run(["scontrol", "update", "node=n1,n2", "state=drain", "reason=fan"])
    try:
        reserved, drained = site.submit("--reservation=later", "Reservation"), site.submit("-w n2", "ReqNodeNotAvail")
        assert "reservation (later) has not begun" in site.why(reserved, source=site.database)["reason"]["text"]
        assert "fan" in site.follow(site.why(drained, source=site.database)["reason"])
        # Slurm refuses to delete one that a job waits for.
        site.lab.run(["scontrol", "update", "reservation=later", "start=now", "end=now+2"])
        wait_for(lambda: "deleted" in site.reasons(reserved).lower(), lambda: site.reasons(reserved), 90)
    finally:
        site.lab.run(["scontrol", "update", "node=n1,n2", "state=resume"])
    reason = site.why(reserved, source=site.database)["reason"]
    assert reason["waiting_helps"] is False
    site.follow(reason)
    site.wait_to_run(reserved)


def test_slurmrestd_gives_the_same_reasons(site, tmp_path):
    needs.program("slurmrestd")
    first = site.submit("--time=2-0", "PartitionTimeLimit")
    jobs = [first, site.submit(f"-d afterok:{first}", "Dependency"), site.submit("--begin=now+1day", "BeginTime")]
    socket = "home/alice/rest.sock"
    (tmp_path / "rest.toml").write_text(f'[manager]\nrest_url = "unix:/run/lab/{socket}"')
    words = ["sh", "-c", f"echo $$; exec slurmrestd -a rest_auth/local unix:/run/lab/{socket}"]
    with ExitStack() as stack:
        restd = stack.enter_context(site.lab.popen(words, user="alice", stdout=subprocess.PIPE, text=True))
        stack.callback(site.lab.run, ["kill", restd.stdout.readline().strip()])
        wait_for((site.lab.dir / socket).exists)
        source = ["--db", site.watcher.db, "--config", tmp_path / "rest.toml"]
        over_rest = [site.why(job, source=source)["reason"] for job in jobs]
    assert over_rest == [site.why(job, source=site.database)["reason"] for job in jobs]


FLOOD = """
import sys, time, httpx
from concurrent.futures import ThreadPoolExecutor
url, token, until_s = sys.argv[1], sys.argv[2], time.monotonic() + 7
client = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False)
def ask(number):
    time.sleep(number / 20)  # The callers arrive one after the other.
    while time.monotonic() < until_s:
        sys.stdout.write(f"{client.get(f'/api/v1/priority/{9000 + number}').status_code}\\n")
list(ThreadPoolExecutor(60).map(ask, range(60)))
"""


def test_requests_for_unknown_jobs_share_a_few_readings_of_the_queue(site):
    def readings():
        return int(re.search(r"REQUEST_JOB_INFO +\(.*?count:(\d+)", site.lab.run(["sdiag"]).stdout)[1])

    site.ask("9999")
    before, began_s = readings(), time.monotonic()
    token = site.watcher.token("user", user="bob")
    statuses = site.lab.run([sys.executable, "-c", FLOOD, site.watcher.url, token]).stdout.split()
    assert set(statuses) == {"404"} and len(statuses) >= 60
    assert 1 <= readings() - before <= (time.monotonic() - began_s) / LEAST_GAP_S + 3
