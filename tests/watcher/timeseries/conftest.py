import pytest

from joulebook.books.books import Books
from joulebook.core.settings import settings_from
from joulebook.store.database import Database
from tests.support.victoria import Victoria

HARDWARE = [{"cores": 4, "memory_gb": 16, "idle_watts": 100, "max_watts": 400}]


@pytest.fixture(scope="module")
def victoria(tmp_path_factory):
    with Victoria(tmp_path_factory.mktemp("victoria")) as server:
        yield server


@pytest.fixture
def open_books(tmp_path):
    """Each call opens the same database again, as another watcher would."""
    opened = []

    def books(retention=None, **timeseries):
        opened.append(Database(tmp_path / "books.db"))
        tables = {"hardware": HARDWARE, "retention": retention or {}, "timeseries": {"timeout_s": 60} | timeseries}
        return Books(opened[-1], settings_from(tables))

    yield books
    for database in opened:
        database.close()
