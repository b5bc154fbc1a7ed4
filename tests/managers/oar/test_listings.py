import io
import json
from datetime import UTC
from pathlib import Path

import pytest

from joulebook.core.errors import InputError
from joulebook.core.jobs import Job
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.managers.lookup import manager_reason
from joulebook.managers.oar.jobs import Request, requests_in
from joulebook.managers.oar.manager import Oar
from joulebook.managers.oar.records import Inventory, Options, resource_of
from joulebook.managers.protocol import ReadOptions, Source
from tests.support import needs

CAPTURES = Path(__file__).with_name("captures")
T = 1_700_000_000


def captured(name):
    return (CAPTURES / f"{name}.json").read_bytes()


def read(*files):
    sources = [Source("saved", io.BytesIO(data)) for data in files]
    return Oar(Settings()).read_listings(sources, ReadOptions(zone=UTC))


def by_id(*files):
    return {job.id: job for job in read(*files).jobs}


def record(job_id=1, events=(), **changes):
    job = {"Job_Id": job_id, "state": "Terminated", "submissionTime": T, "startTime": T + 10, "stopTime": T + 110}
    job |= {"assigned_resources": [1], "assigned_network_address": ["n1.example.org"], "array_index": 1}
    job["events"] = [{"type": kind, "date": T + after_s, "description": ""} for kind, after_s in events]
    return json.dumps({job_id: job | changes}).encode()


@pytest.mark.parametrize("form", ["oarstat-2", "rest-2", "oarstat-3", "rest-3"])
def test_every_form_gives_the_same_inner_job(form):
    jobs = by_id(captured(form))
    inner, box = jobs["5"], jobs["3"]
    assert (inner.parent, box.parent) == (box.key, None)
    assert (inner.user, inner.account, inner.partition, inner.state) == ("bob", "physics", "default", "COMPLETED")
    assert (inner.cpus, inner.gpus, inner.elapsed_s, inner.time_limit_s) == (2, 1, 6, 300)
    assert (jobs["9"].state, jobs["9"].blocked) == ("PENDING", True)


@pytest.mark.parametrize("nodes", ["oarnodes-2", "oarnodes-3"])
def test_the_resources_give_a_job_its_share_of_gpus(nodes):
    assert Oar(Settings()).recognises(captured(nodes))
    listing = read(captured("oarstat-2"), captured(nodes))
    assert [(job.gpus, job.gpu_type) for job in listing.jobs if job.id in "36"] == [(2, "A100"), (0.5, "A100")]
    assert listing.notes == [] and "oarnodes -J" in read(captured("oarstat-2")).notes[0]
    with pytest.raises(InputError, match="no jobs"):
        read(captured(nodes))


def test_resources_that_are_no_part_of_a_node_or_are_another_clusters_are_not_counted():
    def table(*rows):
        return json.dumps([{"id": at + 1} | row for at, row in enumerate(rows)]).encode()

    licence = table({"network_address": "n1"}, {"network_address": "", "type": "licence"})
    assert by_id(record(assigned_resources=[1, 2]), licence)["1"].cpus == 1
    job = by_id(record(), table({"network_address": "other", "gpu": 1}))["1"]
    assert (job.node_list, job.gpus) == ("n1", None)


def test_a_resubmission_is_no_array():
    jobs = by_id(captured("oarstat-2"))
    assert [jobs[job_id].array_id for job_id in "24567"] == [None, None, None, "6", "6"]
    assert jobs["4"].notes == ("It is job 2, submitted again.",)
    first = record(array_id=1, array_index=None)
    for submit_s, array_id in ((T, "1"), (T + 110, None)):
        second = record(2, array_id=1, array_index=None, submissionTime=submit_s, startTime=T + 110)
        assert by_id(first, second)["2"].array_id == array_id


def test_a_dependency_blocks_only_until_it_is_met():
    waiting = record(2, state="Waiting", dependencies=[1])
    assert by_id(record(state="Running", stopTime=0), waiting)["2"].blocked
    assert not by_id(record(), waiting)["2"].blocked
    assert by_id(captured("oarstat-3"))["12"].blocked


@pytest.mark.parametrize(
    ("changes", "state", "exit_code"),
    [
        ({"exit_code": 768}, "FAILED", 3),
        ({"exit_code": 9}, "FAILED", 137),
        ({"state": "Error", "events": [("WALLTIME", 20), ("FRAG_JOB_REQUEST", 30)]}, "CANCELLED", None),
        ({"state": "Error", "events": [("PING_CHECKER_NODE_SUSPECTED", 10)]}, "NODE_FAIL", None),
        ({"state": "Launching", "stopTime": 0}, "CONFIGURING", None),
    ],
)
def test_states(changes, state, exit_code):
    job = by_id(record(**changes))["1"]
    assert (job.state, job.exit_code) == (state, exit_code)


def test_a_suspension_is_not_elapsed_time():
    events = [("HOLD_RUNNING_JOB", 2), ("RESUME_JOB", 5), ("HOLD_RUNNING_JOB", 30), ("RESUME_JOB", 70)]
    job = by_id(record(events=events))["1"]
    assert (job.elapsed_s, job.suspended_s) == (60, 40)


