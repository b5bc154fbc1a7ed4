import os
import pty
import re
import signal
import subprocess
import sys
from functools import partial
from itertools import takewhile
from pathlib import Path

import httpx
import psutil
import pytest

from joulebook.store.database import Database
from joulebook.store.nodes import sampled_nodes
from tests.support import needs
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_the_demo_measures_its_workloads_and_leaves_nothing(joulebook, tmp_path):
    done = joulebook("demo", "--days", "1", env=os.environ | {"TMPDIR": str(tmp_path), "COLUMNS": "120"})
    assert done.returncode == 0, done.stderr
    use = {name: int(share) for name, share in re.findall(r" (busy|sleeping) +ok .*? <?(\d+)%", done.stdout)}
    assert use["busy"] > use["sleeping"]
    assert "31 jobs" in done.stdout and " serial " in done.stdout
    assert re.search(r"balanced +yes", done.stdout) and re.search(r"\nslots +[12]\n", done.stdout)
    assert re.search(r"The watcher took [1-9][\d,]+ samples", done.stdout) and " vision " in done.stdout
    assert not os.listdir(tmp_path)


def test_in_a_terminal_the_demo_serves_a_live_cluster_until_it_is_interrupted(tmp_path):
    needs.server("the demo's watcher")
    reader, terminal = pty.openpty()
    command, env = [sys.executable, "-m", "joulebook", "demo", "--days", "1"], os.environ | {"TMPDIR": str(tmp_path)}
    # A shell ignores SIGINT in what it runs in the background, and the demo would inherit that.
    heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with (
        subprocess.Popen(command, env=env, stdout=terminal, preexec_fn=heed_interrupts) as demo,
        open(reader, errors="replace") as screen,
    ):
        os.close(terminal)
        try:
            said = "".join(takewhile(lambda line: "Ctrl-C" not in line, screen))
            url, code = re.search(r"(http://127.0.0.1:\d+)(/\S+)", said.partition("The dashboard")[2]).groups()
            assert httpx.get(url + code, trust_env=False).status_code < 400
            folder = Path(re.search(r"login --admin --config (\S+)", said)[1]).parent
            with Database(folder / "cluster.db") as database:

                def sampled():
                    with database.read() as connection:
                        return {node.info.name: node.last_sample_ms for node in sampled_nodes(connection)}

                before = sampled()
                wait_for(lambda: sampled()["gpu01"] > before["gpu01"])
                assert sampled()["cpu08"] == before["cpu08"]
        finally:
            demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_demos_processes_end_with_it(number, tmp_path):
    command, env = [sys.executable, "-m", "joulebook", "demo"], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as demo:
        assert any("A collector samples" in line for line in demo.stdout)
        children = psutil.Process(demo.pid).children()
        demo.send_signal(number)
    _, left = psutil.wait_procs(children, timeout=15)
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in left)
    assert number == signal.SIGKILL or not os.listdir(tmp_path)
