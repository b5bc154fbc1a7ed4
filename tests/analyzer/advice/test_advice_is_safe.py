"""Jobs with known true needs are shown to the advisor as Slurm records them, and run again under its flags."""

import gc
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, cycle
from random import Random

import pytest

from joulebook.analyzer.analysis import analyse
from joulebook.core.nodes import NodeInfo
from joulebook.core.settings import settings_from
from joulebook.managers.lookup import flag_writer
from tests.support.job_scripts import HOSTS, KINDS, NODE_KINDS, PLAIN, Script, make_script
from tests.support.simulated_slurm import Command, Phase, RefusedError, Request, Run, allocate, sacct_rows
from tests.support.slurm_dumps import read, utc

SEED = 1
DUMPS, SCRIPTS_IN_A_DUMP = 40, 250
FIRST_START_S = utc("2026-03-02T00:00:00")

_ALWAYS = "JobID User Account Partition JobName State Timelimit NodeList TotalCPU MaxRSS"
_TIMES = "Submit Start End"
# Before Slurm 21.08, ReqMem ended in c or n. Dumps without AllocTRES stand for those.
COLUMN_SETS = [
    f"{_TIMES} Cluster ExitCode ElapsedRaw NNodes NCPUS NTasks ReqCPUS ReqMem ReqTRES AllocTRES TRESUsageInTot "
    "SubmitLine",
    f"{_TIMES} Cluster Elapsed NTasks AllocTRES TRESUsageInTot",
    f"{_TIMES} Elapsed NTasks ReqCPUS AllocTRES",
    f"{_TIMES} Elapsed ReqCPUS AllocTRES TRESUsageInTot SubmitLine",
    f"{_TIMES} Elapsed ReqMem AllocTRES",
    "Elapsed NTasks ReqCPUS AllocTRES TRESUsageInTot",
    f"{_TIMES} ExitCode Elapsed NNodes AllocCPUS NTasks ReqCPUS ReqMem",
    "Elapsed NNodes NCPUS ReqMem",
]
TRAITS = {
    *("array", "late peak", "unpinned", "memory per CPU", "hardware threads", "exclusive"),
    *("tight limit", "loose limit", "cancelled", "failed", "timed out", "out of memory"),
    *("completed with a dead step", "killed without its children's time"),
}


@dataclass
class Case:
    script: Script
    columns: list[str]
    node_is_known: bool
    rows: list[str]
    advice: set[tuple[str, int | None]]  # the flags and the number of CPUs, from any of its runs

    def requests(self):
        """Each way to follow the advice, and what it was."""
        for flags, cpus in sorted(self.advice, key=str):
            request = self.script.request.under(flags)
            yield flags, request
            is_in_words = cpus and not any(name in flags for name in ("--ntasks", "--cpus-per-task"))
            if is_in_words and (changed := self.script.with_cpus(request, cpus)):
                yield f"{flags} and {cpus} CPUs", changed

    def faults(self):
        try:
            found = {fault: said for said, request in self.requests() for fault in self.script.new_faults(request)}
        except RefusedError as error:
            found = dict.fromkeys(error.args, str(self.advice))
        return {fault: said for fault, said in found.items() if fault != "fit" or self.node_is_known}


def advised_dump(random, columns, nodes_from):
    ids, cases, lines = count(1000), {}, ["|".join(columns)]
    for number in range(SCRIPTS_IN_A_DUMP):
        script, name, array_id = make_script(random, columns), f"work-{number}", next(ids)
        options = f"{script.request.options()} " if random.random() < 0.3 else ""
        cells = {"User": f"user{number % 40}", "JobName": name, "SubmitLine": f"sbatch {options}{name}.sh"}
        loses_children, start_s, rows = random.random() < 0.6, FIRST_START_S + 600 * number, []
        if loses_children and any(run.state in ("CANCELLED", "TIMEOUT") for run in script.runs):
            script.traits.add("killed without its children's time")
        how = {"old_memory": "AllocTRES" not in columns, "loses_children": loses_children}
        for index, run in enumerate(script.runs):
            job_id = f"{array_id}_{index}" if "array" in script.traits else next(ids)
            rows += sacct_rows(run, columns, job_id, start_s, random.randint(1, HOSTS - 6), **how, **cells)
            start_s += 0 if "array" in script.traits else round(run.now_s) + random.randint(7200, 86400)
        cases[name] = Case(script, columns, nodes_from is not None, rows, set())
        lines += rows

    hardware = [_hardware(kind) for kind in NODE_KINDS if nodes_from == "settings"]
    settings = settings_from({"manager": {"kind": "none"}, "site": {"timezone": "UTC"}, "hardware": hardware})
    nodes = [_node(kind, host) for kind in NODE_KINDS for host in range(1, HOSTS + 1) if nodes_from == "manager"]
    listing = read("\n".join(lines) + "\n", keep_steps=False)
    report = analyse(listing, settings, nodes=nodes, flags=flag_writer(settings))
    assert report.skipped == []
    assert len(report.jobs) == sum(len(case.script.runs) for case in cases.values())
    for entry in report.jobs:
        if entry.suggestion and (entry.suggestion.flags or entry.suggestion.cpus):
            cases[entry.job.name].advice.add((entry.suggestion.flags or "", entry.suggestion.cpus))
    return cases.values()


