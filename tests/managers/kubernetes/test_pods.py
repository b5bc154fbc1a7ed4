import io
import json

import pytest

from joulebook.core.settings import settings_from
from joulebook.managers.kubernetes.manager import Kubernetes
from joulebook.managers.kubernetes.pods import read_saved
from joulebook.managers.kubernetes.records import Options, amount
from joulebook.managers.lookup import manager_reason
from joulebook.managers.protocol import Source
from tests.managers.cases.kubernetes import CREATED_S, made
from tests.support.kubernetes import GATE, ended_status, stamp
from tests.support.needs import shared
from tests.support.redfish import serving


def read(data):
    listing = read_saved([Source("saved", io.BytesIO(data))], "lab", Options())
    assert listing.skipped == []
    return listing.jobs


def job(one, **metadata):
    one["metadata"] |= metadata
    (only,) = read(json.dumps(one).encode())
    return only


def asking(restart=None, **requests):
    return {"resources": {"requests": requests}, "restartPolicy": restart}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1500m", 1.5),
        ("2Gi", 2**31),
        ("129M", 129e6),
        ("129e6", 129e6),
        ("1E", 1e18),
        ("0.5", 0.5),
        ("5k", 5000),
        (2, 2),
    ],
)
def test_quantities(text, value):
    assert amount(text) == pytest.approx(value)


@pytest.mark.parametrize("text", ["", "-1", "1Kb", "1e99", "nan", "1 Gi"])
def test_other_text_is_no_quantity(text):
    with pytest.raises(ValueError, match="is not a quantity"):
        amount(text)


@pytest.mark.parametrize(
    ("spec", "cpus", "gpus"),
    [
        ({"containers": [asking(cpu="1"), asking(cpu="250m")]}, 1.25, 0),
        ({"initContainers": [asking(cpu="3"), asking(cpu="1")]}, 3, 0),
        ({"initContainers": [asking("Always", cpu="1")]}, 3, 0),
        ({"initContainers": [asking("Always", cpu="1"), asking(cpu="4"), asking("Always", cpu="1")]}, 5, 0),
        ({"overhead": {"cpu": "250m"}, "resources": {"requests": {"cpu": "6"}}}, 6.25, 0),
        ({"containers": [{"resources": {"limits": {"cpu": "4", "amd.com/gpu": "2"}}}]}, 4, 2),
        ({"containers": [asking(**{"nvidia.com/mig-3g.20gb": "1"})]}, None, 3 / 7),
    ],
)
def test_a_pod_holds_what_the_scheduler_sets_aside(spec, cpus, gpus):
    one = job(made("fit", {}, **spec))
    assert (one.cpus, one.gpus) == (cpus, gpus)


@pytest.mark.parametrize(
    ("reason", "more", "deleted_after_s", "state"),
    [
        ("Error", {}, None, "FAILED"),
        ("OOMKilled", {}, None, "OUT_OF_MEMORY"),
        ("Error", {"reason": "DeadlineExceeded"}, None, "TIMEOUT"),
        ("Error", {"reason": "Evicted"}, None, "PREEMPTED"),
        ("Error", {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}, 50, "PREEMPTED"),
        ("Error", {}, 50, "CANCELLED"),
        ("Error", {}, 60, "CANCELLED"),
        ("Error", {}, 500, "FAILED"),
    ],
)
def test_a_failure_is_put_in_slurms_words(reason, more, deleted_after_s, state):
    deletion = {"deletionTimestamp": stamp(CREATED_S + deleted_after_s + 30)} if deleted_after_s else {}
    status = ended_status(CREATED_S, CREATED_S + 60, 137, reason) | more
    one = job(made("fit", status, nodeName="n1"), deletionGracePeriodSeconds=30, **deletion)
    assert (one.state, one.exit_code, one.elapsed_s) == (state, 137, 60)


@pytest.mark.parametrize(
    ("metadata", "name"),
    [
        ({"generateName": "web-5d4f8-", "labels": {"pod-template-hash": "5d4f8"}}, "web"),
        ({"generateName": "sweep-7-", "labels": {"batch.kubernetes.io/job-name": "sweep"}}, "sweep"),
        ({}, "fit"),
    ],
)
def test_a_workloads_pods_share_a_name(metadata, name):
    assert job(made("fit", {}), **metadata).name == name


