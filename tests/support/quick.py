"""The quick tier: with --quick, a test skips when it asks tests/support/needs.py for a server, or if it is slow."""

import gc
import os
import sys
from collections import Counter
from itertools import pairwise

import pytest
from sqlalchemy import create_engine

from joulebook.store.schema import all_tables
from tests.support import needs


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that need a server or are marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow(keep=0): it takes over half a second, so --quick runs only `keep` cases")
    needs.is_quick = config.getoption("quick")
    if needs.is_quick:
        sys.addaudithook(_refuse_servers)


def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if needs.is_quick and (slow := item.get_closest_marker("slow")):
            cases[item.path, item.originalname] += 1
            if cases[item.path, item.originalname] > slow.kwargs.get("keep", 0):
                item.add_marker(pytest.mark.skip("the quick tier leaves out slow tests"))


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through thousands of tests.


@pytest.fixture(autouse=True, scope="session")
def tables_from_kept_sql():
    """Writing the SQL for a new database's tables is most of what many tests cost, so the quick tier does it once."""
    if not needs.is_quick:
        yield
        return
    tables = all_tables()
    with create_engine("sqlite://").begin() as connection:
        tables.create_all(connection)
        kept = connection.exec_driver_sql("SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%'").all()

    def create_all(connection):
        for (statement,) in kept:
            connection.exec_driver_sql(statement)
        for table in tables.tables.values():
            table.dispatch.after_create(table, connection)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "create_all", create_all)
        yield


def _refuse_servers(event, arguments):
    """Catches a test that starts a watcher or a daemon without having asked for it."""
    if event != "subprocess.Popen":
        return
    words = [os.path.basename(os.fsdecode(word)) for word in arguments[1]]
    is_daemon = os.path.isfile(f"/usr/sbin/{words[0]}") and not os.path.exists(f"/usr/bin/{words[0]}")
    if is_daemon or ("joulebook", "serve") in pairwise(words):
        pytest.fail(f"the quick tier starts no server. Call needs.server() before: {' '.join(words)}")
