"""What `estimate` reads from a script is what the real sbatch asks for."""

import pytest

from joulebook.managers.slurm.script import job_request, script_options
from joulebook.managers.slurm.values import duration_s
from tests.support.slurm import slurm_lab


@pytest.fixture(scope="module")
def lab():
    with slurm_lab() as lab:
        yield lab


@pytest.mark.parametrize(
    "lines",
    [
        "#SBATCH -t 1:01 -n2 # -n 3\n##SBATCH -n 4",
        "#SBATCH --time 1-2 -N2 -c2\n  #SBATCH -c1",
        "#SBATCH -t 0-1:30 --array=0-15:4%2\ntrue\n#SBATCH -n 2",
        "#SBATCH -t 5 -t 7 -a 0,6,5-7 --comment='x -n 3'",
        "#SBATCH -t 5 -N 2 --ntasks-per-node=2",
        "#SBATCH -t 5 --tasks-per-node=2 -N1 --job-n=x",
    ],
)
def test_a_script_reads_as_it_does_to_sbatch(lab, lines):
    script = f"#!/bin/sh\n{lines}\ntrue\n"
    job_id = lab.run(["sbatch", "--parsable", "--hold"], user="alice", input=script).stdout.strip()
    tasks = lab.run(["squeue", "-hr", "-j", job_id, "-o", "%C %l"]).stdout.splitlines()
    cpus, limit = tasks[0].split()
    request = job_request(script_options(enumerate(script.split("\n"), 1), "job.sh").given)
    assert (request.array_tasks, request.cpus, request.time_limit_s) == (len(tasks), int(cpus), duration_s(limit))
