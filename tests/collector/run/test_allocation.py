import os

import pytest

from joulebook.collector.machine import host_name
from joulebook.collector.run.allocation import find_allocation
from joulebook.collector.run.tree import unseen_launcher
from tests.support.contract import stand_in

SLURM = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "64", "SLURM_STEP_NUM_TASKS": "4"}
FLUX_TASK = {"FLUX_JOB_ID": "ƒ2FR3vMu", "FLUX_ENCLOSING_ID": "ƒ4t6HxbZ", "FLUX_JOB_SIZE": "1", "FLUX_JOB_NNODES": "1"}


@pytest.fixture(autouse=True)
def six_of_eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)


def facts(environment):
    found = find_allocation(environment, None, 1)
    return found.manager, found.id, found.cpus, found.job_nodes, found.ranks


def test_a_flux_task_holds_its_own_cores_and_not_the_slurm_jobs():
    assert facts(SLURM | FLUX_TASK) == ("flux", "47529852928", 6, 1, 1)
    assert facts(FLUX_TASK | {"FLUX_JOB_SIZE": "6"}) == ("flux", "47529852928", 1, 1, 6)
    assert facts({"FLUX_JOB_ID": "0"})[0] == "none"
    assert unseen_launcher(["flux", "run", "app"], (), find_allocation(FLUX_TASK, None, 1)) == "flux"


def test_a_flux_batch_script_is_the_enclosing_job(tmp_path, monkeypatch):
    stand_in(tmp_path, "flux", "print(3)")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert facts({"FLUX_ENCLOSING_ID": "ƒ4t6HxbZ"}) == ("flux", "147740164096", 6, 3, 1)


def test_an_oar_job_holds_its_cpuset_or_else_its_lines_in_the_node_file(tmp_path, monkeypatch):
    (tmp_path / "nodes").write_text(f"other\n{host_name()}.site\n{host_name()}.site\n")
    oar = {"OAR_JOB_ID": "5", "OAR_NODEFILE": str(tmp_path / "nodes"), "OAR_JOB_WALLTIME_SECONDS": "300"}
    assert facts(oar) == ("oar", "5", 6, 2, 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    assert facts(oar) == ("oar", "5", 2, 2, 1)
    assert find_allocation(oar, None, 1).time_limit_s == 300
    assert facts(oar | {"OAR_NODEFILE": str(tmp_path / "gone")}) == ("oar", "5", 6, 1, 1)
