import csv
import gzip
import io
import json
from collections import defaultdict
from itertools import accumulate, pairwise

import pytest

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.carbon.intensity import Intensity
from joulebook.cli.main import main
from joulebook.core.feedback import Deferral
from joulebook.core.jobs import Job, Listing
from joulebook.core.settings import Settings, load_settings
from joulebook.core.settings.scheduler import Replay
from joulebook.io.inputs import open_input
from joulebook.io.recording import RecordingWriter
from joulebook.managers.protocol import PowerSaving
from joulebook.managers.slurm.manager import power_saving_lines
from joulebook.scheduler.core import chain_named
from joulebook.scheduler.replay.comparison import Question, compare
from joulebook.scheduler.replay.swf import read_swf
from joulebook.scheduler.replay.workload import History, build_workload
from joulebook.store.admission import save_deferrals
from joulebook.store.database import Database
from tests.support import browser, needs
from tests.support.simulated_node import Work, every, sampled

MIDNIGHT = 1772409600  # 2026-03-02
HOUR = 3600
# Two nodes idle at 200 W together, and a busy core adds 50 W.
SITE = """
[site]
timezone = "UTC"
pue = 1.5
[[hardware]]
nodes = "n[1-2]"
cores = 4
idle_watts = 100
max_watts = 300
off_watts = 0
"""
CONSTANT = SITE + "[carbon]\nintensity = 360\n"
LISTING = """JobID|User|Submit|Start|Elapsed|Timelimit|NCPUS|NodeList|State|TotalCPU|Comment
7|ann|2026-03-02T00:00:00|2026-03-02T00:10:00|01:00:00|01:00:00|4|a1|COMPLETED|02:00:00|green:24h
8|ann|2026-03-02T00:00:00|2026-03-02T00:10:00|01:00:00|01:00:00|2|a2|COMPLETED|02:00:00|
9|bob|2026-03-02T00:00:00|Unknown|00:00:00|01:00:00|2|None assigned|PENDING|00:00:00|
"""


def swf(*jobs):
    """Each job is its submit time, run time, CPUs and CPU time per CPU. Its limit is its run time."""
    rows = (
        f"{n} {at} -1 {run} {cpus} {used} -1 {cpus} {run} -1 1 1{' -1' * 6}"
        for n, (at, run, cpus, used) in enumerate(jobs, 1)
    )
    return f"; UnixStartTime: {MIDNIGHT}\n" + "\n".join(rows) + "\n"


@pytest.fixture
def replay(tmp_path, capsys, monkeypatch):
    """Returns the JSON, with the schedule and standard error added."""
    monkeypatch.chdir(tmp_path)

    def run(trace, *flags, settings=CONSTANT, status=0, form="json"):
        (tmp_path / "site.toml").write_text(settings)
        if isinstance(trace, str):
            (tmp_path / "trace").write_text(trace)
            trace = "trace"
        words = ["replay", "--config", "site.toml", "--format", form, "--schedule", "s.csv", *flags]
        assert main([*words, *([str(trace)] if trace else [])]) == status
        out, err = capsys.readouterr()
        if status or form != "json":
            return err if status else out
        schedule = list(csv.DictReader(io.StringIO((tmp_path / "s.csv").read_text())))
        return {**json.loads(out), "schedule": schedule, "stderr": err}

    return run


@pytest.fixture
def with_grid(tmp_path):
    """Settings under which every day is clean from 12:00 to 14:00, but for the trace's own, when 06:00 is cleaner."""

    def intensity(hour):
        return 10 if hour == 6 else 100 if hour % 24 in (12, 13) else 400

    rows = (f"2026-03-{2 + hour // 24:02}T{hour % 24:02}:00Z,{intensity(hour)}" for hour in range(-24, 72))
    (tmp_path / "grid.csv").write_text("time,carbon_intensity\n" + "\n".join(rows))
    return SITE + '[carbon]\nfile = "grid.csv"\n'


def starts(result, policy):
    return [float(row["start"]) - MIDNIGHT for row in result["schedule"] if row["policy"] == policy]


