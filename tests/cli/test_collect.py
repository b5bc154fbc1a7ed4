import http.client
import io
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from joulebook.collector.prometheus import render_metrics
from joulebook.core.samples import JobReading, Sample, Usage
from joulebook.io.recording import read_recording
from tests.support.job_trees import Tree, write_files
from tests.support.waiting import wait_for


@pytest.fixture
def tree(tmp_path):
    tree = Tree(tmp_path)
    tree.job("job_1", cpu_ms=1500, pids=[5])
    tree.job("job_2")
    tree.process(5, title="app --password=hunter2", env={"TOKEN": "hunter2"})
    zone = {"name": "package-0\n", "energy_uj": 7_000_000, "max_energy_range_uj": 10**11}
    write_files(tree.sys / "class/powercap/intel-rapl:0", zone)
    return tree


@contextmanager
def collector(tree, *flags):
    """Yields the process, once it samples, and what it has said."""
    command = [sys.executable, "-m", "joulebook", "collect", *tree.flags, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            said = ""
            while "sampling" not in said:
                line = child.stderr.readline()
                assert line, said
                said += line
            yield child, said
        finally:
            child.kill()


def first_metrics(said):
    """They are served once the first sample is taken."""
    port = int(re.search(r"http://127\.0\.0\.1:(\d+)/metrics", said)[1])

    def metrics():
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/metrics")
            reply = connection.getresponse()
            return reply.status == 200 and reply.read().decode()

    return wait_for(metrics, "the first sample")


def blocks(data):
    return list(read_recording(io.BytesIO(data), "recording"))


def column(found, kind, name, field):
    series = (one for block in found for one in block.series if (one.kind, one.name[0]) == (kind, name))
    return [value for one in series for value in one.columns[field]]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_takes_a_last_sample_and_exits_0(tree, tmp_path, number):
    flags = ["--output", tmp_path / "a.jbr", "--interval", "100", "--node", "x1", "--prometheus", "0"]
    with collector(tree, *flags) as (child, said):
        first_metrics(said)
        tree.job("job_1", cpu_ms=9000)
        child.send_signal(number)
        assert child.wait(60) == 0
    found = blocks((tmp_path / "a.jbr").read_bytes())
    assert found[0].node.name == "x1"
    assert column(found, "job", "1", "cpu_ms")[1:] == [9000]
    assert column(found, "meter", "rapl", "energy_uj") == [7_000_000] * 2


def test_one_job_for_a_while_in_small_blocks_and_with_no_secrets(joulebook, tree):
    done = joulebook("collect", *tree.flags, "-o", "-", "--interval", 0.02, "--duration", 1, "--job", 1, text=False)
    assert done.returncode == 0
    found = blocks(done.stdout)
    assert max(len(block.times_ms) for block in found) == 6
    assert {one.name: one.programs for one in found[0].series if one.kind == "job"} == {("1",): ("app",)}
    assert "hunter2" not in repr(found)


def test_batch_sets_the_size_of_blocks(joulebook, tree):
    done = joulebook("collect", *tree.flags, "-o", "-", "--interval", 0.02, "--duration", 1, "--batch", 60, text=False)
    assert len(blocks(done.stdout)) == 1


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ([], 2, "nowhere to go"),
        (["-o", "a", "--interval", "nan"], 2, "from 0.01 to 120"),
        (["-o", "a", "--job", "12_3"], 2, "SLURM_JOB_ID"),
        (["-o", "a", "--node", ""], 2, "printable"),
        (["-o", "a", "--sys-root", "nowhere"], 2, "not a folder"),
        (["--prometheus", "localhost"], 2, "not an address"),
        (["-o", "missing/a"], 1, "No such file"),
        (["-o", "/dev/full"], 1, "No space left"),
    ],
)
def test_wrong_use_gets_a_message(joulebook, tree, tmp_path, flags, status, message):
    done = joulebook("collect", *tree.flags, *flags, cwd=tmp_path)
    assert done.returncode == status
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def parsed(text):
    families = text_string_to_metric_families(text)
    return {(one.name, *sorted(one.labels.values())): one.value for family in families for one in family.samples}


def test_metrics_are_served_on_loopback(tree):
    with collector(tree, "--prometheus", "0") as (child, said):
        metrics = parsed(first_metrics(said))
        child.terminate()
        assert child.wait(30) == 0
    assert metrics["joulebook_job_cpu_seconds_total", "1", "61001"] == 1.5
    assert metrics["joulebook_sensor_up", "rapl"] == 1
    assert [value for key, value in metrics.items() if key[0] == "joulebook_meter_energy_joules_total"] == [7]
    assert not any("resident" in key[0] or "watts" in key[0] for key in metrics)


def test_text_in_a_label_stays_text():
    user = 'a"} 1\nfake\\'
    sample = Sample(time_ms=0, uptime_ms=0, jobs=(JobReading(id="1", user=user, usage=Usage(cpu_ms=1000)),))
    assert parsed(render_metrics(sample, []).decode())["joulebook_job_cpu_seconds_total", "1", user] == 1


def test_the_settings_size_the_batches_and_the_spool_and_serve_the_metrics(tree, tmp_path):
    (tmp_path / "token").write_text("jb_secret")
    table = 'interval_s = 0.01\nbatch_s = 0.02\nspool = "waiting"\nspool_mib = 0.01\nprometheus_listen = "0"'
    (tmp_path / "node.toml").write_text(f"[collector]\n{table}")
    with socket.socket() as away:
        away.bind(("127.0.0.1", 0))
        watcher = ["--watcher", f"http://127.0.0.1:{away.getsockname()[1]}", "--token-file", tmp_path / "token"]
        with collector(tree, "--config", tmp_path / "node.toml", "-o", tmp_path / "a.jbr", *watcher) as (child, said):
            wait_for(lambda: (tmp_path / "a.jbr").stat().st_size > 8000, "many batches")
            child.terminate()
            assert child.wait(60) == 0
    sizes = [len(block.times_ms) for block in blocks((tmp_path / "a.jbr").read_bytes())]
    assert (max(sizes), len(sizes) > 2) == (2, True)
    assert len(list((tmp_path / "waiting").iterdir())) == 2, "a file counts as 4 KiB"
    assert "metrics are at http://127.0.0.1:" in said


def test_serving_metrics_loads_nothing_that_only_an_error_needs():
    code = "import sys, joulebook.cli.collect, joulebook.collector.prometheus; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "prometheus_client" in modules
    assert "difflib" not in modules
