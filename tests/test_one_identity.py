"""A job counts once, whatever zone, cluster name or listing it comes with, from files and in a database."""

import random
from datetime import UTC, datetime
from itertools import permutations
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace
from pytest import approx

from joulebook import read_jobs
from joulebook.books.books import Books
from joulebook.books.listed_jobs import mend_jobs
from joulebook.client.files import read_files
from joulebook.core.jobs import RUNAWAY
from joulebook.core.settings import load_settings
from joulebook.managers.protocol import ReadOptions
from joulebook.store import job_copies, jobs, sql
from joulebook.store.database import Database
from tests.cli.test_import import command, recording  # noqa: F401
from tests.support import small_site
from tests.support.simulated_node import START_S

H, DAY = 3600, 86_400
JANUARY = datetime(2026, 1, 12, 9, tzinfo=UTC).timestamp()
SPRING = datetime(2026, 3, 29, 1, tzinfo=UTC).timestamp()  # Europe's clocks go forward.
AUTUMN = datetime(2025, 10, 26, 1, tzinfo=UTC).timestamp()
MARCH = datetime(2026, 3, 1, tzinfo=UTC).timestamp()
COLUMNS = "JobID|User|Account|State|Submit|Start|End|Elapsed|Timelimit|NodeList|AllocCPUS|TotalCPU|ConsumedEnergyRaw"


def site(zone="UTC", cluster=None, more=""):
    named = f'cluster = "{cluster}"' if cluster else ""
    hardware = "[[hardware]]\ncores = 32\nthreads_per_core = 1\nmemory_gb = 128\nidle_watts = 150\nmax_watts = 520"
    Path("config.toml").write_text(
        f'[manager]\nkind = "none"\n[site]\ntimezone = "{zone}"\n{named}\n{hardware}\n{more}'
    )


@pytest.fixture
def run(command):  # noqa: F811
    site()
    return command


def job(number, start=JANUARY, length=1800, wait=60, **changes):
    times = {"Submit": start - wait, "Start": start, "End": start + length, "Elapsed": length, "Timelimit": 5 * DAY}
    held = {"NodeList": f"n{number}".replace("_", "x"), "AllocCPUS": 8, "TotalCPU": 4 * length}
    return {"JobID": number, "User": "ana", "Account": "lab", "State": "COMPLETED"} | times | held | changes


def many(count, start=JANUARY):
    return [job(number + 1, start + 431 * number, 600 + 37 * (number % 90)) for number in range(count)]


def running(one, for_s=120):
    return one | {"State": "RUNNING", "End": None, "Elapsed": for_s, "TotalCPU": None}


def pending(one):
    return running(one, 0) | {"State": "PENDING", "Start": None, "NodeList": None}


def dump(name, listed, zone=None, without=(), cluster=None):
    """In that zone's local time, or in seconds since the epoch."""

    def cell(column, value):
        if value is not None and column in ("Submit", "Start", "End"):
            return f"{datetime.fromtimestamp(value, ZoneInfo(zone)):%Y-%m-%dT%H:%M:%S}" if zone else f"{value:.0f}"
        if value is not None and column in ("Elapsed", "Timelimit", "TotalCPU", "Suspended"):
            return f"{value // DAY:.0f}-{value % DAY // H:02.0f}:{value % H // 60:02.0f}:{value % 60:02.0f}"
        return "" if value is None else str(value)

    listed = [one | {"Cluster": cluster} for one in listed] if cluster else listed
    columns = [one for one in dict.fromkeys([*COLUMNS.split("|"), *listed[0]]) if one not in without]
    rows = ["|".join(cell(column, one.get(column)) for column in columns) for one in listed]
    Path(name).write_text("\n".join(["|".join(columns), *rows, ""]))
    return name


def seen(run, *source, keys=("id", "attempt", "state", "start", "end", "elapsed_s", "cpu_time_s")):
    found = run("report", *source, "--format", "json")["jobs"]
    return sorted((*(str(one[key]) for key in keys), round(one["energy_j"] or 0)) for one in found)


