"""After any change of settings, the books are those of a clean import."""

import logging
from datetime import date
from itertools import count

import pytest
from msgspec.structs import replace
from pytest import approx

from joulebook.books import basis
from joulebook.books.audit import audit_database
from joulebook.books.books import Books
from joulebook.books.history import keep_followed
from joulebook.books.invalidation import require_current
from joulebook.books.statements import issue_statement
from joulebook.core.errors import StaleError
from joulebook.core.jobs import Job
from joulebook.core.settings import Tables, settings_from
from joulebook.core.settings.site import Site
from joulebook.core.zones import utc_text
from joulebook.store import mail, outdated
from joulebook.store.dashboard import HOLDERS, footprints
from joulebook.store.database import Database
from joulebook.store.schema.base import notes
from joulebook.watcher.feedback.outlook import freshness
from tests.support.simulated_node import START_S, Work, every, power, sampled
from tests.support.stored import report_of, rows_of

HOUR, DAY = 3600, 86_400
MARCH_2 = START_S - 10 * HOUR
HARDWARE = {"nodes": "n1", "cores": 4, "memory_gb": 16, "idle_watts": 100, "max_watts": 400}
TABLES = {
    "site": {"pue": 1.5, "timezone": "UTC"},
    "carbon": {"intensity": 200},
    "cost": {"price_per_kwh": 0.2, "currency": "EUR"},
    "hardware": [HARDWARE],
}
LISTED = [Work(str(day), 2, 1, start=day * DAY, end=day * DAY + HOUR).listed(user="ana") for day in range(3)]


def settings(**tables):
    return settings_from(TABLES | tables)


def in_zone(zone, **tables):
    return settings(site={"pue": 1.5, "timezone": zone}, **tables)


@pytest.fixture
def database(tmp_path):
    """Makes a new one."""
    opened, numbers = [], count()

    def make():
        opened.append(Database(tmp_path / f"{next(numbers)}.db"))
        return opened[-1]

    yield make
    for one in opened:
        one.close()


def books_on(database, own, now_s=START_S + 9 * DAY):
    return Books(database, own, clock=lambda: now_s)


def listed(database, own, jobs=LISTED):
    books = books_on(database, own)
    books.put_jobs(jobs)
    books.catch_up()
    return books


def recorded(database, own, days=(0,), now_s=START_S + 9 * DAY):
    """From 22:30 to 00:30 UTC of each day: a listed job throughout, and before midnight one that only samples name."""
    books = books_on(database, own, now_s)
    for day in days:
        first = day * DAY + 12.5 * HOUR
        work = [Work(f"a{day}", 2, 2, first, first + 2 * HOUR), Work(f"b{day}", 1, 1, first + 2400, first + 4200)]
        books.put_jobs([work[0].listed(user="ana")])
        books.put_blocks(sampled(every(300, int(first) + 2 * HOUR, int(first)), [power("node", 400)], work))
    books.catch_up()
    books.compact(2**62, 2**62)
    return books


def by_day(books, holders=HOLDERS):
    with books.database.read() as connection:
        return {
            (holder, day_s, name): getattr(drawn, name)
            for holder in holders
            for (day_s,), drawn in footprints(connection, holder, 0, 2**40, ["day_s"]).items()
            for name in ("energy_j", "facility_energy_j", "co2e_g", "cost")
        }


def in_sum(books):
    sums = {}
    for (holder, _, name), value in by_day(books, ("jobs", "idle", "system")).items():
        sums[holder, name] = sums.get((holder, name), 0) + value
    return sums


def alike(figures):
    return approx(figures, rel=1e-6, abs=0.01)


