"""Each limit on a request in docs/reports.md, tried on a real watcher under a cap on memory and CPU time."""

import os
from random import Random

import msgspec
import pytest

from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import Block, Series
from tests.fuzz.capped import ENVIRONMENT, MIB, cap
from tests.fuzz.targets import payload
from tests.support.kubernetes import stamp
from tests.support.watcher import ALONE, Watcher

START_MS, DAY_MS, YEAR_2200_MS = 1_772_355_000_000, 86_400_000, 7_258_118_400_000


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    with Watcher(tmp_path_factory.mktemp("watcher"), ALONE, env=os.environ | ENVIRONMENT) as watcher:
        cap(watcher.process.pid, memory_bytes=2048 * MIB, cpu_s=120)
        yield watcher
        assert watcher.get("/api/v1/jobs").status_code == 200
    assert "Traceback" not in watcher.log


def packed(node, times_ms=(START_MS,), series=(), **more):
    block = Block(NodeInfo(node), "boot", times_ms, [time_ms - times_ms[0] for time_ms in times_ms], series)
    return msgspec.msgpack.encode(msgspec.to_builtins(block) | more)


def ticks(count):
    return list(range(START_MS, START_MS + count))


def readings(count):
    lengths = [1000] * (count // 1000) + [1] * (count % 1000)
    return packed("r", ticks(1000), [Series("new", (str(at),), 0, length, {}) for at, length in enumerate(lengths)])


def expanding_to(size):
    return packed("e", unknown=bytes(size - len(packed("e", unknown=bytes(MIB))) + MIB))


BLOCKS = {
    "expanded": (expanding_to, 8 * MIB, "the limit is 8 MiB"),
    "samples": (lambda n: packed("a", ticks(n)), 100_000, "the limit is 100,000"),
    "series": (
        lambda n: packed("b", series=[Series("new", (str(at),), 0, 1, {}) for at in range(n)]),
        20_000,
        "the limit is 20,000",
    ),
    "readings": (readings, 1_000_000, "the limit is 1,000,000"),
    "node": (lambda n: packed("n" * n), 256, "256 characters"),
    "name": (lambda n: packed("c", series=[Series("job", ("j" * n,), 0, 1, {})]), 256, "256 characters"),
    "programs": (lambda n: packed("d", series=[Series("job", ("1",), 0, 1, {}, {}, ("a",) * n)]), 16, "16 programs"),
    "time": (lambda n: packed("f", [n]), YEAR_2200_MS, "2200"),
    "span": (lambda n: packed("g", [START_MS - n, START_MS]), 400 * DAY_MS, "400 days"),
}


@pytest.mark.parametrize(("make", "limit", "words"), BLOCKS.values(), ids=BLOCKS)
def test_a_batch_is_stored_at_a_limit_and_refused_past_it(watcher, make, limit, words):
    assert watcher.post(payload(make(limit))).status_code == 200
    reply = watcher.post(payload(make(limit + 1)))
    assert reply.status_code in (400, 413)
    assert words in reply.text


def test_a_batch_may_take_4_mib(watcher):
    noise = Random(1).randbytes(4 * MIB)
    assert watcher.post(payload(packed("h", unknown=noise[:-1000]))).status_code == 200
    reply = watcher.post(noise + b"x")
    assert (reply.status_code, "4 MiB" in reply.text) == (413, True)


def test_a_zstd_bomb_that_states_a_small_size_is_refused(watcher):
    bomb = payload(bytes(64 * MIB))
    at = bomb.index((64 * MIB).to_bytes(4, "little"))
    reply = watcher.post(bomb[:at] + MIB.to_bytes(4, "little") + bomb[at + 4 :])
    assert (reply.status_code, "malformed" in reply.text) == (400, True)


def test_deep_nesting_is_refused(watcher):
    assert watcher.post(payload(b"\x81\xa1x" + b"\x91" * MIB)).status_code == 400
    assert watcher.request("POST", "/api/v1/estimate", content=b'{"x":' + b"[" * MIB).status_code == 422


def test_an_offer_past_its_limit_costs_no_samples(watcher):
    assert watcher.post(payload(packed("i")), headers={"joulebook-limits": "[" * 2001}).json()["samples"] == 1


def padded(document, size):
    return {"content": document.ljust(size)}


REQUESTS = {
    "body": (lambda n: ("POST", "/api/v1/estimate", padded(b'{"cpus":1,"time_limit_s":60}', n)), 8 * MIB, "8 MiB"),
    "event": (lambda n: ("POST", "/api/v1/job-events", padded(b'{"job":"1","event":"end"}', n)), 4096, "4,096 bytes"),
    "names": (lambda n: ("GET", "/api/v1/jobs?user=" + ",".join("a" * n), {}), 1000, "1,000 names"),
    "steps": (
        lambda n: ("GET", f"/api/v1/carbon?step_s=900&since=2026-01-01&until={stamp(1_767_225_600 + 900 * n)}", {}),
        10_000,
        "the limit is 10,000",
    ),
    "head": (lambda n: ("GET", "/api/v1/jobs", {"headers": {"x": "x" * (n - 1) * 1024}}), 64, "64 KiB"),
}


@pytest.mark.parametrize(("make", "limit", "words"), REQUESTS.values(), ids=REQUESTS)
def test_a_request_is_answered_at_a_limit_and_refused_past_it(watcher, make, limit, words):
    at, past = (watcher.request(method, path, **more) for method, path, more in map(make, (limit, limit + 1)))
    assert at.is_success, at.text
    assert past.is_client_error
    assert words in past.text
