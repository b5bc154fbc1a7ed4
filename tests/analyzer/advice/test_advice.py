import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from joulebook.analyzer.advice.judging import load_rulebook
from joulebook.analyzer.rules.low_compute_power import LowComputePower
from joulebook.analyzer.rules.protocol import Verdict
from joulebook.analyzer.rules.timeout import Timeout
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.jobs import Job, Request, Step
from joulebook.core.results import Energy, JobReport, Suggestion
from joulebook.core.settings import Settings, settings_from
from joulebook.core.units import DAY_S, GIB, HOUR_S, MIB
from joulebook.managers.slurm.flags import sbatch_flags
from tests.support.needs import PROJECT
from tests.support.reports import advise

ENERGY = Energy(total_j=648_000, basis="modelled", wasted_j=270_000)


def report(busy=30.0, threads_per_core=1, energy=ENERGY, **fields):
    """A job with nothing wrong, unless told otherwise. `busy` is the mean number of CPUs in use."""
    usual = {"id": "1", "state": "COMPLETED", "elapsed_s": HOUR_S, "time_limit_s": 2 * HOUR_S, "nodes": 1, "cpus": 32}
    usual["request"] = Request(tasks=fields.get("tasks") or 1)
    fields = {**usual, "memory_bytes": 64 * GIB, "peak_memory_bytes": 56 * GIB, **fields}
    job = Job(cpu_time_s=None if busy is None else busy * fields["elapsed_s"], **fields)
    efficiency = None if busy is None else min(busy * threads_per_core / job.cpus, 1)
    return JobReport(job=job, energy=energy, cpu_efficiency=efficiency, threads_per_core=threads_per_core)


def advised(*reports, **rules):
    return advise(list(reports), Settings(rules=rules), sbatch_flags)[0]


def one(**fields):
    return advised(report(**fields))[0]


def agreeing(**fields):
    """The suggestion for three such runs."""
    return advised(*(report(id=id_, name="work", **fields) for id_ in "123"))[0].suggestion


def found(result):
    return {finding.rule for finding in result.findings}


def test_a_quarter_of_32_cpus_is_cut_to_10_keeps_its_memory_and_frees_capacity():
    (result, *_), explanations = advise([report(id=id_, name="a", busy=8) for id_ in "123"], Settings(), sbatch_flags)
    assert found(result) == set(explanations) == {"cpu-underuse"}
    assert (result.suggestion.flags, result.suggestion.runs) == ("--ntasks=1 --cpus-per-task=10 --mem=64G", 3)
    (finding,) = result.findings
    # Its 64 GB keep 16 cores of a node of 256 from others in any case.
    assert (finding.cpu_hours_freed, finding.saved_j) == (16, None)
    assert finding.saving_j == finding.freed_j == pytest.approx(270_000 * 16 / 24)


def test_fewer_runs_mean_more_headroom():
    def sized(*peaks_gb):
        runs = [report(id=str(at), name="a", busy=8, peak_memory_bytes=gb * GIB) for at, gb in enumerate(peaks_gb)]
        suggestion = advised(*runs)[0].suggestion
        return suggestion.cpus, suggestion.memory_bytes / GIB

    assert [sized(*[8] * count) for count in (1, 2, 3, 9)] == [(12, 16), (11, 13), (10, 10), (10, 10)]
    assert sized(8, 2, 2) == (10, 16), "runs that disagree count as one"


def test_a_cut_leaves_time_for_work_that_comes_in_bursts():
    # 8 of 32 CPUs on average can be all 32 for a quarter of the time, which on 10 takes 1.55 times as long.
    assert agreeing(busy=8, elapsed_s=10 * HOUR_S, time_limit_s=12 * HOUR_S).time_limit_s == 20 * HOUR_S
    assert agreeing(busy=8, elapsed_s=10 * HOUR_S, time_limit_s=20 * HOUR_S).time_limit_s is None


