import time
from contextlib import ExitStack

import pytest
from pytest import approx

from joulebook.analyzer.assumptions import Assumptions
from joulebook.books.books import Books
from joulebook.core.errors import JoulebookError, SettingsError
from joulebook.core.jobs import Job
from joulebook.core.plugins import load_plugin
from joulebook.core.settings import settings_from
from joulebook.store import intensities
from joulebook.store.database import Database
from joulebook.watcher import tasks
from joulebook.watcher.carbon.fetcher import EVERY_S, Fetcher
from tests.support import needs, redfish
from tests.support.carbon_apis import (
    DAY,
    HOUR,
    PASSWORD,
    TOKEN,
    ElectricityMapsApi,
    NesoApi,
    RteApi,
    WattTimeApi,
    seconds,
    serving,
    usual,
)
from tests.support.stored import report_of, rows_of
from tests.support.waiting import wait_for
from tests.support.watcher import Watcher

NOW = seconds("2026-01-03T12:10Z")
TODAY = NOW // DAY * DAY
EVERY_API = pytest.mark.parametrize("kind", [ElectricityMapsApi, NesoApi, RteApi, WattTimeApi])


class Site:
    def __init__(self, api, books):
        self.api, self.books, self.carbon = api, books, books.site.settings.carbon
        provider = load_plugin("carbon_providers", self.carbon.provider)(books.site.settings)
        self.fetcher = Fetcher(books, provider, lambda: api.now_s)

    def turn(self, after_s=0):
        """Returns the calls that it made."""
        self.api.now_s += after_s
        self.api.calls.clear()
        self.fetcher.turn()
        return list(self.api.calls)

    def read(self, what):
        with self.books.database.read() as connection:
            return what(connection, self.carbon)

    def over(self, start_s, length_s=HOUR):
        with self.books.database.read() as connection:
            return self.books.site.intensity(connection, Assumptions()).over(start_s, start_s + length_s)

    def assert_whole(self, since_s, until_s):
        for at in range(since_s, until_s, HOUR):
            assert self.over(at) == (approx(usual(at)), False), at


@pytest.fixture
def open_books(tmp_path):
    for name, secret in (("token", TOKEN), ("password", PASSWORD)):
        (tmp_path / name).touch(mode=0o600)
        (tmp_path / name).write_text(secret + "\n")
    with Database(tmp_path / "books.db") as database:
        yield lambda **carbon: Books(database, settings_from({"carbon": carbon}, tmp_path / "config.toml"), lambda: NOW)


@pytest.fixture
def site_of(open_books):
    with ExitStack() as stack:

        def make(kind, now_s=NOW, **carbon):
            api = stack.enter_context(serving(kind(now_s)))
            return Site(api, open_books(**api.settings | {"url": api.url, "intensity": 2400} | carbon))

        yield make


def hour_job(name, start_s):
    times = {"submit_s": start_s, "start_s": start_s, "end_s": start_s + HOUR, "elapsed_s": HOUR}
    return Job(id=name, user="alice", state="COMPLETED", nodes=1, cpus=4, cpu_time_s=HOUR, **times)


@pytest.mark.slow(keep=1)
@EVERY_API
def test_a_first_turn_stores_a_week_across_new_year_and_no_forecast_reaches_a_footprint(site_of, kind):
    site = site_of(kind)
    site.turn()
    site.assert_whole(TODAY - 7 * DAY, TODAY + 11 * HOUR)
    assert site.over(TODAY + 14 * HOUR) == (2400, True)
    assert max(value or 0 for _, value in site.read(intensities.stored_points)) == approx(330)
    forecast = site.read(intensities.stored_forecast)
    if kind is RteApi:
        assert forecast is None
    else:
        assert (dict(forecast.points)[TODAY + 20 * HOUR], forecast.fetched_s) == (approx(999), NOW)
    assert not any(day.has_gaps for day in rows_of(site.books, "intensity_days"))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("kind", "carbon", "zone", "basis", "midnight", "said"),
    [
        (ElectricityMapsApi, {"zone": "de"}, "DE", "lifecycle", 100, "life-cycle emissions"),
        (ElectricityMapsApi, {"basis": "direct"}, "DE", "direct", 50, "direct emissions"),
        (NesoApi, {}, "GB", "direct", 100, "no life-cycle figures"),
        (NesoApi, {"zone": "13"}, "13", "direct", 100, "modelled average for region 13"),
        (NesoApi, {"zone": "rg10"}, "RG10", "direct", 100, "modelled average for the region of RG10"),
        (RteApi, {}, "FR", "direct", 100, "no life-cycle figures"),
        (WattTimeApi, {}, "CAISO", "direct", 100, "WattTime's average"),
        (WattTimeApi, {"marginal": True}, "CAISO", "marginal", 700, "marginal rate"),
    ],
)
def test_every_value_has_its_provider_zone_and_basis(site_of, kind, carbon, zone, basis, midnight, said):
    site = site_of(kind, **carbon)
    site.turn()
    past = [row for row in rows_of(site.books, "intensities") if not row.is_forecast]
    assert {row[:3] for row in past} == {(kind.settings["provider"], zone, basis)}
    assert not any(row.g_per_kwh == 999 for row in past)
    assert site.over(TODAY) == (approx(midnight), False)
    site.books.put_jobs([hour_job("1", TODAY)])
    site.books.catch_up()
    assert said in report_of(site.books).carbon_source


