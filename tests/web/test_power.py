"""A real watcher: the API, the stream, the metrics, the pages and the command."""

import csv
import json
import time

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from tests.support.browser import chromium, tab
from tests.support.departments import MARKUP
from tests.support.redfish import serving
from tests.support.simulated_node import NODE, START_S, power, sampled
from tests.support.waiting import wait_for
from tests.support.watcher import ALONE, Watcher

PDU = "/redfish/v1/PowerEquipment/RackPDUs/1/Metrics"
SETTINGS = """
[site]
timezone = "UTC"
[watcher]
silent_after_s = 3600
[collector]
interval_s = 0.5
[[hardware]]
idle_watts = 100
max_watts = 400
[power]
cap_watts = 2000
[[power.levels]]
name = "rack1"
nodes = "n[1-3]"
cap_watts = 900
[[power.levels]]
name = "rack2"
nodes = "n4"
meters = [{url = "URL", silent_after_s = 3600}]
[[power.levels]]
name = "rack3"
nodes = "n5"
meters = [{silent_after_s = 3600}]
"""


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    with (
        serving({PDU: {"PowerWatts": {"Reading": 250}}}) as pdu,
        Watcher(tmp_path_factory.mktemp("power"), ALONE + SETTINGS.replace("URL", pdu.url + PDU)) as running,
    ):
        now = int(time.time()) - START_S
        for name, meters in (("n1", [power("node", 330)]), ("n2", [])):
            running.post(sampled([now - 10, now], meters, node=replace(NODE, name=name))[0]).raise_for_status()
        token = running.token("collector", nodes="rack3")
        running.request(
            "POST", "/api/v1/power/readings", token, json={"level": "rack3", "watts": 120}
        ).raise_for_status()
        wait_for(lambda: running.get("/api/v1/power").json()["levels"][2]["source"] == "meter", lambda: running.log)
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def lowered(watcher):
    cap = watcher.request("POST", "/api/v1/power/caps", json={"watts": 1000, "reason": MARKUP}).json()
    yield cap
    assert [watcher.request("DELETE", f"/api/v1/power/caps/{cap['id']}").status_code for _ in range(2)] == [204, 404]


def test_a_lowered_cap_is_in_the_api_the_metrics_and_the_stream(watcher, lowered):
    view = watcher.get("/api/v1/power").json()
    assert [view[name] for name in ("watts", "cap_watts", "headroom_watts", "state")] == [1200, 1000, -200, "over"]
    assert [level["watts"] for level in view["levels"]] == [1200, 830, 250, 120]
    assert [view["levels"][0][name] for name in ("modelled_watts", "silent_watts")] == [100, 400]
    families = text_string_to_metric_families(watcher.get("/metrics").text)
    metrics = {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
    assert metrics["joulebook_power_headroom_watts", "site"] == -200
    assert metrics["joulebook_power_state", "site", "over"] == 1
    assert ("joulebook_power_cap_watts", "rack2") not in metrics

    def changes():
        lines = watcher.get("/api/v1/events?after=0&follow=false").text.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
        return [one["data"] for one in events if one["kind"] == "power.changed" and one["data"]["cap_watts"] == 1000]

    assert wait_for(changes)[-1]["state"] == "over"


def test_a_user_sees_the_levels_but_no_node_and_no_reason(watcher, lowered):
    token = watcher.token("user", user="alice")
    assert [(cap["set_by"], cap["reason"]) for cap in watcher.get("/api/v1/power", token).json()["caps"]] == [
        (None, None)
    ]
    assert watcher.get("/api/v1/power?nodes=true", token).status_code == 403
    assert "power." not in watcher.get("/api/v1/events?after=0&follow=false", token).text


def test_a_nodes_token_cannot_speak_for_a_meter(watcher):
    token = watcher.token("collector", nodes="n5")
    assert (
        watcher.request("POST", "/api/v1/power/readings", token, json={"level": "rack3", "watts": 0}).status_code == 403
    )


@pytest.mark.parametrize("place", ["database", "watcher"])
def test_the_command_sets_shows_and_removes_a_cap(watcher, joulebook, place):
    flags = ["--config", watcher.config, *(["--db", watcher.db] if place == "database" else watcher.flags())]
    done = joulebook("power", "set", "0.8kW", "--level", "rack1", "--for", "1h30m", "--reason", "chiller", *flags)
    assert "holds rack1 to 800 W" in done.stderr
    (cap,) = watcher.get("/api/v1/power").json()["caps"]
    try:
        lines = [" ".join(line.split()) for line in joulebook("power", "show", *flags).stdout.splitlines()]
        assert lines[2].startswith("rack1 830 W 800 W -30 W over")
        assert "1 silent, counted as 400 W; 100 W modelled; 330 W metered" in " ".join(lines)
        assert lines[-1].endswith("chiller")
        rows = csv.DictReader(joulebook("power", "show", "--nodes", "--format", "csv", *flags).stdout.splitlines())
        assert [row["source"] for row in rows] == ["metered", "modelled", "silent", "silent", "silent"]
    finally:
        assert joulebook("power", "remove", str(cap["id"]), *flags).returncode == 0
    assert watcher.get("/api/v1/power").json()["levels"][1]["cap_watts"] == 900


def test_the_page_shows_the_tree_fits_a_phone_and_refreshes(watcher, lowered):
    phone = {"viewport": {"width": 360, "height": 700}, "extra_http_headers": watcher.session()}
    with chromium() as browser, tab(browser, watcher.url, **phone) as opened:
        page = opened.page
        page.clock.install()
        opened.open("/power")
        page.evaluate("document.getElementById('power-tree').replaceChildren()")
        page.clock.fast_forward(16_000)
        assert "200 W over" in page.inner_text(".levels")
        assert page.locator(".levels .depth-1 strong").all_inner_texts() == ["rack1", "rack2", "rack3"]
        assert MARKUP in page.inner_text("table")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
