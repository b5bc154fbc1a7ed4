"""Real job scripts run on a real Slurm, pass through `fix --write`, and run again.

Each is fixed twice over, from accounting alone and with collectors' samples. Its second line gives its true need.
"""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from operator import not_
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import pytest

from joulebook.core.units import MIB
from joulebook.managers.slurm.columns import WANTED
from joulebook.managers.slurm.values import resources
from tests.support import needs
from tests.support.slurm import collecting, slurm_lab, wait_for_next_sample
from tests.support.waiting import wait_for

HERE = Path(__file__).parent
NEEDS = {
    path.stem: {name: int(amount) for name, amount in re.findall(r"(\w+)=(\d+)", path.read_text().split("\n")[1])}
    for path in sorted(HERE.glob("scripts/*.sh"))
}
MODES = ("accounting", "samples")
AGREEING_RUNS = 3
# These plainly ask for too much.
TOO_MANY_CPUS = sorted(NEEDS.keys() - {"chain", "mpirun-uneven-nodes", "out-of-memory", "right-sized"})
TOO_MUCH_MEMORY = sorted(NEEDS.keys() - {"mem-per-cpu", "out-of-memory", "right-sized"})
# PMIx needs a folder for each node, which here share one /tmp.
SLURM_CONF = "MpiDefault=pmix\nTmpFS=/run/lab/%n\nPrologFlags=Contain"
JOB_ENVIRONMENT = (
    *("OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "OMP_WAIT_POLICY=passive"),
    *("OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=lo", "OMPI_MCA_oob_tcp_if_include=lo"),
    *("OMPI_MCA_mpi_yield_when_idle=1", "OMPI_MCA_hwloc_base_binding_policy=none"),
    "OMPI_MCA_orte_tmpdir_base=/run/lab",
)
# The nodes are larger than the machine, so the lab's licence keeps the jobs that run at once to ten.
ONE_OF_TEN = "--licenses=watts:100"
# The chain runs throughout, and must leave a node for those that ask for a whole one.
PLACES = {"chain": "-w n1", "exclusive": "-w n2", "exclusive-mpi": "-w n2"}
SACCT = ["sacct", "-DP", "--noconvert", "-S", "now-1hour", "-o", ",".join(one for one in WANTED if one != "SLUID")]
# One process runs them all, since starting Python a hundred times would take longer than the jobs.
COMMANDS_IN_TURN = """
import contextlib, io, json, os, sys
from joulebook.cli.main import main

for folder, words in json.load(sys.stdin):
    os.chdir(folder)
    out, err = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([*words, "--config", "/run/lab/settings.toml"])
    print(json.dumps([status, out.buffer.getvalue().decode(), err.getvalue()]))
"""

pytestmark = pytest.mark.timeout(900)


class Run(NamedTuple):
    """One submission, with all its tasks or links."""

    states: list[str]  # of its jobs and their steps
    cpus: int
    memory_mib: float
    results: list[str]
    log: str


class Done(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


class Trial(NamedTuple):
    before: Run
    fixed: Done
    again: Done  # a second `fix --write`
    after: Run


class Gauntlet:
    def __init__(self, lab):
        self.lab = lab
        programs = lab.dir / "programs"
        programs.mkdir()
        for compiler, name, *flags in (("gcc", "work"), ("mpicc", "mpi-work", "-DMPI")):
            build = [needs.program(compiler), "-O1", "-fopenmp", *flags, "-o", programs / name, HERE / "work.c"]
            subprocess.run(build, check=True)
        (programs / "solver").write_text('#!/bin/sh\nexec mpirun ./mpi-work "$@"\n')
        (programs / "solver").chmod(0o755)
        for folder in ("before", *MODES):
            shutil.copytree(programs, lab.dir / folder)
            shutil.copytree(HERE / "scripts", lab.dir / folder, dirs_exist_ok=True)
        (lab.dir / "settings.toml").write_text("[rules]\nmin_elapsed_s = 0\n")

    def command(self, folder, *words, **options):
        return self.lab.run(["env", "-C", folder, *JOB_ENVIRONMENT, *words], timeout=300, **options)

    def submit(self, folder, names):
        lines = [f"sbatch {PLACES.get(name, ONE_OF_TEN)} {name}.sh" for name in names]
        self.command(folder, "sh", "-ec", "\n".join(lines))

    def wait(self, names):
        """Until the jobs have ended, and accounting, which lags, has heard so of each job and step."""
        queue = ["squeue", "-hr", "--name=" + ",".join(f"{name}.sh" for name in names)]
        wait_for(lambda: self.lab.run([*queue, "-o", "%j %T %r"]).stdout, "an empty queue", 400, until=not_)
        ids = self.lab.run([*queue, "--states=all", "-o", "%i"]).stdout.split()

        def unfinished():
            rows = self.lab.run(["sacct", "-nP", "-j", ",".join(ids), "-o", "JobID,State"]).stdout.splitlines()
            states = dict.fromkeys(ids, "MISSING") | dict(row.split("|") for row in rows)
            return {job: state for job, state in states.items() if state.endswith("ING")}

        wait_for(unfinished, "accounting", 120, until=not_)

    def fix(self, names):
        """By mode and name: the first `fix --write` and the second."""
        label = "chain" if names == ["chain"] else "others"
        wait_for_next_sample(self.lab.dir / "n1.jbr", self.lab.dir / "n2.jbr")
        (self.lab.dir / f"{label}.txt").write_text(self.lab.run(SACCT).stdout)
        sources = {"accounting": [], "samples": ["--db", f"/run/lab/{label}.db"]}
        keys = [(mode, name) for mode in MODES for name in names]
        commands = [("/run/lab", ["import", f"{label}.txt", "n1.jbr", "n2.jbr", *sources["samples"]])]
        commands += [("/run/lab", ["report", "--format=json", *sources["samples"]])]
        commands += [(f"/run/lab/{mode}", ["fix", f"{name}.sh", "--write", *sources[mode]]) for mode, name in keys] * 2
        printed = self.command(".", sys.executable, "-c", COMMANDS_IN_TURN, input=json.dumps(commands)).stdout
        imported, reported, *done = (Done(*json.loads(line)) for line in printed.splitlines())
        assert imported.returncode == 0, imported.stderr
        sampled = {job["name"] for job in json.loads(reported.stdout)["jobs"] if job.get("sampled_share")}
        assert sampled >= {f"{name}.sh" for name in names}
        return dict(zip(keys, zip(done, done[len(keys) :])))

    def through(self, names, runs):
        self.submit("before", [name for name in names for _ in range(runs)])
        self.wait(names)
        fixed = self.fix(names)
        for mode in MODES:
            self.submit(mode, names)
        self.wait(names)
        return {
            (mode, name): Trial(self.last_run("before", name), *done, self.last_run(mode, name))
            for (mode, name), done in fixed.items()
        }

    def last_run(self, folder, name):
        fields = "JobID,WorkDir,State,AllocTRES"
        rows = [
            row.split("|")
            for row in self.lab.run(
                ["sacct", "-nP", "-S", "now-1hour", "--noconvert", f"--name={name}.sh", "-o", fields]
            ).stdout.splitlines()
        ]
        ids = [job for job, where, _, held in rows if where == f"/run/lab/{folder}" and held]
        last = max(int(job.partition("_")[0]) for job in ids)
        ids = [job for job in ids if name == "chain" or job.partition("_")[0] == str(last)]
        held = next(resources(held) for job, _, _, held in rows if job == ids[-1])
        states = [state for job, _, state, _ in rows if job.partition(".")[0] in ids and not job.endswith(".extern")]
        log = "".join((self.lab.dir / folder / f"slurm-{job}.out").read_text() for job in sorted(ids))
        return Run(states, held.cpus, held.memory_bytes / MIB, re.findall("^result: .*", log, re.M), log)


@pytest.fixture(scope="module")
def trials():
    needs.program("mpirun")
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "SLURM_LAB_NODE", "CoresPerSocket=192 RealMemory=512000"
        )
        lab = stack.enter_context(slurm_lab(SLURM_CONF))
        gauntlet = Gauntlet(lab)
        for node in ("n1", "n2"):
            # Each node would take the whole machine's load for its own, and so for ranks that have escaped a job.
            lab.run(["sh", "-ec", f"cat /proc/stat >{node}/stat; mount --bind {node}/stat /proc/stat"], node=node)
            stack.enter_context(collecting(lab, node, f"{node}.jbr", "--interval", "0.5", "--batch", "1"))
        # A time limit is at least a minute, so the chain runs beside the rest. Whole nodes come before any is in use.
        with ThreadPoolExecutor(1) as pool:
            chain = pool.submit(gauntlet.through, ["chain"], 1)
            others = sorted(NEEDS.keys() - {"chain"}, key=lambda name: (not name.startswith("exclusive"), name))
            found = gauntlet.through(others, AGREEING_RUNS) | chain.result()
    for mode in MODES:
        for resource, names in (("cpus", TOO_MANY_CPUS), ("mib", TOO_MUCH_MEMORY)):
            shares = [freed_share(found[mode, name], name, resource) for name in names]
            print(f"{mode}, {resource}: {len(names)} scripts, mean {mean(shares):.1%}, least {min(shares):.1%}")
    return found


def freed_share(trial, name, resource):
    """Of what the script held and did not need."""
    before, after = (run.cpus if resource == "cpus" else run.memory_mib for run in (trial.before, trial.after))
    return min((before - after) / (before - NEEDS[name][resource]), 1)


def told(trial):
    return f"{trial.fixed.stdout}{trial.fixed.stderr}{trial.after.log}"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", sorted(NEEDS.keys() - {"chain", "out-of-memory"}))
def test_a_fixed_script_completes_with_its_ranks_and_its_results(trials, mode, name):
    trial = trials[mode, name]
    assert set(trial.before.states) == {"COMPLETED"} and trial.before.results, trial.before.log
    assert set(trial.after.states) == {"COMPLETED"}, told(trial)
    assert trial.after.results == trial.before.results, told(trial)
    assert trial.after.cpus >= NEEDS[name].get("least_cpus", 1), told(trial)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NEEDS)