@pytest.mark.parametrize(("namespace", "raw_id"), [("kube-system", "a1b2"), ("physics", "uid-fit")])
def test_only_a_static_pod_goes_by_its_hash(namespace, raw_id):
    mirror = {"kubernetes.io/config.mirror": "a1b2"}
    assert job(made("fit", {}), namespace=namespace, annotations=mirror).raw_id == raw_id


@pytest.mark.parametrize(
    ("capture", "states"),
    [("pods_on_node.json", {"train": "RUNNING"}), ("pods_watch.ndjson", {"train": "RUNNING", "gated": "PENDING"})],
)
def test_a_real_servers_answers(capture, states):
    jobs = {job.name: job for job in read(shared(f"lab/captures/kubernetes/{capture}").read_bytes())}
    assert {name: job.state for name, job in jobs.items()} == states
    train = jobs["train"]
    assert (train.user, train.node_list, train.cpus, train.memory_bytes, train.gpus) == (
        "alice",
        "node1",
        1.5,
        2**31,
        1,
    )


def test_a_deleted_pod_stays_cancelled_when_its_last_deletion_moves_the_time():
    def event(kind, deleted_s, grace_s):
        one = made("fit", ended_status(CREATED_S, CREATED_S + 60, 143), nodeName="n1")
        one["metadata"] |= {"deletionTimestamp": stamp(CREATED_S + deleted_s), "deletionGracePeriodSeconds": grace_s}
        return json.dumps({"type": kind, "object": one}) + "\n"

    (one,) = read((event("MODIFIED", 88, 30) + event("DELETED", 62, 0)).encode())
    assert (one.state, one.elapsed_s) == ("CANCELLED", 60)


def test_a_list_that_jq_made_stands_for_its_pods_or_events():
    pods = [made("fit", {}), made("fold", {})]
    for members in (pods, [{"type": "ADDED", "object": one} for one in pods]):
        assert [one.name for one in read(json.dumps(members).encode())] == ["fit", "fold"]


def test_a_waiting_pods_annotation_is_its_comment():
    asking = {"joulebook/comment": "green:24h"}
    assert job(made("fit", {}), annotations=asking).comment == "green:24h"
    assert job(made("fit", {"startTime": stamp(CREATED_S)}), annotations=asking).comment is None


def test_a_waiting_pod_has_the_schedulers_reason_or_its_gates():
    said = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "1 Insufficient cpu."}
    pod = made("fit", {"conditions": [said]})
    _, reason = manager_reason(job(pod))
    assert (reason.code, reason.text.endswith("says: 1 Insufficient cpu.")) == ("Unschedulable", True)
    for gates, ours in (([Options().gate], True), ([Options().gate, "kueue.x-k8s.io/admission"], False)):
        pod["spec"]["schedulingGates"] = [{"name": name} for name in gates]
        assert (job(pod).wait.code, job(pod).wait.by_joulebook) == ("SchedulingGated", ours)


def test_a_site_names_the_label_that_holds_the_user():
    one = made("fit", {})
    one["metadata"]["labels"] = {"user": "bob", "owner": "carol"}
    (found,) = read_saved(
        [Source("saved", io.BytesIO(json.dumps(one).encode()))], "lab", Options(user_label="owner")
    ).jobs
    assert found.user == "carol"


def test_only_the_pods_that_the_site_selects_are_followed_and_let_in():
    page = {"items": [made("scan", {"phase": "Pending"}, gates=[GATE])], "metadata": {"resourceVersion": "1"}}
    pods, selector = "/api/v1/pods?limit=500", "labelSelector=team%3Dhpc"
    with serving({f"{pods}&{selector}": page, f"{pods}&fieldSelector=status.phase%3DPending&{selector}": page}) as api:
        tables = {"manager": {"rest_url": api.url}, "managers": {"kubernetes": {"label_selector": "team=hpc"}}}
        manager = Kubernetes(settings_from(tables))
        assert len(manager.feed().queue()) == len(manager.levers().lever("gate").read(())) == 1


@pytest.mark.parametrize(("table", "held"), [({}, 0), ({"gate": "example.org/energy"}, 1)])
def test_the_gate_that_is_joulebooks_is_the_one_that_the_site_names(table, held):
    page = {"items": [made("scan", {"phase": "Pending"}, gates=["example.org/energy"])], "metadata": {}}
    with serving({"/api/v1/pods?limit=500&fieldSelector=status.phase%3DPending": page}) as api:
        manager = Kubernetes(settings_from({"manager": {"rest_url": api.url}, "managers": {"kubernetes": table}}))
        assert len(manager.levers().lever("gate").read(())) == held
