"""The dashboard and the alert rules, against a real watcher and a real VictoriaMetrics."""

import json
import re
import subprocess
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from joulebook.core.samples import GpuReading
from tests.support import needs
from tests.support.simulated_node import START_S, Work, every, power, sampled
from tests.support.waiting import wait_for
from tests.support.watcher import ALONE, Watcher

RULES = needs.PROJECT / "deploy/prometheus/alerts.yml"
DASHBOARD = json.loads((needs.PROJECT / "deploy/grafana/joulebook.json").read_text())
END_S = int(time.time()) // 900 * 900
VARIABLES = {"$cluster": ".*", "$node": ".*", "$user": ".*", "$__range": "1h"}


@pytest.fixture(scope="module")
def scraped(tmp_path_factory, victoria):
    """The watcher's /metrics, once it has streamed twenty minutes of a node."""
    settings = (
        f"{ALONE}[[hardware]]\ncores = 4\nidle_watts = 100\nmax_watts = 400\n[power]\ncap_watts = 1000\n"
        f'[timeseries]\nurl = "{victoria.url}"\narchive = true\ntimeout_s = 60\n'
    )
    work = Work("1", 2, 1.5, END_S - START_S - 1300, reading={"user": "alice"})
    times = every(10, END_S - START_S, END_S - START_S - 1200)
    gpu = GpuReading(uuid="GPU-1", model="H100", utilization_percent=40)
    blocks = sampled(times, [power("node", 300)], [work], gpus=[gpu], booted=times[0] - 1000)
    with Watcher(tmp_path_factory.mktemp("watcher"), settings) as watcher:
        assert watcher.post(blocks[0], "wrong").status_code == 401
        for block in blocks:
            watcher.post(block).raise_for_status()
        wait_for(lambda: f"sent_batches_total {len(blocks)}.0" in watcher.get("/metrics").text, lambda: watcher.log)
        text = watcher.get("/metrics").text
    for time_s in range(END_S - 600, END_S + 1, 60):
        victoria.post(f"/api/v1/import/prometheus?timestamp={time_s}000", content=text).raise_for_status()
    victoria.wait_for_rows()
    return text


def with_variables(query):
    return re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], query)


def test_every_query_of_the_dashboard_gives_data(victoria, scraped):
    figures = {}
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            asked = {"query": with_variables(target["expr"]), "nocache": 1}
            if target["instant"]:
                reply = victoria.post("/api/v1/query", data=asked | {"time": END_S})
            else:
                reply = victoria.post(
                    "/api/v1/query_range", data=asked | {"start": END_S - 900, "end": END_S - 60, "step": 60}
                )
            found = reply.raise_for_status().json()["data"]["result"]
            assert found, target["expr"]
            figures[panel["title"], target["refId"]] = sum(
                float((one.get("value") or one["values"][-1])[1]) for one in found
            )
    assert figures["Power by holder", "A"] == approx(300, abs=0.01)
    assert figures["Energy by holder", "A"] == approx(0.1)
    assert [figures["CPUs of jobs", name] for name in "AB"] == approx([1.5, 2])
    assert figures["GPU utilisation", "A"] == 40


def test_every_variable_of_the_dashboard_has_values(victoria, scraped):
    found = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            match, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            asked = {"match[]": with_variables(match), "start": END_S - 3600, "end": END_S}
            found[label] = victoria.post(f"/api/v1/label/{label}/values", data=asked).json()["data"]
    assert found == {"cluster": ["-"], "node": ["n1"], "user": ["alice"]}


def test_the_rules_name_only_what_the_watcher_gives(scraped):
    given = [sample for family in text_string_to_metric_families(scraped) for sample in family.samples]
    rules = RULES.read_text().split("- alert:")[1:]
    assert len(rules) > 10
    for rule in rules[1:]:  # The first is on Prometheus's own `up`.
        names = set(re.findall(r"joulebook_\w+", rule))
        assert names and names <= {sample.name for sample in given}, rule
        labels = {label for sample in given if sample.name in names for label in sample.labels}
        assert set(re.findall(r"\$labels\.(\w+)", rule)) <= labels | {"instance"}, rule
    assert 'state="over"' in scraped


def test_promtool_accepts_the_rules_and_each_fires_in_its_test():
    cases = RULES.with_name("alerts.test.yml")
    for words in (["check", "rules", RULES], ["test", "rules", cases]):
        done = subprocess.run([needs.program("promtool"), *words], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == set(
        re.findall(r"alertname: (\w+)", cases.read_text())
    )
