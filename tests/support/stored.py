"""A database with simulated samples and jobs in it."""

from sqlalchemy import select

from joulebook.analyzer.advice import Advisor
from joulebook.books.reports import stored_report
from joulebook.core.codec import encode_block
from joulebook.core.jobs import JobQuery
from joulebook.store import samples, summaries
from joulebook.store.schema import all_tables


def receive(books, *blocks, received_ms=0):
    """As ingest does: stored, and not charged."""
    rows = [samples.batch_row(block, encode_block(block), received_ms) for block in blocks]
    books.database.write(lambda connection: samples.add_batches(connection, rows))


def stored_blocks(connection, node):
    """Its batches and chunks, which may overlap."""
    extents = samples.batch_extents(connection, [node])[node] + samples.chunk_extents(connection, node)
    return list(samples.read_blocks(connection, extents).values())


def report_of(books, **query):
    with books.database.read() as connection:
        stored = summaries.read_reports(connection, JobQuery(**query))
        return stored_report(connection, stored, Advisor(books.site.settings))


def rows_of(books, table):
    with books.database.read() as connection:
        return connection.execute(select(all_tables().tables[table])).all()


def ledger_of(books):
    """Every charge, under names that do not depend on the order in which rows were made."""
    nodes = {node.id: node.name for node in rows_of(books, "nodes")}
    jobs = {job.id: (job.job_id, job.submit_ms) for job in rows_of(books, "jobs")}
    return {
        (nodes[row.node_id], row.slot_s, row.part, jobs.get(row.holder, row.holder)): tuple(row[4:12])
        for row in rows_of(books, "charges")
    }
