"""How well node readings are shared out, on simulated nodes where each job's true share is known.

.venv/bin/python -m benchmarks.shared_nodes
"""

import random
from collections.abc import Sequence
from statistics import median

from benchmarks.measure import print_table
from joulebook.analyzer.accounting import estimate_energy
from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.fleet import Fleet
from joulebook.core.jobs import Job
from joulebook.core.settings import settings_from

CORES, IDLE_WATTS, MAX_WATTS = 64, 200, 840
NODES, SLOTS, SLOT_S = 50, 1000, 600
USERS = 20


def simulate(node: str, start_chance: float, dice: random.Random) -> list[tuple[Job, float]]:
    """A week of jobs on a node whose watts are linear in use, each with its true joules."""
    free_cores = [CORES] * SLOTS
    watts = [float(IDLE_WATTS)] * SLOTS
    runs = []
    for first in range(SLOTS):
        cpus = dice.choice((1, 4, 8, 16, 32))
        if dice.random() < start_chance and cpus <= free_cores[first]:
            slots = range(first, min(SLOTS, first + dice.randint(1, 72)))
            mean_use = dice.random()
            busy_cores = [cpus * min(1.0, mean_use * dice.uniform(0.5, 1.5)) for _ in slots]
            for slot, busy in zip(slots, busy_cores):
                free_cores[slot] -= cpus
                watts[slot] += (MAX_WATTS - IDLE_WATTS) * busy / CORES
            runs.append((slots, cpus, sum(busy_cores) * SLOT_S))
    return [
        (
            Job(
                id=f"{node}-{slots.start}",
                user=f"u{dice.randrange(USERS)}",
                node_list=node,
                nodes=1,
                cpus=cpus,
                start_s=slots.start * SLOT_S,
                end_s=slots.stop * SLOT_S,
                elapsed_s=len(slots) * SLOT_S,
                cpu_time_s=cpu_time_s,
                node_energy_j=sum(watts[slots.start : slots.stop]) * SLOT_S,
            ),
            (IDLE_WATTS * cpus * len(slots) * SLOT_S + (MAX_WATTS - IDLE_WATTS) * cpu_time_s) / CORES,
        )
        for slots, cpus, cpu_time_s in runs
    ]


def estimated_j(jobs: Sequence[Job]) -> dict[str, float]:
    settings = settings_from({"hardware": [{"cores": CORES, "idle_watts": IDLE_WATTS, "max_watts": MAX_WATTS}]})
    energies = estimate_energy(jobs, Fleet(settings, (), Assumptions()))
    return {job.id: energy.total_j for job, energy in zip(jobs, energies) if energy}


def main() -> None:
    rows = []
    for start_chance in (0.03, 1.0):
        dice = random.Random(1)
        runs = [run for node in range(NODES) for run in simulate(f"n{node}", start_chance, dice)]
        jobs = [job for job, _ in runs]
        held = sum((job.cpus or 0) * (job.elapsed_s or 0) for job in jobs) / (NODES * CORES * SLOTS * SLOT_S)
        own = [estimated_j([job for job in jobs if job.user == f"u{user}"]) for user in range(USERS)]
        methods = {
            "all users' listing": estimated_j(jobs),
            "each user's own listing": {key: joules for part in own for key, joules in part.items()},
            "ConsumedEnergy as it stands": {job.id: job.node_energy_j or 0 for job in jobs},
        }
        for method, joules in methods.items():
            total = sum(joules.values()) / sum(true_j for _, true_j in runs)
            error = median(abs(joules[job.id] / true_j - 1) for job, true_j in runs)
            rows.append((f"{held:.0%}", method, f"{total:.0%}", f"{error:.0%}"))
    print_table(("Cores held", "From", "Sum, of the true sum", "Median error of a job"), rows)


if __name__ == "__main__":
    main()
