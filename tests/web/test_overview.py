import json
import time
from functools import partial

import pytest
from msgspec.structs import replace

from joulebook.books.books import Books
from joulebook.core import quantities as show
from joulebook.core.settings import load_settings
from joulebook.reports.mail.records import Period
from joulebook.store.dashboard import read_overview, slot_watts
from joulebook.store.database import Database
from tests.support.browser import chromium, tab
from tests.support.departments import MARKUP, SETTINGS
from tests.support.mail_site import SITE_TOML, job, store_jobs, usual_jobs
from tests.support.reports import at
from tests.support.simulated_node import FOUR_CORES, NODE, START_S, every, power, sampled
from tests.support.watcher import ALONE, Watcher

OLD = Period(int(at("2020-03-09T00:00Z")), int(at("2020-03-16T00:00Z")))


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


def cells(page, selector):
    rows = (row.split("\t") for row in page.locator(f"{selector} tr").all_inner_texts())
    return {name: value for name, value, *_ in rows}


def test_old_imports_are_shown_with_the_totals_of_the_command(tmp_path, browser, joulebook):
    watcher = Watcher(tmp_path, SITE_TOML + '[cost]\nprice_per_kwh = 0.3\ncurrency = "EUR"\n')
    with Database(watcher.db) as database:
        jobs = [*usual_jobs(OLD), job(1, MARKUP, "x", 0, use=0.1, week=OLD), job(2, "bob", "early", -150, week=OLD)]
        store_jobs(database, jobs, load_settings(watcher.config))
    done = joulebook("report", "--db", watcher.db, "--config", watcher.config, "--format", "json")
    totals = json.loads(done.stdout)["totals"]
    with watcher, tab(browser, watcher.url, extra_http_headers=watcher.session()) as opened:
        page = opened.page
        opened.open("/")
        assert "to 12 Mar 2020" in page.inner_text(".heading")
        assert "the latest days with data" in page.inner_text(".heading")
        assert MARKUP in page.inner_text(".ranking")
        page.get_by_role("link", name="365 days").click()
        page.get_by_role("img", name="Cost per week").wait_for()
        assert page.locator(".figures .value").all_inner_texts() == [
            "?",
            show.energy(totals["energy_j"]),
            show.energy(totals["wasted_energy_j"]),
            show.mass(totals["co2e_g"]),
            show.money(totals["cost"], "EUR"),
        ]
        division = cells(page, "#division")
        assert division["Used"] == show.energy(totals["energy_j"] - totals["wasted_energy_j"])
        assert division["From meters"] == "0 Wh"
        own = watcher.get("/", watcher.token("user", user="carol")).text
        assert show.energy(132 * 36_000) in own
        assert "Power now" not in own


def test_power_is_summed_over_nodes_and_refreshed_against_the_cap(tmp_path, browser):
    watcher = Watcher(tmp_path, SETTINGS + "[power]\ncap_watts = 250\n[watcher]\nsilent_after_s = 3600\n")
    end = int(time.time() - START_S) // 900 * 900
    with Database(watcher.db) as database:
        books = Books(database, load_settings(watcher.config))
        for node, watts in (("n1", 200), ("n2", 100)):
            books.put_blocks(
                sampled(every(300, end, end - 2 * 86_400), [power("node", watts)], [], node=replace(NODE, name=node))
            )
        books.catch_up()
        with database.read() as connection:
            slots = partial(slot_watts, connection, 0, int(time.time()))
            assert (len(slots(10_000)), len(slots(300))) == (191, 96)
            whole_j = sum(drawn.energy_j for drawn in read_overview(connection).by_holder.values())
    assert whole_j == pytest.approx(300 * 2 * 86_400)
    with watcher, tab(browser, watcher.url, extra_http_headers=watcher.session()) as opened:
        page = opened.page
        page.clock.install()
        opened.open("/")
        assert set(cells(page, "#percentiles").values()) == {"300 W"}
        assert cells(page, "#division")["From meters"] == show.energy(whole_j)
        assert page.locator(".band").count() == 24
        now = int(time.time()) - START_S
        for node, watts in (("n1", 200), ("n2", 100)):
            watcher.post(sampled([now - 1, now], [power("node", watts)], node=replace(NODE, name=node))[0])
        page.evaluate("document.getElementById('power-now').replaceChildren()")
        page.clock.fast_forward(16_000)
        assert page.inner_text("#power-now .error") == "300 W"
        assert "120% of the 250 W cap" in page.inner_text("#power-now")
        page.route("**/overview/power", lambda route: route.fulfill(status=304))
        page.clock.fast_forward(16_000)
        page.wait_for_selector("#power-now.stale")
        assert not watcher.get("/overview/power", watcher.token("user", user="alice")).text.strip()


def test_an_empty_database_says_what_to_do_and_only_a_session_can_sign_out(tmp_path):
    with Watcher(tmp_path, ALONE) as watcher:
        assert "joulebook import" in watcher.get("/").text
        assert "No jobs of yours yet" in watcher.get("/", watcher.token("user", user="alice")).text
        assert "once a job has run" in watcher.get("/reports").text
        assert "sign-out" not in watcher.get("/").text
        assert 'href="./sign-out"' in watcher.get("/", "", headers=watcher.session()).text


def test_a_slots_power_is_over_the_time_for_which_each_node_was_sampled(tmp_path):
    with Database(tmp_path / "books.db") as database:
        books = Books(database, FOUR_CORES)
        for node, watts, since in (("n1", 200, 800), ("n2", 300, 450)):
            books.put_blocks(sampled(every(50, 2000, since), [power("node", watts)], node=replace(NODE, name=node)))
        books.catch_up()
        with database.read() as connection:
            assert slot_watts(connection, START_S, START_S + 3600, 10_000) == {START_S: 500, START_S + 900: 500}


def test_the_cost_names_a_cluster_that_has_no_price(tmp_path):
    clusters = '[[clusters]]\nname = "north"\ncost = { price_per_kwh = 1 }\n[[clusters]]\nname = "south"\n'
    watcher = Watcher(tmp_path, f'{ALONE}[cost]\ncurrency = "EUR"\n{clusters}')
    with Database(watcher.db) as database:
        jobs = [replace(job(1, "bob", "x", 0, week=OLD), cluster=name) for name in ("north", "south")]
        store_jobs(database, jobs, load_settings(watcher.config))
    with watcher:
        assert "with facility overhead; no price on south<" in watcher.get("/", watcher.token("admin")).text
