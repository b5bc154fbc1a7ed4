import pytest

from joulebook.collector.jobs.memory import Allowance, GroupMemory
from joulebook.collector.jobs.process_stat import Counts, Memory, ProcessStat
from joulebook.collector.machine import PAGE_BYTES
from joulebook.core.units import MIB
from tests.support.job_trees import Tree


def forks(count, faults=0):
    return [
        (ProcessStat(pid, 1, "a", Counts(minor_faults=faults), is_fork=pid > 1), Memory(200 * MIB, 0))
        for pid in range(1, count + 1)
    ]


def write_shares(folder, pids, mebibytes, name="Pss_Anon"):
    for pid in pids:
        (folder / str(pid)).mkdir(exist_ok=True)
        (folder / f"{pid}/smaps_rollup").write_text(f"0-1 [rollup]\n{name}: {mebibytes * 1024} kB\n")


@pytest.mark.parametrize(("name", "mebibytes"), [("Pss_Anon", 240), ("Pss", 240), ("unreadable", 800)])
def test_shared_pages_count_once_where_the_kernel_tells(tmp_path, name, mebibytes):
    write_shares(tmp_path, range(1, 5), 60, name)
    assert GroupMemory(str(tmp_path), Allowance()).of(forks(4)).resident_bytes == mebibytes * MIB


def test_with_no_time_left_for_a_walk_whatever_may_be_new_counts(tmp_path):
    now_s = [0]
    allowance = Allowance(lambda: now_s[0])
    memory = GroupMemory(str(tmp_path), allowance)
    write_shares(tmp_path, range(1, 6), 50)
    assert memory.of(forks(4)).resident_bytes == 200 * MIB
    allowance.spend(1)
    later = forks(5, faults=10 * MIB // PAGE_BYTES)
    assert memory.of(later).resident_bytes == (200 + 4 * 10 + 200) * MIB
    now_s[0] = 200
    assert memory.of(later).resident_bytes == 250 * MIB


def test_a_group_that_has_not_changed_is_not_walked_again(tmp_path):
    memory = GroupMemory(str(tmp_path), Allowance())
    for mebibytes in (60, 100):
        write_shares(tmp_path, range(1, 5), mebibytes)
        assert memory.of(forks(4)).resident_bytes == 240 * MIB


def test_a_job_that_is_found_through_proc_counts_its_forks_once(tmp_path):
    tree = Tree(tmp_path)
    tree.process(10, "slurmstepd", uid=0, title="slurmstepd: [7.batch]")
    for pid, parent in ((11, 10), (12, 11)):
        tree.process(pid, parent=parent)
        folder = tmp_path / f"proc/{pid}"
        fields = (folder / "stat").read_text().split()
        fields[8] = "64" if parent == 11 else "0"
        (folder / "stat").write_text(" ".join(fields))
        (folder / "status").write_text("Name: a\nRssAnon: 204800 kB\n")
    write_shares(tmp_path / "proc", (11, 12), 105)
    (job,) = tree.jobs().read(())
    assert job.usage.resident_bytes == job.usage.peak_bytes == 210 * MIB