def test_figures_worked_out_by_hand(replay):
    result = replay(swf((0, 100, 6, 50), (10, 100, 8, -1), (20, 50, 2, 50), (30, -1, 1, -1), (40, 5, 9, 5)))
    fcfs, easy = result["policies"]
    assert (starts(result, "fcfs"), starts(result, "easy")) == ([0, 100, 200], [0, 100, 20])
    # The first uses half its CPU time, and the second is at full use because its own is unknown.
    assert [row["watts"] for row in result["schedule"][:3]] == ["150", "400", "100"]
    assert list(result["schedule"][0]) == ["policy", "id", "submit", "start", "end", "cpus", "watts"]
    assert (easy["energy_j"], fcfs["energy_j"], easy["peak_watts"]) == (200 * 200 + 60_000, 200 * 250 + 60_000, 600)
    assert easy["shared_span_energy_j"] == fcfs["shared_span_energy_j"] == fcfs["energy_j"]
    assert (easy["co2e_g"], easy["shared_span_co2e_g"]) == pytest.approx((15, 16.5))
    assert (easy["jobs"], easy["mean_wait_s"], easy["utilization"]) == (3, 30, 1500 / 1600)
    (power,) = (one for one in easy["prediction"] if (one["quantity"], one["source"]) == ("watts", "all"))
    assert (power["jobs"], power["mean_absolute_error"]) == pytest.approx((2, (210 - 150 + 100 - 70) / 2))
    causes = result["skipped_jobs_by_cause"]
    assert (result["skipped_jobs"], causes["no_run_time"], causes["larger_than_cluster"]) == (2, 1, 1)


@pytest.mark.parametrize(
    ("flags", "table"), [(["--cap", "0.45kW"], ""), (["--cap", "75%"], ""), ([], "[power]\ncap_watts = 450")]
)
def test_the_cap_makes_a_job_wait_and_easy_ignores_it(replay, flags, table):
    result = replay(swf((0, 100, 4, -1), (0, 100, 4, -1)), *flags, settings=CONSTANT + table)
    _, easy, capped = result["policies"]
    assert (result["cap_watts"], easy["seconds_over_cap"], capped["seconds_over_cap"]) == (450, 100, 0)
    assert starts(result, "power-cap") == [0, 100]


def test_the_calendars_cap_holds_a_job_until_it_lifts(replay):
    calendar = '[[power.calendar]]\ncap_watts = 300\nend = "02:00"'
    result = replay(swf((0, 100, 4, -1)), "--policy", "power-cap", settings=CONSTANT + calendar)
    assert starts(result, "power-cap") == [2 * HOUR]


def test_the_forecast_is_the_day_before_and_foresight_stands_apart(replay, with_grid):
    flags = ("--policy", "easy,carbon", "--green", "24h", "--foresight")
    result = replay(swf((0, HOUR, 4, -1)), *flags, settings=with_grid)
    (easy, carbon), (bound,) = result["policies"], result["upper_bounds"]
    assert (starts(result, "carbon"), bound["mean_wait_s"]) == ([12 * HOUR], 6 * HOUR)
    assert bound["policy"] == "carbon, perfect foresight"
    saved_g = [easy["shared_span_co2e_g"] - one["shared_span_co2e_g"] for one in (carbon, bound)]
    assert saved_g == pytest.approx([0.2 * 1.5 * 300, 0.2 * 1.5 * 390])


def test_a_comments_deadline_comes_before_the_setting():
    jobs = [Job(id=str(n), submit_s=0, elapsed_s=9, cpus=1, comment=text) for n, text in enumerate(["green:2h", None])]
    for green_hours, deadlines_s in ((None, [2 * HOUR, None]), (5, [2 * HOUR, 5 * HOUR])):
        settings = Settings(replay=Replay(green_hours=green_hours))
        workload = build_workload(History(Listing(jobs)), settings, Assumptions())
        assert [job.request.deadline_s for job in workload.jobs] == deadlines_s


@pytest.mark.parametrize("cancelled", [0, 300])
def test_only_a_job_whose_comment_asks_is_deferred(replay, with_grid, cancelled):
    # Many rows are read a column at a time.
    listing = LISTING + "".join(f"{n}{LISTING.splitlines()[-1]}\n" for n in range(1, cancelled + 1))
    assert starts(replay(listing, "--policy", "carbon", settings=with_grid), "carbon") == [12 * HOUR, 0]


def test_a_policy_that_can_do_nothing_says_why(replay):
    off_is_idle = CONSTANT.replace("off_watts = 0", "off_watts = 100")
    said = replay(swf((0, 10, 1, -1)), "--policy", "power-cap+carbon+power-down", settings=off_is_idle)["stderr"]
    assert all(words in said for words in ("no cap", "No job has a deadline", "intensity is constant", "no less off"))


