import json
import re
import subprocess
import sys
import time

from joulebook.core.nodes import NodeInfo
from joulebook.store.database import Database
from joulebook.store.nodes import SampledNode, save_manager_nodes, save_sampled_nodes
from joulebook.store.tokens import create_token
from tests.support import needs


def test_doctor_names_silent_and_unheard_nodes_and_wrong_clocks(joulebook, tmp_path):
    now_ms, path, token = int(time.time() * 1000), tmp_path / "a.db", tmp_path / "token"
    heard = [("n1", 0, 20), ("n2", 0, -90_000), ("n3", 7_200_000, 0), ("n4", 9_000_000, None)]
    nodes = [SampledNode(int(name[1]), NodeInfo(name), now_ms - ago, now_ms - ago, skew) for name, ago, skew in heard]
    with Database(path) as database:
        database.write(lambda connection: save_sampled_nodes(connection, nodes, new_hardware=True))
        database.write(lambda connection: save_manager_nodes(connection, "", [NodeInfo("n1"), NodeInfo("n5")]))
        token.touch(mode=0o600)
        token.write_text(database.write(lambda connection: create_token(connection, role="admin", now_s=time.time())))
        (senders := tmp_path / "collector.token").touch(mode=0o600)
        senders.write_text(database.write(lambda connection: create_token(connection, role="collector", now_s=0)))
    (tmp_path / "config.toml").write_text('[manager]\nkind = "none"\n')
    config = ["--config", tmp_path / "config.toml"]

    needs.server("a watcher")
    serving = [sys.executable, "-m", "joulebook", "serve", "--listen", "127.0.0.1:0", "--db", path, *config]
    with subprocess.Popen(serving, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            url = next(line for line in watcher.stderr if "listening on" in line).split()[-1]
            sources = (["--db", path], ["--watcher", url, "--token-file", token])
            answers = [joulebook("doctor", *source, *config, "--format", "json") for source in sources]
            on_a_node = joulebook("doctor", "--watcher", url, "--token-file", senders, *config, "--format", "csv")
        finally:
            watcher.terminate()
    assert re.search(r"^cluster,watcher,missing,.*collector's token for any node", on_a_node.stdout, re.MULTILINE)
    for done in answers:
        checks = {one["name"]: one["detail"] for one in json.loads(done.stdout)["checks"] if one["part"] == "cluster"}
        assert done.returncode == 1
        assert "n[3-4] for 2h" in checks["silent"] and "lists n5," in checks["unheard"]
        assert checks["clocks"] == "n2's is 90 s behind the watcher's."
