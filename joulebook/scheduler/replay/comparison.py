"""Replays a history under several policies, and keeps all that the outputs show."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.attribution.expected import OFF_WATTS
from joulebook.analyzer.carbon.intensity import Intensity
from joulebook.analyzer.carbon.series import Point
from joulebook.analyzer.facility import Facility
from joulebook.analyzer.footprint import emitted_g
from joulebook.core import quantities as show
from joulebook.core.jobs import Skipped
from joulebook.core.settings import Settings
from joulebook.core.units import DAY_S
from joulebook.scheduler.caps import cap_at, cap_changes
from joulebook.scheduler.core import Chain, chain_named
from joulebook.scheduler.policies.power_down import PowerDown
from joulebook.scheduler.prediction import PredictionError
from joulebook.scheduler.replay.workload import History, Learner, Workload, build_workload
from joulebook.scheduler.simulation.engine import SLOWDOWN_BOUND_S, simulate
from joulebook.scheduler.simulation.records import Result, Scenario
from joulebook.scheduler.snapshot import Forecast

_DAYS_AHEAD = 7
# The queue may take a while to drain after the last submission.
_CALENDAR_BEYOND_S = 366 * DAY_S
_POWER_DOWN = "power-down"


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


class Trial(Struct, frozen=True, kw_only=True):
    """Against the same policies with every node left on."""

    idle_s: float
    warm_nodes: int
    saved_j: float
    saved_share: float
    added_wait_s: float  # on the mean
    node_suspends: int


class PowerSaving(Struct, frozen=True, kw_only=True):
    settings: PowerDown | None  # the best, or without a search those replayed; None if no trial is worth it
    trials: list[Trial]  # empty without a search
    max_added_wait_s: float


class Question(Struct, frozen=True, kw_only=True):
    chains: Sequence[Chain]
    cap_watts: float | None = None  # either takes the place of [power]
    cap_share: float | None = None  # of the peak under easy
    start_s: float | None = None  # where the first submission is moved to
    foresight: bool = False
    tune: bool = False


class Outcome(Struct, frozen=True):
    """The energy and CO₂e are over the span that all outcomes share, since a policy that ends later idles later."""

    run: Run
    energy_j: float
    co2e_g: float

    @property
    def label(self) -> str:
        return f"{self.run.chain.name}, perfect foresight" if self.run.foresees else self.run.chain.name


class Comparison(Struct, frozen=True, kw_only=True):
    outcomes: list[Outcome]  # as asked for; the first is the baseline
    upper_bounds: list[Outcome]  # with the true intensities as the forecast
    workload: Workload
    scenario: Scenario
    span_s: tuple[float, float]
    power_saving: PowerSaving | None
    unreadable: list[Skipped]
    assumptions: list[str]
    warnings: list[str]


def compare(
    history: History,
    question: Question,
    settings: Settings,
    intensity: Intensity,
    assumptions: Assumptions,
    progress: Callable[[str], None] = lambda doing: None,
) -> Comparison:
    chains = question.chains
    with_malus = any(chain.takes("order") for chain in chains)
    workload = build_workload(history, settings, assumptions, start_s=question.start_s, with_malus=with_malus)
    bench = Bench(workload, settings, intensity, assumptions, progress)
    if question.cap_share is not None:
        bench.set_cap(None)
        bench.set_cap(question.cap_share * bench.run(chain_named("easy", settings)).result.metrics.peak_watts)
    elif question.cap_watts is not None:
        bench.set_cap(question.cap_watts)
    runs = [bench.run(chain) for chain in chains]
    if question.foresight:
        runs += [bench.run(chain, foresees=True) for chain in chains if chain.takes("defer")]
    until_s = max(run.end_s for run in runs)
    outcomes = [Outcome(run, *bench.drawn_until(run, until_s)) for run in runs]
    saving = _power_saving(bench, chains, tune=question.tune)
    tried = [*chains, chain_named(_POWER_DOWN, settings)] if question.tune else chains
    return Comparison(
        outcomes=outcomes[: len(chains)],
        upper_bounds=outcomes[len(chains) :],
        workload=workload,
        scenario=bench.scenario,
        span_s=(bench.first_s, until_s),
        power_saving=saving,
        unreadable=history.listing.skipped,
        assumptions=[*_assumptions(bench, tried), *history.listing.notes, *assumptions.sentences()],
        warnings=_warnings(bench, tried),
    )


def _power_saving(bench: Bench, chains: Sequence[Chain], *, tune: bool) -> PowerSaving | None:
    """The search runs with whatever the first chain that has power-down composes it with."""
    chain = next((chain for chain in chains if _POWER_DOWN in chain.policies), None)
    if chain is None and not tune:
        return None
    chain = chain or chain_named(_POWER_DOWN, bench.settings)
    given, table = chain.policies[_POWER_DOWN], bench.settings.replay.tuning
    if not isinstance(given, PowerDown):
        return None
    if not tune:
        return PowerSaving(settings=given, trials=[], max_added_wait_s=table.max_added_wait_s)
    trials = _trials(bench, chain, given)
    allowed = [trial for trial in trials if trial.saved_j > 0 and trial.added_wait_s <= table.max_added_wait_s]
    best = max(allowed, key=lambda trial: (trial.saved_j, -trial.added_wait_s), default=None)
    settings = replace(given, idle_s=best.idle_s, warm_nodes=best.warm_nodes) if best else None
    return PowerSaving(settings=settings, trials=trials, max_added_wait_s=table.max_added_wait_s)


def _trials(bench: Bench, chain: Chain, given: PowerDown) -> list[Trial]:
    table, nodes = bench.settings.replay.tuning, len(bench.workload.cluster.names)
    others = {name: policy for name, policy in chain.policies.items() if name != _POWER_DOWN}
    always_on = bench.run(Chain("+".join(others), others, chain.table))
    reserves = sorted({ceil(round(share * nodes, 6)) for share in table.reserve_shares})
    trials = []
    for idle_s, warm_nodes in product(sorted(set(table.idle_s)), reserves):
        policies = {**chain.policies, _POWER_DOWN: replace(given, idle_s=idle_s, warm_nodes=warm_nodes)}
        name = f"{chain.name} after {idle_s} s, {warm_nodes} warm"
        run = bench.run(Chain(name, policies, chain.table), until_s=always_on.end_s)
        metrics, before_j = run.result.metrics, bench.drawn_until(always_on, run.end_s)[0]
        trials.append(
            Trial(
                idle_s=idle_s,
                warm_nodes=warm_nodes,
                saved_j=before_j - metrics.energy_j,
                saved_share=1 - metrics.energy_j / before_j if before_j else 0.0,
                added_wait_s=metrics.mean_wait_s - always_on.result.metrics.mean_wait_s,
                node_suspends=metrics.node_suspends,
            )
        )
    return trials


def _assumptions(bench: Bench, chains: Sequence[Chain]) -> list[str]:
    policies = {name: policy for chain in chains for name, policy in chain.policies.items()}
    settings, scenario = bench.settings, bench.scenario
    sentences = [
        "All power is modelled, even where it was measured. A node that is on draws its idle watts, and a job adds "
        "constant watts by its CPU and GPU use. Energy is the nodes', before PUE.",
        f"CO₂e is for a PUE of {scenario.pue:g} throughout, and {scenario.intensity.source}.",
        "The cluster starts empty. Jobs arrive as recorded whatever they wait, and run for their recorded time, even "
        "past their limit.",
        "A job may span any free cores. Partitions, memory, dependencies, reservations and budgets hold none back.",
        f"Policies decide at every event, on the first {settings.scheduler.depth:,} waiting jobs. They see requests, "
        "the power drawn so far, and predictions from the jobs that had ended. Set depth in [scheduler].",
        f"A bounded slowdown is wait plus run, over the recorded run or {SLOWDOWN_BOUND_S} s if that is more.",
    ]
    if "power-cap" in policies:
        sentences += _about_the_cap(bench)
    if any(chain.takes("defer") for chain in chains):
        sentences += _about_deferral(bench)
    if "fairshare" in policies:
        sentences.append("Every user and account has one share and starts with no usage, which grows as jobs end.")
    if isinstance(down := policies.get(_POWER_DOWN), PowerDown):
        sentences.append(
            f"A node goes off after {show.duration(down.idle_s)} idle, with {down.warm_nodes:,} kept warm. It boots in "
            f"{show.duration(down.boot_s)} at idle power, and shuts down at once. At most {down.suspend_rate:,} go off "
            f"and {down.resume_rate:,} come up in a minute. Set these in [policies.power-down]."
        )
        sentences.append(f"A node that is off draws off_watts of [[hardware]], else {OFF_WATTS:g} W.")
    return sentences


def _about_the_cap(bench: Bench) -> Iterator[str]:
    yield (
        f"The cap is on all nodes, idle power included. A job is admitted at the {bench.settings.replay.quantile:g} "
        "quantile of its predicted power. One that exceeds the cap by itself runs alone, and is counted apart."
    )
    if (devices := bench.scenario.devices).limited:
        yield (
            f"Over the cap, devices are limited within {devices.delay_s:g} s, to no less than {devices.floor:.0%} of a "
            f"job's watts. At a part p of its watts a job runs at p^{devices.speed_exponent:g} of its speed. Set these "
            "in [replay.devices]."
        )
    else:
        yield "Devices are never limited, so no job is slowed."
    power = bench.settings.power
    if power.levels or power.node_cap_watts:
        yield "Only the site's cap is replayed, and not those of its levels and nodes."


def _about_deferral(bench: Bench) -> Iterator[str]:
    table, jobs = bench.settings.replay, bench.workload.jobs
    green = sum(job.request.deadline_s is not None for job in jobs)
    given = f", else {table.green_hours:g} h after submission" if table.green_hours else ""
    share = f" for {table.green_share:.0%} of them" if given and table.green_share < 1 else ""
    yield f"{green:,} of {len(jobs):,} jobs have a deadline to end by: that of a comment like green:24h{given}{share}."
    yield "The forecast of the grid's intensity is the day before, repeated. A deferral counts as waiting."


def _warnings(bench: Bench, chains: Sequence[Chain]) -> list[str]:
    names = {name for chain in chains for name in chain.policies}
    scenario, zone, idle_watts = bench.scenario, bench.settings.zone, bench.workload.cluster.idle_watts
    found = []
    caps = [cap for cap in (scenario.cap_watts, *(one.cap_watts for one in scenario.cap_changes)) if cap is not None]
    if "power-cap" in names and not caps:
        found.append("There is no cap, so power-cap holds nothing back. Give --cap, or cap_watts in [power].")
    if caps and min(caps) <= idle_watts:
        found.append(
            f"The idle nodes alone draw {show.power(idle_watts)}, so a cap of {show.power(min(caps))} leaves nothing "
            "for jobs."
        )
    if _POWER_DOWN in names and all(group.off_watts >= group.idle_watts for group in scenario.cluster):
        found.append("A node draws no less off than idle, so power-down saves nothing. Set both in [[hardware]].")
    if "carbon" in names:
        if all(job.request.deadline_s is None for job in scenario.jobs):
            found.append("No job has a deadline, so carbon defers none. Give --green 24h, or green_hours in [replay].")
        if not scenario.intensity.varies:
            found.append("The grid's intensity is constant, so carbon defers nothing. Set file in [carbon].")
    if scenario.intensity.varies and scenario.intensity.over(bench.first_s, bench.last_s)[1]:
        points = scenario.intensity.points()
        found.append(
            f"The intensities ({show.days((points[0][0], points[-1][0]), zone)}) do not cover all of the trace "
            f"({show.days((bench.first_s, bench.last_s), zone)}), so their average fills in. --start moves the trace."
        )
    if oversize := bench.workload.skips.larger_than_cluster:
        found.append(f"The cluster is too small for {show.count(oversize, 'job')}. Check [[hardware]].")
    return found
