"""Nodes and their raw samples: batches as they arrived, later merged into chunks."""

from typing import Any

from sqlalchemy import Boolean, Column, Index, LargeBinary, String, Table

from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS
from joulebook.core.units import DAY_S
from joulebook.store.schema.base import Partitioning, key, metadata, optional, partial_index, required, row_id

nodes = Table(
    "nodes",
    metadata,
    row_id(),
    required("cluster", String),
    required("name", String),
    required("info", LargeBinary),
    required("last_sample_ms"),
    required("last_received_ms"),
    optional("clock_skew_ms"),  # the node's clock less the watcher's
    Index(None, "name", "cluster", unique=True),
)

# What the manager says of its nodes, sampled or not.
listed_nodes = Table(
    "listed_nodes", metadata, key("cluster", String), key("name", String), required("info", LargeBinary)
)

# It outlasts the samples, so that those which come again get the same times and the same cluster.
boots = Table(
    "boots",
    metadata,
    *(key(name, String) for name in ("boot_id", "node", "cluster")),
    optional("clocks", LargeBinary),  # see `ClockSetting`
)

# The other names of a sampled node's cluster, in its samples or in its jobs.
node_aliases = Table("node_aliases", metadata, key("node", String), key("alias", String), required("cluster", String))


def _extent() -> list[Column[Any]]:
    return [
        required("cluster", String),
        required("node", String),
        required("boot_id", String),
        *map(required, ("first_uptime_ms", "last_uptime_ms", "first_ms", "last_ms", "samples")),
    ]


batches = Table(
    "batches",
    metadata,
    row_id(),
    *_extent(),
    required("received_ms"),
    optional("clock_skew_ms"),
    required("pending", Boolean),  # not charged yet
    required("data", LargeBinary),
    optional("shift_ms"),  # what was added to the node's time of its last sample; NULL while its times are the node's
    Index(
        "ix_batches_extent", "node", "cluster", "boot_id", "first_uptime_ms", "last_uptime_ms", "samples", unique=True
    ),
    partial_index("ix_batches_pending", "id", "pending = 1", on_postgresql="pending"),
)

chunks = Table(
    "chunks",
    metadata,
    row_id(),
    *_extent(),
    required("data", LargeBinary),
    Index(None, "node", "cluster", "last_ms"),
    # A day's first slot leans on the last samples of the day before.
    info={"partitioning": Partitioning("last_ms", DAY_S, per_s=1000, lead=MAX_SPAN_MS)},
)


# Each row points at a batch's samples, which stay where they are stored.
series_queue = Table(
    "series_queue",
    metadata,
    row_id(),
    *(required(name, String) for name in ("cluster", "node", "boot_id")),
    *map(required, ("first_uptime_ms", "last_uptime_ms", "first_ms", "last_ms", "received_ms")),
    Index("ix_series_queue_batch", "node", "cluster", "boot_id", "first_uptime_ms", "last_uptime_ms", unique=True),
)

series_figures = Table("series_figures", metadata, key("name", String), required("value"))

# One for each chunk, which it outlasts. A chunk that is merged with a late batch gets a new one.
series_receipts = Table(
    "series_receipts",
    metadata,
    *(key(name, String) for name in ("node", "cluster", "boot_id")),
    *map(key, ("first_uptime_ms", "last_uptime_ms", "chunk_bytes")),
    *map(required, ("first_ms", "last_ms", "checked_ms")),
    required("misses"),  # writes after which the server, though working, did not give it back
    required("seen", Boolean),  # the server gave it back at the last check
    required("settled", Boolean),  # the chunk may be deleted
    required("kept", Boolean),  # `data` is the whole chunk, since the server will not hold it
    required("digest", LargeBinary),
    required("data", LargeBinary),  # the chunk without its readings
    Index(None, "node", "cluster", "last_ms"),
)