def stored(run, *files, **keys):
    """After importing each in turn into a new database."""
    name = f"{len(list(Path().glob('*.db')))}.db"
    Path(name).touch()
    for file in files:
        run("import", *file.split(), "--db", name)
    run("audit", "--db", name)
    return seen(run, "--db", name, **keys)


def feed(name, path="a.db"):
    """As the watcher stores what its manager says."""
    settings = load_settings("config.toml")
    with Database(path, create=True) as database:
        books = Books(database, settings)
        books.put_jobs(read_files([name], ReadOptions(zone=UTC), settings)[0].jobs)
        books.catch_up()


def as_released(*names, change=lambda job: job):
    """Stores every record in a row of its own, with no word on its zone."""
    settings = load_settings("config.toml")
    listed = [one for name in names for one in read_files([name], ReadOptions(zone=UTC), settings)[0].jobs]
    with Database("a.db", create=True) as database:

        def store(connection):
            records = {row: change(replace(one, zone=None)) for row, one in enumerate(listed, 1)}
            jobs._store(connection, dict.fromkeys(records), records, 1)
            sql.write_note(connection, job_copies.UNZONED_NOTE, str(len(records)))

        database.write(store)
        Books(database, settings).catch_up()


@pytest.mark.slow
def test_older_jobs_in_another_zone_are_refused_and_the_zone_settles_it(run):
    truth = many(800)
    dump("a.txt", truth[:200], "UTC"), dump("b.txt", truth, "Europe/Berlin")
    right = seen(run, dump("truth.txt", truth))
    run("import", "a.txt", "--db", "a.db")
    for words in (["import", "b.txt", "--db", "a.db"], ["report", "a.txt", "b.txt"]):
        run(*words, status=1)
        assert "time zone UTC" in run.err and "1 h earlier" in run.err and "--timezone" in run.err
    assert len(seen(run, "--db", "a.db")) == 200
    run("import", "b.txt", "--timezone", "Europe/Berlin", "--db", "a.db")
    assert seen(run, "--db", "a.db") == seen(run, "a.txt", "b.txt", "--timezone", "UTC,Europe/Berlin") == right
    assert len(read_jobs("a.txt", "b.txt", timezone=["UTC", "Europe/Berlin"])) == 800


def test_the_zone_also_settles_it_where_the_stored_side_is_wrong(run):
    truth = many(5)
    run("import", dump("wrong.txt", truth, "Asia/Kolkata"), "--db", "a.db")
    run("import", dump("right.txt", truth, "UTC"), "--db", "a.db", status=1)
    assert "5.5 h later" in run.err
    run("import", "right.txt", "--timezone", "UTC", "--db", "a.db")
    assert seen(run, "--db", "a.db") == seen(run, "right.txt")
    run("import", "wrong.txt", "--db", "a.db")
    assert seen(run, "--db", "a.db") == seen(run, "right.txt")


REQUEUED = [job(7, length=700, State="REQUEUED"), job(7, JANUARY + 1000, wait=300)]
KINDS = {
    "one job": [job(1)],
    "as long as the shift": [job(1, length=H, wait=0)],
    "across summer time": [job(1, SPRING - 5 * H, 9 * H + 7), job(2, SPRING + 4 * H, wait=9 * H)],
    "array tasks": [job(f"5_{task}", NodeList="n1", JobIDRaw=5 + task) for task in range(3)],
    "requeued": REQUEUED,
    "never started": [job(1, length=0, State="CANCELLED", Start=None, NodeList=None)],
}


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("without", [(), ("Submit",), ("Elapsed",)])
@pytest.mark.parametrize("zone", ["Europe/Berlin", "Asia/Kathmandu", "Europe/London"])
@pytest.mark.parametrize("kind", KINDS)
def test_certain_times_win_in_either_order(kind, zone, without, run):
    right = seen(run, dump("sure.txt", KINDS[kind]))
    dump("local.txt", KINDS[kind], zone, without)
    for files in permutations(["sure.txt", "local.txt"]):
        assert seen(run, *files) == stored(run, *files) == right


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("earlier", [running, pending])
@pytest.mark.parametrize("zones", [(None, "Europe/Berlin"), ("America/St_Johns", None)])
def test_a_job_that_had_not_ended_is_found_again_in_another_zone(earlier, zones, run):
    dump("before.txt", [earlier(job(1))], zones[0]), dump("after.txt", [job(1)], zones[1])
    for files in permutations(["before.txt", "after.txt"]):
        assert seen(run, *files) == stored(run, *files) == seen(run, dump("truth.txt", [job(1)]))


