"""The stored jobs with their advice, a batch at a time."""

from collections.abc import Iterator

from joulebook.core.jobs import JobQuery
from joulebook.core.results import Report
from joulebook.core.settings import Settings
from joulebook.store.database import Database
from joulebook.store.export import report_batches
from joulebook.watcher.account_tree import with_known_subtrees
from joulebook.watcher.stored_reports import stored_advisor, stored_report, warn_if_behind, without_steps


def stored_batches(database: Database, settings: Settings, query: JobQuery) -> Iterator[Report]:
    """All from one view of the database, however long the reader takes."""
    with database.read() as connection:
        warn_if_behind(connection)
        advisor = stored_advisor(connection, settings)
        for batch in report_batches(connection, with_known_subtrees(connection, settings, query)):
            yield stored_report(connection, map(without_steps, batch), advisor)