def test_a_sites_own_rule_is_held_to_what_the_family_needed(monkeypatch):
    def wanting(**wanted):
        monkeypatch.setattr(LowComputePower, "judge", lambda *_: Verdict("Ask for this.", **wanted))
        suggestion = one(busy=20).suggestion
        return suggestion and (suggestion.cpus, suggestion.memory_bytes, suggestion.time_limit_s)

    assert wanting(cpus=24, memory_bytes=128 * GIB) == (24, 128 * GIB, None)
    assert wanting(cpus=2, memory_bytes=GIB, time_limit_s=60) == (20, 56 * GIB, None)


@pytest.mark.parametrize(
    ("wasted_kwh", "fields", "rules"),
    [
        (0.1, {"busy": 20}, set()),
        (0.11, {"busy": 20}, {"partly-idle"}),
        (0.11, {"busy": 20, "elapsed_s": 60, "time_limit_s": 120}, {"partly-idle"}),
        (9, {"busy": 8}, {"cpu-underuse"}),
        (9, {"busy": 20, "peak_memory_bytes": GIB}, {"memory-underuse", "partly-idle"}),
    ],
)
def test_waste_above_the_floor_always_has_a_finding(wasted_kwh, fields, rules):
    energy = Energy(total_j=100 * 3.6e6, basis="modelled", wasted_j=wasted_kwh * 3.6e6)
    assert found(one(energy=energy, **fields)) == rules


def test_an_idle_job_on_one_cpu_is_not_told_to_ask_for_fewer():
    [finding] = [finding for finding in one(busy=0.1, cpus=1).findings if finding.rule == "cpu-underuse"]
    assert "cannot ask for fewer" in finding.message and "Find what it waits for" in finding.remedy


def test_the_turing_job_wastes_cpus_and_memory():
    result = one(
        busy=72_867 / 17_590,
        cpus=16,
        elapsed_s=17_590,
        time_limit_s=DAY_S,
        memory_bytes=32_768 * MIB,
        peak_memory_bytes=3_560 * MIB,
    )
    assert found(result) == {"cpu-underuse", "memory-underuse"}
    assert result.suggestion.flags == "--ntasks=1 --cpus-per-task=6 --mem=7G"


LONG = {"elapsed_s": DAY_S, "time_limit_s": 2 * DAY_S}