def _hardware(kind):
    size = {"cores": kind.cores, "threads_per_core": kind.threads_per_core, "memory_gb": kind.memory_mb / 1024}
    return {"nodes": kind.hosts(1, HOSTS), "gpus": kind.gpus, **size}


def _node(kind, host):
    size = {"cores": kind.cores, "threads_per_core": kind.threads_per_core, "memory_bytes": kind.memory_mb * 2**20}
    return NodeInfo(kind.hosts(host, 1), gpus=kind.gpus, gpu_type=kind.gpu_type, partitions=(kind.partition,), **size)


@cache
def all_cases():
    random, cases = Random(SEED), []
    gc.disable()  # As in `report`: there are no cycles to find, and looking for them takes a third of the time.
    try:
        for _, columns, nodes_from in zip(range(DUMPS), cycle(COLUMN_SETS), cycle(["manager", "settings", None])):
            cases += advised_dump(random, f"{_ALWAYS} {columns}".split(), nodes_from)
    finally:
        gc.enable()
    return cases


def told(case, fault, said):
    script = case.script
    return "\n".join(
        [
            f"\n{fault}: {script.kind} ({', '.join(sorted(script.traits))}), node known: {case.node_is_known}",
            f"asked {script.request.options()}",
            f"told  {said}",
            f"needs {script.needs.now_s:.0f} s and {max(script.needs.peak_mb):.0f} MiB on its fullest node",
            *map(str, script.commands),
            "|".join(case.columns),
            *case.rows[:12],
        ]
    )


@pytest.mark.slow
def test_every_job_keeps_its_memory_ranks_and_gpus_fits_its_node_and_ends_in_time():
    broken = [(case, faults) for case in all_cases() if (faults := case.faults())]
    by_fault = Counter(fault for _, faults in broken for fault in faults)
    by_kind = Counter((fault, case.script.kind) for case, faults in broken for fault in faults)
    examples = {(fault, case.script.kind): (case, fault, faults[fault]) for case, faults in broken for fault in faults}
    if broken:
        lines = [f"The advice breaks {len(broken)} of {len(all_cases())} jobs: {dict(by_fault.most_common())}"]
        lines += [f"{jobs:5} {fault}: {kind}" for (fault, kind), jobs in by_kind.most_common()]
        lines += [told(*examples[key]) for key, _ in by_kind.most_common(8)]
        pytest.fail("\n".join(lines), pytrace=False)


def _memory_mb(case, request):
    return sum(allocate(request, case.script.node, "even").memory_mb)


def _has_idle_cpus(case):
    script = case.script
    is_simple = script.kind in ("serial", "threaded") and script.request.cpus >= 8
    return is_simple and 4 * script.commands[0].phases[0].threads <= script.request.cpus


def _has_idle_cpus_in_a_counted_task(case):
    return _has_idle_cpus(case) and case.script.commands[0].launcher == "srun" and "NTasks" in case.columns


def _has_idle_memory(case):
    held_mb = _memory_mb(case, case.script.request)
    is_counted = "NTasks" in case.columns or "TRESUsageInTot" in case.columns
    return is_counted and held_mb >= max(4 * sum(case.script.needs.peak_mb), 16 * 1024)


def _has_idle_time(case):
    script = case.script
    phase = script.commands[0].phases[0]
    # With CPUs to cut, a job may well need its time.
    is_busy = script.commands[0].ranks * phase.threads * phase.busy >= 0.85 * script.request.cpus
    return is_busy and script.request.limit_s >= 6 * script.needs.now_s


def _has_idle_gpus(case):
    return case.script.kind == "gpus unused" and "TRESUsageInTot" in case.columns


# Which jobs plainly ask for too much, how much a request holds, and whether a number in words will do.
OVERSIZED = {
    "CPUs": (_has_idle_cpus, lambda case, request: request.cpus, True),
    "CPUs, by flags": (_has_idle_cpus_in_a_counted_task, lambda case, request: request.cpus, False),
    "memory": (_has_idle_memory, _memory_mb, False),
    "time": (_has_idle_time, lambda case, request: request.limit_s, False),
    "GPUs": (_has_idle_gpus, lambda case, request: request.gpus, False),
}
LEAST_SHARE_CUT = 0.6
MOST_LEFT_BY_A_CUT = 0.67


