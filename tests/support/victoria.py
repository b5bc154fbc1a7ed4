"""A real VictoriaMetrics on a free port, and a front for it that stands in for vminsert, vmselect or InfluxDB."""

import gzip
import itertools
import json
import re
import socket
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.support import needs
from tests.support.simulated_node import START_S
from tests.support.waiting import wait_for

DAY_S = 86_400
# In the simulated node's seconds. The server passes over samples that are far from its own clock.
LONG_AGO = (int(time.time()) // DAY_S - 6) * DAY_S - START_S


class Victoria:
    def __init__(self, folder, *flags):
        self._program = needs.program("victoria-metrics")
        self._folder, self._flags = folder, flags
        self._client = httpx.Client(timeout=60, trust_env=False)
        self._numbers = itertools.count()

    def __enter__(self):
        for _ in range(5):  # Another test may take the port first.
            with socket.create_server(("127.0.0.1", 0)) as free:
                address = f"127.0.0.1:{free.getsockname()[1]}"
            self.url, log = f"http://{address}", self._folder / "victoria.log"
            flags = [f"-httpListenAddr={address}", f"-storageDataPath={self._folder / 'victoria'}", *self._flags]
            flags += ["-retentionPeriod=30d", "-memory.allowedBytes=200MB", "-search.latencyOffset=0s"]
            with log.open("w") as output:
                self._process = subprocess.Popen([self._program, *flags], stdout=output, stderr=output)
            try:
                wait_for(lambda: self._process.poll() is not None or self._is_up(), log.read_text, 120)
            except BaseException:
                self.__exit__()
                raise
            if self._process.poll() is None:
                return self
        raise AssertionError(log.read_text())

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def post(self, path, **options):
        return self._client.post(self.url + path, **options)

    def flush(self):
        """The server remembers for up to 10 s that a series did not exist. Once a new one shows, it has forgotten."""
        self._force_flush()
        name = f"canary{next(self._numbers)}"
        assert not self.export(f"{name}_up")

        def shows():
            self.post("/write", content=f"{name},try={next(self._numbers)} up=1").raise_for_status()
            self._force_flush()
            return self.export(f"{name}_up")

        wait_for(shows, "a new series")

    def wait_for_rows(self):
        """`flush` does not wait for rows that the server is just moving. This does, if none was deleted or refused."""

        def all_there():
            text = self._client.get(self.url + "/metrics").text
            stored = sum(map(int, re.findall(r'^vm_rows\{type="storage/\w+"\} (\d+)', text, re.MULTILINE)))
            return stored >= sum(map(int, re.findall(r"^vm_rows_inserted_total\S* (\d+)", text, re.MULTILINE))) > 0

        self.flush()
        wait_for(all_there, "the rows")
        self.flush()

    def _force_flush(self):
        self._client.get(self.url + "/internal/force_flush").raise_for_status()

    def export(self, selector):
        reply = self.post("/api/v1/export", data={"match[]": selector, "start": 0}).raise_for_status()
        return [json.loads(line) for line in reply.content.split(b"\n") if line]

    def forget(self, selector):
        self.flush()
        self.post("/api/v1/admin/tsdb/delete_series", data={"match[]": selector}).raise_for_status()

    def _is_up(self):
        with suppress(httpx.TransportError):
            return "vm_app_version" in self._client.get(self.url + "/metrics").text


class Front:
    """Passes what comes below `prefix` on to `victoria`. `answer(path, body)` may give a status of its own instead."""

    def __init__(self, victoria=None, prefix=""):
        self.requests = []  # path, headers and body
        self.answer = lambda _path, _body: None if victoria else 204
        front = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                front.requests.append((self.path, self.headers, body))
                status, content = front.answer(self.path, body), b""
                if status is None and not self.path.startswith(prefix + "/api/"):
                    status, content = 400, b"unsupported path requested"
                if status is None:
                    headers = {"Content-Type": self.headers["Content-Type"]}
                    reply = victoria.post(self.path.removeprefix(prefix), content=body, headers=headers)
                    status, content = reply.status_code, reply.content
                with suppress(OSError):
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(content)))
                    self.end_headers()
                    self.wfile.write(content)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