@pytest.mark.parametrize(
    ("fields", "rules"),
    [
        ({}, set()),
        ({"busy": 16}, set()),
        ({"busy": 15.9}, {"cpu-underuse"}),
        ({"busy": 0}, {"cpu-underuse"}),
        ({"busy": None, "peak_memory_bytes": None, "gpus": 4}, set()),
        ({"busy": 0, "elapsed_s": 599}, set()),
        ({"busy": 0, "elapsed_s": 600, "time_limit_s": 1200}, {"cpu-underuse"}),
        ({"busy": 0, "state": "RUNNING"}, set()),
        ({"busy": 0, "state": "RUNNING", "sampled_share": 1.0}, {"cpu-underuse"}),
        ({"busy": 0.49}, {"cpu-underuse"}),
        ({"busy": 0.5}, {"cpu-underuse", "low-concurrency"}),
        ({"busy": 1.05}, {"cpu-underuse", "low-concurrency"}),
        ({"busy": 1.06}, {"cpu-underuse"}),
        ({"busy": 1, "cpus": 2}, {"low-concurrency"}),
        ({"busy": 1, "cpus": 1}, set()),
        ({"busy": 1, "gpus": 1}, {"cpu-underuse"}),
        ({"busy": 1, "peak_cores": 4.0}, {"cpu-underuse"}),
        ({"busy": 1, "peak_cores": 1.01}, {"cpu-underuse", "low-concurrency"}),
        ({"busy": 0.98, "cpus": 2, "threads_per_core": 2}, set()),
        ({"busy": 15, "threads_per_core": 2}, set()),
        ({"peak_memory_bytes": 32 * GIB}, set()),
        ({"peak_memory_bytes": 31 * GIB}, {"memory-underuse"}),
        ({"peak_memory_bytes": 0}, set()),
        ({"peak_memory_bytes": GIB, "memory_bytes": 3 * GIB}, {"memory-underuse"}),
        ({"peak_memory_bytes": GIB + 1, "memory_bytes": 3 * GIB}, set()),
        ({"peak_memory_bytes": GIB, "state": "OUT_OF_MEMORY"}, {"out-of-memory"}),
        ({"peak_memory_bytes": GIB, "steps": (Step("0", state="OUT_OF_MEMORY"),)}, {"out-of-memory"}),
        ({"time_limit_s": DAY_S}, {"time-limit-overestimate"}),
        ({"time_limit_s": DAY_S, "state": "FAILED"}, set()),
        ({"time_limit_s": DAY_S, "attempt": 1}, set()),
        ({"time_limit_s": None}, set()),
        ({"state": "TIMEOUT"}, {"timeout"}),
        ({"gpus": 2, "gpu_utilization": 0.1}, {"gpu-underuse"}),
        ({"gpus": 2, "gpu_utilization": 0.25}, set()),
        ({"busy": 4, "cpus": 8, **LONG}, {"low-compute-power"}),
        ({"busy": 3.9, "cpus": 8, **LONG}, {"cpu-underuse"}),
        ({"busy": 9, "cpus": 9, **LONG}, set()),
        ({"busy": 8, "cpus": 8, "gpus": 1, **LONG}, set()),
        ({"busy": 8, "cpus": 8, "array_id": "1", **LONG}, set()),
        ({"busy": 8, "cpus": 8, "elapsed_s": DAY_S - 1}, set()),
    ],
)
def test_each_rule_fires_on_its_side_of_its_thresholds(fields, rules):
    assert found(one(**fields)) == rules


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({"busy": 1}, "--ntasks=1 --cpus-per-task=1 --mem=64G"),
        ({"busy": 1, "threads_per_core": 2}, "--ntasks=1 --cpus-per-task=2 --mem=64G"),
        ({"busy": 4, "peak_cores": 12.0}, "--ntasks=1 --cpus-per-task=12 --mem=64G"),
        ({"busy": 4, "peak_cores": 32.0}, None),
        ({"busy": 8, "tasks": 4}, "--nodes=1 --ntasks=4 --cpus-per-task=2 --mem=64G --time=05:00:00"),
        ({"busy": 8, "tasks": 32}, None),
        ({"peak_memory_bytes": 8 * GIB}, "--mem=10G"),
        ({"peak_memory_bytes": 8 * GIB, "state": "FAILED"}, None),
        ({"peak_memory_bytes": 8 * GIB, "nodes": 4, "request": None}, "--nodes=4 --mem=10G"),
        ({"state": "OUT_OF_MEMORY"}, "--mem=128G"),
        ({"state": "TIMEOUT", "time_limit_s": HOUR_S}, "--time=01:30:00"),
        ({"time_limit_s": DAY_S}, "--time=03:00:00"),
        ({"gpus": 4, "gpu_utilization": 0.2, "gpu_type": "a100"}, None),
        ({"gpus": 1, "gpu_utilization": 0.0}, None),
        ({"gpus": 1, "gpu_utilization": 0.0, "idle_gpus": True}, "--mem=64G --gres=none"),
        ({"gpus": 1, "gpu_utilization": 0.0, "idle_gpus": True, "peak_gpu_memory_bytes": GIB}, None),
    ],
)
def test_the_suggestion(fields, flags):
    suggestion = agreeing(**{"time_limit_s": 4 * HOUR_S} | fields)
    assert (suggestion and suggestion.flags) == flags


