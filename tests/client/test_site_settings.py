"""A login node that is set up as the administrator's guide says gets the head's figures."""

import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from pytest import approx

from joulebook import read_jobs
from joulebook.client import site_settings
from joulebook.client.places import Places
from joulebook.core.settings import load_settings
from joulebook.store import intensities
from joulebook.store.database import Database
from tests.support.fixes import runs
from tests.support.slurm_dumps import dump
from tests.support.watcher import ALONE, Watcher

SITE = """
[site]
timezone = "Asia/Tokyo"
pue = [{since = 2026-01-01, value = 1.2}, {since = 2026-03-02, value = 1.4}]
[cost]
price_per_kwh = 0.25
currency = "EUR"
[carbon]
file = "private/grid.csv"
intensity = 90
[[hardware]]
cores = 32
idle_watts = 111
max_watts = 555
[[clusters]]
name = "north"
[[clusters]]
name = "south"
pue = 1.05
hardware = [{cores = 16, idle_watts = 50, max_watts = 200}]
[clusters.carbon]
provider = "electricitymaps"
zone = "GB"
url = "http://127.0.0.1:%d/secret-way"
token_file = "private/token"
"""
HOURS = [f"2026-03-0{day}T{hour:02}:00:00Z" for day in (1, 2) for hour in range(24)]
MARCH_S = 1_772_323_200
FIGURES = ("start", "energy_j", "facility_energy_j", "co2e_g", "cost")


@pytest.fixture(scope="module")
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(scope="module")
def head(tmp_path_factory, closed_port):
    watcher = Watcher(tmp_path_factory.mktemp("head"), ALONE + SITE % closed_port)
    (watcher.folder / "private").mkdir()
    (watcher.folder / "private/token").write_text("a-secret")
    rows = (f"{hour},{100 + 7 * at}" for at, hour in enumerate(HOURS) if at != 25)
    (watcher.folder / "private/grid.csv").write_text("\n".join(["time,intensity", *rows]))
    with Database(watcher.db) as database:
        feed = intensities.Feed(
            provider="electricitymaps", zone="GB", basis="lifecycle", source="a feed", is_default_zone=False
        )
        points = [(MARCH_S + 1800 * at, 33.0) for at in range(200)]
        database.write(lambda connection: intensities.put_history(connection, feed, points, MARCH_S))
    for name in ("north", "south"):
        (watcher.folder / f"{name}.txt").write_text(dump(*runs(Cluster=name)))
    with watcher:
        yield watcher


def login_node(tmp_path, url, token_file, more=""):
    (config := tmp_path / "login.toml").write_text(
        f'{ALONE}{more}\n[watcher]\nurl = "{url}"\ntoken_file = "{token_file}"'
    )
    return config


@pytest.fixture
def login(head, tmp_path):
    return lambda more="": login_node(tmp_path, head.url, head.token_file("user", user="alice"), more)


def report(joulebook, file, config):
    done = joulebook("report", file, "--config", config, "--format", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def figures(document):
    return [[job[name] for name in FIGURES] for job in document["jobs"]]


def test_a_report_on_a_file_has_the_sites_figures_and_says_so(head, login, joulebook):
    listing = head.folder / "north.txt"
    theirs, ours = (report(joulebook, listing, config) for config in (head.config, login()))
    assert figures(ours) == [[start, *map(approx, rest)] for start, *rest in figures(theirs)]
    assert ours["jobs"][0]["start"].startswith("2026-03-01T01:00")
    (note,) = set(ours["assumptions"]) - set(theirs["assumptions"])
    assert note == "north: The site's watcher gave the PUE, price, carbon data, hardware and time zone."
    assert list(read_jobs(listing, config=login())["co2e_g"]) == approx([job["co2e_g"] for job in theirs["jobs"]])


def test_each_cluster_has_its_own_and_a_providers_values_come_too(head, login, joulebook):
    for job in report(joulebook, head.folder / "south.txt", login())["jobs"]:
        assert job["energy_j"] == approx((50 + 150 / 16) * 3600)
        assert job["co2e_g"] == approx(job["energy_j"] * 1.05 * 33 / 3.6e6)


def test_the_users_own_settings_win(head, login, joulebook):
    own = '[site]\npue = 2\ntimezone = "UTC"\n[carbon]\nintensity = 10\n[cost]\ncurrency = "USD"'
    document = report(joulebook, head.folder / "south.txt", login(own))
    job = document["jobs"][0]
    assert (job["co2e_g"], job["cost"]) == (approx((50 + 150 / 16) * 3600 * 2 * 10 / 3.6e6), None)
    assert "south: The site's watcher gave the hardware." in document["assumptions"]


def test_dates_are_the_sites_also_where_the_watcher_has_the_jobs(head, login, joulebook):
    assert joulebook("import", head.folder / "north.txt", "--db", head.db, "--config", head.config).returncode == 0
    # The first run is at 10:00 in Tokyo, which is 01:00 in UTC.
    assert len(read_jobs(config=login(), until="2026-03-01T09:00")) == 0
    assert len(read_jobs(config=login(), until="2026-03-01T10:30")) == 1


def test_run_has_the_sites_figures(login, joulebook, tmp_path):
    words = ("--config", login(), "--format", "json", "-o", tmp_path / "run.json", "--", sys.executable, "-c", "pass")
    assert joulebook("run", *words).returncode == 0
    (job,) = json.loads((tmp_path / "run.json").read_text())["jobs"]
    assert job["facility_energy_j"] == approx(1.4 * job["energy_j"], rel=0.01)


def test_nothing_secret_leaves_the_watcher_and_nothing_at_all_without_a_readers_rights(head):
    reply = head.get("/api/v1/site", token=head.token("user", user="alice"))
    assert reply.json()["clusters"]["south"]["pue"] == 1.05
    assert not [word for word in ("secret", "private", str(head.folder)) if word in reply.text]
    assert head.get("/api/v1/site", token=head.token("collector")).status_code == 403


@pytest.mark.slow
def test_without_the_watcher_run_keeps_its_status_and_labels_the_defaults(tmp_path, closed_port, joulebook):
    (tmp_path / "token").write_text("any")
    config = login_node(tmp_path, f"http://127.0.0.1:{closed_port}", "token")
    done = joulebook(
        "run", "--config", config, "--format", "json", "-o", tmp_path / "run.json", "--", "sh", "-c", "exit 7"
    )
    assert done.returncode == 7
    assumed = " ".join(json.loads((tmp_path / "run.json").read_text())["assumptions"])
    assert (
        "could not give the site's PUE" in assumed and "cannot be reached" in assumed and "The PUE is 1.56" in assumed
    )


def notes_from(port, tmp_path):
    (tmp_path / "token").write_text("any")
    settings = load_settings(login_node(tmp_path, f"http://127.0.0.1:{port}", "token"))
    return site_settings.with_site_settings(Places(settings)).notes[0]


def test_a_watcher_that_does_not_answer_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(site_settings, "_WAIT_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "did not answer within 0.05 s" in notes_from(silent.getsockname()[1], tmp_path)


def test_an_older_watcher_is_named_as_the_cause(tmp_path):
    class Older(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Older) as server:
        threading.Thread(target=server.handle_request).start()
        assert "runs an older joulebook" in notes_from(server.server_port, tmp_path)
