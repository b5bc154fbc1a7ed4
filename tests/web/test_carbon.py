import time
from functools import partial

import pytest

from joulebook.books.books import Books
from joulebook.core.settings import settings_from
from joulebook.store.database import Database
from joulebook.store.intensities import Feed, put_forecast
from joulebook.web.routes.carbon import carbon_document
from tests.support.watcher import ALONE, Watcher

CARBON = "/api/v1/carbon"


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watcher")
    (folder / "grid.csv").write_text("time,intensity\n2026-03-02T00:00Z,100\n2026-03-02T01:00Z,300\n")
    with Watcher(folder, ALONE + '[carbon]\nfile = "grid.csv"\nintensity = 50') as running:
        yield running


def test_steps_are_means_and_say_where_the_average_stands_in(watcher):
    answer = watcher.get(f"{CARBON}?since=2026-03-02T00:00Z&until=2026-03-02T04:00Z&step_s=7200").json()
    assert answer["steps"] == [
        {"start": "2026-03-02T00:00:00Z", "g_per_kwh": 200, "filled": False},
        {"start": "2026-03-02T02:00:00Z", "g_per_kwh": 50, "filled": True},
    ]
    assert len(watcher.get(CARBON).json()["steps"]) == 24


def test_the_providers_forecast_comes_with_its_age(watcher, tmp_path):
    assert watcher.get(CARBON).json()["forecast"] is None
    feed = Feed(provider="neso", zone="GB", basis="direct")
    with Database(tmp_path / "db") as database:
        database.write(partial(put_forecast, feed=feed, points=[(3600, 80), (5400, None)], now_s=60))
        # No watcher runs with these settings, since it would call the provider.
        books = Books(database, settings_from({"carbon": {"provider": "neso"}}))
        forecast = carbon_document(books, [], 3600, time.time()).forecast
    assert (forecast.zone, forecast.fetched.timestamp()) == ("GB", 60)
    assert [(value.start.timestamp(), value.g_per_kwh) for value in forecast.values] == [(3600, 80), (5400, None)]


@pytest.mark.parametrize("query", ["since=1980-01-01", "since=9000-01-01", "until=0001-01-02", "step_s=1"])
def test_a_query_past_the_limits_is_a_problem(watcher, query):
    assert watcher.get(f"{CARBON}?{query}").json()["status"] == 422