def test_slurm_takes_the_change_and_a_second_fix_makes_none(trials, mode, name):
    trial = trials[mode, name]
    assert (trial.fixed.returncode, trial.again.returncode, trial.again.stdout) == (0, 0, ""), told(trial)
    assert bool(trial.fixed.stdout) == ("sbatch --test-only takes" in trial.fixed.stderr) == (name != "right-sized")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("name", "resource"), [*((name, "cpus") for name in TOO_MANY_CPUS), *((name, "mib") for name in TOO_MUCH_MEMORY)]
)
def test_nine_tenths_of_what_was_unused_are_freed(trials, mode, name, resource):
    assert freed_share(trials[mode, name], name, resource) >= 0.9, told(trials[mode, name])


@pytest.mark.parametrize("mode", MODES)
def test_a_chain_of_checkpoints_keeps_its_limit_and_comes_to_its_end(trials, mode):
    trial = trials[mode, "chain"]
    for run in (trial.before, trial.after):
        assert (run.states[0], run.states[-1]) == ("TIMEOUT", "COMPLETED"), told(trial)
    assert trial.after.results == trial.before.results != []


@pytest.mark.parametrize("mode", MODES)
def test_a_script_that_was_killed_for_memory_then_completes(trials, mode):
    trial = trials[mode, "out-of-memory"]
    assert (set(trial.before.states), set(trial.after.states)) == ({"OUT_OF_MEMORY"}, {"COMPLETED"}), told(trial)
