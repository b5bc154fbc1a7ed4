import pytest

from joulebook.books.audit import audit_database
from joulebook.books.books import Books
from joulebook.books.node_status import node_statuses
from joulebook.core.codec import encode_block
from joulebook.core.settings import load_settings
from joulebook.demo.cluster import SimulatedCluster, fill_folder
from joulebook.store.database import Database
from joulebook.store.sql import read_note
from tests.support.stored import report_of

NOW_S = 1_773_932_400  # 2026-03-19T15:00:00Z, a Thursday


def test_one_seed_gives_one_cluster():
    one, same, other = (SimulatedCluster(NOW_S, 2, 0.1, seed) for seed in (1, 1, 2))
    assert one.jobs(NOW_S) == same.jobs(NOW_S) != other.jobs(NOW_S)
    assert list(map(encode_block, one.batches(0, NOW_S))) == list(map(encode_block, same.batches(0, NOW_S)))


@pytest.mark.slow
def test_the_cluster_is_labelled_and_has_something_of_everything(tmp_path):
    settings = load_settings(fill_folder(tmp_path, SimulatedCluster(NOW_S, sampled_days=0.5)))
    with Database(tmp_path / "cluster.db") as database:
        with database.read() as connection:
            assert "simulated" in read_note(connection, "simulated")
            statuses = node_statuses(connection, NOW_S, settings.watcher.silent_after_s)
        rows = report_of(Books(database, settings)).jobs
        assert audit_database(database, settings).balanced
    assert [node.name for node in statuses if node.silent] == ["cpu08"]
    assert {"RUNNING", "PENDING", "TIMEOUT", "OUT_OF_MEMORY"} <= {row.job.state for row in rows}
    assert len({finding.rule for row in rows for finding in row.findings}) >= 12
    serial = [any(one.rule == "low-concurrency" for one in row.findings) for row in rows if row.job.name == "align"]
    assert any(serial[:3]) and not any(serial[-5:])