def test_nodes_without_a_record_are_idle_or_unmeasured_and_nothing_is_cut():
    (result,) = advised(
        replace(report(busy=36, cpus=720, nodes=20, unseen_nodes=19, peak_memory_bytes=GIB), cpu_efficiency=None)
    )
    (finding,) = result.findings
    assert finding.message == "The job used at least 5% of 720 CPUs. 19 nodes were idle or unmeasured."
    assert (result.suggestion.changes_request, finding.saving_j) == (False, None)
    assert "Samples from a collector" in result.suggestion.note


def tasks(*each, **common):
    return [report(id=f"7_{index}", array_id="7", **{**common, **own}) for index, own in enumerate(each)]


def test_short_tasks_are_judged_by_their_sum():
    results = advised(*tasks(*[{}] * 10, busy=8, elapsed_s=60, time_limit_s=120))
    assert [found(result) for result in results] == [{"cpu-underuse"}] * 10
    assert all(result.suggestion is results[0].suggestion for result in results)


def test_one_idle_task_does_not_mark_a_busy_array():
    assert not any(result.findings for result in advised(*tasks({"busy": 0}, {}, {})))


def test_an_array_is_sized_for_its_hungriest_task():
    results = advised(*tasks({"busy": 2, "peak_memory_bytes": 16 * GIB}, {"busy": 12, "peak_memory_bytes": GIB}))
    assert {(result.suggestion.cpus, result.suggestion.memory_bytes) for result in results} == {(18, 32 * GIB)}


def test_one_killed_task_stops_cuts_for_all_and_alone_is_marked():
    each = [{"state": "OUT_OF_MEMORY"}, {"state": "TIMEOUT"}, *[{}] * 30]
    results = advised(*tasks(*each, peak_memory_bytes=GIB, time_limit_s=DAY_S))
    assert [found(result) for result in results] == [{"out-of-memory"}, {"timeout"}, *[set()] * 30]


def test_a_task_with_unknown_use_gets_no_finding_from_its_siblings():
    results = advised(*tasks({"busy": 2}, {"busy": 2}, {"busy": None}))
    assert [bool(result.findings) for result in results] == [True, True, False]


def test_an_array_still_under_way_keeps_its_time_limit():
    assert not any(result.findings for result in advised(*tasks({}, {"state": "RUNNING"}, time_limit_s=DAY_S)))


@pytest.mark.slow
@given(
    busy_share=st.none() | st.floats(0, 1),
    node_cores=st.integers(1, 128),
    nodes=st.integers(1, 8),
    threads=st.sampled_from([1, 2]),
    tasks=st.none() | st.integers(1, 64),
    memory_share=st.floats(0, 1),
    elapsed_s=st.integers(600, DAY_S),
    state=st.sampled_from(["COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY"]),
)
def test_a_suggestion_covers_what_was_used_and_promises_no_more_than_was_drawn(
    busy_share, node_cores, nodes, threads, tasks, memory_share, elapsed_s, state
):
    cpus = node_cores * nodes * threads
    busy = None if busy_share is None else busy_share * cpus
    peak_bytes = int(memory_share * 64 * GIB)
    result = one(
        busy=busy,
        cpus=cpus,
        nodes=nodes,
        tasks=tasks,
        threads_per_core=threads,
        peak_memory_bytes=peak_bytes,
        elapsed_s=elapsed_s,
        time_limit_s=DAY_S,
        state=state,
    )
    suggestion = result.suggestion or Suggestion()
    if suggestion.cpus is not None:
        assert busy / 1.05 <= suggestion.cpus / threads < cpus / threads
    if suggestion.memory_bytes is not None:
        assert suggestion.memory_bytes > (64 * GIB if state == "OUT_OF_MEMORY" else peak_bytes)
    if suggestion.time_limit_s is not None:
        assert suggestion.time_limit_s > (DAY_S if state == "TIMEOUT" else elapsed_s)
    assert sum(finding.saving_j or 0 for finding in result.findings) <= ENERGY.total_j * (1 + 1e-9)


