import re
import time
from datetime import date
from functools import partial

import pytest
from msgspec.structs import replace

from joulebook.books.reports import build_report
from joulebook.core.accounts import Association
from joulebook.core.settings import settings_from
from joulebook.reports.mail.records import Period, period_at
from joulebook.store.accounts import save_account_tree
from joulebook.store.database import Database
from joulebook.store.mail import keep_report
from joulebook.web.pages.reports import BUILT_IN_TIPS, MAX_TIPS_BYTES, tip_of_the_day
from tests.support.browser import chromium, tab
from tests.support.departments import MARKUP
from tests.support.mail_site import SITE_TOML, WEEK, job, settings_with, store_jobs, usual_jobs
from tests.support.watcher import Watcher

KEY = f"{WEEK.since_s}-{WEEK.until_s}"
ODD_USER = "<b>zed&x=1"


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("reports"), settings_with()
    (folder / "tips.txt").write_text(f"Use `scratch` {MARKUP}\n")
    watcher = Watcher(folder, SITE_TOML + '[mail]\nschedule = "never"\n[web]\ntips_file = "tips.txt"\n')
    this_week = period_at(time.time(), settings.mail, settings.zone)
    from_midnight = Period(this_week.since_s - 8 * 3600, this_week.until_s)
    others = [job(7400, ODD_USER, MARKUP, 1, use=0.1), job(7500, "dora", "new", 0, hours=0.001, week=from_midnight)]
    with Database(watcher.db) as database:
        store_jobs(database, [*usual_jobs(), *others, job(7501, "dora", "old", -5)])
        tree = [Association(account="physics", coordinators=("prof",))]
        database.write(partial(save_account_tree, cluster="lab", listed=tree))
        with database.read() as connection:
            issued = replace(build_report(connection, settings, "alice", WEEK), news=("Only in the issued one.",))
        database.write(partial(keep_report, report=replace(issued, green="They saved 3 kg.")))
    with watcher:
        yield watcher


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


def reports(watcher, user=None, **parameters):
    return watcher.get("/api/v1/reports", user and watcher.token("user", user=user), params=parameters)


def test_an_issued_report_stays_as_it_was_and_other_periods_are_worked_out(watcher):
    latest = reports(watcher, "alice").json()
    assert (latest["is_kept"], latest["report"]["news"], latest["users"]) == (True, ["Only in the issued one."], [])
    current, issued, earlier = latest["periods"]
    assert (current["is_current"], issued["key"], earlier["name"]) == (True, KEY, "2 to 8 Mar 2026")
    made = reports(watcher, "alice", period=earlier["key"]).json()
    assert not made["is_kept"]
    assert made["report"]["sums"]["energy_j"] == pytest.approx(2 * 180 * 36_000)
    assert reports(watcher, "alice", period="current").json()["report"] is None
    assert reports(watcher, "alice", period="1-2").status_code == 404


def test_the_page_says_what_green_starts_saved_as_the_mail_does(watcher):
    assert "They saved 3 kg." in watcher.get("/reports", watcher.token("user", user="alice")).text


def test_the_current_period_comes_first_once_it_has_a_job(watcher):
    assert reports(watcher, "dora").json()["period"]["is_current"]
    assert "so far" in watcher.get("/reports", watcher.token("user", user="dora")).text


def test_only_its_user_and_administrators_see_a_report(watcher):
    assert "align-reads" in watcher.get("/api/v1/jobs", watcher.token("user", user="prof")).text
    for other in ("prof", "bob"):
        assert reports(watcher, other).json()["user"] == other
        for path in ("/reports", "/api/v1/reports"):
            assert watcher.get(f"{path}?user=alice", watcher.token("user", user=other)).status_code == 403
    assert reports(watcher, period=KEY).json()["users"] == [ODD_USER, "alice", "bob", "carol"]


def test_the_keyboard_moves_between_sections_pop_ups_and_users(watcher, browser):
    with tab(browser, watcher.url, extra_http_headers=watcher.session()) as opened:
        page = opened.page
        opened.open(f"/reports?period={KEY}")
        assert page.inner_text("h1") == f"Report for {ODD_USER}"
        assert (page.inner_text(".tip code"), page.locator("main img").count()) == ("scratch", 0)
        assert MARKUP in page.inner_text(".tip")
        for key, section in (("Right", "fixes"), ("Right", "where"), ("Left", "fixes"), ("Right", "where")):
            page.keyboard.press(f"Arrow{key}")
            assert page.evaluate("document.activeElement.id") == section
            assert page.get_attribute("#contents [aria-current]", "href") == f"#{section}"
        page.keyboard.press("Shift+ArrowRight")
        page.wait_for_url(re.compile("user=alice.*#where"))
        for key in ("ArrowRight", "Tab", "Enter"):
            page.keyboard.press(key)
        assert "Remedy." in page.inner_text(":popover-open")
        page.keyboard.press("Escape")
        assert page.locator(":popover-open").count() == 0
        page.locator("#resources tbody a").first.click()
        page.wait_for_url(re.compile("/jobs/7103"))
        assert "align-reads" in page.inner_text("main")


def test_a_tap_explains_a_column_on_a_phone(watcher, browser):
    phone = {"viewport": {"width": 360, "height": 700}, "has_touch": True}
    with tab(browser, watcher.url, extra_http_headers=watcher.session("user", "alice"), **phone) as opened:
        page = opened.page
        opened.open("/reports")
        page.get_by_role("button", name="Memory", exact=True).first.tap()
        popup = page.wait_for_selector(":popover-open[style]")
        box = popup.bounding_box()
        assert "The peak, of the request." in popup.inner_text()
        assert 0 <= box["x"] <= 360 - box["width"]
        assert 0 <= box["y"] <= 700 - box["height"]
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.get_by_role("button", name="Close").tap()
        assert page.locator(":popover-open").count() == 0


def tips_in(path):
    settings = settings_from({"web": {"tips_file": str(path)}})
    return {tip_of_the_day(settings, date(2026, 3, day)) for day in range(1, 32)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_sites_tips_take_turns(tmp_path, encoding):
    (tmp_path / "tips").write_bytes("# Ours\r\nAsk at the café.\r\n\r\n  Save often. \r\n".encode(encoding))
    assert tips_in(tmp_path / "tips") == {"Ask at the café.", "Save often."}


def test_an_empty_file_shows_no_tip_and_an_unreadable_one_the_built_in_ones(tmp_path, caplog):
    (tmp_path / "empty").touch()
    (tmp_path / "huge").write_text("x" * (MAX_TIPS_BYTES + 1))
    assert tips_in(tmp_path / "empty") == {None}
    assert tips_in(tmp_path / "missing") == tips_in(tmp_path / "huge") == set(BUILT_IN_TIPS)
    assert "No such file" in caplog.text
    assert "over 256 kB" in caplog.text