def test_a_listing_and_its_database_replay_alike(replay, capsys):
    from_file = replay(LISTING)
    assert main(["import", "trace", "--db", "jobs.db", "--config", "site.toml"]) == 0
    capsys.readouterr()
    assert replay(None, "--db", "jobs.db")["schedule"] == from_file["schedule"]
    assert [(row["id"], row["watts"]) for row in from_file["schedule"][:2]] == [("7", "100"), ("8", "100")]
    assert from_file["skipped_jobs"] == 1


def test_a_job_that_was_deferred_live_keeps_its_deadline(replay, with_grid, capsys, tmp_path):
    (tmp_path / "site.toml").write_text(with_grid)
    (tmp_path / "dump").write_text(
        LISTING.replace("green:24h", "lab").replace("Comment", "Cluster").replace("|\n", "|lab\n")
    )
    assert main(["import", "dump", "--db", "jobs.db", "--config", "site.toml"]) == 0
    capsys.readouterr()
    times = {"decided_s": MIDNIGHT, "start_s": MIDNIGHT + HOUR, "deadline_s": MIDNIGHT + 24 * HOUR}
    deferral = Deferral(cluster="lab", job_id="8", submit_ms=MIDNIGHT * 1000, forecast_saving_g=None, **times)
    with Database("jobs.db") as database:
        database.write(lambda connection: save_deferrals(connection, [deferral], []))
    assert starts(replay(None, "--db", "jobs.db", "--policy", "carbon", settings=with_grid), "carbon") == [0, 12 * HOUR]


def test_a_comment_in_saccts_json_gives_a_deadline(replay):
    dump = json.loads(needs.shared("data/sacct/json-sarc/slurm_23_11_5.json").read_text())
    dump["jobs"][0]["comment"]["job"] = "nightly, green:2d"
    assert any(
        "1 of 1 jobs have a deadline" in one for one in replay(json.dumps(dump), "--policy", "carbon")["assumptions"]
    )


def test_the_jobs_of_a_recording_are_replayed(replay, tmp_path):
    with RecordingWriter("n1.rec") as writer:
        for block in sampled(every(60, 900), work=[Work("5", 2, 1.0, start=60, end=660)]):
            writer.write(block)
    (row,) = replay(tmp_path / "n1.rec", "--policy", "easy")["schedule"]
    assert (row["id"], row["cpus"], float(row["watts"])) == ("5", "2", pytest.approx(50, rel=0.15))


def test_without_named_nodes_the_history_sizes_the_cluster(replay):
    sized = "[[hardware]]\ncores = 4\n"
    assert replay(LISTING, settings="")["cluster"]["cpus"] == 6
    assert replay("; MaxProcs: 18\n" + swf((0, 10, 1, -1)), settings=sized)["cluster"]["cpus"] == 20
    assert replay(swf((0, 10, 5, -1), (5, 10, 4, -1)), settings=sized)["cluster"]["nodes"] == 3
    assert replay(LISTING, settings=sized + "[replay]\nnodes = 7")["cluster"]["nodes"] == 7


def test_the_search_picks_the_largest_saving_within_the_bound_on_waiting(replay):
    trace = swf(*((hour * HOUR, 600, 4, -1) for hour in range(6)))
    grid = CONSTANT + "[replay.tuning]\nidle_s = [60, 1200]\nreserve_shares = [0, 0.5]\nmax_added_wait_s = "
    strict, lax = (replay(trace, "--tune", settings=grid + bound)["power_down"] for bound in ("1", "1000"))
    assert [(one["settings"]["idle_s"], one["settings"]["warm_nodes"]) for one in (strict, lax)] == [(60, 1), (60, 0)]
    assert {"SuspendTime=60", "SuspendExcNodes=n[1-2]:1"} <= set(strict["manager_settings"])
    assert lax["trials"][0]["added_wait_s"] == 5 * 300 / 6


@pytest.mark.parametrize(("kind", "line"), [("oar", 'SCHEDULER_NODE_MANAGER_IDLE_TIME="60"'), ("flux", "idle_s = 60")])
def test_the_best_settings_are_in_the_words_of_the_sites_manager(replay, kind, line):
    grid = CONSTANT + "[replay.tuning]\nidle_s = [60]\nreserve_shares = [0.5]\n"
    found = replay(swf((0, 600, 4, -1), (HOUR, 600, 4, -1)), "--tune", settings=grid + f'[manager]\nkind = "{kind}"')
    assert line in found["power_down"]["manager_settings"]


