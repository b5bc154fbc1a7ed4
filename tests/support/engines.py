"""Runs tests that were written with a database file on PostgreSQL: each path then stands for a database there."""

import os
from contextlib import contextmanager

import pytest

from joulebook.io.secrets import is_postgresql
from joulebook.store.database import Database
from tests.support.watcher import Watcher


@contextmanager
def files_on(server):
    """Yields the function that gives a path's URL."""
    urls = {}
    open_database, make_watcher = Database.__init__, Watcher.__init__

    def url_for(location):
        if is_postgresql(str(location)):
            return location
        if (path := os.path.realpath(location)) not in urls:
            urls[path] = server.fresh_url()
        return urls[path]

    def watcher_on_postgres(watcher, *arguments, **options):
        make_watcher(watcher, *arguments, **options)
        watcher.db = url_for(watcher.db)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Database, "__init__", lambda self, path, **rest: open_database(self, url_for(path), **rest))
        patch.setattr(Watcher, "__init__", watcher_on_postgres)
        yield url_for
    for url in urls.values():
        server.drop(url)