@pytest.mark.slow
def test_a_waiting_range_gives_way_to_its_tasks(run):
    tasks = [job(f"5_{task}") for task in range(4)]
    files = [
        dump("a.txt", [pending(job("5_[0-3%2]"))], "Europe/Berlin"),
        dump("b.txt", [tasks[0], pending(job("5_[1-3%2]"))]),
        dump("c.txt", tasks),
    ]
    assert seen(run, *files[:2]) == stored(run, *files[:2]) == seen(run, "b.txt") and len(seen(run, "b.txt")) == 2
    assert seen(run, *files) == stored(run, *files) == stored(run, *files[::-1]) == seen(run, "c.txt")


@pytest.mark.slow
def test_many_tasks_with_one_id_and_no_nodes_are_each_found_again(run):
    tasks = [job(5, JANUARY + at, 4 * H + at, 60 + at, NodeList=None) for at in range(150)]
    files = dump("local.txt", tasks, "Europe/Berlin"), dump("sure.txt", tasks)
    assert (
        seen(run, *files, keys=["start"]) == stored(run, *files, keys=["start"]) == seen(run, files[1], keys=["start"])
    )


def test_one_certain_job_corrects_the_rest_of_a_listing(run):
    truth = many(9)
    dump("sure.txt", truth[4:5]), dump("local.txt", truth, "Europe/Berlin")
    assert stored(run, "sure.txt", "local.txt") == seen(run, "local.txt", "sure.txt") == seen(run, dump("t.txt", truth))


def test_times_that_the_shared_jobs_leave_open_are_refused(run):
    truth = [job(1), job(2, JANUARY + 180 * DAY)]
    run("import", dump("sure.txt", truth[:1]), "--db", "a.db")
    run("import", dump("local.txt", truth, "Europe/Berlin"), "--db", "a.db", status=1)
    run("import", "local.txt", "--timezone", "Europe/Berlin", "--db", "a.db")
    assert seen(run, "--db", "a.db") == seen(run, dump("truth.txt", truth))


def test_a_shifted_minority_is_refused(run):
    truth = [*many(8, SPRING - DAY), job(20, SPRING + DAY)]
    run("import", dump("a.txt", truth, "UTC"), "--db", "a.db")
    run("import", dump("b.txt", truth, "Europe/London"), "--db", "a.db", status=1)
    assert "job 20 1 h earlier" in run.err


@pytest.mark.slow
def test_the_repeated_hour_moves_no_other_job(run):
    site("Europe/Berlin")
    truth = [job(1, AUTUMN + 600, 300), job(2, AUTUMN + DAY)]
    files = dump("sure.txt", truth[:1]), dump("local.txt", truth, "Europe/Berlin")
    assert seen(run, *files) == stored(run, *files) == stored(run, *files[::-1]) == seen(run, dump("t.txt", truth))


def test_dumps_from_two_zones_in_one_file_are_refused(run):
    texts = [Path(dump("a.txt", many(3), zone)).read_text() for zone in ("UTC", "Asia/Tokyo")]
    Path("both.txt").write_text("".join(texts))
    run("report", "both.txt", status=1)
    assert "twice" in run.err


