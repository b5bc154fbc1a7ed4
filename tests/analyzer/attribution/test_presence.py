from pytest import approx

from joulebook.core.jobs import Period
from joulebook.io.recording import RecordingWriter
from tests.support.simulated_node import START_S, Work, counter, every, joules, reported, sampled


def true_meter(*jobs):
    """100 W idle, and 75 W for each busy core."""
    return counter("node", lambda at: 100 * (at + 1000) + 75 * sum(job.cpu_ms(at) for job in jobs) / 1000)


def test_the_manager_supplies_the_ends_that_fall_between_samples():
    job = Work("1", 2, 2, start=13, end=48)
    blocks = sampled(every(10, 100), [true_meter(job)], [job])
    assert joules(blocks, [job.listed()]) == approx({"1": 200 * 35, "idle": 100 * 100 - 50 * 35})
    assert joules(blocks)["system"] == approx(150 * 8)


def test_a_job_too_short_to_be_sampled_is_charged_from_the_meter():
    job = Work("1", 2, 1.5, start=12, end=18)
    report = reported(sampled(every(10, 100), [true_meter(job)], [job]), [job.listed()])["1"]
    assert (report.energy.total_j, report.energy.basis) == (approx((50 + 112.5) * 6), "apportioned")
    assert (report.job.sampled_share, report.job.cpu_time_s) == (0, 9)


def test_the_managers_cpu_time_cannot_exceed_what_the_node_did():
    job, neighbour = Work("1", 2, 0.5, start=12, end=18), Work("2", 2, 2)
    blocks = sampled(every(10, 100), [true_meter(job, neighbour)], [job, neighbour])
    assert joules(blocks, [job.listed(cpu_time_s=12)])["2"] == approx(200 * 100)


def test_each_attempt_of_a_requeued_job_gets_its_own_samples():
    attempts = [Work("1", 2, 0.1, start=5, end=42), Work("1", 2, 2, start=44, end=95)]
    blocks = sampled(every(10, 100), [true_meter(*attempts)], attempts)
    reports = reported(blocks, [attempts[0].listed(state="REQUEUED"), attempts[1].listed(attempt=1)])
    assert reports["1"].energy.total_j == approx(57.5 * 37)
    assert reports["1", 1].energy.total_j == approx(200 * 51)


def test_an_array_task_is_found_by_its_raw_id_or_its_sluid():
    for name, fields in (("14", {}), ("s5K1KKYAYG5D00", {"sluid": "s5K1KKYAYG5D00"})):
        job = Work(name, 2, 2, start=0, end=100)
        reports = reported(
            sampled(every(10, 100), [true_meter(job)], [job]), [job.listed(id="5_3", raw_id="14", **fields)]
        )
        assert {key: report.energy.total_j for key, report in reports.items()} == {"5_3": approx(20_000)}


def test_a_reused_id_is_another_job():
    job = Work("1", 2, 2, start=0, end=100)
    years_ago = Work("1", 2, 0, start=-1e8, end=-1e8 + 100).listed(user="someone")
    totals = joules(sampled(every(10, 100), [true_meter(job)], [job]), [years_ago, job.listed()])
    assert totals["1"] == approx(20_000)


def test_what_was_not_sampled_is_estimated_once():
    job = Work("1", 2, 2, start=0, end=400)
    blocks = sampled(every(10, 200, since=100), [counter("node", 350)], [job])
    report = reported(blocks, [job.listed()])["1"]
    assert report.job.sampled_share == 0.25
    assert (report.energy.total_j, report.energy.basis) == (approx(300 * 100 + 200 * 300), "modelled")
    assert sum(part for _, _, part in report.energy.profile) == approx(report.energy.total_j)


def test_a_shrunk_job_stops_paying_for_the_node_it_gave_back():
    job = Work("1", 4, 0, start=0, end=35)
    periods = (
        Period(START_S, START_S + 35, 35, "n[1-2]", 2, 8, None, None),
        Period(START_S + 35, START_S + 100, 65, "n2", 1, 4, None, None),
    )
    listed = job.listed(end_s=START_S + 100, elapsed_s=100, node_list="n2", periods=periods)
    assert joules(sampled(every(10, 100), [true_meter(job)], [job]), [listed]) == approx({"1": 3_500, "idle": 6_500})


def test_a_running_job_is_brought_up_to_date_by_its_samples():
    job = Work("1", 2, 1, start=0, end=1000)
    listed = job.listed(state="RUNNING", end_s=None, elapsed_s=20, cpu_time_s=None)
    report = reported(sampled(every(10, 100), [true_meter(job)], [job]), [listed])["1"]
    assert (report.job.elapsed_s, report.job.cpu_time_s, report.cpu_efficiency) == (100, 100, 0.5)


def test_an_unconfined_job_holds_what_the_manager_gave_it():
    job = Work("1", 4, 0, start=0, end=100)
    assert joules(sampled(every(10, 100), [true_meter()], [job]), [job.listed(cpus=1)])["1"] == approx(2_500)


def test_every_format_says_how_much_of_a_job_was_sampled(joulebook, tmp_path):
    with RecordingWriter(tmp_path / "visit.jbr") as writer:
        for block in sampled(every(10, 200, since=100), [counter("node", 350)], [Work("1", 2, 2, start=0)]):
            writer.write(block)
    rows = [f"{job_id}|{node}|2|{START_S}|{START_S + 400}|400" for job_id, node in (("1", "n1"), ("2", "n2"))]
    (tmp_path / "jobs.txt").write_text("\n".join(["JobID|NodeList|AllocCPUS|Start|End|ElapsedRaw", *rows]))
    for form, said in (("table", "25% sampled"), ("html", "25% sampled"), ("csv", ",0.25,"), ("json", "0.25")):
        assert said in joulebook("report", "visit.jbr", "jobs.txt", "--format", form, cwd=tmp_path).stdout
