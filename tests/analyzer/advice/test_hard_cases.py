"""Records on which advice from a single number breaks the job, or misleads. Each is read as `report` reads it."""

import json

import pytest

from joulebook.analyzer.analysis import analyse
from joulebook.analyzer.footprint import total
from joulebook.analyzer.needs import needs_of
from joulebook.core.jobs import JobQuery
from joulebook.core.nodes import NodeInfo
from joulebook.core.settings import settings_from
from joulebook.core.units import DAY_S, GIB, HOUR_S, MIB
from joulebook.managers.lookup import flag_writer
from joulebook.reports.summary import best_changes
from tests.support.needs import shared
from tests.support.sacct_rows import FIRST, changes, job, only, reported, rules, script, shell, step
from tests.support.slurm_dumps import dump, read_file

FOX = (
    "JobID,JobIDRaw,User,Account,State,Start,End,AveCPU,AveDiskRead,AveDiskWrite,AveRSS,AveVMSize,ElapsedRaw,ExitCode,"
    "Layout,MaxRSS,MaxVMSize,MinCPU,ReqCPUS,ReqMem,ReqNodes,Reservation,Submit,Suspended,SystemCPU,TimelimitRaw,"
    "UserCPU,NodeList,Partition,AllocTRES,Priority,JobName"
)


def farm(rss, *, gb=64, count=16, cpus=16, **fields):
    steps = [step(f"1.{at}", 10, rss, cpus=1, gb=gb // cpus, busy=1, **fields) for at in range(count)]
    return [job(1, 10, gb=gb, cpus=cpus), shell(1, 10, gb=gb, cpus=cpus), *steps]


def test_steps_side_by_side_add_up():
    entry = only(*farm("3500M"))
    assert entry.job.peak_memory_bytes == 16 * 3500 * MIB
    assert (rules(entry), entry.suggestion) == ([], None)


def test_steps_one_after_another_do_not():
    steps = [step(f"1.{at}", 2, "3500M", at=2 * at, busy=16) for at in range(5)]
    entry = only(job(1, 10), shell(1, 10), *steps)
    assert (entry.job.peak_memory_bytes, entry.suggestion.flags) == (3500 * MIB, "--mem=7G")


def test_steps_without_times_may_all_have_run_at_once():
    rows = [job(1, 10), shell(1, 10), *(step(f"1.{at}", 2, "3500M", busy=16) for at in range(5))]
    entry = only(*({key: value for key, value in one.items() if key not in ("Start", "End")} for one in rows))
    assert (entry.job.peak_memory_bytes, needs_of(entry).node_memory_bytes.most) == (3500 * MIB, 5 * 3500 * MIB)


def test_steps_on_different_nodes_add_up_for_the_job_and_not_for_a_node():
    steps = [step(f"1.{at}", 10, "20G", cpus=8, gb=32, busy=8, NodeList=f"n{at + 1}") for at in range(2)]
    entry = only(job(1, 10, nodes=2), shell(1, 10, cpus=8, gb=32), *steps)
    assert (entry.job.peak_memory_bytes, needs_of(entry).node_memory_bytes.most) == (40 * GIB, 20 * GIB)


def test_a_farm_keeps_its_memory_in_a_form_that_only_its_script_shows():
    entry = only(*farm("100M", count=4))
    assert entry.suggestion.flags == "--nodes=1 --ntasks=4 --cpus-per-task=1"
    assert entry.suggestion.memory_bytes is None and "only the script shows" in entry.suggestion.note


@pytest.mark.parametrize("state", ["FAILED", "COMPLETED"])
def test_a_step_that_ran_out_of_memory_raises_it_however_the_script_ends(state):
    killed = step("1.0", 10, "200M", tasks=32, cpus=32, nodes=2, busy=31, state="OUT_OF_MEMORY")
    entry = only(job(1, 10, cpus=32, nodes=2, state=state), shell(1, 10, gb=32, state=state), killed)
    assert rules(entry) == ["out-of-memory"] and entry.suggestion.flags.endswith("--mem=64G")


def test_only_the_killed_steps_of_a_job_that_completed_are_lost():
    rows = farm("3500M", count=4, cpus=4)
    entry = only(*rows[:-1], rows[-1] | {"State": "OUT_OF_MEMORY"})
    assert entry.findings[0].saving_j == pytest.approx(entry.energy.total_j / 4)


def test_a_script_that_goes_on_after_its_step_died_has_not_come_to_its_end():
    entry = only(job(1, 10), shell(1, 10), step("1.0", 10, "1G", busy=1, state="FAILED"))
    assert not changes(entry) and "with all its steps" in entry.suggestion.note


def test_ranks_that_cannot_be_told_from_threads_get_a_number_in_words():
    suggestion = only(*script(1, 10, "40G", busy=12.8, cpus=32)).suggestion
    assert (suggestion.cpus, suggestion.flags) == (19, "--time=16:00:00")
    assert "Ask for 19 CPUs and 64 GB" in suggestion.words


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ("-c 32", "--ntasks=1 --cpus-per-task=19 --mem=64G"),
        ("--ntasks=4 -c8 --mem-per-cpu=2G", "--nodes=1 --ntasks=4 --cpus-per-task=4 --mem-per-cpu=4G"),
        ("-n 32", None),
    ],
)
def test_the_submit_line_can_show_the_jobs_own_form(options, flags):
    entry = only(*script(1, 2, "40G", busy=12.8, cpus=32, limit=9, SubmitLine=f"sbatch {options} --wrap mpirun -n 2 a"))
    assert entry.suggestion.flags == flags


