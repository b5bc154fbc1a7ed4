import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from docs import surface
from joulebook import plugins
from joulebook.budget.policies.protocol import Holding
from joulebook.collector.sensors.protocol import SensorContext, SensorUnavailableError
from joulebook.core.settings import settings_from
from tests.support.needs import PROJECT

PAGE = (PROJECT / "docs/plug-ins.md").read_text()


def test_the_page_lists_every_shared_name():
    assert [name for name in vars(plugins) if name[0] != "_" and f"`{name}`" not in PAGE] == []


def example(name):
    [source] = [block for block in re.findall(r"```python\n(.*?)```", PAGE, re.S) if f"class {name}" in block]
    names = {}
    exec(compile(source, name, "exec"), names)
    return names[name]


def test_the_examples_import_only_what_is_public():
    public = surface.plugin_interface()
    imports = re.findall(r"^from (joulebook\S*) import (.*)", PAGE, re.M)
    assert {f"{module}.{name}" for module, names in imports for name in names.split(", ")} - set(public) == set()


def test_the_sensor_on_the_page_works(tmp_path):
    context = SensorContext(node="n1", options={"program": str(tmp_path / "watts")})
    with pytest.raises(SensorUnavailableError):
        example("Outlet")(context)
    (tmp_path / "watts").write_text("#!/bin/sh\ntest $1 = n1 && echo 120.5\n")
    (tmp_path / "watts").chmod(0o755)
    assert [meter.power_mw for meter in example("Outlet")(context).read().meters] == [120_500]
    with pytest.raises(plugins.SettingsError, match="Did you mean program"):
        example("Outlet")(SensorContext(node="n1", options={"porgram": "x"}))


def test_the_rule_on_the_page_is_found_and_fires(tmp_path, joulebook, monkeypatch):
    [source] = [block for block in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "class WideJob" in block]
    (tmp_path / "campus.py").write_text(source)
    (installed := tmp_path / "campus-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: campus\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[joulebook.rules]\nwide-job = campus:WideJob\n")
    (tmp_path / "config.toml").write_text("[rules.wide-job]\nmax_nodes = 1\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = joulebook("report", PROJECT / "examples/jobs.txt", "--config", tmp_path / "config.toml", "--job", "48466")
    assert "ran on 2 nodes" in done.stdout, done.stderr


def test_the_fair_share_policy_on_the_page_works():
    policy, holding = example("SpareDebugJobs")(), Holding(held_j=100, used_j=20, unused_j=80)
    reports = [SimpleNamespace(job=SimpleNamespace(partition=name)) for name in ("debug", "main")]
    assert [policy.judge(report, holding, 1.5).malus_j for report in reports] == [0, 120]


def test_the_provider_on_the_page_works():
    class Grid(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/?from=3600&to=90000" else 404)
            self.end_headers()
            self.wfile.write(json.dumps([{"start": 3600, "g_per_kwh": 210}]).encode())

    with HTTPServer(("127.0.0.1", 0), Grid) as server:
        provider = example("Campus")(settings_from({"carbon": {"url": f"http://127.0.0.1:{server.server_port}/"}}))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert provider.recent(90_000) == [(3600, 210)]
            with pytest.raises(plugins.JoulebookError, match="404"):
                provider.history(0, 1)
        finally:
            server.shutdown()
