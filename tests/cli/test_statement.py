import csv
import io
import json
import re
from datetime import UTC, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from pytest import approx

from joulebook.analyzer.meter_file import read_meter_file
from joulebook.books.books import Books
from joulebook.cli.main import main
from joulebook.core.errors import InputError
from joulebook.core.jobs import Job
from joulebook.core.settings import load_settings
from joulebook.store.database import Database
from tests.support.simulated_node import START_S, Work, every, power, sampled

HOUR = 3600
# The node draws 400 W from 22:00 on 28 February to 04:00. Until 02:00 one job holds and uses all of it.
FIRST = -36 * HOUR
HOSTILE = "=cmd<script>alert(1)</script>"
SETTINGS = """
[store]
db = "books.db"
[manager]
kind = "none"
[site]
timezone = "UTC"
pue = 1.5
[carbon]
file = "grid.csv"
[cost]
price_per_kwh = 0.2
currency = "EUR"
[[hardware]]
cores = 4
idle_watts = 100
max_watts = 400
embodied_kg = 1000
[[statement.loads]]
name = "Storage"
watts = 1000
since = 2026-03-01
until = 2026-03-02
"""


@pytest.fixture
def run(tmp_path, capsys):
    config = tmp_path / "config.toml"
    config.write_text(SETTINGS)
    # 100 g/kWh until 01:00 on 1 March, and 300 after it.
    grid = (f"{START_S + FIRST + hour * HOUR},{100 if hour < 3 else 300}\n" for hour in range(-30, 80))
    (tmp_path / "grid.csv").write_text("time,intensity\n" + "".join(grid))
    work = Work("1", 4, 4, start=FIRST, end=FIRST + 4 * HOUR)
    work.cpu_ms = lambda at: round((min(at, work.end) - FIRST) * 4000)
    with Database(tmp_path / "books.db") as database:
        books = Books(database, load_settings(config), clock=lambda: START_S)
        books.put_jobs([work.listed(user="ada", account=HOSTILE)])
        books.put_blocks(sampled(every(60, FIRST + 6 * HOUR, FIRST), [power("node", 400)], [work], booted=2 * FIRST))
        books.catch_up()

    def command(*words, status=0):
        assert main([*map(str, words), "--config", str(config)]) == status
        return capsys.readouterr()

    return command


def stated(run, since="2026-02-01", until="2026-04-01", *words):
    return json.loads(run("statement", "--since", since, "--until", until, "--format", "json", *words).out)


def lines(part, figure="energy_kwh"):
    return {line["line"]: line[figure] for line in part["lines"] if line["energy_kwh"]}


def test_the_lines_are_right_and_agree_with_the_report(run):
    statement = stated(run)
    assert lines(statement) == approx({"jobs": 1.6, "idle": 0.8, "declared": 24, "overhead": 13.2})
    assert lines(statement, "co2e_kg") == approx({"jobs": 0.24, "idle": 0.24, "declared": 7, "overhead": 3.74})
    assert statement["total"]["cost"] == approx(39.6 * 0.2)
    assert statement["total"]["measured_share"] == approx(2.4 / 26.4)
    assert any("holds nothing for 57 days" in sentence for sentence in statement["assumptions"])
    reported, own = json.loads(run("report", "--format", "json").out)["totals"], statement["groups"][0]
    assert own["key"] == HOSTILE
    assert own["total"]["energy_kwh"] * 3.6e6 == approx(reported["facility_energy_j"])
    for name in ("co2e", "embodied_co2e"):
        assert own["total"][f"{name}_kg"] * 1000 == approx(reported[f"{name}_g"])


def test_the_sampled_lines_agree_with_the_audit(run):
    audit, drawn = json.loads(run("audit", "--format", "json").out), lines(stated(run))
    assert (drawn["jobs"] * 3.6e6, drawn["idle"] * 3.6e6) == approx((audit["jobs_j"], audit["idle_j"]))


