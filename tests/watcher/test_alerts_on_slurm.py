"""Cancelling on a real Slurm. The cluster's GPUs have no driver, so their samples are simulated."""

import json
import sys
import time
from functools import partial

import pytest

from joulebook.core.codec import encode_block
from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import GpuHold, GpuReading, JobReading, Sample, Usage
from joulebook.store import journal, samples
from joulebook.store.database import Database
from tests.support.blocks import pack_samples
from tests.support.slurm import slurm_lab
from tests.support.waiting import wait_for
from tests.support.watcher import Watcher

LISTING = """
import msgspec
from joulebook.managers.slurm.feeds import CommandFeed
print(msgspec.json.encode(CommandFeed().queue()).decode())
"""
CANCELLING = """
import json, sys, msgspec
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job
from joulebook.managers.slurm.levers import SlurmLevers
try:
    print(json.dumps([SlurmLevers().cancel(job) for job in msgspec.json.decode(sys.argv[1], type=list[Job])]))
except JoulebookError as error:
    print(json.dumps(str(error)))
"""


@pytest.fixture(scope="module")
def running_lab():
    with slurm_lab() as lab:
        yield lab


@pytest.fixture
def lab(running_lab):
    yield running_lab
    running_lab.run(["scancel", "--user=alice"])


def queue(lab):
    return {job["id"]: job for job in json.loads(lab.run([sys.executable, "-c", LISTING]).stdout)}


def cancel(lab, *jobs, prefix=()):
    return json.loads(lab.run([*prefix, sys.executable, "-c", CANCELLING, json.dumps(jobs)]).stdout)


def running(lab):
    return set(lab.run(["squeue", "-h", "-r", "--states=RUNNING", "-o", "%i"]).stdout.split())


def test_only_the_very_attempt_is_cancelled(lab):
    array = lab.submit("sleep 600", "--array=0-1", "--mem=100")
    plain = lab.submit("sleep 600", "--requeue", "--mem=100")
    wait_for(lambda: running(lab) == {f"{array}_0", f"{array}_1", plain}, "three jobs")
    jobs = queue(lab)
    # The last task's raw id is the array's own, which to scancel means every task.
    task, first_attempt = jobs[f"{array}_1"], jobs[plain]
    assert task["raw_id"] == array
    others = [{"submit_s": 1}, {"start_s": 1}, {"user": "bob"}, {"cluster": "other"}, {"id": array}, {"id": "99999"}]
    assert cancel(lab, *(task | other for other in others), task) == [False] * len(others) + [True]
    assert running(lab) == {f"{array}_0", plain}

    assert "still runs" in cancel(lab, first_attempt, prefix=["env", "SCANCEL_NAME=another"])

    wait_for(lambda: time.time() > first_attempt["start_s"] + 1)
    lab.run(["scontrol", "requeue", plain])
    wait_for(lambda: "PENDING" in lab.run(["squeue", "-h", "-j", plain, "-o", "%T"]).stdout, "the requeue")
    assert cancel(lab, first_attempt) == [False]
    lab.run(["scontrol", "update", f"job={plain}", "StartTime=now"])
    wait_for(lambda: plain in running(lab), "the second attempt", 180)
    assert cancel(lab, first_attempt) == [False]
    assert running(lab) == {f"{array}_0", plain}


def test_the_watcher_warns_and_then_cancels_the_idle_job_alone(lab, tmp_path):
    sendmail = tmp_path / "sendmail"
    sendmail.write_text(f"#!/bin/sh\ncat >> {tmp_path}/sent\n")
    sendmail.chmod(0o755)
    settings = f"""
        manager = {{look_back_days = 0, poll_s = 1}}
        mail = {{sendmail = "{sendmail}", domain = "example.org"}}
        alerts = {{every_s = 0.5, gpu_idle_minutes = 0.03, grace_minutes = 0.03, cancel = ["gpu-idle"]}}
        feedback = {{mode = "apply"}}
    """
    idle, busy = (lab.submit("sleep 600", "--gres=gpu:1", "--mem=100", "-w", "n1") for _ in range(2))
    wait_for(lambda: running(lab) == {idle, busy}, "both jobs")
    with Watcher(tmp_path, settings, prefix=lab.command([])) as watcher, Database(watcher.db) as database:

        def sample_until_done():
            now_ms = int(time.time() * 1000)
            sample = Sample(
                time_ms=now_ms,
                uptime_ms=int(time.monotonic() * 1000),
                gpus=(GpuReading(uuid=idle, utilization_percent=0), GpuReading(uuid=busy, utilization_percent=90)),
                jobs=tuple(
                    JobReading(id=one, cpus=1, usage=Usage(cpu_ms=0), holds=(GpuHold(uuid=one),))
                    for one in (idle, busy)
                ),
            )
            block = pack_samples(NodeInfo("n1", cores=2), "boot", [sample])
            database.write(partial(samples.add_batches, rows=[samples.batch_row(block, encode_block(block), now_ms)]))
            time.sleep(0.5)  # the sampling interval
            with database.read() as connection:
                return journal.read_entries(connection, states=("done", "failed"))

        [entry] = wait_for(sample_until_done, lambda: f"the cancelling:\n{watcher.log}", 180)
        assert (entry.state, entry.target.partition("@")[0]) == ("done", f"lab/{idle}")
        wait_for(lambda: f"Your job {idle} was cancelled" in (tmp_path / "sent").read_text(), "the notice")
    lab.wait(idle, state="CANCELLED")
    assert running(lab) == {busy}
    # The command that the mail gives for looking at a job.
    assert lab.run(["srun", f"--jobid={busy}", "--overlap", "-N1", "-n1", "-w", "n1", "true"], "alice").returncode == 0


def test_an_operators_rights_are_enough_to_cancel(lab):
    job = lab.submit("sleep 600", "--mem=100")
    wait_for(lambda: job in running(lab), "the job")
    scancel = ["scancel", "--state=RUNNING", "--user=alice", job]
    lab.run(scancel, "bob", check=False)
    assert job in running(lab)
    lab.run(["sacctmgr", "-i", "modify", "user", "bob", "set", "adminlevel=operator"])
    wait_for(lambda: lab.run(scancel, "bob", check=False) and job not in running(lab), "the cancelling", 30)
