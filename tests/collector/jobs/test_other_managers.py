"""Flux's, OAR's and Kubernetes' jobs on a node."""

import pytest

from joulebook.collector.jobs.node_jobs import NodeJobs, job_layout
from joulebook.core.settings import settings_from
from tests.support.job_trees import Tree, by_id

SERVICE_UID, OWNER_UID = 61500, 61001
POD = "1858680e-b044-4fd5-9dd4-f137e30e2180"
ESCAPED = POD.replace("-", "_")
SHELL = "/usr/libexec/flux/flux-shell"


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def jobs_of(tree):
    return by_id(NodeJobs(tree.settings(manager_user=str(SERVICE_UID))))


def unit(uid, name):
    return f"user.slice/user-{uid}.slice/user@{uid}.service/app.slice/{name}.service"


@pytest.mark.parametrize(
    ("path", "job_id"),
    [
        (unit(SERVICE_UID, "imp-shell-3-f36DEHLB"), "79557558272"),
        (unit(SERVICE_UID, "shell-0-f2Ay65Ku"), "44610617344"),
        ("oar.slice/oar-u61001.slice/oar-u61001-j42.slice", "42"),
        (f"kubepods/pod{POD}", POD),
        (f"kubepods/burstable/pod{POD}", POD),
        (f"kubepods/besteffort/pod{'a1' * 16}", "a1" * 16),
        (f"kubepods.slice/kubepods-pod{ESCAPED}.slice", POD),
        (f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{ESCAPED}.slice", POD),
        (
            "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice/"
            f"kubelet-kubepods-besteffort-pod{ESCAPED}.slice",
            POD,
        ),
    ],
)
def test_a_v2_cgroup_is_a_job_with_the_programs_below_it(tree, path, job_id):
    tree.cgroup(path, {"cpu.stat": "usage_usec 7000000\n"})
    tree.cgroup(f"{path}/inner.scope", {"cgroup.procs": "10\n"})
    tree.process(10, "solver")
    jobs = jobs_of(tree)
    assert [(job.id, job.usage.cpu_ms, job.programs) for job in jobs.values()] == [(job_id, 7000, ("solver",))]
    assert "1 job now" in job_layout(tree.settings(manager_user=str(SERVICE_UID))).description


@pytest.mark.parametrize(
    ("path", "job_id", "cpus", "limit_bytes"),
    [
        ("oar/first_last_42", "42", 4, 2**30),
        # A pod may run on every CPU and up to its limit, and holds only its requests.
        (f"kubepods/burstable/pod{POD}", POD, None, None),
        (f"kubepods.slice/kubepods-pod{ESCAPED}.slice", POD, None, None),
    ],
)
def test_v1_cgroups_are_read_across_their_hierarchies(tree, path, job_id, cpus, limit_bytes):
    tree.cgroup(f"cpu,cpuacct/{path}", {"cpuacct.usage": "7000000000\n"})
    tree.cgroup(f"cpuset/{path}", {"cpuset.cpus": "0-3\n"})
    tree.cgroup(f"memory/{path}", {"memory.limit_in_bytes": f"{2**30}\n", "memory.stat": "total_rss 4096\n"})
    (job,) = jobs_of(tree).values()
    assert (job.id, job.usage.cpu_ms, job.usage.resident_bytes) == (job_id, 7000, 4096)
    assert (job.cpus, job.memory_limit_bytes) == (cpus, limit_bytes)


def test_a_users_own_unit_is_no_job(tree):
    tree.cgroup(unit(OWNER_UID, "imp-shell-3-f36DEHLB"), {"cpu.stat": "usage_usec 1000\n"})
    assert jobs_of(tree) == {}


def flux_job(tree, pid, job_id, *, parent, broker_uid):
    tree.process(pid, "flux-broker-0", parent=parent, uid=broker_uid)
    tree.process(pid + 1, "flux-shell", parent=pid, title=f"{SHELL}\0{job_id}")
    tree.process(pid + 2, "solver", parent=pid + 1, ticks=100)


@pytest.mark.parametrize("inner_uid", [OWNER_UID, SERVICE_UID])
def test_flux_in_flux_is_the_outermost_shells(tree, inner_uid):
    flux_job(tree, 10, 147740164096, parent=1, broker_uid=SERVICE_UID)
    flux_job(tree, 20, 47529852928, parent=11, broker_uid=inner_uid)
    (job,) = jobs_of(tree).values()
    assert (job.id, job.usage.cpu_ms, job.user) == ("147740164096", 2000, str(OWNER_UID))


def test_flux_in_slurm_is_slurms(tree):
    tree.process(5, "slurmstepd", uid=0, title="slurmstepd: [812.batch]")
    flux_job(tree, 10, 47529852928, parent=5, broker_uid=SERVICE_UID)
    assert {job.id: job.usage.cpu_ms for job in jobs_of(tree).values()} == {"812": 1000}


def test_a_shell_of_a_users_own_instance_or_an_orphan_is_no_job(tree):
    tree.process(1, "systemd", parent=0, uid=0)
    flux_job(tree, 10, 47529852928, parent=1, broker_uid=OWNER_UID)
    tree.process(20, "flux-shell", title=f"{SHELL}\0{147740164096}")
    assert jobs_of(tree) == {}


@pytest.mark.parametrize(("uid", "found"), [(SERVICE_UID, {"42": (str(OWNER_UID), 1000)}), (OWNER_UID, {})])
def test_oarexec_is_believed_only_on_oars_own_process(tree, uid, found):
    tree.process(10, "perl", uid=uid, title="\0".join(["perl", "-", "42", "OAREXEC"]))
    tree.process(11, "solver", parent=10, ticks=100)
    assert {job.id: (job.user, job.usage.cpu_ms) for job in jobs_of(tree).values()} == found


def test_pods_count_beside_slurms_jobs_only_where_kubernetes_is_named(tree):
    tree.job("job_812")
    tree.cgroup(f"kubepods/pod{POD}", {"cpu.stat": "usage_usec 1000\n"})
    assert list(jobs_of(tree)) == ["812"]
    roots = {"sys_root": str(tree.sys), "proc_root": str(tree.proc)}
    assert list(by_id(NodeJobs(settings_from({"collector": roots, "manager": {"kind": "kubernetes"}})))) == [POD]
