from joulebook.books.books import Books
from joulebook.store.database import Database
from tests.support.simulated_node import START_S, Work, every, power, sampled
from tests.support.small_site import SETTINGS
from tests.support.stored import receive, rows_of


def test_a_job_on_a_node_whose_clock_is_reset_to_1970_has_two_days(tmp_path):
    blocks = sampled(every(10, 110), [power("node", 400)], [Work("1", 2, 2, start=0, end=1800)])
    blocks[1].times_ms = [time_ms - int(START_S) * 1000 for time_ms in blocks[1].times_ms]
    with Database(tmp_path / "books.db", create=True) as database:
        books = Books(database, SETTINGS)
        receive(books, *blocks)
        books.catch_up()
        assert len(rows_of(books, "job_days")) == 2
