"""A comparison in words and tables, the same for the terminal and the page."""

from collections.abc import Callable
from datetime import tzinfo

from joulebook.analyzer.render import quantities as show
from joulebook.analyzer.render.table import Row, Table
from joulebook.scheduler.replay.comparison import Comparison, Outcome
from joulebook.scheduler.replay.tuning import PowerSaving
from joulebook.scheduler.simulation.records import Metrics

_SOURCES = {"family": "family", "user": "user, partition", "hardware": "hardware", "all": "all"}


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


def policy_tables(comparison: Comparison) -> list[Table]:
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


def prediction_table(comparison: Comparison) -> Table:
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


def tuning_table(saving: PowerSaving) -> Table:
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


def all_tables(comparison: Comparison) -> list[Table]:
    saving = comparison.power_saving
    searched = [tuning_table(saving)] if saving and saving.trials else []
    return [table for table in (*policy_tables(comparison), prediction_table(comparison), *searched) if table.rows]


def _change(value: float, before: float) -> str:
    ratio = round(value / before - 1, 4) if before else 0
    return f"{ratio:+.2%}" if ratio else "0"


def _fine_share(ratio: float) -> str:
    return "<0.01%" if 0 < ratio < 0.00005 else f"{ratio:.2%}"