def test_an_array_of_short_tasks_and_a_job_of_short_steps():
    assert found(advised(*tasks(*[{}] * 20, elapsed_s=60, time_limit_s=120))[0]) == {"short-tasks"}
    assert found(advised(*tasks(*[{}] * 20, elapsed_s=120, time_limit_s=240))[0]) == set()
    assert found(one(steps=tuple(Step(str(index), elapsed_s=2) for index in range(100)))) == {"short-tasks"}


def test_failures_in_a_row_are_judged_by_their_sum_and_a_success_ends_the_row():
    states = ["FAILED", "FAILED", "COMPLETED", "FAILED", "FAILED", "FAILED"]
    runs = [
        report(id=str(at), name="fit", state=state, start_s=at, elapsed_s=300, time_limit_s=600)
        for at, state in enumerate(states)
    ]
    assert [found(result) for result in advised(*runs)] == [set()] * 3 + [{"repeated-failure"}] * 3
    results = advised(*tasks(*[{"state": "FAILED"}] * 3, {}))
    assert [found(result) for result in results] == [{"repeated-failure"}] * 3 + [set()]


@pytest.mark.parametrize(
    ("fields", "is_idle"),
    [
        ({"name": "sys/dashboard/sys/Jupyter"}, True),
        ({"name": "work", "programs": ("jupyter-noteboo",)}, True),
        ({"name": "work"}, False),
        ({"name": "bash", "busy": 1}, False),
        ({"name": "bash", "gpus": 1}, False),
        ({"name": "bash", "gpus": 1, "gpu_utilization": 0.0, "idle_gpus": True}, True),
    ],
)
def test_an_idle_session(fields, is_idle):
    assert ("interactive-idle" in found(one(**{"busy": 0.01, **fields}))) == is_idle


def test_unused_memory_has_the_baseline_of_the_share_that_it_blocks_at_stake():
    settings = settings_from({"hardware": [{"cores": 64, "memory_gb": 256, "idle_watts": 200, "max_watts": 840}]})
    (result,), _ = advise([report(peak_memory_bytes=16 * GIB)], settings, sbatch_flags)
    assert result.findings[0].at_stake_j == pytest.approx(48 / 256 * 200 * HOUR_S)
    assert result.findings[0].saving_j is None


def test_the_easiest_fix_comes_first():
    result = one(busy=0.01, name="bash", time_limit_s=DAY_S)
    assert [one.rule for one in result.findings] == ["cpu-underuse", "time-limit-overestimate", "interactive-idle"]


def test_a_partition_changes_only_the_keys_that_it_names():
    table = {"headroom": 1, "partitions": {"big": {"below": 0.7}, "debug": {"enabled": False}}}
    cases = ((20, "big"), (20, "main"), (8, "debug"), (8, "main"))
    jobs = [report(id=f"{name}{busy}", busy=busy, partition=name) for busy, name in cases]
    results = advised(*jobs, **{"cpu-underuse": table})
    assert [result.suggestion and result.suggestion.cpus for result in results] == [24, None, None, 9]


def test_thresholds_and_switches_are_settings():
    assert found(advised(report(busy=20), **{"cpu-underuse": {"below": 0.7}})[0]) == {"cpu-underuse"}
    assert found(advised(report(busy=1), **{"cpu-underuse": {"enabled": False}})[0]) == {"low-concurrency"}
    assert found(advised(report(busy=8, elapsed_s=5, time_limit_s=60), min_elapsed_s=0)[0]) == {"cpu-underuse"}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"cpu_underuse": {}}, "Did you mean cpu-underuse"),
        ({"min_elapsed": 1}, "Did you mean min_elapsed_s"),
        ({"timeout": {"enable": False}}, "Did you mean enabled"),
        ({"timeout": False}, "rules.timeout: Expected table"),
        ({"cpu-underuse": {"below": 50}}, "rules.cpu-underuse.below"),
        ({"cpu-underuse": {"headroom": 0.5}}, "rules.cpu-underuse.headroom"),
        ({"timeout": {"partitions": {"gpu": {"grwth": 2}}}}, "partitions.gpu.grwth is not a setting"),
        ({"timeout": {"partitions": ["gpu"]}}, "give each partition a table"),
        ({"site-metric": {"limits": [{"metric": "inlet_c"}]}}, "needs above or below"),
    ],
)
def test_wrong_settings_are_named(rules, message):
    with pytest.raises(SettingsError, match=message):
        advised(**rules)


