"""Predicts a pending job's power and run time from the jobs that have ended.

Power is learnt as a load: the share that a job drew of the span between its hardware idle and in full use. So a run on
4 cores says something about one on 64. Learning and asking take a bounded time, however long the history is.
"""

from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Hashable
from itertools import product
from math import ceil
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from joulebook.analyzer.fleet import Fleet
from joulebook.budget.forecast import modelled_watts
from joulebook.core.jobs import Job
from joulebook.core.results import JobReport, family_key

_DEFAULT_QUANTILE = 0.95
RUNS_KEPT = 64  # of each family and each user in a partition: habits change
_MIN_RUNS = 3
_ROUNDING = 1 + 1e-9

Source = Literal["family", "user", "hardware"]
Quantity = Literal["watts", "run_s"]


class PowerSpan(NamedTuple):
    """What the model says of the hardware that a job holds."""

    idle_watts: float  # its share of the nodes' and GPUs' idle power
    typical_watts: float  # above idle
    full_watts: float  # above idle


class Prediction(Struct, frozen=True, gc=False, kw_only=True):
    """Watts are above idle: what starting the job adds to nodes that are on. Upper figures are the quantile's."""

    watts: float
    upper_watts: float
    idle_watts: float  # add it for the job's whole draw
    source: Source  # of the watts
    run_s: float | None  # None with neither a history nor a time limit
    upper_run_s: float | None
    run_source: Source  # "hardware" is the time limit


def power_span(job: Job, fleet: Fleet) -> PowerSpan:
    idle_watts = modelled_watts(job, fleet, 0, 0)
    full_watts = modelled_watts(job, fleet, 1, 1)
    if idle_watts == full_watts and (model := fleet.job_model(job)).entry.model == "green-algorithms":
        # That model reads no use as full use.
        idle_watts = min(
            model.idle_watts * (job.cpus or 0) / model.cpus + model.gpu_idle_watts * (job.gpus or 0), full_watts
        )
    return PowerSpan(idle_watts, max(modelled_watts(job, fleet) - idle_watts, 0.0), full_watts - idle_watts)


