from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from joulebook.core.errors import SettingsError
from joulebook.core.power import Cap, TemporaryCap
from joulebook.core.settings import settings_from
from joulebook.scheduler.caps import cap_at, cap_changes, lowest_cap_watts, state_after

BERLIN = ZoneInfo("Europe/Berlin")


def at(text):
    return datetime.fromisoformat(text).timestamp()


def power(**table):
    return settings_from({"power": table}).power


def changes(level, since, until, temporary=()):
    found = cap_changes(level, BERLIN, at(since), at(until), temporary)
    return [(datetime.fromtimestamp(c.at_s, BERLIN).strftime("%d %H:%M%z"), c.cap_watts) for c in found]


def test_a_window_keeps_to_the_sites_clock_when_summer_time_begins():
    level = power(cap_watts=100, calendar=[{"cap_watts": 60, "start": "22:00", "end": "06:00", "days": ["sat"]}])
    assert changes(level, "2026-03-27T00:00Z", "2026-03-31T00:00Z") == [("28 22:00+0100", 60), ("29 06:00+0200", 100)]
    assert cap_at(level, BERLIN, at("2026-03-29T03:59Z")) == Cap(60, "calendar")
    assert cap_at(level, BERLIN, at("2026-03-29T04:00Z")) == Cap(100, "fixed")


@pytest.mark.parametrize(
    ("day", "start", "end", "expected"),
    [
        ("03-29", "02:30", "04:00", [("29 03:00+0200", 60), ("29 04:00+0200", None)]),
        ("03-29", "02:15", "02:45", []),
        ("10-25", "02:15", "02:45", [("25 02:15+0200", 60), ("25 02:45+0100", None)]),
    ],
)
def test_a_window_in_the_hour_that_is_skipped_or_comes_twice(day, start, end, expected):
    level = power(calendar=[{"cap_watts": 60, "start": start, "end": end}])
    assert changes(level, f"2026-{day}T00:00+02:00", f"2026-{day}T12:00Z") == expected


def test_the_lowest_window_counts_within_its_season_and_midnight_is_no_change():
    season = {"cap_watts": 80, "since": "2026-07-01", "until": "2026-07-03"}
    level = power(calendar=[season, {"cap_watts": 90, "start": "17:00", "end": "19:00", "days": ["thu", "fri"]}])
    assert changes(level, "2026-06-30T00:00Z", "2026-07-05T00:00Z") == [
        ("01 00:00+0200", 80),
        ("03 00:00+0200", None),
        ("03 17:00+0200", 90),
        ("03 19:00+0200", None),
    ]


def test_the_temporary_cap_that_began_last_counts_and_the_one_before_returns():
    level = power(cap_watts=100)
    planned = TemporaryCap(id=1, level="site", watts=50, since_s=200, until_s=300)
    raised = TemporaryCap(id=2, level="site", watts=150, since_s=100, until_s=400)
    coming = cap_changes(level, BERLIN, 0, 1000, [planned, raised])
    assert [(one.at_s, one.cap_watts) for one in coming] == [(100, 150), (200, 50), (300, 150), (400, 100)]
    assert [lowest_cap_watts(100, coming, until_s) for until_s in (200, 201)] == [100, 50]


def test_a_state_is_left_only_well_below_where_it_was_entered():
    state, seen = None, []
    for watts in (89, 90, 88, 86, 100, 101, 98, 97, 101, 10):
        seen.append(state := state_after(state, watts, 100, power()))
    assert seen == ["ok", "near", "near", "ok", "near", "over", "over", "near", "over", "ok"]
    assert state_after("over", 500, None, power()) == "uncapped"


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"calendar": [{"cap_watts": 1, "start": "5pm"}]}, r"calendar\[0\].*time of day"),
        ({"levels": [{"name": "site", "nodes": "n1"}]}, "two levels are named site"),
        ({"levels": [{"name": "a", "nodes": "n1", "parent": "a"}]}, "not a level written before"),
        ({"levels": [{"name": "a"}]}, "a is empty"),
        ({"levels": [{"name": "a", "nodes": "n[2-1]"}]}, "runs backwards"),
        ({"levels": [{"name": "a", "nodes": "n1", "cap_wats": 3}]}, "Did you mean cap_watts"),
        ({"meters": [{}, {}]}, "only one"),
        ({"meters": [{"url": "https://pdu.invalid"}]}, "url must look like"),
    ],
)
def test_wrong_settings_are_refused(table, words):
    with pytest.raises(SettingsError, match=words):
        power(**table)


@pytest.mark.parametrize(
    ("table", "before", "watts", "usual", "state"),
    [
        ({"near_ratio": 0.5}, "ok", 600, "ok", "near"),
        ({"hysteresis_ratio": 0.2}, "over", 850, "ok", "over"),
        ({"hysteresis_ratio": 0.2}, "near", 750, "ok", "near"),
    ],
)
def test_a_site_moves_the_edges_of_the_states(table, before, watts, usual, state):
    assert [state_after(before, watts, 1000, one) for one in (power(), power(**table))] == [usual, state]
