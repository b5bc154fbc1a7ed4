import json
from datetime import UTC, datetime
from email import message_from_bytes
from email.policy import default
from functools import partial

import pytest

from joulebook.books.books import Books
from joulebook.books.clusters import books_of
from joulebook.core.feedback import HELD, green_span_s
from joulebook.core.settings import load_settings
from joulebook.store import intensities
from joulebook.store.database import Database
from tests.support.admission import PROVIDER, hourly, put_forecast
from tests.support.admission_site import GRID, HOUR_S, NOON_S, Site
from tests.support.feedback import SETTINGS


@pytest.fixture
def site(tmp_path):
    with Database(tmp_path / "site.db") as database:
        yield Site(database, tmp_path)


@pytest.mark.parametrize(
    ("comment", "span_s"),
    [
        ("green:24h", 86_400),
        ("project=x; GREEN:90m", 5400),
        ("green:1.5d,more", 129_600),
        *(
            (text, None)
            for text in ("evergreen:24h", "green:24", "green:0h", "green:31d", "green:-1h", "green:٣h", None)
        ),
    ],
)
def test_the_deadline_is_read_from_the_comment(comment, span_s):
    assert green_span_s(comment) == span_s


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("comment", "hour"), [("green:6h", 3), ("green:24h", 8), ("green:2h", None), (None, None)])
def test_a_green_job_gets_the_cleanest_start_that_lets_it_end_in_time(site, comment, hour):
    put_forecast(site.database, hourly(NOON_S, GRID), NOON_S)
    site.manager.submit("1", 4, comment=comment)
    site.apply()
    assert site.manager.start_times.values == ({} if hour is None else {"1": f"{NOON_S + hour * HOUR_S:.0f}"})
    assert site.held == set()
    assert site.apply(60).changes == []


@pytest.mark.slow
def test_a_green_start_is_explained_and_what_it_saved_is_reported(site, joulebook):
    put_forecast(site.database, hourly(NOON_S, GRID), NOON_S)
    site.manager.submit("1", 4, comment="green:6h")
    site.apply()
    assert site.why("1").summary == "Job 1 is delayed by its green start."
    assert site.feed()["1"].not_before.timestamp() == NOON_S + 3 * HOUR_S
    site.apply(3 * HOUR_S)
    assert site.manager.start_times.values == {}
    site.manager.start("1")
    site.pass_time(HOUR_S)
    site.manager.end("1", cpu_time_s=4 * HOUR_S)
    assert "is known once" in site.why("1").green
    actual = hourly(NOON_S, [350, 300, 280, 150, 120])
    site.database.write(partial(intensities.put_history, feed=PROVIDER, points=actual, now_s=int(site.now_s)))
    assert "saved 80 g of CO₂e, modelled" in site.why("1").green  # 0.4 kWh, at 150 g/kWh in place of 350
    files = ("--config", site.folder / "site.toml", "--db", site.folder / "site.db")
    assert json.loads(joulebook("feedback", "--savings", "--format=json", *files).stdout)["saving_g"] == pytest.approx(
        80
    )
    assert "Saved: 80 g" in joulebook("feedback", "--savings", *files).stdout
    for day, is_told in ((20, True), (21, False)):
        outbox, period = site.folder / f"out{day}", ("--since", f"2026-03-{day}", "--until", "2026-03-22")
        joulebook("mail", *period, "--outbox", outbox, *files)
        mails = [message_from_bytes(path.read_bytes(), policy=default) for path in outbox.glob("alice.eml")]
        parts = [" ".join(one.get_body([kind]).get_content().split()) for one in mails for kind in ("plain", "html")]
        assert ["1 job waited for a cleaner grid. That saved 80 g" in part for part in parts] == [True] * 2 * is_told


def test_a_stale_forecast_defers_nothing(site):
    put_forecast(site.database, hourly(NOON_S, GRID), NOON_S - 13 * HOUR_S)
    site.manager.submit("1", 4, comment="green:6h")
    assert site.apply().changes == []
    assert "no fresh forecast" in site.why("1").green


def test_a_changed_comment_moves_or_lifts_the_start(site):
    put_forecast(site.database, hourly(NOON_S, GRID), NOON_S)
    site.manager.submit("1", 4, comment="green:24h")
    site.apply()
    site.manager.change("1", comment="green:6h", blocked=True)
    site.apply()
    assert site.manager.start_times.values == {"1": f"{NOON_S + 3 * HOUR_S:.0f}"}
    site.manager.change("1", comment=None)
    site.apply()
    assert site.manager.start_times.values == {}
    assert site.why("1").green is None


def test_an_owner_who_overrules_the_start_is_not_deferred_again(site):
    put_forecast(site.database, hourly(NOON_S, GRID), NOON_S)
    site.manager.submit("1", 4, comment="green:24h")
    site.apply()
    site.manager.start_times.set("lab/1", value=None)
    assert site.apply().changes == site.apply().changes == site.apply().changes == []


@pytest.mark.parametrize("lever", ["hold", "gate"])
def test_without_a_start_time_the_job_is_held_until_the_window(site, lever):
    site.use(lever)
    put_forecast(site.database, hourly(NOON_S, GRID), NOON_S)
    site.manager.submit("1", 4, comment="green:6h", hold=HELD if lever == "gate" else None)
    site.apply()
    site.apply(3 * HOUR_S - 1)
    assert site.held == {"1"}
    site.apply(1)
    assert site.held == set()


def test_a_file_of_intensities_that_reaches_ahead_is_a_forecast(site):
    rows = (f"{datetime.fromtimestamp(at_s, UTC):%Y-%m-%dT%H:%MZ},{value}\n" for at_s, value in hourly(NOON_S, GRID))
    (site.folder / "grid.csv").write_text("time,intensity\n" + "".join(rows))
    (site.folder / "site.toml").write_text(SETTINGS + 'carbon = {file = "grid.csv"}')
    site.books = Books(site.database, load_settings(str(site.folder / "site.toml")))
    site.manager.submit("1", 4, comment="green:6h")
    site.apply()
    assert site.manager.start_times.values == {"1": f"{NOON_S + 3 * HOUR_S:.0f}"}


def test_a_site_says_how_old_a_forecast_may_be(site):
    site.configure("forecast_max_age_hours = 14")
    put_forecast(site.database, hourly(NOON_S, GRID), NOON_S - 13 * HOUR_S)
    site.manager.submit("1", 4, comment="green:6h")
    site.apply()
    assert site.manager.start_times.values == {"1": f"{NOON_S + 3 * HOUR_S:.0f}"}


@pytest.mark.parametrize(("table", "deferred"), [("", 1), ("green = false", 0), ('policy = "power-cap"', 0)])
def test_a_cluster_can_do_without_green_starts(site, table, deferred):
    site.configure(power=f'[[clusters]]\nname = "lab"\n[clusters.admission]\n{table}')
    site.books = books_of(site.books, "lab")
    put_forecast(site.database, hourly(NOON_S, GRID), NOON_S)
    site.manager.submit("1", 4, comment="green:6h")
    site.apply()
    assert len(site.manager.start_times.values) == deferred