def test_the_managers_feed_corrects_an_import(run):
    run("import", dump("local.txt", many(4), "Europe/Berlin"), "--db", "a.db")
    feed(dump("live.txt", many(6)))
    assert seen(run, "--db", "a.db") == seen(run, "live.txt")


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("state", ["COMPLETED", "REQUEUED"])
def test_runs_that_are_alike_and_an_hour_apart_stay_apart(state, run):
    """As scrontab makes them: one id, and each submitted as the last one ends."""
    runs = [job(9, JANUARY + hour * H, 20, H - 20, State=state) for hour in range(6)]
    files = [dump("a.txt", runs[:3], "UTC"), dump("b.txt", runs[3:], "UTC")]
    assert len(seen(run, *files)) == len(stored(run, *files)) == len(stored(run, *files[::-1])) == 6
    for at in range(5):
        feed(dump("live.txt", [runs[at], pending(runs[at + 1])]))
    assert len(seen(run, "--db", "a.db")) == 6


def test_reused_ids_and_other_clusters_stay_apart(run):
    dump("a.txt", [job(1), job(2), job(3)], "UTC", cluster="alpha")
    dump("b.txt", [job(1, User="bo"), job(2, JANUARY + H, 1801), job(3, NodeList="m1")], "UTC", cluster="beta")
    dump("c.txt", [job(1, JANUARY + 40 * DAY), job(2, JANUARY + H, User="bo")], "UTC", cluster="alpha")
    found = stored(run, "a.txt", "b.txt", "c.txt", keys=["cluster"])
    assert found == seen(run, "a.txt", "b.txt", "c.txt", keys=["cluster"])
    assert [cluster for cluster, _ in found] == ["alpha"] * 5 + ["beta"] * 3


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("old", "new", "name"),
    [("lab", "Lab", "Lab"), ("lab", "orion", "orion"), (None, "lab", "lab"), ("lab", None, "lab")],
)
def test_a_renamed_cluster_keeps_its_jobs_together(old, new, name, run):
    truth = many(9)
    site(cluster=old)
    run("import", dump("a.txt", truth[:4], "UTC"), "--db", "a.db")
    site(cluster=new)
    run("import", dump("b.txt", truth[3:6], "UTC"), "--db", "a.db")
    run("import", dump("c.txt", truth[6:8], "UTC"), "--db", "a.db")
    run("import", dump("d.txt", truth[8:], "UTC", cluster=old), "--db", "a.db")
    assert seen(run, "--db", "a.db", "--cluster", name) == seen(run, dump("truth.txt", truth))
    run("audit", "--db", "a.db")


@pytest.mark.slow
def test_a_rename_takes_budgets_along_and_leaves_closed_statements(run):
    period = ["--since", "2026-01-01", "--until", "2026-02-01", "--db", "a.db"]
    site(cluster="lab")
    run("import", dump("a.txt", many(3), "UTC"), "--db", "a.db")
    run("budget", "set", "lab", "--cluster", "lab", "--kwh", "50", *period)
    closed = run("statement", "--close", *period, "--format", "json")
    site(cluster="orion")
    run("import", "a.txt", "--db", "a.db")
    assert run("statement", *period, "--format", "json") == closed
    (budget,) = run("budget", "show", "--at", "2026-01-20", "--db", "a.db", "--format", "json")["budgets"]
    assert budget["cluster"] == "orion" and budget["used_kwh"] > 0


def test_files_from_before_and_after_a_rename_are_one_cluster(run):
    truth = many(5)
    files = dump("a.txt", truth[:3], cluster="lab"), dump("b.txt", truth[2:], "Europe/Berlin", cluster="orion")
    for order in permutations(files):
        assert seen(run, *order, "--cluster", "orion") == seen(run, dump("truth.txt", truth))


def piece(one, since, until):
    """As --truncate gives it: only the times are cut."""
    start, end = max(one["Start"], since), min(one["End"], until)
    cut = one | {"Start": start, "End": end, "Elapsed": end - start}
    return [cut, cut | {"JobID": f"{one['JobID']}.batch", "User": None, "Timelimit": None}]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("edges", [(0,), (0, DAY), (-DAY, 0, DAY)])