def waiting_days(books):
    books.follow_settings()
    return sorted((day_s - MARCH_2) // DAY for day_s in books.database.fetch(outdated.read_outdated))


def series(path, *values):
    rows = (f"{utc_text(MARCH_2 + at * HOUR)},{value}\n" for at, value in enumerate(values))
    path.write_text("time,gCO2/kWh\n" + "".join(rows))
    return {"file": str(path)}


def since(day, value):
    return {"since": date(2026, 3, 2 + day), "value": value}


@pytest.mark.parametrize(
    ("tables", "days"),
    [
        ({"site": {"timezone": "UTC", "pue": [since(0, 1.5), since(2, 1.1)]}}, [2]),
        ({"site": {"timezone": "UTC", "pue": [since(0, 1.5), since(3, 1.1)]}}, []),
        ({"cost": {"currency": "EUR", "price_per_kwh": [since(0, 0.2), since(1, 0.3), since(2, 0.2)]}}, [1]),
        ({"cost": {"currency": "CHF", "price_per_kwh": 0.2}}, [0, 1, 2]),
        ({"carbon": {"country": "FR"}}, [0, 1, 2]),
        ({"carbon": {"intensity": 200, "backfill_days": 3}}, []),
        ({"hardware": [HARDWARE | {"idle_watts": 150, "since": date(2026, 3, 3)}, HARDWARE]}, [1, 2]),
        ({"hardware": [HARDWARE | {"idle_watts": 150, "since": date(2026, 4, 1)}, HARDWARE]}, []),
        ({"mail": {"schedule": "never"}, "retention": {"samples_days": 9}}, []),
        ({"mail": {"floor_kwh": 0.001}}, [0, 1, 2]),
    ],
)
def test_a_change_bears_on_its_own_days_and_leaves_them_as_a_clean_import_would(database, tables, days):
    books = books_on(listed(database(), settings()).database, settings(**tables))
    assert waiting_days(books) == days
    books.catch_up()
    clean = listed(database(), settings(**tables))
    assert by_day(books) == alike(by_day(clean))
    assert report_of(books) == report_of(clean)
    assert set(rows_of(books, "finding_rollups")) == set(rows_of(clean, "finding_rollups"))
    assert waiting_days(books) == []


def test_nodes_that_are_named_later_get_the_idle_energy_of_days_without_jobs(database):
    def followed(own):
        books = listed(database(), own, LISTED[::2])
        books.database.write(lambda one: keep_followed(one, books.site, "", [(START_S, START_S + 2 * DAY)]))
        books.catch_up()
        return books

    books = books_on(followed(settings(hardware=[])).database, settings())
    books.catch_up()
    assert by_day(books) == alike(by_day(followed(settings())))
    assert by_day(books)["modelled idle", MARCH_2 + DAY, "energy_j"] == 100 * DAY


def test_a_cluster_has_its_own_pue_and_a_new_one_changes_no_day(database):
    jobs = [replace(job, cluster="north") for job in LISTED]
    stored = listed(database(), settings(clusters=[{"name": "north"}]), jobs).database
    assert waiting_days(books_on(stored, settings(clusters=[{"name": "north"}, {"name": "south", "pue": 2}]))) == []
    books = books_on(stored, settings(clusters=[{"name": "north", "pue": 2}]))
    books.catch_up()
    assert [row.facility_energy_j / row.energy.total_j for row in report_of(books).jobs] == approx([2, 2, 2])


def test_a_job_without_times_follows_too(database):
    undated = Job(id="1", state="COMPLETED", elapsed_s=600, cpus=2, nodes=1)
    books = books_on(listed(database(), settings(), [undated]).database, settings(site={"pue": 2, "timezone": "UTC"}))
    books.catch_up()
    assert [row.facility_energy_j / row.energy.total_j for row in report_of(books).jobs] == approx([2])


def test_a_carbon_file_counts_by_its_content(database, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("joulebook"), "propagate", True)
    path, hours = tmp_path / "grid.csv", [100] * 72
    own = settings(carbon=series(path, *hours))
    watcher = listed(database(), own)
    series(path, *hours, 900, 900)
    require_current(watcher.database, own)
    assert waiting_days(watcher) == []

    hours[34] = 500
    series(path, *hours, 900, 900)
    with pytest.raises(StaleError, match="the carbon data bears on 1 day"):
        require_current(watcher.database, own)
    watcher.keep()
    assert by_day(watcher) == alike(by_day(listed(database(), own)))
    path.unlink()
    require_current(watcher.database, own)
    watcher.keep()
    assert "grid.csv cannot be read" in caplog.text


def test_a_setting_that_nothing_knows_of_has_every_day_charged_again(database, monkeypatch):
    stored = listed(database(), settings()).database
    monkeypatch.setattr(basis, "_OTHER_TABLES", tuple(set(basis._OTHER_TABLES) - {"retention"}))
    assert waiting_days(books_on(stored, settings(retention={"samples_days": 9}))) == [0, 1, 2]
    assert all(need.charges for need in stored.fetch(outdated.read_outdated).values())


def test_each_table_is_known_to_bear_on_the_books_or_not():
    bearing = set(Tables.__struct_fields__) - set(basis._OTHER_TABLES)
    assert bearing == {"site", "carbon", "cost", "hardware", "rules", "clusters"}
    assert Site.__struct_fields__ == ("cluster", "timezone", "pue")


def test_the_watcher_takes_the_newest_days_first_and_nothing_acts_on_the_rest(database, monkeypatch):
    monkeypatch.setattr("joulebook.books.books._MOST_DAYS_REWORKED", 1)
    monkeypatch.setattr("joulebook.books.books._NO_REST_UNDER_S", 1e9)
    own = settings(site={"pue": 2, "timezone": "UTC"})
    watcher = books_on(listed(database(), settings()).database, own)
    stored, period = watcher.database, mail.Period(MARCH_2, MARCH_2 + DAY)
    for pues in ([1.5, 1.5, 2], [1.5, 2, 2], [2, 2, 2]):
        watcher.keep()
        assert [row.facility_energy_j / row.energy.total_j for row in report_of(watcher).jobs] == approx(pues)
        assert watcher.stale_days == pues.count(1.5)
        assert stored.fetch(mail.awaits_totals, period) == stored.fetch(freshness, watcher.site, 0)[1] == (1.5 in pues)
        if 1.5 in pues:
            with pytest.raises(StaleError, match="being worked out again"):
                issue_statement(stored, own, MARCH_2, MARCH_2 + DAY, START_S + 9 * DAY, close=True)


def test_of_two_watchers_the_later_one_has_its_way(database):
    first = listed(database(), settings(), LISTED[:2])
    second = books_on(first.database, settings(site={"pue": 2, "timezone": "UTC"}))
    second.keep()
    first.put_jobs(LISTED[2:])
    for watcher in (first, second, first):
        watcher.keep()
        assert [row.facility_energy_j / row.energy.total_j for row in report_of(first).jobs] == approx([2, 2, 2])


def test_a_watcher_without_settings_keeps_those_of_the_books(database):
    watcher = listed(listed(database(), settings(), LISTED[:1]).database, settings_from({}))
    assert by_day(watcher) == alike(by_day(listed(database(), settings())))


def test_a_closed_statement_keeps_its_figures(database):
    stored, own, period = (
        listed(database(), settings()).database,
        settings(carbon={"intensity": 9}),
        (MARCH_2, MARCH_2 + DAY),
    )
    closed = issue_statement(stored, settings(), *period, START_S + 9 * DAY, close=True).statement
    assert issue_statement(stored, own, *period, START_S + 9 * DAY).statement == closed
    books_on(stored, own).catch_up()
    again = issue_statement(stored, own, *period, START_S + 9 * DAY)
    assert again.statement == closed and again.restatement.total.co2e_g == approx(closed.total.co2e_g * 9 / 200)


def of_the_first_format(books):
    books.database.write(lambda one: one.execute(notes.delete().where(notes.c.name == outdated.BASIS_NOTE)))
    return books.database


@pytest.mark.parametrize("step", ["keep", "catch_up", "close"])
def test_books_from_before_the_upgrade_answer_at_once_and_are_then_checked(database, step):
    """Of the three days, the change bears on too few for a spot check to believe it."""
    own = settings(hardware=[HARDWARE | {"nodes": "n1,n2", "since": date(2026, 3, 4)}, HARDWARE])
    stored = of_the_first_format(listed(database(), settings()))
    require_current(stored, own)
    books = books_on(stored, own)
    if step == "close":
        issue_statement(stored, own, MARCH_2, MARCH_2 + 3 * DAY, START_S + 9 * DAY, close=True)
    else:
        getattr(books, step)()
    assert by_day(books) == alike(by_day(listed(database(), own)))


def test_books_from_before_the_upgrade_are_not_checked_against_the_defaults(database):
    books = listed(database(), settings())
    figures, stored = by_day(books), of_the_first_format(books)
    require_current(stored, settings_from({}))
    books_on(stored, settings_from({})).catch_up()
    assert by_day(books) == figures


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Pacific/Auckland", "Asia/Kolkata"])
def test_days_are_cut_again_in_another_zone_and_back(database, monkeypatch, zone):
    monkeypatch.setattr("joulebook.books.books._MOST_DAYS_REWORKED", 1)
    stored = recorded(database(), settings(), (0, 1)).database
    for own in (in_zone(zone), settings()):
        books, clean = books_on(stored, own), recorded(database(), own, (0, 1))
        books.catch_up()
        assert by_day(books) == alike(by_day(clean))
        assert [row.energy for row in report_of(books).jobs] == [row.energy for row in report_of(clean).jobs]
        weeks = [sorted((row.day_s, row.energy_mj) for row in rows_of(one, "week_rollups")) for one in (books, clean)]
        assert weeks[0] == weeks[1] and audit_database(stored, own).balanced


def expired(database, own, days, retention):
    """With the first of two days past that retention, and the second not."""
    books = recorded(database, own, days, now_s=START_S - DAY)
    later = books_on(database, replace(own, retention=replace(own.retention, **retention)), MARCH_2 + 12 * DAY + HOUR)
    later.expire()
    return books


@pytest.mark.slow
@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York"])
def test_hardware_is_still_corrected_after_expired_samples_were_cut_again(database, zone):
    stored = expired(database(), settings(), (0, 1), {"samples_days": 10}).database
    assert {row.expired for row in rows_of(books_on(stored, settings()), "node_days")} == {0, 1} or not stored.path
    books_on(stored, in_zone(zone)).catch_up()
    own = in_zone(zone, hardware=[HARDWARE | {"idle_watts": 160}])
    books = books_on(stored, own)
    books.catch_up()
    assert by_day(books) == approx(by_day(recorded(database(), own, (0, 1))), rel=1e-3, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York"])
def test_days_without_charges_keep_their_sum_in_another_zone(database, zone):
    before = expired(database(), settings(), (0, 1), {"samples_days": 10, "charges_days": 10})
    if before.database.path:  # PostgreSQL waits for the end of their week.
        assert {row.expired for row in rows_of(before, "node_days")} == {0, 2}
    books, clean = books_on(before.database, in_zone(zone)), recorded(database(), in_zone(zone), (0, 1))
    books.catch_up()
    assert in_sum(books) == alike(in_sum(clean))
    assert by_day(books, ["jobs"]) == alike(by_day(clean, ["jobs"]))


@pytest.mark.slow
def test_pue_price_and_carbon_reach_the_idle_energy_of_days_without_charges(database, tmp_path):
    carbon = series(tmp_path / "grid.csv", *range(100, 580, 10))
    stored = recorded(database(), settings(carbon=carbon), now_s=START_S).database
    books_on(stored, settings(carbon=carbon), START_S + 500 * DAY).expire()
    dearer = {"site": {"pue": 2, "timezone": "UTC"}, "cost": {"price_per_kwh": 0.5, "currency": "EUR"}}
    for own in (settings(carbon=carbon, **dearer), settings(**dearer)):
        books = books_on(stored, own)
        books.catch_up()
        assert not rows_of(books, "charges")
        assert by_day(books) == alike(by_day(recorded(database(), own)))

    own = settings(hardware=[HARDWARE | {"idle_watts": 160}], **dearer)
    figures = in_sum(books)
    books_on(stored, own).catch_up()
    require_current(stored, own)
    assert in_sum(books) == alike(figures)


@pytest.mark.slow
def test_a_day_that_was_worked_out_again_expires_no_later(database):
    stored, own = recorded(database(), settings(), now_s=START_S).database, settings(carbon={"intensity": 9})
    books = books_on(stored, own, START_S + 500 * DAY)
    books.catch_up()
    books.expire()
    assert not rows_of(books, "charges")


def test_a_series_that_has_grown_is_no_change_for_books_from_before_the_upgrade(database, tmp_path):
    """Its mean, which filled the gaps of the later jobs, has moved."""
    own = settings(carbon=series(tmp_path / "grid.csv", *[100] * 24))
    stored = of_the_first_format(listed(database(), own))
    series(tmp_path / "grid.csv", *[100] * 24, 900)
    require_current(stored, own)
    assert waiting_days(books_on(stored, own)) == [0, 1, 2] and not stored.fetch(outdated.count_stale_days)
