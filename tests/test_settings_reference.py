"""docs/settings.md is made from the comments beside the settings."""

import re
from pathlib import Path

import pytest
from msgspec import Struct
from msgspec import inspect as kinds

from docs import surface
from joulebook.core.settings.tables import read_table
from joulebook.scheduler.policies.carbon import Carbon
from tests.support.needs import PROJECT

SENTENCE = re.compile(r"[^a-z].*\.")


class Inner(Struct, frozen=True):
    """Its own
    words.
    """

    beside: str = "#1"  # At the end.
    # On the lines
    # above.
    above: int = 0
    bare: int = 0


class Outer(Struct, frozen=True):
    plain: Inner = Inner()
    changed: Inner = Inner(above=3)  # The holder's words.


@pytest.fixture(scope="module")
def tables():
    return {table.header: table for table in surface.tables()}


def test_a_meaning_is_read_from_beside_its_field_or_above_it():
    plain, changed = surface.tables_of(kinds.type_info(Outer))
    assert [one.meaning for one in plain.settings] == ["At the end.", "On the lines above.", ""]
    assert (plain.meaning, changed.meaning) == ("Its own words.", "The holder's words.")


def test_every_table_and_every_setting_has_a_meaning_in_whole_sentences(tables):
    meanings = {header: table.meaning for header, table in tables.items()}
    meanings |= {f"{header} {one.key}": one.meaning for header, table in tables.items() for one in table.settings}
    assert [name for name, meaning in meanings.items() if not SENTENCE.fullmatch(meaning)] == []


def test_every_setting_is_set_in_a_test_that_names_its_table(tables):
    """A rule's `below` does not count for another rule. A table whose keys are another's is tested there."""
    files = [path for path in (PROJECT / "tests").rglob("*.py") if path != Path(__file__)]
    texts = [_plain(path.read_text().replace("\\n", "\n")) for path in files]
    set_in = [(text, {a or b for a, b in re.findall(r'\b(\w+) ?=(?!=)|"(\w+)":', text)}) for text in texts]
    seen, untested = set(), []
    for header, table in tables.items():
        top, *below = header.strip("[]").split(".")
        name = _plain(below[0] if below and top in ("rules", "sensors", "managers", "policies") else top)
        keys = set().union(*(keys for text, keys in set_in if name in text))
        own = tuple((one.key, one.meaning) for one in table.settings)
        untested += [f"{header} {key}" for key, _ in own if key not in keys and own not in seen]
        seen.add(own)
    assert untested == []


def _plain(text):
    return text.lower().replace("-", "_")


@pytest.mark.parametrize(
    ("header", "defaults"),
    [
        ("[scheduler.choice.weights]", {"energy": 1, "co2e": 1, "wait": 3, "fairness": 0.5}),
        ("[policies.carbon.choice.weights]", {"energy": 0, "co2e": 1, "wait": 0, "fairness": 0}),
    ],
)
def test_a_nested_table_has_the_defaults_of_the_field_that_holds_it(tables, header, defaults):
    assert {one.key: one.default for one in tables[header].settings} == defaults


def test_choosing_a_method_for_green_starts_keeps_their_weights():
    assert read_table({"choice": {"method": "topsis"}}, Carbon).choice.weights == Carbon().choice.weights
