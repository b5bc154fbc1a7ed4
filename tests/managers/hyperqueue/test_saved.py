import io
import json
from datetime import UTC

import pytest

from joulebook.core.jobs import JobKey, JobQuery
from joulebook.core.settings import Settings
from joulebook.managers.hyperqueue.manager import NO_ALLOCATION, HyperQueue, read_saved
from joulebook.managers.protocol import ReadOptions, Source
from tests.support import hyperqueue as hq
from tests.support.contract import stand_in

SACCT = """JobID|User|State|Submit|Start|End|AllocCPUS|NodeList|TotalCPU
812|ada|COMPLETED|2026-03-02T09:00:00|2026-03-02T10:00:00|2026-03-02T10:10:00|4|n1|00:20:00
"""


def read(*files):
    return read_saved([Source("saved", io.BytesIO(data)) for data in files])


def test_the_journal_and_the_listing_tell_the_same_and_count_once_together():
    assert read(hq.journal()).jobs == read(hq.listing()).jobs == read(hq.listing(), hq.journal()).jobs


def test_a_task_that_loses_its_worker_counts_until_then_and_again_on_the_next():
    started = {"type": "task-started", "job": 3, "task": 0}
    events = [
        (600, hq.created(3, "again", {"Compact": 5000}, 1)),
        (610, started | {"worker": 1}),
        (630, {"type": "worker-lost", "id": 1}),
        (640, started | {"worker": 2}),
        (650, {"task_id": {"job_id": 3, "job_task_id": 0}, "worker_id": 2, "message": [1]}),
        (680, {"type": "task-canceled", "tasks": [{"job_id": 3, "job_task_id": 0}]}),
        (680, {"type": "job-completed", "job": 3}),
    ]
    listing = read(hq.journal(*events))
    found = [(job.id, job.state, job.elapsed_s, job.cpus) for job in listing.jobs if job.name == "again"]
    assert (found, listing.skipped) == ([("812.hq3", "CANCELLED", 20, 0.5), ("813.hq3", "CANCELLED", 40, 0.5)], [])


def test_a_line_above_names_an_allocation_that_hyperqueue_does_not_know():
    data = hq.printed([hq.worker(1, "n1", None)], [hq.details(*hq.JOBS[1])])
    assert read(data).notes == [NO_ALLOCATION]
    (job,) = read('{"inside": {"id": "ƒ4t6HxbZ"}}\n'.encode() + data).jobs
    assert (job.id, job.parent) == ("147740164096.hq2", JobKey(None, "147740164096", None))


def test_job_list_leaves_energy_unknown_and_does_not_pass_a_running_job_off_as_waiting():
    listing = read(hq.printed([hq.summary(at, "a", [(state,)]) for at, state in enumerate(("finished", "running"))]))
    assert [(job.id, job.elapsed_s) for job in listing.jobs] == [("hq0", None)]
    assert "job 1 is running" in listing.skipped[0].reason


def test_a_live_server_is_asked_for_its_workers_and_its_jobs(tmp_path, monkeypatch):
    answers = {"worker": hq.WORKERS, "job": [hq.details(*job) for job in hq.JOBS]}
    stand_in(tmp_path, "hq", f"import json, sys\nprint(json.dumps({answers!r}[sys.argv[2]]))")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert HyperQueue(Settings()).jobs(JobQuery(), ReadOptions(zone=UTC)).jobs == read(hq.listing()).jobs


@pytest.mark.slow
def test_report_and_import_divide_the_slurm_job_and_keep_no_secret(joulebook, tmp_path):
    (tmp_path / "sacct.txt").write_text(SACCT)
    (tmp_path / "hq.json").write_bytes(hq.listing())
    for name in ("hq.json", "sacct.txt"):
        assert joulebook("import", name, "--db", "site.db", cwd=tmp_path).returncode == 0
    assert not any(hq.SECRET.encode() in path.read_bytes() for path in tmp_path.glob("site.db*") if path.is_file())
    for source in (["sacct.txt", "hq.json"], ["--db", "site.db"]):
        done = joulebook("report", *source, "--format", "json", cwd=tmp_path)
        jobs = {job["id"]: job for job in json.loads(done.stdout)["jobs"]}
        assert jobs.keys() == {"812", "813.hq1"} and hq.SECRET not in done.stdout + done.stderr
        parts, whole_j = jobs["812"]["breakdowns"][0]["parts"], jobs["812"]["energy_j"]
        assert [part["energy_j"] / whole_j for part in parts] == pytest.approx([1 / 3, 1 / 6, 1 / 2])
        assert [task["energy_j"] / whole_j for task in parts[0]["parts"]] == pytest.approx([1 / 4, 1 / 12])
