import json
import re
import subprocess
import time

import pytest
from playwright.sync_api import expect

from joulebook.books.books import Books
from joulebook.core.jobs import Job
from joulebook.core.settings import load_settings
from joulebook.demo.cluster import SimulatedCluster, fill_folder
from joulebook.store.database import Database
from tests.support.browser import chromium, tab
from tests.support.watcher import JOULEBOOK, Watcher

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    config = fill_folder(folder, SimulatedCluster(time.time(), 4, 0.1, 1))
    with Database(folder / "cluster.db") as database:
        books = Books(database, load_settings(config))
        books.put_jobs([Job(id="9", user="odd", name=MARKUP, state="CANCELLED", submit_s=time.time(), elapsed_s=0)])
        books.catch_up()
    with Watcher(folder, config.read_text(), db=folder / "cluster.db") as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


def report(watcher):
    command = [*JOULEBOOK, "report", *watcher.flags(), "--since", "2000-01-01", "--format", "json"]
    return json.loads(subprocess.check_output(command))


def settled(page):
    page.wait_for_selector("#pivot[aria-busy=false]")
    return page.locator("regular-table tbody tr")


def test_sign_in_pivot_match_the_commands_totals_and_open_a_jobs_chart(watcher, browser):
    listed = report(watcher)
    totals = listed["totals"]
    expected = [f"{totals['jobs']:,}"]
    expected += [f"{totals[name] / 3.6e6:,.2f}" for name in ("energy_j", "wasted_energy_j")]
    expected += [f"{totals['co2e_g'] / 1000:,.2f}", f"{totals['cost']:,.2f}"]
    expected += [f"{100 * totals[name]:.1f}" for name in ("cpu_efficiency", "memory_efficiency")]
    with tab(browser, watcher.url) as opened:
        page = opened.page
        page.goto(watcher.sign_in_link())
        page.get_by_role("button", name="Sign in").click()
        page.get_by_role("link", name="Pivot", exact=True).click()
        expect(settled(page).first.locator("td")).to_have_text(expected)
        for field, dimension in [("first", "Node"), ("second", "Week"), ("first", "Job")]:
            with page.expect_response(re.compile(f"by={dimension.lower()}")):
                page.select_option(f"[name={field}]", dimension)
            expect(settled(page).first.locator("td")).to_have_text(expected)

        sampled = max(
            (one for one in listed["jobs"] if one["energy_basis"] not in (None, "modelled")),
            key=lambda one: one["energy_j"],
        )
        page.select_option("[name=second]", "")
        settled(page)
        page.fill("[name=user]", sampled["user"])
        page.keyboard.press("Tab")
        settled(page).filter(has=page.get_by_text(sampled["id"], exact=True)).locator("td").first.click()
        expect(page.locator("h1")).to_contain_text(f"Job {sampled['id']} ")
        expect(page.locator("#power .scatterlayer .trace").first).to_be_visible()


def test_the_address_keeps_the_view_and_names_stay_text(watcher, browser):
    name, _, value = watcher.session()["Cookie"].partition("=")
    phone = {"width": 390, "height": 1000}
    with tab(browser, watcher.url, viewport=phone, color_scheme="dark") as opened:
        page = opened.page
        opened.context.add_cookies([{"name": name, "value": value, "url": watcher.url}])
        opened.open("/pivot?view=efficiency&user=odd")
        settled(page)
        page.select_option("[name=second]", "Job name")
        settled(page)
        page.reload()
        expect(settled(page).last).to_contain_text(MARKUP)
        assert page.evaluate("document.documentElement.scrollWidth") == phone["width"]
        with page.expect_download() as download:
            page.click("#pivot-csv")
        assert f"odd,{MARKUP}," in download.value.path().read_text()

        page.fill("[name=user]", "nobody")
        page.keyboard.press("Tab")
        expect(page.get_by_text("No jobs match")).to_be_visible()
        page.fill("[name=user]", "odd")
        page.keyboard.press("Tab")
        settled(page).last.press("Enter")
        page.wait_for_url("**/jobs?user=odd")


@pytest.mark.parametrize("view", ["findings", "{broken"])
def test_ready_made_views_show_rows_and_offer_no_map(watcher, browser, view):
    with tab(browser, watcher.url, extra_http_headers={"Authorization": f"Bearer {watcher.token()}"}) as opened:
        opened.open(f"/pivot?view={view}")
        expect(settled(opened.page).first).to_contain_text("TOTAL")
        opened.page.click("#pivot-settings")
        opened.page.locator(".plugin-select-item").first.click()
        expect(opened.page.locator('[data-plugin="Y Bar"]')).to_be_visible()
        expect(opened.page.locator('[data-plugin*="Map"]:visible')).to_have_count(0)
