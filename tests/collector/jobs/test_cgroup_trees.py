import re
import shutil

import pytest

from joulebook.collector.jobs.node_jobs import job_layout
from joulebook.core.samples import Usage
from tests.support.job_trees import SCOPE, Tree, by_id
from tests.support.sensors import unpack_capture

# The captures hold thousands of other files, which take seconds to unpack.
WANTED = re.compile(
    r"slurm.*/(cpu.stat|cpuacct.usage|cpuset.cpus|memory.(stat|max|limit_in_bytes)|cgroup.procs)$|/environ$"
)


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def unpack(relative, folder):
    unpack_capture(relative, folder, WANTED.search)


def ceems(folder, version):
    unpack("ceems/sys.tar.gz", folder)
    unpack("ceems/proc.tar.gz", folder)
    for name in ["system.slice"] if version == 1 else ["cpu,cpuacct", "cpuset", "memory"]:
        shutil.rmtree(folder / "sys/fs/cgroup" / name)
    return Tree(folder)


@pytest.mark.slow
def test_captured_v2_tree_gives_the_named_nodes_jobs(tmp_path):
    tree = ceems(tmp_path, 2)
    assert sorted(by_id(tree.jobs("node1"))) == ["3009248", "3009249", "3009250"]
    job = by_id(tree.jobs("other"))["1009248"]
    assert (job.usage.cpu_ms, job.cpus, job.memory_limit_bytes, job.gpus) == (60491070, 2, 4294967296, 2)
    assert [step.id for step in job.steps] == ["3", "batch", "extern"]


@pytest.mark.slow
def test_captured_v1_tree_gives_the_named_nodes_jobs(tmp_path):
    tree = ceems(tmp_path, 1)
    assert sorted(by_id(tree.jobs("host0"))) == ["2009248", "2009249", "2009250"]
    assert by_id(tree.jobs("other"))["1009248"].usage.cpu_ms == 1012


def test_captured_tree_with_both_versions(tree):
    unpack("cgroup-exporter-osc/cgroup.tar.gz", tree.sys / "fs/cgroup")
    jobs = by_id(tree.jobs())
    assert sorted(jobs) == ["10", "11", "4"]
    assert (jobs["4"].usage.cpu_ms, jobs["4"].usage.resident_bytes) == (126, 2260992)
    assert (jobs["10"].usage.cpu_ms, jobs["10"].cpus, jobs["10"].memory_limit_bytes) == (7, 2, 2147483648)
    assert jobs["10"].user == "20821"


def test_v2_keeps_resident_shared_and_cached_memory_apart(tree):
    files = {
        "cpu.stat": "usage_usec 5000\nuser_usec 3000\nsystem_usec 2000\n",
        "memory.stat": "inactive_anon 1\nanon 2500\nfile 14300\nfile_mapped 9\nshmem 300\npgfault 50\npgmajfault 8",
        "memory.peak": 16800,
        "memory.max": "max\n",
        "io.stat": "8:0 rbytes=10 wbytes=20 rios=1\n8:16 rbytes=1 wbytes=2 rios=1\n",
        "io.pressure": "some avg10=0.00 total=7000\nfull avg10=0.00 total=6000\n",
        "cgroup.events": "populated 1\nfrozen 1\n",
    }
    tree.cgroup(f"{SCOPE}/job_1", files)
    job = by_id(tree.jobs())["1"]
    assert job.usage == Usage(
        cpu_ms=5,
        user_ms=3,
        system_ms=2,
        io_wait_ms=7,
        frozen=1,
        resident_bytes=2500,
        shared_bytes=300,
        cache_bytes=14000,
        peak_bytes=16800,
        read_bytes=11,
        write_bytes=22,
        minor_faults=42,
        major_faults=8,
    )
    assert job.memory_limit_bytes is None