def test_the_daemons_of_mpirun_are_not_its_ranks():
    daemons = step("1.0", 10, "1G", cpus=32, busy=4, JobName="orted", NodeList="n2")
    entry = only(job(1, 10, cpus=64, nodes=2), step("1.batch", 10, "1G", cpus=32, busy=4), daemons)
    assert entry.suggestion.cpus is None and "--ntasks" not in entry.suggestion.flags


def test_a_daemon_of_mpirun_does_not_need_all_the_memory_that_it_was_given():
    daemon = step("1.0", 10, "1G", cpus=32, gb=32, busy=31, JobName="orted", NodeList="n2")
    entry = only(job(1, 10, cpus=64, nodes=2), step("1.batch", 10, "1G", cpus=32, gb=32, busy=31), daemon)
    assert entry.suggestion.memory_bytes <= 8 * GIB


def test_one_short_step_on_every_node_does_not_show_ranks_that_were_started_over_ssh():
    hostname = step("1.0", 1 / 3600, "1M", tasks=4, cpus=64, nodes=4, busy=0)
    entry = only(job(1, 10, cpus=64, nodes=4), step("1.batch", 10, "2G", busy=16), hostname)
    assert (entry.job.unseen_nodes, entry.cpu_efficiency, entry.energy.wasted_j) == (3, None, None)
    assert not changes(entry) and "3 nodes were idle or unmeasured" in entry.findings[0].message


def test_phases_count_at_their_peak():
    phases = [step("1.0", 8, "40G", cpus=32, busy=1), step("1.1", 2, "40G", at=8, cpus=32, busy=32)]
    entry = only(job(1, 10, cpus=32), shell(1, 10, cpus=32), *phases)
    assert not changes(entry) and rules(entry) == ["cpu-underuse"]
    assert entry.findings[0].remedy.startswith("Split it")


def test_the_least_busy_task_shows_how_uneven_ranks_can_be():
    def limit_s(**cells):
        ranks = step("1.0", 10, "8G", tasks=8, cpus=64, busy=8, **cells)
        return only(job(1, 10, cpus=64), shell(1, 10, cpus=64), ranks).suggestion.time_limit_s

    assert (limit_s(MinCPU="10:00:00"), limit_s()) == (24 * HOUR_S, 100 * HOUR_S)


@pytest.mark.parametrize("state", ["TIMEOUT", "CANCELLED", "OUT_OF_MEMORY"])
def test_the_children_of_a_killed_step_count_where_they_were_polled_and_are_unknown_elsewhere(state):
    polled = only(*script(1, 8, "60G", busy=0.001, cpus=20, state=state, used="cpu=6-11:33:20,mem=60G"))
    assert polled.cpu_efficiency == pytest.approx(0.972, abs=0.001)
    unpolled = only(*script(1, 8, "60G", busy=0.001, cpus=20, state=state))
    assert (unpolled.cpu_efficiency, unpolled.energy.wasted_j) == (None, None)
    assert "cpu-underuse" not in rules(unpolled) and not (unpolled.suggestion and unpolled.suggestion.cpus)


def timeouts(*starts_h, busy=63, **fields):
    return [
        one
        for at in starts_h
        for one in script(at + 1, 24, "6G", at=at, busy=busy, cpus=64, gb=8, limit=24, state="TIMEOUT", **fields)
    ]


def test_a_chain_of_checkpointed_runs_is_no_failure_and_no_saving():
    report = reported(*timeouts(0, 24, 48, 72, 96, 120))
    assert {(entry.ending, entry.findings, entry.suggestion) for entry in report.jobs} == {("continued", (), None)}
    assert total(report.jobs).failed_jobs == 0
    assert only(*timeouts(0, 24, 48), query=JobQuery(ids=("25",))).ending == "continued"


