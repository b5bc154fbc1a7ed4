"""Hands the tests that one run skipped to a second run, which .ci/run makes as root. So no test needs a mark."""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--write-skipped", type=Path, metavar="FILE", help="list the tests that skip in this file")
    parser.addoption("--only-skipped", type=Path, metavar="FILE", help="run just the tests that such a file lists")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("write_skipped"):
        path.write_text(json.dumps(sorted({report.nodeid for report in terminalreporter.stats.get("skipped", ())})))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(session, config, items):
    if not (path := config.getoption("only_skipped")):
        return
    wanted = set(json.loads(path.read_text()))
    # A module that skipped as it was imported is listed in place of its tests.
    lineages = [{node.nodeid for node in item.listchain()} for item in items]
    items[:] = [item for item, lineage in zip(items, lineages) if wanted & lineage]
    if lost := sorted(wanted.difference(*lineages)):
        # As a test, since xdist makes a crash of an error that is raised while a worker collects.
        def fail():
            pytest.fail(f"skipped before, and not found now. Does a name depend on the user? {lost}", pytrace=False)

        module = pytest.Module.from_parent(session, path=Path(__file__))
        items.append(pytest.Function.from_parent(module, name="none_is_lost", callobj=fail))