def test_truncated_pieces_are_one_job(edges, run):
    whole = job(190, MARCH - 2 * DAY, 4 * DAY, AllocCPUS=32, TotalCPU=125 * DAY, ConsumedEnergyRaw=172_800_000)
    cuts = [0, *(MARCH + edge for edge in edges), 2 * MARCH]
    files = [dump(f"{at}.txt", piece(whole, *cuts[at : at + 2]), "UTC") for at in range(len(edges) + 1)]
    right = seen(run, dump("whole.txt", piece(whole, 0, 2 * MARCH)))
    assert right[0][-1] == 172_800_000
    Path("joined.txt").write_text("".join(Path(name).read_text() for name in files))
    for order in (files, files[::-1], [files[-1], files[0]], [files[0], "whole.txt"], ["joined.txt"]):
        assert seen(run, *order) == stored(run, *order) == right


def test_a_piece_from_while_it_ran_gives_the_start(run):
    whole = job(190, MARCH - 2 * DAY, 4 * DAY)
    files = dump("a.txt", [running(whole, 2 * DAY)]), dump("b.txt", piece(whole, MARCH, 2 * MARCH))
    for order in permutations(files):
        assert seen(run, *order) == stored(run, *order) == seen(run, dump("whole.txt", [whole]))


@pytest.mark.slow
def test_a_runaway_job_counts_up_to_its_limit(run):
    lost = job(1, Timelimit=H)
    right = seen(run, dump("hour.txt", [running(lost, H)]))
    files = dump("early.txt", [running(lost, 5 * H)]), dump("late.txt", [running(lost, 200 * DAY)])
    assert seen(run, "late.txt") == seen(run, *files) == stored(run, *files) == stored(run, *files[::-1]) == right
    assert run("report", "late.txt", "--format", "json")["jobs"][0]["notes"] == [RUNAWAY]
    assert seen(run, "late.txt", "--since", "2026-02-01") == []
    ended = dump("ended.txt", [job(1, length=3 * DAY, Timelimit=H)])
    assert stored(run, "late.txt", ended) == seen(run, ended)


@pytest.mark.parametrize(
    ("rows", "elapsed_s"),
    [
        ([running(job(1, Timelimit=H), 5 * H)], 5 * H),
        ([running(job(1, Timelimit=H), 600) | {"Suspended": 30 * DAY}], 600),
        ([running(job(1, Timelimit=None), 200 * DAY)], 200 * DAY),
        ([running(job(1, Timelimit=H), 600), running(job(1, Timelimit=9 * DAY), 8 * DAY)], 8 * DAY),
        ([running(job(1, Timelimit=H), 200 * DAY), job("1.0", JANUARY + DAY, H)], DAY + H),
    ],
    ids=["OverTimeLimit", "suspended", "unlimited", "raised", "a late step"],
)
def test_a_long_job_is_not_cut_short(rows, elapsed_s, run):
    assert run("report", dump("a.txt", rows), "--format", "json")["totals"]["cpu_hours"] == approx(8 * elapsed_s / H)


def test_a_running_job_with_no_start_is_not_in_every_later_period(run):
    dump("a.txt", [running(job(1))], without=["Start"])
    assert len(seen(run, "a.txt", "--since", "2026-01-01")) == 1
    assert seen(run, "a.txt", "--since", "2026-02-01") == []


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("zone", "cluster"), [("Europe/Berlin", "lab"), ("UTC", "Lab"), ("Asia/Tokyo", "orion")])
def test_audit_names_stored_doubles_and_recompute_merges_them(zone, cluster, run):
    truth = [*many(4), *REQUEUED]
    as_released(dump("a.txt", truth, zone, cluster="lab"), dump("b.txt", truth, "UTC", cluster=cluster))
    assert run("audit", "--db", "a.db", "--format", "json", status=1)["job_faults"] == 6
    assert "job 7 of 2026-01-12" in run.err and "stored twice" in run.err and "joulebook recompute" in run.err
    run("audit", "--db", "a.db", "--since", "2026-02-01")
    run("recompute", "--db", "a.db")
    run("audit", "--db", "a.db")
    assert seen(run, "--db", "a.db", "--cluster", cluster) == seen(run, "b.txt")


