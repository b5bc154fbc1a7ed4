"""What a job adds to its owner's usage, and how that decays."""

import math
from collections.abc import Sequence

from msgspec import Struct

from joulebook.analyzer.accounting.model import held_share, holds_whole_nodes
from joulebook.analyzer.advice.judging import load_rulebook
from joulebook.analyzer.efficiency import cores_blocked, gpu_efficiency
from joulebook.analyzer.fleet import Fleet
from joulebook.analyzer.footprint import energy_spreads, held_spreads
from joulebook.analyzer.node_model import NodeSet
from joulebook.analyzer.rules.evidence import whole
from joulebook.budget.policies.protocol import Holding, Policy
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job, Period
from joulebook.core.plugins import check_plugin_names, load_plugin
from joulebook.core.results import JobReport, Spread
from joulebook.core.settings import Settings
from joulebook.core.settings.feedback import Forced
from joulebook.core.settings.tables import read_table
from joulebook.core.units import DAY_S, GIB

_POLICIES = "fairshare_policies"
# Taking a job out of a sum leaves this much of it behind at most.
_ROUNDING = 1e-12


class Allowance(Struct, frozen=True, kw_only=True):
    """What a job in one partition may leave unused. Each headroom is a multiple of what was used."""

    cpu_headroom: float
    gpu_headroom: float
    memory_headroom: float
    max_headroom: float
    forced: Forced


def _job_holding(report: JobReport, fleet: Fleet, allowance: Allowance) -> Holding:
    held_j = used_j = unused_j = 0.0
    for period in report.job.held_periods():
        if period.elapsed_s and period.elapsed_s > 0:
            for held, used, unused in _watts(report, period, fleet.node_set(report.job, period), allowance):
                held_j += held * period.elapsed_s
                used_j += used * period.elapsed_s
                unused_j += unused * period.elapsed_s
    return Holding(held_j, used_j, unused_j)


def _watts(report: JobReport, period: Period, nodes: NodeSet, allowance: Allowance) -> list[tuple[float, float, float]]:
    """Held, used and unused, for the cores and for the GPUs if their use is known."""
    job, gpus, gpu_use = report.job, period.gpus or 0, gpu_efficiency(report.job)
    # GPUs on nodes that were idle cannot be told from those on nodes that were not measured.
    seen = 1 - min(job.unseen_nodes / nodes.nodes, 1)
    used_cores = (report.cpu_efficiency or 0) * min((period.cpus or 0) / nodes.cpus, 1) * nodes.cores
    used_gpus = (gpu_use or 0) * gpus
    fair_cores = min(_suggested_cores(job, used_cores, allowance.cpu_headroom), used_cores * allowance.max_headroom)
    fair_gpus = min(whole(used_gpus * allowance.gpu_headroom), used_gpus * allowance.max_headroom, gpus)
    forced_cores, forced_gpus = _forced(
        job, period, nodes, allowance.forced, fair_cores, gpus if gpu_use is None else fair_gpus
    )

    forced_cores = max(forced_cores, _blocked_cores(job, period, nodes, allowance))

    found = []
    if report.cpu_efficiency is not None:
        held_load = held_share(job, period, nodes)
        loads = (held_load, used_cores / nodes.cores, max(fair_cores, forced_cores) / nodes.cores)
        on_curve = holds_whole_nodes(job, period, nodes)
        held, used, fair = (nodes.host_watts(min(load, held_load), on_curve) - nodes.idle_watts for load in loads)
        found.append((held, used, max(held - fair, 0)))
    if gpus and gpu_use is not None:
        watts = nodes.gpu_watts(1) - nodes.gpu_watts(0)
        held = gpus * seen
        found.append((held * watts, min(used_gpus, held) * watts, max(held - max(fair_gpus, forced_gpus), 0) * watts))
    return found


def _suggested_cores(job: Job, used_cores: float, headroom: float) -> float:
    """No fewer than `cpu-underuse` would suggest. What the job held plays no part, or holding more could pay."""
    tasks = job.tasks or 1
    peak_cores = max(job.peak_cores or 0, job.step_summary.peak_cores if job.step_summary else 0)
    return tasks * whole(max(used_cores * headroom, peak_cores) / tasks)


def _blocked_cores(job: Job, period: Period, nodes: NodeSet, allowance: Allowance) -> float:
    """Those that the memory it needs would keep from others anyway."""
    needed_bytes = (job.peak_memory_bytes or 0) * min(allowance.memory_headroom, allowance.max_headroom)
    model, held_bytes = nodes.groups[0][0], period.memory_bytes or job.peak_memory_bytes or 0
    if cores_blocked(needed_bytes, model, held_bytes / nodes.nodes) >= nodes.cores:
        return nodes.cores  # What is left of the nodes' memory is of no use to anyone.
    return cores_blocked(min(needed_bytes, held_bytes), model, held_bytes / nodes.nodes)


