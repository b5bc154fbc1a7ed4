"""What a job adds to its owner's usage, and how that decays."""

import math
from collections.abc import Sequence

from msgspec import Struct

from joulebook.analyzer.advice.rulebook import load_rulebook
from joulebook.analyzer.fleet import Fleet
from joulebook.analyzer.footprint import energy_spreads
from joulebook.budget.fairshare.holding import Allowance, job_holding
from joulebook.budget.policies.protocol import Policy
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import period_span_s
from joulebook.core.plugins import check_plugin_names, load_plugin
from joulebook.core.results import JobReport, Spread
from joulebook.core.settings import Settings
from joulebook.core.settings.fairshare import Forced
from joulebook.core.settings.tables import read_table
from joulebook.core.units import DAY_S

_POLICIES = "fairshare_policies"
# Taking a job out of a sum leaves this much of it behind at most.
_ROUNDING = 1e-12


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
        holding = job_holding(report, fleet, self._allowance(job.partition))
        try:
            adjustment = self._policy.judge(report, holding, self._table.waste_malus)
            if not (0 <= adjustment.malus_j < math.inf and adjustment.bonus_j >= 0):
                raise ValueError(f"{adjustment} is not an amount of energy")
        except Exception as error:  # A site's policy can fail in any way.
            raise JoulebookError(f"the policy {self._table.policy} failed on job {job.id}: {error!r}") from error
        drawn = list(energy_spreads(job, report.energy))
        held = [
            (span[0], span[1], (period.elapsed_s or 0) * (period.cpus or 1))
            for period in job.periods
            if (span := period_span_s(job, period))
        ] or ([(drawn[0][0], drawn[-1][1], 1.0)] if drawn else [])
        at_s = min(max((end_s for _, end_s, _ in (*drawn, *held)), default=now_s), now_s)
        energy_j, held_left = (
            report.energy.total_j * self.decay.part_left(drawn, at_s),
            self.decay.part_left(held, at_s),
        )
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
