"""One record of sums, the part of it that lies in a span of time, and CO₂e. Every total anywhere is made of these.

`facility.py` knows the PUE, the intensity and the price of each hour.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from joulebook.core.jobs import Job, JobQuery, period_span_s
from joulebook.core.results import ALWAYS, Basis, Energy, JobReport, Span, Spread, Stretch
from joulebook.core.units import J_PER_KWH, known_sum

# Gives the first edge after a time: the next midnight, say, or the end of a period.
NextEdge = Callable[[float], float]


class Shares(NamedTuple):
    """The part of each kind of figure that lies in a span. They differ, since some hours are dirtier or dearer."""

    energy: float
    facility: float
    co2e: float
    cost: float
    time: float  # of what was held


WHOLE = Shares(1.0, 1.0, 1.0, 1.0, 1.0)

# Each figure of a footprint, and the share that it follows.
_FOLLOWS = {
    "energy_j": "energy",
    "wasted_energy_j": "energy",
    "facility_energy_j": "facility",
    "co2e_g": "co2e",
    "cost": "cost",
    "embodied_co2e_g": "time",
}


class Footprint(Struct, frozen=True, gc=False, kw_only=True):
    """What jobs, or hardware that none held, drew. Unknown is None. Mailed reports are stored in this form."""

    jobs: int = 0
    unknown_energy_jobs: int = 0
    energy_j: float | None = None  # at the nodes, before PUE
    facility_energy_j: float | None = None  # after PUE. The CO₂e and the cost are this energy's.
    wasted_energy_j: float | None = None
    co2e_g: float | None = None
    basis_j: dict[Basis, float] = {}  # The daily sums know only the modelled part.
    cost: float | None = None
    embodied_co2e_g: float | None = None

    @property
    def modelled_j(self) -> float:
        return self.basis_j.get("modelled", 0.0)

    @property
    def wasted_share(self) -> float | None:
        return self.wasted_energy_j / self.energy_j if self.wasted_energy_j is not None and self.energy_j else None

    def times(self, shares: Shares) -> "Footprint":
        known = {name: value for name in _FOLLOWS if (value := getattr(self, name))}
        parts = {name: value * getattr(shares, _FOLLOWS[name]) for name, value in known.items()}
        return replace(self, basis_j={basis: joules * shares.energy for basis, joules in self.basis_j.items()}, **parts)


def add(parts: Iterable[Footprint]) -> Footprint:
    """A figure is unknown only if it is for all of them."""
    listed = list(parts)
    basis_j: dict[Basis, float] = defaultdict(float)
    for part in listed:
        for basis, joules in part.basis_j.items():
            basis_j[basis] += joules
    return Footprint(
        jobs=sum(part.jobs for part in listed),
        unknown_energy_jobs=sum(part.unknown_energy_jobs for part in listed),
        basis_j={basis: joules for basis, joules in basis_j.items() if joules},
        **{name: known_sum(map(attrgetter(name), listed)) for name in _FOLLOWS},
    )


def emitted_g(facility_energy_j: float, g_per_kwh: float) -> float:
    """The CO₂e of energy that was drawn from the grid at this mean intensity."""
    return facility_energy_j * g_per_kwh / J_PER_KWH


def shares_in(span: Span, drawn: Sequence[Spread], priced: Sequence[Stretch], held: Sequence[Spread]) -> Shares:
    """`drawn` is energy in time, and `held` the hardware. `priced` is `drawn` cut at the span's edges by the facility.

    Without `priced`, every hour counts as alike.
    """

    def share(spreads: Sequence[Spread], otherwise: float) -> float:
        whole = sum(amount for _, _, amount in spreads)
        return sum(amount for _, _, amount in clipped(spreads, span)) / whole if whole else otherwise

    energy = share(drawn, share(held, 0.0))
    return Shares(
        energy,
        share([(one.start_s, one.end_s, one.facility_energy_j) for one in priced], energy),
        share([(one.start_s, one.end_s, one.co2e_g) for one in priced], energy),
        share([(one.start_s, one.end_s, one.cost or 0) for one in priced], energy),
        share(held, energy),
    )


def job_shares(entry: JobReport, span: Span) -> Shares:
    """The part of a job that lies in a span."""
    extent = None if span == ALWAYS else extent_s(entry)
    if extent is None or span[0] <= extent[0] <= extent[1] < span[1]:
        return WHOLE
    drawn, held = job_spreads(entry)
    return shares_in(span, drawn, entry.stretches, held)


def job_spreads(entry: JobReport) -> tuple[Sequence[Spread], Sequence[Spread]]:
    """When it drew, and when it held. A job with no span of its own did both at the one time that is known."""
    held = held_spreads(entry.job)
    if not held and (extent := extent_s(entry)):
        held = [(extent[0], extent[0], 1.0)]
    return energy_spreads(entry.job, entry.energy) or held, held


def query_span(query: JobQuery) -> Span:
    return -inf if query.since_s is None else query.since_s, inf if query.until_s is None else query.until_s


def crosses(entry: JobReport, next_edge: NextEdge) -> bool:
    """Whether the job's energy lies on both sides of an edge, so that its parts need `stretches`."""
    extent = extent_s(entry) if entry.energy else None
    return extent is not None and next_edge(extent[0]) < extent[1]