def test_a_named_container_is_the_one_that_ran_at_the_time():
    later = {"startTime": T + 200, "stopTime": T + 300}
    boxes = record(1, types=["container=box"]), record(2, types=["container=box"], **later)
    jobs = by_id(*boxes, record(3, types=["inner=box"], stopTime=T + 150), record(4, types=["inner=box"], **later))
    assert (jobs["3"].parent, jobs["4"].parent) == (jobs["1"].key, jobs["2"].key)
    assert jobs["3"].notes == ("It ran for 40 s longer than its container.",)


def test_the_latest_record_counts_in_either_order():
    folder = needs.shared("lab/captures/oar")
    files = [(folder / f"{name}.json").read_bytes() for name in ("oarstat", "oarstat_finished", "oarstat_full")]
    assert read(*files).jobs == read(*files[::-1]).jobs
    assert [(job.state, job.elapsed_s) for job in read(*files).jobs] == [
        ("COMPLETED", 12),
        ("FAILED", 0),
        ("COMPLETED", 0),
    ]
    assert [job.state for job in read(files[0]).jobs] == ["RUNNING", "PENDING", "PENDING"]


def test_one_page_of_many_says_so():
    assert "3 of the 12 jobs" in read(captured("rest-2")).notes[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-l /nodes=2,walltime=2", [Request(2, 8, None, 7200)]),
        ("-l \"{type = 'default'}/host=2/gpu=1,walltime=0:5:0\" ", [Request(2, 4, 2, 300)]),
        ("-l {a='x+y'}/host=1+/host=2/core=1+{type='licence'}/resource_id=9", [Request(3, 6)]),
        ("-l core=3,walltime=1:30 --resource /cpu=1", [Request(None, 3, None, 5400), Request(1, 4)]),
        ("-l /host=BEST", [Request()]),
        ("ls -l /tmp", []),
    ],
)
def test_requests(text, expected):
    rows = json.loads(captured("oarnodes-2")).values()
    assert requests_in(text, Inventory((resource_of(row, Options()) for row in rows), Options())) == expected


def test_threads_make_cores_and_properties_can_have_other_names():
    options = Options(memory_property="memnode", memory_unit="MiB")
    rows = [{"id": n, "network_address": "10.0.0.1", "core": n // 2, "memnode": "512", "gpu": "NO"} for n in range(8)]
    (node,) = Inventory((resource_of(row, options) for row in rows), options).nodes("lab")
    assert (node.name, node.cores, node.threads_per_core, node.memory_bytes, node.gpus) == ("10.0.0.1", 4, 2, 2**29, 0)


@pytest.mark.parametrize(
    ("sizes", "suggestion", "flags"),
    [
        ({"nodes": 4, "cpus": 64}, Suggestion(cpus=20), "-l /nodes=2/core=10,walltime=48:00:00"),
        ({"nodes": 2, "cpus": 7}, Suggestion(time_limit_s=61), "-l /core=7,walltime=0:02:00"),
        ({"nodes": 2, "cpus": 64, "gpus": 8}, Suggestion(gpus=2), "-l /nodes=1/gpu=2,walltime=48:00:00"),
        ({"nodes": 1, "cpus": 16, "gpus": 2}, Suggestion(cpus=4), "-l /nodes=1/gpu=2/core=2,walltime=48:00:00"),
        ({"nodes": 1, "cpus": 8, "gpus": 1}, Suggestion(gpus=0), "-l /nodes=1/core=8,walltime=48:00:00"),
        ({"nodes": 1, "cpus": 8}, Suggestion(memory_bytes=2**30), None),
    ],
)
def test_a_suggestion_is_a_whole_request(sizes, suggestion, flags):
    assert Oar(Settings()).flags(Job(id="1", time_limit_s=172_800, **sizes), suggestion) == flags


def test_a_waiting_job_has_oars_own_reason():
    def reason(**changes):
        waiting = record(2, **{"state": "Waiting"} | changes)
        return manager_reason(by_id(record(state="Running", stopTime=0), waiting)["2"])[1]

    assert reason(state="Hold").command == "oarresume 2"
    assert "depends on other jobs: 1." in reason(dependencies=[1]).text
    assert reason(reservation="Scheduled").until.timestamp() == T + 10
    assert reason(message="R=1,W=0:5:0,J=B (Karma=0.000,quota_ok)").kind == "turn"
    assert reason(message="Not enough matching resources").text.endswith("says: Not enough matching resources")


def test_a_site_names_every_property_and_may_keep_its_nodes_domain():
    names = {"socket_property": "die", "core_property": "pu", "gpu_property": "card", "gpu_model_property": "make"}
    options = Options(short_names=False, **names)
    node = {"network_address": "n1.example.org", "make": "L4"}
    rows = [node | {"id": n, "die": n // 4, "pu": n // 2, "card": n // 4} for n in range(12)]
    (node,) = Inventory((resource_of(row, options) for row in rows), options).nodes("lab")
    assert (node.name, node.sockets, node.cores, node.gpus, node.gpu_type) == ("n1.example.org", 3, 6, 3, "L4")


def test_a_suggestion_asks_at_the_sites_level():
    oar = Oar(Settings(managers={"oar": {"resource_level": "thread"}}))
    job = Job(id="1", time_limit_s=3600, nodes=1, cpus=16)
    assert oar.flags(job, Suggestion(cpus=4)) == "-l /nodes=1/thread=4,walltime=1:00:00"