def test_slurms_counted_sets_hold_no_comma():
    nodes = ["a1", "a2", "a5", "b1", "b2", "b3"]
    lines = power_saving_lines(
        PowerSaving(idle_s=1, boot_s=1, suspend_rate=1, resume_rate=1, warm_nodes=4, nodes=nodes)
    )
    assert "SuspendExcNodes=b[1-3]:3,a[1-2]:1" in lines


@pytest.mark.parametrize(
    ("trace", "flags", "status", "words"),
    [
        (swf((0, -1, 1, -1)), [], 1, "1 with no run time"),
        (swf((0, 5, 99, -1)), [], 1, "The cluster has 8 CPUs"),
        (swf((0, 5, 1, -1)), ["--policy", "eazy"], 2, "Did you mean easy?"),
        (swf((0, 5, 1, -1)), ["--schedule", "trace"], 2, "--schedule trace would overwrite an input"),
        (swf((0, 5, 1, -1)), ["-o", "s.csv"], 2, "the same place"),
        (swf((0, 5, 1, -1)), ["--foresight"], 2, "Add carbon"),
        (swf((0, 5, 1, -1)) + "2 3", ["--strict"], 1, "1 row skipped"),
        ("1 2 3\n", [], 1, "Nor is it an SWF trace"),
        (None, [], 2, "nothing to replay"),
    ],
)
def test_a_mistake_is_named(replay, trace, flags, status, words):
    assert words in replay(trace, *flags, status=status)


@pytest.mark.slow
def test_the_same_input_gives_the_same_output_in_any_process(joulebook, tmp_path, with_grid, monkeypatch):
    (tmp_path / "site.toml").write_text(with_grid)
    trace = gzip.compress(swf(*((n * 97, 300 + n * 31 % 900, 1 + n % 7, n % 300) for n in range(60))).encode())
    flags = ("--policy", "fairshare+power-cap+carbon+power-down", "--cap", "500", "--green", "20h")
    outputs = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        outputs.append(joulebook("replay", "-", "--config", tmp_path / "site.toml", *flags, input=trace).stdout)
    assert outputs[0] == outputs[1]
    assert all(words.encode() in outputs[0] for words in ("60 jobs on 2 nodes", "Prediction", "p^0.5", "SuspendTime"))


def test_the_page_draws_its_plots_and_keeps_text_as_text(replay, with_grid, tmp_path):
    (tmp_path / "<b>.swf").write_text(swf((0, HOUR, 4, -1), (60, HOUR, 8, -1)) + "3 4")
    flags = ("--policy", "easy,power-down", "--cap", "500")
    page = replay(tmp_path / "<b>.swf", *flags, settings=with_grid, form="html")
    with (
        browser.chromium() as chromium,
        browser.tab(chromium, "about:blank", viewport={"width": 400, "height": 800}) as tab,
    ):
        tab.page.set_content(page)
        assert tab.page.locator("figure").count() == 6
        widths = tab.page.locator("polyline").evaluate_all("lines => lines.map(line => line.getBBox().width)")
        assert min(widths) > 280
        assert "<b>.swf, line 4" in tab.page.inner_text("main")
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 400


REAL = pytest.mark.parametrize(
    ("name", "nodes", "cores"), [("swf-hpc2n/hpc2n.swf.gz", 120, 2), ("swf-oar-gofree/gofree_sample.swf", 44, 8)]
)


def real_site(nodes, cores):
    return CONSTANT.replace("n[1-2]", f"n[1-{nodes}]").replace("cores = 4", f"cores = {cores}")


def levels(rows, column):
    """Each sum of the column over the running jobs, and how long it held."""
    changes = defaultdict(float)
    for row in rows:
        changes[float(row["start"])] += float(row[column])
        changes[float(row["end"])] -= float(row[column])
    times = sorted(changes)
    return list(zip(accumulate(map(changes.get, times)), (after - before for before, after in pairwise(times))))