def extent_s(entry: JobReport) -> Span | None:
    """It holds all that the job drew and held. For a job with no span of its own, it is the one time that is known."""
    job = entry.job
    spans: Sequence[tuple[float, ...]] = (span,) if (span := period_span_s(job, job)) else ()
    if job.periods or (entry.energy and entry.energy.profile):
        spans = (*spans, *held_spreads(job), *energy_spreads(job, entry.energy))
        span = (min(one[0] for one in spans), max(one[1] for one in spans)) if spans else None
    when_s = job.submit_s if job.end_s is None else job.end_s
    return span or (None if when_s is None else (when_s, when_s))


def energy_spreads(job: Job, energy: Energy | None) -> Sequence[Spread]:
    """When the job drew its energy, as (start_s, end_s, joules). Empty where its times are unknown."""
    if energy is None:
        return ()
    if energy.profile:
        return energy.profile
    held = held_spreads(job)
    if len(held) == 1:
        return [(held[0][0], held[0][1], energy.total_j)]
    whole = sum(amount for _, _, amount in held)
    return [(start_s, end_s, energy.total_j * amount / whole) for start_s, end_s, amount in held]


def held_spreads(job: Job) -> list[Spread]:
    """When it held its CPUs, in CPU-seconds."""
    return [
        (span[0], span[1], period.elapsed_s * (period.cpus or 1))
        for period in job.periods or (job,)
        if period.elapsed_s and (span := period_span_s(job, period))
    ]


def clipped(spreads: Iterable[Spread], span: Span) -> Iterator[Spread]:
    """Their parts within a span, whose end is exclusive."""
    for start_s, end_s, amount in spreads:
        first_s, last_s = max(start_s, span[0]), min(end_s, span[1])
        if first_s < last_s:
            yield first_s, last_s, amount * ((last_s - first_s) / (end_s - start_s))
        elif start_s >= end_s and span[0] <= start_s < span[1]:
            yield start_s, start_s, amount


def cut(spreads: Iterable[Spread], next_edge: NextEdge) -> Iterator[tuple[float, Spread]]:
    """All their parts between edges, each after the edge that ends it."""
    for start_s, end_s, amount in spreads:
        first_s = start_s
        while (edge_s := next_edge(first_s)) < end_s:
            yield edge_s, (first_s, edge_s, amount * ((edge_s - first_s) / (end_s - start_s)))
            first_s = edge_s
        yield (
            edge_s,
            (first_s, end_s, amount if first_s == start_s else amount * ((end_s - first_s) / (end_s - start_s))),
        )


def edges_at(times_s: Iterable[float], also: NextEdge | None = None) -> NextEdge:
    edges_s = sorted({*times_s, inf})

    def next_edge(time_s: float) -> float:
        edge_s = edges_s[bisect_right(edges_s, time_s)]
        return min(edge_s, also(time_s)) if also else edge_s

    return next_edge
