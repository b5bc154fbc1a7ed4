from tests.books import test_books
from tests.books.test_books import *  # noqa: F403


def test_any_order_of_arrival_gives_the_same_ledger(open_books):
    test_books.test_any_order_of_arrival_gives_the_same_ledger(open_books, seed=1)
