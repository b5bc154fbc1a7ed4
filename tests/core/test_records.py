import pytest
from msgspec import Struct

from joulebook.core.records import recast


class Stored(Struct):
    name: str
    watts: float
    secret: str


class Shown(Struct):
    name: str
    watts: float
    kind: str = "node"


def test_given_fields_win_and_the_rest_come_from_the_source():
    assert recast(Stored("n1", 99.96, "x"), Shown, watts=100.0, kind="site") == Shown("n1", 100.0, "site")


def test_a_default_does_not_hide_a_field_that_the_source_lacks():
    with pytest.raises(AttributeError, match="kind"):
        recast(Stored("n1", 99.96, "x"), Shown)
