"""HyperQueue's tasks in made-up trees. Times are in ticks, of which a second has 100."""

import msgspec
import pytest

from joulebook.collector.jobs import hyperqueue
from joulebook.core.codec import decode_block, encode_block
from joulebook.core.samples import Sample
from tests.support.blocks import pack_samples
from tests.support.hyperqueue import SECRET
from tests.support.job_trees import Tree, write_files
from tests.support.simulated_node import NODE

WORKER = 11


class Allocation:
    def __init__(self, folder, has_cgroups):
        self.tree, self._has_cgroups, self._pids = Tree(folder), has_cgroups, {WORKER}
        self.tree.process(10, "slurmstepd", uid=0, title="slurmstepd: [7.batch]")
        self.worker(0)
        self.restart(0)

    def restart(self, at):
        write_files(self.tree.proc, {"uptime": f"{at / 100} 0"})
        self.jobs = self.tree.jobs()

    def worker(self, child_ticks, name="hq"):
        self.tree.process(WORKER, name, parent=10, child_ticks=child_ticks, title=f"{name}\0worker\0start", started=0)

    def task(self, pid, job, started, ticks, cpus="1 compact", **more):
        env = {"HQ_ACCESS_KEY": SECRET, "HQ_JOB_ID": job, "HQ_TASK_ID": pid, "HQ_RESOURCE_REQUEST_cpus": cpus, **more}
        self.tree.process(pid, parent=WORKER, session=pid, started=started, ticks=ticks, env=env)
        self._pids.add(pid)

    def end(self, pid):
        self.tree.end_process(pid)
        self._pids.remove(pid)

    def parts(self, at):
        write_files(self.tree.proc, {"uptime": f"{at / 100} 0"})
        if self._has_cgroups:
            self.tree.job("job_7", at, self._pids)
        (self.reading,) = self.jobs.read(())
        assert SECRET.encode() not in msgspec.msgpack.encode(self.reading)
        return {part.id: (part.cpu_ms, part.held_cpu_ms) for part in self.reading.parts}


@pytest.fixture(params=["cgroups", "processes"])
def allocation(request, tmp_path):
    return Allocation(tmp_path, request.param == "cgroups")


def test_a_task_is_counted_once_from_its_start_to_its_end(allocation):
    assert allocation.parts(1000) == {"workers": (0, 10_000)}
    allocation.task(20, 3, started=1500, ticks=400, cpus="2 compact")
    assert allocation.parts(2000) == {"workers": (0, 10_000), "hq3": (4000, 10_000), "hq3/20": (4000, 10_000)}
    allocation.end(20)
    allocation.worker(child_ticks=700)
    assert allocation.parts(3000) == {"workers": (0, 10_000), "hq3": (3000, 10_000)}


def test_tasks_between_samples_go_to_the_job_that_turns_over_and_else_to_none(allocation):
    allocation.task(20, 1, started=0, ticks=1000)
    allocation.task(21, 2, started=990, ticks=10)
    allocation.parts(1000)
    allocation.task(20, 1, started=0, ticks=2000)
    allocation.end(21)
    allocation.task(99, 2, started=1990, ticks=10)
    allocation.worker(child_ticks=500)
    parts = allocation.parts(2000)
    assert (parts["hq1"], parts["hq2"]) == ((10_000, 10_000), (5000, 10_000))
    allocation.worker(child_ticks=530)
    assert allocation.parts(3000)["unnamed"] == (300, 300)


def test_a_worker_in_python_is_known_by_its_tasks_and_gpus_are_counted(allocation):
    allocation.worker(0, name="python3")
    gpus = {"HQ_RESOURCE_REQUEST_gpus_nvidia": "0.5 compact", "HQ_RESOURCE_VALUES_gpus_nvidia": "1"}
    allocation.task(20, 1, started=0, ticks=0, cpus="all", HQ_RESOURCE_VALUES_cpus="0,1,2", **gpus)
    assert allocation.parts(1000)["hq1"] == (0, 30_000)
    assert allocation.reading.parts[0].held_gpu_ms == 5000


def test_a_task_that_is_first_seen_before_its_exec_is_found_afterwards(allocation):
    allocation.task(20, "not yet set", started=999, ticks=0)
    assert allocation.parts(1000).keys() == {"workers"}
    allocation.task(20, 1, started=999, ticks=50)
    assert allocation.parts(2000)["hq1"] == (500, 10_000)


def test_a_collector_that_starts_again_does_not_report_the_past_again(allocation):
    allocation.task(20, 1, started=0, ticks=900)
    allocation.worker(child_ticks=5000)
    allocation.restart(1000)
    assert allocation.parts(1000)["hq1"] == (0, 0)
    allocation.task(20, 1, started=0, ticks=1000)
    assert allocation.parts(1100)["hq1"] == (1000, 1000)


@pytest.mark.slow
def test_many_tasks_and_jobs_make_few_series_and_a_long_task_still_gets_its_name(tmp_path):
    allocation, samples, cpu_ms = Allocation(tmp_path, True), [], 0
    for turn in range(1, 13):
        pids = range(100 * turn, 100 * turn + 40)
        for pid in pids:
            allocation.task(pid, pid, started=turn * 1000 - 5, ticks=5)
        allocation.worker(child_ticks=(turn - 1) * 200)
        cpu_ms += sum(used for name, (used, _) in allocation.parts(turn * 1000).items() if "/" not in name)
        samples.append(Sample(time_ms=turn, uptime_ms=turn, jobs=(allocation.reading,)))
        for pid in pids:
            allocation.end(pid)
    block = decode_block(encode_block(pack_samples(NODE, "boot", samples)))
    assert sum(series.kind == "part" for series in block.series) == 200 + 100 + 2
    assert cpu_ms == 12 * 40 * 50
    allocation.task(5000, 100, started=12_000, ticks=1)
    assert "hq100/5000" not in allocation.parts(12_100)
    assert allocation.parts(13_000)["hq100/5000"] == (10, 10_000)


def test_a_job_without_hyperqueue_is_not_searched_for_tasks(allocation, monkeypatch):
    allocation.worker(0, name="bash")
    monkeypatch.setattr(hyperqueue, "read_bytes", lambda *_: pytest.fail("a file was read"))
    assert [allocation.parts(at) for at in range(100, 1500, 100)] == [{}] * 14
