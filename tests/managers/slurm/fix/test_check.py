"""What the real Slurm refuses, or takes and never starts."""

import sys

import pytest

from tests.support.fixes import runs, script_text
from tests.support.slurm import slurm_lab
from tests.support.slurm_dumps import dump

# The listing is of other nodes, so the advisor cannot know what fits here.
OUT_OF_MEMORY = runs(1, "1500M", peak="1400M", State="OUT_OF_MEMORY", NodeList="far1")
TIMED_OUT = runs(1, "1G", peak="900M", count=1, State="TIMEOUT", Timelimit="01:00:00", NodeList="far1")
SERIAL = runs(2, "1G", peak="900M", busy=0.5, NodeList="far1")


@pytest.fixture(scope="module")
def lab():
    with slurm_lab("PartitionName=short Nodes=ALL MaxTime=70") as lab:
        lab.run(["sacctmgr", "-i", "add", "qos", "brief", "maxwall=70"])
        lab.run(["sacctmgr", "-i", "add", "qos", "wide", "mintresperjob=cpu=2"])
        lab.run(["sacctmgr", "-i", "modify", "user", "root", "set", "qos+=brief,wide"])
        yield lab


@pytest.mark.parametrize(
    ("header", "rows", "status", "said"),
    [
        ("-t 60", TIMED_OUT, 0, "sbatch --test-only takes the result"),
        ("-t 60 -p short,main", TIMED_OUT, 0, "sbatch --test-only takes the result"),
        ("-t 60 -p short", TIMED_OUT, 1, "the partition short allows 01:10:00 at most"),
        ("-t 60 -q brief", TIMED_OUT, 1, "its QOS or account allows 01:10:00 at most"),
        ("-c 2 -q wide", SERIAL, 1, "allows cpu=2 at least"),
        ("--mem=1500M", OUT_OF_MEMORY, 1, "Requested node configuration is not available"),
        ("-t 60 -p elsewhere", TIMED_OUT, 0, "could not be checked, since the script as it is fares no better"),
    ],
)
def test_a_script_is_written_only_if_slurm_likes_it_no_less(lab, header, rows, status, said):
    (lab.dir / "job.sh").write_text(script_text(header))
    (lab.dir / "jobs.txt").write_text(dump(*rows))
    done = lab.run([sys.executable, "-m", "joulebook", "fix", "job.sh", "jobs.txt", "--write"], check=False)
    assert done.returncode == status and said in done.stderr, done.stderr
    assert ((lab.dir / "job.sh").read_text() != script_text(header)) == bool(done.stdout) == (status == 0)
    assert lab.run(["squeue", "-h"]).stdout == ""