def test_a_job_is_split_between_months(run):
    months = stated(run, "2026-02-01", "2026-04-01", "--by", "month")["groups"]
    assert {month["key"]: lines(month)["jobs"] for month in months} == approx({"2026-02": 0.8, "2026-03": 0.8})


def test_an_edge_within_a_day_follows_the_energy_and_the_grid(run):
    statement = stated(run, "2026-03-01T01:06", "2026-03-01T02:30")
    assert lines(statement) == approx({"jobs": 0.36, "idle": 0.2, "declared": 1.4, "overhead": 0.98})
    assert statement["total"]["co2e_kg"] == approx(2.94 * 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("edge", ["2026-02-28T23:07", "2026-03-01", "2026-03-01T02:00", "2026-03-01T03:33:20"])
def test_two_periods_add_up_to_the_one_that_they_make(run, edge):
    whole, first, second = (one["total"] for one in (stated(run), stated(run, until=edge), stated(run, edge)))
    for name in ("energy_kwh", "co2e_kg", "cost", "embodied_co2e_kg"):
        assert first[name] + (second[name] or 0) == approx(whole[name])


@pytest.mark.slow
def test_a_closed_statement_stays_and_a_recomputation_is_a_restatement(run, tmp_path):
    closed = stated(run, "2026-02-01", "2026-04-01", "--close")
    assert closed["status"] == "closed" and stated(run) == closed and closed["restatement"] is None
    (tmp_path / "config.toml").write_text(SETTINGS.replace("pue = 1.5", "pue = 2"))
    run("recompute", "--since", "2026-02-01", "--until", "2026-04-01", "--keep-charges")
    later = stated(run, "2026-02-01", "2026-04-01", "--close")
    assert later | {"restatement": None} == closed
    assert later["restatement"]["total"]["energy_kwh"] == approx(52.8)
    table = run("statement", "--since", "2026-02-01", "--until", "2026-04-01").out
    assert re.search(r"Total +52\.800 +\+13\.200", table)
    assert "2026-02-01T00:00:00Z" in run("statement", "--list").out


def test_a_closed_statement_outlasts_a_change_of_currency(run, tmp_path):
    closed = stated(run, "2026-02-01", "2026-04-01", "--close")
    (tmp_path / "config.toml").write_text(SETTINGS.replace("EUR", "CHF"))
    assert stated(run) == closed
    shown = run("statement", "--since", "2026-02-01", "--until", "2026-04-01")
    assert "could not be compared" in " ".join(shown.out.split()) and "a change of the currency" in shown.err
    run("statement", "--since", "2026-02-02", "--until", "2026-04-01", status=1)


def test_what_is_not_final_is_not_closed(run, tmp_path):
    def refusal(since, until):
        return run("statement", "--close", "--since", since, "--until", until, status=1).err

    assert "has not ended" in refusal("2026-02-01", f"{datetime.now(UTC).year + 2}-01-01")
    assert "holds nothing" in refusal("2025-02-01", "2025-03-01")
    with Database(tmp_path / "books.db") as database:
        late = Job(id="2", state="COMPLETED", start_s=START_S, end_s=START_S + 60, elapsed_s=60, cpus=1)
        Books(database, load_settings(tmp_path / "config.toml")).put_jobs([late])
    assert "still being worked out" in refusal("2026-02-01", "2026-04-01")


def test_a_meter_is_compared_over_the_time_that_it_covers(run, tmp_path):
    file = tmp_path / "meter.csv"
    for energy_kwh in (9, 2.5):
        file.write_text(f"start,end,kWh\n2026-03-01 00:00,2026-03-01 01:00,{energy_kwh}\n")
        run("statement", "--import-meter", file, "--meter-name", "main")
    run("statement", "--import-meter", file, "--meter", "it")
    facility, it = stated(run)["meters"]
    assert (facility["metered_kwh"], facility["stated_kwh"], facility["difference_kwh"]) == approx((2.5, 2.1, 0.4))
    assert it["stated_kwh"] == approx(1.4) and it["covered_share"] == approx(1 / (59 * 24))


@pytest.fixture
def meter(run, tmp_path):
    """Imports a reading for each hour from midnight on 1 March. An empty one is a gap."""

    def imported(hourly_kwh, *words, status=0):
        rows = (f"2026-03-01 0{hour}:00,2026-03-01 0{hour + 1}:00,{kwh}\n" for hour, kwh in enumerate(hourly_kwh))
        (tmp_path / "meter.csv").write_text("start,end,kwh\n" + "".join(rows))
        return run("statement", "--import-meter", tmp_path / "meter.csv", *words, status=status).err

    return imported


def metered_kwh(run):
    return sum(one["metered_kwh"] for one in stated(run)["meters"])


def test_named_meters_add_up_and_one_imported_again_counts_once(run, meter):
    meter([1, 2], "--meter-name", "east")
    meter([10, 20], "--meter-name", "west")
    assert metered_kwh(run) == approx(33)
    meter([10, 20], "--meter-name", "west")
    meter([11, 21], "--meter-name", "West")
    assert metered_kwh(run) == approx(35)
    assert "east, west" in meter([5, 6], status=1)
    run("statement", "--remove-meter", "West")
    assert metered_kwh(run) == approx(3)
    assert "Those stored are: east" in run("statement", "--remove-meter", "west", status=1).err


def test_readings_without_a_name_never_replace_another_meters(run, meter):
    meter([1, 2, 3])
    meter([1, 2, 4, 5])  # The last export's final hour was not over.
    assert "--meter-name main" in meter([10, 20, 30, 40], status=1)
    assert metered_kwh(run) == approx(12)
    meter([10, 20, 30, 40], "--meter-name", "west")
    assert metered_kwh(run) == approx(112)


def test_one_meter_under_a_second_name_is_not_counted_twice(run, meter, tmp_path):
    meter([1, 2])
    assert "--remove-meter main" in meter([1, 2, 3], "--meter-name", "east", status=1)
    (tmp_path / "coarse.csv").write_text("start,end,kwh\n2026-03-01 00:00,2026-03-01 02:00,3\n")
    run("statement", "--import-meter", tmp_path / "coarse.csv", "--meter-name", "east", status=1)
    run("statement", "--remove-meter", "main")
    meter([1, 2, 3], "--meter-name", "east")
    assert metered_kwh(run) == approx(6)


def test_a_gap_in_one_meter_is_left_out_of_the_sum_and_a_later_start_is_named(run, meter):
    meter([1, 2, 3, 4], "--meter-name", "east")
    meter(["", 20, "", 40], "--meter-name", "west")
    statement = stated(run)
    (both,) = statement["meters"]
    assert (both["metered_kwh"], both["covered_share"]) == approx((67, 3 / (59 * 24)))
    assert "The readings of west begin later" in json.dumps(statement)


def test_what_is_printed_adds_up_and_names_stay_text(run):
    period = ("statement", "--since", "2026-02-28T22:31:07", "--until", "2026-03-01T03:11:13")
    page = run(*period, "--format", "html").out
    assert "<script" not in page and "&lt;script&gt;" in page
    rows = [re.findall(r"<td>(.*?)</td>", row) for row in page.split("<tbody>")[1].split("</tbody>")[0].split("</tr>")]
    for column in (0, 3, 4):
        *parts, total = (int(re.sub(r"\D", "", row[column])) for row in rows if row)
        assert sum(parts) == total > 0
    *parts, total = csv.DictReader(io.StringIO(run(*period, "--format", "csv").out))
    assert parts[0]["group"] == "'" + HOSTILE
    assert sum(float(row["energy_kwh"]) for row in parts) == approx(float(total["energy_kwh"]))


def readings(tmp_path, text, form=None, zone=UTC):
    (tmp_path / "meter.csv").write_text(text)
    return read_meter_file(str(tmp_path / "meter.csv"), zone, form, None)


@pytest.mark.parametrize(
    ("text", "form"),
    [
        ("From;To;Energy (MWh)\n2.3.2026 10:00;2.3.2026 11:00;0,0015\n2.3.2026 11:00;2.3.2026 12:00;0,002\n", None),
        ("time,register_kwh\n2026-03-02 12:00,103.5\n2026-03-02 11:00,101.5\n2026-03-02 10:00,100\n", None),
        ("Date,Time,Wh\n2026-03-02,11:00,1500\n2026-03-02,12:00,2000\nTotal,,3500\n", "end"),
        ("start,kwh,price_per_kwh\n,kWh,EUR\n2026-03-02 10:00,1.5,9\n2026-03-02 11:00,2,9\n", None),
    ],
)
def test_each_layout_of_a_meter_file_gives_the_same_readings(tmp_path, text, form):
    hours = [(START_S, START_S + HOUR, approx(5.4e6)), (START_S + HOUR, START_S + 2 * HOUR, approx(7.2e6))]
    assert readings(tmp_path, text, form) == hours


@pytest.mark.parametrize(
    "rows",
    [
        "start;kwh\n2026-03-02;1.251\n2026-03-03;1.302\n",
        "start\tkwh\n02.03.2026\t1.251\n03.03.2026\t1.302\n",
        "start,kwh\n2026-03-02,1.250\n2026-03-03,980\n",
    ],
)
def test_a_point_that_may_mark_thousands_refuses_a_meter_file(tmp_path, rows):
    with pytest.raises(InputError, match="could mark decimals or thousands"):
        readings(tmp_path, rows)


@pytest.mark.parametrize(
    ("title", "kwh"),
    [
        *((title, 1e-3) for title in ("Wh", "peak_wh", "Room (Wh)", "SystemWh", "ReadingWh", "sum Wh")),
        *((title, 1) for title in ("KWH", "EnergykWh", "energy [kW h]", "kWh used", "totalkwh")),
        *((title, 1e3) for title in ("mwh", "EnergyMWh", "MWh total")),
        ("Energy (GWh)", 1e6),
    ],
)
def test_a_meter_is_read_in_the_unit_of_its_title(tmp_path, title, kwh):
    first, _ = readings(tmp_path, f"start,{title}\n2026-03-02,1.250\n2026-03-03,980.000\n")
    assert first.energy_j == approx(1.25 * kwh * 3.6e6)


@pytest.mark.parametrize("title", ["W", "Power (kW)"])
def test_a_power_is_not_taken_for_an_energy(tmp_path, title):
    with pytest.raises(InputError, match="a power in W or kW"):
        readings(tmp_path, f"start,{title}\n2026-03-02,5\n2026-03-03,6\n")


def test_the_hour_that_repeats_is_read_twice(tmp_path):
    times = ["00:30", "01:00", "01:30", "01:00", "01:30", "02:00", "02:30"]
    rows = "".join(f"2026-10-25 {start},2026-10-25 {end},1\n" for start, end in pairwise(times))
    found = readings(tmp_path, "start,end,kwh\n" + rows, zone=ZoneInfo("Europe/London"))
    assert [one.end_s - one.start_s for one in found] == [1800] * 6


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,kwh\n2026-03-02,1\n2026-03-03,2\n", "--readings register"),
        ("time,kW\n2026-03-02,1\n", "no header"),
        ("start,end,kwh\n2026-03-02,2026-03-04,1\n2026-03-03,2026-03-05,1\n", "line 3 overlaps"),
        ("start,end,kwh\n2026-03-02,2026-03-04,-1\n", "line 2: '-1'"),
    ],
)
def test_a_doubtful_meter_file_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        readings(tmp_path, text)


def test_the_organisation_heads_the_statement(run, tmp_path):
    (tmp_path / "config.toml").write_text(SETTINGS + '[statement]\norganisation = "Research Computing"')
    assert "Research Computing" in run("statement", "--since", "2026-02-01", "--until", "2026-04-01").out
