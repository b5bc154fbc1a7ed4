"""Families whose runs differ, so that what one of them shows would mislead about the others."""

import pytest

from joulebook.core.nodes import NodeInfo
from joulebook.core.units import HOUR_S
from joulebook.reports.summary import best_changes
from tests.support.sacct_rows import changes, job, only, reported, rules, script, shell, step

THE_NODE = {"hardware": [{"cores": 64, "memory_gb": 256, "idle_watts": 200, "max_watts": 840}]}
AT_ONCE = {"Submit": "2026-05-04T00:00:00"}


def run(job_id, hours, at, *, state="COMPLETED", rss="6G", busy=15, **fields):
    used = f"cpu={round(busy * hours)}:00:00,mem={rss}"
    return script(job_id, hours, rss, at=at, busy=busy, state=state, used=used, **fields)


def test_no_flag_repeats_a_memory_that_an_earlier_run_outgrew():
    rows = [*run(1, 10, 0, rss="110G", gb=128, busy=1, limit=48), *run(2, 2, 30, gb=8, busy=1, limit=48)]
    for entry in reported(*rows).jobs:
        assert not changes(entry) and "Job 1 may have needed more" in entry.suggestion.note


def test_no_flag_repeats_cpus_that_an_earlier_run_outgrew():
    def on_two_nodes(job_id, at, cpus):
        size = {"at": at, "cpus": cpus, "nodes": 2, "gb": 128, "busy": cpus - 0.1}
        return [job(job_id, 10, **size), shell(job_id, 10, at=at), step(f"{job_id}.0", 10, "1G", tasks=2, **size)]

    assert "--cpus-per-task=32" in only(*on_two_nodes(1, 0, 64)).suggestion.flags
    assert not any(map(changes, reported(*on_two_nodes(1, 0, 64), *on_two_nodes(2, 30, 4)).jobs))


def test_a_raise_names_no_nodes_where_an_earlier_run_had_more():
    rows = [job(1, 10, nodes=4, gb=64, busy=15), job(2, 2, at=30, nodes=2, gb=32, busy=15, state="OUT_OF_MEMORY")]
    suggestion = reported(*rows).jobs[0].suggestion
    assert (suggestion.flags, suggestion.words) == (None, "Ask for 32 GB of memory on each node.")


def test_a_run_whose_cut_the_others_stop_is_told_so():
    large, small = reported(*run(1, 10, 0, rss="60G"), *run(2, 10, 30)).jobs
    assert (large.suggestion, rules(small)) == (None, ["memory-underuse"])
    assert not changes(small) and "A job name for each size" in small.suggestion.note


def test_a_longer_limit_for_a_cut_is_checked_first_unless_the_partition_is_known_to_allow_it():
    serial = run(1, 10, 0, rss="60G", busy=1)
    assert only(*serial).suggestion.words.startswith("First check that its partition allows 1d 01h")
    granted = reported(*serial, *run(2, 10, 30, name="other", limit=48)).jobs[0]
    unlimited = only(*serial, nodes=[NodeInfo("n1", partitions=("main",))])
    for entry in (granted, unlimited):
        assert entry.suggestion.time_limit_s == 25 * HOUR_S
        assert "check that" not in f"{entry.suggestion.words} {entry.suggestion.note}".lower()


@pytest.mark.parametrize("form", ["{}", "7_{}"])
@pytest.mark.parametrize("killed", [0, 1, 2])
def test_a_timeout_in_a_sweep_that_takes_turns_is_no_chain(form, killed):
    states = [("TIMEOUT", 12) if at == killed else ("COMPLETED", 3) for at in range(4)]
    rows = [
        run(form.format(at + 1), hours, 13 * at + 1, state=state, **AT_ONCE) for at, (state, hours) in enumerate(states)
    ]
    entry = reported(*(one for own in rows for one in own)).jobs[killed]
    assert (entry.ending, "timeout" in rules(entry), entry.suggestion.flags) == (None, True, "--time=18:00:00")


def test_a_chains_last_and_spare_runs_leave_it_a_chain_with_its_limit():
    links = [run(at + 1, 12, 12 * at + 1, state="TIMEOUT", gb=8, **AT_ONCE) for at in range(2)]
    links += [run(3, 1, 25, gb=8, **AT_ONCE), run(4, 0.01, 26, gb=8, **AT_ONCE)]
    found = reported(*(one for own in links for one in own)).jobs
    assert [(entry.ending, entry.findings) for entry in found] == [("continued", ())] * 2 + [(None, ())] * 2


def test_chains_side_by_side_are_known_by_when_each_run_was_submitted():
    links = [run(at + 1, 12, at, state="TIMEOUT", gb=8) for at in (0, 5, 12, 17, 24, 29)]
    assert {entry.ending for entry in reported(*(one for own in links for one in own)).jobs} == {"continued"}


@pytest.mark.parametrize(("busy", "ending"), [(0.08, None), (0.001, "idled")])
def test_little_cpu_time_beside_unread_gpus_is_no_proof_of_idling(busy, ending):
    held = {"AllocTRES": "cpu=16,mem=64G,node=1,gres/gpu=4"}
    rows = script(1, 12, "60G", busy=busy, state="TIMEOUT", used="cpu=00:00:01,gres/gpuutil=0", **held)
    assert only(*rows).ending == ending


def test_half_a_node_that_was_given_whole_is_no_pair_of_threads():
    whole = only(*run(1, 10, 0, rss="60G", cpus=64, busy=31, ReqCPUS=32), **THE_NODE)
    assert (whole.cpu_efficiency, whole.energy.total_j) == pytest.approx((31 / 64, 510 * 10 * HOUR_S))
    threads = only(*run(1, 10, 0, rss="60G", cpus=32, busy=16, ReqCPUS=16), **THE_NODE)
    assert (threads.cpu_efficiency, threads.energy.total_j) == pytest.approx((1, 840 / 4 * 10 * HOUR_S))


@pytest.mark.parametrize(("rss", "flags"), [("6G", "--mem=10G"), ("3G", None)])
def test_memory_is_cut_after_a_kill_once_later_runs_have_gone_past_its_mark(rss, flags):
    later = [one for at in (1, 2, 3) for one in run(at + 1, 10, 20 * at, rss=rss, gb=240)]
    killed = run(1, 1, 0, rss="4G", gb=4, state="OUT_OF_MEMORY")
    assert reported(*killed, *later).jobs[-1].suggestion.flags == flags
    assert not changes(reported(*killed, *later[:4]).jobs[-1])


def test_a_kill_that_a_new_request_has_ended_does_not_lead_the_report():
    big = {"cpus": 64, "busy": 40}
    report = reported(*run(1, 10, 0, state="OUT_OF_MEMORY", **big), *run(2, 10, 30, rss="100G", gb=128, **big))
    assert rules(report.jobs[0]) == ["out-of-memory", "partly-idle"]
    (change,) = best_changes(report, 3)
    assert [finding.rule for finding in change.findings] == ["partly-idle"]
