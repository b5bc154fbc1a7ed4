"""One workload on one cluster under one grid, on which policies are tried in turn."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.carbon.intensity import Intensity
from joulebook.analyzer.carbon.series import Point
from joulebook.analyzer.facility import Facility
from joulebook.analyzer.footprint import emitted_g
from joulebook.core.settings import Settings
from joulebook.core.units import DAY_S
from joulebook.scheduler.caps import cap_at, cap_changes
from joulebook.scheduler.core import Chain
from joulebook.scheduler.prediction import PredictionError
from joulebook.scheduler.replay.workload import Learner, Workload
from joulebook.scheduler.simulation.engine import simulate
from joulebook.scheduler.simulation.records import Result, Scenario
from joulebook.scheduler.snapshot import Forecast

_DAYS_AHEAD = 7
# The queue may take a while to drain after the last submission.
_CALENDAR_BEYOND_S = 366 * DAY_S


class Run(Struct, frozen=True):
    chain: Chain
    result: Result
    errors: list[PredictionError]
    foresees: bool

    @property
    def end_s(self) -> float:
        return self.result.power[-1].at_s


class Bench:
    def __init__(
        self,
        workload: Workload,
        settings: Settings,
        intensity: Intensity,
        assumptions: Assumptions,
        progress: Callable[[str], None],
    ) -> None:
        self.workload = workload
        self.settings = settings
        self.first_s, self.last_s = (workload.jobs[at].request.submit_s for at in (0, -1))
        self._progress = progress
        self._points = intensity.points()
        cap = cap_at(settings.power, settings.zone, self.first_s)
        self.scenario = Scenario(
            jobs=workload.jobs,
            cluster=workload.cluster.groups,
            intensity=intensity,
            cap_watts=cap.watts if cap else None,
            cap_changes=cap_changes(settings.power, settings.zone, self.first_s, self.last_s + _CALENDAR_BEYOND_S),
            forecast=day_before(self._points) if self._points else None,
            pue=Facility(settings, intensity, assumptions).pue_at(self.last_s),
            devices=settings.replay.devices,
            fairshare=settings.fairshare,
        )

    def set_cap(self, cap_watts: float | None) -> None:
        """In place of the settings' cap and calendar."""
        self.scenario = replace(self.scenario, cap_watts=cap_watts, cap_changes=())

    def run(self, chain: Chain, *, foresees: bool = False, until_s: float | None = None) -> Run:
        self._progress(f"Replaying {chain.name}")
        scenario = replace(self.scenario, until_s=until_s)
        if foresees and self._points:
            scenario = replace(scenario, forecast=foresight(self._points))
        learner = Learner(self.workload, self.settings.replay.quantile)
        return Run(chain, simulate(scenario, chain, learner), learner.tally.errors(), foresees)

    def drawn_until(self, run: Run, until_s: float) -> tuple[float, float]:
        """Joules and grams, had the cluster stood empty from the run's end until then."""
        metrics = run.result.metrics
        if run.end_s >= until_s:
            return metrics.energy_j, metrics.co2e_g
        if metrics.node_suspends or "power-down" in run.chain.policies:
            metrics = self.run(run.chain, foresees=run.foresees, until_s=until_s).result.metrics
            return metrics.energy_j, metrics.co2e_g
        idle_j = self.workload.cluster.idle_watts * (until_s - run.end_s)
        idle_g = emitted_g(idle_j * self.scenario.pue, self.scenario.intensity.over(run.end_s, until_s)[0])
        return metrics.energy_j + idle_j, metrics.co2e_g + idle_g


def day_before(points: Iterable[Point]) -> Callable[[float], Forecast | None]:
    """The 24 hours up to the present slot, repeated. It holds nothing that was not known at the time."""
    ordered = sorted(points, key=lambda point: point[0])
    times_s = [at_s for at_s, _ in ordered]

    @lru_cache(maxsize=1)
    def from_slot(known: int) -> Forecast:
        day = ordered[bisect_right(times_s, times_s[known - 1] - DAY_S) : known]
        return Forecast(
            lambda: [(at_s + days * DAY_S, value) for days in range(_DAYS_AHEAD + 1) for at_s, value in day]
        )

    def at(now_s: float) -> Forecast | None:
        known = bisect_right(times_s, now_s)
        return from_slot(known) if known and now_s - times_s[known - 1] < DAY_S else None

    return at


def foresight(points: Iterable[Point]) -> Callable[[float], Forecast | None]:
    """The truth itself, which no real forecast reaches."""
    forecast = Forecast(points)
    return lambda now_s: forecast
