"""The package is laid out as its map says."""

import re
from graphlib import TopologicalSorter

import grimp

from tests.support.needs import PROJECT

PACKAGE = PROJECT / "joulebook"
MAP = (PROJECT / "docs/developing.md").read_text()


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("joulebook", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 400


def test_every_path_on_the_map_exists():
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.(?:py|html|txt))?)`", MAP)
    assert len(paths) > 50
    assert [path for path in paths if not (PACKAGE / path).exists() and not (PROJECT / path).exists()] == []


def test_every_function_on_the_map_is_in_its_module():
    named = re.findall(r"`([a-z_]+)` in `([\w/]+\.py)`", MAP)
    assert len(named) > 3
    for function, path in named:
        assert f"def {function}(" in ((PROJECT if path.startswith("tests/") else PACKAGE) / path).read_text()


def test_the_map_has_every_package():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert set(re.findall(r"^\| `(\w+)/` \|", MAP, re.MULTILINE)) == packages