@pytest.mark.slow
def test_most_jobs_that_plainly_ask_for_too_much_get_a_real_cut():
    plain = [
        case
        for case in all_cases()
        if case.script.kind in ("serial", "threaded", "MPI", "hybrid", "gpus unused")
        and "completed" in case.script.traits
        and not case.script.traits & {"array", "unpinned", "exclusive"}
        and len(case.script.runs) >= 3
        and case.script.needs.now_s >= 3600
    ]
    shares = {}
    for resource, (is_oversized, held, words_do) in OVERSIZED.items():
        oversized, cut = list(filter(is_oversized, plain)), 0
        assert len(oversized) >= 15, resource
        for case in oversized:
            if not case.faults():
                followed = [request for said, request in case.requests() if words_do or not said.endswith("CPUs")]
                most = MOST_LEFT_BY_A_CUT * held(case, case.script.request)
                cut += any(held(case, one) <= most and not case.script.new_faults(one) for one in followed)
        shares[resource] = cut / len(oversized)
        print(f"{resource}: a safe cut by a third or more for {cut} of {len(oversized)} jobs, {shares[resource]:.0%}")
    assert min(shares.values()) >= LEAST_SHARE_CUT, shares


@pytest.mark.slow
def test_the_jobs_are_of_every_kind_and_run_again_cleanly_as_they_are():
    scripts = [case.script for case in all_cases()]
    assert len(scripts) == 10_000
    made = Counter(name for script in scripts for name in (script.kind, *script.traits))
    assert {name: made[name] for name in (*KINDS, *TRAITS) if made[name] < 100} == {}
    for script in scripts:
        # Only these faults are excused, so no other can hide behind the script's own.
        own = {fault for trait, fault in (("timed out", "time"), ("out of memory", "memory")) if trait in script.traits}
        faults = script.faults(script.request, "even")
        assert faults == own or ("unpinned" in script.traits and faults ^ own == {"memory"}), script
        assert script.request.under(script.request.options().removesuffix(" --exclusive")) == script.request
        assert not script.new_faults(script.with_cpus(script.request, script.request.cpus)), script
        if "completed" in script.traits:
            assert [(run.state, run.faults) for run in script.runs] == [("COMPLETED", set())] * len(script.runs), script


_HOURS_2 = Request(nodes=1, memory_mb=65536, limit_s=7200)
_BURST = replace(_HOURS_2, task_cpus=32), Command("shell", (Phase(3000, 1, 1000), Phase(600, 32, 30_000)))
_RANKS = replace(_HOURS_2, nodes=2, tasks=32), Command("srun", (Phase(3600, 1, 1000),), ranks=32)
_MPIRUN = replace(_HOURS_2, tasks=16), Command("mpirun", (Phase(3600, 1, 1000),), ranks=8)
_FARM = (
    Request(1, 4, cpu_memory_mb=4096, limit_s=7200),
    Command("farm", (Phase(3600, 1, 500), Phase(3600, 1, 3000)) * 2),
)


@pytest.mark.parametrize(
    ("job", "flags", "faults"),
    [
        (_BURST, "--cpus-per-task=8 --mem=30G", set()),
        (_BURST, "--cpus-per-task=4", {"time"}),
        (_BURST, "--cpus-per-task=4 --time=0-02:30", set()),
        (_BURST, "--mem-per-cpu=900M", {"memory"}),
        (_BURST, "--mem=480G", {"fit"}),
        (_RANKS, "--mem=20G", {"memory"}),
        (_RANKS, "--mem=20G --ntasks-per-node=16", set()),
        (_RANKS, "--ntasks-per-node=8", {"refused"}),
        (_RANKS, "--ntasks=16", {"ranks"}),
        (_MPIRUN, "--ntasks=8", set()),
        (_MPIRUN, "--ntasks=1 --cpus-per-task=16", {"ranks"}),
        (_FARM, "--mem-per-cpu=2G", {"step memory"}),
        (_FARM, "--mem=16G", {"time"}),
        (_FARM, "--ntasks=2", set()),
    ],
)
def test_the_simulator_tells_flags_that_break_a_job_from_those_that_do_not(job, flags, faults):
    request, command = job
    needs = Run(allocate(request, PLAIN, "even")).through([command])
    script = Script("example", PLAIN, request, (command,), set(), [], [(1, 1)], needs)
    assert script.new_faults(request.under(flags)) == faults
