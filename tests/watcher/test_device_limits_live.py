"""A real watcher and real collectors, on simulated devices."""

import http.server
import json
import os
import signal
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import httpx
import pytest

from joulebook.core.codec import decode_block
from joulebook.core.power import TemporaryCap
from joulebook.store.database import Database
from joulebook.store.journal import read_entries
from joulebook.store.power import add_cap, mark_cap_removed
from tests.support import limits as devices
from tests.support.nvml import build_library
from tests.support.sensors import put
from tests.support.waiting import wait_for
from tests.support.watcher import ALONE, JOULEBOOK, Watcher

INTERVAL_S = 0.5
APPLY = ALONE + '[feedback]\nmode = "apply"\n'
OLD = {"rapl": [180, 180], "nvml": [390, 390], "dcmi": [None]}
LOWEST = {"rapl": [80, 80], "nvml": [100, 100], "dcmi": [200]}


class Turnstile(http.server.ThreadingHTTPServer):
    """Passes batches on to the watcher. Of those that come after `last_after_s`, each node gets one through."""

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Passing)
        self.url, self.last_after_s, self.through = url, None, set()
        self.samples, self.offers = defaultdict(list), {}


class _Passing(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        gate, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        node = decode_block(body).node.name
        if gate.last_after_s is not None and node in gate.through:
            self.send_error(503)
            return
        is_last = gate.last_after_s is not None and time.time() > gate.last_after_s
        reply = httpx.post(gate.url + self.path, content=body, headers=dict(self.headers), timeout=60, trust_env=False)
        gate.samples[node].append(reply.json()["samples"])
        gate.offers[node] = json.loads(self.headers["joulebook-limits"])
        gate.through |= {node} if is_last else set()
        with suppress(ConnectionError):
            self.send_response(reply.status_code)
            self.send_header("Content-Length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

    def log_message(self, *_):
        pass


class Cluster:
    """Three nodes, each named for the one kind of limit that it allows."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self.collectors = folder, stack, {}
        self.watcher = stack.enter_context(Watcher(folder / "watcher", APPLY))
        for kind in OLD:
            (folder / kind / "sys").mkdir(parents=True)
        devices.make_packages(folder / "rapl")
        devices.make_gpus(folder / "nvml")
        build_library(folder)
        _, self._ipmi = stack.enter_context(devices.limiting_bmc(folder / "dcmi"))
        stack.enter_context(self._burning())

    def start(self, kind, table, url=None):
        home = self.folder / kind
        more = devices.DCMI_RANGE + self._ipmi if kind == "dcmi" else ""
        (home / "node.toml").write_text(f'[limits]\nallow = ["{kind}"]\n{table}\n{more}')
        words = ["--config", home / "node.toml", "--node", kind, "--sys-root", home / "sys", "--spool", home / "spool"]
        self.words = [*JOULEBOOK, "collect", *words, "--interval", str(INTERVAL_S)]
        sending = ["--watcher", url or self.watcher.url, "--token-file", self.watcher.token_file("collector")]
        self.environment = os.environ | {"LD_LIBRARY_PATH": str(self.folder), "NVML_STANDIN": str(home / "nvml")}
        with (home / "log").open("a") as log:
            process = self.collectors[kind] = subprocess.Popen(self.words + sending, env=self.environment, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def limits(self):
        bmc = devices.bmc_limit(self.folder / "dcmi")
        rapl, nvml = devices.package_watts(self.folder / "rapl"), devices.gpu_watts(self.folder / "nvml")
        return {"rapl": rapl, "nvml": nvml, "dcmi": [bmc["watts"] if bmc["active"] else None]}

    def wait_for(self, limits):
        wait_for(lambda: self.limits() == limits, self.describe)

    def describe(self):
        logs = [path.read_text() for path in self.folder.glob("*/log")]
        return "\n".join([f"other limits than {self.limits()}", *logs, self.watcher.log])

    def set_cap(self, watts):
        cap = TemporaryCap(level="site", watts=watts, since_s=time.time() - 1, until_s=time.time() + 3600)
        with Database(self.watcher.db) as database:
            return database.write(partial(add_cap, cap=cap))

    def remove_cap(self, cap):
        with Database(self.watcher.db) as database:
            database.write(partial(mark_cap_removed, cap_id=cap.id, by="test", now_s=time.time()))

    def journal(self):
        with Database(self.watcher.db) as database, database.read() as connection:
            return read_entries(connection, lever="power_limit")

    @contextmanager
    def _burning(self):
        start_s, done = time.monotonic(), threading.Event()

        def burn():
            while not done.wait(0.02):
                for number in range(2):
                    put(
                        devices.package(self.folder / "rapl", number),
                        energy_uj=int((time.monotonic() - start_s) * 17e7),
                    )

        thread = threading.Thread(target=burn)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(tmp_path, stack)


def test_a_lowered_cap_reaches_the_devices_within_two_intervals_and_they_are_given_back(cluster):
    with Turnstile(cluster.watcher.url) as gate, ExitStack() as stack:
        threading.Thread(target=gate.serve_forever).start()
        stack.callback(gate.shutdown)
        for kind in OLD:
            cluster.start(kind, "lease_s = 600", f"http://127.0.0.1:{gate.server_port}")
        wait_for(lambda: all(len(gate.samples[k]) > 3 and gate.offers[k]["domains"] for k in OLD), cluster.describe)
        assert cluster.limits() == OLD

        # Batches leave an interval apart, so the last to pass is the first or the second after the cap.
        cap = cluster.set_cap(100)
        gate.last_after_s = time.time() + INTERVAL_S / 2
        wait_for(lambda: gate.through == OLD.keys(), cluster.describe)

        def are_lowered():
            # The packages share 160 W, unevenly if the simulated counter of one has stalled.
            limits = cluster.limits()
            return all(watts and watts <= 160 for watts in limits["rapl"]) and limits | {"rapl": [80, 80]} == LOWEST

        wait_for(are_lowered, cluster.describe)
        assert {count for counts in gate.samples.values() for count in counts} == {1}

        gate.last_after_s = None
        wait_for(
            lambda: {one.target for one in cluster.journal() if one.state == "done"} == OLD.keys(), cluster.describe
        )
        assert "site has a cap of 100 W" in cluster.journal()[0].reason
        cluster.remove_cap(cap)
        cluster.wait_for(OLD)

        cluster.set_cap(100)
        cluster.wait_for(LOWEST)
        for process in cluster.collectors.values():
            process.send_signal(signal.SIGTERM)
        assert [process.wait(60) for process in cluster.collectors.values()] == [0, 0, 0]
    assert cluster.limits() == OLD
    assert not list(cluster.folder.glob("*/spool/limits.json"))
    bmc = devices.bmc_limit(cluster.folder / "dcmi")
    assert (bmc["watts"], bmc["correction_ms"], set(bmc["actions"])) == (1000, 20_000, {0x11})


def test_the_old_limits_or_the_fall_back_return_when_the_watcher_is_killed(cluster):
    cap = cluster.set_cap(100)
    for kind in OLD:
        cluster.start(kind, "lease_s = 3" + "\nfallback_watts = 600" * (kind == "nvml"))
    cluster.wait_for(LOWEST)
    cluster.watcher.kill()
    cluster.wait_for(OLD | {"nvml": [300, 300]})
    assert [process.poll() for process in cluster.collectors.values()] == [None] * 3

    cluster.remove_cap(cap)
    cluster.watcher.start()
    cluster.wait_for(OLD)


def test_a_killed_collector_puts_the_limits_back_at_its_next_start_or_when_told_to(cluster):
    cluster.set_cap(100)
    for kind in OLD:
        cluster.start(kind, "lease_s = 600")
    cluster.wait_for(LOWEST)
    for process in cluster.collectors.values():
        process.kill()
        process.wait()
    cluster.watcher.kill()
    assert cluster.limits() == LOWEST

    subprocess.run([*cluster.words, "--restore-limits"], env=cluster.environment, check=True, timeout=120)
    assert cluster.limits() == LOWEST | {"dcmi": [None]}
    with http.server.HTTPServer(("127.0.0.1", 0), _Passing) as deaf:
        for kind in ("rapl", "nvml"):
            cluster.start(kind, "lease_s = 600", f"http://127.0.0.1:{deaf.server_port}")
        cluster.wait_for(OLD)
