"""Submits the habits' jobs, places them first come, first served, and lists them as a manager would."""

import math
import random
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from joulebook.core.jobs import Job
from joulebook.core.units import DAY_S, GIB, HOUR_S
from joulebook.core.zones import site_zone
from joulebook.demo.site import CLUSTER, GPU_MODEL, PARTITIONS, SILENT_FOR_S, SILENT_NODE, ZONE


class Habit(Struct, frozen=True):
    """Resources are for one node, and use is a share of what is held."""

    user: str
    account: str
    name: str
    program: str
    a_week: float  # submissions
    hours: float
    cpus: int
    cpu_use: float = 0.94
    partition: str = "cpu"
    nodes: int = 1
    node_use: tuple[float, ...] = ()  # where its nodes are not equally busy
    memory_gb: int | None = None  # by default, what goes with its CPUs
    memory_use: float = 0.7
    system_share: float = 0.02
    gpu_use: tuple[float, ...] = ()  # one for each GPU
    gpu_memory_use: float = 0.7
    gpus_wait_for: float = 0.0  # the share of the run before it touches a GPU
    limit_factor: float = 2.0  # the time limit over the usual run time
    tasks: int = 1  # of an array
    mishap: tuple[str, float] = ("FAILED", 0.02)  # how it ends when it goes wrong, and how often
    days_ago: tuple[float, float] = (1e9, -1e9)  # from when to when the user has this habit


_SERIAL = Habit("tomas", "genomics", "align", "bwa", 22, 4, 32, cpu_use=1 / 32, days_ago=(1e9, 8))

HABITS = (
    # Those who use what they ask for.
    Habit("marta", "chemistry", "md-membrane", "gmx_mpi", 9, 11, 64, nodes=2),
    Habit("okafor", "climate", "ocean-ensemble", "nemo", 5, 14, 64, nodes=2, cpu_use=0.97),
    Habit("ingrid", "climate", "forecast", "wrf.exe", 20, 2.5, 64, cpu_use=0.9),
    Habit("pavel", "physics", "lattice", "su3_rhmc", 22, 6, 32),
    Habit("wei", "vision", "train-detector", "python", 9, 12, 32, 0.5, "gpu", gpu_use=(0.93,) * 4),
    Habit("sofia", "chemistry", "fold", "python", 30, 4, 8, 0.55, "gpu", gpu_use=(0.85,)),
    Habit("amara", "genomics", "assemble", "spades", 8, 9, 32, 0.8, "bigmem", memory_gb=900),
    # A serial run on 32 cores, until its user passes the program a number of threads.
    _SERIAL,
    replace(_SERIAL, hours=0.6, cpu_use=0.88, a_week=30, days_ago=(8, -1e9)),
    # Requests that are too large.
    Habit("liam", "chemistry", "dft-scan", "orca", 20, 5, 32, cpu_use=0.24),
    Habit("noor", "genomics", "call-variants", "gatk", 30, 3, 8, memory_gb=120, memory_use=0.08),
    Habit("elena", "physics", "fit-spectra", "root.exe", 40, 1, 16, limit_factor=48),
    Habit("jonas", "fluids", "wing-mesh", "simpleFoam", 4, 6, 64, nodes=2, node_use=(1, 0)),
    Habit("priya", "fluids", "combustion", "reactingFoam", 5, 7, 64, nodes=2, node_use=(1, 0.3)),
    # GPUs that wait.
    Habit("diego", "vision", "finetune", "python", 9, 7, 16, 0.4, "gpu", gpu_use=(0.88, 0)),
    Habit("hana", "vision", "segment", "python", 16, 5, 8, 0.98, "gpu", gpu_use=(0.35,)),
    Habit("felix", "physics", "tag-jets", "python", 12, 4, 8, 0.3, "gpu", gpu_use=(0.8,), gpus_wait_for=0.5),
    Habit("yusuf", "teaching", "mnist", "python", 16, 2, 8, 0.3, "gpu", gpu_use=(0.07,), gpu_memory_use=0.04),
    Habit("clara", "teaching", "jupyter", "jupyter-lab", 14, 7, 8, cpu_use=0.008, memory_use=0.05, limit_factor=1.5),
    # Runs that are lost, or spent on overhead.
    Habit("oscar", "fluids", "turbine-les", "pimpleFoam", 9, 8, 32, limit_factor=1.3, mishap=("TIMEOUT", 0.45)),
    Habit("mei", "genomics", "cluster-cells", "R", 18, 2, 8, memory_use=0.9, mishap=("OUT_OF_MEMORY", 0.4)),
    Habit("ravi", "teaching", "homework", "a.out", 35, 0.4, 8, mishap=("FAILED", 0.7)),
    Habit("greta", "climate", "regrid", "cdo", 18, 3, 16, cpu_use=0.8, system_share=0.5),
    Habit("pavel", "physics", "sweep", "python", 2, 0.02, 8, tasks=30),
    Habit("anders", "physics", "long-chain", "mcmc", 2, 36, 2),
)


# Nodes are handed out in seats of this many cores. On a GPU node, each seat has one GPU.
_SEAT_CORES = 8
_FIRST_JOB_ID = 410_001
_WEEKEND_PACE, _NIGHT_PACE, _MEAN_PACE = 0.35, 0.15, 0.43


