"""Kubernetes' case. A small server stands in for the API here, and kubernetes/test_live.py runs the real one."""

import copy
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from joulebook.core.settings import settings_from
from tests.support.contract import Case, Live
from tests.support.kubernetes import GATE, ended_status, pod, stamp

CREATED_S = 1_772_355_000


def made(name, status, **spec):
    one = pod(name, **spec)
    one["metadata"] |= {"uid": f"uid-{name}", "creationTimestamp": stamp(CREATED_S)}
    return one | {"status": status}


PODS = [
    made(
        "fit",
        ended_status(CREATED_S + 600, CREATED_S + 4200),
        nodeName="n1",
        requests={"cpu": "1500m", "memory": "2Gi"},
    ),
    made("fold", {"phase": "Running", "startTime": stamp(CREATED_S + 700)}, nodeName="n1", activeDeadlineSeconds=9000),
    made("scan", {"phase": "Pending"}, gates=[GATE]),
]


def listing(pods):
    return json.dumps({"apiVersion": "v1", "items": pods, "kind": "List", "metadata": {}}, indent=4).encode()


@contextmanager
def live(folder, monkeypatch):
    objects = {
        "pods": copy.deepcopy(PODS),
        "nodes": [{"metadata": {"name": "n1"}, "status": {"capacity": {"cpu": "8"}}}],
        "namespaces": [{"metadata": {"name": "physics"}}],
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            items = objects.get(self.path.partition("?")[0].removeprefix("/api/v1/"))
            page = json.dumps({"metadata": {"resourceVersion": "1"}, "items": items}).encode()
            self.answer(503 if items is None else 200, b"" if "watch=" in self.path else page)

        def do_PATCH(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            (one,) = [one for one in objects["pods"] if self.path.endswith(f"/{one['metadata']['name']}")]
            one["spec"]["schedulingGates"] = []
            self.answer(200, b"{}")

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        manager = {"kind": "kubernetes", "rest_url": f"http://127.0.0.1:{server.server_port}"}
        try:
            ids = {"waiting": "scan.physics", "running": "fold.physics", "ended": "fit.physics"}
            yield Live(settings=settings_from({"manager": manager}), fail=objects.clear, **ids)
        finally:
            server.shutdown()


CASE = Case(
    listings={
        "kubectl get pods": listing(PODS),
        "kubectl get pod": json.dumps(PODS[0]).encode(),
        "a watch": "".join(json.dumps({"type": "ADDED", "object": one}) + "\n" for one in PODS).encode(),
    },
    jobs={
        "fit.physics": {
            "state": "COMPLETED",
            "account": "physics",
            "cpus": 1.5,
            "memory_bytes": 2**31,
            "elapsed_s": 3600,
        },
        "fold.physics": {"state": "RUNNING", "user": "alice", "time_limit_s": 9000, "cpu_time_s": None},
        "scan.physics": {"state": "PENDING", "node_list": None, "memory_bytes": None, "blocked": False},
    },
    with_a_bad_job=listing([*PODS[:2], made("scan", {}, requests={"cpu": "plenty"})]),
    flags="requests.cpu=2 activeDeadlineSeconds=5400",
    live=live,
    moves={"gate": ("uid-scan", None)},
)
