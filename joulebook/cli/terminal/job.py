"""One job in a terminal, in detail."""

from collections.abc import Iterator, Sequence
from datetime import tzinfo

from msgspec.structs import replace
from rich.cells import cell_len

from joulebook.analyzer.gains import add_gains
from joulebook.analyzer.render import quantities as show
from joulebook.analyzer.render.json_report import domains_j
from joulebook.analyzer.render.summary import Figure, figures
from joulebook.analyzer.totals import total
from joulebook.analyzer.usage.tables import memory_source, usage_tables
from joulebook.cli.terminal.screen import Screen
from joulebook.core.jobs import Job
from joulebook.core.results import Explanation, JobReport, Report, Suggestion

_MAX_NAME_CHARACTERS = 120
_LABEL_CELLS = 10
_SEVERITY_STYLES = {"hint": "cyan", "warning": "yellow", "error": "red"}
_DOMAIN_LABELS = {"cpu": "CPU", "memory": "Memory", "gpu": "GPU", "other": "Other"}


def write_job(screen: Screen, entry: JobReport, report: Report, zone: tzinfo) -> None:
    job = entry.job
    attempt = f", attempt {job.attempt}" if job.attempt else ""
    screen.paragraph(f"Job {job.id}{attempt}{f': {_shortened(job.name)}' if job.name else ''}", style="bold")
    screen.paragraph(", ".join(filter(None, _circumstances(job, zone))), style="dim")
    screen.blank()
    energy, *consequences = figures(total([entry]), report.currency)
    write_figures(screen, [energy, *_energy_parts(entry), *consequences, *_use(entry)])
    for table in usage_tables(entry):
        if table.key != "requests":  # which the figures have said
            screen.table(table)
    for finding in entry.findings:
        explanation = report.explanations.get(finding.rule)
        title = f"{explanation.title} ({finding.rule})" if explanation else finding.rule
        screen.blank()
        style = f"bold {_SEVERITY_STYLES[finding.severity]}"
        screen.paragraph(title, lead=f"{finding.severity.capitalize()}: ", style="bold", lead_style=style)
        screen.paragraph(finding.message, lead="  ")
        write_explanation(screen, explanation and replace(explanation, remedy=finding.remedy or explanation.remedy))
        if words := add_gains([finding]).words():
            screen.paragraph(f"The change would have {words}.", lead="  Gain    ", lead_style="dim")
        elif finding.at_stake_j:
            screen.paragraph(f"about {show.energy(finding.at_stake_j)}", lead="  Stake   ", lead_style="dim")
    if entry.suggestion:
        screen.blank()
        write_suggestion(screen, entry.suggestion, "", "Next time use: ")
    if job.notes:
        screen.heading("Notes")
        for note in job.notes:
            screen.paragraph(note, lead="  • ")


def write_suggestion(screen: Screen, suggestion: Suggestion, indent: str, label: str) -> None:
    if suggestion.words:
        screen.paragraph(suggestion.words, lead=indent, style="bold green")
    if suggestion.flags:
        label = "With that, use: " if suggestion.words else label
        screen.paragraph(suggestion.flags, lead=indent + label, style="bold green", lead_style="bold")
    if suggestion.note:
        screen.paragraph(suggestion.note, lead=indent, style="dim" if suggestion.changes_request else "")


def write_figures(screen: Screen, shown: Sequence[Figure]) -> None:
    value_cells = max(cell_len(figure.value) for figure in shown)
    for figure in shown:
        lead = f"  {figure.label:<{_LABEL_CELLS}} {figure.value:>{value_cells}}  "
        screen.paragraph(figure.remark, lead=lead, style="dim")


def write_explanation(screen: Screen, explanation: Explanation | None) -> None:
    if explanation:
        for label, text in (
            ("Cause", explanation.cause),
            ("Impact", explanation.impact),
            ("Remedy", explanation.remedy),
        ):
            screen.paragraph(text, lead=f"  {label:<8}", lead_style="dim")


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_NAME_CHARACTERS else text[:_MAX_NAME_CHARACTERS] + "…"


def _circumstances(job: Job, zone: tzinfo) -> Iterator[str | None]:
    yield job.state
    yield f"exit code {job.exit_code}" if job.exit_code else None
    for label, value in (("user", job.user), ("account", job.account), ("partition", job.partition)):
        yield f"{label} {value}" if value else None
    yield f"on {_shortened(job.node_list)}" if job.node_list else None
    yield None if job.start_s is None else f"started {show.moment(job.start_s, zone)}"


def _energy_parts(entry: JobReport) -> Iterator[Figure]:
    if entry.energy is None:
        return
    total_j, elapsed_s = entry.energy.total_j, entry.job.elapsed_s
    parts_j = {domain: joules for domain, joules in domains_j(entry.energy).items() if joules is not None}
    if parts_j.keys() - {"other"}:
        for domain, joules in parts_j.items():
            rest = ", the rest of the node" if domain == "other" else ""
            yield Figure(f"  {_DOMAIN_LABELS[domain]}", show.energy(joules), show.share(joules, total_j) + rest)
    if elapsed_s:
        yield Figure("Power", show.power(total_j / elapsed_s), "on average")


def _use(entry: JobReport) -> Iterator[Figure]:
    job = entry.job
    limit = f"{show.share(job.elapsed_s, job.time_limit_s)} of its limit of {show.duration(job.time_limit_s)}"
    yield Figure("Time", show.duration(job.elapsed_s), limit if job.time_limit_s else "")
    cpus = [
        None if job.cpus is None else f"of {show.count(job.cpus, 'CPU')}",
        None if job.cpu_time_s is None else f"{show.duration(job.cpu_time_s)} of CPU time",
        None if job.peak_cores is None else f"at most {job.peak_cores:.1f} in use",
    ]
    yield Figure("CPU use", show.percent(entry.cpu_efficiency), "; ".join(filter(None, cpus)))
    held = f"{show.percent(entry.memory_efficiency)} of {show.size(job.memory_bytes)}"
    peak = f"at its peak, from {source}" if (source := memory_source(job)) else "at its peak"
    yield Figure("Memory", show.size(job.peak_memory_bytes), f"{peak}; {held}" if job.memory_bytes else peak)
    if job.gpus:
        gpus = f"of {show.count(job.gpus, 'GPU')}{f' ({job.gpu_type})' if job.gpu_type else ''}"
        if job.peak_gpu_memory_bytes:
            gpus += f"; {show.size(job.peak_gpu_memory_bytes)} of GPU memory at its peak"
        yield Figure("GPU use", show.percent(job.gpu_utilization), gpus)
    if job.sampled_share is not None and job.sampled_share < 0.995:
        yield Figure("Sampled", show.percent(job.sampled_share), "of its time on its nodes")
