from tests.books.test_fairshare import *  # noqa: F403
