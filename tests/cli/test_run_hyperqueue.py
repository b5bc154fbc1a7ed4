"""`run` around a real HyperQueue, which listens on every interface and so gets a network of its own."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support import needs

# Each task lasts for thirty samples or more.
WORKFLOW = """
import os, sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.ffi.protocol import ResourceRequest

BURN = "import sys, time\\nwhile time.process_time() < float(sys.argv[1]): sum(range(9999))\\ntime.sleep(3)"
with LocalCluster(server_dir=os.path.abspath("server")) as cluster:
    cluster.cluster.add_worker(4)
    client, busy, sleepy = cluster.client(), Job(), Job()
    for seconds in ("0.3", "0.9"):
        busy.program([sys.executable, "-Sc", BURN, seconds], stdout=None, stderr=None)
    keep = 'printf %s "$HQ_ACCESS_KEY" > key; sleep 3'
    sleepy.program(["sh", "-c", keep], resources=ResourceRequest(cpus=2), stdout=None, stderr=None)
    client.wait_for_jobs([client.submit(busy), client.submit(sleepy)])
    time.sleep(2)  # The workers are to be idle for a while.
"""
PRIVATE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_tasks_and_idle_workers_add_up_to_the_whole_and_the_key_is_not_kept(tmp_path):
    needs.program("ip")
    if not find_spec("hyperqueue"):
        needs.missing("the package hyperqueue is not installed")
    if subprocess.run([*PRIVATE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("HyperQueue needs a network namespace of its own")
    (tmp_path / "site.toml").write_text("[[hardware]]\ncores = 4\nidle_watts = 100\nmax_watts = 400\n")
    (tmp_path / "sys").mkdir()
    options = ["--config", "site.toml", "--sys-root", "sys", "--cpus", "4", "--interval", "0.1", "-o", "out.json"]
    command = [*PRIVATE, sys.executable, "-m", "joulebook", "run", *options, "--", sys.executable, "-c", WORKFLOW]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    text, key = (tmp_path / "out.json").read_text(), (tmp_path / "key").read_text()
    assert len(key) > 8 and key not in text + done.stdout + done.stderr

    (job,) = json.loads(text)["jobs"]
    (breakdown,) = job["breakdowns"]
    parts = {(part["id"] or part["kind"]).rpartition(".")[2]: part for part in breakdown["parts"]}
    assert parts.keys() - {"unnamed"} == {"hq1", "hq2", "idle", "rest"}
    assert sum(part["energy_j"] for part in parts.values()) == pytest.approx(job["energy_j"], abs=0.01)
    busy, sleepy, idle = parts["hq1"], parts["hq2"], parts["idle"]
    assert (busy["tasks"], sleepy["tasks"]) == (2, 1)
    assert busy["cpu_time_s"] == pytest.approx(1.2, abs=0.25)
    assert sleepy["cpu_time_s"] < 0.2
    assert sorted(task["cpu_time_s"] for task in busy["parts"]) == pytest.approx([0.3, 0.9], abs=0.2)
    assert sum(task["energy_j"] for task in busy["parts"]) <= busy["energy_j"] + 0.01
    # The model's baseline is 25 W for a CPU.
    for part in (sleepy, idle):
        assert part["energy_j"] == pytest.approx(25 * part["held_cpu_s"], rel=0.1)
    assert busy["energy_j"] > 25 * busy["held_cpu_s"]
    assert idle["held_cpu_s"] > 4 and idle["wasted_energy_j"] == idle["energy_j"]