class _Recent:
    """The last values, in order of arrival and of size."""

    __slots__ = ("_arrived", "ranked")

    def __init__(self) -> None:
        self._arrived: deque[float] = deque()
        self.ranked: list[float] = []

    def add(self, value: float) -> None:
        if len(self._arrived) == RUNS_KEPT:
            del self.ranked[bisect_left(self.ranked, self._arrived.popleft())]
        self._arrived.append(value)
        insort(self.ranked, value)

    def median(self) -> float:
        count = len(self.ranked)
        return (self.ranked[count // 2] + self.ranked[(count - 1) // 2]) / 2

    def upper(self, quantile: float, ceiling: float | None) -> float:
        """The next value exceeds the k-th smallest of n with a chance of 1 - k / (n + 1)."""
        count, largest = len(self.ranked), self.ranked[-1]
        rank = ceil(quantile * (count + 1))
        if rank <= count:
            return self.ranked[rank - 1]
        if ceiling is None or ceiling <= largest:
            return largest
        # Too few runs for that rank, so the chance that is left is spread evenly up to the ceiling.
        return largest + (ceiling - largest) * (quantile * (count + 1) - count)


class _Histories:
    """One quantity, by family and by user and partition."""

    def __init__(self) -> None:
        self._recent: dict[Hashable, _Recent] = defaultdict(_Recent)

    def add(self, job: Job, value: float) -> None:
        for _, key in _keys(job):
            self._recent[key].add(value)

    def nearest(self, job: Job) -> tuple[Source, _Recent | None]:
        for source, key in _keys(job):
            recent = self._recent.get(key)
            if recent and len(recent.ranked) >= _MIN_RUNS:
                return source, recent
        return "hardware", None


def _keys(job: Job) -> list[tuple[Source, Hashable]]:
    # A job with GPUs is unlike the same user's jobs without. Jobs that name no user count as one user's.
    user: tuple[Source, Hashable] = ("user", (job.cluster, job.user, job.partition, bool(job.gpus), "user"))
    return [user] if job.name is None and job.script is None else [("family", family_key(job)), user]


class Predictor:
    """Teach it jobs in the order in which they ended. It reads only what is known of a job at submission."""

    def __init__(self, fleet: Fleet, quantile: float = _DEFAULT_QUANTILE) -> None:
        self._fleet = fleet
        self._quantile = quantile
        self._loads = _Histories()
        self._run_times_s = _Histories()

    def learn(self, report: JobReport) -> None:
        """A stored job. One that has not ended, or never ran, teaches nothing."""
        job, energy = report.job, report.energy
        if not job.finished or not job.elapsed_s:
            return
        span = power_span(job, self._fleet)
        # An energy that was modelled at a typical use says nothing about this job.
        known = energy and (energy.basis != "modelled" or report.cpu_efficiency is not None)
        self.learn_run(job, energy.total_j / job.elapsed_s - span.idle_watts if energy and known else None, span)

    def learn_run(self, job: Job, watts: float | None, span: PowerSpan) -> None:
        """A job that ended, with the watts above idle that it drew."""
        if watts is not None and span.full_watts > 0:
            self._loads.add(job, max(watts, 0.0) / span.full_watts)
        if job.elapsed_s:
            self._run_times_s.add(job, job.elapsed_s)

    def predict(self, job: Job, span: PowerSpan | None = None) -> Prediction:
        """`span` saves working it out again."""
        span = span or power_span(job, self._fleet)
        source, loads = self._loads.nearest(job)
        run_source, times_s = self._run_times_s.nearest(job)
        run_s = upper_run_s = limit_s = job.time_limit_s or None
        if times_s:
            run_s, upper_run_s = times_s.median(), times_s.upper(self._quantile, limit_s)
            if limit_s:
                run_s, upper_run_s = min(run_s, limit_s), min(upper_run_s, limit_s)
        return Prediction(
            watts=loads.median() * span.full_watts if loads else span.typical_watts,
            upper_watts=loads.upper(self._quantile, 1.0) * span.full_watts if loads else span.full_watts,
            idle_watts=span.idle_watts,
            source=source,
            run_s=run_s,
            upper_run_s=upper_run_s,
            run_source=run_source,
        )


class PredictionError(Struct, frozen=True, kw_only=True):
    quantity: Quantity
    source: Source | Literal["all"]
    jobs: int
    mean_absolute_error: float  # of the likely figure, in the quantity's unit
    relative_error: float | None  # the absolute errors' sum over the true values' sum
    within_upper: float  # the share of jobs at or below the upper figure
    upper_excess: float | None  # the upper figures' sum over the true values' sum, less 1


class _Sums(Struct, gc=False):
    jobs: int = 0
    within: int = 0
    truth: float = 0.0
    error: float = 0.0
    upper: float = 0.0


class ErrorTally:
    def __init__(self) -> None:
        self._sums = {key: _Sums() for key in product(get_args(Quantity), (*get_args(Source), "all"))}

    def add(self, predicted: Prediction, watts: float | None, run_s: float) -> None:
        if watts is not None:
            self._add("watts", predicted.source, predicted.watts, predicted.upper_watts, watts)
        if predicted.run_s is not None and predicted.upper_run_s is not None:
            self._add("run_s", predicted.run_source, predicted.run_s, predicted.upper_run_s, run_s)

    def errors(self) -> list[PredictionError]:
        return [
            PredictionError(
                quantity=quantity,
                source=source,
                jobs=sums.jobs,
                mean_absolute_error=sums.error / sums.jobs,
                relative_error=sums.error / sums.truth if sums.truth else None,
                within_upper=sums.within / sums.jobs,
                upper_excess=sums.upper / sums.truth - 1 if sums.truth else None,
            )
            for (quantity, source), sums in self._sums.items()
            if sums.jobs
        ]

    def _add(self, quantity: Quantity, source: Source, likely: float, upper: float, truth: float) -> None:
        for sums in (self._sums[quantity, source], self._sums[quantity, "all"]):
            sums.jobs += 1
            sums.within += truth <= upper * _ROUNDING
            sums.truth += truth
            sums.error += abs(likely - truth)
            sums.upper += upper