def test_timeouts_side_by_side_are_no_chain_and_no_known_saving():
    for entry in reported(*timeouts(0, 1, 2, 30, 31, 32)).jobs:
        (finding,) = entry.findings
        assert (finding.rule, finding.saving_j, entry.suggestion.flags) == ("timeout", None, "--time=1-12:00:00")


def test_a_timeout_is_a_saving_where_a_later_run_did_its_work_again():
    lost, _ = reported(*timeouts(0), *script(99, 30, "6G", at=40, busy=63, cpus=64, gb=8, limit=36)).jobs
    (finding,) = lost.findings
    assert (lost.ending, finding.saving_j) == ("repeated", lost.energy.total_j)
    assert finding.saved_j + finding.freed_j == pytest.approx(finding.saving_j) and finding.saved_j > 0


def test_a_change_that_has_been_made_is_not_among_those_to_make():
    killed = script(1, 10, "9G", busy=16, state="OUT_OF_MEMORY")
    assert len(best_changes(reported(*killed), 3)) == 1
    assert best_changes(reported(*killed, *script(2, 10, "99G", at=20, busy=16, gb=128)), 3) == []


def test_a_run_that_idled_until_its_limit_is_not_told_to_ask_for_more_time():
    entry = only(*timeouts(0, busy=0.001, used="cpu=00:01:26,mem=6G"))
    finding = entry.findings[0]
    assert (entry.ending, changes(entry), finding.rule, finding.saving_j) == ("idled", False, "timeout", None)
    assert "only let it idle for longer" in finding.remedy


def test_a_session_that_lasts_until_its_limit_has_not_failed():
    entry = only(*timeouts(0, name="jupyter"))
    assert (rules(entry), total([entry]).failed_jobs) == ([], 0)


def on_gpus(job_id, kind, percent):
    used = f"cpu=150:00:00,mem=60G,gres/gpuutil={percent},gres/gpumem={percent}M"
    rows = script(job_id, 10, "60G", busy=15, name=f"train{job_id}", used=used)
    return [one | {"AllocTRES": f"{one['AllocTRES']},gres/gpu:{kind}=1,gres/gpu=1"} for one in rows]


def test_a_gpu_that_reads_zero_is_unknown_unless_its_type_has_a_reading():
    unread, idle, _ = reported(*on_gpus(1, "p100", 0), *on_gpus(2, "a100", 0), *on_gpus(3, "a100", 90)).jobs
    assert (unread.job.gpu_utilization, unread.energy.wasted_gpu_j, unread.suggestion) == (None, None, None)
    assert (idle.job.gpu_utilization, idle.suggestion.gpus) == (0, 0)


@pytest.mark.slow
def test_a_database_learns_that_a_type_of_gpu_can_be_read(joulebook, tmp_path):
    def after_importing(rows):
        assert joulebook("import", "-", "--db", tmp_path / "a.db", input=dump(*rows)).returncode == 0
        done = joulebook("report", "--db", tmp_path / "a.db", "--format", "json")
        return {one["id"]: one["suggestion"]["gpus"] for one in json.loads(done.stdout)["jobs"]}

    assert after_importing(on_gpus(1, "a100", 0)) == {"1": None}
    assert after_importing(on_gpus(2, "a100", 90)) == {"1": 0, "2": None}
    assert after_importing([*on_gpus(3, "a100", 0), *on_gpus(4, "p100", 0)]) == {"1": 0, "2": None, "3": 0, "4": None}


@pytest.mark.parametrize(("busy", "cpus"), [(15.9, None), (4, 6), (7.9, 11)])
def test_a_job_that_got_both_threads_of_its_cores_is_judged_by_its_request(busy, cpus):
    entry = only(*script(1, 10, "60G", busy=busy, cpus=32, ReqCPUS=16))
    assert entry.cpu_efficiency == pytest.approx(busy / 16)
    assert (entry.suggestion and entry.suggestion.cpus) == cpus


@pytest.mark.parametrize(("asked", "cpus"), [(1, None), (8, None), (24, 12)])
def test_a_job_on_a_whole_node_is_told_to_give_it_up_and_never_to_cut_to_more_than_it_asked(asked, cpus):
    suggestion = only(*script(1, 10, "60G", busy=8, cpus=64, ReqCPUS=asked)).suggestion
    assert suggestion.cpus == cpus and "--exclusive, remove it, and ask for 12 CPUs" in suggestion.words


def test_a_record_that_contradicts_itself_gives_no_cut_in_memory():
    listing = read_file(shared("data/sacct/sonar-fox/sacct_2025-09.txt"), columns=FOX)
    settings = settings_from({"manager": {"kind": "none"}})
    (entry,) = analyse(listing, settings, query=JobQuery(ids=("1955319",)), flags=flag_writer(settings)).jobs
    assert (entry.job.peak_memory_bytes, entry.suggestion.memory_bytes) == (None, None)
    assert "more on average" in entry.job.notes[0]


