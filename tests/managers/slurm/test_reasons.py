from pathlib import Path

import pytest

from joulebook.core.jobs import Job, Wait
from joulebook.managers.slurm.feeds import CommandFeed
from joulebook.managers.slurm.reasons import wait_reason
from tests.support.contract import stand_in

# The codes of Slurm 22.05 and of its development branch after 26.05, less those of jobs that have ended.
CODES = Path(__file__).with_name("pending_reasons.txt").read_text().split()
SENTENCES = {
    "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions": None,
    "ReqNodeNotAvail, UnavailableNodes:n[1-2]": None,
    "ReqNodeNotAvail, Reserved for maintenance": True,
    "launch failed requeued held": False,
    "job_requeued_in_held_state": False,
    "Reservation night_run was deleted": False,
    "Job's QOS not permitted to use this partition (main allows a not b)": False,
}


def pending(wait=None, **facts):
    facts = {"user": "alice", "account": "physics", "partition": "main", "cpus": 4, "time_limit_s": 3600} | facts
    return Job(id=facts.pop("id", "7"), state="PENDING", wait=wait, **facts)


def told(wait, **facts):
    return wait_reason(pending(wait, **facts), wait)


def test_every_code_has_words_of_its_own():
    unknown = told(Wait("SomethingNew")).text
    assert [code for code in [*CODES, *SENTENCES] if told(Wait(code)).text == unknown] == []
    assert {code: told(Wait(code)).waiting_helps for code in SENTENCES} == SENTENCES
    assert {code for code in CODES if told(Wait(code)).kind == "turn"} == {"None", "Priority"}


@pytest.mark.parametrize(
    ("code", "limit", "helps"),
    [
        ("QOSMaxCpuPerUserLimit", 4, True),
        ("QOSMaxCpuPerUserLimit", 3, False),
        ("QOSMaxCpuPerUserLimit", None, None),
        ("MaxJobsPerAccount", 1, True),
        ("AssocMaxJobsLimit", 0, False),
        ("AssocGrpCPURunMinutesLimit", 4 * 3600, True),
        ("AssocGrpCPURunMinutesLimit", 4 * 3600 - 60, False),
        ("AssocGrpBillingMinutes", None, None),
        ("AssocMaxGRESPerNode", None, False),
    ],
)
def test_waiting_helps_only_where_the_job_alone_is_within_the_limit(code, limit, helps):
    assert told(Wait(code, limit=limit)).waiting_helps is helps


def test_no_start_is_promised_to_a_job_whose_whole_nodes_may_exceed_the_limit():
    assert told(Wait("QOSMaxCpuPerUserLimit", limit=4), exclusive=True).waiting_helps is None


def test_a_job_in_several_partitions_is_stuck_only_if_none_takes_it():
    limits_s = (None, 3600, 1800)
    answers = [told(Wait("PartitionTimeLimit", limit=limit_s), partition="a,b") for limit_s in limits_s]
    assert [answer.waiting_helps for answer in answers] == [None, None, False]


def test_a_range_of_tasks_is_quoted_for_the_shell():
    assert told(Wait("JobHeldUser"), id="7_[1-3,9%2]").command == "scontrol release '7_[1-3,9]'"


def test_limits_are_read_once_only_when_needed_and_may_be_out_of_reach(tmp_path, monkeypatch):
    stand_in(tmp_path, "scontrol", "print('ClusterName = lab')")
    stand_in(tmp_path, "sacctmgr", f"print(file=open({str(tmp_path / 'asked')!r}, 'a')); raise SystemExit('down')")
    monkeypatch.setenv("PATH", str(tmp_path))
    feed, limited = CommandFeed(), [pending(Wait("AssocGrpCpuLimit"))] * 3
    feed.with_limits([pending(Wait("Priority")), pending()])
    assert not (tmp_path / "asked").exists()
    assert feed.with_limits(limited) == feed.with_limits(limited) == limited
    assert (tmp_path / "asked").read_text() == "\n"
