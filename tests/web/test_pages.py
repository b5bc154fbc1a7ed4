import time
from pathlib import Path

from joulebook.core import quantities as show
from joulebook.demo.cluster import SimulatedCluster, fill_folder
from joulebook.web.server import create_api
from tests.support.browser import chromium, tab
from tests.support.watcher import Watcher


def test_the_overview_has_the_jobs_total_and_leads_to_a_jobs_chart(tmp_path):
    config = fill_folder(tmp_path, SimulatedCluster(time.time(), 2, 0.1, 1))
    with Watcher(tmp_path, config.read_text(), db=tmp_path / "cluster.db") as watcher, chromium() as browser:
        listed = watcher.get("/api/v1/jobs").json()
        job_id = next(job["id"] for job in listed["jobs"] if job["energy_basis"] in ("measured", "apportioned"))
        stranger = watcher.token("user", user="stranger")
        assert watcher.get(f"/api/v1/jobs/{job_id}/series", stranger).status_code == 404
        assert "Silent nodes" not in watcher.get("/", stranger).text
        with tab(browser, watcher.url) as opened:
            page = opened.page
            page.goto(watcher.sign_in_link())
            page.get_by_role("button", name="Sign in").click()
            assert show.energy(listed["totals"]["energy_j"]) in page.inner_text(".figures")
            page.get_by_role("link", name="Jobs", exact=True).click()
            page.locator("tbody a").first.click()
            page.wait_for_selector("#series-note:not(:empty)")
            opened.open(f"/jobs/{job_id}")
            page.wait_for_selector("#power .scatterlayer .trace")


def test_the_names_of_the_apis_records_carry_no_module_path():
    # msgspec puts the path in front where two records have one name.
    names = create_api().openapi()["components"]["schemas"]
    assert "Problem" in names
    assert [name for name in names if not (name.isalnum() and name[0].isupper())] == []


def test_the_manual_lists_every_route_of_the_api():
    manual = (Path(__file__).parents[2] / "docs" / "watcher.md").read_text()
    paths = create_api().openapi()["paths"]
    routes = [f"{method.upper()} {path}" for path in paths for method in paths[path] if path.startswith("/api/")]
    assert [route for route in routes if f"`{route}`" not in manual] == []
