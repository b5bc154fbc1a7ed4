"""What joulebook decided and did: admission, the journal, power caps and limits on devices."""

from sqlalchemy import Boolean, Float, Index, LargeBinary, String, Table

from joulebook.store.schema.base import key, metadata, optional, required, row_id

# In one value, since a round replaces it whole.
verdicts = Table("verdicts", metadata, key("cluster", String), required("data", LargeBinary))

deferrals = Table(
    "deferrals",
    metadata,
    key("job_id", String),
    key("submit_ms"),
    key("cluster", String),
    *(required(name, Float) for name in ("decided_s", "start_s", "deadline_s")),
    optional("forecast_saving_g", Float),
    Index(None, "decided_s"),
)


journal = Table(
    "journal",
    metadata,
    row_id(),
    required("time_s"),
    *(required(name, String) for name in ("actor", "lever", "target")),
    optional("old_value", String),
    optional("new_value", String),
    required("reason", String),
    required("state", String),
    optional("settled_s"),
    optional("problem", String),
    Index(None, "lever", "target"),
    Index(None, "lever", "state", "time_s"),
)

# The values that joulebook has set and not yet put back. It changes only together with the journal's "done".
claims = Table(
    "claims",
    metadata,
    key("lever", String),
    key("target", String),
    optional("found", String),
    optional("value", String),
    required("by_hand", Boolean),
    sqlite_with_rowid=False,
)


# What each node that allows limits said last.
limit_offers = Table(
    "limit_offers",
    metadata,
    key("cluster", String),
    key("node", String),
    required("received_ms"),
    required("offer", LargeBinary),
)

# One row, so that every watcher answers from the same sharing.
limit_decision = Table("limit_decision", metadata, key("id"), required("decision", LargeBinary))


# Rows stay after they end, as the record of who capped what.
power_caps = Table(
    "power_caps",
    metadata,
    row_id(),
    required("level", String),
    required("watts", Float),
    required("since_s", Float),
    required("until_s", Float),
    required("set_by", String),
    required("set_s", Float),
    required("reason", String),
    optional("removed_by", String),
    optional("removed_s", Float),
    Index(None, "until_s"),
)

# The last reading of each meter. A posted one has the url "".
power_meters = Table(
    "power_meters",
    metadata,
    key("level", String),
    key("url", String),
    required("watts", Float),
    required("read_s", Float),
)

# Of the levels that have a cap, as last announced.
power_states = Table(
    "power_states", metadata, key("level", String), required("state", String), required("cap_watts", Float)
)

powered_down = Table(
    "powered_down", metadata, key("cluster", String), required("names", LargeBinary), required("read_s", Float)
)
