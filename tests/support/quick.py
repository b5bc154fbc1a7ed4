"""The quick tier: with --quick, a test skips when it asks tests/support/needs.py for a server, or if it is slow."""

import gc
import os
import sys
from itertools import pairwise

import pytest

from tests.support import needs


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that need a server or are marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: it takes over half a second of CPU time, and --quick leaves it out")
    needs.is_quick = config.getoption("quick")
    if needs.is_quick:
        sys.addaudithook(_refuse_servers)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through thousands of tests.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if needs.is_quick and item.get_closest_marker("slow"):
        pytest.skip("the quick tier leaves out slow tests")


def _refuse_servers(event, arguments):
    """Catches a test that starts a watcher or a daemon without having asked for it."""
    if event != "subprocess.Popen":
        return
    words = [os.path.basename(os.fsdecode(word)) for word in arguments[1]]
    is_daemon = os.path.isfile(f"/usr/sbin/{words[0]}") and not os.path.exists(f"/usr/bin/{words[0]}")
    if is_daemon or ("joulebook", "serve") in pairwise(words):
        pytest.fail(f"the quick tier starts no server. Call needs.server() before: {' '.join(words)}")