def _forced(job: Job, period: Period, nodes: NodeSet, forced: Forced, cores: float, gpus: float) -> tuple[float, float]:
    """The cores and GPUs that the partition would have given to a job that asked for only these."""
    memory_bytes = job.peak_memory_bytes or period.memory_bytes or 0
    if forced.whole_nodes:
        node_gpus = (period.gpus or 0) / nodes.nodes
        needs = (
            cores * nodes.nodes / nodes.cores,
            gpus / node_gpus if node_gpus else 0,
            memory_bytes / (nodes.groups[0][0].memory_bytes or memory_bytes or 1),
        )
        count = max(whole(max(needs)), 1)
        return count * nodes.cores / nodes.nodes, count * node_gpus
    for_memory = whole(memory_bytes / GIB / forced.max_memory_gb_per_core) if forced.max_memory_gb_per_core else 0
    for_gpus = max(whole(gpus), 1) * forced.cores_per_gpu if period.gpus else 0
    return max(for_memory, for_gpus), 0


class Usage(Struct, frozen=True, gc=False):
    """Joules as they count at `at_s`."""

    at_s: float
    energy_j: float = 0.0
    malus_j: float = 0.0
    bonus_j: float = 0.0

    @property
    def total_j(self) -> float:
        return max(self.energy_j + self.malus_j - self.bonus_j, 0.0)


class Decay:
    def __init__(self, half_life_days: float) -> None:
        self._per_s = math.log(2) / max(half_life_days * DAY_S, 1) if half_life_days else 0.0

    def at(self, usage: Usage, at_s: float) -> Usage:
        left = math.exp(-self._per_s * max(at_s - usage.at_s, 0))
        return Usage(at_s, usage.energy_j * left, usage.malus_j * left, usage.bonus_j * left)

    def add(self, one: Usage, other: Usage, sign: int = 1) -> Usage:
        at_s = max(one.at_s, other.at_s)
        one, other = self.at(one, at_s), self.at(other, at_s)
        pairs = ((one.energy_j, other.energy_j), (one.malus_j, other.malus_j), (one.bonus_j, other.bonus_j))
        return Usage(at_s, *(total if (total := a + sign * b) > _ROUNDING * a else 0.0 for a, b in pairs))

    def part_left(self, spreads: Sequence[Spread], at_s: float) -> float:
        """Of amounts that are each spread evenly from a start to an end. Times after `at_s` count as `at_s`."""
        total = left = 0.0
        for start_s, end_s, amount in spreads:
            length = self._per_s * max(min(end_s, at_s) - start_s, 0)
            mean = -math.expm1(-length) / length if length else 1.0
            total += amount
            left += amount * mean * math.exp(-self._per_s * max(at_s - end_s, 0))
        return left / total if total else 1.0

    def weight(self, usage: Usage) -> float | None:
        """Puts maluses in the order that they have at any later time."""
        return math.log(usage.malus_j) + self._per_s * usage.at_s if usage.malus_j > 0 else None


class Assessor:
    """Raises SettingsError for a wrong policy or partition."""

    def __init__(self, settings: Settings) -> None:
        self._table = table = settings.fairshare
        check_plugin_names(_POLICIES, [table.policy, *table.policies])
        policies = {name: _policy(name, settings) for name in {table.policy, *table.policies}}
        self._policy = policies[table.policy]
        self._forced = {
            name: read_table(raw, Forced, f"fairshare.partitions.{name}") for name, raw in table.partitions.items()
        }
        self._rulebook = load_rulebook(settings)
        self._allowances: dict[str | None, Allowance] = {}
        self.decay = Decay(table.half_life_days)

    def usage(self, report: JobReport, fleet: Fleet, now_s: float) -> Usage | None:
        """As it counts at the job's end, or now if that is earlier or unknown. None if its energy is unknown."""
        job = report.job
        if report.energy is None:
            return None
        holding = _job_holding(report, fleet, self._allowance(job.partition))
        try:
            adjustment = self._policy.judge(report, holding, self._table.waste_malus)
            if not (0 <= adjustment.malus_j < math.inf and adjustment.bonus_j >= 0):
                raise ValueError(f"{adjustment} is not an amount of energy")
        except Exception as error:  # A site's policy can fail in any way.
            raise JoulebookError(f"the policy {self._table.policy} failed on job {job.id}: {error!r}") from error
        drawn = energy_spreads(job, report.energy)
        held = held_spreads(job) if job.periods else [(drawn[0][0], drawn[-1][1], 1.0)] if drawn else []
        at_s = min(max((end_s for _, end_s, _ in (*drawn, *held)), default=now_s), now_s)
        energy_j = report.energy.total_j * self.decay.part_left(drawn, at_s)
        held_left = self.decay.part_left(held, at_s)
        return Usage(at_s, energy_j, adjustment.malus_j * held_left, min(adjustment.bonus_j * held_left, energy_j))

    def _allowance(self, partition: str | None) -> Allowance:
        if partition not in self._allowances:
            rules, most = self._rulebook.rules_in(partition), self._table.max_headroom
            self._allowances[partition] = Allowance(
                cpu_headroom=getattr(rules.get("cpu-underuse"), "headroom", most),
                gpu_headroom=getattr(rules.get("gpu-underuse"), "headroom", most),
                memory_headroom=getattr(rules.get("memory-underuse"), "headroom", most),
                max_headroom=most,
                forced=self._forced.get(partition or "", Forced()),
            )
        return self._allowances[partition]


def _policy(name: str, settings: Settings) -> Policy:
    kind = load_plugin(_POLICIES, name)
    if not (isinstance(kind, type) and issubclass(kind, Struct) and hasattr(kind, "judge")):
        raise JoulebookError(f"the policy {name} must be a msgspec Struct with a method judge")
    return read_table(settings.fairshare.policies.get(name, {}), kind, f"fairshare.policies.{name}")