def test_jobs_from_before_zones_were_noted_are_not_taken_as_certain(run):
    as_released(dump("wrong.txt", many(3), "Europe/Berlin"))
    run("import", dump("right.txt", many(3), "UTC"), "--db", "a.db", status=1)
    run("import", "right.txt", "--timezone", "UTC", "--db", "a.db")
    assert seen(run, "--db", "a.db") == seen(run, "right.txt")


def test_recompute_stops_a_runaway_that_was_stored_whole(run):
    note = "It is far past its time limit, so Slurm may have missed its end: see sacctmgr show runawayjobs."
    name = dump("a.txt", [running(job(1, Timelimit=H), 200 * DAY)])
    as_released(name, change=lambda one: replace(one, elapsed_s=200 * DAY, notes=(note,)))
    run("audit", "--db", "a.db", status=1)
    run("recompute", "--db", "a.db")
    run("audit", "--db", "a.db")
    assert seen(run, "--db", "a.db") == seen(run, name)


SAMPLED = [job(at, START_S, NodeList="n1", AllocCPUS=2, TotalCPU=busy_s) for at, busy_s in ((1, 3600), (2, 0))]


def energies_j(run):
    found = run("report", "--db", "a.db", "--format", "json")["jobs"]
    return sorted((one["id"], round(one["energy_j"], -3)) for one in found)


@pytest.mark.slow
def test_corrected_and_renamed_jobs_get_their_samples(run):
    Path("config.toml").write_text(small_site.TOML)
    run("import", dump("wrong.txt", SAMPLED, "Europe/Berlin"), recording(), "--cluster", "lab", "--db", "a.db")
    run("import", dump("right.txt", SAMPLED), "--cluster", "orion", "--db", "a.db")
    run("audit", "--db", "a.db")
    assert energies_j(run) == sorted(small_site.ENERGIES_J.items())


@pytest.mark.slow
@pytest.mark.parametrize("expired", [False, True])
def test_merged_doubles_keep_their_charges(expired, run):
    Path("config.toml").write_text(small_site.TOML)
    as_released(dump("a.txt", SAMPLED, cluster="lab"), dump("b.txt", SAMPLED, "Asia/Kathmandu", cluster="lab"))
    run("import", recording(), "--db", "a.db")
    with Database("a.db") as database:
        books = Books(database, load_settings("config.toml"), lambda: START_S + expired * 100 * DAY)
        books.expire()
        mend_jobs(books)
        books.catch_up()
    run("audit", "--db", "a.db")
    assert energies_j(run) == sorted(small_site.ENERGIES_J.items())


@pytest.mark.slow
def test_a_runaway_job_counts_up_to_its_last_sample(run):
    Path("config.toml").write_text(small_site.TOML)
    files = dump("a.txt", [running(one | {"Timelimit": 60}, 200 * DAY) for one in SAMPLED]), recording()
    run("import", *files, "--db", "a.db")
    assert dict(energies_j(run)) == approx(small_site.ENERGIES_J, rel=0.01)
    assert seen(run, *files, keys=["elapsed_s"]) == seen(run, "--db", "a.db", keys=["elapsed_s"])


