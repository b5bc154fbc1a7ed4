"""The watcher and the collector are killed again and again while batches flow."""

import json
import random
import subprocess
import time
from collections import Counter

from joulebook.io.recording import read_recording
from joulebook.store.database import Database
from joulebook.store.nodes import sampled_nodes
from tests.support.forked_watcher import ForkedWatcher
from tests.support.stored import stored_blocks
from tests.support.waiting import wait_for
from tests.support.watcher import ALONE, JOULEBOOK

KILLS = 20
SAMPLES_PER_BATCH = 5
SETTINGS = ALONE + "[[hardware]]\nidle_watts = 100\nmax_watts = 400\n"


def faults(spooled, stored):
    """The samples that were lost, and those that were stored twice."""
    counts = Counter(stored)
    return sorted(set(spooled) - set(counts)), sorted(sample for sample, count in counts.items() if count > 1)


def test_the_check_finds_a_lost_sample_and_a_doubled_one():
    assert faults([1, 2, 3], [1, 3, 3]) == ([2], [3])


def test_every_spooled_sample_is_stored_exactly_once(tmp_path, joulebook):
    rng, spool, collectors = random.Random(4), tmp_path / "spool", []
    (tmp_path / "sys").mkdir()

    def start_collector():
        # A block reaches the recording only after the spool, so the recordings witness what was spooled.
        command = [*JOULEBOOK, "collect", *watcher.flags("collector"), "--spool", spool, "--node", "n1"]
        command += ["--interval", "0.02", "--batch", str(0.02 * SAMPLES_PER_BATCH), "--sys-root", tmp_path / "sys"]
        recording = tmp_path / f"{len(collectors)}.jbr"
        collectors.append(subprocess.Popen([*command, "--output", recording]))
        return recording

    def kill_collector():
        collectors[-1].kill()
        collectors[-1].wait()

    def ingesting():
        return "joulebook_watcher_batches_total 0.0" not in watcher.get("/metrics").raise_for_status().text

    with ForkedWatcher(tmp_path, SETTINGS) as watcher:
        try:
            start_collector()
            for kill in range(KILLS):
                wait_for(ingesting)
                time.sleep(rng.uniform(0, 0.2))  # The kill comes at a random instant.
                # In half of the rounds the collector dies too, before the watcher or after.
                if kill % 4 == 2:
                    kill_collector()
                watcher.kill()
                if kill % 4 == 3:
                    kill_collector()
                watcher.start()
                if collectors[-1].poll() is not None:
                    start_collector()
            wait_for(lambda: ingesting() and len(list(spool.glob("*.batch"))) <= 1, timeout_s=120)
            collectors[-1].terminate()
            assert collectors[-1].wait(30) == 0
        finally:
            kill_collector()
        assert list(spool.iterdir()) == []
        wait_for(lambda: "joulebook_watcher_pending_batches 0.0" in watcher.get("/metrics").text)
        assert watcher.stop() == 0
    assert "Traceback" not in watcher.log

    spooled = []
    for path in tmp_path.glob("*.jbr"):
        with path.open("rb") as stream:
            blocks = list(read_recording(stream, path.name)) if path.stat().st_size else []
        spooled += [uptime for block in blocks for uptime in block.uptimes_ms]
    with Database(watcher.db) as database, database.read() as connection:
        (node,) = sampled_nodes(connection)
        blocks = stored_blocks(connection, node.key)
    stored = [uptime for block in blocks for uptime in block.uptimes_ms]
    print(f"{len(spooled)} samples spooled by {len(collectors)} collectors, {len(stored)} stored")
    assert len(spooled) > KILLS * SAMPLES_PER_BATCH
    assert faults(spooled, stored) == ([], [])
    # A collector can die between its spool and its recording.
    assert len(stored) - len(spooled) <= SAMPLES_PER_BATCH * len(collectors)
    audit = json.loads(joulebook("audit", "--db", watcher.db, "--config", watcher.config, "--format", "json").stdout)
    assert audit["balanced"] and audit["idle_j"] > 0
