"""What the job page says in words."""

from joulebook.analyzer.render import quantities as show
from joulebook.analyzer.render.charts import Part
from joulebook.analyzer.render.summary import BASIS_MEANINGS, Figure, figures
from joulebook.analyzer.totals import total
from joulebook.core.jobs import Job
from joulebook.core.results import DOMAINS, Energy, JobReport, Report

DOMAIN_NAMES = {"cpu": "CPU", "memory": "Memory", "gpu": "GPU", "other": "Rest of the node"}


def job_figures(entry: JobReport, currency: str | None) -> list[Figure]:
    """The facility's part is told with the method."""
    if entry.job.elapsed_s == 0 and not (entry.energy and entry.energy.total_j):
        return []
    return [one for one in figures(total([entry]), currency) if one.label not in ("Facility", "Embodied")]


def domain_shares(energy: Energy | None) -> list[Part]:
    parts_j = {domain: getattr(energy, f"{domain}_j") for domain in DOMAINS} if energy and energy.total_j else {}
    return [Part(f"domain-{domain}", DOMAIN_NAMES[domain], part_j) for domain, part_j in parts_j.items() if part_j]


def method_steps(entry: JobReport, report: Report) -> list[Figure]:
    """From the job's energy to its carbon and cost."""
    energy, facility_j = entry.energy, entry.facility_energy_j
    if energy is None or not energy.total_j:
        return []
    steps = [
        Figure("Energy", show.energy(energy.total_j), f"{energy.basis.capitalize()}: {BASIS_MEANINGS[energy.basis]}."),
        _sampled(entry.job),
        Figure("Wasted", show.energy(energy.wasted_j), _waste(energy)),
    ]
    if facility_j:
        overhead = f"The energy times a PUE of {facility_j / energy.total_j:.2f}, for cooling and other overhead."
        steps.append(Figure("Facility", show.energy(facility_j), overhead))
    if facility_j and entry.co2e_g is not None:
        grams_per_kwh = show.number(entry.co2e_g / facility_j * 3.6e6)
        source = f" Source: {report.carbon_source}." if report.carbon_source else ""
        carbon = f"The facility energy at a mean of {grams_per_kwh} g CO₂e/kWh.{source}"
        steps.append(Figure("CO₂e", show.mass(entry.co2e_g), carbon))
    if entry.embodied_co2e_g:
        embodied = "More CO₂e: the job's share of making the hardware."
        steps.append(Figure("Embodied", show.mass(entry.embodied_co2e_g), embodied))
    if entry.cost is not None:
        steps.append(
            Figure("Cost", show.money(entry.cost, report.currency), "The facility energy at the site's price.")
        )
    return steps


def _sampled(job: Job) -> Figure:
    if not job.sampled_share:
        return Figure("Sampled", "none", "No collector saw the job, so its use comes from the manager's accounting.")
    rest = " The rest is estimated." if job.sampled_share < 0.995 else ""
    return Figure("Sampled", show.percent(job.sampled_share), f"Of its time on its nodes, seen by a collector.{rest}")


def _waste(energy: Energy) -> str:
    rule = "A node draws a baseline even when idle, and a job pays for the part that it holds."
    if energy.wasted_j is None:
        return f"{rule} How much of that was waste is unknown, because the job's use is."
    gpus = f", {show.energy(energy.wasted_gpu_j)} of it on GPUs" if energy.wasted_gpu_j else ""
    return f"{rule} This much paid for what it held and did not use{gpus}. It is part of the energy."