class Run(NamedTuple):
    habit: Habit
    job: Job  # as it is listed once it has ended
    start_s: int
    end_s: int
    seats: dict[str, list[int]]  # by node
    cpu_use: float
    memory_use: float

    def cores_on(self, node: str) -> float:
        """How many it keeps busy there."""
        shares = self.habit.node_use
        return self.habit.cpus * self.cpu_use * (shares[list(self.seats).index(node)] if shares else 1)

    def listed_at(self, now_s: float) -> Job | None:
        job = self.job
        if now_s >= self.end_s:
            return job
        if now_s < (job.submit_s or 0):
            return None
        job = replace(job, end_s=None, exit_code=None, cpu_time_s=None, system_time_s=None, peak_memory_bytes=None)
        if now_s < self.start_s:
            return replace(job, state="PENDING", start_s=None, elapsed_s=0, node_list=None, gpu_utilization=None)
        return replace(job, state="RUNNING", elapsed_s=int(now_s) - self.start_s, gpu_utilization=None)


def plan_runs(since_s: int, now_s: int, until_s: int, seed: int) -> list[Run]:
    chance = random.Random(seed)
    submissions = [
        (at_s, habit) for habit in HABITS for at_s in _submit_times_s(habit, since_s, now_s, until_s, chance)
    ]
    # Whenever the demo runs, some jobs are running and some are waiting.
    submissions += [(now_s - 2400 + 60 * place, HABITS[habit]) for place, habit in enumerate((9, 14, 0, 4, 4, 4))]
    free_s = {name: [since_s] * (one.cores // _SEAT_CORES) for one in PARTITIONS.values() for name in one.nodes}
    runs: list[Run] = []
    for submit_s, habit in sorted(submissions, key=lambda submission: submission[0]):
        array_id = str(_FIRST_JOB_ID + len(runs))
        for task in range(habit.tasks):
            run = _placed(habit, submit_s, str(_FIRST_JOB_ID + len(runs)), free_s, now_s, chance)
            if habit.tasks > 1:
                run = run._replace(job=replace(run.job, id=f"{array_id}_{task}", array_id=array_id))
            runs.append(run)
    return runs


def _submit_times_s(habit: Habit, since_s: int, now_s: int, until_s: int, chance: random.Random) -> Iterator[int]:
    """Mostly in working hours."""
    zone, time_s = site_zone(ZONE), float(since_s)
    while (time_s := time_s + chance.expovariate(habit.a_week / _MEAN_PACE / (7 * DAY_S))) < until_s:
        local = datetime.fromtimestamp(time_s, zone)
        pace = (_WEEKEND_PACE if local.weekday() > 4 else 1) * (1 if 8 <= local.hour < 18 else _NIGHT_PACE)
        if chance.random() < pace and habit.days_ago[0] > (now_s - time_s) / DAY_S >= habit.days_ago[1]:
            yield int(time_s)


def _placed(
    habit: Habit, submit_s: int, job_id: str, free_s: dict[str, list[int]], now_s: int, chance: random.Random
) -> Run:
    partition, wanted = PARTITIONS[habit.partition], math.ceil(habit.cpus / _SEAT_CORES)
    limit_s = math.ceil(habit.hours * habit.limit_factor * 4) * HOUR_S // 4
    state = habit.mishap[0] if chance.random() < habit.mishap[1] else "COMPLETED"
    usual_s = min(habit.hours * HOUR_S * chance.lognormvariate(0, 0.2), 0.95 * limit_s)
    elapsed_s = round({"COMPLETED": usual_s, "TIMEOUT": limit_s}.get(state, usual_s * chance.uniform(0.4, 0.9)))

    ready_s = {name: max(sorted(free_s[name])[wanted - 1], submit_s + 2) for name in partition.nodes}
    if ready_s.get(SILENT_NODE, 0) + elapsed_s > now_s - SILENT_FOR_S:
        ready_s.pop(SILENT_NODE, None)
    names = sorted(sorted(ready_s, key=ready_s.__getitem__)[: habit.nodes])
    start_s = max(ready_s[name] for name in names)
    seats = {}
    for name in names:
        own = free_s[name]
        # The seats that came free last, so that the others stay open to jobs that can start earlier.
        seats[name] = sorted((seat for seat, at_s in enumerate(own) if at_s <= start_s), key=own.__getitem__)[-wanted:]
        for seat in seats[name]:
            own[seat] = start_s + elapsed_s + 1

    memory_bytes = (habit.memory_gb or habit.cpus * partition.memory_gb // partition.cores) * GIB * habit.nodes
    memory_use = 1.0 if state == "OUT_OF_MEMORY" else min(habit.memory_use * chance.uniform(0.9, 1.05), 0.98)
    cpu_use = habit.cpu_use * chance.uniform(0.94, 1)
    cpu_time_s = habit.cpus * cpu_use * (sum(habit.node_use) or habit.nodes) * elapsed_s
    gpus = len(habit.gpu_use)
    job = Job(
        id=job_id,
        raw_id=job_id,
        cluster=CLUSTER,
        user=habit.user,
        account=habit.account,
        partition=habit.partition,
        name=habit.name,
        script=f"{habit.name}.sh",
        state=state,
        exit_code=int(state == "FAILED"),
        submit_s=submit_s,
        start_s=start_s,
        end_s=start_s + elapsed_s,
        elapsed_s=elapsed_s,
        time_limit_s=limit_s,
        node_list=",".join(names),
        nodes=habit.nodes,
        cpus=habit.cpus * habit.nodes,
        tasks=habit.cpus * habit.nodes if habit.nodes > 1 else 1,
        memory_bytes=memory_bytes,
        gpus=gpus,
        gpu_type=GPU_MODEL if gpus else None,
        cpu_time_s=round(cpu_time_s),
        system_time_s=round(cpu_time_s * habit.system_share),
        peak_memory_bytes=round(memory_bytes * memory_use),
        gpu_utilization=sum(habit.gpu_use) / gpus * (1 - habit.gpus_wait_for) if gpus else None,
    )
    return Run(habit, job, start_s, start_s + elapsed_s, seats, cpu_use, memory_use)
