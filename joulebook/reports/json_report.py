"""The report as JSON. Outside scripts rely on these names: add to them, and rename none."""

import json
from datetime import UTC, datetime
from typing import Any, TextIO

import msgspec
from msgspec.structs import asdict, replace

from joulebook import __version__
from joulebook.analyzer.needs import Needs, needs_of
from joulebook.analyzer.totals import Group, Totals, crosses_period, group, total
from joulebook.core.jobs import Step
from joulebook.core.parts import Breakdown
from joulebook.core.results import ALWAYS, Basis, Ending, Energy, Finding, JobReport, Report, Span, Suggestion
from joulebook.core.text import encodable
from joulebook.reports.usage import usage_fields
from joulebook.reports.view import View

_JOBS_PER_WRITE = 100
_NO_SUGGESTION = Suggestion()
_ENCODER = msgspec.json.Encoder()
_TOTALS = (
    *("jobs", "cpu_hours", "energy_j", "facility_energy_j", "wasted_energy_j", "co2e_g", "embodied_co2e_g", "cost"),
    *("gpu_hours", "cpu_efficiency", "memory_efficiency", "energy_basis", "basis_j", "failed_jobs", "failed_energy_j"),
    "jobs_left_out",
)
PERIOD_FIGURES = ("energy_j", "wasted_energy_j", "facility_energy_j", "co2e_g", "cost")