def test_a_rule_that_fails_is_reported_once_and_the_others_go_on(monkeypatch, caplog):
    monkeypatch.setattr(Timeout, "judge", lambda *_: 1 / 0)
    assert [found(result) for result in advised(*(report(id=id_, busy=8, state="TIMEOUT") for id_ in "12"))] == [
        {"cpu-underuse"}
    ] * 2
    assert caplog.text.count("the rule timeout failed") == 1


def test_every_rule_and_threshold_is_documented():
    advice, reference = ((PROJECT / "docs" / page).read_text() for page in ("advice.md", "settings.md"))
    for name, rule in load_rulebook(Settings()).rules.items():
        assert f"| `{name}` | {rule.severity} |" in advice
        text = reference.partition(f"## `[rules.{name}]`")[2].partition("\n## ")[0]
        keys = [key for key in rule.__struct_fields__ if key != "enabled" and f"[rules.{name}.{key}]" not in reference]
        assert [key for key in keys if f"`{key}`" not in text] == [], name


def test_no_run_is_told_to_ask_for_less_of_what_its_family_ran_out_of():
    modest = [report(id=id_, name="sweep", peak_memory_bytes=GIB, time_limit_s=DAY_S, submit_s=9) for id_ in "123"]
    alone = advised(*modest)[0].suggestion
    assert alone.flags == "--mem=1280M --time=03:00:00"
    lost = [report(id=state, name="sweep", state=state, memory_bytes=GIB) for state in ("OUT_OF_MEMORY", "TIMEOUT")]
    assert not advised(*modest, *lost)[0].suggestion.changes_request
    assert advised(*modest, report(id="4", name="other", state="OUT_OF_MEMORY"))[0].suggestion == alone


def test_every_node_keeps_room_for_the_largest_rank(joulebook):
    listing = (
        "JobID|State|NNodes|AllocCPUS|NTasks|Elapsed|TotalCPU|AllocTRES|MaxRSS|TRESUsageInTot\n"
        "1|COMPLETED|4|4||01:00:00|04:00:00|cpu=4,mem=256G,node=4||\n"
        "1.0|COMPLETED|4|4|4|01:00:00|04:00:00|cpu=4,mem=256G,node=4|6G|mem=8G\n"
    )
    (job,) = json.loads(joulebook("report", "-", "--format", "json", input=listing).stdout)["jobs"]
    assert job["peak_memory_bytes"] == 8 * GIB
    assert job["suggestion"]["memory_bytes"] == 4 * 2 * 6 * GIB


def test_a_rule_whose_key_has_no_default_is_refused_by_name(monkeypatch):
    class Needy(Timeout, frozen=True, kw_only=True):
        most: int

    monkeypatch.setattr("joulebook.analyzer.advice.judging.load_plugin", lambda group, name: Needy)
    with pytest.raises(JoulebookError, match="must give most a default"):
        load_rulebook(Settings())


FAILURES = [report(id=str(at), name="fit", state="FAILED", start_s=at) for at in range(3)]
SHORT_TASKS = tasks(*[{}] * 20, elapsed_s=60, time_limit_s=120)
SHORT_STEPS = [report(steps=tuple(Step(str(index), elapsed_s=2) for index in range(100)))]