@pytest.mark.slow
@REAL
def test_on_a_real_trace_every_job_runs_and_the_cap_holds(replay, name, nodes, cores):
    path = needs.shared(f"data/traces/{name}")
    lines = (gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()).decode().splitlines()
    fields = [line.split() for line in lines if line.strip() and not line.startswith(";")]
    recorded = {row[0]: (float(row[3]), int(row[4])) for row in fields if float(row[3]) > 0 and int(row[4]) > 0}
    result = replay(path, "--policy", "easy,power-cap", "--cap", "80%", settings=real_site(nodes, cores))
    assert result["skipped_jobs"] == len(fields) - len(recorded)
    easy, capped = ([row for row in result["schedule"] if row["policy"] == one] for one in ("easy", "power-cap"))
    for rows in (easy, capped):
        assert sorted(row["id"] for row in rows) == sorted(recorded)
        for row in rows:
            run_s, cpus = recorded[row["id"]]
            assert float(row["submit"]) <= float(row["start"]) <= float(row["end"]) - run_s + 1e-3
            assert int(row["cpus"]) == cpus
        assert max(levels(rows, "cpus"))[0] <= nodes * cores
    idle_watts = 100 * nodes
    room_watts = 0.8 * (idle_watts + max(levels(easy, "watts"))[0]) - idle_watts
    assert result["cap_watts"] == pytest.approx(idle_watts + room_watts)
    # Jobs that exceed the cap by themselves are counted in here.
    over_s = [sum(s for watts, s in levels(rows, "watts") if watts > room_watts + 0.01) for rows in (easy, capped)]
    assert over_s[1] < min(over_s[0], 0.01 * result["policies"][1]["span_s"])


@pytest.mark.slow
@REAL
def test_on_a_real_trace_no_core_is_used_twice(tmp_path, name, nodes, cores):
    (tmp_path / "site.toml").write_text(real_site(nodes, cores))
    settings = load_settings(str(tmp_path / "site.toml"))
    with open_input(str(needs.shared(f"data/traces/{name}"))) as stream:
        history = History(read_swf(stream, name).listing)
    question = Question(chains=[chain_named(one, settings) for one in ("fcfs", "power-cap+power-down")], cap_share=0.8)
    for outcome in compare(history, question, settings, Intensity(1, "one"), Assumptions()).outcomes:
        held = defaultdict(list)
        for job in outcome.run.result.schedule:
            own = [core for first, end in job.cores for core in range(first, end)]
            assert len(own) == job.cpus
            for core in own:
                held[core].append((job.start_s, job.end_s))
        assert set(held) <= set(range(nodes * cores))
        assert all(one[1] <= then[0] for spans in held.values() for one, then in pairwise(sorted(spans)))


def test_only_the_sites_share_of_the_jobs_gets_a_deadline():
    history = History(Listing([Job(id=str(n), submit_s=0, elapsed_s=9, cpus=1) for n in range(400)]))
    workload = build_workload(history, Settings(replay=Replay(green_hours=5, green_share=0.25)), Assumptions())
    assert sum(job.request.deadline_s is not None for job in workload.jobs) == pytest.approx(100, abs=20)


def test_a_lower_quantile_admits_jobs_that_mostly_draw_little_side_by_side(replay):
    trace = swf(*[(200 * n, 100, 4, used) for n, used in enumerate([100, 10, 10, 10])], *[(1000, 100, 4, 10)] * 2)
    for table, second_s in (("", 1100), ("[replay]\nquantile = 0.5", 1000)):
        result = replay(trace, "--policy", "power-cap", "--cap", "410W", settings=CONSTANT + table)
        assert starts(result, "power-cap")[-2:] == [1000, second_s]


@pytest.mark.parametrize(
    ("table", "over_s", "slowed_s"),
    [
        ("", 20, 80 * (2**0.5 - 1)),
        ("[replay.devices]\ndelay_s = 50", 50, 50 * (2**0.5 - 1)),
        ("[replay.devices]\nspeed_exponent = 1", 20, 80),
        ("[replay.devices]\nfloor = 0.64", 120, 20),
        ("[replay.devices]\nlimited = false", 100, 0),
        ("[policies.power-cap]\nlimit_devices = false", 100, 0),
    ],
)
def test_a_site_describes_how_its_devices_take_a_limit(replay, table, over_s, slowed_s):
    # Light jobs teach the prediction, and the last one draws twice the 100 W that the cap leaves.
    trace = swf(*[(200 * n, 100, 4, 10) for n in range(30)], (9000, 100, 4, 100))
    (capped,) = replay(trace, "--policy", "power-cap", "--cap", "300W", settings=CONSTANT + table)["policies"]
    assert (capped["seconds_over_cap"], capped["slowed_s"]) == pytest.approx((over_s, slowed_s), abs=0.01)
