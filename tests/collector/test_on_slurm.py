import json
import sys
from pathlib import Path

import pytest

from joulebook.io.recording import read_recording
from tests.support.needs import PROJECT
from tests.support.slurm import collecting, slurm_lab, wait_for_next_sample
from tests.support.waiting import wait_for

BURN = "timeout 3 sh -c 'while :; do :; done'"
TOOLS = Path(sys.executable).parent


@pytest.fixture(scope="module")
def lab():
    with slurm_lab("PrologFlags=Contain") as lab:
        yield lab


def latest(path):
    """The last known value of each column, with the labels and programs, by kind and name."""
    found = {}
    with path.open("rb") as stream:
        for series in (series for block in read_recording(stream, path.name) for series in block.series):
            entry = found.setdefault((series.kind, *series.name), {"programs": set()})
            entry["programs"].update(series.programs)
            entry.update(series.labels)
            for name, column in series.columns.items():
                entry.update((name, value) for value in column if value is not None)
    return found


def test_busy_sleeping_and_multi_step_jobs_match_their_cgroups(lab):
    (lab.dir / "no-cgroups").mkdir()

    def cgroup_ms(node, job, step=""):
        script = f"cat /sys/fs/cgroup/cpuacct/slurm*/uid_*/job_{job}/{step}/cpuacct.usage"
        return int(lab.run(["sh", "-c", script], node=node).stdout) / 1e6

    def rests(job):
        return lab.run(["test", "-e", f"/run/rests-{job}"], check=False).returncode == 0

    lab.run(["chmod", "1777", "/run"])
    rest = "touch /run/rests-$SLURM_JOB_ID; sleep 300"
    with (
        collecting(lab, "n1", "n1.jbr"),
        collecting(lab, "n2", "n2.jbr"),
        collecting(lab, "n1", "walk.jbr", "--sys-root", "/run/lab/no-cgroups"),
    ):
        busy = lab.submit(f"{BURN}; {rest}", "-w", "n1", "--mem=300M", "--gres=gpu:1")
        sleeper = lab.submit(rest, "-w", "n1", "--mem=200M", user="bob")
        steps = lab.submit(f'srun {BURN}; srun sh -c "{BURN}; {rest}"', "-w", "n2", "-c", "2", "--mem=300M")
        wait_for(lambda: all(map(rests, (busy, sleeper, steps))), "the jobs to rest", 120)
        lab.run(["scontrol", "suspend", sleeper])
        lab.wait_frozen(sleeper, "n1")
        wait_for_next_sample(*(lab.dir / name for name in ("n1.jbr", "n2.jbr", "walk.jbr")))
        truth = {job: cgroup_ms(node, job) for node, job in (("n1", busy), ("n1", sleeper), ("n2", steps))}
        step_ms = cgroup_ms("n2", steps, "step_1")
    lab.run(["scancel", busy, sleeper, steps])
    n1, n2, walk = (latest(lab.dir / name) for name in ("n1.jbr", "n2.jbr", "walk.jbr"))

    for found, jobs in ((n1, {busy, sleeper}), (n2, {steps}), (walk, {busy, sleeper})):
        assert {key[1] for key in found if key[0] == "job"} == jobs
    for job, cpu_ms in truth.items():
        assert (n1 | n2)["job", job]["cpu_ms"] == pytest.approx(cpu_ms, rel=0.02, abs=1)
    assert n2["step", steps, "1"]["cpu_ms"] == pytest.approx(step_ms, rel=0.02)
    assert {key[2] for key in n2 if key[0] == "step"} == {"batch", "extern", "0", "1"}
    assert truth[sleeper] < 100 < truth[busy]
    facts = ("user", "cpus", "memory_limit_bytes", "gpus", "frozen")
    assert [n1["job", busy][fact] for fact in facts] == ["alice", 1, 300 * 2**20, 1, 0]
    assert [n1["job", sleeper][fact] for fact in facts] == ["bob", 1, 200 * 2**20, 0, 1]
    assert "timeout" in n1["job", busy]["programs"]
    # The walk also counts the step daemons, which the cgroup leaves out.
    assert walk["job", busy]["cpu_ms"] == pytest.approx(truth[busy], abs=300)
    assert (walk["job", busy]["user"], walk["job", busy]["gpus"]) == ("alice", 1)


def test_the_batch_script_records_every_node_and_exits_as_its_command_did(lab, joulebook):
    environment = f"--export=ALL,PATH={TOOLS}:/usr/bin:/bin,JOULEBOOK_INTERVAL=0.5"
    script = PROJECT / "deploy/record-job.sbatch"
    work = ["srun", "sh", "-c", f"{BURN}; exit 3"]
    job = lab.run(["sbatch", "--parsable", "-N2", "--mem=500M", environment, script, *work]).stdout.strip()
    lab.wait(job)
    said = (lab.dir / f"slurm-{job}.out").read_text()
    assert lab.run(["sacct", "-nPX", "-j", job, "-o", "ExitCode"]).stdout.strip() == "3:0", said
    recordings = sorted((lab.dir / f"joulebook-{job}").glob("*.jbr"))
    assert [path.name for path in recordings] == ["n1.0.jbr", "n2.0.jbr"], said
    assert all(latest(path)["step", job, "1"]["cpu_ms"] > 100 for path in recordings), said
    assert lab.run(["sacct", "-nP", "-j", f"{job}.0", "-o", "State"]).stdout.strip() == "COMPLETED", said
    assert job in (lab.dir / f"joulebook-{job}/report.txt").read_text(), said
    (entry,) = json.loads(joulebook("report", "--format", "json", *recordings).stdout)["jobs"]
    assert (entry["id"], entry["nodes"]) == (job, 2)
    assert entry["energy_j"] > 0
    assert json.loads(joulebook("audit", "--format", "json", *recordings).stdout)["balanced"]
