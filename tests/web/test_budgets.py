import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.browser import chromium, tab
from tests.support.departments import ACCOUNTS, departments

PERIOD = {name: str(datetime.now(UTC).date() + timedelta(days)) for name, days in (("since", -3), ("until", 30))}


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    with departments(tmp_path_factory.mktemp("watcher")) as running:
        for path in (*(f"budgets/{account}" for account in ACCOUNTS.values()), "user-budgets/carol"):
            running.request("PUT", f"/api/v1/{path}", json=PERIOD | {"kwh": 0.1}).raise_for_status()
        yield running


def holders(reply):
    return {one["account"] or one["user"] for one in reply.json()["budgets"]}


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("alice", {"physics"}),
        ("bobby", {"physics", "optics"}),
        ("prof", {"physics", "optics"}),
        ("carol", {"chemistry", "carol"}),
        ("stranger", set()),
    ],
)
def test_users_see_the_budgets_that_apply_to_them(watcher, user, expected):
    token = watcher.token("user", user=user)
    assert holders(watcher.get("/api/v1/budgets", token)) == expected
    assert holders(watcher.get("/api/v1/budgets/chemistry", token)) == expected & {"chemistry"}
    assert holders(watcher.get("/api/v1/budgets?user=carol", token)) == expected & {"chemistry", "carol"}
    assert ("chemistry" in watcher.get("/budgets", token).text) == ("chemistry" in expected)


@pytest.mark.parametrize(
    "change", [{"kwh": float("nan")}, {"kwh": -1}, {"kwh": 1e300}, {"kwh": None}, {"since": "0001-01-01"}, {"kWh": 1}]
)
def test_a_wrong_budget_is_refused(watcher, change):
    body = json.dumps(PERIOD | {"kwh": 1} | change)
    assert watcher.request("PUT", "/api/v1/budgets/new", content=body).status_code == 422


def test_a_batch_is_set_whole_or_not_at_all(watcher):
    batch = [PERIOD | {"account": "new", "kwh": 1}, PERIOD | {"account": "other"}]
    assert "budgets[1]" in watcher.request("POST", "/api/v1/budgets", json={"budgets": batch}).json()["detail"]
    assert holders(watcher.get("/api/v1/budgets/new")) == set()


def test_the_commands_work_through_a_watcher(watcher, joulebook):
    admin, period = watcher.flags(), ["--since", PERIOD["since"], "--until", PERIOD["until"]]
    assert joulebook("budget", "set", "--user", "alice", "--kwh", 0, *period, "--reason", "x", *admin).returncode == 0
    alice = watcher.flags("user", user="alice")
    assert "exhausted" in joulebook("budget", "show", *alice).stdout
    assert "does not fit the budget of user alice" in joulebook("estimate", *alice, "--", "-t", 1).stdout
    assert joulebook("budget", "delete", "--user", "alice", *alice).returncode == 1
    assert joulebook("budget", "delete", "--user", "alice", *admin).returncode == 0
    changes = watcher.get("/api/v1/budget-changes?user=alice").json()["changes"]
    assert [(one["action"], one["by"], one["reason"]) for one in changes] == [
        ("set", "token 1", "x"),
        ("delete", "token 1", None),
    ]


def test_an_estimate_tells_nothing_of_other_peoples_budgets(watcher):
    def ask(**job):
        return watcher.request("POST", "/api/v1/estimate", watcher.token("user", user="alice"), json=job)

    assert ask(user="carol").status_code == 403
    found = ask(account="chemistry", time_limit_s=60).json()
    assert (found["fits"], found["budgets"]) == ("unknown", [])


def test_the_page_draws_each_budget_down_to_what_is_left(watcher):
    left = watcher.get("/api/v1/budgets/chemistry").json()["budgets"][0]["left_kwh"] / 0.1
    assert 0 < left < 1
    headers = {"Authorization": f"Bearer {watcher.token()}"}
    with chromium() as browser, tab(browser, watcher.url, extra_http_headers=headers) as opened:
        opened.open("/budgets")
        assert opened.page.locator(".burn-downs .chart").count() == 4
        opened.page.get_by_role("link", name="chemistry").click()
        opened.page.wait_for_url("**/budgets?account=chemistry")
        last_point = opened.page.locator("polyline.left").first.get_attribute("points").split()[-1]
    assert float(last_point.split(",")[1]) == pytest.approx(100 - 100 * left, abs=0.1)


def test_a_limit_that_is_left_out_stays_and_null_removes_it(watcher, joulebook):
    def limits(**given):
        (one,) = watcher.request("PUT", "/api/v1/budgets/topped", json=PERIOD | given).json()["budgets"]
        return one["limit_kwh"], one["limit_co2e_kg"], one["renews"]

    limits(kwh=1, co2e_kg=2, renews="year")
    assert limits(kwh=3) == (3, 2, "year")
    period = ["--since", PERIOD["since"], "--until", PERIOD["until"]]
    assert joulebook("budget", "set", "topped", "--kwh", 4, *period, *watcher.flags()).returncode == 0
    assert limits() == (4, 2, "year")
    assert limits(co2e_kg=None, renews=None) == (4, None, None)
    watcher.request("DELETE", "/api/v1/budgets/topped").raise_for_status()