@pytest.mark.parametrize(
    ("rule", "table", "reports"),
    [
        ("gpu-underuse", {"below": 0.1}, [report(gpus=2, gpu_utilization=0.2)]),
        ("interactive-idle", {"max_mean_cores": 0.1}, [report(name="bash", busy=0.2)]),
        ("interactive-idle", {"max_gpu_utilization": 0}, [report(name="bash", busy=0, gpus=1, gpu_utilization=0.03)]),
        ("interactive-idle", {"min_elapsed_s": 2 * HOUR_S}, [report(name="bash", busy=0)]),
        ("interactive-idle", {"names": ["lab"]}, [report(name="bash", busy=0)]),
        ("interactive-idle", {"programs": ["lab"]}, [report(name="work", busy=0, programs=("rsession",))]),
        ("low-compute-power", {"max_cores": 4}, [report(busy=6, cpus=8, **LONG)]),
        ("low-compute-power", {"min_busy": 0.9}, [report(busy=6, cpus=8, **LONG)]),
        ("low-compute-power", {"min_elapsed_s": 2 * DAY_S}, [report(busy=6, cpus=8, **LONG)]),
        ("low-concurrency", {"min_mean_cores": 0.9}, [report(busy=0.8)]),
        ("low-concurrency", {"max_mean_cores": 0.7}, [report(busy=0.8)]),
        ("low-concurrency", {"max_peak_cores": 1.1}, [report(busy=0.8, peak_cores=1.2)]),
        ("memory-underuse", {"below": 0.1}, [report(peak_memory_bytes=16 * GIB)]),
        ("memory-underuse", {"min_unused_gb": 50}, [report(peak_memory_bytes=16 * GIB)]),
        ("repeated-failure", {"min_failures": 4}, FAILURES),
        ("repeated-failure", {"ignore_names": ["fit"]}, FAILURES),
        ("repeated-failure", {"min_share": 0.8}, tasks(*[{"state": "FAILED"}] * 3, {})),
        ("short-tasks", {"min_tasks": 21}, SHORT_TASKS),
        ("short-tasks", {"task_below_s": 60}, SHORT_TASKS),
        ("short-tasks", {"min_steps": 101}, SHORT_STEPS),
        ("short-tasks", {"step_below_s": 1}, SHORT_STEPS),
        ("time-limit-overestimate", {"below": 0.01}, [report(time_limit_s=DAY_S)]),
        ("time-limit-overestimate", {"min_unused_s": DAY_S}, [report(time_limit_s=DAY_S)]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else None,
)
def test_a_sites_threshold_spares_a_job_that_the_default_would_mark(rule, table, reports):
    assert rule in found(advised(*reports)[0])
    assert rule not in found(advised(*reports, **{rule: table})[0])


@pytest.mark.parametrize(
    ("table", "reports", "share"),
    [({"task_start_s": 30}, SHORT_TASKS, 30 / 60), ({"step_start_s": 9}, SHORT_STEPS, 100 * 9 / HOUR_S)],
)
def test_what_a_start_takes_sets_the_energy_at_stake(table, reports, share):
    (finding,) = advised(*reports, **{"short-tasks": table})[0].findings
    assert finding.at_stake_j == pytest.approx(share * ENERGY.total_j)


@pytest.mark.parametrize(
    ("rule", "table", "count", "fields", "flags"),
    [
        ("memory-underuse", {"headroom": 1.5}, 3, {"peak_memory_bytes": 8 * GIB}, "--mem=12G"),
        ("memory-underuse", {"uncertain_headroom": 3}, 1, {"peak_memory_bytes": 8 * GIB}, "--mem=24G"),
        ("out-of-memory", {"growth": 3}, 1, {"state": "OUT_OF_MEMORY"}, "--mem=192G"),
        ("timeout", {"growth": 4}, 1, {"state": "TIMEOUT", "time_limit_s": HOUR_S}, "--time=04:00:00"),
    ],
)
def test_a_sites_headroom_and_growth_size_the_advice(rule, table, count, fields, flags):
    reports = [report(id=str(at), name="work", **fields) for at in range(count)]
    assert advised(*reports, **{rule: table})[0].suggestion.flags == flags != advised(*reports)[0].suggestion.flags