def test_a_small_run_has_the_flags_of_its_whole_family_whatever_the_filter():
    size = {"busy": 16, "gb": 512, "limit": 120}
    rows = [*script(1, 20, "110G", **size), *script(2, 0.5, "4G", at=5000, **size)]
    for query in (JobQuery(ids=("2",)), JobQuery(since_s=FIRST.timestamp() + 100 * DAY_S)):
        suggestion = only(*rows, query=query).suggestion
        assert (suggestion.flags, suggestion.runs) == ("--mem=220G", 2)


NODES = [
    NodeInfo("n1", cores=64, memory_bytes=250 * GIB, partitions=("main",), time_limits_s=(("main", DAY_S),)),
    NodeInfo("m1", cores=64, memory_bytes=1000 * GIB, partitions=("big",), time_limits_s=(("big", 7 * DAY_S),)),
]


def test_a_raise_that_does_not_fit_says_what_does():
    def raised(gb, **options):
        return only(*script(1, 10, "9G", busy=16, gb=gb, state="OUT_OF_MEMORY"), **options).suggestion

    assert raised(240, nodes=NODES).flags is None
    assert "480 GB does not fit" in (note := raised(240, nodes=NODES).note) and "partition big allows" in note
    assert raised(160, nodes=NODES).flags == "--mem=250G"
    described = raised(240, hardware=[{"cores": 64, "memory_gb": 256}])
    assert described.flags is None and "more nodes" in described.note
    late = only(*timeouts(0), nodes=NODES).suggestion
    assert late.flags is None and "allows 1d 00h. The partition big allows 7d 00h." in late.note
    capped = only(*timeouts(0), rules={"timeout": {"max_limit_s": 30 * HOUR_S}}).suggestion
    assert capped.flags == "--time=1-06:00:00" and "Write checkpoints" in capped.note


def test_a_cut_in_cpus_stops_where_the_run_might_outlast_the_partitions_limit():
    rows = [job(1, 15, cpus=32, limit=24), shell(1, 15, cpus=32), step("1.0", 15, "60G", cpus=32, busy=1)]
    assert only(*rows).suggestion.flags == "--ntasks=1 --cpus-per-task=1 --mem=64G --time=1-13:00:00"
    assert only(*rows, nodes=NODES).suggestion.flags == "--ntasks=1 --cpus-per-task=4 --mem=64G"


@pytest.mark.parametrize(("cpus", "script_cpus", "memory_bytes"), [(1, 1, 8 * GIB), (4, 4, 8 * GIB), (4, 2, None)])
def test_memory_for_each_node_is_known_where_other_columns_show_one_node(cpus, script_cpus, memory_bytes):
    cells = {"State": "COMPLETED", "Elapsed": "01:00:00", "ReqMem": "8Gn"}
    entry = only({"JobID": 1, "NCPUS": cpus, **cells}, {"JobID": "1.batch", "NCPUS": script_cpus, **cells})
    assert entry.job.memory_bytes == memory_bytes


@pytest.mark.slow
def test_a_job_on_one_cpu_gets_a_remedy_that_it_can_follow(joulebook):
    shown = " ".join(joulebook("report", "-", input=dump(*script(1, 10, "60G", busy=0.2, cpus=1))).stdout.split())
    assert "Find what it waits for" in shown and "fewer CPUs" not in shown and "as many CPUs" not in shown


def test_a_peak_that_may_be_page_cache_says_so():
    listing = read_file(shared("lab/slurm/captures/24.11-cgroup-v2/sacct-ALL.psv"))
    assert [one.id for one in listing.jobs if any("page cache" in note for note in one.notes)] == ["2"]
    before_v2 = script(1, 1, "900M", busy=1, used="cpu=01:00:00,fs/disk=943731071,mem=900M,vmem=901M")
    assert only(*before_v2).job.notes == ()


def test_the_first_changes_on_a_real_dump_are_not_its_timeouts():
    listing = read_file(shared("data/sacct/sonar-fox/sacct_2025-09.txt"), columns=FOX)
    settings = settings_from({"manager": {"kind": "none"}})
    first = best_changes(analyse(listing, settings, flags=flag_writer(settings)), 3)
    assert [(one.findings[0].rule, one.example.ending) for one in first] == [
        ("out-of-memory", None),
        ("timeout", "idled"),
        ("cpu-underuse", "closed"),
    ]
    assert not any(one.suggestion.time_limit_s for one in first)