def test_zones_and_bases_in_one_database_are_not_mixed(site_of):
    direct, lifecycle = (site_of(ElectricityMapsApi, basis=basis) for basis in ("direct", "lifecycle"))
    region, marginal = site_of(NesoApi, zone="13"), site_of(WattTimeApi, marginal=True)
    for site in (direct, lifecycle, region, marginal):
        site.turn()
    assert (direct.over(TODAY)[0], lifecycle.over(TODAY)[0]) == (50, 100)
    for other in (site_of(ElectricityMapsApi, zone="FR"), site_of(NesoApi), site_of(WattTimeApi)):
        assert other.read(intensities.stored_points) == []


@pytest.mark.slow
@EVERY_API
def test_an_outage_of_months_is_caught_up_a_few_calls_at_a_time(site_of, kind):
    site = site_of(kind, now_s=NOW - 100 * DAY)
    site.turn()
    calls = [site.turn(100 * DAY), *(site.turn(EVERY_S) for _ in range(3))]
    assert max(map(len, calls)) <= 8
    assert len(calls[-1]) == 1
    site.assert_whole(TODAY - 107 * DAY, TODAY + 11 * HOUR)


@pytest.mark.parametrize("now", ["2025-12-31T23:50Z", "2026-01-01T00:00Z", "2026-01-01T23:59:30Z"])
def test_neso_loses_no_slot_at_new_year(site_of, now):
    site = site_of(NesoApi, now_s=seconds(now))
    site.turn()
    site.assert_whole(seconds("2025-12-28T00:00Z"), seconds(now) // HOUR * HOUR)
    times = [at for at, _ in site.read(intensities.stored_forecast).points]
    assert len(times) >= 96
    assert times == list(range(times[0], times[-1] + 1, 1800))


def test_stored_co2e_follows_late_and_revised_values_and_nothing_else_is_redone(site_of):
    site = site_of(NesoApi)
    site.books.put_jobs([hour_job("old", TODAY - 40 * DAY + HOUR), hour_job("new", TODAY + 2 * HOUR)])

    def intensity_by_job():
        site.books.catch_up()
        return {row.job.id: row.co2e_g / row.facility_energy_j * 3.6e6 for row in report_of(site.books).jobs}

    assert intensity_by_job() == approx({"old": 2400, "new": 2400})
    site.turn()
    assert intensity_by_job() == approx({"old": 110, "new": 120})
    site.turn(1)
    assert rows_of(site.books, "stale_jobs") == []
    site.api.changed[TODAY + 2 * HOUR + 1800] = 220
    site.turn(1)
    assert len(rows_of(site.books, "stale_jobs")) == 1
    assert intensity_by_job() == approx({"old": 110, "new": 170})


def test_values_stored_just_before_a_crash_still_reach_the_footprints(site_of):
    site = site_of(NesoApi)
    site.books.put_jobs([hour_job("1", TODAY)])
    site.books.catch_up()
    feed = intensities.Feed(provider="neso", zone="GB", basis="direct", is_default_zone=True)
    site.books.database.write(lambda connection: intensities.put_history(connection, feed, [(TODAY, 100)], NOW))
    site.api.canned["/"] = (500, b"")
    with pytest.raises(JoulebookError, match="NESO answered 500"):
        site.turn()
    assert len(rows_of(site.books, "stale_jobs")) == 1


@pytest.mark.slow(keep=1)
@EVERY_API
def test_a_null_is_a_gap_until_a_value_comes_and_never_erases_one(site_of, kind):
    site, hole, kept = site_of(kind), TODAY - 3 * DAY, TODAY - 2 * DAY
    site.api.changed = dict.fromkeys(range(hole, hole + HOUR, 900))
    site.turn()
    assert site.over(hole) == (2400, True)
    site.api.changed = dict.fromkeys(range(kept, kept + HOUR, 900))
    site.turn(DAY)
    site.assert_whole(hole, kept + DAY)


def test_duplicates_count_once_and_impossible_values_are_gaps(site_of):
    site = site_of(NesoApi, backfill_days=0, forecasts=False)
    listed = [
        ("01:00", 80),
        ("00:00", 70),
        ("00:00", 90),
        ("00:00", None),
        ("00:30", -1),
        ("01:30", 9899),
        ("02:00", 0),
    ]
    data = [{"from": f"2026-01-03T{at}Z", "intensity": {"actual": value}} for at, value in listed]
    site.api.canned["/"] = (200, {"data": data})
    assert len(site.turn()) == 1
    assert [value for _, value in site.read(intensities.stored_points)] == [90, None, 80, None, 0]


def test_rte_gives_consolidated_half_hours_for_months_that_have_left_the_real_time_set(site_of):
    site = site_of(RteApi)
    site.api.consolidated_until_s = TODAY - 3 * DAY - HOUR
    site.turn()
    site.assert_whole(TODAY - 7 * DAY, TODAY)


def test_saved_replies_are_read(site_of):
    folder = needs.shared("data/carbon")
    site = site_of(ElectricityMapsApi, now_s=seconds("2024-03-06T19:30Z"), backfill_days=0)
    site.api.canned["history"] = (200, (folder / "electricitymaps-api/carbon_intensity_history.json").read_bytes())
    site.turn()
    assert site.over(seconds("2024-03-05T20:00Z"), 2 * HOUR) == (603, False)
    site = site_of(NesoApi, now_s=seconds("2018-01-20T13:00Z"))
    site.api.canned["/"] = (200, (folder / "neso-api-docs/national.json").read_bytes())
    site.turn()
    assert site.read(intensities.stored_points) == [(seconds("2018-01-20T12:00Z"), 263)]
    site.api.canned["/"] = (400, (folder / "neso-api-docs/error.json").read_bytes())
    with pytest.raises(JoulebookError, match="400 Bad Request"):
        site.turn()


def watttime_reply(**meta):
    return {"data": [], "meta": {"region": "CAISO", "signal_type": "co2_aoer", "units": "lbs_co2_per_mwh"} | meta}


@pytest.mark.parametrize(
    ("kind", "carbon", "canned", "said"),
    [
        (ElectricityMapsApi, {"zone": "XX"}, {}, "zone NL, not XX"),
        (
            ElectricityMapsApi,
            {},
            {"/": {"zone": "DE", "history": [{"datetime": "2026-01-03T00:00Z", "emissionFactorType": "direct"}]}},
            "basis direct, not lifecycle",
        ),
        (NesoApi, {"zone": "13"}, {"/": {"data": [{"regionid": 3, "data": []}]}}, "regionid 3, not 13"),
        (NesoApi, {}, {"/": {}}, "not what its API describes"),
        (NesoApi, {}, {"/": {"data": [{"from": "2026-01-03T00:00"}]}}, "not a time with an offset"),
        (RteApi, {}, {"/": b"<html>Maintenance \xff</html>"}, "not what its API describes"),
        (WattTimeApi, {}, {"v3": watttime_reply(region="PJM")}, "region PJM"),
        (WattTimeApi, {}, {"v3": watttime_reply(signal_type="co2_moer")}, "signal co2_moer"),
        (WattTimeApi, {}, {"v3": watttime_reply(units="percentile")}, "unit percentile"),
        (WattTimeApi, {"username": "other"}, {}, "Check the credentials"),
    ],
)
def test_a_reply_about_something_else_stores_nothing(site_of, kind, carbon, canned, said):
    site = site_of(kind, **carbon)
    site.api.canned = {key: (200, body) for key, body in canned.items()}
    with pytest.raises(JoulebookError, match=said):
        site.turn()
    assert rows_of(site.books, "intensities") == []


@pytest.mark.parametrize(("hours", "key"), [(72, "data"), (24, "history")])
def test_electricity_maps_is_asked_for_the_longest_forecast_that_the_plan_allows(site_of, hours, key):
    site = site_of(ElectricityMapsApi)
    site.api.horizon_hours, site.api.history_key = hours, key
    site.turn()
    site.assert_whole(TODAY, TODAY + 12 * HOUR)
    assert site.read(intensities.stored_forecast).points[-1][0] == TODAY + (12 + hours) * HOUR
    assert site.turn(HOUR).count("/base/carbon-intensity/forecast") == 1


def test_a_free_plan_gets_the_last_day_and_is_seldom_asked_for_more(site_of, caplog):
    site = site_of(ElectricityMapsApi)
    site.api.paid = False
    assert len(site.turn()) == 4
    site.assert_whole(TODAY - 11 * HOUR, TODAY + 12 * HOUR)
    assert site.turn(2 * HOUR) == ["/base/carbon-intensity/history"]
    assert "plan may not include" in caplog.text
    assert TOKEN not in caplog.text
    site.api.paid = True
    site.turn(5 * HOUR)
    site.assert_whole(TODAY - 7 * DAY, TODAY)


def test_throttling_is_heeded_and_what_came_before_it_is_kept(site_of):
    site = site_of(ElectricityMapsApi)
    site.api.canned["past-range"] = (429, b"slow down", ("Retry-After", "7200"))
    site.turn()
    assert site.over(TODAY) == (100, False)
    assert site.turn(7199) == []
    site.api.canned["past-range"] = (429, b"slow down")
    assert site.turn(1)
    assert site.turn(3 * EVERY_S) == []
    site.api.canned.clear()
    site.turn(EVERY_S)
    site.assert_whole(TODAY - 7 * DAY, TODAY)


def test_a_range_that_always_fails_does_not_hold_up_older_ones(site_of):
    site = site_of(NesoApi, now_s=NOW + 100 * DAY)
    site.books.put_jobs([hour_job("1", TODAY + 10 * DAY)])
    site.api.canned = dict.fromkeys(["intensity/2026-03", "intensity/2026-02"], (500, b""))
    for _ in range(3):
        site.turn(EVERY_S)
    site.assert_whole(TODAY + 10 * DAY, TODAY + 20 * DAY)


def test_watttime_logs_in_once_and_again_when_its_token_ends_and_forecasts_the_marginal_rate(site_of):
    site = site_of(WattTimeApi, forecast_zone="CAISO_NORTH")
    assert site.turn().count("/base/login") == 1
    site.api.bearer = "second"
    assert site.turn(EVERY_S) == ["/base/v3/historical", "/base/login", "/base/v3/historical"]
    forecast = site.read(intensities.stored_forecast)
    assert (forecast.zone, forecast.basis) == ("CAISO_NORTH", "marginal")


@pytest.mark.parametrize(
    ("carbon", "said"),
    [
        ({"provider": "nesso"}, "Did you mean neso"),
        ({"provider": "electricitymaps"}, "needs zone and token_file"),
        ({"provider": "electricitymaps", "zone": "Germany", "token_file": "token"}, "Write it as DE"),
        ({"provider": "electricitymaps", "zone": "DE", "token_file": "absent"}, "cannot be read"),
        ({"provider": "watttime", "zone": "CAISO"}, "needs username and password_file"),
        ({"provider": "neso", "zone": "RG10 9AB"}, "first half of a postcode"),
        ({"provider": "neso", "marginal": True}, "means nothing"),
        ({"provider": "neso", "url": "localhost"}, "carbon.url"),
        ({"provider": "neso", "ca_file": "absent"}, "carbon.ca_file"),
        ({"provider": "neso", "file": "GB.csv"}, "both file and provider"),
        ({"provider": "rte", "zone": "DE"}, "RTE has one"),
    ],
)
def test_wrong_settings_are_refused_before_any_request(open_books, carbon, said):
    with pytest.raises(SettingsError, match=said):
        tasks.carbon_tasks(open_books(**carbon))


def test_the_watcher_fetches_at_its_start_and_wrong_settings_stop_it(tmp_path, joulebook):
    with serving(NesoApi(int(time.time()))) as api:
        with (
            Watcher(tmp_path, f'[carbon]\nprovider = "neso"\nurl = "{api.url}"') as watcher,
            Database(watcher.db) as db,
        ):
            books = Books(db, settings_from({}))
            wait_for(lambda: rows_of(books, "intensity_days"), lambda: watcher.log)
            assert len(rows_of(books, "intensities")) > 7 * 48
        watcher.config.write_text(f'[carbon]\nprovider = "watttime"\nurl = "{api.url}"')
        done = joulebook("serve", "--config", watcher.config, "--db", watcher.db, "--listen", "127.0.0.1:0", timeout=60)
    assert (done.returncode, "needs zone and username and password_file" in done.stderr) == (2, True), done.stderr


def test_a_provider_over_tls_is_asked_once_its_certificate_is_trusted(open_books, tmp_path):
    certificate = redfish.self_signed(tmp_path)
    with redfish.serving({}, certificate=certificate) as server:
        for table, is_asked in (({}, False), ({"ca_file": str(certificate)}, True)):
            with pytest.raises(JoulebookError):
                Site(NesoApi(NOW), open_books(provider="neso", url=server.url, **table)).turn()
            assert bool(server.requests) == is_asked
