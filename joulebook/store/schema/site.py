"""What describes the site: its accounts, tokens, budgets, fair shares, grid, meters and closed statements."""

from typing import Any

from sqlalchemy import Boolean, Column, Float, Index, String, Table

from joulebook.store.schema.base import key, metadata, optional, required, row_id

# The manager's account tree, as it was last listed. What a row lacks, such as an account's user, is "".
associations = Table(
    "associations",
    metadata,
    *(key(name, String) for name in ("cluster", "account", "user", "partition")),
    optional("parent", String),
    optional("shares"),
)

coordinators = Table("coordinators", metadata, *(key(name, String) for name in ("user", "cluster", "account")))


def _feed_key() -> list[Column[Any]]:
    return [key(name, String) for name in ("provider", "zone", "basis")]


intensities = Table(
    "intensities",
    metadata,
    *_feed_key(),
    key("is_forecast", Boolean),
    key("time_s"),
    optional("g_per_kwh", Float),  # NULL for a slot that the provider listed without a value
    required("fetched_s"),
    required("is_news", Boolean),  # until the footprints of its time have been marked as stale
)

intensity_feeds = Table(
    "intensity_feeds",
    metadata,
    *_feed_key(),
    required("is_default_zone", Boolean),
    required("source", String),
)

intensity_days = Table(
    "intensity_days",
    metadata,
    *_feed_key(),
    key("day_s"),  # a UTC midnight
    required("asked_s"),
    required("has_gaps", Boolean),
)


# Closed statements, and the readings of the facility's meters. Neither expires.
closed_statements = Table("closed_statements", metadata, key("since_s"), key("until_s"), required("data", String))

# `meter` is what it covers, and `name` tells apart those that add up. One meter's readings never overlap.
facility_readings = Table(
    "facility_readings",
    metadata,
    key("meter", String),
    key("name", String),
    key("start_s"),
    required("end_s"),
    required("energy_j", Float),
)


# Budgets, every change to them, and the warnings that were given. What a key lacks is "" or 0.
budgets = Table(
    "budgets",
    metadata,
    *(key(name, String) for name in ("account", "user")),
    *map(key, ("since_s", "until_s")),
    key("cluster", String),
    required("data", String),
)

budget_changes = Table("budget_changes", metadata, row_id(), required("data", String))

budget_warnings = Table(
    "budget_warnings", metadata, key("name", String), required("threshold", Float), required("until_s")
)


# Fair-share usage, as it counted at `at_s`. It follows from the summaries, and is rebuilt when the settings change.
OWNER = ("cluster", "user", "account")
USAGE = ("at_s", "energy_j", "malus_j", "bonus_j")


def _usage_columns() -> list[Column[Any]]:
    return [required(name, Float) for name in USAGE]


share_jobs = Table(
    "share_jobs",
    metadata,
    key("job_row", row_id().type),
    required("stamp"),  # a checksum of the record and the summary that it was worked out from
    *(required(name, String) for name in OWNER),
    *_usage_columns(),
    optional("weight", Float),  # the higher, the more is left of its malus; NULL without one
    Index(None, "at_s"),
    Index(None, "user", "account", "cluster", "weight"),
)

share_totals = Table(
    "share_totals",
    metadata,
    *(key(name, String) for name in OWNER),
    *_usage_columns(),
    required("jobs"),
)


# Tokens, sign-in links and sessions. Only the hash of each secret is kept.
tokens = Table(
    "tokens",
    metadata,
    row_id(),
    required("sha256", String),
    required("role", String),
    optional("user", String),
    optional("nodes", String),  # a host list
    optional("cluster", String),
    required("created_s"),
    optional("expires_s"),
    optional("revoked_s"),
    optional("listed_admin", String),  # the one of `admins` with whose rights it ends
    Index(None, "sha256", unique=True),
    Index(None, "revoked_s"),
)


# Sign-in links, and the browsers' sessions that they become.
sessions = Table(
    "sessions",
    metadata,
    key("sha256", String),
    required("is_link", Boolean),
    required("role", String),
    optional("user", String),
    optional("token_id"),  # the token that asked for the link, with which it ends
    optional("listed_admin", String),  # as in `tokens`
    required("expires_s"),
)