class JobFields(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """One entry of `jobs`."""

    id: str
    attempt: int
    cluster: str | None
    user: str | None
    account: str | None
    partition: str | None
    name: str | None
    state: str | None
    start: datetime | None
    end: datetime | None
    elapsed_s: float | None
    time_limit_s: float | None
    nodes: int | None
    cpus: float | None
    gpus: float | None
    cpu_time_s: float | None
    cpu_efficiency: float | None
    memory_bytes: int | None
    peak_memory_bytes: int | None
    memory_efficiency: float | None
    energy_j: float | None
    energy_basis: Basis | None
    domains_j: dict[str, float | None]
    wasted_energy_j: float | None
    facility_energy_j: float | None
    co2e_g: float | None
    findings: tuple[Finding, ...]
    suggestion: Suggestion
    array_id: str | None
    submit: datetime | None
    exit_code: int | None
    node_list: str | None
    cpu_hours: float | None
    gpu_type: str | None
    gpu_utilization: float | None
    embodied_co2e_g: float | None
    cost: float | None
    notes: tuple[str, ...]
    # Left out where they are not known.
    steps: tuple[dict[str, Any], ...] = ()
    sampled_share: float | None = None
    peak_cores: float | None = None
    programs: tuple[str, ...] = ()
    usage: dict[str, list[dict[str, Any]]] | None = None
    parent: str | None = None
    breakdowns: tuple[Breakdown, ...] = ()
    needs: Needs | None = None
    ending: Ending | None = None
    in_period: dict[str, float | None] | None = None  # what the totals count of a job that crosses their period's edge


def write_json(report: Report, view: View, stream: TextIO) -> None:
    """One job to a line, a few at a time, so that the whole text is never in memory."""
    stream.write('{"jobs": [')
    for first in range(0, len(report.jobs), _JOBS_PER_WRITE):
        lines = [to_json(job_fields(entry, report.span)) for entry in report.jobs[first : first + _JOBS_PER_WRITE]]
        stream.write((",\n" if first else "\n") + ",\n".join(lines))
    stream.write("\n]")
    rest: dict[str, object] = {
        "totals": _total_fields(total(report.jobs, report.span)),
        "skipped": report.skipped,
        "assumptions": report.assumptions,
        "explanations": report.explanations,
        "carbon_source": report.carbon_source,
        "currency": report.currency,
        "scope": view.scope,
        "version": __version__,
    }
    if view.by:
        groups = group(report.jobs, view.by, view.zone, report.span)
        rest |= {"by": view.by, "groups": list(map(group_fields, groups))}
    if view.citation:
        rest["citation"] = view.citation
    for name, value in rest.items():
        stream.write(f',\n"{name}": {to_json(value)}')
    stream.write("}\n")


def to_json(value: object) -> str:
    try:
        return _ENCODER.encode(value).decode()
    except UnicodeEncodeError:
        # A command or a file name may hold bytes that are not UTF-8.
        return encodable(json.dumps(msgspec.to_builtins(value), ensure_ascii=False))


def job_fields(entry: JobReport, span: Span = ALWAYS) -> JobFields:
    job, energy = entry.job, entry.energy
    fields = JobFields(
        id=job.id,
        attempt=job.attempt,
        cluster=job.cluster,
        user=job.user,
        account=job.account,
        partition=job.partition,
        name=job.name,
        state=job.state,
        start=_time(job.start_s),
        end=_time(job.end_s),
        elapsed_s=whole(job.elapsed_s),
        time_limit_s=whole(job.time_limit_s),
        nodes=job.nodes,
        cpus=whole(job.cpus),
        gpus=whole(job.gpus),
        cpu_time_s=job.cpu_time_s,
        cpu_efficiency=entry.cpu_efficiency,
        memory_bytes=job.memory_bytes,
        peak_memory_bytes=job.peak_memory_bytes,
        memory_efficiency=entry.memory_efficiency,
        energy_j=energy.total_j if energy else None,
        energy_basis=energy.basis if energy else None,
        domains_j=domains_j(energy),
        wasted_energy_j=energy.wasted_j if energy else None,
        facility_energy_j=entry.facility_energy_j,
        co2e_g=entry.co2e_g,
        findings=entry.findings,
        suggestion=entry.suggestion or _NO_SUGGESTION,
        array_id=job.array_id,
        submit=_time(job.submit_s),
        exit_code=job.exit_code,
        node_list=job.node_list,
        cpu_hours=entry.cpu_hours,
        gpu_type=job.gpu_type,
        gpu_utilization=job.gpu_utilization,
        embodied_co2e_g=entry.embodied_co2e_g,
        cost=entry.cost,
        notes=job.notes,
    )
    if span != ALWAYS and crosses_period(entry, span):
        part = total([entry], span)
        fields = replace(fields, in_period={name: getattr(part, name) for name in PERIOD_FIGURES})
    if entry.ending:
        fields = replace(fields, ending=entry.ending)
    if job.parent or entry.breakdowns:
        fields = replace(fields, parent=job.parent.id if job.parent else None, breakdowns=entry.breakdowns)
    if job.usage is not None:
        fields = replace(fields, usage=usage_fields(entry))
    if job.steps or job.usage or job.sampled_share is not None:
        steps = tuple(map(_step_fields, job.steps))
        fields = replace(fields, needs=needs_of(entry)) if job.elapsed_s else fields
        return replace(
            fields, steps=steps, sampled_share=job.sampled_share, peak_cores=job.peak_cores, programs=job.programs
        )
    return fields


def group_fields(found: Group) -> dict[str, Any]:
    return {"key": found.key, **_total_fields(found.totals)}


def _total_fields(totals: Totals) -> dict[str, Any]:
    return {name: msgspec.to_builtins(getattr(totals, name)) for name in _TOTALS}


def domains_j(energy: Energy | None) -> dict[str, float | None]:
    if energy is None:
        return {"cpu": None, "memory": None, "gpu": None, "other": None}
    return {"cpu": energy.cpu_j, "memory": energy.memory_j, "gpu": energy.gpu_j, "other": energy.other_j}


def whole(value: float | None) -> float | None:
    """32 for 32.0, which readers with typed fields would refuse as a count."""
    return value if value is None or value % 1 else int(value)


def _time(time_s: float | None) -> datetime | None:
    return None if time_s is None else datetime.fromtimestamp(int(time_s), UTC)


def _step_fields(step: Step) -> dict[str, Any]:
    fields = asdict(step)
    return fields | {"start": _time(fields.pop("start_s")), "end": _time(fields.pop("end_s")), "cpus": whole(step.cpus)}
