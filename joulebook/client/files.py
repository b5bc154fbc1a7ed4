"""Reads listings and recordings, each as what its content says it is, and finds the nodes that their jobs ran on."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import zip_longest
from typing import BinaryIO

from msgspec.structs import replace

from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.hostlist import readable_hosts
from joulebook.core.jobs import Listing, in_cluster
from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import Block
from joulebook.core.settings import Settings
from joulebook.io.files import allow_descriptors
from joulebook.io.inputs import head, input_name, open_input
from joulebook.io.recording import is_recording, read_recording
from joulebook.managers.lookup import local_manager, read_listings
from joulebook.managers.protocol import Manager, ReadOptions, Source

logger = logging.getLogger(__name__)


def read_files(names: Sequence[str], options: ReadOptions, settings: Settings) -> tuple[Listing, Iterable[Block]]:
    """The jobs of the listings, and the blocks of the recordings, which are read as they are asked for, once."""
    allow_descriptors(len(names) + 64)  # All are open at once, and years of daily dumps exceed the usual limit.
    zones = options.stated_zones * len(names) if len(options.stated_zones) == 1 else options.stated_zones
    if zones and len(zones) != len(names):
        raise UsageError(f"--timezone names {len(zones)} zones. Give one for all the files, or one for each.")
    listings: list[Source] = []
    recordings: list[Source] = []
    with ExitStack() as streams:
        for name, zone in dict(zip_longest(names, zones)).items():
            stream: BinaryIO = streams.enter_context(open_input(name))
            (recordings if is_recording(head(stream)) else listings).append(Source(input_name(name), stream, zone=zone))
        listing = read_listings(listings, options, settings) if listings else Listing([])
        return listing, _blocks(recordings, streams.pop_all()) if recordings else ()


def placed(listing: Listing, blocks: Iterable[Block], cluster: str | None) -> tuple[Listing, Iterable[Block]]:
    """With that cluster for the jobs and the nodes that name none."""
    if cluster is None:
        return listing, blocks
    jobs = [job if job.cluster else in_cluster(job, cluster) for job in listing.jobs]
    if blocks != ():
        blocks = (one if one.node.cluster else replace(one, node=replace(one.node, cluster=cluster)) for one in blocks)
    return replace(listing, jobs=jobs), blocks


def optional_manager(settings: Settings) -> Manager | None:
    try:
        return local_manager(settings)
    except UsageError:
        raise
    except JoulebookError:
        # The site's settings name its manager, and the files are being read on a laptop.
        return None


def manager_nodes(manager: Manager) -> list[NodeInfo]:
    """The sizes of the manager's nodes. A report can do without them."""
    try:
        return manager.nodes()
    except (JoulebookError, OSError) as error:
        logger.warning("going on without the sizes of the nodes: %s", error)
        return []


def nodes_of_listing(listing: Listing, manager: Manager) -> list[NodeInfo]:
    """The local nodes, if the listing's jobs ran on them. A saved listing may well come from another cluster."""
    local, theirs = _local_nodes(listing, manager)
    return [node for node in local if node.name not in theirs]


def cluster_of_listing(listing: Listing, settings: Settings) -> list[NodeInfo]:
    """All the local nodes, if the listing's jobs ran on any of them."""
    manager = optional_manager(settings)
    return _local_nodes(listing, manager)[0] if manager else []


def _local_nodes(listing: Listing, manager: Manager) -> tuple[list[NodeInfo], set[str]]:
    """Empty unless its jobs ran on some. Also the names of those that only share a name with another cluster's."""
    try:
        local = manager.nodes() if any(job.node_list for job in listing.jobs) else []
    except (JoulebookError, OSError):
        local = []
    if not local:
        return [], set()
    nodes = {node.name: node for node in local}
    placed = {(job.cluster, job.node_list) for job in listing.jobs if job.node_list}
    ours: set[str] = set()
    theirs: set[str] = set()
    for cluster, node_list in placed:
        for host in readable_hosts(node_list):
            if node := nodes.get(host):
                elsewhere = cluster and node.cluster and cluster.lower() != node.cluster.lower()
                (theirs if elsewhere else ours).add(host)
    return local if ours - theirs else [], theirs


def _blocks(recordings: list[Source], streams: ExitStack) -> Iterator[Block]:
    with streams:
        for source in recordings:
            yield from read_recording(source.stream, source.name)
