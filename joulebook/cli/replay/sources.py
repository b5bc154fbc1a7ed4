"""Where a replay's jobs come from: SWF traces, whatever `report` reads, or the database."""

import io
from argparse import Namespace
from contextlib import ExitStack
from itertools import chain

from msgspec.structs import replace

from joulebook.analyzer.analysis import analyse
from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.carbon.intensity import Intensity, load_intensity
from joulebook.analyzer.nesting import outermost_jobs
from joulebook.cli.progress import Progress
from joulebook.cli.sources import read_options
from joulebook.cli.stored import open_database
from joulebook.client.files import cluster_of_listing
from joulebook.core.errors import InputError, UsageError
from joulebook.core.inputs import head, input_name, open_input, read_whole
from joulebook.core.jobs import Job, JobQuery, Listing
from joulebook.core.recording import is_recording, read_recording
from joulebook.core.settings import Settings
from joulebook.core.tabular.workbook import is_workbook
from joulebook.managers.account_tree import with_local_subtrees
from joulebook.managers.lookup import read_listings
from joulebook.managers.protocol import Source
from joulebook.scheduler.replay.cluster import History
from joulebook.scheduler.replay.swf import FIELDS, Trace, is_swf, read_swf


def from_files(
    arguments: Namespace, settings: Settings, query: JobQuery, assumptions: Assumptions, progress: Progress
) -> tuple[History, Intensity]:
    intensity = load_intensity(settings, assumptions)
    traces: list[Trace] = []
    listings: list[Source] = []
    recordings: list[Source] = []
    with ExitStack() as streams:
        for name in dict.fromkeys(arguments.files):
            stream, shown = streams.enter_context(open_input(name)), input_name(name)
            if is_workbook(head(stream)):
                stream = io.BytesIO(read_whole(stream, shown))
            if is_recording(head(stream)):
                recordings.append(Source(shown, stream))
            elif not arguments.columns and is_swf(stream, shown):
                traces.append(read_swf(stream, shown))
            else:
                listings.append(Source(shown, stream))
        options = read_options(arguments, settings, progress, keep_steps=False)
        try:
            listed = read_listings(listings, options, settings) if listings else Listing([])
        except InputError as error:
            if "is not a job listing" not in str(error):
                raise
            raise InputError(f"{error}\nNor is it an SWF trace, which has {FIELDS} numbers on each line.") from None
        if recordings:
            blocks = chain.from_iterable(read_recording(source.stream, source.name) for source in recordings)
            listed = replace(listed, jobs=[one.job for one in analyse(listed, settings, blocks=blocks).jobs])
    parts = [listed, *(trace.listing for trace in traces)]
    # An inner job's cores are held by its allocation already.
    outermost = outermost_jobs([job for part in parts for job in part.jobs])
    query = with_local_subtrees(query, settings, Listing(outermost))
    listing = Listing(
        _of_one_cluster([job for job in outermost if query.matches(job)], arguments, settings),
        [row for part in parts for row in part.skipped],
        [note for part in parts for note in part.notes],
    )
    largest = max(traces, key=lambda trace: trace.cpus or 0, default=None)
    nodes = cluster_of_listing(listing, settings) if listings else []
    return History(listing, nodes, largest.cpus if largest else None, largest.nodes if largest else None), intensity


def from_database(
    arguments: Namespace, settings: Settings, query: JobQuery, assumptions: Assumptions
) -> tuple[History, Intensity]:
    with open_database(arguments, settings) as database, database.read() as connection:
        from joulebook.store.admission import deferred_jobs
        from joulebook.store.schema.jobs import OPEN_END_S
        from joulebook.store.summaries import read_reports
        from joulebook.watcher.account_tree import with_known_subtrees
        from joulebook.watcher.site import Site

        # A comment is not kept once its job has started, but the deadline of a job that was deferred is.
        green = {
            row_id: f"green:{(one.deadline_s - one.submit_ms / 1000) / 60:.2f}m"
            for row_id, one in deferred_jobs(connection, 0, OPEN_END_S)
        }
        stored = [
            replace(one.report.job, steps=(), usage=None, comment=green.get(one.row_id, one.report.job.comment))
            for one in read_reports(connection, with_known_subtrees(connection, settings, query))
        ]
        site = Site(settings)
        jobs = _of_one_cluster(outermost_jobs(stored), arguments, settings)
        clusters = {None, *(job.cluster for job in jobs)}
        nodes = [node for node in site.hardware(connection) if node.cluster in clusters or clusters == {None}]
        return History(Listing(jobs), nodes), site.intensity(connection, assumptions)


def _of_one_cluster(jobs: list[Job], arguments: Namespace, settings: Settings) -> list[Job]:
    names = sorted({job.cluster for job in jobs if job.cluster})
    wanted = arguments.cluster or (settings.site.cluster if settings.site.cluster in names else None)
    if settings.cluster:  # Its hardware and grid are the ones in use, and hold for jobs that name no cluster too.
        wanted = settings.cluster if names else None
    if wanted and wanted not in names:
        raise UsageError(f"no job is of the cluster {wanted}. They are of: {', '.join(names) or 'no named cluster'}.")
    if not wanted and len(names) > 1:
        raise UsageError(f"the jobs are of several clusters: {', '.join(names)}. Choose one with --cluster.")
    return [job for job in jobs if not wanted or job.cluster in (wanted, None)]
