"""A comparison of policies, for the terminal, as a page, and as JSON and CSV."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, tzinfo
from itertools import cycle, pairwise
from math import log10
from typing import TextIO

from markupsafe import Markup
from msgspec import to_builtins
from msgspec.structs import asdict

from joulebook.core import quantities as show
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.core.zones import utc_text
from joulebook.reports.charts import Line, Tick, legend, line_chart
from joulebook.reports.json_csv import whole
from joulebook.reports.table import Row, Table
from joulebook.scheduler.replay.comparison import Comparison, Outcome, PowerSaving
from joulebook.scheduler.simulation.records import Metrics, PowerStep

_SOURCES = {"family": "family", "user": "user, partition", "hardware": "hardware", "all": "all"}
SCHEDULE_COLUMNS = ("policy", "id", "submit", "start", "end", "cpus", "watts")
_MAX_UNREADABLE = 50
_COLOURS = [f"c{index}" for index in range(7)]  # as many as the style sheet has
_COLUMNS = 360
_WAIT_TICKS = {10: "10 s", 60: "1 min", 600: "10 min", HOUR_S: "1 h", 6 * HOUR_S: "6 h", DAY_S: "1 d", 7 * DAY_S: "7 d"}

_Values = Sequence[float | None]
_Plot = tuple[str, Markup]  # with its caption


def headline(comparison: Comparison, zone: tzinfo) -> str:
    cluster = comparison.workload.cluster
    return (
        f"{show.count(len(comparison.workload.jobs), 'job')} on {show.count(len(cluster.names), 'node')} "
        f"({show.count(cluster.cpus, 'CPU')}), {show.days(comparison.span_s, zone)}"
    )


def scope(comparison: Comparison) -> str:
    scenario, skips = comparison.scenario, comparison.workload.skips
    parts = [f"Simulated. The idle nodes draw {show.power(comparison.workload.cluster.idle_watts)}."]
    if scenario.cap_changes:
        parts.append("The cap follows its calendar.")
    elif scenario.cap_watts is not None:
        parts.append(f"The cap is {show.power(scenario.cap_watts)}.")
    if skips.total:
        parts.append(f"{show.count(skips.total, 'job')} skipped: {', '.join(skips.phrases())}.")
    if comparison.unreadable:
        parts.append(f"{show.count(len(comparison.unreadable), 'row')} could not be read.")
    return " ".join(parts)


def all_tables(comparison: Comparison) -> list[Table]:
    saving = comparison.power_saving
    searched = [_tuning_table(saving)] if saving and saving.trials else []
    return [table for table in (*_policy_tables(comparison), _prediction_table(comparison), *searched) if table.rows]


def _policy_tables(comparison: Comparison) -> list[Table]:
    outcomes = [*comparison.outcomes, *comparison.upper_bounds]

    def table(title: str, columns: dict[str, Callable[[Metrics], str]], note: str = "") -> Table:
        rows = (Row((one.label, *(cell(one.run.result.metrics) for cell in columns.values()))) for one in outcomes)
        return Table(title, ("Policy", *columns), tuple(rows), remark=note)

    waits: dict[str, Callable[[Metrics], str]] = {
        "Mean": lambda m: show.duration(m.mean_wait_s),
        "Median": lambda m: show.duration(m.median_wait_s),
        "95%": lambda m: show.duration(m.p95_wait_s),
        "99%": lambda m: show.duration(m.p99_wait_s),
        "Longest": lambda m: show.duration(m.max_wait_s),
    }
    slowdowns: dict[str, Callable[[Metrics], str]] = {
        "Mean": lambda m: show.number(m.mean_bounded_slowdown),
        "95%": lambda m: show.number(m.p95_bounded_slowdown),
        "99%": lambda m: show.number(m.p99_bounded_slowdown),
        "Worst": lambda m: show.number(m.max_bounded_slowdown),
        "Utilization": lambda m: f"{m.utilization:.1%}",
    }
    cap: dict[str, Callable[[Metrics], str]] = {
        "Over": lambda m: show.duration(m.seconds_over_cap),
        "Of the time": lambda m: _fine_share(m.seconds_over_cap / m.span_s if m.span_s else 0),
        "Limited": lambda m: show.number(m.jobs_limited),
        "Alone": lambda m: show.number(m.jobs_over_cap_alone),
        "Over, alone": lambda m: show.duration(m.seconds_over_cap_alone),
    }
    green: dict[str, Callable[[Metrics], str]] = {
        "Deferred": lambda m: show.number(m.jobs_deferred),
        "Forecast saving": lambda m: show.mass(m.forecast_saving_g),
        "Past the deadline": lambda m: show.number(m.deadlines_missed),
    }
    tables = [_energy_table(outcomes), table("Waits", waits), table("Bounded slowdowns", slowdowns)]
    if comparison.scenario.cap_watts is not None or comparison.scenario.cap_changes:
        note = "Limited: jobs slowed by a limit on their devices. Alone: jobs that exceed the cap by themselves."
        tables.append(table("The cap", cap, note))
    if any(one.run.result.metrics.jobs_deferred for one in outcomes):
        note = "A deferred job ends past its deadline if its window turns out to be full, or if it outruns its limit."
        tables.append(table("Deferred jobs", green, note))
    return tables


def _energy_table(outcomes: list[Outcome]) -> Table:
    first = outcomes[0]
    rows = [
        (
            one.label,
            show.energy(one.energy_j),
            "" if one is first else _change(one.energy_j, first.energy_j),
            show.mass(one.co2e_g),
            "" if one is first else _change(one.co2e_g, first.co2e_g),
            show.power(one.run.result.metrics.peak_watts),
        )
        for one in outcomes
    ]
    note = f"Until the last job of any policy ends. Changes are against {first.label}." if len(outcomes) > 1 else ""
    if any(one.run.foresees for one in outcomes):
        note += " Perfect foresight knows the real intensities: it is an upper bound on what a forecast can give."
    return Table(
        "Energy and CO₂e", ("Policy", "Energy", "Change", "CO₂e", "Change", "Peak"), tuple(map(Row, rows)), remark=note
    )


def _prediction_table(comparison: Comparison) -> Table:
    first = comparison.outcomes[0]
    rows = []
    for error in first.run.errors:
        is_power = error.quantity == "watts"
        source = "time limit" if error.source == "hardware" and not is_power else _SOURCES[error.source]
        name = f"{'Power' if is_power else 'Run time'}: {source}"
        mean = (show.power if is_power else show.duration)(error.mean_absolute_error)
        shares = (show.percent(error.relative_error), f"{error.within_upper:.1%}")
        rows.append(Row((name, show.number(error.jobs), mean, *shares)))
    note = (
        f"Under {first.label}, against the recorded run times, and the modelled watts above idle of jobs whose use is "
        "known. Relative: the errors' sum over the true values' sum. Covered: jobs at or below the upper quantile."
    )
    return Table("Prediction", ("From", "Jobs", "Mean error", "Relative", "Covered"), tuple(rows), remark=note)


def _tuning_table(saving: PowerSaving) -> Table:
    best = saving.settings and (saving.settings.idle_s, saving.settings.warm_nodes)
    rows = [
        (
            show.duration(trial.idle_s) + (" (best)" if (trial.idle_s, trial.warm_nodes) == best else ""),
            show.number(trial.warm_nodes),
            show.energy(max(trial.saved_j, 0)),
            f"{trial.saved_share:z.1%}",
            ("-" if trial.added_wait_s < 0 else "+") + show.duration(abs(trial.added_wait_s)),
            show.number(trial.node_suspends),
        )
        for trial in saving.trials
    ]
    bound = f"at most {show.duration(saving.max_added_wait_s)} to the mean wait"
    note = f"The best saves most of those that add {bound}." if best else f"None saves energy and adds {bound}."
    note += " Set max_added_wait_s in [replay.tuning]."
    headers = ("Off after", "Warm nodes", "Saved", "Share", "Mean wait", "Shutdowns")
    return Table("Power-down settings", headers, tuple(map(Row, rows)), remark=note)


def _change(value: float, before: float) -> str:
    ratio = round(value / before - 1, 4) if before else 0
    return f"{ratio:+.2%}" if ratio else "0"


def _fine_share(ratio: float) -> str:
    return "<0.01%" if 0 < ratio < 0.00005 else f"{ratio:.2%}"


def policy_fields(outcome: Outcome) -> dict[str, object]:
    shared = {"shared_span_energy_j": outcome.energy_j, "shared_span_co2e_g": outcome.co2e_g}
    return {**asdict(outcome.run.result.metrics), "policy": outcome.label, **shared}


def document(comparison: Comparison, manager_lines: list[str]) -> dict[str, object]:
    cluster, skips, saving = comparison.workload.cluster, comparison.workload.skips, comparison.power_saving
    return {
        "policies": [{**policy_fields(one), "prediction": one.run.errors} for one in comparison.outcomes],
        "upper_bounds": list(map(policy_fields, comparison.upper_bounds)),
        "energy_basis": "modelled",
        "cluster": {"nodes": len(cluster.names), "cpus": cluster.cpus, "idle_watts": cluster.idle_watts},
        "cap_watts": comparison.scenario.cap_watts,
        "since": utc_text(comparison.span_s[0]),
        "until": utc_text(comparison.span_s[1]),
        "skipped_jobs": skips.total,
        "skipped_jobs_by_cause": skips,
        "skipped": comparison.unreadable,
        "power_down": saving and {**to_builtins(saving), "manager_settings": manager_lines},
        "assumptions": comparison.assumptions,
        "warnings": comparison.warnings,
    }


def schedule_rows(comparison: Comparison) -> Iterator[tuple[object, ...]]:
    for outcome in comparison.outcomes:
        for job in outcome.run.result.schedule:
            # Fractions keep every digit, so that no two jobs seem to overlap.
            times_s = map(whole, (job.submit_s, job.start_s, job.end_s))
            yield outcome.label, job.id, *times_s, job.cpus, whole(job.watts)


def write_page(
    comparison: Comparison, manager_title: str, manager_lines: list[str], zone: tzinfo, stream: TextIO
) -> None:
    from joulebook.reports.templating import fill_page  # The other formats would wait for Jinja.

    fill_page(
        "replay.html",
        stream,
        comparison=comparison,
        headline=headline(comparison, zone),
        scope=scope(comparison),
        tables=all_tables(comparison),
        power_plots=_power_plots(comparison, zone),
        other_plots=_other_plots(comparison, zone),
        legend=legend(zip(cycle(_COLOURS), (one.label for one in comparison.outcomes))),
        manager_title=manager_title,
        manager_lines=manager_lines,
        unreadable=comparison.unreadable[:_MAX_UNREADABLE],
        zone=zone,
    )


def _power_plots(comparison: Comparison, zone: tzinfo) -> Iterator[_Plot]:
    """One for each policy, on one scale."""
    span_s, results = comparison.span_s, [one.run.result for one in comparison.outcomes]
    longest = max((result.power for result in results), key=lambda power: power[-1].at_s)
    caps, _ = _columns(longest, span_s, lambda step: step.cap_watts)
    top = max(*(result.metrics.peak_watts for result in results), 1)
    for colour, one in zip(cycle(_COLOURS), comparison.outcomes):
        means, peaks = _columns(one.run.result.power, span_s, lambda step: step.watts)
        lines = _lines((peaks, means, caps), (f"peak {colour}", colour, "cap"))
        yield one.label, line_chart(f"Power under {one.label}", lines, show.power, _dates(span_s, zone), top)


def _other_plots(comparison: Comparison, zone: tzinfo) -> Iterator[_Plot]:
    span_s, outcomes = comparison.span_s, comparison.outcomes

    def over_time(title: str, series: Iterable[_Values], styles: Sequence[str] = _COLOURS) -> _Plot:
        return title, line_chart(title, _lines(series, styles), show.number, _dates(span_s, zone), 4)

    def means(value: Callable[[PowerStep], float]) -> list[_Values]:
        return [_columns(one.run.result.power, span_s, value)[0] for one in outcomes]

    yield _wait_plot(outcomes)
    yield over_time("Jobs waiting", means(lambda step: step.waiting_jobs))
    if any(one.run.result.metrics.node_suspends for one in outcomes):
        yield over_time("Nodes off", means(lambda step: step.nodes_off))
    if (intensity := comparison.scenario.intensity).varies:
        edges_s = [span_s[0] + (span_s[1] - span_s[0]) * column / _COLUMNS for column in range(_COLUMNS + 1)]
        values = [intensity.over(*column)[0] for column in pairwise(edges_s)]
        yield over_time("The grid's intensity, in g/kWh", [values], ["grid-line"])


def _wait_plot(outcomes: Sequence[Outcome]) -> _Plot:
    reach = log10(max(*(one.run.result.metrics.max_wait_s for one in outcomes), 60))
    bounds_s = [10 ** (reach * (column + 0.5) / _COLUMNS) for column in range(_COLUMNS)]
    waits_s = [sorted(job.start_s - job.submit_s for job in one.run.result.schedule) for one in outcomes]
    shares = [[1 - bisect_right(own_s, bound_s) / len(own_s) for bound_s in bounds_s] for own_s in waits_s]
    ticks = [(at, text) for wait_s, text in _WAIT_TICKS.items() if (at := log10(wait_s) / reach) < 0.96]
    title = "Share of the jobs that waited longer"
    return title, line_chart(
        title, _lines(shares, _COLOURS), lambda share: f"{100 * share:g}%", [(0, "1 s"), *ticks], 0.02
    )


def _lines(series: Iterable[_Values], styles: Sequence[str]) -> list[Line]:
    return [
        Line(style, [((column + 0.5) / _COLUMNS, value) for column, value in enumerate(values)])
        for style, values in zip(cycle(styles), series)
    ]


def _columns(
    steps: Sequence[PowerStep], span_s: tuple[float, float], value: Callable[[PowerStep], float | None]
) -> tuple[_Values, _Values]:
    """The mean and the highest value in each column's time."""
    width_s = (span_s[1] - span_s[0]) / _COLUMNS or 1
    areas, held, peaks = [0.0] * _COLUMNS, [0.0] * _COLUMNS, [0.0] * _COLUMNS
    for step, after in pairwise(steps):
        if (level := value(step)) is None:
            continue
        first, last = (step.at_s - span_s[0]) / width_s, (after.at_s - span_s[0]) / width_s
        for column in range(int(first), min(int(last) + 1, _COLUMNS)):
            if (part := min(last, column + 1) - max(first, column)) > 0:
                areas[column] += level * part
                held[column] += part
                peaks[column] = max(peaks[column], level)
    means = [area / part if part else None for area, part in zip(areas, held)]
    return means, [peak if part else None for peak, part in zip(peaks, held)]


def _dates(span_s: tuple[float, float], zone: tzinfo) -> list[Tick]:
    form = "%d %b %H:%M" if span_s[1] - span_s[0] < 5 * DAY_S else "%Y-%m-%d"
    moments = ((at, datetime.fromtimestamp(span_s[0] + at * (span_s[1] - span_s[0]), zone)) for at in (0, 0.5, 1))
    return [(at, format(moment, form)) for at, moment in moments]