def test_v1_counts_the_cgroups_below_and_a_frozen_step_suspends_the_job(tree):
    path = "slurm_n1/uid_0/job_1"
    tree.cgroup(f"cpuacct/{path}", {"cpuacct.usage": 10**9})
    tree.cgroup(f"cpuacct/{path}/step_4294967294", {"cpuacct.usage": 10**9})
    stat = "cache 0\nrss 0\ntotal_cache 900\ntotal_rss 50\ntotal_rss_huge 1\ntotal_shmem 100\n"
    tree.cgroup(f"memory/{path}", {"memory.stat": stat, "memory.limit_in_bytes": 9223372036854771712})
    tree.cgroup(f"freezer/{path}", {"freezer.state": "THAWED\n"})
    tree.cgroup(f"freezer/{path}/step_4294967294", {"freezer.state": "FROZEN\n"})
    job = by_id(tree.jobs())["1"]
    assert job.usage == Usage(cpu_ms=1000, resident_bytes=50, shared_bytes=100, cache_bytes=800, frozen=1)
    assert (job.memory_limit_bytes, job.user, job.steps[0].id) == (None, "root", "batch")


@pytest.mark.parametrize(("uid", "expected"), [(0, "3385"), (61001, "s5K1KKYAYG5D00")])
def test_a_sluid_is_resolved_only_by_a_title_of_roots(tree, uid, expected):
    tree.job("s5K1KKYAYG5D00", cpu_ms=9)
    tree.cgroup(f"{SCOPE}/s5K1KKYAYG5D00/step_batch/slurm", {"cgroup.procs": "77\n"})
    tree.cgroup(f"{SCOPE}/system", {"cpu.stat": "usage_usec 1\n"})
    tree.process(77, "slurmstepd", uid=uid, title="slurmstepd: [3385.batch]")
    assert list(by_id(tree.jobs())) == [expected]
    assert list(by_id(tree.jobs(only_job="3385"))) == ["3385"][: uid == 0]


def test_files_that_are_replaced_emptied_or_removed_are_followed(tree):
    jobs = tree.jobs()
    assert by_id(jobs) == {}
    for cpu_ms in range(10):
        tree.job("job_1", cpu_ms)
        assert by_id(jobs)["1"].usage == Usage(cpu_ms=cpu_ms)
    (tree.sys / "fs/cgroup" / SCOPE / "job_1/cpu.stat").write_text("")
    assert by_id(jobs)["1"].usage == Usage()
    shutil.rmtree(tree.sys / "fs/cgroup" / SCOPE / "job_1")
    assert by_id(jobs) == {}


def test_a_cpuset_that_is_only_inherited_is_not_an_allocation(tree):
    tree.job("job_1", pids=[5])
    tree.cgroup(SCOPE, {"cpuset.cpus.effective": "0-63\n"})
    tree.cgroup(f"{SCOPE}/job_1", {"cpuset.cpus": "\n", "cpuset.cpus.effective": "0-63\n"})
    assert by_id(tree.jobs())["1"].cpus is None
    tree.process(5, "a\x1b[2Jb", env={"SLURM_CPUS_ON_NODE": 4})
    job = by_id(tree.jobs())["1"]
    assert (job.cpus, job.user, job.programs) == (4, "61001", ("a\\x1b[2Jb",))


def test_the_layout_is_described_or_its_absence_explained(tree):
    assert "--sys-root" in job_layout(tree.settings()).remedy
    tree.cgroup("user.slice", {})
    assert "proctrack/cgroup" in job_layout(tree.settings()).remedy
    tree.job("job_1", scope="unified/system.slice/n1_slurmstepd.scope")
    layout = job_layout(tree.settings())
    assert layout.found
    assert "v2 on a hybrid host" in layout.description
    assert "1 job now" in layout.description


def test_a_hierarchy_made_just_after_the_first_job_is_found(tree):
    tree.cgroup("cpuacct/slurm/uid_0/job_1", {"cpuacct.usage": 10**9})
    jobs = tree.jobs()
    assert by_id(jobs)["1"].cpus is None
    tree.cgroup("cpuset/slurm/uid_0/job_1", {"cpuset.cpus": "0,1\n"})
    assert by_id(jobs)["1"].cpus == 2
