from functools import partial
from itertools import product

import pytest
from sqlalchemy import select

from joulebook.core.accounts import Association
from joulebook.store.accounts import EVERYTHING, Visibility, overseen_accounts, save_account_tree, visible
from joulebook.store.database import Database
from joulebook.store.events import add_events
from joulebook.store.schema.messages import events


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "db") as opened:
        yield opened


def overseen(database, **parents_by_cluster):
    """By prof, who coordinates the account a."""
    for cluster, parents in parents_by_cluster.items():
        tree = [Association(account=a, parent=p, coordinators=("prof",) * (a == "a")) for a, p in parents.items()]
        database.write(partial(save_account_tree, cluster=cluster, listed=tree))
    with database.read() as connection:
        assert overseen_accounts(connection, "student") == set()
        return overseen_accounts(connection, "prof")


def test_a_coordinator_oversees_all_that_is_below_and_nothing_beside(database):
    assert overseen(database, one={"root": None, "a": "root", "b": "a", "c": "b", "d": "root"}) == {"a", "b", "c"}


def test_a_loop_in_the_tree_ends(database):
    assert overseen(database, one={"a": "b", "b": "a"}) == {"a", "b"}


def test_an_account_that_another_cluster_places_elsewhere_is_left_out(database):
    assert overseen(database, one={"a": "root", "b": "a", "c": "a"}, two={"a": "root", "b": "root"}) == {"a", "c"}


@pytest.mark.parametrize(
    ("visibility", "count"),
    [
        (EVERYTHING, 9),
        (Visibility(), 0),
        (Visibility(user="x"), 3),
        (Visibility(user="x", accounts=frozenset("x")), 5),
    ],
)
def test_the_sql_and_the_record_agree(database, visibility, count):
    pairs = list(product((None, "x", "y"), repeat=2))
    database.write(partial(add_events, new=[("kind", *pair, {}) for pair in pairs]))
    with database.read() as connection:
        found = set(connection.execute(select(events.c.user, events.c.account).where(visible(visibility, events))))
    assert found == {pair for pair in pairs if visibility.allows(*pair)}
    assert len(found) == count
