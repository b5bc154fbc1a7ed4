"""Keeps the stored fair-share usage up to date."""

import time

from joulebook.budget.fairshare.usage import Assessor
from joulebook.managers.account_tree import saved_tree
from joulebook.watcher.books import Books
from joulebook.watcher.shares.usage import keep_usage
from joulebook.watcher.tasks import Task

EVERY_S = 300


def tasks(books: Books) -> list[Task]:
    # Wrong settings and a wrong tree are refused at the start.
    Assessor(books.site.settings)
    saved_tree(books.site.settings)
    return [Task("shares", EVERY_S, lambda stopping: keep_usage(books.database, books.site, time.time(), stopping))]
