"""A simulated node, whose true draw and use are known, sampled as a collector would."""

from dataclasses import dataclass, field

from joulebook.analyzer.analysis import analyse
from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.attribution.ledger import Recorded
from joulebook.analyzer.audit import Audit
from joulebook.analyzer.fleet import Fleet
from joulebook.core.jobs import Job, Listing
from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import JobReading, MeterReading, Sample, StepReading, Usage
from joulebook.core.settings import settings_from
from tests.support.blocks import pack_samples

START_S = 1_772_445_600  # 2026-03-02T10:00:00Z, the start of a slot
NODE = NodeInfo("n1", cores=4, threads_per_core=1, sockets=1, memory_bytes=16 * 2**30, cpu_model="test")


def hardware(**entry):
    return settings_from({"hardware": [entry]})


FOUR_CORES = hardware(cores=4, memory_gb=16, idle_watts=100, max_watts=400)


@dataclass
class Work:
    """Times are seconds after START_S."""

    id: str
    cpus: int | None
    busy_cores: float
    start: float = -1e9
    end: float = 1e9
    steps: list = field(default_factory=list)
    reading: dict = field(default_factory=dict)
    usage: dict = field(default_factory=dict)

    def cpu_ms(self, at):
        return round(max(min(at, self.end) - max(self.start, -1000), 0) * self.busy_cores * 1000)

    def there(self, at):
        return self.start <= at < self.end

    def read(self, at):
        steps = tuple(
            StepReading(id=step.id, cpus=step.cpus, usage=Usage(cpu_ms=step.cpu_ms(at)))
            for step in self.steps
            if step.there(at)
        )
        usage = Usage(cpu_ms=self.cpu_ms(at), **{name: _at(value, at) for name, value in self.usage.items()})
        return JobReading(id=self.id, cpus=self.cpus, usage=usage, steps=steps, **self.reading)

    def listed(self, **fields):
        """As the manager would list it."""
        known = {
            "id": self.id,
            "raw_id": self.id,
            "state": "COMPLETED",
            "submit_s": START_S + self.start,
            "start_s": START_S + self.start,
            "end_s": START_S + self.end,
            "elapsed_s": self.end - self.start,
            "node_list": "n1",
            "nodes": 1,
            "cpus": self.cpus,
            "cpu_time_s": self.cpu_ms(self.end) / 1000,
        }
        return Job(**known | fields)


def _at(value, at):
    return value(at) if callable(value) else value


def counter(domain, joules, *, wraps_at_j=None, sensor="rapl", name=None, **fields):
    """`joules` is a steady power in watts, or a function from the time to the count (None for no reading)."""

    def read(at):
        count = joules(at) if callable(joules) else joules * (at + 1000)
        count_uj = None if count is None else round(count * 1e6)
        wraps_at_uj = wraps_at_j and round(wraps_at_j * 1e6)
        if count_uj is not None and wraps_at_uj:
            count_uj %= wraps_at_uj
        return MeterReading(
            sensor=sensor, name=name or domain, domain=domain, energy_uj=count_uj, wraps_at_uj=wraps_at_uj, **fields
        )

    return read


def power(domain, watts, *, sensor="bmc", name=None, **fields):
    def read(at):
        now = _at(watts, at)
        power_mw = None if now is None else round(now * 1000)
        return MeterReading(sensor=sensor, name=name or domain, domain=domain, power_mw=power_mw, **fields)

    return read


def sampled(times, meters=(), work=(), *, system_cores=0.0, gpus=(), node=NODE, boot="boot", clock=None, booted=-1000):
    """Blocks of six samples. `clock` gives the wall time that the node believes it is."""
    samples = [
        Sample(
            time_ms=round((START_S + (clock(at) if clock else at)) * 1000),
            uptime_ms=round((at - booted) * 1000),
            busy_ms=sum(job.cpu_ms(at) for job in work) + round(system_cores * (at + 1000) * 1000),
            meters=tuple(meter(at) for meter in meters),
            gpus=tuple(_at(gpu, at) for gpu in gpus),
            jobs=tuple(job.read(at) for job in work if job.there(at)),
        )
        for at in times
    ]
    return [pack_samples(node, boot, samples[first : first + 6]) for first in range(0, len(samples), 6)]


def every(interval, until, since=0):
    return [since + step * interval for step in range(round((until - since) / interval) + 1)]


def books(blocks, jobs=(), settings=FOUR_CORES):
    recorded = Recorded(blocks)
    return list(recorded.books(list(jobs), Fleet(settings, recorded.nodes(), Assumptions())))


def audited(blocks, jobs=(), settings=FOUR_CORES, kept=None):
    recorded = Recorded(blocks)
    audit = Audit()
    metered_mj = recorded.metered_mj(Fleet(settings, recorded.nodes(), Assumptions()))
    audit.check(books(blocks, jobs, settings) if kept is None else kept, metered_mj)
    return audit


def _figure(charge, figure):
    energy_mj = getattr(charge, figure + "_mj")
    return energy_mj or None if figure in ("measured", "modelled") else energy_mj


def joules(blocks, jobs=(), settings=FOUR_CORES, *, figure="energy"):
    """One figure of the charges, by job id, "idle" and "system"."""
    totals = {}
    for book in books(blocks, jobs, settings):
        for entry in book.entries:
            name = entry.holder if isinstance(entry.holder, str) else entry.holder.id
            if (energy_mj := _figure(entry.charge, figure)) is not None:
                totals[name] = totals.get(name, 0) + energy_mj
    return {name: mj / 1000 for name, mj in totals.items()}


def reported(blocks, jobs=(), settings=FOUR_CORES):
    report = analyse(Listing(list(jobs)), settings, blocks=blocks)
    return {(row.job.id if not row.job.attempt else (row.job.id, row.job.attempt)): row for row in report.jobs}