def on_n1(number, cpus, busy, start=JANUARY, **changes):
    return job(number, start, H, **{"NodeList": "n1", "AllocCPUS": cpus, "TotalCPU": cpus * H * busy} | changes)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("rows", "status"),
    [
        ([on_n1(1, 32, 0.9), on_n1(2, 32, 0.9)], 1),
        ([on_n1(1, 16, 1), on_n1(2, 16, 1), on_n1(3, 32, 1, JANUARY + H - 30)], 0),
        ([on_n1(1, 32, 0.5), on_n1(2, 32, 0.5)], 0),
        ([on_n1(1, 32, 1, End=JANUARY + 2 * H), on_n1(2, 32, 1, JANUARY + 600)], 0),
        ([on_n1(1, 34, 1, NodeList="n[1-2]"), on_n1(2, 30, 1)], 0),
        ([on_n1(1, 64, 1), on_n1(2, 64, 1)], 0),
        ([on_n1(1, 32, 1, Cluster="alpha"), on_n1(2, 32, 1, Cluster="beta")], 0),
    ],
    ids=["overfull", "full", "oversubscribed", "suspended", "uneven", "larger than it says", "two clusters"],
)
def test_audit_finds_a_node_that_holds_more_than_it_has(rows, status, run):
    run("import", dump("a.txt", rows), "--db", "a.db")
    run("audit", "--db", "a.db", status=status)
    assert ("n1 has 32 CPUs" in run.err) == bool(status)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_overlapping_listings_in_any_zone_give_the_truth(seed, run):
    chance = random.Random(seed)
    truth = [job(at + 1, SPRING + chance.randrange(-9 * DAY, 9 * DAY), chance.randrange(1, DAY)) for at in range(40)]
    site("America/New_York")
    for step in range(6):
        zone, cluster = chance.choice([None, "UTC", "Europe/Berlin", "Australia/Adelaide"]), chance.choice("aAb")
        name = dump(f"{step}.txt", chance.sample(truth, 15), zone, cluster=cluster)
        run("import", name, "--db", "a.db", *["--timezone", zone] * bool(zone and (step or seed)))
    feed(dump("truth.txt", truth, cluster="b"))
    assert seen(run, "--db", "a.db", "--cluster", "b") == seen(run, "truth.txt")


def timetable(count, period=H):
    """The runs of a scrontab job, each submitted as the last one ends."""
    ends = [JANUARY + at * period + 20 + at * at % 7 for at in range(-1, count)]
    starts = [JANUARY + at * period for at in range(count)]
    return [job(9, start, end - start, start - before) for start, before, end in zip(starts, ends, ends[1:])]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("period", [H, DAY])
@pytest.mark.parametrize("zone", ["Europe/Berlin", "Atlantic/Azores"])
def test_the_runs_of_a_timetable_count_once_when_their_listing_is_corrected(zone, period, run):
    truth = timetable(12, period)
    files = dump("local.txt", truth[2:10], zone), dump("sure.txt", truth)
    assert stored(run, *files) == stored(run, *files[::-1]) == seen(run, "sure.txt")


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("zone", [None, "UTC"])
@pytest.mark.parametrize("hours", [1, 6])
def test_two_lone_runs_of_a_timetable_stay_apart(hours, zone, run):
    """Without -D, each listing has only the last."""
    runs = [job(9, JANUARY + at * H, 20, H - 20, TotalCPU=7 + at) for at in (0, hours)]
    files = dump("a.txt", runs[:1], zone), dump("b.txt", runs[1:], zone)
    assert len(seen(run, *files)) == len(stored(run, *files)) == 2


@pytest.mark.slow
def test_the_rest_of_a_corrected_listing_is_not_stored_twice_later(run):
    truth = [*many(9), *(job(f"50_{task}") for task in range(3))]
    local, part = dump("local.txt", truth, "Europe/Berlin"), dump("part.txt", truth[:2])
    right = seen(run, dump("sure.txt", truth))
    for again in (local, "sure.txt", f"{local} --timezone Europe/Berlin"):
        assert stored(run, local, part, again) == right


def test_a_runaway_job_does_not_crowd_the_node_that_it_has_left(run):
    site(more="gpus = 4")
    held = {"NodeList": "n1", "AllocTRES": "cpu=8,gres/gpu=4,node=1"}
    lost = running(job(1, Timelimit=2 * DAY, **held), 200 * DAY)
    assert len(stored(run, dump("a.txt", [lost, job(2, JANUARY + H, 9 * H, **held)]))) == 2
