from functools import partial

import pytest

from joulebook.books.audit import audit_database
from joulebook.books.books import Books
from joulebook.store import backup
from joulebook.store.database import Database, StoreError
from joulebook.store.events import add_event, expire_events, last_event_id
from joulebook.store.schema import all_tables
from joulebook.store.sql import write_note
from joulebook.store.tokens import all_tokens, create_token
from tests.support import small_site
from tests.support.stored import rows_of

pytestmark = pytest.mark.sqlite_only

an_event = partial(add_event, kind="alert", user=None, account=None, data={})
a_token = partial(create_token, role="admin", now_s=0)


@pytest.fixture
def source(tmp_path):
    with Database(tmp_path / "site.db") as database:
        books = Books(database, small_site.SETTINGS)
        small_site.fill(books)
        books.compact(2**62, 2**62)
        odd = partial(write_note, name="odd", value="\0\1\t\\N\n é")
        for change in (a_token, odd, an_event, partial(expire_events, now_s=2**33)):
            database.write(change)
    return database.path


def everything(database):
    books = Books(database, small_site.SETTINGS)
    return {name: set(rows_of(books, name)) for name in all_tables().tables}


def test_a_moved_site_has_every_row_and_goes_on_counting(source, postgres, joulebook):
    url = postgres.fresh_url(empty=True)
    done = joulebook("move", url, "--db", source)
    assert done.returncode == 0 and "2 jobs" in done.stdout and "jobs 200 Wh" in done.stdout, done
    with Database(source) as old, Database(url) as new:
        assert everything(new) == everything(old)
        assert audit_database(new, small_site.SETTINGS).balanced
        for database in (old, new):
            database.write(an_event)
            database.write(a_token)
        assert new.write(last_event_id) == old.write(last_event_id) > 1
        assert [token.id for token in new.write(all_tokens)] == [1, 2]
    again = joulebook("move", url, "--db", source)
    assert again.returncode == 1 and "nothing was moved" in again.stderr


def test_a_file_that_a_watcher_has_open_is_not_moved(source, postgres_url):
    with Database(source), Database(postgres_url) as target, pytest.raises(StoreError, match="Stop its watcher"):
        backup.move_site(source, target)


def test_a_copy_that_differs_is_not_kept(source, postgres, postgres_url):
    postgres.sql(
        "CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.day_s = 1; RETURN NEW; END';"
        "CREATE TRIGGER spoil BEFORE INSERT ON tallies FOR EACH ROW EXECUTE FUNCTION spoil()",
        postgres_url,
    )
    with Database(postgres_url) as target:
        before = everything(target)
        with pytest.raises(StoreError, match="the table tallies is not the same"):
            backup.move_site(source, target)
        assert everything(target) == before
