"""OAR 3, on the answers that its commands and its REST API gave; and what a real OAR 2 does not show."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from msgspec.structs import replace

from joulebook.core.errors import JoulebookError
from joulebook.core.feedback import Move
from joulebook.core.jobs import JobQuery
from joulebook.core.settings import Settings
from joulebook.core.settings.clusters import ManagerSettings
from joulebook.managers.oar import clients, manager
from joulebook.managers.oar.manager import Oar
from tests.managers.cases.oar import live
from tests.support.contract import stand_in

CAPTURES = Path(__file__).with_name("captures")
OARSTAT_3 = f"""
import sys
names = {{"--properties": "properties-3", "--events": "events-3", "--json": "oarnodes-3", "--full": "oarstat-3"}}
if sys.argv[1] == "--version":
    print("OAR version : 3.0.3dev")
elif sys.argv[1] == "--full" and not sys.argv[-1].startswith("--gantt="):
    print("{{}}")
else:
    print(open({str(CAPTURES)!r} + "/" + names[sys.argv[1]] + ".json").read())
"""


def assert_whole(manager):
    jobs = {job.id: job for job in manager.jobs(JobQuery(), None, all_users=True).jobs}
    assert (jobs["2"].state, jobs["2"].node_list, jobs["2"].cpus, jobs["2"].gpus) == ("PREEMPTED", "n[1-2]", 8, 4)
    assert (jobs["5"].parent, jobs["5"].gpu_type, jobs["5"].time_limit_s) == (jobs["3"].key, "A100", 300)
    assert [(node.name, node.cores, node.gpus) for node in manager.nodes()] == [("n1", 4, 2), ("n2", 4, 2)]


def test_oar_3s_commands_are_asked_for_what_its_listing_lacks(tmp_path, monkeypatch):
    for name in ("oarstat", "oarnodes"):
        stand_in(tmp_path, name, OARSTAT_3)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_whole(Oar(Settings()))


@pytest.mark.parametrize(
    "answer", ["print('Maintenance until noon')", "sys.stderr.write('DBD::Pg::st execute failed')"]
)
def test_an_answer_that_is_none_is_no_empty_queue(tmp_path, monkeypatch, answer):
    stand_in(tmp_path, "oarstat", f"import sys\nprint('OAR version : 2.5.9') if '--version' in sys.argv else {answer}")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(JoulebookError, match="oarstat"):
        Oar(Settings()).feed().queue()


class Api(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        answer = {"oar_version": "3.0.3dev"}
        if url.path != "/api/version":
            offset, limit = (int(parse_qs(url.query)[name][0]) for name in ("offset", "limit"))
            items = json.loads(
                (CAPTURES / ("rest-3.json" if url.path == "/api/jobs" else "oarnodes-3.json")).read_text()
            )
            items = items["items"] if url.path == "/api/jobs" else items
            answer = {"total": len(items), "items": items[offset : offset + limit]}
        self.send_response(200 if self.headers["Authorization"] in ("Bearer open", "Basic YWRhOm9wZW4=") else 401)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def test_oar_3s_api_is_read_page_by_page_with_a_token_or_a_password(tmp_path, monkeypatch):
    monkeypatch.setattr(clients, "PAGE_ITEMS", 3)
    (tmp_path / "secret").write_text("open\n")
    with HTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        table = ManagerSettings(rest_url=f"http://127.0.0.1:{server.server_port}/api")
        try:
            for user in (None, "ada"):
                assert_whole(
                    Oar(Settings(manager=replace(table, rest_token_file=str(tmp_path / "secret"), rest_user=user)))
                )
            with pytest.raises(JoulebookError, match=r"401.*rest_token_file"):
                Oar(Settings(manager=table)).nodes()
        finally:
            server.shutdown()


@pytest.fixture
def change(tmp_path, monkeypatch):
    def edit(job_id, **fields):
        jobs = json.loads((tmp_path / "jobs").read_text())
        jobs[job_id] |= fields
        (tmp_path / "jobs").write_text(json.dumps(jobs))
        return jobs[job_id]

    with live(tmp_path, monkeypatch):
        yield edit


def running(job_id):
    return next(job for job in Oar(Settings()).feed().queue() if job.id == job_id)


def test_a_hold_that_the_server_has_not_taken_up_may_yet_happen(change, tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "SETTLING_S", 0)
    stand_in(tmp_path, "oarhold", "")
    lever = Oar(Settings()).levers().lever("hold")
    positions = lever.read(())
    assert {target: one.value for target, one in positions.items()} == {
        "oar/9": "held",
        "oar/10": "held at submission",
        "oar/12": None,
    }
    with pytest.raises(TimeoutError):
        lever.write([Move("oar/12", positions["oar/12"], "held", "")])


@pytest.mark.slow
def test_a_container_with_jobs_in_it_is_not_cancelled(change):
    change("7", types=["container"])
    change("12", types=["inner=7"])
    with pytest.raises(JoulebookError, match="container"):
        Oar(Settings()).levers().cancel(running("7"))
    change("12", types=[])
    assert Oar(Settings()).levers().cancel(running("7"))


def test_the_last_switch_is_the_last_suspension(change):
    start_s = change("7")["startTime"]
    switches = (("HOLD_RUNNING_JOB", 10), ("RESUME_JOB", 30), ("HOLD_RUNNING_JOB", 35))
    change("7", state="Suspended", events=[{"type": kind, "date": start_s + after_s} for kind, after_s in switches])
    job = running("7")
    assert (job.state, job.elapsed_s) == ("SUSPENDED", 15)
    assert Oar(Settings()).feed().last_switch(job) == (start_s + 35, 15)
